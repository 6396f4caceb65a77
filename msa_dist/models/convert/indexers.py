"""Adds, removes and resets a converted model's indexers."""

from typing import Any

import torch
from torch import nn

from msa_dist.models.anatomy import Anatomy, AttentionLayer
from msa_dist.models.conversion import Conversion
from msa_dist.models.convert.imitation import new_indexer
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.replica import isolated
from msa_dist.models.settings import store_settings
from msa_dist.models.sharded import assign, gathered, is_held_by_an_engine
from msa_dist.models.user_code import package_of
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.indexer import Indexer


def _lacking(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig) -> list[AttentionLayer]:
    wanted = (layer for layer in anatomy.layers if settings.pattern[layer.number] == "F")
    return [layer for layer in wanted if getattr(backbone.get_submodule(layer.name), "indexer", None) is None]


def check_new(backbone: nn.Module, anatomy: Anatomy, settings: MSAConfig, had_indexers: bool = False) -> None:
    """Raises if these settings need new indexers, and those would not train or would replace trained ones."""
    if not _lacking(backbone, anatomy, settings):
        return
    if any(package_of(type(module)) == "peft" for module in backbone.modules()):
        raise ValueError("peft's adapters would not save new indexers: set index_share before you add them")
    if is_held_by_an_engine(backbone):
        raise ValueError(
            "FSDP or DeepSpeed already holds the model, and would never reduce the gradients of new "
            "indexers: convert it first, then shard it"
        )
    if had_indexers:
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
        conversion.new_indexers.add(layer.name, attention.indexer)
    for layer in anatomy.layers:
        if settings.pattern[layer.number] != "F":
            conversion.module(layer.name).indexer = None
    backbone.msa = settings
    store_settings(backbone.config, settings)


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
        conversion.new_indexers.add(layer.name, attention.indexer)
