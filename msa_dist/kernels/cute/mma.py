"""Tiles in shared memory and registers, and the warp-group products over them.

A shared tile is stored as slabs 128 bytes wide, one after another. Within a slab the 16-byte pieces of
row `r` are permuted by `piece ^ (r % 8)`, the swizzle that wgmma reads without bank conflicts.
A narrower row fills the first pieces of one slab.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from msa_dist.kernels.cute import ptx

ROWS = 64  # of one warp group's product
SLAB_BYTES = 128


class Shared(NamedTuple):
    """An operand in shared memory, as `[outer, contracted]`."""

    tensor: Any
    major: Any


def shared(
    dtype: Any,
    address: Int32,
    rows: int,
    columns: int,
    slab_rows: int | None = None,
    transposed: bool = False,
) -> Shared:
    """Rows of a tile that has `slab_rows`. Products contract its columns, or its rows if `transposed`."""
    width = SLAB_BYTES * 8 // dtype.width
    shapes = [rows, (min(width, columns), -(-columns // width))]
    strides = [width, (1, (slab_rows or rows) * width)]
    step = -1 if transposed else 1
    layout = cute.make_layout(tuple(shapes[::step]), stride=tuple(strides[::step]))
    start = cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=1024)
    tensor = cute.make_tensor(cute.recast_ptr(start, cute.make_swizzle(3, 4, 3), dtype), layout)
    return Shared(tensor, OperandMajorMode.MN if transposed else OperandMajorMode.K)


def swizzled(row: Int32 | int, piece: Int32, slab_rows: int) -> Int32:
    """The byte offset of a row's 16-byte piece."""
    return (piece >> 3) * (slab_rows * SLAB_BYTES) + row * SLAB_BYTES + (((piece ^ row) & 7) << 4)


class Lane(NamedTuple):
    """A thread's place in an accumulator: rows `row` and `row + 8`, columns `8 n + column` and the next."""

    row: Int32
    column: Int32

    @property
    def leads_warp(self) -> Boolean:
        return ((self.row & 7) | self.column) == 0


def lane_of(thread: Int32) -> Lane:
    return Lane((thread >> 5 & 3) * 16 + (thread >> 2 & 7), (thread & 3) * 2)


def accumulator(columns: int) -> Any:
    """Entry `4 n + 2 half + e` is row `row + 8 half`, column `8 n + column + e`."""
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def row_entries(columns: int, half: int) -> list[int]:
    return [4 * n + 2 * half + e for n in range(columns // 8) for e in range(2)]


def entry_column(entry: int) -> int:
    """Less the lane's own `column`."""
    return entry // 4 * 8 + entry % 2


def packed(values: Sequence[Float32], dtype: Any) -> list[Int32]:
    return [ptx.pack(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]


def registers(dtype: Any, words: Sequence[Int32]) -> Any:
    """A left operand. An accumulator's entries, packed in order, are already in the places that it needs."""
    storage = cute.make_rmem_tensor(len(words), Int32)
    for number, word in enumerate(words):
        storage[number] = word
    layout = cute.make_layout(((32 // dtype.width, 2, 2), 1, len(words) // 4))
    return cute.make_tensor(cute.recast_ptr(storage.iterator, dtype=dtype), layout)


def start_product(result: Any, left: Any, right: Shared, accumulate: bool = False) -> None:
    """Starts `result (+)= left @ right.T`. Products finish in the order in which they were started."""
    dtype, in_shared = right.tensor.element_type, isinstance(left, Shared)
    mma = make_trivial_tiled_mma(
        dtype, dtype, left.major if in_shared else OperandMajorMode.K, right.major, Float32,
        (1, 1, 1), (ROWS, cute.size(right.tensor, [0])),
        warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM,
    )  # fmt: skip
    view = mma.get_slice(0)
    a = mma.make_fragment_A(view.partition_A(left.tensor)) if in_shared else left
    b = mma.make_fragment_B(view.partition_B(right.tensor))
    warpgroup.fence()
    for step in range(cute.size(b, [2])):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate or step > 0)
        cute.gemm(mma, result, a[None, None, step], b[None, None, step], result)
    warpgroup.commit_group()


def finish_products(still_running: int = 0) -> None:
    warpgroup.wait_group(still_running)


def store_interleaved(
    row_address: Int64, lane: Lane, values: Sequence[Float32], dtype: Any, live: Boolean
) -> None:
    """Writes one row 16 bytes at a time straight from the accumulator, as `Partials.interleaved` reads it."""
    words, address = packed(values, dtype), ptx.element(row_address, lane.column, 8)
    for first in range(0, len(words), 4):
        ptx.store(address, first * 16, words[first : first + 4], live)
