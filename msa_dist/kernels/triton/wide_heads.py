"""Heads so wide that a block's K and V do not fit on chip, nor its dK and dV in registers.

Kernels take such heads a slice of columns at a time. A row of scores is then much smaller than a row of
queries, so the backward stores its scores, and dK and dV are plain products of those.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import KeyGrads
from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import (
    Launch,
    Problem,
    Rows,
    add_tile,
    addresses,
    end_turn,
    read_task,
    rows_of,
    tile_mask,
    wait_turn,
)

_KEY_GRADIENT_COLUMNS = 256  # a block's float32 sums then fill half of a multiprocessor's registers


class Scores(NamedTuple):
    """Each `[edges, group, block]`, in scratch."""

    probabilities: Tensor
    d_scores: Tensor


@triton.jit
def load_slice(tensor, rows, heads, live, column, dim: tl.constexpr, COLUMNS: tl.constexpr):
    sources = addresses(tensor, rows, heads, COLUMNS) + column
    return tl.load(sources, tile_mask(live, dim, COLUMNS, column), other=0.0)


@triton.jit
def sliced_product(
    a, a_rows, a_heads, a_live, b, b_rows, b_heads, b_live, dim: tl.constexpr, COLUMNS: tl.constexpr
):
    """`[a_rows, b_rows]`: each row of `a` times each row of `b`."""
    product = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
    for column in range(0, dim, COLUMNS):
        a_slice = load_slice(a, a_rows, a_heads, a_live, column, dim, COLUMNS)
        b_slice = load_slice(b, b_rows, b_heads, b_live, column, dim, COLUMNS)
        product = tl.dot(a_slice, tl.trans(b_slice), product)
    return product


@triton.jit(do_not_specialize=["begin", "end", "base", "slice_number"])
def _key_gradient_kernel(
    tasks,
    begin,
    end,
    base,
    turns,
    slice_number,
    scores,
    queries,
    grad,
    grad_start,
    scale,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Adds to a slice of a block's `grad` its edges' `queries`, weighted by their `scores`."""
    head, block, edge_rows, edges, place = read_task(tasks, begin, end, base)
    if edges == 0:
        return
    keys, column = tl.arange(0, BLOCK), slice_number * COLUMNS
    scores += place * group * BLOCK
    total = tl.zeros([BLOCK, COLUMNS], tl.float32)
    for first in range(0, edges * group, ROWS):
        pairs = first + tl.arange(0, ROWS)  # of an edge and a query head
        live = pairs < edges * group
        rows = tl.load(edge_rows + pairs // group, live, other=0)
        weights = tl.load(scores + (pairs * BLOCK)[:, None] + keys[None, :], live[:, None], other=0.0)
        query_slice = load_slice(queries, rows, head * group + pairs % group, live, column, dim, COLUMNS)
        total = tl.dot(tl.trans(weights), query_slice, total)

    kv_head = head // (index_heads // kv_heads)
    grad_rows = tl.load(grad_start + block * kv_heads + kv_head) + keys
    length = tl.load(tasks.blocks + 3 * block + 1)
    wait_turn(turns, tasks, begin)
    add_tile(grad, grad_rows, kv_head, keys < length, total * scale, dim, column)
    end_turn(turns)


def add_key_gradients(launch: Launch, problem: Problem, stored: Scores, dout: Rows, grads: KeyGrads) -> None:
    tiles, start = tuning.key_gradient(problem.block_size, problem.dim), grads.start.contiguous()
    for scores, queries, grad, scale in (
        (stored.d_scores, problem.q, grads.dk, problem.scale),
        (stored.probabilities, dout, grads.dv, 1.0),
    ):
        for number in range(ceil_div(problem.dim, _KEY_GRADIENT_COLUMNS)):
            _key_gradient_kernel[(launch.programs,)](
                launch.tasks, launch.begin, launch.end, launch.base, launch.new_turns(), number,
                scores, queries, rows_of(grad), start, scale, *problem.sizes,
                BLOCK=problem.block_size, ROWS=tiles.rows, COLUMNS=_KEY_GRADIENT_COLUMNS,
                num_warps=tiles.warps, num_stages=tiles.stages,
            )  # fmt: skip
