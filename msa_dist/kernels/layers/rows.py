"""Gathers rows and sums them, which takes tokens to their experts and back without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.layers import launch

TILE = 2048


@triton.jit(do_not_specialize=["count"])
def _sum_kernel(
    sources, places, out, count,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for term in tl.static_range(TERMS):
        place = tl.load(places + row * TERMS + term, row < count, -1).to(tl.int64)
        total += tl.load(sources + place * WIDTH + column, (place >= 0) & (column < WIDTH), 0.0)
    tl.store(out + row * WIDTH + column, total, (row < count) & (column < WIDTH))


def sum_rows(sources: Tensor, places: Tensor) -> Tensor:
    (count, terms), width = places.shape, sources.shape[1]
    columns = min(1 << (width - 1).bit_length(), TILE)
    out, rows = sources.new_empty(count, width), TILE // columns
    grid = -(-count // rows), -(-width // columns)
    launch(_sum_kernel, grid, sources, places, out, count, width, terms, rows, columns)
    return out
