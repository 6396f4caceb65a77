"""Keeps the index keys in a transformers cache, beside each layer's keys and values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

_SPARE_TOKENS = 1024


def cached_tokens(cache: Any) -> int:
    if cache is None:
        return 0
    cache = getattr(cache, "self_attention_cache", cache)
    if not isinstance(cache, DynamicCache):
        raise ValueError(
            f"a converted model cannot use a {type(cache).__name__}: leave cache_implementation unset, "
            "or pass a DynamicCache"
        )
    return cache.get_seq_length()


class _IndexKeys:
    """Grows in place, since copying the keys would take longer than the rest of a decoding step."""

    def __init__(self) -> None:
        self.buffer = torch.empty(0, 0, 0, 0)  # [batch, heads, tokens and spare ones, dim]
        self.tokens = 0

    def append(self, index_k: Tensor) -> Tensor:
        batch, new, heads, dim = index_k.shape
        past, self.tokens = self.tokens, self.tokens + new
        read_only = self.buffer.is_inference() and not torch.is_inference_mode_enabled()
        if not past or self.tokens > self.buffer.shape[2] or read_only:
            old, self.buffer = self.buffer, index_k.new_empty(batch, heads, self.tokens + _SPARE_TOKENS, dim)
            if past:
                self.buffer[:, :, :past] = old[:, :, :past]
        keys = self.buffer.transpose(1, 2)
        keys[:, past : self.tokens] = index_k.detach()
        return keys[:, : self.tokens] if past else index_k  # only a prompt has an index loss


# What beam search and assisted generation do to a layer of the cache, and what that does to the batch.
_REARRANGING: dict[str, Callable[..., Tensor] | None] = {
    "batch_repeat_interleave": lambda buffer, repeats: buffer.repeat_interleave(repeats, dim=0),
    "batch_select_indices": lambda buffer, indices: buffer[indices, ...],
    "reorder_cache": lambda buffer, beam_idx: buffer.index_select(0, beam_idx.to(buffer.device)),
    "crop": None,
    "reset": None,
}


def _on_both(layer: Any, method: str, *args: Any, **kwargs: Any) -> None:
    getattr(type(layer), method)(layer, *args, **kwargs)
    keys: _IndexKeys = layer.msa_index_keys
    keys.tokens = min(keys.tokens, layer.get_seq_length())
    if not keys.tokens:
        layer.msa_index_keys = _IndexKeys()
    elif rearrange := _REARRANGING[method]:
        keys.buffer = rearrange(keys.buffer, *args, **kwargs)


def append_index_keys(cache: Any, number: int, index_k: Tensor) -> Tensor:
    """Adds `[batch, tokens, heads, dim]` beside a layer's keys, and returns all of its index keys so far."""
    layer = getattr(cache, "self_attention_cache", cache).layers[number]
    if not hasattr(layer, "msa_index_keys"):
        layer.msa_index_keys = _IndexKeys()
        for method in _REARRANGING:
            setattr(layer, method, partial(_on_both, layer, method))
    return layer.msa_index_keys.append(index_k)
