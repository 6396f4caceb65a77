"""What the backward kernels need to know of each query, packed so that one 16-byte copy fetches it.

Loaded apart, each number would be gathered in the score tile's layout, with every thread working out sixteen
addresses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton.access import LOG2_E, PROBABILITY_SCALE, Rows, load_tile

_ROWS = 32


@triton.jit(do_not_specialize=["pairs"])
def _statistics_kernel(
    lse, out, dout, positions, statistics, pairs, heads: tl.constexpr, dim: tl.constexpr, ROWS: tl.constexpr
):
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = pair < pairs
    rows = pair // heads
    delta, size = tl.zeros([ROWS], tl.float32), tl.full([ROWS], PROBABILITY_SCALE, tl.float32)
    if dout is not None:
        out_tile = load_tile(out, rows, pair % heads, live, dim).to(tl.float32)
        dout_tile = load_tile(dout, rows, pair % heads, live, dim).to(tl.float32)
        delta, size = tl.sum(out_tile * dout_tile, axis=1), tl.sum(tl.abs(dout_tile), axis=1)
    if positions is not None:
        size = tl.load(positions + rows, live).to(tl.int32).to(tl.float32, bitcast=True)
    row_bits = rows.to(tl.int32).to(tl.float32, bitcast=True)
    fields = tl.join(tl.join(tl.load(lse + pair, live) * LOG2_E, row_bits), tl.join(delta, size))
    targets = statistics + 4 * pair[:, None] + tl.arange(0, 4)[None, :]
    tl.store(targets, tl.reshape(fields, [ROWS, 4]), live[:, None])


def pack_statistics(
    lse: Tensor, out: Rows | None = None, dout: Rows | None = None, positions: Tensor | None = None
) -> Tensor:
    """`[rows, heads, 4]`: the log-sum-exp in base 2, `out . dout`, the row's number, and its position if
    those are given, or else `|dout|_1`, or without a `dout` the scale of the index loss's probabilities."""
    statistics = lse.new_empty((*lse.shape, 4), dtype=torch.float32)
    dim = 1 if out is None else out.data.shape[2]
    _statistics_kernel[(ceil_div(lse.numel(), _ROWS),)](
        lse, out, dout, positions, statistics, lse.numel(), lse.shape[1], dim, ROWS=_ROWS
    )
    return statistics


@triton.jit
def load_statistics(statistics, rows, heads, live, head_count: tl.constexpr):
    """The log-sum-exp, delta, row and position of each query; zeros where it is not live."""
    sources = statistics + 4 * (rows.to(tl.int64) * head_count + heads)
    fields = tl.load(sources[:, None] + tl.arange(0, 4)[None, :], live[:, None], other=0.0)
    lse_and_row, delta_and_position = tl.split(tl.reshape(fields, [rows.shape[0], 2, 2]))
    lse, row_bits = tl.split(lse_and_row)
    delta, position_bits = tl.split(delta_and_position)
    return lse, delta, row_bits.to(tl.int32, bitcast=True), position_bits.to(tl.int32, bitcast=True)
