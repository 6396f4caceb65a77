"""RMSNorm and RoPE, apart or in one pass, and the gate that a recurrence puts before or after its norm."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.layers import launch
from msa_dist.kernels.layers.gate import activate

_MOST_PROGRAMS = 2048  # of the backward, each of which leaves a partial sum of the gain's gradient


@triton.jit
def _load(tensor, row, column, live, DIM: tl.constexpr):
    return tl.load(tensor + row * DIM + column, live, 0.0).to(tl.float32)


@triton.jit
def _gain(gains, column, DIM: tl.constexpr, OFFSET: tl.constexpr):
    return OFFSET + _load(gains, tl.program_id(1), column, column < DIM, DIM)


@triton.jit
def _partner(column, ROTATED: tl.constexpr):
    return (column + ROTATED // 2) % ROTATED


@triton.jit
def _rotate(own, partner, cos, sin, token, column, live, ROTATED: tl.constexpr, BACKWARDS: tl.constexpr):
    turns = live & (column < ROTATED)
    sine = _load(sin, token, _partner(column, ROTATED) if BACKWARDS else column, turns, ROTATED)
    sine = tl.where((column < ROTATED // 2) == BACKWARDS, sine, -sine)
    return tl.where(column < ROTATED, own * _load(cos, token, column, turns, ROTATED) + partner * sine, own)


@triton.jit(do_not_specialize=["count"])
def _forward_kernel(
    xs, gains, gates, cos, sin, out, count, eps,
    DIM: tl.constexpr, HEADS: tl.constexpr, ROTATED: tl.constexpr, GROUPS: tl.constexpr,
    OFFSET: tl.constexpr, GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]) * GROUPS + tl.program_id(1)
    column = tl.arange(0, COLUMNS)[None, :]
    live = (row < count) & (column < DIM)
    x = _load(xs, row, column, live, DIM)
    if cos is not None:
        partner = _load(xs, row, _partner(column, ROTATED), live, DIM)
    if gates is not None:
        gate, _ = activate(_load(gates, row, column, live, DIM), "silu")
        x = x * gate if GATE_FIRST else x
    if gains is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= factor * _gain(gains, column, DIM, OFFSET)
        if cos is not None:
            partner *= factor * _gain(gains, _partner(column, ROTATED), DIM, OFFSET)
    if gates is not None and not GATE_FIRST:
        x *= gate
    if cos is not None:
        x = _rotate(x, partner, cos, sin, row // HEADS, column, live, ROTATED, False)
    tl.store(out + row * DIM + column, x, live)


@triton.jit(do_not_specialize=["count"])
def _backward_kernel(
    grads, xs, gains, gates, cos, sin, d_xs, d_gains, d_gates, count, eps,
    DIM: tl.constexpr, HEADS: tl.constexpr, ROTATED: tl.constexpr, GROUPS: tl.constexpr,
    OFFSET: tl.constexpr, GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0).to(tl.int64) * ROWS, count // GROUPS, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]) * GROUPS + tl.program_id(1)
        live = (row < count) & (column < DIM)
        grad = _load(grads, row, column, live, DIM)
        if cos is not None:
            partner = _load(grads, row, _partner(column, ROTATED), live, DIM)
            grad = _rotate(grad, partner, cos, sin, row // HEADS, column, live, ROTATED, True)
        if gains is not None:
            x = _load(xs, row, column, live, DIM)
            normed, gain = x, _gain(gains, column, DIM, OFFSET)
            if gates is not None:
                gate, slope = activate(_load(gates, row, column, live, DIM), "silu")
                normed = x * gate if GATE_FIRST else x
            factor = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / DIM + eps)
            normed *= factor
            if gates is not None and not GATE_FIRST:
                tl.store(d_gates + row * DIM + column, grad * normed * gain * slope, live)
                grad *= gate
            d_gain += tl.where(live, grad * normed, 0)
            grad *= gain
            grad = (grad - normed * (tl.sum(grad * normed, 1, keep_dims=True) / DIM)) * factor
            if gates is not None and GATE_FIRST:
                tl.store(d_gates + row * DIM + column, grad * x * slope, live)
                grad *= gate
        tl.store(d_xs + row * DIM + column, grad, live)
    if d_gains is not None:
        place = (tl.program_id(0) * GROUPS + tl.program_id(1)) * DIM + column
        tl.store(d_gains + place, tl.sum(d_gain, 0, keep_dims=True), column < DIM)


def _arrange(settings: Any, x: Tensor, cos: Tensor | None) -> tuple[int, int, tuple[Any, ...], int]:
    """The blocks of rows, the groups of channels, the kernels' last arguments, and their warps."""
    eps, offset, group = settings
    dim = group or x.shape[-1]
    columns, groups, count = power_of_two(dim), x.shape[-1] // dim, x.numel() // dim
    tile, per_warp = (4096, 512) if columns <= 256 else (2048, 1024)  # elements; the best on an H200
    rows, (heads, rotated) = max(1, tile // columns), (1, 0) if cos is None else (x.shape[-2], cos.shape[-1])
    last = count, eps, dim, heads, rotated, groups, offset, group is not None, rows, columns
    return ceil_div(count, groups * rows), groups, last, min(16, rows * columns // per_warp)


def forward(
    settings: Any, x: Tensor, gain: Tensor | None, gate: Tensor | None, cos: Tensor | None, sin: Tensor | None
) -> Tensor:
    """`settings` are eps, the gain's offset and the group. The tables have a row for each token."""
    blocks, groups, last, warps = _arrange(settings, x, cos)
    out = torch.empty_like(x)
    launch(_forward_kernel, (blocks, groups), x, gain, gate, cos, sin, out, *last, num_warps=warps)
    return out


def backward(
    settings: Any,
    grad: Tensor,
    x: Tensor | None,
    gain: Tensor | None,
    gate: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor | None, ...]:
    blocks, groups, last, warps = _arrange(settings, grad, cos)
    programs = blocks if gain is None else min(blocks, _MOST_PROGRAMS)
    d_x, d_gate = torch.empty_like(grad), None if gate is None else torch.empty_like(gate)
    sums = None if gain is None else gain.new_empty((programs, len(gain)), dtype=torch.float32)
    tensors = grad, x, gain, gate, cos, sin, d_x, sums, d_gate
    launch(_backward_kernel, (programs, groups), *tensors, *last, num_warps=warps)
    return d_x, None if sums is None else sums.sum(0), d_gate, None, None
