"""Turns a transformers model into an MSA model, in place."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from msa_dist.integrations.transformers.architectures import (
    M3,
    check_model,
    checkpoint_settings,
    own_pattern,
    store_settings,
)
from msa_dist.integrations.transformers.imitation import new_indexer
from msa_dist.nn.attention import ConvertedAttention
from msa_dist.nn.config import IndexShare, MSAConfig
from msa_dist.nn.indexer import Indexer, RMSNorm
from msa_dist.nn.rope import ExactRotary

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
    backend: str = "auto",
) -> Model:
    """Gives a Llama, Mistral, Qwen2, Qwen3 or MiniMax-M3 text model sparse attention, and returns it.

    A setting left None comes from the checkpoint if it has one, and a different value raises. The defaults
    are top 16 of blocks of 128, an indexer in every layer with a query and a key head for each KV head,
    and a weight of 1 on the index loss. `index_share` is a string of F (has an indexer), S (shares the
    last one) and D (dense), repeated over the layers; or the layers per indexer; or a list for all layers.
    `index_fp8`, off by default, selects with `select_blocks(fp8=True)`.
    """
    check_model(model)
    settings = resolve_settings(
        model.config,
        index_share,
        topk=topk,
        block_size=block_size,
        index_heads=index_heads,
        index_key_heads=index_key_heads,
        index_dim=index_dim,
        index_loss_weight=index_loss_weight,
        index_fp8=index_fp8,
    )
    settings = replace(settings, backend=backend)
    if not hasattr(model.base_model, "msa"):
        _take_over(model)
    _apply(model.base_model, settings)
    return model


def reconfigure(
    model: Model,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    index_share: IndexShare | None = None,
    index_loss_weight: float | None = None,
    index_fp8: bool | None = None,
) -> Model:
    """Changes a converted model's settings. A layer that stops being F loses its indexer for good."""
    backbone = converted_backbone(model)
    changes: dict[str, Any] = {
        "topk": topk,
        "block_size": block_size,
        "index_loss_weight": index_loss_weight,
        "index_fp8": index_fp8,
    }
    settings = replace(backbone.msa, **{name: value for name, value in changes.items() if value is not None})
    _apply(backbone, settings if index_share is None else settings.with_index_share(index_share))
    return model


def converted_backbone(model: nn.Module) -> Any:
    """The module that holds the layers and their `MSAConfig`, also inside peft's or DeepSpeed's wrapper."""
    for module in model.modules():
        if isinstance(vars(module).get("msa"), MSAConfig):
            return module
    raise ValueError(f"this {type(model).__name__} is not converted: call msa_dist.convert on it first")


def resolve_settings(config: Any, index_share: IndexShare | None = None, **given: Any) -> MSAConfig:
    """What `convert` would do to a model with this transformers config, checked, with all sizes filled in."""
    fixed = checkpoint_settings(config)
    given = {name: value for name, value in given.items() if value is not None}
    if index_share is not None:
        given["pattern"] = MSAConfig(own_pattern(config)).with_index_share(index_share).pattern
        if "pattern" in fixed and given["pattern"] != fixed["pattern"]:
            given["pattern"] = MSAConfig(fixed["pattern"]).with_index_share(index_share).pattern
    for name in sorted(given.keys() & fixed.keys()):
        if given[name] != fixed[name]:
            raise ValueError(
                f"{'index_share' if name == 'pattern' else name} is {given[name]!r}, but the checkpoint has "
                f"{fixed[name]!r}: leave it None. msa_dist.nn.reconfigure changes topk, block_size, "
                "index_share, index_loss_weight and index_fp8 afterwards"
            )
    settings = MSAConfig(**{"pattern": own_pattern(config), **fixed, **given})
    if len(settings.pattern) != config.num_hidden_layers:
        raise ValueError(
            f"config.msa describes {len(settings.pattern)} layers; the model has {config.num_hidden_layers}"
        )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads, key_heads, dim = settings.index_shape(
        config.num_attention_heads, config.num_key_value_heads, head_dim
    )
    return replace(settings, index_heads=heads, index_key_heads=key_heads, index_dim=dim)


def _take_over(model: Any) -> None:
    from msa_dist.integrations.transformers.model import backbone_forward, causal_lm_forward

    # Models built from one config object share it, and the others must not turn into MSA checkpoints.
    shared, config = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    # transformers' Trainer takes every other output for a prediction.
    config.keys_to_ignore_at_inference = ["cache", "past_key_values", "lm_loss", "kl"]

    backbone = model.base_model
    backbone.rotary_emb = ExactRotary(config, 2 * len(backbone.rotary_emb.inv_freq))
    for layer in backbone.layers:
        layer.self_attn = ConvertedAttention(layer.self_attn)
        if (own := layer.self_attn.indexer) is not None:
            parts = own.q_proj, own.k_proj, own.q_norm, own.k_norm
            layer.self_attn.indexer = Indexer(*parts, own.head_dim, truncate_rope=True).train(own.training)
    if config.model_type != M3:
        _fuse_norms(backbone)
    # On the instance, so that the class, which names the architecture in a saved config, stays.
    backbone.forward = partial(backbone_forward, backbone)
    if model is not backbone:
        model.forward = partial(causal_lm_forward, model)


def _fuse_norms(backbone: Any) -> None:
    """transformers' RMSNorm makes several float32 copies of its input, and keeps one for the backward."""
    original_class = type(backbone.norm)
    for parent in list(backbone.modules()):
        for name, original in list(parent.named_children()):
            if type(original) is original_class:
                shape = getattr(original.weight, "ds_shape", original.weight.shape)
                fused = RMSNorm(shape, original.variance_epsilon, elementwise_affine=False)
                fused.weight, fused.elementwise_affine = original.weight, True
                setattr(parent, name, fused.train(original.training))


def _apply(backbone: Any, settings: MSAConfig) -> None:
    for layer, role in zip(backbone.layers, settings.pattern, strict=True):
        if role != "F":
            layer.self_attn.indexer = None
        elif layer.self_attn.indexer is None:
            indexer = new_indexer(layer, backbone.config, settings, backbone.rotary_emb.width)
            layer.self_attn.indexer = indexer.train(layer.training)
    backbone.msa = settings
    store_settings(backbone.config, settings)
