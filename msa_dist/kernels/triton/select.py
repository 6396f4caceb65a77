"""Scores every earlier block for a tile of queries, keeping the best in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import Placement, ceil_div, power_of_two, upload
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import addresses, load_tile, rows_of
from msa_dist.kernels.triton.select_inputs import SelectionInputs

# Marks an unused slot. It sorts after every block and is the first to be replaced.
EMPTY_SLOT = tl.constexpr(1 << 30)
LOWEST_SCORE = tl.constexpr(-3.4e38)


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
    DIM: tl.constexpr,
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
    q = load_tile(index_q, rows, query_heads, live, dim, DIM)

    # The first slots hold the local blocks. They, and the slots past topk, can never be the lowest.
    slots = tl.arange(0, SLOTS)[None, :] + tl.zeros([ROWS, SLOTS], tl.int32)
    best_blocks = tl.where((slots < local_blocks) & (slots <= place), place - slots, EMPTY_SLOT + slots)
    best_scores = tl.where((slots < local_blocks) | (slots >= topk), float("inf"), -float("inf"))

    keys = addresses(index_k, tl.load(entry + 3) + tl.arange(0, BLOCK), key_head, DIM)
    if block_scales is not None:
        block_scales += tl.load(entry + 4) * key_heads + key_head
    for block in range(place + 1 - local_blocks):
        k = tl.load(keys) if dim == DIM else tl.load(keys, (tl.arange(0, DIM) < dim)[None, :], other=0.0)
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
        heads, key_heads, dim, topk, local_blocks,
        BLOCK=size, ROWS=tiles.rows, DIM=inputs.tile_width,
        SLOTS=max(2, power_of_two(topk)), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
