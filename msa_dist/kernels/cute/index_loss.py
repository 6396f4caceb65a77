"""The sparse index loss and its gradient: the backward's pipeline with one head an edge and no values."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import BFloat16, Float16, Float32, Int32, Int64, cute
from torch import Tensor

from msa_dist.kernels.backend import IndexLoss
from msa_dist.kernels.cute import feed, launch, mma, pipeline, ptx
from msa_dist.kernels.cute import gradient_tiles as tiles
from msa_dist.kernels.cute.feed import Inputs
from msa_dist.kernels.cute.gradient_tiles import KeyGradTargets, Reader, Tile
from msa_dist.kernels.cute.launch import Strided, TaskList, strided
from msa_dist.kernels.triton.access import LN_2, LOG2_E, PROBABILITY_SCALE, Launch, aligned

_WARPS = 8
_LOG2_PROBABILITY_SCALE = int(PROBABILITY_SCALE.value).bit_length() - 1


@dataclass(frozen=True)
class Shape(tiles.Shape):
    measures: bool  # the divergence, besides its gradient

    key_tensors = 1

    @property
    def stage_bytes(self) -> int:
        return self.tile_bytes + feed.TEACHER_BYTES + 4 * feed.STATISTIC_BYTES

    @property
    def stages(self) -> tuple[int, int]:
        return {32: (2, 5), 64: (2, 5), 128: (2, 3), 256: (1, 3)}[self.dim]


class Outputs(NamedTuple):
    weight: Int64
    dq: Strided
    key_grads: KeyGradTargets
    divergences: Int64  # [programs, _WARPS]


def _load_teacher(shape: Shape, reader: Reader, tile: Tile) -> list[Float32]:
    """It lies as `[edges, keys]`, and comes in the order of the scores' entries."""
    lane = reader.thread & 31
    piece = reader.half * 8 + (reader.thread >> 5) * 2 + (lane >> 3 & 1)
    address = tile.buffer + mma.swizzled((lane >> 4) * 8 + (lane & 7), piece, mma.ROWS)
    offsets = (shape.tile_bytes + 16 * quarter * mma.SLAB_BYTES for quarter in range(4))
    words = [word for offset in offsets for word in ptx.load_matrices_transposed(address, offset)]
    return [value for word in words for value in ptx.unpack_float16(word)]


def _learn(shape: Shape, reader: Reader, tile: Tile, scores: Any, dk: Any, scale: Float32) -> Float32:
    """Returns this thread's share of the divergence. Probabilities carry `PROBABILITY_SCALE`."""
    shifts = [_LOG2_PROBABILITY_SCALE - lse for lse in tiles.statistic(shape, reader, tile, tiles.LSE)]
    tiles.start_scores(shape, reader, tile, [scores])
    teacher = _load_teacher(shape, reader, tile)
    mma.finish_products()
    tiles.mask_future(shape, reader, tile, scores, -math.inf)
    log_student = [scores[n] * (scale * LOG2_E.value) + shift for n, shift in enumerate(shifts)]
    pairs = list(zip(teacher, log_student, strict=True))
    d_scores = mma.packed([ptx.exp2(student) - target for target, student in pairs], shape.dtype)
    tiles.start_dk(shape, reader, tile, d_scores, dk)

    terms = [Float32(0.0)]
    if shape.measures:
        terms = [
            ptx.choose(target != 0, target * (ptx.log2(target) - student), 0.0) for target, student in pairs
        ]
    divergence = ptx.reduce(operator.add, terms)
    mma.finish_products()
    return divergence


def _store_divergence(
    shape: Shape, tasks: TaskList, reader: Reader, task: feed.Task, divergences: Int64, share: Float32
) -> None:
    total = cute.arch.warp_reduction(share, operator.add) * (LN_2.value / PROBABILITY_SCALE.value)
    program = task.number - ptx.load(tasks.begin)
    warp = reader.half * 4 + (reader.thread >> 5)
    stores = reader.lane.leads_warp & (feed.split(shape) == 0)
    ptx.store(ptx.element(divergences, program * _WARPS + warp), 0, [total], stores)


@cute.jit
def _compute(
    shape: cutlass.Constexpr, tasks: TaskList, outputs: Outputs, reader: Reader, scale: Float32
) -> None:
    grad_scale = ptx.load(outputs.weight, dtype=Float32) * scale * (1 / PROBABILITY_SCALE.value)
    taken, use = Int32(0), Int32(0)
    task, keys = feed.next_task(shape, reader.memory, taken)
    while task.edges > 0:
        dk, divergence = mma.accumulator(shape.width), Float32(0.0)
        dk.fill(0.0)
        for number in cutlass.range(feed.tiles_of(shape, task), unroll=1):
            tile, products = tiles.next_tile(shape, reader, task, number, use, keys)
            divergence += _learn(shape, reader, tile, products[0], dk, scale)
            if tiles.makes_dq(reader, tile):
                tiles.finish_dq(shape, reader, tile, outputs.dq, grad_scale)
            else:
                tiles.release(shape, reader, tile)
            use += 1
        shape.keys.release(reader.memory, taken, reader.lane)
        tiles.add_key_grads(shape, tasks, reader, task, outputs.key_grads, [(dk, grad_scale)])
        if cutlass.const_expr(shape.measures):
            _store_divergence(shape, tasks, reader, task, outputs.divergences, divergence)
        taken += 1
        task, keys = feed.next_task(shape, reader.memory, taken)


@cute.kernel
def index_loss_kernel(
    shape: cutlass.Constexpr, tasks: TaskList, inputs: Inputs, outputs: Outputs, scale: Float32
) -> None:
    memory, warp_group, thread = pipeline.enter()
    tiles.init_barriers(shape, memory, warp_group, thread)
    if warp_group == 0:
        cute.arch.setmaxregister_decrease(72)
        feed.load_tasks(shape, memory, tasks, inputs, thread)
    else:
        cute.arch.setmaxregister_increase(216)
        _compute(shape, tasks, outputs, Reader(memory, warp_group - 1, thread), scale)


def learn(work: Launch, index: IndexLoss, statistics: Tensor, teacher: Tensor, dq: Tensor) -> None:
    """`dq` is the partials in bfloat16, or `QuerySums.scaled`."""
    assert index.grads is not None
    index_q, index_k = aligned(index.index_q), aligned(index.index_k)
    measures = index.divergence is not None
    if teacher.shape[1] > 1:  # see `teacher_terms`
        teacher = teacher.sum(1)
    _, heads, dim = index_q.shape
    shape = Shape(
        BFloat16,
        1,
        heads,
        index_k.shape[1],
        dim,
        ordered=work.previous is not None,
        measures=measures,
        adds_dq=Float16 if dq.dtype == torch.float16 else None,
    )
    start = index.keys.start_per_head(shape.kv_heads)
    key_grads = tiles.key_grad_targets(shape, work, start, index.grads.d_index_k)
    divergences = statistics.new_zeros(work.programs, _WARPS) if measures else None
    inputs = Inputs(strided(index_k), start, strided(index_q), teacher, statistics)
    outputs = Outputs(index.grads.weight, strided(dq)[0], key_grads, launch.or_null(divergences))
    launch.run_tasks(index_loss_kernel, shape, work, inputs, outputs, float(index.scale))
    if index.divergence is not None and divergences is not None:
        index.divergence.add_(divergences.sum())
