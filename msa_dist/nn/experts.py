"""The steps around routed experts' matmuls: tokens to rows sorted by expert, the gate, and back.

The router's weight goes in with the gate, where a row is narrowest. No gradient then needs the experts'
results, so they are never saved, and a recomputation ends before the second matmul.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.nn.compiled import run_compiled
from msa_dist.nn.fused import activate, activation_backward, widened

Kernels = Callable[..., Any]  # `run_compiled` or `run_eagerly`


def run_eagerly(function: Callable[..., Any], by_token: tuple[Tensor, ...], *others: Any) -> Any:
    return function(*by_token, *others)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is `[experts, outputs, inputs]`. Rows after the last of `ends` get arbitrary results."""
    # ZeRO lays weights end to end, so one may start anywhere.
    aligned = weights.clone() if weights.data_ptr() % 16 else weights
    return F.grouped_mm(rows, aligned.to(rows.dtype).mT, offs=ends)


def _summed(rows: Tensor, places: Tensor, computed: Tensor) -> Tensor:
    """A loop, which compiles to one elementwise kernel. A gather also needs no atomics."""
    total = rows.new_zeros((), dtype=accumulator_dtype(rows.dtype))
    for place in places.unbind(1):
        total = rows[place].to(total.dtype).where(place[:, None] < computed, 0) + total
    return total.to(rows.dtype)


class _Dispatch(torch.autograd.Function):
    """Row `i` of `x` goes to the `places[i]`, so each sorted row comes from one of `sources`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sources: Tensor, places: Tensor, computed: Tensor, run: Kernels
    ) -> Tensor:
        ctx.save_for_backward(places, computed)
        ctx.run = run
        return x.index_select(0, sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places, computed = ctx.saved_tensors
        return ctx.run(_summed, (grad.contiguous(), places), computed), None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sources: Tensor, places: Tensor, computed: Tensor, run: Kernels
    ) -> Tensor:
        ctx.sources = sources  # not saved, or a recomputation would have to run as far as this
        return run(_summed, (rows.contiguous(), places), computed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.sources), None, None, None, None


class Routing:
    """Sorts the tokens' choices `[tokens, topk]` by expert, without a wait for the device.

    A choice beyond `experts`, by which transformers marks another rank's expert, adds nothing.

    Attributes:
        ends: int32, where each expert's rows end.
    """

    def __init__(self, chosen: Tensor, experts: int, run: Kernels) -> None:
        keys, order = chosen.flatten().int().sort(stable=True)
        numbers = torch.arange(experts, device=chosen.device, dtype=torch.int32)
        self.ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        computed = self.ends[-1].clone()
        self._by_token = (order // chosen.shape[1]).int(), places.view(chosen.shape), computed, run
        self._by_choice = order, places[:, None], computed, run

    def dispatch(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sorted rows, and a column of their weights."""
        return _Dispatch.apply(hidden, *self._by_token), _Dispatch.apply(
            weights.reshape(-1, 1), *self._by_choice
        )

    def combine(self, rows: Tensor) -> Tensor:
        return _Combine.apply(rows, *self._by_token)


class Gate(NamedTuple):
    """`activation(gate) * up` on a row of both. With a `limit` it is MiniMax-M3's, which clamps them."""

    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None

    def __call__(self, both: Tensor, weights: Tensor) -> Tensor:
        """Compiled, and times each row's weight."""
        return _WeightedGate.apply(both, weights, self)


def _factors(both: Tensor, activation: str, alpha: float, limit: float | None) -> tuple[Tensor, ...]:
    """The activation's argument, and the two factors."""
    gate, up = widened(both).chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return alpha * gate, activate(alpha * gate, activation) / alpha, up


def weighted_gate(both: Tensor, weights: Tensor, *gate: Any) -> Tensor:
    _, activated, up = _factors(both, *gate)
    return (activated * up * weights).to(both.dtype)


def _weighted_gate_backward(
    grad: Tensor, both: Tensor, weights: Tensor, activation: str, alpha: float, limit: float | None
) -> tuple[Tensor, Tensor]:
    argument, activated, up = _factors(both, activation, alpha, limit)
    weighted = grad.to(up.dtype) * weights
    d_gate, d_up = activation_backward(weighted * up, argument, activation), weighted * activated
    if limit is not None:
        raw_gate, raw_up = both.chunk(2, dim=1)
        d_gate, d_up = d_gate * (raw_gate <= limit), d_up * (raw_up.abs() <= limit)
    d_weights = (activated * up * grad).sum(1, keepdim=True)
    return torch.cat([d_gate.to(both.dtype), d_up.to(both.dtype)], dim=1), d_weights.to(weights.dtype)


class _WeightedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor, gate: Gate) -> Tensor:
        ctx.save_for_backward(both, weights)
        ctx.gate = gate
        return run_compiled(weighted_gate, (both, weights), *gate)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *run_compiled(
            _weighted_gate_backward, (grad.contiguous(), *ctx.saved_tensors), *ctx.gate
        ), None
