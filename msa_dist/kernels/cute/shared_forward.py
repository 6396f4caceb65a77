"""The forward of shared tiles. Three warp groups keep a few queries each, and share one stream of blocks."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from torch import Tensor

from msa_dist.kernels.backend import Keys
from msa_dist.kernels.cute import feed, launch, mma, pipeline, ptx
from msa_dist.kernels.cute.launch import Strided
from msa_dist.kernels.cute.mma import ROWS
from msa_dist.kernels.cute.pipeline import BLOCK, Pipeline
from msa_dist.kernels.triton.access import LN_2, LOG2_E, Problem, aligned
from msa_dist.kernels.triton.shared_tiles import HEADER, OWN_BLOCK, SharingPlan

_READERS = 3
HEAD_SIZES = (64, 128)  # a wider output leaves too few registers
# Finite, so that a query which has taken no block yet rescales by one.
_NO_PEAK = -3e38


def tile_queries(group: int) -> int:
    return _READERS * (ROWS // group)


@dataclass(frozen=True)
class Shape(feed.Shape):
    list_size: int

    tile_readers = _READERS

    @property
    def keys(self) -> Pipeline:
        """K and V in turn."""
        return Pipeline(1024, self.block_bytes, 5, barriers=0)

    @property
    def queries(self) -> Pipeline:
        """A stage for each warp group."""
        return Pipeline(self.keys.end, self.tile_bytes, _READERS, barriers=128)


class Arguments(NamedTuple):
    lists: Int64
    head_tiles: Int64
    begin: Int64  # and `end`: the tiles of the heads at hand
    end: Int64
    q: Strided
    k: Strided
    v: Strided
    key_start: Int64
    out: Int64  # interleaved
    lse: Int64
    scale: Float32


class _Tile(NamedTuple):
    first_row: Int32
    offset: Int32  # of its first query in its block
    queries: Int32
    blocks: Int32
    head: Int32
    pairs: Int64


class _Softmax(NamedTuple):
    """Of a thread's two rows. `totals` are its own columns' alone."""

    out: Any
    peaks: Any
    totals: Any


def _read_tile(shape: Shape, arguments: Arguments, number: Int32) -> _Tile:
    entry = ptx.element(arguments.lists, number, 4 * shape.list_size)
    row, offset, queries, blocks = (
        cute.arch.make_warp_uniform(ptx.load(entry, 4 * n)) for n in range(HEADER)
    )
    return _Tile(row, offset, queries, blocks, number // Int32(arguments.head_tiles), entry + 4 * HEADER)


def _place(shape: Shape, tile: _Tile, reader: Int32, row: Int32) -> tuple[Int32, Int32, Boolean]:
    """The query within the tile and the head of a warp group's row, and whether it has any."""
    query, member = ptx.divide(row, shape.group)
    in_tile = reader * shape.tile_edges + query
    head = tile.head * shape.group + member
    return in_tile, head, (query < shape.tile_edges) & (in_tile < tile.queries)


def _copy_queries(
    shape: Shape, memory: Int32, arguments: Arguments, tile: _Tile, use: Int32, thread: Int32
) -> None:
    pieces = shape.dim // 8
    buffer, (first, piece) = shape.queries.wait_empty(memory, use), ptx.divide(thread, pieces)
    buffer += mma.swizzled(first, piece, ROWS)
    for step in range(0, ROWS, ptx.WARP_GROUP // pieces):
        query, head, live = _place(shape, tile, shape.queries.stage(use), first + step)
        source = ptx.element(arguments.q.address(tile.first_row + query, head), piece, 16)
        ptx.copy_async(buffer, step * mma.SLAB_BYTES, source, live)
    ptx.arrive_when_copied(shape.queries.full(memory, use))


def _copy_block(
    shape: Shape, memory: Int32, arguments: Arguments, tile: _Tile, step: Int32, use: Int32, thread: Int32
) -> None:
    pair, head = ptx.element(tile.pairs, step, 8), tile.head // (shape.index_heads // shape.kv_heads)
    first_row = ptx.load(ptx.element(arguments.key_start, ptx.load(pair) * shape.kv_heads + head))
    length = ptx.choose(ptx.load(pair, 4) & OWN_BLOCK != 0, tile.offset + tile.queries, BLOCK)
    for number, tensor in enumerate((arguments.k, arguments.v)):
        target, source = shape.keys.wait_empty(memory, use + number), tensor.address(first_row, head)
        pipeline.copy_block(target, source, tensor.row_bytes, length, thread, 2 * shape.dim)
        ptx.arrive_when_copied(shape.keys.full(memory, use + number))


@cute.jit
def _load(shape: cutlass.Constexpr, memory: Int32, arguments: Arguments, thread: Int32) -> None:
    block_use, query_use = Int32(0), Int32(0)
    first = Int32(arguments.begin) + cute.arch.block_idx()[0]
    for number in cutlass.range(first, Int32(arguments.end), cute.arch.grid_dim()[0], unroll=1):
        tile = _read_tile(shape, arguments, number)
        for step in cutlass.range(tile.blocks, unroll=1):
            _copy_block(shape, memory, arguments, tile, step, block_use, thread)
            block_use += 2
            # After the first block, whose buffers are free sooner than those of the queries.
            for _ in cutlass.range(ptx.choose(step == 0, Int32(_READERS), 0), unroll=1):
                _copy_queries(shape, memory, arguments, tile, query_use, thread)
                query_use += 1
    ptx.finish_copies()


def _mask_future(shape: Shape, tile: _Tile, reader: Int32, lane: mma.Lane, scores: Any) -> None:
    for half in range(2):
        last = tile.offset + _place(shape, tile, reader, lane.row + 8 * half)[0] - lane.column
        for entry in mma.row_entries(BLOCK, half):
            scores[entry] = ptx.choose(last >= mma.entry_column(entry), scores[entry], -Float32.inf)


def _weigh(
    shape: Shape, softmax: _Softmax, scores: Any, takers: Int32, lane: mma.Lane, scale: Float32
) -> Any:
    """Returns the block's weights, which are zero in the rows that sit it out."""
    weights: list[Any] = [None] * (BLOCK // 2)
    for half in range(2):
        entries, earlier = mma.row_entries(BLOCK, half), softmax.peaks[half]
        takes = takers >> ptx.divide(lane.row + 8 * half, shape.group)[0] & 1 != 0
        own = ptx.reduce_row(cute.arch.fmax, [scores[entry] for entry in entries]) * scale
        softmax.peaks[half] = peak = ptx.choose(takes, cute.arch.fmax(earlier, own), earlier)
        shift, decay = ptx.choose(takes, peak, Float32.inf), ptx.exp2(earlier - peak)
        for entry in entries:
            weights[entry] = ptx.exp2(scores[entry] * scale - shift)
        total = ptx.reduce(operator.add, [weights[entry] for entry in entries])
        softmax.totals[half] = softmax.totals[half] * decay + total
        for entry in mma.row_entries(shape.dim, half):
            softmax.out[entry] *= decay
    return mma.registers(shape.dtype, mma.packed(weights, shape.dtype))


def _store(
    shape: Shape, arguments: Arguments, tile: _Tile, reader: Int32, lane: mma.Lane, softmax: _Softmax
) -> None:
    for half in range(2):
        query, head, live = _place(shape, tile, reader, lane.row + 8 * half)
        total = ptx.reduce_row(operator.add, [softmax.totals[half]])
        live &= ~(total == 0)
        pair = Int64(tile.first_row + query) * (shape.index_heads * shape.group) + Int64(head)
        lse = (softmax.peaks[half] + ptx.log2(total)) * LN_2.value
        ptx.store(arguments.lse + pair * 4, 0, [lse], live & (lane.column == 0))
        inverse = cute.arch.rcp_approx(total)
        values = [softmax.out[entry] * inverse for entry in mma.row_entries(shape.dim, half)]
        mma.store_interleaved(arguments.out + pair * (2 * shape.dim), lane, values, shape.dtype, live)


@cute.jit
def _attend(
    shape: cutlass.Constexpr,
    memory: Int32,
    arguments: Arguments,
    tile: _Tile,
    block_use: Int32,
    query_use: Int32,
    reader: Int32,
    lane: mma.Lane,
) -> None:
    out, peaks, totals = mma.accumulator(shape.dim), *(cute.make_rmem_tensor(2, Float32) for _ in range(2))
    out.fill(0.0)
    peaks.fill(_NO_PEAK)
    totals.fill(0.0)
    next_mask = ptx.load(tile.pairs, 4)
    queries = shape.queries.wait_full(memory, query_use)
    for step in cutlass.range(tile.blocks, unroll=1):
        mask, use = cute.arch.make_warp_uniform(next_mask), block_use + 2 * step
        next_mask = ptx.load(ptx.element(tile.pairs, cutlass.min(step + 1, tile.blocks - 1), 8), 4)
        takers = mask >> reader * shape.tile_edges & ((1 << shape.tile_edges) - 1)
        keys, last = shape.keys.wait_full(memory, use), step == tile.blocks - 1
        if takers != 0:
            scores = mma.accumulator(BLOCK)
            q = mma.shared(shape.dtype, queries, ROWS, shape.dim)
            mma.start_product(scores, q, mma.shared(shape.dtype, keys, BLOCK, shape.dim))
            mma.finish_products()
            shape.keys.release(memory, use, lane)
            shape.queries.release(memory, query_use, lane, last)
            if mask & OWN_BLOCK != 0:
                _mask_future(shape, tile, reader, lane, scores)
            weights = _weigh(shape, _Softmax(out, peaks, totals), scores, takers, lane, arguments.scale)
            values = shape.keys.wait_full(memory, use + 1)
            v = mma.shared(shape.dtype, values, BLOCK, shape.dim, transposed=True)
            mma.start_product(out, weights, v, accumulate=True)
            mma.finish_products()
        else:
            shape.keys.release(memory, use, lane)
            shape.queries.release(memory, query_use, lane, last)
            shape.keys.wait_full(memory, use + 1)
        shape.keys.release(memory, use + 1, lane)
    _store(shape, arguments, tile, reader, lane, _Softmax(out, peaks, totals))


@cute.jit
def _compute(
    shape: cutlass.Constexpr, memory: Int32, arguments: Arguments, reader: Int32, lane: mma.Lane
) -> None:
    block_use, query_use = Int32(0), reader
    first = Int32(arguments.begin) + cute.arch.block_idx()[0]
    for number in cutlass.range(first, Int32(arguments.end), cute.arch.grid_dim()[0], unroll=1):
        tile = _read_tile(shape, arguments, number)
        if tile.blocks > 0:
            _attend(shape, memory, arguments, tile, block_use, query_use, reader, lane)
            block_use += 2 * tile.blocks
            query_use += _READERS


@cute.kernel
def shared_forward_kernel(shape: cutlass.Constexpr, arguments: Arguments) -> None:
    memory, warp_group, thread = pipeline.enter()
    if (warp_group | thread) == 0:
        shape.keys.init(memory, ptx.WARP_GROUP, 4 * _READERS)
        shape.queries.init(memory, ptx.WARP_GROUP, 4)
    cute.arch.sync_threads()
    if warp_group == 0:
        cute.arch.setmaxregister_decrease(32)
        _load(shape, memory, arguments, thread)
    else:
        cute.arch.setmaxregister_increase(160)
        _compute(shape, memory, arguments, warp_group - 1, mma.lane_of(thread))


def attend(plan: SharingPlan, problem: Problem, out: Tensor, lse: Tensor, keys: Keys) -> None:
    """Writes the rows that took a shared block."""
    q, (_, head_tiles, list_size) = problem.q.data, plan.sharing.lists.shape
    shape = Shape(launch.DTYPES[q.dtype], *problem.sizes, list_size)
    served = problem.heads.served_by(keys.kv_heads)
    q_rows, k_rows, v_rows = launch.strided(q, aligned(keys.k), aligned(keys.v))
    arguments = Arguments(
        plan.sharing.lists, head_tiles, served.start * head_tiles, served.stop * head_tiles,
        q_rows, k_rows, v_rows, keys.start.contiguous(), out, lse, problem.scale * LOG2_E.value,
    )  # fmt: skip
    programs = min(len(served) * head_tiles, launch.multiprocessors(q.device))
    launch.run(shared_forward_kernel, shape, programs, (arguments,))
