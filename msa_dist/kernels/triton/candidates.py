"""The cheaper selection: scouts rank the blocks, and the queries score only their run's candidates.

A run is too few queries to pay for loading its candidates' keys. So, as in attention, a program keeps a
block's keys and streams past them the runs that have it as a candidate.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import SelectionRule
from msa_dist.kernels.geometry import Placement, ceil_div, exclusive_cumsum, power_of_two, upload
from msa_dist.kernels.neighbours import MAX_BLOCKS, NEIGHBOURS, is_scouted, scouts
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import addresses, load_tile, rows_of, tile_width
from msa_dist.kernels.triton.select import LOWEST_SCORE, SelectionInputs, load_keys, quantize_queries

# The scouts' ranks, or the queries' scores, that are in memory at once.
SCORES_AT_ONCE = 1 << 27
_BLOCKS_A_PROGRAM = 32
_ROWS_A_PROGRAM = 4096
_RANKS_AT_ONCE = 2048
_RUN = tl.constexpr(NEIGHBOURS)
_MAX_BLOCKS = tl.constexpr(MAX_BLOCKS)
_NO_RANK = tl.constexpr(-(1 << 31))


@triton.jit
def _block_score(q, k, scale):
    score = tl.max(tl.dot(q, tl.trans(k)), axis=1) * scale
    return tl.where(score > LOWEST_SCORE, score, LOWEST_SCORE)


@triton.jit(do_not_specialize=["runs", "spans", "first_token", "first_block"])
def _scout_kernel(
    ahead,
    index_k,
    block_scales,
    first_local,
    ranks,
    runs,
    spans,
    first_token,
    first_block,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
):
    group: tl.constexpr = heads // key_heads
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # of a run and an index head
    first, key_head = tl.program_id(1) * SPAN, tl.program_id(2)
    run, head, live = pairs // group, key_head * group + pairs % group, pairs < runs * group
    ends = tl.load(first_local + run // (BLOCK // _RUN), live, other=0)
    q = load_tile(ahead, run, head, live, dim)

    blocks = first + tl.arange(0, SPAN)[None, :]
    scores = tl.zeros([ROWS, SPAN], tl.float32)
    keys = addresses(index_k, first_token + first * BLOCK + tl.arange(0, BLOCK), key_head, q.shape[1])
    for block in range(first, tl.minimum(first + SPAN, tl.max(ends))):
        scale = 1.0
        if block_scales is not None:
            scale = tl.load(block_scales + (first_block + block) * key_heads + key_head)
        scores = tl.where(blocks == block, _block_score(q, load_keys(keys, dim), scale)[:, None], scores)
        keys += BLOCK * index_k.row_stride

    # As integers, negative floats are in reverse order. Among equal scores the lower block ranks higher.
    bits = scores.to(tl.int32, bitcast=True) & -_MAX_BLOCKS
    rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) + (_MAX_BLOCKS - 1 - blocks)
    targets = ranks + ((run * heads + head).to(tl.int64) * spans * SPAN)[:, None] + blocks
    tl.store(targets, tl.where(blocks < ends[:, None], rank, _NO_RANK), live[:, None])


@triton.jit(do_not_specialize=["spans"])
def _best_kernel(ranks, blocks, spans, count: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr):
    """A row's ranks all differ, so bisection finds a threshold that exactly `count` of them reach."""
    width, columns = spans * SPAN, tl.arange(0, TILE)
    ranks += tl.program_id(0).to(tl.int64) * width
    low, high, reached = tl.full([], _NO_RANK, tl.int64), tl.full([], 1 << 31, tl.int64), 0
    while (reached != count) & (high - low > 1):
        middle, above = (low + high) >> 1, tl.zeros([TILE], tl.int32)
        for first in range(0, width, TILE):
            above += tl.load(ranks + first + columns, first + columns < width, _NO_RANK) >= middle.to(
                tl.int32
            )
        reached = tl.sum(above)
        low, high = tl.where(reached >= count, middle, low), tl.where(reached >= count, high, middle)

    blocks += tl.program_id(0).to(tl.int64) * count - 1
    for first in range(0, width, TILE):
        taken = tl.load(ranks + first + columns, first + columns < width, _NO_RANK) >= low.to(tl.int32)
        tl.store(blocks + tl.cumsum(taken.to(tl.int32)), first + columns, taken)
        blocks += tl.sum(taken.to(tl.int32))


@triton.jit(do_not_specialize=["entries", "tokens", "first_token", "first_block"])
def _rescore_kernel(
    index_q,
    index_k,
    block_scales,
    sorted_keys,
    key_ends,
    order,
    scores,
    entries,
    tokens,
    first_token,
    first_block,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    candidates: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
):
    """An entry is one candidate of a run and an index head. Sorted, they are dealt out in equal shares."""
    DIM: tl.constexpr = tile_width(dim, index_k.data.dtype.element_ty.primitive_bitwidth)
    begin = tl.program_id(0) * ENTRIES
    stop = tl.minimum(begin + ENTRIES, entries)
    while begin < stop:
        key = tl.load(sorted_keys + begin)
        end = tl.minimum(tl.load(key_ends + key), stop)
        block, key_head = key // key_heads, key % key_heads
        key_rows = first_token + block * BLOCK + tl.arange(0, BLOCK)
        k = load_keys(addresses(index_k, key_rows, key_head, DIM), dim)
        scale = 1.0
        if block_scales is not None:
            scale = tl.load(block_scales + first_block * key_heads + key)
        for first in range(begin, end, ROWS // _RUN):
            place, member = first + tl.arange(0, ROWS) // _RUN, tl.arange(0, ROWS) % _RUN
            entry = tl.load(order + place, place < end, other=0).to(tl.int32)
            row, head = entry // (candidates * heads) * _RUN + member, entry // candidates % heads
            q = load_tile(index_q, row, head, (place < end) & (row < tokens), dim)
            tl.store(scores + entry * _RUN + member, _block_score(q, k, scale), place < end)
        begin = end


@triton.jit(do_not_specialize=["tokens"])
def _choose_kernel(
    scores,
    blocks,
    first_local,
    rows,
    indices,
    tokens,
    heads: tl.constexpr,
    candidates: tl.constexpr,
    topk: tl.constexpr,
    local_blocks: tl.constexpr,
    BLOCK: tl.constexpr,
    CANDIDATES: tl.constexpr,
    LOCAL: tl.constexpr,
):
    run, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    slots, members = tl.arange(0, CANDIDATES)[None, :], tl.arange(0, _RUN)[:, None]
    entries, token = tl.program_id(0) * candidates + slots, run * _RUN + members
    left = tl.load(scores + entries * _RUN + members, slots < candidates, other=-float("inf"))
    for _ in range(topk - local_blocks):
        # The candidates ascend, so a tie goes to the lower block.
        left = tl.where(slots == tl.argmax(left, axis=1, tie_break_left=True)[:, None], -float("inf"), left)
    chosen = (left == -float("inf")) & (slots < candidates)

    targets = indices + (tl.load(rows + token, token < tokens, other=0) * heads + head) * topk
    block = tl.load(blocks + entries, slots < candidates)
    tl.store(targets + tl.cumsum(chosen.to(tl.int32), axis=1) - 1, block, chosen & (token < tokens))
    local = tl.arange(0, LOCAL)[None, :]
    block = tl.load(first_local + run // (BLOCK // _RUN)) + local
    tl.store(targets + (topk - local_blocks) + local, block, (local < local_blocks) & (token < tokens))


class _Chunk(NamedTuple):
    """Blocks of queries of one document, which need not follow each other."""

    tokens: slice  # of `Placement.order`
    first_local: Tensor  # device [blocks]: they choose among the blocks before this one
    width: int  # the largest of those
    first_token: int  # and `first_block`: the document's
    first_block: int


def _chunks(queries: Placement, rule: SelectionRule, heads: int, room: int) -> list[_Chunk]:
    documents, held = queries.documents, queries.held
    scouted = is_scouted(documents, rule)[held]
    starts = exclusive_cumsum(documents.block_length[held])[scouted]
    _, counts = documents.block_document[held[scouted]].unique_consecutive(return_counts=True)

    def of_document(blocks: Tensor, starts: Tensor) -> Iterator[_Chunk]:
        first_block = int(blocks[0] - documents.block_place[blocks[0]])
        first_local = documents.block_place[blocks] + 1 - rule.local_blocks
        a_block = documents.block_size * heads * max(int(first_local[-1]) // NEIGHBOURS, rule.candidates)
        for some in torch.arange(len(blocks), device="cpu").split(max(1, room // a_block)):
            end = starts[some[-1]] + documents.block_length[blocks[some[-1]]]
            tokens = slice(int(starts[some[0]]), int(end))
            width, first_token = int(first_local[some[-1]]), int(documents.block_start[first_block])
            yield _Chunk(tokens, upload(first_local[some], queries.device), width, first_token, first_block)

    by_document = zip(held[scouted].split(counts.tolist()), starts.split(counts.tolist()), strict=True)
    return [chunk for blocks, starts in by_document for chunk in of_document(blocks, starts)]


def unscouted(queries: Placement, rule: SelectionRule) -> Placement:
    """The queries near their documents' starts, for which every earlier block is a candidate."""
    start = queries.start.masked_fill(is_scouted(queries.documents, rule), -1)
    return Placement(queries.documents, start, queries.rows, queries.device)


def _find_candidates(ahead: Tensor, keys: SelectionInputs, chunk: _Chunk, size: int, count: int) -> Tensor:
    """int32 `[runs, heads, count]`, ascending."""
    (runs, heads, dim), key_heads = ahead.shape, keys.index_k.shape[1]
    spans = ceil_div(chunk.width, _BLOCKS_A_PROGRAM)
    ranks = ahead.new_empty((runs, heads, spans * _BLOCKS_A_PROGRAM), dtype=torch.int32)
    tiles = tuning.select(size, dim, 128)
    _scout_kernel[ceil_div(runs * heads // key_heads, tiles.rows), spans, key_heads](
        rows_of(ahead), rows_of(keys.index_k), keys.block_scales, chunk.first_local, ranks,
        runs, spans, chunk.first_token, chunk.first_block, heads, key_heads, dim,
        BLOCK=size, ROWS=tiles.rows, SPAN=_BLOCKS_A_PROGRAM, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    blocks = ranks.new_empty(runs, heads, count)
    _best_kernel[(runs * heads,)](ranks, blocks, spans, count, SPAN=_BLOCKS_A_PROGRAM, TILE=_RANKS_AT_ONCE)
    return blocks


def _score_candidates(
    index_q: Tensor, keys: SelectionInputs, chunk: _Chunk, size: int, blocks: Tensor
) -> Tensor:
    """`[runs, heads, candidates, NEIGHBOURS]`."""
    (tokens, heads, dim), key_heads, device = index_q.shape, keys.index_k.shape[1], index_q.device
    key_head = torch.arange(heads, dtype=torch.int32, device=device)[:, None] // (heads // key_heads)
    sorted_keys, order = torch.add(key_head, blocks, alpha=key_heads).flatten().sort(stable=True)
    every_key = torch.arange(chunk.width * key_heads, dtype=torch.int32, device=device)
    key_ends = torch.searchsorted(sorted_keys, every_key, right=True, out_int32=True)
    scores = blocks.new_empty((*blocks.shape, NEIGHBOURS), dtype=torch.float32)
    tiles, share = tuning.forward(size, dim), _ROWS_A_PROGRAM // NEIGHBOURS
    _rescore_kernel[(ceil_div(len(order), share),)](
        rows_of(index_q), rows_of(keys.index_k), keys.block_scales, sorted_keys, key_ends, order, scores,
        len(order), tokens, chunk.first_token, chunk.first_block, heads, key_heads, blocks.shape[2], dim,
        BLOCK=size, ROWS=tiles.rows, ENTRIES=share, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return scores


def select_scouted(
    index_q: Tensor, keys: SelectionInputs, queries: Placement, rule: SelectionRule, indices: Tensor
) -> None:
    """Fills the rows of `indices` that `unscouted` leaves out. `index_q` is not yet quantized."""
    size, heads = queries.documents.block_size, index_q.shape[1]
    for chunk in queries.derived(_chunks, rule, heads, SCORES_AT_ONCE):
        rows = queries.order[chunk.tokens].clone()  # a slice's address would be a compile key
        own = index_q.index_select(0, rows)
        ahead = scouts(own, size)
        if rule.fp8:
            own, ahead = quantize_queries(own), quantize_queries(ahead)
        blocks = _find_candidates(ahead, keys, chunk, size, rule.candidates)
        _choose_kernel[(len(ahead) * heads,)](
            _score_candidates(own, keys, chunk, size, blocks), blocks, chunk.first_local, rows, indices,
            len(rows), heads, rule.candidates, rule.topk, rule.local_blocks, BLOCK=size,
            CANDIDATES=power_of_two(rule.candidates), LOCAL=power_of_two(rule.local_blocks),
        )  # fmt: skip
