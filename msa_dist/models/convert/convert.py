"""Turns a transformers model into an MSA model, in place. transformers is imported on first use."""

import importlib.util
from dataclasses import fields
from typing import Any, TypeVar

from torch import nn

from msa_dist.models.conversion import conversion_of
from msa_dist.models.quantized import check_quantization
from msa_dist.nn.config import IndexShare, MSAConfig

Model = TypeVar("Model", bound=nn.Module)


def _settings_among(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that name a field of `MSAConfig` and are not None."""
    return {x.name: arguments[x.name] for x in fields(MSAConfig) if arguments.get(x.name) is not None}


def convert(
    model: Model,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    local_blocks: int | None = None,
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
    `local_blocks`, `index_fp8` and `index_candidates` are as in `select_blocks`. FP8 is on by default where
    a GPU has it, except in decoding.
    """
    given = _settings_among(locals())
    if hasattr(model, "peft_config"):
        raise ValueError("the model already has peft adapters: convert it first, then add them")
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    check_weights(model)
    from msa_dist.models.convert.install import convert_model

    convert_model(model, backend, index_share, given)
    return model


def reconfigure(
    model: Model,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    local_blocks: int | None = None,
    index_share: IndexShare | None = None,
    index_loss_weight: float | None = None,
    index_fp8: bool | None = None,
    index_candidates: int | None = None,
) -> Model:
    """Changes a converted model's settings. A layer that stops being F loses its indexer for good."""
    given = _settings_among(locals())
    conversion = conversion_of(model)
    from msa_dist.models.convert.indexers import apply_settings

    settings = conversion.settings.changed(**given)
    apply_settings(conversion, settings if index_share is None else settings.with_index_share(index_share))
    return model


def reset_indexers(model: Model) -> Model:
    """Starts every indexer again from its layer's present weights, as `convert` does, and returns the model.

    Call it after loading dense weights into a converted model, as one that was converted on the meta device.
    The parameters stay the same objects. With sharded weights, every rank must make the call.
    """
    conversion = conversion_of(model)
    from msa_dist.models.convert.indexers import reset

    reset(conversion)
    return model


def require_transformers(feature: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{feature} needs transformers: install msa-dist's 'models' extra")


def check_weights(model: Any) -> None:
    check_quantization(model)
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError(
            "the model is spread over a device_map; load it on one device, or shard it with ZeRO-3"
        )
