"""Finds the blocks that many neighbouring queries take, whose forward then needs no partials.

A *tile* is a few consecutive queries of one block, with all heads of one index head. A kernel walks each
tile's shared blocks with an online softmax, and a query sits out those that it did not take. The other edges
stay tasks, and their merge goes on from the tile's result.

The queries that end at a tile's first vote on its shared blocks. A vote of the tile's own would share more,
but then a later token could change an earlier one's rounding.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Work
from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.triton.sparse_plan import SparsePlan

_VOTERS, _FEWEST_VOTES = 8, 3
# A list starts with its tile's first row, offset in its block, queries, and number of blocks. Then come
# pairs of a block and a mask of the queries that take it.
HEADER = 4
OWN_BLOCK = 1 << 30  # in a mask


@triton.jit
def _takes(blocks, indices, row, head, heads: tl.constexpr, topk: tl.constexpr):
    """1 where the row takes the block. A slot at a time, so that no thread needs another's registers."""
    takes = tl.zeros_like(blocks)
    for slot in tl.static_range(topk):
        takes |= blocks == tl.load(indices + (row * heads + head) * topk + slot)
    return takes


@triton.jit
def _share_kernel(
    held,
    blocks,
    indices,
    rest,
    lists,
    heads: tl.constexpr,
    topk: tl.constexpr,
    queries: tl.constexpr,
    block_tiles: tl.constexpr,
    voters: tl.constexpr,
    fewest_votes: tl.constexpr,
    list_size: tl.constexpr,
    header: tl.constexpr,
    own_block: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
):
    own, offset = tl.load(held + tl.program_id(0) // block_tiles), tl.program_id(0) % block_tiles * queries
    first_row, place = tl.load(blocks + 3 * own) + offset, tl.load(blocks + 3 * own + 2)
    head, count = tl.program_id(1), tl.minimum(tl.load(blocks + 3 * own + 1) - offset, queries)
    query, slot = tl.arange(0, QUERIES)[:, None], tl.arange(0, SLOTS)[None, :]
    edges, live = ((first_row + query) * heads + head) * topk + slot, (query < count) & (slot < topk)
    taken = tl.load(indices + edges, live, other=-1)

    # The block before may be on another rank, and its last queries then have no vote.
    block_before, votes = tl.load(blocks + 3 * own - 3, place > 0, other=-1), tl.zeros_like(taken)
    for back in range(tl.where(count <= 0, 0, tl.where(block_before < 0, min(voters, offset + 1), voters))):
        row = tl.where(back <= offset, first_row - back, block_before + BLOCK + offset - back)
        votes += _takes(taken, indices, row, head, heads, topk)
    shared = (taken >= 0) & ((votes >= fewest_votes) | (taken == place))
    # With fewer, the tile would not pay for loading its queries and storing its result.
    worth_it = 2 * tl.sum((shared & (query == 0)).to(tl.int32)) > topk
    shared &= worth_it

    takers = tl.zeros_like(taken)
    for member in range(tl.where(worth_it, count, 0)):
        takers |= _takes(taken, indices, first_row + member, head, heads, topk) << member
    # A block is listed where its first taker has it, so later queries change no earlier one's order.
    listed = shared & (takers & ((1 << query) - 1) == 0)
    number = tl.reshape(tl.cumsum(tl.reshape(listed.to(tl.int32), [QUERIES * SLOTS])), [QUERIES, SLOTS])
    entry = lists + list_size * (head.to(tl.int64) * tl.num_programs(0) + tl.program_id(0))
    tl.store(entry + header - 2 + 2 * number, own - place + taken, listed)
    tl.store(entry + header - 1 + 2 * number, takers | tl.where(taken == place, own_block, 0), listed)
    tl.store(entry, first_row)
    tl.store(entry + 1, offset)
    tl.store(entry + 2, count)
    tl.store(entry + 3, tl.max(number))

    left = (taken >= 0) & ~shared
    tl.store(rest + edges - slot + tl.cumsum(left.to(tl.int32), axis=1) - 1, taken, left)


class Sharing(NamedTuple):
    lists: Tensor  # [index heads, tiles, entries]
    rest: SparsePlan


class SharingPlan(SparsePlan):
    """For the backward it is a `SparsePlan` of all edges. Only a forward asks for its `sharing`."""

    def __init__(self, work: Work, indices: Tensor, tile_queries: int) -> None:
        super().__init__(work, indices)
        self._indices, self._tile_queries = indices, tile_queries

    @cached_property
    def sharing(self) -> Sharing:
        indices, queries = self._indices, self.work.queries
        (_, heads, topk), size = indices.shape, queries.documents.block_size
        block_tiles, most_blocks = ceil_div(size, self._tile_queries), 1 + _VOTERS * topk // _FEWEST_VOTES
        lists = indices.new_empty(heads, len(queries.held) * block_tiles, HEADER + 2 * most_blocks)
        # Each row's other blocks move to its front, where the merge finds them soonest.
        rest = indices.new_full(indices.shape, -1)
        tile, slots = power_of_two(self._tile_queries), power_of_two(topk)
        with torch.cuda.device_of(indices):
            _share_kernel[lists.shape[1], heads](
                queries.held_on_device, queries.table, indices.contiguous(), rest, lists,
                heads, topk, self._tile_queries, block_tiles, _VOTERS, _FEWEST_VOTES,
                lists.shape[2], HEADER, OWN_BLOCK,
                BLOCK=size, QUERIES=tile, SLOTS=slots, num_warps=max(1, tile * slots // 256),
            )  # fmt: skip
        return Sharing(lists, SparsePlan(self.work, rest))
