"""A model's `MSAConfig`: from its transformers config and the caller's wishes, and back into the config."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msa_dist.models import m3
from msa_dist.models.anatomy import Anatomy, AttentionLayer
from msa_dist.models.rotary import rope_types, stops_slow_channels
from msa_dist.nn.config import IndexShare, MSAConfig
from msa_dist.op.arguments import DEFAULT_TOPK


def check_architecture(config: Any) -> None:
    """Refuses what a config says outright."""
    text = config.get_text_config()
    if getattr(text, "kv_lora_rank", None):
        raise ValueError(
            f"{text.model_type} uses multi-head latent attention (MLA), which MSA does not support"
        )
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model; MSA converts decoders only")
    if not getattr(text, "is_causal", True):
        raise ValueError("the config has is_causal=False; MSA is causal")
    if "dynamic" in rope_types(text):
        raise ValueError(
            "rope_type 'dynamic' is not supported: its frequencies depend on the lengths seen before. "
            "Use 'linear', 'llama3' or 'yarn' scaling"
        )


def checkpoint_settings(config: Any) -> dict[str, Any]:
    """The fields of `MSAConfig` that a model's config already fixes."""
    config = config.get_text_config()
    if stored := getattr(config, "msa", None):
        settings = MSAConfig.from_stored(stored)
        return {name: getattr(settings, name) for name in stored if name != "format_version"}
    return m3.own_settings(config) if config.model_type == m3.M3 else {}


def _own_pattern(config: Any, anatomy: Anatomy) -> str:
    sparse = {layer.number for layer in anatomy.full_layers}
    if config.model_type == m3.M3:
        sparse -= m3.dense_layers(config)
    return "".join("F" if layer in sparse else "D" for layer in range(anatomy.depth))


def narrow_indexers(layers: Sequence[AttentionLayer], topk: int | None) -> dict[str, Any]:
    """Settings for indexers that see only the slower half of the channels, and so not what is recent.

    There are none if RoPE leaves channels out, since those are the ones that the half would lack.
    """
    if not layers or any(len(x.table_channels) < x.head_dim for x in layers):
        return {}
    return {"index_dim": layers[0].head_dim // 4 * 2, "local_blocks": max((topk or DEFAULT_TOPK) // 4, 1)}


def resolve_settings(
    config: Any, anatomy: Anatomy, index_share: IndexShare | None = None, **given: Any
) -> MSAConfig:
    """What `convert` does to a model with this config, checked, with all sizes filled in."""
    fixed, own = checkpoint_settings(config), _own_pattern(config.get_text_config(), anatomy)
    given = {name: value for name, value in given.items() if value is not None}
    if index_share is not None:
        given["pattern"] = MSAConfig(own).with_index_share(index_share).pattern
        if "pattern" in fixed and given["pattern"] != fixed["pattern"]:
            given["pattern"] = MSAConfig(fixed["pattern"]).with_index_share(index_share).pattern
    for name in sorted(given.keys() & fixed.keys()):
        if given[name] != fixed[name]:
            raise ValueError(
                f"{'index_share' if name == 'pattern' else name} is {given[name]!r}, but the checkpoint has "
                f"{fixed[name]!r}: leave it None. msa_dist.nn.reconfigure changes topk, block_size, "
                "local_blocks, index_share, index_loss_weight and index_fp8 afterwards"
            )
    settings = MSAConfig(**{"pattern": own, **fixed, **given})
    if not fixed and stops_slow_channels(config.get_text_config()):
        narrow = narrow_indexers(anatomy.full_layers, settings.topk)
        settings = replace(settings, **narrow | given)
        if narrow and (settings.index_dim or 0) > narrow["index_dim"]:
            warnings.warn(
                f"with this RoPE, an index_dim above {narrow['index_dim']} loses retrieval", stacklevel=1
            )
    anatomy.check_pattern(settings.pattern)
    shapes = [
        settings.index_shape(x.heads, x.kv_heads, x.head_dim) for x in anatomy.full_layers or anatomy.layers
    ]
    heads, key_heads, dim = shapes[0]
    return replace(settings, index_heads=heads, index_key_heads=key_heads, index_dim=dim)


def store_settings(config: Any, settings: MSAConfig) -> None:
    config.msa = settings.to_stored()
    if config.model_type == m3.M3:
        m3.store_settings(config, settings)
