"""How kernels address tensors and read their tasks.

An *edge* is one query row and index head reading one block. A *task* is some edges into the same block,
so that a program loads the block once and streams queries past it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.triton.tuning import INTERPRETED

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Probabilities are stored and multiplied in float16 at this scale, where small ones would otherwise vanish.
PROBABILITY_SCALE = tl.constexpr(32768.0)
_INTERPRETED = tl.constexpr(INTERPRETED)


class Rows(NamedTuple):
    """A `[rows, heads, dim]` tensor whose last axis is contiguous."""

    data: Tensor
    row_stride: int
    head_stride: int


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if that lets kernels read its rows 16 bytes at a time."""
    offsets = (tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, tensor.stride(1) * tensor.itemsize)
    misaligned = tensor.shape[2] * tensor.itemsize % 16 == 0 and any(offset % 16 for offset in offsets)
    if misaligned or tensor.stride(2) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def rows_of(tensor: Tensor) -> Rows:
    tensor = aligned(tensor)
    return Rows(tensor, tensor.stride(0), tensor.stride(1))


class Problem(NamedTuple):
    """What all the attention kernels of one forward or backward share."""

    q: Rows
    heads: Heads
    block_size: int
    scale: float
    window: int | None = None  # a backward's statistics then hold each query's position

    @property
    def dim(self) -> int:
        return self.q.data.shape[2]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The kernels' `group`, `index_heads`, `kv_heads` and `dim`."""
        return self.heads.group, self.heads.index_heads, self.heads.kv, self.dim


class Tasks(NamedTuple):
    table: Tensor  # [tasks, 5]: index head, block, first entry of `rows`, edges, first place in scratch
    rows: Tensor  # each edge's query row
    bounds: Tensor  # [segments + 1, 2]: each segment's first task and first place in scratch
    blocks: Tensor  # the queries' `Placement.table`


class Turns(NamedTuple):
    """Makes tasks add to a block's gradient in a fixed order.

    Programs start in the order of their tasks, so the one waited for is always running or done.
    """

    previous: Tensor  # [tasks]: the last earlier task into the same block, or -1
    done: Tensor  # [programs]


class Launch(NamedTuple):
    """The tasks of segments `begin` to `end`. The host knows only a bound on their number."""

    tasks: Tasks
    programs: int
    begin: int
    end: int
    base: int  # the segment whose first edge lies at the start of scratch
    previous: Tensor | None = None  # of `Turns`, if sums must be the same from run to run

    def new_turns(self) -> Turns | None:
        return None if self.previous is None else Turns(self.previous, self.previous.new_zeros(self.programs))


@triton.jit
def log2(x):
    """One instruction, good to 2^-22, where `tl.log2` is a routine of twenty."""
    if _INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def addresses(tensor, rows, heads, DIM: tl.constexpr):
    """`[rows, DIM]` pointers; `heads` is one head or one for each row."""
    first = tensor.data + rows.to(tl.int64) * tensor.row_stride + heads.to(tl.int64) * tensor.head_stride
    return first[:, None] + tl.arange(0, DIM)[None, :]


@triton.jit
def tile_mask(live, dim: tl.constexpr, DIM: tl.constexpr, column=0):
    """For a tile of `DIM` columns that starts at `column`."""
    mask = live[:, None]
    if dim // DIM * DIM != dim:
        mask = mask & (column + tl.arange(0, DIM) < dim)[None, :]
    return mask


@triton.constexpr_function
def tile_width(dim, bits):
    """Triton's tiles are powers of two, and a matrix product takes at least 16 columns and 32 bytes."""
    return max(1 << (dim - 1).bit_length(), 16, 256 // bits)


@triton.jit
def load_tile(tensor, rows, heads, live, dim: tl.constexpr):
    """Zeros fill the rows that are not `live`, and the columns from `dim` to `tile_width`."""
    DIM: tl.constexpr = tile_width(dim, tensor.data.dtype.element_ty.primitive_bitwidth)
    return tl.load(addresses(tensor, rows, heads, DIM), tile_mask(live, dim, DIM), other=0.0)


@triton.jit
def store_tile(tensor, rows, heads, live, tile, dim: tl.constexpr):
    tl.store(addresses(tensor, rows, heads, tile.shape[1]), tile, tile_mask(live, dim, tile.shape[1]))


@triton.jit
def add_tile(tensor, rows, heads, live, tile, dim: tl.constexpr, column=0):
    targets = addresses(tensor, rows, heads, tile.shape[1]) + column
    tl.atomic_add(targets, tile, tile_mask(live, dim, tile.shape[1], column), sem="relaxed")


@triton.jit
def deinterleaved(tile):
    """Restores the order of columns that are as `Partials.interleaved` says."""
    grid = tl.reshape(tile, [tile.shape[0], tile.shape[1] // 32, 4, 4, 2])
    return tl.reshape(tl.permute(grid, [0, 1, 3, 2, 4]), tile.shape)


@triton.jit
def store_partial(partial, rows, live, tile, first_key, dim: tl.constexpr, SPLIT: tl.constexpr, column=0):
    """If a block's keys are `SPLIT` over several launches, the later ones add to the first."""
    DIM: tl.constexpr = tile.shape[1]
    targets = partial + (rows * dim + column)[:, None] + tl.arange(0, DIM)[None, :]
    if SPLIT:
        tile += tl.load(targets, tile_mask(live & (first_key > 0), dim, DIM, column), other=0.0)
    tl.store(targets, tile, tile_mask(live, dim, DIM, column))


@triton.jit
def wait_turn(turns, tasks, begin):
    if turns is not None:
        first_task = tl.load(tasks.bounds + 2 * begin)
        previous = tl.load(turns.previous + first_task + tl.program_id(0)) - first_task
        if previous >= 0:
            while tl.atomic_add(turns.done + previous, 0, sem="acquire") == 0:
                pass


@triton.jit
def end_turn(turns):
    if turns is not None:
        tl.debug_barrier()
        tl.atomic_xchg(turns.done + tl.program_id(0), 1, sem="release")


@triton.jit
def read_task(tasks, begin, end, base):
    """This program's head, block, query rows, edges (0 for a spare program) and place in scratch."""
    task = tl.load(tasks.bounds + 2 * begin) + tl.program_id(0)
    live = task < tl.load(tasks.bounds + 2 * end)
    entry = tasks.table + 5 * task.to(tl.int64)
    head = tl.load(entry, live, other=0)
    block = tl.load(entry + 1, live, other=0)
    rows = tasks.rows + tl.load(entry + 2, live, other=0)
    edges = tl.load(entry + 3, live, other=0)
    place = tl.load(entry + 4, live, other=0) - tl.load(tasks.bounds + 2 * base + 1)
    return head, block, rows, edges, place.to(tl.int64)


@triton.jit
def read_block(tasks, block, rows, edges):
    """The block's first query row, its length, and whether any of these edges come from the block itself.

    Only those need a mask: every other query sees all of the block, and a short block has no other reader.
    """
    own_start = tl.load(tasks.blocks + 3 * block)
    length = tl.load(tasks.blocks + 3 * block + 1)
    # Rows ascend within a sparse task. In a dense one they need not, but the block's own come first.
    first, last = tl.load(rows), tl.load(rows + edges - 1)
    diagonal = (own_start >= 0) & (first < own_start + length) & (tl.maximum(first, last) >= own_start)
    return own_start, length, diagonal


@triton.jit
def last_visible_key(rows, own_start, length):
    return tl.where((rows >= own_start) & (rows < own_start + length), rows - own_start, length - 1)
