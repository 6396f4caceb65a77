"""Scores every earlier block for a tile of queries, keeping the best in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import FP8_EXPONENT, FP8_MAX_SHIFT
from msa_dist.kernels.geometry import Placement, ceil_div, power_of_two, upload
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import addresses, aligned, load_tile, rows_of, store_tile

# Marks an unused slot. It sorts after every block and is the first to be replaced.
EMPTY_SLOT = tl.constexpr(1 << 30)
LOWEST_SCORE = tl.constexpr(-3.4e38)
_QUERY_ROWS = 32


@triton.jit
def fp8_scale(magnitude, exponent: tl.constexpr = FP8_EXPONENT, most: tl.constexpr = FP8_MAX_SHIFT):
    shift = exponent + 126 - (magnitude.to(tl.int32, bitcast=True) >> 23)
    return ((tl.minimum(tl.maximum(shift, -most), most) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["pairs"])
def _quantize_queries_kernel(
    source, target, pairs, heads: tl.constexpr, dim: tl.constexpr, ROWS: tl.constexpr
):
    pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = load_tile(source, pair // heads, pair % heads, pair < pairs, dim).to(tl.float32)
    tile *= fp8_scale(tl.max(tl.abs(tile), axis=1))[:, None]
    store_tile(target, pair // heads, pair % heads, pair < pairs, tile, dim)


@triton.jit
def _pack_keys_kernel(
    source,
    target,
    blocks,
    packed_start,
    inverse_scales,
    heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
):
    block, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    keys = tl.arange(0, BLOCK)
    live = keys < tl.load(blocks + 3 * block + 1)
    tile = load_tile(source, tl.load(blocks + 3 * block) + keys, head, live, dim)
    if inverse_scales is not None:
        tile = tile.to(tl.float32)
        scale = fp8_scale(tl.max(tl.abs(tile)))
        tile *= scale
        tl.store(inverse_scales + tl.program_id(0), 1 / scale)
    store_tile(target, tl.load(packed_start + block) + keys, head, live, tile, dim)


def quantize_queries(index_q: Tensor) -> Tensor:
    rows, heads, dim = index_q.shape
    quantized = index_q.new_empty(index_q.shape, dtype=torch.float8_e4m3fn)
    _quantize_queries_kernel[(ceil_div(rows * heads, _QUERY_ROWS),)](
        rows_of(index_q), rows_of(quantized), rows * heads, heads, dim, ROWS=_QUERY_ROWS
    )
    return quantized


def _packed_starts(keys: Placement) -> Tensor:
    return upload(keys.documents.block_start, keys.device)


def _pack_keys(index_k: Tensor, keys: Placement, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the keys in packed order and, with `fp8`, `[blocks, heads]` factors that undo their scales."""
    documents, (_, heads, dim) = keys.documents, index_k.shape
    packed = index_k.new_empty((documents.tokens, heads, dim), dtype=torch.float8_e4m3fn if fp8 else None)
    inverse_scales = index_k.new_empty((documents.blocks, heads), dtype=torch.float32) if fp8 else None
    _pack_keys_kernel[(documents.blocks * heads,)](
        rows_of(index_k), rows_of(packed), keys.table, keys.derived(_packed_starts),
        inverse_scales, heads, dim, BLOCK=documents.block_size,
    )  # fmt: skip
    return packed, inverse_scales


class SelectionInputs(NamedTuple):
    index_q: Tensor
    index_k: Tensor  # in packed order, so that the inner loop walks it with no table in between
    block_scales: Tensor | None  # [blocks, key heads], in FP8


def prepare_inputs(index_q: Tensor, index_k: Tensor, keys: Placement, fp8: bool) -> SelectionInputs:
    """Packs the keys, and in FP8 scales keys and queries as `SelectionRule` describes."""
    block_scales = None
    if fp8:
        if tuning.architecture() < 89:
            raise ValueError("fp8=True needs a GPU of compute capability 8.9 or later; leave it False")
        index_q = quantize_queries(index_q)
    if fp8 or not torch.equal(keys.start, keys.documents.block_start):
        index_k, block_scales = _pack_keys(index_k, keys, fp8)
    return SelectionInputs(aligned(index_q), aligned(index_k), block_scales)


@triton.jit
def load_keys(keys, dim: tl.constexpr):
    """A whole block, from its `addresses`."""
    DIM: tl.constexpr = keys.shape[1]
    return tl.load(keys) if dim == DIM else tl.load(keys, (tl.arange(0, DIM) < dim)[None, :], other=0.0)


@triton.jit
def _select_kernel(
    index_q,
    index_k,
    block_scales,
    query_blocks,
    indices,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    dim: tl.constexpr,
    topk: tl.constexpr,
    local_blocks: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    group: tl.constexpr = heads // key_heads
    tiles: tl.constexpr = (BLOCK * group + ROWS - 1) // ROWS
    entry = query_blocks + 5 * (tl.program_id(0) // (tiles * key_heads))
    key_head = tl.program_id(0) // tiles % key_heads
    first_pair = tl.program_id(0) % tiles * ROWS
    length = tl.load(entry + 1)
    if first_pair >= length * group:
        return
    place = tl.load(entry + 2)

    pairs = first_pair + tl.arange(0, ROWS)  # of a token and an index head
    live = pairs < length * group
    rows = tl.load(entry) + pairs // group
    query_heads = key_head * group + pairs % group
    q = load_tile(index_q, rows, query_heads, live, dim)

    # The first slots hold the local blocks. They, and the slots past topk, can never be the lowest.
    slots = tl.arange(0, SLOTS)[None, :] + tl.zeros([ROWS, SLOTS], tl.int32)
    best_blocks = tl.where((slots < local_blocks) & (slots <= place), place - slots, EMPTY_SLOT + slots)
    best_scores = tl.where((slots < local_blocks) | (slots >= topk), float("inf"), -float("inf"))

    keys = addresses(index_k, tl.load(entry + 3) + tl.arange(0, BLOCK), key_head, q.shape[1])
    if block_scales is not None:
        block_scales += tl.load(entry + 4) * key_heads + key_head
    for block in range(place + 1 - local_blocks):
        k = load_keys(keys, dim)
        keys += BLOCK * index_k.row_stride
        score = tl.max(tl.dot(q, tl.trans(k)), axis=1)
        if block_scales is not None:
            score *= tl.load(block_scales + block * key_heads)
        # A NaN or -inf still fills an empty slot, so that every query gets its full count of blocks.
        score = tl.where(score > LOWEST_SCORE, score, LOWEST_SCORE)[:, None]
        lowest = tl.min(best_scores, axis=1)[:, None]
        # Ties go to the lower block: the highest of the equally bad leaves, and only for a better score.
        leaving = tl.max(tl.where(best_scores == lowest, best_blocks, -1), axis=1)[:, None]
        replace = (best_blocks == leaving) & (score > lowest)
        best_scores = tl.where(replace, score, best_scores)
        best_blocks = tl.where(replace, block, best_blocks)

    best_blocks = tl.sort(best_blocks, dim=1)
    targets = indices + ((rows.to(tl.int64) * heads + query_heads) * topk)[:, None] + slots
    tl.store(targets, tl.where(best_blocks >= EMPTY_SLOT, -1, best_blocks), live[:, None] & (slots < topk))


def select(inputs: SelectionInputs, queries: Placement, local_blocks: int, indices: Tensor) -> None:
    """Fills `indices`, which holds -1."""
    index_q, index_k, block_scales = inputs
    documents, (_, heads, topk) = queries.documents, indices.shape
    (_, key_heads, dim), size = index_k.shape, documents.block_size

    # The longest loops start first, so that none is left running alone at the end.
    held = queries.held[documents.block_place[queries.held].argsort(descending=True, stable=True)]
    document_start = documents.bounds[documents.block_document]
    first_block = torch.arange(documents.blocks, device="cpu") - documents.block_place
    columns = (queries.start, documents.block_length, documents.block_place, document_start, first_block)
    query_blocks = upload(torch.stack(columns, dim=1)[held], index_q.device)

    pairs = size * heads // key_heads
    tiles = tuning.select(size, dim, pairs)
    _select_kernel[(len(held) * key_heads * ceil_div(pairs, tiles.rows),)](
        rows_of(index_q), rows_of(index_k), block_scales, query_blocks, indices,
        heads, key_heads, dim, topk, local_blocks, BLOCK=size, ROWS=tiles.rows,
        SLOTS=max(2, power_of_two(topk)), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
