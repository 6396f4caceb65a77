"""Keeps a layer's index keys in a transformers cache, behind each token's keys.

Whatever crops, reorders, copies or rebuilds the cache then carries them along.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from msa_dist.nn.indexer import Index
from msa_dist.op.tracing import untraced

Indexing = Callable[[], Index | None]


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


def with_index_keys(cache: Any, indexing: Indexing, found: list[Index | None]) -> Any:
    """The same cache for one attention layer's call, whose `update` also adds the index keys.

    `found` then gets the layer's index, with the keys of all tokens so far.
    """
    stand_in = copy.copy(cache)  # it shares the list of layers
    if hasattr(cache, "self_attention_cache"):
        stand_in.self_attention_cache = with_index_keys(cache.self_attention_cache, indexing, found)
    else:
        stand_in.update = partial(_update, cache, indexing, found)
    return stand_in


@untraced
def _update(
    cache: Any,
    indexing: Indexing,
    found: list[Index | None],
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """The states are `[batch, heads, tokens, dim]`. With index keys, the cache holds one wide head."""
    index, past, keys = indexing(), cache.get_seq_length(layer_idx), key_states
    if index is not None:
        parts = key_states.transpose(1, 2), index[1].detach()
        keys = torch.cat([part.flatten(2) for part in parts], dim=2)[:, None]
    if past and cache.layers[layer_idx].keys.shape[1::2] != keys.shape[1::2]:
        raise ValueError(
            f"the cache lacks keys of layer {layer_idx}, or has others: it must come from this converted "
            "model, with the same index_share"
        )
    keys, values = cache.update(keys, value_states, layer_idx, *args, **kwargs)
    if index is not None:
        stored = keys[:, 0].split([part.shape[2:].numel() for part in parts], dim=2)
        k, index_k = (x.unflatten(2, part.shape[2:]) for x, part in zip(stored, parts, strict=True))
        keys = k.transpose(1, 2)
        index = (index[0], index_k) if past else index  # only a prompt has an index loss
    found.append(index)
    return keys, values
