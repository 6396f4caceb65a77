"""Attention of new tokens to a cache: each program takes a share of the keys, and the results are merged.

A selection has few shares, and the last program to finish merges them. That spares the host a launch.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import CachedTokens
from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import LOG2_E, tile_mask
from msa_dist.kernels.triton.decode_access import (
    PROGRAMS,
    cache_arguments,
    find_slots,
    head_of,
    load_cached,
    scratch,
    share_out,
    stages,
)

_ROWS = 64
_KEYS = 64
_MERGED_AT_ONCE = 32
_MERGED_IN_A_WARP = 1 << 12
_STRIDES = [f"{name}_{axis}" for name in "kv" for axis in ("batch", "token", "head")]


@triton.jit
def _weigh_shares(lse, sinks, heads):
    """A share weighs `exp2(lse - shift) / total`, along the last axis. A sink is a share with no output."""
    peak = tl.max(lse, axis=-1)
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * 1.4426950408889634  # to base 2
        peak = tl.maximum(peak, sink)
    shift = tl.where(peak == -float("inf"), 0.0, peak)
    total = tl.sum(tl.exp2(lse - tl.expand_dims(shift, -1)), axis=-1)
    if sinks is not None:
        total += tl.exp2(sink - shift)
    return shift, tl.where(total == 0, 1.0, total)


@triton.jit
def _merge_shares(
    partials,
    splits,
    live,
    sinks,
    heads,
    dim: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SHARES: tl.constexpr,
):
    """`partials` has a pointer for each row. The loads pass L1, since other programs wrote them."""
    shares, columns = tl.arange(0, SHARES)[None, :], tl.arange(0, DIM)[None, None, :]
    sources, held = partials[:, None] + shares * WIDTH, live[:, None] & (shares < splits)
    lse = tl.load(sources + dim, held, other=-float("inf"), cache_modifier=".cg")
    outs = tl.load(
        sources[:, :, None] + columns, held[:, :, None] & (columns < dim), 0.0, cache_modifier=".cg"
    )
    shift, total = _weigh_shares(lse, sinks, heads)
    return tl.sum(outs * tl.exp2(lse - shift[:, None])[:, :, None], axis=1) / total[:, None]


@triton.jit(do_not_specialize=[*_STRIDES, "positions", "sinks", "new", "length", "each"])
def _decode_attention_kernel(
    q,
    k,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    K_UNIT: tl.constexpr,
    v,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    V_UNIT: tl.constexpr,
    indices,
    positions,
    slots,
    sinks,
    partials,
    arrivals,
    result,
    scale,  # for exponents in base 2
    new,
    length,
    each,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    topk: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    SHARES: tl.constexpr,
):
    # A tile's pairs of a token and a query head read the same keys, so with a selection it holds one token.
    together = new if indices is None else 1
    tiles = (together * group + ROWS - 1) // ROWS
    unit = tl.program_id(0) // tiles
    head, first_token = unit % index_heads, (unit // index_heads).to(tl.int64) * together
    row = first_token // new
    pairs = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    live = pairs < together * group
    tokens = first_token + pairs // group
    queries = (tokens * index_heads + head) * group + pairs % group
    columns = tl.arange(0, DIM)[None, :]
    q_tile = tl.load(q + queries[:, None] * dim + columns, tile_mask(live, dim, DIM), other=0.0)
    own = tl.load(positions + tokens, live, other=-1)
    last = tl.max(own)
    k = head_of(k, row, k_batch, head // (index_heads // kv_heads), k_head, K_UNIT)
    v = head_of(v, row, v_batch, head // (index_heads // kv_heads), v_head, V_UNIT)

    peak = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, DIM], tl.float32)
    steps = (last + KEYS) // KEYS if indices is None else topk * (BLOCK // KEYS)
    first = tl.program_id(1) * each
    for step in range(first, tl.minimum(first + each, steps)):
        start = step * KEYS
        if indices is not None:
            start = tl.load(indices + unit.to(tl.int64) * topk + start // BLOCK) * BLOCK + start % BLOCK
        keys = start + tl.arange(0, KEYS)  # negative for an unused slot
        held = (keys >= 0) & (keys <= last)
        key_slots = find_slots(slots, row, length, keys, held)
        k_tile = load_cached(k, key_slots, k_token, held, K_UNIT, dim, DIM).to(q_tile.dtype)
        v_tile = load_cached(v, key_slots, v_token, held, V_UNIT, dim, DIM).to(q_tile.dtype)
        scores = tl.dot(q_tile, tl.trans(k_tile)) * scale
        scores = tl.where(held[None, :] & (keys[None, :] <= own[:, None]), scores, -float("inf"))
        earlier, peak = peak, tl.maximum(peak, tl.max(scores, axis=1))
        shift = tl.where(peak == -float("inf"), 0.0, peak)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(earlier - shift)
        total = total * decay + tl.sum(weights, axis=1)
        out = tl.dot(weights.to(v_tile.dtype), v_tile, out * decay[:, None])

    total = tl.where(total == 0, 1.0, total)
    splits, mask = tl.num_programs(1), tile_mask(live, dim, DIM)
    partials += queries * splits * WIDTH
    tl.store(partials[:, None] + tl.program_id(1) * WIDTH + columns, out / total[:, None], mask)
    tl.store(partials + tl.program_id(1) * WIDTH + dim, peak + tl.log2(total), live)
    if indices is not None:
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals + tl.program_id(0), 0)  # for the next layer
            heads = queries % (index_heads * group)
            merged = _merge_shares(partials, splits, live, sinks, heads, dim, WIDTH, DIM, SHARES)
            tl.store(result + queries[:, None] * dim + columns, merged, mask)


@triton.jit(do_not_specialize=["sinks", "splits"])
def _decode_merge_kernel(
    partials,
    out,
    sinks,
    splits,
    heads: tl.constexpr,
    dim: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    query = tl.program_id(0).to(tl.int64)
    partials += query * splits * WIDTH
    every = tl.arange(0, MOST_SPLITS)
    lse = tl.load(partials + every * WIDTH + dim, every < splits, other=-float("inf"))
    shift, total = _weigh_shares(lse, sinks, query % heads)

    columns = tl.arange(0, DIM)
    merged = tl.zeros([ROWS, DIM], tl.float32)
    for first in range(0, splits, ROWS):
        some = first + tl.arange(0, ROWS)
        weights = tl.exp2(tl.load(partials + some * WIDTH + dim, some < splits, other=-float("inf")) - shift)
        sources = partials + some[:, None] * WIDTH + columns[None, :]
        merged += weights[:, None] * tl.load(sources, tile_mask(some < splits, dim, DIM), other=0.0)
    tl.store(out + query * dim + columns, tl.sum(merged, axis=0) / total, columns < dim)


@cache
def _tiles(block_size: int, dim: int, itemsize: int, group: int, dense: bool, padded: bool) -> dict[str, Any]:
    width = tuning.padded(dim)
    rows, keys = (_ROWS, _KEYS) if dense else (min(_ROWS, tuning.padded(group)), min(_KEYS, block_size))
    rows, keys, warps = (16, min(keys, 32), 8) if tuning.is_wide(dim) else (rows, keys, 4)
    buffers = stages(2 * keys * width * itemsize, padded)
    shares = min(8, max(1, _MERGED_IN_A_WARP * warps // (rows * width)))
    return {
        "BLOCK": block_size,
        "ROWS": rows,
        "KEYS": keys,
        "DIM": width,
        "SHARES": shares,
        "num_warps": warps,
        "num_stages": buffers,
    }


def attend_to_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    tokens: CachedTokens,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    (batch, new, heads, dim), (_, length, kv_heads, _) = q.shape, k.shape
    index_heads, topk = (kv_heads, 0) if indices is None else indices.shape[2:]
    group, itemsize = heads // index_heads, max(k.itemsize, v.itemsize)
    tiles = _tiles(tokens.block_size, dim, itemsize, group, indices is None, tokens.slots is not None)
    together, keys = (new, length) if indices is None else (1, topk * tokens.block_size)
    units = batch * new // together * index_heads * ceil_div(together * group, tiles["ROWS"])
    splits, each = share_out(
        ceil_div(keys, tiles["KEYS"]), units, PROGRAMS if indices is None else tiles["SHARES"]
    )

    width = dim + 8  # an output, its log-sum-exp in base 2, and a gap that keeps rows aligned
    partials = scratch(tokens, "partials", batch * new * heads * splits * width, torch.float32)
    arrivals, out = scratch(tokens, "arrivals", units, torch.int32), q.new_empty(q.shape)
    sinks = None if sinks is None else sinks.contiguous()
    with torch.cuda.device_of(q):
        _decode_attention_kernel[(units, splits)](
            q.contiguous(), *cache_arguments(k), *cache_arguments(v), indices,
            tokens.positions.contiguous(), tokens.slots, sinks, partials, arrivals, out, scale * LOG2_E.value,
            new, length, each, group, index_heads, kv_heads, dim, topk, width, **tiles,
        )  # fmt: skip
        if indices is None:
            _decode_merge_kernel[(batch * new * heads,)](
                partials, out, sinks, splits, heads, dim, width, tiles["DIM"], PROGRAMS, _MERGED_AT_ONCE
            )
    return out
