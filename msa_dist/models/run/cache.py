"""Keeps a layer's index keys in a transformers cache, behind each token's keys.

Whatever crops, reorders, copies or rebuilds the cache then carries them along. A dynamic cache's tensors are
views of longer ones, so that a new token copies nothing.
"""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer

from msa_dist.nn.indexer import Index
from msa_dist.op.tracing import untraced

Indexing = Callable[[], Index | None]

# Set for a step on a static cache whose kernels must serve any length, and never wait for the device.
replayable: ContextVar[bool] = ContextVar("msa_replayable_step", default=False)
_LEAST_ROOM, _ROOM_SHARE = 16, 32  # spare tokens, and the tokens for each more
# The longer tensor behind a cached one. The first to append takes it, so copies of a cache stay apart.
_room = WeakTensorKeyDictionary()


def is_static(cache: Any) -> bool:
    return isinstance(cache, StaticCache)


def cached_tokens(cache: Any) -> int:
    """It waits for the device if the cache is static."""
    if cache is None:
        return 0
    cache = getattr(cache, "self_attention_cache", cache)
    others = (
        {type(x).__name__ for x in cache.layers if type(x) is not StaticLayer} if is_static(cache) else None
    )
    if others or not isinstance(cache, DynamicCache | StaticCache):
        kind = type(cache).__name__ + (f" with a {min(others)}" if others else "")
        raise ValueError(
            f"a converted model cannot use a {kind}: leave cache_implementation unset, or pass a DynamicCache"
        )
    return int(cache.get_seq_length())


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


def _with_room(held: Tensor, like: Tensor, total: int) -> Tensor:
    """A tensor of at least `total` tokens that starts with `held`: the one behind it, if that will do."""
    longer = _room.pop(held, None)
    if longer is None or longer.shape[2] < total or longer.is_inference() > torch.is_inference_mode_enabled():
        shape = *like.shape[:2], total + max(_LEAST_ROOM, total // _ROOM_SHARE), like.shape[3]
        longer = like.new_empty(shape, dtype=torch.promote_types(held.dtype, like.dtype))
        if held.numel():
            longer[:, :, : held.shape[2]] = held
    return longer


def _appended(held: Tensor, new: Tensor) -> Tensor:
    past = held.shape[2] if held.numel() else 0
    longer = _with_room(held, new, total := past + new.shape[2])
    longer[:, :, past:total] = new
    _room[view := longer[:, :, :total]] = longer
    return view


def static_twin(cache: DynamicCache, config: Any, least_room: int) -> StaticCache:
    """A static cache on the tensors behind a dynamic one. `show_tokens` lets that see what it adds."""
    past, whole = cache.get_seq_length(), []
    for layer in cache.layers:
        whole.append([_with_room(x, x, past + least_room) for x in (layer.keys, layer.values)])
        layer.keys, layer.values = (x[:, :, :past] for x in whole[-1])  # which frees an outgrown tensor
    twin = StaticCache(config, max_cache_len=min(x.shape[2] for pair in whole for x in pair))
    for layer, pair in zip(twin.layers, whole, strict=True):
        layer.lazy_initialization(*(x[..., :0] for x in pair))
        layer.keys, layer.values = (x[:, :, : layer.max_cache_len] for x in pair)
        layer.keys[:, :, past:] = layer.values[:, :, past:] = 0
        layer.cumulative_length.fill_(past)
    return twin


def show_tokens(twin: StaticCache, cache: DynamicCache, tokens: int) -> None:
    for layer, whole in zip(cache.layers, twin.layers, strict=True):
        layer.keys, layer.values = whole.keys[:, :, :tokens], whole.values[:, :, :tokens]


def _add(
    cache: Any, number: int, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """`cache.update`. A backward would need the tensors as they were, so under gradients it copies them."""
    layer: Any = cache.layers[number] if number < len(cache.layers) else None
    if (
        getattr(type(layer), "update", None) is not DynamicLayer.update
        or cache.offloading
        or torch.is_grad_enabled()
    ):
        return cache.update(keys, values, number, *args, **kwargs)
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = _appended(layer.keys, keys), _appended(layer.values, values)
    return layer.keys, layer.values


def _make_room(layer: Any, past: int, keys: Tensor, values: Tensor) -> None:
    """In a static layer, which would give the values as many heads as the keys."""
    if past + keys.shape[2] > layer.max_cache_len:
        raise ValueError(f"the static cache is full at {layer.max_cache_len} tokens: raise its max_cache_len")
    if not layer.is_initialized or layer.keys[:, :, 0].shape != keys[:, :, 0].shape:
        layer.keys = layer.values = None  # those that were allocated ahead have no room for index keys
        layer.lazy_initialization(keys, values[..., :0])
        layer.values = values.new_zeros(*values.shape[:2], layer.max_cache_len, values.shape[3])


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
    index, keys = indexing(), key_states
    past = None if replayable.get() else int(cache.get_seq_length(layer_idx))
    if index is not None:
        parts = key_states.transpose(1, 2), index[1].detach()
        keys = torch.cat([part.flatten(2) for part in parts], dim=2)[:, None]
    if past and (rows := len(cache.layers[layer_idx].keys)) != len(keys):
        raise ValueError(
            f"the cache has {rows} row(s), and the batch {len(keys)}: match them with the cache's "
            "batch_repeat_interleave or batch_select_indices"
        )
    if past and cache.layers[layer_idx].keys.shape[1::2] != keys.shape[1::2]:
        raise ValueError(
            f"the cache lacks keys of layer {layer_idx}, or has others: it must come from this converted "
            "model, with the same index_share"
        )
    if is_static(cache) and past is not None:
        _make_room(cache.layers[layer_idx], past, keys, value_states)
    keys, values = _add(cache, layer_idx, keys, value_states, *args, **kwargs)
    if is_static(cache) and past is not None:
        keys, values = (x[:, :, : past + key_states.shape[2]] for x in (keys, values))
    if index is not None:
        stored = keys[:, 0].split([part.shape[2:].numel() for part in parts], dim=2)
        k, index_k = (x.unflatten(2, part.shape[2:]) for x, part in zip(stored, parts, strict=True))
        keys = k.transpose(1, 2)
        index = index if past == 0 else (index[0], index_k)  # only a prompt has an index loss
    found.append(index)
    return keys, values
