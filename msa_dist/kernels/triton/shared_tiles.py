"""The forward for blocks that many neighbouring queries take, which needs no partials.

A *tile* is a few consecutive queries of one block, with all heads of one index head. Its program walks the
tile's shared blocks with an online softmax, and a query sits out those that it did not take. The other edges
stay tasks, and their merge goes on from the tile's result.

The queries that end at a tile's first vote on its shared blocks. A vote of the tile's own would share more,
but then a later token could change an earlier one's rounding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Keys, Work
from msa_dist.kernels.geometry import upload
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import LN_2, LOG2_E, Rows, load_tile, rows_of, store_tile
from msa_dist.kernels.triton.sparse_plan import SparsePlan

# Off until it is measured on a GPU.
ENABLED = False
_VOTERS, _FEWEST_VOTES = tl.constexpr(8), tl.constexpr(3)
# A tile with fewer would not pay for loading its queries and storing its result.
FEWEST_BLOCKS = 4
_MOST_QUERIES = 32  # the bits of a mask


@triton.jit
def _locate_tile(held, blocks, QUERIES: tl.constexpr, BLOCK: tl.constexpr):
    """Its block, that block's length, and the tile's first row and first offset in the block."""
    own = tl.load(held + tl.program_id(0) // (BLOCK // QUERIES))
    offset = tl.program_id(0) % (BLOCK // QUERIES) * QUERIES
    return own, tl.load(blocks + 3 * own + 1), tl.load(blocks + 3 * own) + offset, offset


@triton.jit
def _voter_row(back, first_row, offset, block_before, BLOCK: tl.constexpr):
    """-1 if it is in another document or on another rank."""
    before = tl.where(block_before < 0, -1, block_before + BLOCK + offset - back)
    return tl.where(back <= offset, first_row - back, before)


@triton.jit
def _share_kernel(
    held,
    blocks,
    block_part,
    indices,
    rest,
    lists,
    heads: tl.constexpr,
    topk: tl.constexpr,
    fewest_blocks: tl.constexpr,
    room: tl.constexpr,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    own, length, first_row, offset = _locate_tile(held, blocks, QUERIES, BLOCK)
    head, place, slots = tl.program_id(1), tl.load(blocks + 3 * own + 2), tl.arange(0, SLOTS)
    entry = lists + 2 * room * (tl.program_id(0).to(tl.int64) * heads + head)
    block_before = tl.load(blocks + 3 * own - 3, place > 0, other=-1)
    voter, slot = tl.arange(0, _VOTERS * SLOTS) // SLOTS, tl.arange(0, _VOTERS * SLOTS) % SLOTS
    rows = _voter_row(voter, first_row, offset, block_before, BLOCK)
    votes = (rows >= 0) & (slot < topk) & (offset < length)
    named = tl.load(indices + (rows * heads + head) * topk + slot, votes, other=-1)

    # A block is listed where its latest voter names it.
    count, named_later = tl.zeros_like(named), tl.zeros_like(named)
    for back in range(_VOTERS):
        row = _voter_row(back, first_row, offset, block_before, BLOCK)
        has_row = (row >= 0) & (offset < length)
        theirs = tl.load(indices + (row * heads + head) * topk + slots, has_row & (slots < topk), other=-1)
        agrees = tl.max((named[:, None] == theirs[None, :]).to(tl.int32), axis=1)
        count += agrees
        named_later |= tl.where(back < voter, agrees, 0)
    listed = (named >= 0) & (named != place) & (count >= _FEWEST_VOTES) & (named_later == 0)
    shares_own = own >= 0
    if block_part is not None:
        listed &= tl.load(block_part + own - place + named, listed, other=0) == 0
        shares_own = tl.load(block_part + own) == 0
    worth_it = tl.sum(listed.to(tl.int32)) >= fewest_blocks

    takers, own_takers = tl.zeros_like(named), tl.zeros_like(own)
    for query in range(tl.where(worth_it, tl.minimum(length - offset, QUERIES), 0)):
        edges = ((first_row + query) * heads + head) * topk + slots
        taken = tl.load(indices + edges, slots < topk, other=-1)
        matches = (listed[:, None] & (named[:, None] == taken[None, :])).to(tl.int32)
        is_own = (taken == place) & shares_own
        takers |= tl.max(matches, axis=1) << query
        own_takers |= tl.max(is_own.to(tl.int32)) << query
        tl.store(rest + edges, -1, is_own | (tl.max(matches, axis=0) > 0))

    tl.store(entry, tl.sum((takers != 0).to(tl.int32)))
    tl.store(entry + 1, own_takers)
    pair = entry + 2 * tl.cumsum((takers != 0).to(tl.int32))
    tl.store(pair, own - place + named, takers != 0)
    tl.store(pair + 1, takers, takers != 0)


@triton.jit
def _attend(scores, v_tile, takes, scale, peak, total, out):
    new_peak = tl.where(takes, tl.maximum(peak, tl.max(scores, axis=1) * scale), peak)
    weights = tl.exp2(scores * scale - tl.where(takes, new_peak, float("inf"))[:, None])
    rescale = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(v_tile.dtype), v_tile, out * rescale[:, None])
    return new_peak, total * rescale + tl.sum(weights, axis=1), out


@triton.jit(do_not_specialize=["first_head"])
def _shared_attention_kernel(
    held,
    blocks,
    lists,
    first_head,
    q,
    k,
    v,
    key_start,
    out,
    lse,
    scale,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    room: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
):
    key_tiles: tl.constexpr = BLOCK // KEYS
    head = first_head + tl.program_id(1)
    entry = lists + 2 * room * (tl.program_id(0).to(tl.int64) * index_heads + head)
    earlier, own_takers = tl.load(entry), tl.load(entry + 1)
    if (earlier | own_takers) == 0:
        return
    own, length, first_row, offset = _locate_tile(held, blocks, QUERIES, BLOCK)
    kv_head = head // (index_heads // kv_heads)
    query, member = tl.arange(0, ROWS) // (ROWS // QUERIES), tl.arange(0, ROWS) % (ROWS // QUERIES)
    live = (offset + query < length) & (member < group)
    rows, query_heads = first_row + query, head * group + member
    q_tile = load_tile(q, rows, query_heads, live, dim, DIM)
    scale *= LOG2_E

    # Finite, so that a query which has taken no block yet rescales by one.
    peak, total = tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)
    out_tile = tl.zeros([ROWS, DIM], tl.float32)
    keys, every_key = tl.arange(0, KEYS), tl.full([KEYS], True, tl.int1)
    for tile in range(earlier * key_tiles):
        pair = entry + 2 + 2 * (tile // key_tiles)
        key_rows = tl.load(key_start + tl.load(pair) * kv_heads + kv_head) + tile % key_tiles * KEYS + keys
        scores = tl.dot(q_tile, tl.trans(load_tile(k, key_rows, kv_head, every_key, dim, DIM)))
        v_tile = load_tile(v, key_rows, kv_head, every_key, dim, DIM)
        takes = (tl.load(pair + 1) >> query) & 1 != 0
        peak, total, out_tile = _attend(scores, v_tile, takes, scale, peak, total, out_tile)

    own_keys = tl.where(own_takers == 0, 0, tl.minimum(length, offset + QUERIES))
    for first_key in tl.range(0, own_keys, KEYS, num_stages=1):
        offsets = first_key + keys
        own_rows = tl.load(key_start + own * kv_heads + kv_head) + offsets
        own_scores = tl.dot(q_tile, tl.trans(load_tile(k, own_rows, kv_head, offsets < length, dim, DIM)))
        own_scores = tl.where(offsets[None, :] <= (offset + query)[:, None], own_scores, -float("inf"))
        own_v = load_tile(v, own_rows, kv_head, offsets < length, dim, DIM)
        takes_own = (own_takers >> query) & 1 != 0
        peak, total, out_tile = _attend(own_scores, own_v, takes_own, scale, peak, total, out_tile)

    live &= total != 0
    lse += rows.to(tl.int64) * (index_heads * group) + query_heads
    tl.store(lse, (peak + tl.log2(total)) * LN_2, live)
    store_tile(out, rows, query_heads, live, out_tile * (1 / total)[:, None], dim, DIM)


def tile_queries(group: int, block_size: int) -> int:
    """0 if one query's heads overflow a tile of 128 rows."""
    return min(128 // triton.next_power_of_2(group), _MOST_QUERIES, block_size)


class SharingPlan(SparsePlan):
    """For the backward it is a `SparsePlan` of all edges. The forward takes `attend`, and then `rest`.

    A ring shares only the rank's own blocks, so that no tile's result has to wait for a later hop.
    """

    def __init__(self, work: Work, indices: Tensor) -> None:
        super().__init__(work, indices)
        (_, heads, topk), queries, size = indices.shape, work.queries, work.queries.documents.block_size
        self._queries, self._held = tile_queries(work.heads.group, size), queries.held_on_device
        tiles, room = len(self._held) * size // self._queries, 1 + _VOTERS.value * topk // _FEWEST_VOTES.value
        # Pairs: the number of earlier blocks and the own one's takers, then each earlier one and its takers.
        self._lists = indices.new_empty(tiles, heads, room, 2)
        indices, slots = indices.contiguous(), triton.next_power_of_2(topk)
        rest, block_part = (
            indices.clone(),
            upload(work.block_part, indices.device) if work.parts > 1 else None,
        )
        with torch.cuda.device_of(indices):
            _share_kernel[tiles, heads](
                self._held, queries.table, block_part, indices, rest, self._lists,
                heads, topk, FEWEST_BLOCKS, room,
                QUERIES=self._queries, SLOTS=slots, BLOCK=size, num_warps=min(max(1, slots**2 // 256), 8),
            )  # fmt: skip
        self.rest = SparsePlan(work, rest)

    def attend(self, q: Rows, keys: Keys, scale: float, out: Tensor, lse: Tensor) -> None:
        """Writes the rows that took a shared block."""
        if keys.part:
            return
        heads, size, dim = self.work.heads, self.work.queries.documents.block_size, q.data.shape[2]
        rows, served = self._queries * triton.next_power_of_2(heads.group), heads.served_by(keys.kv_heads)
        tiles = tuning.dense_forward(size, dim, rows)
        _shared_attention_kernel[len(self._lists), len(served)](
            self._held, self.work.queries.table, self._lists, served.start,
            q, rows_of(keys.k), rows_of(keys.v), keys.start.contiguous(), rows_of(out), lse, scale,
            heads.group, heads.index_heads, heads.kv, dim, self._lists.shape[2],
            QUERIES=self._queries, ROWS=rows, KEYS=tiles.keys, BLOCK=size, DIM=tuning.padded(dim),
            num_warps=8 if rows == 128 else 4, num_stages=tiles.stages,
        )  # fmt: skip


def sparse_plan(work: Work, indices: Tensor) -> SparsePlan:
    shares = ENABLED and tile_queries(work.heads.group, work.queries.documents.block_size)
    return SharingPlan(work, indices) if shares else SparsePlan(work, indices)
