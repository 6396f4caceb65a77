"""Adds and removes a converted model's indexers, and notices when new ones no longer fit its weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.anatomy import Anatomy, AttentionLayer
from msa_dist.models.conversion import Conversion, conversion_of
from msa_dist.models.convert.imitation import new_indexer
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.replica import isolated
from msa_dist.models.settings import store_settings
from msa_dist.models.sharded import assign, gathered, is_held_by_an_engine
from msa_dist.models.user_code import package_of
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer, is_indexer_parameter
from msa_dist.torch_internals import after_to_empty


def _lacking(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig) -> list[AttentionLayer]:
    wanted = (layer for layer in anatomy.layers if settings.pattern[layer.number] == "F")
    return [layer for layer in wanted if getattr(backbone.get_submodule(layer.name), "indexer", None) is None]


def check_new(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig) -> None:
    """Raises if these settings need new indexers, and those would not train."""
    if not _lacking(backbone, anatomy, settings):
        return
    if any(package_of(type(module)) == "peft" for module in backbone.modules()):
        raise ValueError("peft's adapters would not save new indexers: set index_share before you add them")
    if is_held_by_an_engine(backbone):
        raise ValueError(
            "FSDP or DeepSpeed already holds the model, and would never reduce the gradients of new "
            "indexers: convert it first, then shard it"
        )


def refuse_lost(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig) -> None:
    """For a model that transformers loaded from a converted one's folder."""
    if _lacking(backbone, anatomy, settings):
        raise ValueError(
            "the model was saved with indexers, which transformers did not load: load it with "
            "msa_dist.from_pretrained. For new indexers instead, delete the `msa` entry of its config"
        )


def apply_settings(conversion: Conversion, settings: MSAConfig, probe: Probe | None = None) -> None:
    """Adds and removes indexers to match the pattern."""
    backbone, anatomy = conversion.backbone, conversion.anatomy
    anatomy.check_pattern(settings.pattern)
    check_new(backbone, anatomy, settings)
    for layer in _lacking(backbone, anatomy, settings):
        probe, attention = probe or isolated(lambda: Probe(backbone)), conversion.module(layer.name)
        attention.indexer = new_indexer(probe, backbone, layer, settings).train(attention.training)
        conversion.new_indexers[layer.name] = _sample(attention.indexer)
        if attention.indexer.q_proj.weight.is_meta:
            conversion.unchecked_indexers.add(layer.name)
            after_to_empty(attention.indexer, _mark_unset)
    for layer in anatomy.layers:
        if settings.pattern[layer.number] != "F":
            conversion.module(layer.name).indexer = None
    backbone.msa = settings
    store_settings(backbone.config, settings)


def _mark_unset(indexer: nn.Module) -> None:
    """In the values, so that loading clears the mark however it is done."""
    for weight in indexer.parameters():
        weight.fill_(torch.nan)


@torch.no_grad()
def reset(conversion: Conversion) -> None:
    backbone, probe = conversion.backbone, isolated(lambda: Probe(conversion.backbone))
    for layer in probe.anatomy.layers:
        attention = conversion.module(layer.name)
        if attention.indexer is None:
            continue
        new: Any = new_indexer(probe, backbone, layer, conversion.settings)
        if new.q_proj.weight.is_meta:
            raise ValueError(f"{layer.name} is still on the meta device: load the model's weights first")
        # peft keeps the original beside the copy that it trains.
        for indexer in (module for module in attention.modules() if isinstance(module, Indexer)):
            if indexer.q_proj.weight.is_meta:  # `load_state_dict(assign=True)` has left it there
                indexer.to_empty(device=new.q_proj.weight.device)
            with gathered(new.parameters()):
                for name, weight in indexer.named_parameters():
                    assign(weight, new.get_parameter(name))
        conversion.new_indexers[layer.name] = _sample(attention.indexer)
    conversion.stale_indexers = set()


def watch_loading(conversion: Conversion) -> None:
    conversion.backbone.register_load_state_dict_pre_hook(_note_loading)


def _note_loading(backbone: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    conversion = conversion_of(backbone)
    for name, sample in list(conversion.new_indexers.items()):
        keys = [key for key in state if key.startswith(f"{prefix}{name}.") and "lora_" not in key]
        if any(map(is_indexer_parameter, keys)):
            del conversion.new_indexers[name]
            conversion.stale_indexers.discard(name)
        elif keys and (indexer := conversion.module(f"{name}.indexer")) is not None:
            now = _sample(indexer)
            if sample is None or now is None or now == sample:
                conversion.stale_indexers.add(name)


def _sample(indexer: Any) -> list[float] | None:
    """A few weights, which training changes and a cast does not. None if they cannot be read here."""
    weight = indexer.q_proj.weight
    readable = type(weight) is nn.Parameter and weight.dim() == 2 and not weight.is_meta
    return weight[0, :16].bfloat16().tolist() if readable else None
