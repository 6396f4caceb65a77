"""What attention's backward and the index loss share.

Each of two warp groups keeps the gradient of half a block's keys in registers. Scores are `[keys, rows]`,
so dS feeds that product from registers. It also goes through shared memory to the group whose turn it is to
make dQ. Taking turns keeps the two out of step, so that one's softmax hides behind the other's products.

The registers hold the gradients of one span. So two programs take each task of wider heads: both compute the
scores, and each makes its own columns of every gradient. They run side by side, to share the queries in L2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float16, Float32, Int32, Int64, cute
from torch import Tensor

from msa_dist.kernels.cute import feed, mma, ptx
from msa_dist.kernels.cute.feed import STATISTIC_BYTES, Task
from msa_dist.kernels.cute.launch import Strided, TaskList, strided
from msa_dist.kernels.cute.mma import ROWS, SLAB_BYTES
from msa_dist.kernels.cute.pipeline import BLOCK, Pipeline
from msa_dist.kernels.triton.access import Launch

LSE, DELTA, ROW, FACTOR = range(4)
POSITION = FACTOR  # under a window, where dQ needs no factor
_READERS_BARRIER, _D_SCORES_BARRIERS, _GROUP_BARRIERS = 2, 3, 5
_D_SCORES_BYTES = 2 * BLOCK * ROWS
_HALF = BLOCK // 2


@dataclass(frozen=True)
class Shape(feed.Shape):
    ordered: bool
    adds_dq: Any  # atomically: Float32, or Float16 under each row's factor. None for partials.

    tile_readers = 2

    @property
    def splits(self) -> int:
        return self.spans

    @property
    def d_scores_buffers(self) -> int:
        """With two, each warp group reads its own. A single one needs a barrier to say that it is empty."""
        return 2

    @property
    def d_scores(self) -> Pipeline:
        return Pipeline(self.queries.end, _D_SCORES_BYTES, self.d_scores_buffers, barriers=448)

    @property
    def shared_bytes(self) -> int:
        return self.d_scores.end


class KeyGradTargets(NamedTuple):
    tensors: tuple[Strided, ...]
    start: Int64
    previous: Int64  # and `done`: the `Turns`
    done: Int64  # [tasks, splits]


class Reader(NamedTuple):
    """A computing thread."""

    memory: Int32
    half: Int32  # its warp group: which keys it has, and which tiles' dQ
    thread: Int32

    @property
    def lane(self) -> mma.Lane:
        return mma.lane_of(self.thread)

    @property
    def key(self) -> Int32:
        return self.half * _HALF + self.lane.row


class Tile(NamedTuple):
    task: Task
    number: Int32  # within the task
    use: Int32  # its number through all tasks
    buffer: Int32  # this and `keys` are of the program's own span
    keys: Int32


def key_grad_targets(shape: Shape, work: Launch, start: Tensor, *tensors: Tensor) -> KeyGradTargets:
    turns = work._replace(programs=work.programs * shape.splits).new_turns()
    return KeyGradTargets(strided(*tensors), start.contiguous(), *(turns or (0, 0)))


@cute.jit
def init_barriers(shape: cutlass.Constexpr, memory: Int32, warp_group: Int32, thread: Int32) -> None:
    if cutlass.const_expr(shape.d_scores_buffers == 1):  # noqa: SIM102
        if (warp_group | thread) == 0:
            shape.d_scores.init(memory, fillers=1, readers=4)
    feed.init_barriers(shape, memory, warp_group, thread)


def first_column(shape: Shape) -> Int32 | int:
    """Of the gradients that this program makes."""
    return feed.split(shape) * shape.columns


def statistic(shape: Shape, reader: Reader, tile: Tile, field: int) -> list[Any]:
    """Of the query row of each of this thread's entries of the scores."""
    address, dtype = tile.buffer + 4 * reader.lane.column, Float32 if field in (LSE, DELTA) else Int32
    offsets = (shape.statistics + field * STATISTIC_BYTES + 32 * eighth for eighth in range(8))
    return [value for offset in offsets for value in 2 * tuple(ptx.load_shared(address, offset, dtype, 2))]


def _start_products(
    shape: Shape, reader: Reader, keys: Int32, buffer: Int32, products: Sequence[Any], accumulate: bool
) -> None:
    for number, product in enumerate(products):
        own_keys = keys + number * shape.block_bytes + reader.half * (_HALF * SLAB_BYTES)
        queries = mma.shared(shape.dtype, buffer + number * shape.tile_bytes, ROWS, shape.columns)
        mma.start_product(
            product, mma.shared(shape.dtype, own_keys, _HALF, shape.columns, BLOCK), queries, accumulate
        )


def next_tile(
    shape: Shape, reader: Reader, task: Task, number: Int32, use: Int32, keys: Int32
) -> tuple[Tile, list[Any]]:
    """Waits for a tile. Also returns each key tensor's product with its query tensor over the other spans."""
    products = [mma.accumulator(ROWS) for _ in range(shape.key_tensors)]
    *others, (own_use, own) = feed.spans_of(shape, use)
    for order, (span_use, span) in enumerate(others):
        buffer = shape.queries.wait_full(reader.memory, span_use)
        _start_products(shape, reader, keys + span * shape.span_bytes, buffer, products, order > 0)
        mma.finish_products()
        shape.queries.release(reader.memory, span_use, reader.lane)
    buffer = shape.queries.wait_full(reader.memory, own_use)
    return Tile(task, number, use, buffer, keys + own * shape.span_bytes), products


def start_scores(shape: Shape, reader: Reader, tile: Tile, products: Sequence[Any]) -> None:
    """Completes the products of `next_tile`."""
    _start_products(shape, reader, tile.keys, tile.buffer, products, shape.spans > 1)


def release(shape: Shape, reader: Reader, tile: Tile) -> None:
    shape.queries.release(reader.memory, feed.spans_of(shape, tile.use)[-1][0], reader.lane)


def _mask(shape: Shape, reader: Reader, tile: Tile, scores: Any, fill: float) -> None:
    for entry, row in enumerate(statistic(shape, reader, tile, ROW)):
        visible = reader.key + entry // 2 % 2 * 8 <= feed.last_visible_key(tile.task, row)
        scores[entry] = ptx.choose(visible, scores[entry], fill)


@cute.jit
def mask_future(
    shape: cutlass.Constexpr, reader: Reader, tile: Tile, scores: Any, fill: cutlass.Constexpr
) -> None:
    if tile.task.own_start >= 0:
        _mask(shape, reader, tile, scores, fill)


def _mask_older(shape: Shape, reader: Reader, tile: Tile, probabilities: Any, horizon: Int32) -> None:
    for entry, position in enumerate(statistic(shape, reader, tile, POSITION)):
        visible = position < horizon + reader.key + entry // 2 % 2 * 8
        probabilities[entry] = ptx.choose(visible, probabilities[entry], 0.0)


@cute.jit
def mask_past(
    shape: cutlass.Constexpr, reader: Reader, tile: Tile, probabilities: Any, horizon: Int32
) -> None:
    """`horizon` is the position of the first query whose window has left the block's first key behind."""
    last_row = tile.buffer + 4 * (feed.live_rows(shape, tile.task, tile.number) - 1)
    latest = ptx.load_shared(last_row, shape.statistics + POSITION * STATISTIC_BYTES, Int32, 1)
    if cute.arch.make_warp_uniform(latest) >= horizon:
        _mask_older(shape, reader, tile, probabilities, horizon)


def _d_scores_buffer(shape: Shape, reader: Reader, tile: Tile) -> Int32:
    return reader.memory + shape.queries.end + (tile.use & (shape.d_scores_buffers - 1)) * _D_SCORES_BYTES


def makes_dq(reader: Reader, tile: Tile) -> Boolean:
    return (tile.use & 1) == reader.half


def start_dk(shape: Shape, reader: Reader, tile: Tile, d_scores: Sequence[Int32], dk: Any) -> None:
    """Also hands dS to the warp group that `makes_dq`."""
    if shape.d_scores_buffers == 1:
        shape.d_scores.wait_empty(reader.memory, tile.use)
    key = reader.half * _HALF + (reader.thread >> 5) * 16 + (reader.thread & 15)
    for quarter in range(4):
        place = mma.swizzled(key, 2 * quarter + (reader.thread >> 4 & 1), 0)
        ptx.store_matrices(_d_scores_buffer(shape, reader, tile) + place, d_scores[4 * quarter :][:4])
    ptx.publish_to_tensor_cores()
    ptx.pass_barrier(_D_SCORES_BARRIERS + (tile.use & 1), 2 * ptx.WARP_GROUP, ~makes_dq(reader, tile))
    queries = mma.shared(shape.dtype, tile.buffer, ROWS, shape.width, transposed=True)
    mma.start_product(dk, mma.registers(shape.dtype, d_scores), queries, accumulate=True)


def make_dq(shape: Shape, reader: Reader, tile: Tile) -> Any:
    cute.arch.barrier(barrier_id=_D_SCORES_BARRIERS + reader.half, number_of_threads=2 * ptx.WARP_GROUP)
    dq = mma.accumulator(shape.width)
    d_scores = mma.shared(shape.dtype, _d_scores_buffer(shape, reader, tile), BLOCK, ROWS, transposed=True)
    mma.start_product(dq, d_scores, mma.shared(shape.dtype, tile.keys, BLOCK, shape.width, transposed=True))
    mma.finish_products()
    if shape.d_scores_buffers == 1:
        shape.d_scores.release(reader.memory, tile.use, reader.lane)
        return dq
    # No warp of this group may refill the buffer while another reads it. The other group waits at its turn.
    cute.arch.barrier(barrier_id=_GROUP_BARRIERS + reader.half, number_of_threads=ptx.WARP_GROUP)
    return dq


def _store_partial_dq(
    shape: Shape, reader: Reader, tile: Tile, partials: Int64, dq: Any, scale: Float32
) -> None:
    first_pair = Int64(tile.task.place + tile.number * shape.tile_edges) * shape.group
    for half in range(2):
        tile_row = reader.lane.row + 8 * half
        address = partials + (first_pair + Int64(tile_row)) * (2 * shape.dim) + 2 * first_column(shape)
        values = [dq[entry] * scale for entry in mma.row_entries(shape.columns, half)]
        live = tile_row < feed.live_rows(shape, tile.task, tile.number)
        mma.store_interleaved(address, reader.lane, values, shape.dtype, live)


def _dq_target(
    shape: Shape, reader: Reader, tile: Tile, dq: Strided, half: int, scale: Float32
) -> tuple[Int64, Float32]:
    """Where this thread adds a row of dQ, and under which factor."""
    tile_row = reader.lane.row + 8 * half
    live = tile_row < feed.live_rows(shape, tile.task, tile.number)
    tile_row = ptx.choose(live, tile_row, 0)  # a dead row adds zeros to the tile's first
    fields = tile.buffer + 4 * tile_row
    row = ptx.load_shared(fields, shape.statistics + ROW * STATISTIC_BYTES, Int32, 1)
    if shape.adds_dq is Float16:
        scale = ptx.load_shared(fields, shape.statistics + FACTOR * STATISTIC_BYTES, Float32, 1)
    head = tile.task.head * shape.group + ptx.divide(tile_row, shape.group)[1]
    column = first_column(shape) + 4 * reader.lane.column
    return ptx.element(dq.address(row, head), column, shape.adds_dq.width // 8), ptx.choose(live, scale, 0.0)


def finish_dq(shape: Shape, reader: Reader, tile: Tile, target: Strided, scale: Float32) -> None:
    """Also releases the tile."""
    targets = [_dq_target(shape, reader, tile, target, half, scale) for half in range(2) if shape.adds_dq]
    release(shape, reader, tile)
    dq = make_dq(shape, reader, tile)
    if not shape.adds_dq:
        _store_partial_dq(shape, reader, tile, target.start, dq, scale)
    for half, (address, factor) in enumerate(targets):
        values = [dq[entry] * factor for entry in mma.row_entries(shape.columns, half)]
        for first in range(0, len(values), 8):
            if shape.adds_dq is Float16:
                ptx.add_float16(address, first * 8, mma.packed(values[first : first + 8], Float16))
            else:
                ptx.add(address, first * 16, values[first : first + 4])
                ptx.add(address, first * 16 + 16, values[first + 4 : first + 8])


def _add_to_keys(
    shape: Shape, reader: Reader, task: Task, targets: KeyGradTargets, grads: Sequence[tuple[Any, Any]]
) -> None:
    for tensor, (grad, scale) in zip(targets.tensors, grads, strict=True):
        block = feed.block_address(shape, tensor, targets.start, task)
        block = ptx.element(block, first_column(shape) + reader.lane.column)
        for half in range(2):
            # Keys past the block's end add their zeros to its last.
            address = block + Int64(cutlass.min(reader.key + 8 * half, task.length - 1)) * tensor.row_bytes
            for first in mma.row_entries(shape.columns, half)[::2]:
                ptx.add(address, 4 * mma.entry_column(first), [grad[first] * scale, grad[first + 1] * scale])


def _done_flag(shape: Shape, targets: KeyGradTargets, task: Int32) -> Int64:
    return ptx.element(targets.done, task * shape.splits + feed.split(shape))


@cute.jit
def add_key_grads(
    shape: cutlass.Constexpr, tasks: TaskList, reader: Reader, task: Task, targets: KeyGradTargets, grads: Any
) -> None:
    """`grads` has an accumulator and its scale for each target."""
    if cutlass.const_expr(shape.ordered):
        first_task = ptx.load(tasks.begin)
        previous = ptx.load(ptx.element(targets.previous, task.number)) - first_task
        done = Int32(previous < 0)
        while done == 0:
            done = ptx.load_acquire(_done_flag(shape, targets, previous))
        cute.arch.sync_warp()
    _add_to_keys(shape, reader, task, targets, grads)
    if cutlass.const_expr(shape.ordered):
        cute.arch.barrier(barrier_id=_READERS_BARRIER, number_of_threads=2 * ptx.WARP_GROUP)
        flag = _done_flag(shape, targets, task.number - first_task)
        ptx.store_release(flag, Int32(1), (reader.half | reader.thread) == 0)
