"""The loading warp group of the kernels that work through tasks.

The grid is persistent. Each program's loader takes the next task by ticket, copies its K and V, describes it
to the computing warp groups, and gathers its queries a tile at a time. The gather uses 16-byte copies, which
take any strides and any number of heads with no tensor map.

A *span* is up to 128 of a head's columns. A tile takes one of the pipeline's buffers for each.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from msa_dist.kernels.cute import mma, ptx
from msa_dist.kernels.cute.launch import Strided, TaskList
from msa_dist.kernels.cute.pipeline import BLOCK, Pipeline, copy_block

TEACHER_BYTES = 2 * mma.ROWS * BLOCK
STATISTIC_BYTES = 4 * mma.ROWS
_LOADER_BARRIER = 1
_TASK_BYTES = 32


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for, and where that puts things in shared memory."""

    dtype: Any
    group: int
    index_heads: int
    kv_heads: int
    dim: int

    tile_readers: ClassVar[int]  # how many of the `readers` read each tile
    key_tensors: ClassVar[int]
    # The first KiB holds the pipelines' barriers, task descriptions and tickets.
    tasks: ClassVar[int] = 256
    tickets: ClassVar[int] = 384

    @property
    def readers(self) -> int:
        """Warp groups that compute."""
        return self.tile_readers

    @property
    def tile_edges(self) -> int:
        return mma.ROWS // self.group

    @property
    def columns(self) -> int:
        """Of a span."""
        return min(self.dim, 128)

    @property
    def spans(self) -> int:
        return self.dim // self.columns

    @property
    def splits(self) -> int:
        """How many programs take each task. If several do, each makes the results of one span."""
        return 1

    @property
    def width(self) -> int:
        """Of a product that gives a span's columns: whole slabs. Columns past the head's own are rubbish."""
        return max(self.columns, mma.SLAB_BYTES // 2)

    @property
    def span_bytes(self) -> int:
        """Of a block of keys."""
        return 2 * BLOCK * self.width

    @property
    def block_bytes(self) -> int:
        return self.spans * self.span_bytes

    @property
    def tile_bytes(self) -> int:
        """Of one span."""
        return 2 * mma.ROWS * self.width

    @property
    def stage_bytes(self) -> int:
        """Of the queries' pipeline."""
        return self.tile_bytes

    @property
    def statistics(self) -> int:
        """Where a stage that has them ends with its rows' log-sum-exps, deltas, numbers and factors."""
        return self.stage_bytes - 4 * STATISTIC_BYTES

    @property
    def stages(self) -> tuple[int, int]:
        """Of the keys' and the queries' pipelines: at most 4 and 12, for the room that barriers have."""
        raise NotImplementedError

    @property
    def keys(self) -> Pipeline:
        return Pipeline(1024, self.key_tensors * self.block_bytes, self.stages[0], barriers=0)

    @property
    def queries(self) -> Pipeline:
        return Pipeline(self.keys.end, self.stage_bytes, self.stages[1], barriers=64)

    @property
    def shared_bytes(self) -> int:
        return self.queries.end


class Inputs(NamedTuple):
    """A stage is a span of `queries`, then the `teacher` and the `statistics`, if a kernel has them."""

    keys: tuple[Strided, ...]
    key_start: Int64
    queries: tuple[Strided, ...]
    teacher: Int64 | None = None
    statistics: Int64 | None = None


class Task(NamedTuple):
    number: Int32
    edges: Int32  # 0 when no task is left
    first_edge: Int32
    place: Int32
    head: Int32
    block: Int32
    length: Int32
    own_start: Int32  # the block's first query row if one of its own queries may be among the edges, else -1


@cute.jit
def init_barriers(shape: cutlass.Constexpr, memory: Int32, warp_group: Int32, thread: Int32) -> None:
    if (warp_group | thread) == 0:
        shape.keys.init(memory, ptx.WARP_GROUP + 1, 4 * shape.readers)
        shape.queries.init(memory, ptx.WARP_GROUP, 4 * shape.tile_readers)
    cute.arch.sync_threads()


def split(shape: Shape) -> Int32 | int:
    """Which of the `splits` this program is."""
    return 0 if shape.splits == 1 else cute.arch.block_idx()[0] & (shape.splits - 1)


def _span(shape: Shape, use: Int32 | int) -> Int32 | int:
    """The one that a use of the queries' pipeline brings. Of a tile's spans, the program's own comes last."""
    return 0 if shape.spans == 1 else (split(shape) + 1 + use) & (shape.spans - 1)


def spans_of(shape: Shape, tile_use: Int32) -> list[tuple[Int32, Int32 | int]]:
    """The uses of the queries' pipeline that bring a program's `tile_use`th tile, each with its span."""
    return [(tile_use * shape.spans + order, _span(shape, order)) for order in range(shape.spans)]


def kv_head(shape: Shape, task: Task) -> Int32:
    return ptx.divide(task.head, shape.index_heads // shape.kv_heads)[0]


def block_address(shape: Shape, tensor: Strided, starts: Int64, task: Task) -> Int64:
    head = kv_head(shape, task)
    return tensor.address(ptx.load(ptx.element(starts, task.block * shape.kv_heads + head)), head)


def tiles_of(shape: Shape, task: Task) -> Int32:
    return ptx.divide(task.edges + (shape.tile_edges - 1), shape.tile_edges)[0]


def live_rows(shape: Shape, task: Task, tile: Int32) -> Int32:
    return cutlass.min(task.edges - tile * shape.tile_edges, shape.tile_edges) * shape.group


def query_row(shape: Shape, tasks: TaskList, task: Task, tile: Int32, tile_row: Int32) -> Int32:
    """A dead row of the tile gets the task's last query."""
    edge = cutlass.min(tile * shape.tile_edges + ptx.divide(tile_row, shape.group)[0], task.edges - 1)
    return ptx.load(ptx.element(tasks.rows, task.first_edge + edge))


def last_visible_key(task: Task, row: Int32) -> Int32:
    offset = row - task.own_start
    return ptx.choose((offset >= 0) & (offset < task.length), offset, task.length - 1)


def next_task(shape: Shape, memory: Int32, taken: Int32) -> tuple[Task, Int32]:
    """For a computing warp group: waits for its next task, and returns it with its keys' address."""
    keys = shape.keys.wait_full(memory, taken)
    address = memory + shape.keys.stage(taken) * _TASK_BYTES
    fields = [ptx.load_shared(address, shape.tasks + offset, Int32, 4) for offset in (0, 16)]
    return Task(*(cute.arch.make_warp_uniform(field) for field in (*fields[0], *fields[1]))), keys


def _announce(shape: Shape, memory: Int32, taken: Int32, task: Task, thread: Int32) -> None:
    address = memory + shape.keys.stage(taken) * _TASK_BYTES
    ptx.store_shared(address, shape.tasks, task[:4], thread == 0)
    ptx.store_shared(address, shape.tasks + 16, task[4:], thread == 0)
    ptx.arrive(shape.keys.full(memory, taken), thread == 0)


def _read_task(tasks: TaskList, number: Int32) -> Task:
    entry = ptx.element(tasks.table, number, 20)
    head, block, first_edge, edges, place = (ptx.load(entry, 4 * column) for column in range(5))
    place -= ptx.load(tasks.base, 4)
    own_start, length = (ptx.load(ptx.element(tasks.blocks, block, 12), offset) for offset in (0, 4))
    first, last = (ptx.load(ptx.element(tasks.rows, edge)) for edge in (first_edge, first_edge + edges - 1))
    diagonal: Boolean = (first < own_start + length) & (cutlass.max(first, last) >= own_start)
    return Task(number, edges, first_edge, place, head, block, length, ptx.choose(diagonal, own_start, -1))


def _copy_keys(shape: Shape, memory: Int32, inputs: Inputs, taken: Int32, task: Task, thread: Int32) -> None:
    sources = [block_address(shape, tensor, inputs.key_start, task) for tensor in inputs.keys]
    target = shape.keys.wait_empty(memory, taken)
    # Unrolled further, the copies' addresses would not fit in the loader's registers.
    for number, (tensor, source) in enumerate(zip(inputs.keys, sources, strict=True)):
        place = target + number * shape.block_bytes
        copy_block(place, source, tensor.row_bytes, task.length, thread, 2 * shape.dim, unroll=2)
    ptx.arrive_when_copied(shape.keys.full(memory, taken))
    _announce(shape, memory, taken, task, thread)


class _Portion(NamedTuple):
    """What a thread copies of a tile: the same 16 bytes of consecutive rows, which are few edges' heads."""

    first_row: Int32
    rows: int
    piece: Int32

    def target(self, buffer: Int32, step: int) -> Int32:
        # Swizzled after the buffer is added, or the compiler would keep a register for each step.
        first = buffer + mma.swizzled(self.first_row, self.piece, mma.ROWS)
        return (first ^ step << 4) + step * mma.SLAB_BYTES


def _portion(columns: int, thread: Int32) -> _Portion:
    pieces = columns // 8
    rows = mma.ROWS * pieces // ptx.WARP_GROUP
    return _Portion((thread >> (pieces.bit_length() - 1)) * rows, rows, thread & (pieces - 1))


def _own_row(thread: Int32) -> Int32:
    """A warp copies sixteen rows of a tile, and each of its halves looks them up, one a thread."""
    return (thread >> 5) * 16 + (thread & 15)


def _copy_queries(
    shape: Shape,
    memory: Int32,
    inputs: Inputs,
    use: Int32,
    task: Task,
    tile: Int32,
    own_query: Int32,
    thread: Int32,
) -> None:
    portion = _portion(shape.columns, thread)
    run = math.gcd(shape.group, portion.rows)
    steps = range(0, portion.rows, run)
    rows = [cute.arch.shuffle_sync(own_query, (portion.first_row + step) & 15) for step in steps]
    live = live_rows(shape, task, tile)
    buffer = shape.queries.wait_empty(memory, use)

    def copy(portion: _Portion, number: int, step: int, source: Int64) -> None:
        target, edge_row = portion.target(buffer, step), portion.first_row + step // run * run
        ptx.copy_async(target, number * shape.tile_bytes, source, edge_row < live)

    piece = portion.piece + _span(shape, use) * (shape.columns // 8)
    for step, row in zip(steps, rows, strict=True):
        head = task.head * shape.group + ptx.divide(portion.first_row + step, shape.group)[1]
        for number, tensor in enumerate(inputs.queries):
            source = ptx.element(tensor.address(row, head), piece, 16)
            for member in range(run):
                copy(portion, number, step + member, source)
                source += tensor.head_bytes

    if inputs.teacher is not None:
        portion = _portion(BLOCK, thread)
        source = ptx.element(inputs.teacher, task.place + tile * mma.ROWS + portion.first_row, 2 * BLOCK)
        for step in range(portion.rows):
            copy(
                portion, len(inputs.queries), step, ptx.element(source, portion.piece, 16) + step * 2 * BLOCK
            )

    if inputs.statistics is not None:
        tile_row, field = _own_row(thread), thread >> 4 & 1
        head = task.head * shape.group + ptx.divide(tile_row, shape.group)[1]
        source = ptx.element(inputs.statistics, own_query, 16 * shape.group * shape.index_heads)
        source = ptx.element(source, 4 * head + field)
        target = buffer + 4 * tile_row + field * STATISTIC_BYTES
        for pair in range(2):
            offset = shape.statistics + 2 * pair * STATISTIC_BYTES
            ptx.copy_async(target, offset, source + 8 * pair, tile_row < live, size=4)
    ptx.arrive_when_copied(shape.queries.full(memory, use))


@cute.jit
def _draw_task(shape: cutlass.Constexpr, tasks: TaskList) -> Int32:
    """The next task that has edges, or -1."""
    first, end = ptx.load(tasks.begin), ptx.load(tasks.end)
    number, edges = Int32(0), Int32(0)
    while edges == 0:
        number = first + ptx.take_ticket(ptx.element(tasks.counter, split(shape)))
        if number < end:
            edges = ptx.load(ptx.element(tasks.table, number, 20), 12)
        else:
            number, edges = Int32(-1), Int32(1)
    return number


@cute.jit
def _agree_on_task(
    shape: cutlass.Constexpr, memory: Int32, tasks: TaskList, taken: Int32, thread: Int32
) -> Int32:
    # Two slots, so that the next number cannot overwrite one that a slow warp has yet to read.
    slot = memory + 4 * (taken & 1)
    if thread == 0:
        ptx.store_shared(slot, shape.tickets, [_draw_task(shape, tasks)])
    cute.arch.barrier(barrier_id=_LOADER_BARRIER, number_of_threads=ptx.WARP_GROUP)
    return cute.arch.make_warp_uniform(ptx.load_shared(slot, shape.tickets, Int32, 1))


@cute.jit
def load_tasks(
    shape: cutlass.Constexpr, memory: Int32, tasks: TaskList, inputs: Inputs, thread: Int32
) -> None:
    taken, use = Int32(0), Int32(0)
    number = _agree_on_task(shape, memory, tasks, taken, thread)
    while number >= 0:
        task = _read_task(tasks, number)
        # Loads return in order, so each tile's rows are asked for ahead of the copies before it.
        next_query = query_row(shape, tasks, task, Int32(0), _own_row(thread))
        _copy_keys(shape, memory, inputs, taken, task, thread)
        for step in cutlass.range(tiles_of(shape, task) * shape.spans, unroll=1):
            tile, next_tile = ptx.divide(step, shape.spans)[0], ptx.divide(step + 1, shape.spans)[0]
            own_query, next_query = next_query, query_row(shape, tasks, task, next_tile, _own_row(thread))
            _copy_queries(shape, memory, inputs, use, task, tile, own_query, thread)
            use += 1
        taken += 1
        number = _agree_on_task(shape, memory, tasks, taken, thread)
    _finish(shape, memory, taken, thread)


def _finish(shape: Shape, memory: Int32, taken: Int32, thread: Int32) -> None:
    shape.keys.wait_empty(memory, taken)
    _announce(shape, memory, taken, Task(*[Int32(0)] * len(Task._fields)), thread)
    ptx.arrive(shape.keys.full(memory, taken))
    ptx.finish_copies()
