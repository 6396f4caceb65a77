"""Takes tokens' rows to the places of their experts, and sums them back without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.layers import launch

_TILE = 2048


@triton.jit(do_not_specialize=["count"])
def _move_kernel(
    sources, places, out, count,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, SUMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own, live = row * WIDTH + column, (row < count) & (column < WIDTH)
    values = tl.zeros((ROWS, COLUMNS), tl.float32) if SUMS else tl.load(sources + own, live)
    for term in tl.static_range(TERMS):
        place = tl.load(places + row * TERMS + term, row < count, -1).to(tl.int64)
        if SUMS:
            values += tl.load(sources + place * WIDTH + column, live & (place >= 0), 0.0)
        else:
            tl.store(out + place * WIDTH + column, values, live & (place >= 0))
    if SUMS:
        tl.store(out + own, values, live)


def move(sources: Tensor, places: Tensor, sums: bool) -> Tensor:
    (count, terms), width = places.shape, sources.shape[1]
    columns = min(power_of_two(width), _TILE)
    out, rows = sources.new_empty(count if sums else count * terms, width), _TILE // columns
    grid = ceil_div(count, rows), ceil_div(width, columns)
    launch(_move_kernel, grid, sources, places, out, count, width, terms, sums, rows, columns)
    return out
