"""Norms, RoPE and gates as one kernel in either direction. They save only their inputs."""

from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.kernels.layers import runs_kernels

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_GELU_FORM = {"gelu": "none", "gelu_tanh": "tanh"}


def widened(x: Tensor) -> Tensor:
    return x.to(accumulator_dtype(x.dtype))


def activate(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_GELU_FORM[activation])


def _contiguous(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


class _Step(torch.autograd.Function):
    """Runs a step's kernels, or off the GPU its definition, which the backward differentiates."""

    @staticmethod
    def forward(ctx: Any, step: "Gate | Norm", x: Tensor, *others: Any) -> Tensor:
        ctx.step, is_linear = step, isinstance(step, Norm) and others[0] is None
        ctx.save_for_backward(None if is_linear else x, *others)
        if runs_kernels(x):
            return step.kernels().forward(step, *_contiguous((x, *others)))
        return step.definition(x, *others)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step, (x, *others), wanted = ctx.step, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if runs_kernels(grad):
            return None, *step.kernels().backward(step, *_contiguous((grad, x, *others)))
        inputs = zip((grad if x is None else x, *others), wanted, strict=True)
        leaves: list[Any] = [y.detach().requires_grad_() if needed else y for y, needed in inputs]
        with torch.enable_grad():
            out = step.definition(*leaves)
        found = iter(torch.autograd.grad(out, list(compress(leaves, wanted)), grad))
        return None, *(next(found) if needed else None for needed in wanted)


def _run(step: "Gate | Norm", fits_kernels: bool, *inputs: Any) -> Tensor:
    if torch.compiler.is_compiling() or not fits_kernels:
        return step.definition(*inputs)
    return _Step.apply(step, *inputs)


class Gate(NamedTuple):
    """`activation(gate) * up`. With a `limit` it is MiniMax-M3's, which clamps both."""

    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None

    def __call__(self, gate: Tensor, up: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Without `up`, each row of `gate` holds both. `weights` is a column of factors for the rows."""
        return _run(self, up is None or up.shape == gate.shape, gate, up, weights)

    def definition(self, gate: Tensor, up: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        first, second = widened(gate).chunk(2, -1) if up is None else (widened(gate), widened(up))
        if self.limit is not None:
            first, second = first.clamp(max=self.limit), second.clamp(-self.limit, self.limit) + 1
        activated = (
            activate(first, self.activation) if self.alpha == 1 else F.silu(self.alpha * first) / self.alpha
        )
        return (activated * second if weights is None else activated * second * weights).to(gate.dtype)

    def kernels(self) -> Any:
        from msa_dist.kernels.layers import gate

        return gate


class Norm(NamedTuple):
    """RMSNorm with a gain of `offset + weight`, times `silu(gate)` or rotated.

    With a `group` of channels for each norm, the gate comes first, as in Mamba-2.
    """

    eps: float = 0.0
    offset: float = 0.0
    group: int | None = None

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | None,
        gate: Tensor | None = None,
        rope: tuple[Tensor, ...] | None = None,
    ) -> Tensor:
        """With a `rope`, `x` is `[..., tokens, heads, dim]`. Without a `weight` it is only rotated."""
        cos, sin = (None, None) if rope is None else (y.expand(*x.shape[:-2], -1) for y in rope)
        # The kernels broadcast nothing else, and have no gradient for the tables.
        fits = (weight is None or weight.shape == x.shape[-1:]) and (gate is None or gate.shape == x.shape)
        fits = fits and (cos is None or (cos.shape[-1] <= x.shape[-1] and not cos.requires_grad))
        return _run(self, fits, x, weight, gate, cos, sin)

    def definition(
        self, x: Tensor, weight: Tensor | None, gate: Tensor | None = None, cos: Any = None, sin: Any = None
    ) -> Tensor:
        y = widened(x)
        if gate is not None and self.group is not None:
            y = y * F.silu(widened(gate))
        if weight is not None:
            y = y.unflatten(-1, (-1, self.group or x.shape[-1]))
            y = F.rms_norm(y, y.shape[-1:], eps=self.eps).flatten(-2) * (self.offset + weight.to(y.dtype))
        if gate is not None and self.group is None:
            y = y * F.silu(widened(gate))
        if cos is not None:
            first, second = (turning := y[..., : cos.shape[-1]]).chunk(2, -1)
            turned = turning * cos[..., None, :] + torch.cat([-second, first], -1) * sin[..., None, :]
            y = turned if turned.shape == y.shape else torch.cat([turned, y[..., cos.shape[-1] :]], -1)
        return y.to(x.dtype)

    def kernels(self) -> Any:
        from msa_dist.kernels.layers import norm

        return norm
