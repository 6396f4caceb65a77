"""Attention of each edge to its one block. Warp groups take tiles in turn, so one's softmax hides
behind the others' products."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from msa_dist.kernels.backend import Keys
from msa_dist.kernels.cute import feed, launch, mma, pipeline, ptx
from msa_dist.kernels.cute.feed import Inputs, Task
from msa_dist.kernels.cute.launch import TaskList, strided
from msa_dist.kernels.cute.pipeline import BLOCK
from msa_dist.kernels.triton.access import LOG2_E, Launch, Problem, aligned
from msa_dist.kernels.triton.merge import Partials


@dataclass(frozen=True)
class Shape(feed.Shape):
    tile_readers, key_tensors = 1, 2

    @property
    def readers(self) -> int:
        """Three have too few registers for an output of 256 columns."""
        return 3 if self.dim <= 128 else 2

    @property
    def stages(self) -> tuple[int, int]:
        """Each of the queries' buffers must always go to the same warp group, which then misses no phase."""
        return {64: (2, 12), 128: (2, 6), 256: (1, 4)}[self.dim]


class Outputs(NamedTuple):
    values: Int64
    lse: Int64


def _score(shape: Shape, memory: Int32, use: Int32, keys: Int32, lane: mma.Lane) -> Any:
    scores = mma.accumulator(BLOCK)
    for order, (span_use, span) in enumerate(feed.spans_of(shape, use)):
        q = mma.shared(shape.dtype, shape.queries.wait_full(memory, span_use), mma.ROWS, shape.columns)
        k = mma.shared(shape.dtype, keys + span * shape.span_bytes, BLOCK, shape.columns)
        mma.start_product(scores, q, k, accumulate=order > 0)
        mma.finish_products()
        shape.queries.release(memory, span_use, lane)
    return scores


def _mask(shape: Shape, tasks: TaskList, task: Task, tile: Int32, lane: mma.Lane, scores: Any) -> None:
    for half in range(2):
        row = feed.query_row(shape, tasks, task, tile, lane.row + 8 * half)
        last = feed.last_visible_key(task, row) - lane.column
        for entry in mma.row_entries(BLOCK, half):
            scores[entry] = ptx.choose(last >= mma.entry_column(entry), scores[entry], -Float32.inf)


def _attend(
    shape: Shape,
    outputs: Outputs,
    task: Task,
    tile: Int32,
    lane: mma.Lane,
    scores: Any,
    v: Int32,
    scale: Float32,
) -> None:
    halves = [mma.row_entries(BLOCK, half) for half in range(2)]
    peaks = [
        ptx.reduce_row(cute.arch.fmax, [scores[entry] for entry in entries]) * scale for entries in halves
    ]
    weights = [ptx.exp2(scores[entry] * scale - peaks[entry // 2 % 2]) for entry in range(BLOCK // 2)]
    sums = [ptx.reduce(operator.add, [weights[entry] for entry in entries]) for entries in halves]
    out = mma.accumulator(shape.dim)
    probabilities = mma.registers(shape.dtype, mma.packed(weights, shape.dtype))
    mma.start_product(out, probabilities, mma.shared(shape.dtype, v, BLOCK, shape.dim, transposed=True))

    first_pair = Int64(task.place + tile * shape.tile_edges) * shape.group
    pairs = [first_pair + Int64(lane.row + 8 * half) for half in range(2)]
    live = [lane.row + 8 * half < feed.live_rows(shape, task, tile) for half in range(2)]
    totals = [ptx.reduce_row(operator.add, [value]) for value in sums]
    for half in range(2):
        lse = peaks[half] + ptx.log2(totals[half])
        ptx.store(outputs.lse + pairs[half] * 4, 0, [lse], live[half] & (lane.column == 0))
    mma.finish_products()
    for half in range(2):
        inverse = cute.arch.rcp_approx(totals[half])
        values = [out[entry] * inverse for entry in mma.row_entries(shape.dim, half)]
        mma.store_interleaved(
            outputs.values + pairs[half] * (2 * shape.dim), lane, values, shape.dtype, live[half]
        )


@cute.jit
def _compute(
    shape: cutlass.Constexpr,
    memory: Int32,
    tasks: TaskList,
    outputs: Outputs,
    scale: Float32,
    reader: Int32,
    lane: mma.Lane,
) -> None:
    # Tiles are numbered through all tasks, and this warp group takes them in turn with the others.
    taken, first_use, use = Int32(0), Int32(0), reader
    task, keys = feed.next_task(shape, memory, taken)
    while task.edges > 0:
        end_use = first_use + feed.tiles_of(shape, task)
        while use < end_use:
            scores = _score(shape, memory, use, keys, lane)
            if task.own_start >= 0:
                _mask(shape, tasks, task, use - first_use, lane, scores)
            _attend(shape, outputs, task, use - first_use, lane, scores, keys + shape.block_bytes, scale)
            use += shape.readers
        shape.keys.release(memory, taken, lane)
        first_use = end_use
        taken += 1
        task, keys = feed.next_task(shape, memory, taken)


@cute.kernel
def forward_kernel(
    shape: cutlass.Constexpr, tasks: TaskList, inputs: Inputs, outputs: Outputs, scale: Float32
) -> None:
    memory, warp_group, thread = pipeline.enter()
    feed.init_barriers(shape, memory, warp_group, thread)
    if warp_group == 0:
        cute.arch.setmaxregister_decrease(pipeline.REGISTERS[shape.readers][0])
        feed.load_tasks(shape, memory, tasks, inputs, thread)
    else:
        cute.arch.setmaxregister_increase(pipeline.REGISTERS[shape.readers][1])
        _compute(shape, memory, tasks, outputs, scale, warp_group - 1, mma.lane_of(thread))


def partial_attention(work: Launch, problem: Problem, keys: Keys, partials: Partials) -> None:
    q = problem.q.data
    inputs = Inputs(strided(aligned(keys.k), aligned(keys.v)), keys.start.contiguous(), strided(q))
    shape, outputs = Shape(launch.DTYPES[q.dtype], *problem.sizes), Outputs(partials.values, partials.lse)
    launch.run_tasks(forward_kernel, shape, work, inputs, outputs, problem.scale * LOG2_E.value)
