"""Buffers in shared memory that one warp group fills while others compute on them."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int8, Int32, Int64, cute

from msa_dist.kernels.cute import mma, ptx

BLOCK = 128
# Of a loading and of a computing thread, by the number of warp groups that compute.
REGISTERS = {4: (32, 112), 3: (56, 152), 2: (40, 232)}


class Pipeline(NamedTuple):
    """`stages` buffers used in turn, each with a barrier for full and one for empty. `use` counts from 0."""

    offset: int
    stage_bytes: int
    stages: int
    barriers: int  # their offset

    @property
    def end(self) -> int:
        return self.offset + self.stages * self.stage_bytes

    def init(self, memory: Int32, fillers: int, readers: int) -> None:
        for stage in range(self.stages):
            ptx.init_barrier(memory + self.barriers + 16 * stage, fillers)
            ptx.init_barrier(memory + self.barriers + 16 * stage + 8, readers)

    def stage(self, use: Int32) -> Int32:
        return ptx.divide(use, self.stages)[1]

    def full(self, memory: Int32, use: Int32) -> Int32:
        return memory + self.barriers + 16 * self.stage(use)

    def wait_empty(self, memory: Int32, use: Int32) -> Int32:
        """Returns the buffer. A fresh barrier counts as past its odd phase, so the first lap never waits."""
        ptx.wait(self.full(memory, use) + 8, ptx.divide(use, self.stages)[0] & 1 ^ 1)
        return memory + self.offset + self.stage(use) * self.stage_bytes

    def wait_full(self, memory: Int32, use: Int32) -> Int32:
        ptx.wait(self.full(memory, use), ptx.divide(use, self.stages)[0] & 1)
        return memory + self.offset + self.stage(use) * self.stage_bytes

    def release(self, memory: Int32, use: Int32, lane: mma.Lane, when: Boolean | bool = True) -> None:
        """Each reading warp does this once."""
        ptx.arrive(self.full(memory, use) + 8, lane.leads_warp & when)


def enter() -> tuple[Int32, Int32, Int32]:
    """The address of shared memory, this thread's warp group, and its number within that."""
    thread = cute.arch.thread_idx()[0]
    memory = Int32(cute.arch.get_dyn_smem(Int8, alignment=1024).toint())
    return memory, cute.arch.make_warp_uniform(thread >> 7), thread & (ptx.WARP_GROUP - 1)


@cute.jit
def copy_block(
    target: Int32,
    source: Int64,
    row_bytes: Any,
    length: Any,
    thread: Int32,
    width: cutlass.Constexpr,
    unroll: cutlass.Constexpr = 16,
) -> None:
    """A warp group copies a block's rows of `width` bytes. Those from `length` on, if given, become zeros."""
    # A step must be whole periods of the swizzle.
    pieces = 16 if cutlass.const_expr(width > 256) else width // 16
    step = ptx.WARP_GROUP // pieces
    row, piece = ptx.divide(thread, pieces)
    target += mma.swizzled(row, piece, BLOCK)
    source = ptx.element(source, piece, 16) + Int64(row) * row_bytes
    for first in cutlass.range(0, BLOCK, step, unroll=unroll):
        live = None if cutlass.const_expr(length is None) else row + first < length
        for column in cutlass.range_constexpr(0, width, 16 * pieces):
            ptx.copy_async(target + first * mma.SLAB_BYTES, column * BLOCK, source + column, live)
        source += row_bytes * step
