"""Selection for new tokens: the whole GPU scores the cached blocks, then a program ranks each query's."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import CachedTokens, SelectionRule
from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import tile_mask
from msa_dist.kernels.triton.decode_access import (
    cache_arguments,
    find_slots,
    head_of,
    load_cached,
    scratch,
    share_out,
    stages,
)
from msa_dist.kernels.triton.select import fp8_scale

_SCORES_AT_ONCE = 2**26
# Mostly unused, but with this many a warp holds whole rows of scores, and memory still bounds the loop.
_ROWS = 64
_RANKED_AT_ONCE = 8192
_COLUMNS = 64  # at least the largest topk


@triton.jit
def _visible_blocks(position, BLOCK: tl.constexpr):
    return (position + BLOCK) // BLOCK


@triton.jit(do_not_specialize=["k_batch", "k_token", "k_head", "positions", "new", "length", "each"])
def _decode_scores_kernel(
    index_q,
    index_k,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    UNIT: tl.constexpr,
    positions,
    slots,
    scores,
    new,
    length,
    each,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    dim: tl.constexpr,
    local_blocks: tl.constexpr,
    fp8: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
):
    group: tl.constexpr = heads // key_heads
    tiles = (new * group + ROWS - 1) // ROWS
    row, key_head = tl.program_id(0) // tiles // key_heads, tl.program_id(0) // tiles % key_heads
    pairs = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)  # of a token and an index head
    live = pairs < new * group
    tokens = row.to(tl.int64) * new + pairs // group
    queries = tokens * heads + key_head * group + pairs % group
    q = tl.load(index_q + queries[:, None] * dim + tl.arange(0, DIM)[None, :], tile_mask(live, dim, DIM), 0.0)
    if fp8:
        q = q.to(tl.float32)
        q = (q * fp8_scale(tl.max(tl.abs(q), axis=1))[:, None]).to(tl.float8e4nv)
    candidates = _visible_blocks(tl.max(tl.load(positions + tokens, live, other=-1)), BLOCK) - local_blocks

    head = head_of(index_k, row, k_batch, key_head, k_head, UNIT)
    scores += queries * (length // BLOCK)
    whole = tl.full([BLOCK], True, tl.int1)  # a block that competes is complete
    first = tl.program_id(1) * each
    for block in range(first, tl.minimum(first + each, candidates)):
        keys = find_slots(slots, row, length, block * BLOCK + tl.arange(0, BLOCK), whole)
        k = load_cached(head, keys, k_token, whole, UNIT, dim, DIM).to(index_q.dtype.element_ty)
        if fp8:
            k = k.to(tl.float32)
            scale = fp8_scale(tl.max(tl.abs(k)))
            k = (k * scale).to(tl.float8e4nv)
        score = tl.max(tl.dot(q, tl.trans(k)), axis=1)
        if fp8:
            score *= 1 / scale
        tl.store(scores + block, tl.where(score == score, score, -float("inf")), live)  # NaN ranks last


@triton.jit
def _count_larger(entries):
    """Along axis 0, where a thread sums its own registers and needs no shuffles."""
    return tl.sum((entries[:, None] > entries[None, :]).to(tl.int32), axis=0)


@triton.jit
def _largest(entries, COLUMNS: tl.constexpr, NO_ENTRY: tl.constexpr):
    """The `COLUMNS` largest, descending. Only `NO_ENTRY` may be there twice."""
    here = _count_larger(entries)[:, None] == tl.arange(0, COLUMNS)[None, :]
    return tl.max(tl.where(here, entries[:, None], NO_ENTRY), axis=0)


@triton.jit(do_not_specialize=["positions", "length"])
def _decode_rank_kernel(
    scores,
    positions,
    indices,
    length,
    heads: tl.constexpr,
    topk: tl.constexpr,
    local_blocks: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKED: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    NO_ENTRY: tl.constexpr = 2**32 - 2**63
    UNUSED: tl.constexpr = 2**30  # sorts after every block
    query = tl.program_id(0).to(tl.int64)
    scores += query * (length // BLOCK)
    candidates = _visible_blocks(tl.load(positions + query // heads), BLOCK) - local_blocks
    wanted: tl.constexpr = topk - local_blocks
    slots = tl.arange(0, COLUMNS)
    best = tl.full([COLUMNS], NO_ENTRY, tl.int64)
    if wanted > 0:
        to_beat = tl.full([], NO_ENTRY, tl.int64)
        for first in range(0, candidates, RANKED):
            blocks = first + tl.arange(0, RANKED // COLUMNS)[:, None] * COLUMNS + slots[None, :]
            bits = tl.load(scores + blocks, blocks < candidates, other=0.0).to(tl.int32, bitcast=True)
            # An entry is an integer that sorts by score, with ties to the lower block.
            order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
            entries = tl.where(blocks < candidates, order << 32 | (blocks ^ 0x7FFFFFFF), NO_ENTRY)
            # Each round takes the best that is left in every column, so two or three are usually enough.
            leaders = tl.max(entries, axis=0)
            while tl.max(leaders) > to_beat:
                best = _largest(tl.interleave(best, leaders), COLUMNS, NO_ENTRY)
                to_beat = tl.max(tl.where(slots == wanted - 1, best, NO_ENTRY))
                leaders = tl.max(tl.where(entries < leaders[None, :], entries, NO_ENTRY), axis=0)

    chosen = tl.where(best > NO_ENTRY, best.to(tl.int32) ^ 0x7FFFFFFF, -1)
    chosen = tl.where(slots < wanted, chosen, candidates + slots - wanted)
    chosen = tl.where((chosen >= 0) & (slots < topk), chosen, UNUSED + slots)
    place = _count_larger(-chosen)
    tl.store(indices + query * topk + place, tl.where(chosen < UNUSED, chosen, -1), place < topk)


@cache
def _score_tiles(block_size: int, dim: int, itemsize: int, fp8: bool, padded: bool) -> dict[str, Any]:
    if fp8 and tuning.architecture() < 89:
        raise ValueError("index_fp8 needs a GPU of compute capability 8.9 or later; leave it False")
    width = max(tuning.padded(dim), 32 if fp8 else 16)
    buffers = stages(block_size * width * itemsize, padded)
    return {"BLOCK": block_size, "ROWS": _ROWS, "DIM": width, "num_stages": buffers}


def select_from_cache(index_q: Tensor, index_k: Tensor, tokens: CachedTokens, rule: SelectionRule) -> Tensor:
    (batch, new, heads, dim), (_, length, key_heads, _) = index_q.shape, index_k.shape
    blocks = max(1, length // tokens.block_size)
    if new > (most := max(1, _SCORES_AT_ONCE // (batch * heads * blocks))):
        runs = [select_from_cache(index_q[:, run], index_k, some, rule) for run, some in tokens.in_runs(most)]
        return torch.cat(runs, dim=1)

    positions = tokens.positions.contiguous()
    scores = scratch(tokens, "scores", batch * new * heads * blocks, torch.float32)
    indices = positions.new_empty((batch, new, heads, rule.topk))
    units = batch * key_heads * ceil_div(new * (heads // key_heads), _ROWS)
    splits, each = share_out(blocks, units)
    with torch.cuda.device_of(index_q):
        _decode_scores_kernel[(units, splits)](
            index_q.contiguous(), *cache_arguments(index_k), positions, tokens.slots, scores,
            new, length, each, heads, key_heads, dim, rule.local_blocks, rule.fp8,
            **_score_tiles(tokens.block_size, dim, index_k.itemsize, rule.fp8, tokens.slots is not None),
        )  # fmt: skip
        _decode_rank_kernel[(batch * new * heads,)](
            scores, positions, indices, length, heads, rule.topk, rule.local_blocks,
            BLOCK=tokens.block_size, RANKED=_RANKED_AT_ONCE, COLUMNS=_COLUMNS, num_warps=8,
        )  # fmt: skip
    return indices
