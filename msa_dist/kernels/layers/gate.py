"""An MLP's gate, `activation(gate) * up`, with MiniMax-M3's clamps and a router's weight for each row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.layers import launch

_TILE = 1024  # elements that a program holds at once


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr = 1.0):
    """Its value and its slope. Each is `x` times a distribution function."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        share = tl.sigmoid(ALPHA * x)
        density = ALPHA * share * (1 - share)
    return x * share, share + x * density


@triton.jit(do_not_specialize=["count"])
def _gate_kernel(
    gates, ups, weights, out, grads, d_gates, d_ups, d_weights, count,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """The forward if there is an `out`, and otherwise the backward."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight = 1.0 if weights is None else tl.load(weights + row, row < count).to(tl.float32)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        live, place = (row < count) & (column < WIDTH), row * STRIDE + column
        gate = tl.load(gates + place, live, 0.0).to(tl.float32)
        up = tl.load(ups + place, live, 0.0).to(tl.float32)
        if LIMIT is not None:
            gate_is_clamped, up_is_clamped = gate > LIMIT, tl.abs(up) > LIMIT
            gate = tl.where(gate_is_clamped, LIMIT, gate)
            up = tl.where(up_is_clamped, tl.where(up < 0, -LIMIT, LIMIT), up) + 1
        activated, slope = activate(gate, ACTIVATION, ALPHA)
        if out is not None:
            tl.store(out + row * WIDTH + column, activated * up * weight, live)
        else:
            grad = tl.load(grads + row * WIDTH + column, live, 0.0).to(tl.float32)
            d_gate, d_up = grad * weight * up * slope, grad * weight * activated
            if LIMIT is not None:
                d_gate, d_up = tl.where(gate_is_clamped, 0, d_gate), tl.where(up_is_clamped, 0, d_up)
            tl.store(d_gates + place, d_gate, live)
            tl.store(d_ups + place, d_up, live)
            d_weight += grad * activated * up
    if d_weights is not None:
        tl.store(d_weights + row, tl.sum(d_weight, 1, keep_dims=True), row < count)


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return gate.chunk(2, -1) if up is None else (gate, up)


def _launch(settings: Any, gate: Tensor, stride: int, *others: Tensor | None) -> None:
    width = gate.shape[-1]
    columns, count = min(max(width & -width, 64), _TILE), gate.numel() // width
    rows = _TILE // columns
    constants = width, stride, rows, columns, *settings
    launch(_gate_kernel, (ceil_div(count, rows),), gate, *others, count, *constants)


def forward(settings: Any, gate: Tensor, up: Tensor | None, weights: Tensor | None) -> Tensor:
    """Without `up`, each row of `gate` holds both. `settings` are the activation, alpha and the limit."""
    first, second = _halves(gate, up)
    out = first.new_empty(first.shape)
    _launch(settings, first, gate.shape[-1], second, weights, out, None, None, None, None)
    return out


def backward(
    settings: Any, grad: Tensor, gate: Tensor, up: Tensor | None, weights: Tensor | None
) -> tuple[Tensor | None, ...]:
    d_gate, d_up, d_weights = (
        torch.empty_like(gate),
        *(None if x is None else torch.empty_like(x) for x in (up, weights)),
    )
    first, second = _halves(gate, up)
    _launch(settings, first, gate.shape[-1], second, weights, None, grad, *_halves(d_gate, d_up), d_weights)
    return d_gate, d_up, d_weights
