"""Scales a matrix and rounds it to FP8, as it lies and transposed, since the tensor cores sum along rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.layers import FP8_ALIGNMENT, launch

_TILE = 128, 128


class Scaled(NamedTuple):
    """`values * scales` is the matrix. There is one scale, or a column of them."""

    values: Tensor
    scales: Tensor


@triton.jit
def _tile(xs, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return (
        tl.load(xs + row * WIDTH + column, (row < count) & (column < WIDTH), 0.0).to(tl.float32),
        row,
        column,
    )


@triton.jit
def _raise_to(largest, magnitude, live):
    """Floats that are not negative order as their bits do."""
    tl.atomic_max(largest, magnitude.to(tl.int32, bitcast=True), live, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _largest_kernel(
    xs, largest, count, WIDTH: tl.constexpr, ROWWISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Of the whole matrix, or of each column and then of each row."""
    x, row, column = _tile(xs, count, WIDTH, ROWS, COLUMNS)
    if ROWWISE:
        _raise_to(largest + column, tl.max(tl.abs(x), 0, keep_dims=True), column < WIDTH)
        _raise_to(largest + WIDTH + row, tl.max(tl.abs(x), 1, keep_dims=True), row < count)
    else:
        _raise_to(largest, tl.max(tl.abs(x)), None)


@triton.jit
def _scale(largest, inverses, place, live, writes, LIMIT: tl.constexpr, ROWWISE: tl.constexpr):
    magnitude = tl.load(largest + place, live, 0) if ROWWISE else tl.load(largest)
    scale = tl.div_rn(LIMIT, tl.maximum(magnitude.to(tl.float32, bitcast=True), 1e-12))
    if ROWWISE:  # a power of two, so that a value is rounded alike in both layouts
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(inverses + place, 1 / scale, live & writes)
    else:
        tl.store(inverses, 1 / scale, tl.program_id(0) == 0)
    return scale


@triton.jit(do_not_specialize=["count"])
def _round_kernel(
    xs, largest, inverses, out, transposed, count, padded,
    WIDTH: tl.constexpr, ROWWISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr,
):  # fmt: skip
    x, row, column = _tile(xs, count, WIDTH, ROWS, COLUMNS)
    if out is not None:
        scale = _scale(largest, inverses, WIDTH + row, row < count, tl.min(column) == 0, LIMIT, ROWWISE)
        rounded = (x * scale).to(out.dtype.element_ty)
        tl.store(out + row * WIDTH + column, rounded, (row < count) & (column < WIDTH))
    if transposed is not None:
        scale = _scale(largest, inverses, column, column < WIDTH, tl.min(row) == 0, LIMIT, ROWWISE)
        rounded = (x * scale).to(transposed.dtype.element_ty)
        tl.store(transposed + column * padded + row, rounded, (row < padded) & (column < WIDTH))


def rounded(x: Tensor, dtype: torch.dtype, rowwise: bool, plain: bool, transposed: bool) -> list[Scaled]:
    """`x` and `x.T`, or the one that is asked for. Zeros fill the rows of `x.T` up to `FP8_ALIGNMENT`."""
    count, width = x.shape
    padded, grid = count + -count % FP8_ALIGNMENT, (ceil_div(count, _TILE[0]) * ceil_div(width, _TILE[1]),)
    largest = x.new_zeros(width + count if rowwise else 1, dtype=torch.int32)
    inverses = torch.empty_like(largest, dtype=torch.float32)
    launch(_largest_kernel, grid, x, largest, count, width, rowwise, *_TILE)
    outs = [
        x.new_empty(shape, dtype=dtype) if wanted else None
        for shape, wanted in (((count, width), plain), ((width, padded), transposed))
    ]
    constants = width, rowwise, *_TILE, torch.finfo(dtype).max
    launch(_round_kernel, grid, x, largest, inverses, *outs, count, padded, *constants)
    scales = (inverses[width:, None], inverses[:width, None]) if rowwise else (inverses[None],) * 2
    return [Scaled(out, scale) for out, scale in zip(outs, scales, strict=True) if out is not None]
