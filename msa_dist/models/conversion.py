"""Turns a transformers model into an MSA model, in place."""

import importlib.util
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from msa_dist.models.adapters import watch_peft
from msa_dist.models.settings import resolve_settings
from msa_dist.nn.config import IndexShare, MSAConfig

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    index_heads: int | None = None,
    index_key_heads: int | None = None,
    index_dim: int | None = None,
    index_share: IndexShare | None = None,
    index_loss_weight: float | None = None,
    index_fp8: bool | None = None,
    index_candidates: int | None = None,
    backend: str = "auto",
) -> Model:
    """Gives a transformers decoder, or a multimodal model's text tower, sparse attention, and returns it.

    Windowed layers stay dense, and other mixers as they are. Attention that the op does not compute raises.

    A setting left None comes from the checkpoint if it has one, and a different value raises. The defaults
    are top 16 of blocks of 128, an indexer in every layer with a query and a key head for each KV head,
    and a weight of 1 on the index loss. `index_share` is a string of F (has an indexer), S (shares the
    last one) and D (dense), repeated over the layers; or the layers per indexer; or a list for all layers.
    `index_fp8` and `index_candidates`, off by default, are `select_blocks`'s `fp8` and `candidates`.
    """
    _check_model(model)
    from msa_dist.models.convert import convert as surgery
    from msa_dist.models.probe.probe import Probe
    from msa_dist.models.probe.replica import isolated

    backbone, probe = find_backbone(model), None
    if backbone is None:
        probe = isolated(lambda: Probe(model))
        backbone = model.get_submodule(probe.anatomy.backbone)
    anatomy = backbone.msa_anatomy if probe is None else probe.anatomy
    anatomy.check_backend(backend)
    settings = resolve_settings(
        backbone.config,
        anatomy,
        index_share,
        topk=topk,
        block_size=block_size,
        index_heads=index_heads,
        index_key_heads=index_key_heads,
        index_dim=index_dim,
        index_loss_weight=index_loss_weight,
        index_fp8=index_fp8,
        index_candidates=index_candidates,
    )
    settings = replace(settings, backend=backend)
    if probe is not None:
        surgery.take_over(model, anatomy)
    surgery.apply_settings(backbone, settings, probe)
    return model


def reconfigure(
    model: Model,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    index_share: IndexShare | None = None,
    index_loss_weight: float | None = None,
    index_fp8: bool | None = None,
    index_candidates: int | None = None,
) -> Model:
    """Changes a converted model's settings. A layer that stops being F loses its indexer for good."""
    backbone = converted_backbone(model)
    from msa_dist.models.convert.convert import apply_settings

    changes: dict[str, Any] = {
        "topk": topk,
        "block_size": block_size,
        "index_loss_weight": index_loss_weight,
        "index_fp8": index_fp8,
        "index_candidates": index_candidates,
    }
    settings = replace(backbone.msa, **{name: value for name, value in changes.items() if value is not None})
    apply_settings(backbone, settings if index_share is None else settings.with_index_share(index_share))
    return model


def find_backbone(model: nn.Module) -> Any:
    """The module that holds the layers and their `MSAConfig`, also inside peft's or DeepSpeed's wrapper."""
    return next(
        (module for module in model.modules() if isinstance(vars(module).get("msa"), MSAConfig)), None
    )


def converted_backbone(model: nn.Module) -> Any:
    if (backbone := find_backbone(model)) is None:
        raise ValueError(f"this {type(model).__name__} is not converted: call msa_dist.convert on it first")
    return backbone


def decoder_layers(model: nn.Module) -> nn.ModuleList:
    backbone = converted_backbone(model)
    return backbone.get_submodule(backbone.msa_anatomy.stack)


def require_transformers(feature: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{feature} needs transformers: install msa-dist's 'models' extra")


def _check_model(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError("the model already has peft adapters: convert it first, then add them")
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    check_weights(model)


def check_weights(model: Any) -> None:
    if getattr(model, "is_quantized", False):
        raise ValueError("the model is quantized; load it with floating-point weights to convert it")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError(
            "the model is spread over a device_map; load it on one device, or shard it with ZeRO-3"
        )


watch_peft(find_backbone)  # on import, so that it also sees a model that was unpickled
