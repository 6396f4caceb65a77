"""Attention's gradients and the indexer's teacher."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute
from torch import Tensor

from msa_dist.kernels.backend import Keys
from msa_dist.kernels.cute import feed, launch, mma, pipeline, ptx
from msa_dist.kernels.cute import gradient_tiles as tiles
from msa_dist.kernels.cute.feed import Inputs
from msa_dist.kernels.cute.gradient_tiles import KeyGradTargets, Reader, Tile
from msa_dist.kernels.cute.launch import Strided, TaskList, strided
from msa_dist.kernels.cute.mma import ROWS
from msa_dist.kernels.cute.pipeline import BLOCK
from msa_dist.kernels.triton.access import LOG2_E, PROBABILITY_SCALE, Launch, Problem, aligned
from msa_dist.kernels.triton.gradients import QuerySide


@dataclass(frozen=True)
class Shape(tiles.Shape):
    terms: int  # rows that the teacher has for each edge, of which this writes the first; 0 for no teacher
    windowed: bool

    key_tensors = 2

    @property
    def stage_bytes(self) -> int:
        return 2 * self.tile_bytes + 4 * feed.STATISTIC_BYTES

    @property
    def stages(self) -> tuple[int, int]:
        return {64: (2, 6), 128: (1, 3), 256: (1, 2)}[self.dim]

    @property
    def d_scores_buffers(self) -> int:
        return 2 if self.dim <= 128 else 1

    @property
    def head_sums(self) -> int:
        """`[edges, rows]`, one where the row is a head of the edge: the tensor cores sum the heads."""
        return self.d_scores.end

    @property
    def teacher_columns(self) -> int:
        return -(-self.tile_edges // 8) * 8

    @property
    def shared_bytes(self) -> int:
        return self.head_sums + self.teacher_columns * mma.SLAB_BYTES


class Outputs(NamedTuple):
    dq: Strided  # interleaved
    key_grads: KeyGradTargets
    teacher: Int64


def _fill_head_sums(shape: Shape, memory: Int32, warp_group: Int32, thread: Int32) -> None:
    one = 0x3F80 if shape.dtype is BFloat16 else 0x3C00
    edge, piece = ptx.divide(warp_group * ptx.WARP_GROUP + thread, 8)
    owners = [ptx.divide(8 * piece + row, shape.group)[0] for row in range(8)]
    bits = [Int32((owner == edge) & (edge < shape.tile_edges)) * one for owner in owners]
    words = [low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True)]
    ptx.store_shared(
        memory + mma.swizzled(edge, piece, 0), shape.head_sums, words, edge < shape.teacher_columns
    )
    ptx.publish_to_tensor_cores()


def _store_teacher(shape: Shape, reader: Reader, tile: Tile, teacher: Int64, sums: Any) -> None:
    first_edge = tile.number * shape.tile_edges
    live_edges = cutlass.min(tile.task.edges - first_edge, shape.tile_edges) - reader.lane.column
    if shape.splits > 1:
        live_edges = ptx.choose(feed.split(shape) == 0, live_edges, 0)
    address = ptx.element(teacher, tile.task.place + first_edge + reader.lane.column, 2 * BLOCK * shape.terms)
    address = ptx.element(address, reader.key, 2)
    for entry in range(shape.teacher_columns // 2):
        edge, key = mma.entry_column(entry), entry // 2 % 2 * 8
        mean = sums[entry] * (PROBABILITY_SCALE.value / shape.group)
        ptx.store_float16(address, 2 * (edge * BLOCK * shape.terms + key), mean, live_edges > edge)


def _differentiate(
    shape: Shape,
    outputs: Outputs,
    reader: Reader,
    tile: Tile,
    products: list[Any],
    dk: Any,
    dv: Any,
    scale: Float32,
    horizon: Int32 | None,
) -> None:
    """A dead row gets probabilities of one, but its q, dout and delta are zero, so it adds no gradient."""
    dtype = shape.dtype
    # Before the products, behind which a load from shared memory would queue.
    lse = tiles.statistic(shape, reader, tile, tiles.LSE)
    tiles.start_scores(shape, reader, tile, products)
    scores, d_probabilities = products
    mma.finish_products(still_running=1)
    masked, entries = mma.accumulator(ROWS), range(len(lse))
    for n in entries:
        masked[n] = ptx.exp2(scores[n] * (scale * LOG2_E.value) - lse[n])
    delta = tiles.statistic(shape, reader, tile, tiles.DELTA)
    # Here the mask's branch also stops ptxas from waiting for the second product before the exponentials.
    tiles.mask_future(shape, reader, tile, masked, 0.0)
    if horizon is not None:
        tiles.mask_past(shape, reader, tile, masked, horizon)
    probabilities = [masked[n] for n in entries]
    mma.finish_products()
    d_scores = mma.packed([probabilities[n] * (d_probabilities[n] - delta[n]) for n in entries], dtype)

    weights = mma.registers(dtype, mma.packed(probabilities, dtype))
    sums = mma.accumulator(shape.teacher_columns)
    if shape.terms:
        mma.start_product(
            sums, weights, mma.shared(dtype, reader.memory + shape.head_sums, shape.teacher_columns, ROWS)
        )
    dout = mma.shared(dtype, tile.buffer + shape.tile_bytes, ROWS, shape.columns, transposed=True)
    mma.start_product(dv, weights, dout, accumulate=True)
    tiles.start_dk(shape, reader, tile, d_scores, dk)

    mma.finish_products(still_running=1)
    if shape.terms:
        _store_teacher(shape, reader, tile, outputs.teacher, sums)
    mma.finish_products()


def _horizon(shape: Shape, tasks: TaskList, task: feed.Task, window: Int64) -> Int32 | None:
    if not shape.windowed:
        return None
    return ptx.load(ptx.element(tasks.blocks, task.block, 12), 8) * BLOCK + Int32(window)


@cute.jit
def _compute(
    shape: cutlass.Constexpr, tasks: TaskList, outputs: Outputs, reader: Reader, scale: Float32, window: Int64
) -> None:
    taken, use = Int32(0), Int32(0)
    task, keys = feed.next_task(shape, reader.memory, taken)
    while task.edges > 0:
        dk, dv = mma.accumulator(shape.columns), mma.accumulator(shape.columns)
        dk.fill(0.0)
        dv.fill(0.0)
        horizon = _horizon(shape, tasks, task, window)
        for number in cutlass.range(feed.tiles_of(shape, task), unroll=1):
            tile, products = tiles.next_tile(shape, reader, task, number, use, keys)
            _differentiate(shape, outputs, reader, tile, products, dk, dv, scale, horizon)
            if tiles.makes_dq(reader, tile):
                tiles.finish_dq(shape, reader, tile, outputs.dq, scale)
            else:
                tiles.release(shape, reader, tile)
            use += 1
        # The next task's keys arrive while this one's gradients leave.
        shape.keys.release(reader.memory, taken, reader.lane)
        tiles.add_key_grads(shape, tasks, reader, task, outputs.key_grads, [(dk, scale), (dv, 1.0)])
        taken += 1
        task, keys = feed.next_task(shape, reader.memory, taken)


@cute.kernel
def backward_kernel(
    shape: cutlass.Constexpr, tasks: TaskList, inputs: Inputs, outputs: Outputs, scale: Float32, window: Int64
) -> None:
    memory, warp_group, thread = pipeline.enter()
    _fill_head_sums(shape, memory, warp_group, thread)
    tiles.init_barriers(shape, memory, warp_group, thread)
    if warp_group == 0:
        cute.arch.setmaxregister_decrease(40)
        feed.load_tasks(shape, memory, tasks, inputs, thread)
    else:
        cute.arch.setmaxregister_increase(232)
        _compute(shape, tasks, outputs, Reader(memory, warp_group - 1, thread), scale, window)


def recompute(work: Launch, problem: Problem, keys: Keys, side: QuerySide, teacher: Tensor | None) -> None:
    q, dq = problem.q.data, side.partial_dq if side.dq is None else side.dq.data
    assert keys.grads is not None
    assert side.dout is not None
    assert dq is not None
    shape = Shape(
        launch.DTYPES[q.dtype], *problem.sizes,
        ordered=work.previous is not None, terms=0 if teacher is None else teacher.shape[1],
        adds_dq=side.dq and launch.DTYPES[dq.dtype], windowed=problem.window is not None,
    )  # fmt: skip
    key_grads = tiles.key_grad_targets(shape, work, keys.grads.start, keys.grads.dk, keys.grads.dv)
    if teacher is not None and shape.terms > 1:
        teacher[:, 1:].zero_()
    blocks, queries = strided(aligned(keys.k), aligned(keys.v)), strided(q, side.dout.data)
    inputs = Inputs(blocks, keys.start.contiguous(), queries, statistics=side.statistics)
    outputs = Outputs(strided(dq)[0], key_grads, launch.or_null(teacher))
    launch.run_tasks(backward_kernel, shape, work, inputs, outputs, float(problem.scale), problem.window or 0)
