"""A layer's elementwise steps, compiled for either direction. They save only their inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.nn.compiled import run_compiled
from msa_dist.nn.rope import Rope

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_GELU_FORM = {"gelu": "none", "gelu_tanh": "tanh"}


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def widened(x: Tensor) -> Tensor:
    return x.to(accumulator_dtype(x.dtype))


def activate(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_GELU_FORM[activation])


def activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate=_GELU_FORM[activation])


def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (activate(widened(gate), activation) * up).to(up.dtype)


def _gate_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grad, wide = widened(grad), widened(gate)
    d_gate = activation_backward(grad * up, wide, activation)
    return d_gate.to(gate.dtype), (grad * activate(wide, activation)).to(up.dtype)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return run_compiled(_gate, (gate, up), activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *run_compiled(_gate_backward, (grad.contiguous(), *ctx.saved_tensors), ctx.activation), None


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activate(gate) * up`."""
    return _Gate.apply(_rows(gate), _rows(up), activation).view(up.shape)


def _normalised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    factor = torch.rsqrt(widened(x).square().mean(-1, keepdim=True) + eps)
    return x * factor, factor


def wide_norm_definition(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return (_normalised(x, eps)[0] * gain).to(x.dtype)


def _wide_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    (normalised, factor), upstream = _normalised(x, eps), grad * gain
    along = (upstream * normalised).mean(-1, keepdim=True)
    return ((upstream - normalised * along) * factor).to(x.dtype), (grad * normalised).sum(0)


class _WideNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return run_compiled(wide_norm_definition, (x,), gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        return *run_compiled(_wide_norm_backward, (grad.contiguous(), x), gain, ctx.eps), None


def wide_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """RMSNorm with a float32 `gain`, which torch's own kernel would first round to the input's dtype."""
    return _WideNorm.apply(_rows(x), gain, eps).view(x.shape)


def gated_norm_definition(x: Tensor, gate: Tensor, gain: Tensor, eps: float, group: int | None) -> Tensor:
    """With a `group` of channels for each norm, the gate comes first, as in Mamba-2."""
    gate = F.silu(widened(gate))
    if group is None:
        return (_normalised(x, eps)[0] * gain * gate).to(x.dtype)
    return (_normalised((x * gate).unflatten(-1, (-1, group)), eps)[0].flatten(-2) * gain).to(x.dtype)


def _gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, gain: Tensor, eps: float, group: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if group is None:
        d_x, d_gain = _wide_norm_backward(grad * F.silu(widened(gate)), x, gain, eps)
        d_gate = torch.ops.aten.silu_backward(_normalised(x, eps)[0] * gain * grad, widened(gate))
        return d_x, d_gate.to(gate.dtype), d_gain
    parts = (y.unflatten(-1, (-1, group)) for y in (widened(grad), x * F.silu(widened(gate)), gain))
    d_gated, d_gain = (y.flatten(-2) for y in _wide_norm_backward(*parts, eps=eps))  # type: ignore[misc]
    d_gate, d_x = _gate_backward(d_gated, gate, x, "silu")
    return d_x, d_gate, d_gain


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(x, gate, gain)
        ctx.settings = settings
        return run_compiled(gated_norm_definition, (x, gate), gain, *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gain = ctx.saved_tensors
        return (
            *run_compiled(_gated_norm_backward, (grad.contiguous(), x, gate), gain, *ctx.settings),
            None,
            None,
        )


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float, group: int | None) -> Tensor:
    return _GatedNorm.apply(_rows(x), _rows(gate), gain, eps, group).view(x.shape)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    """`x` is `[tokens, heads, dim]`, and the tables are `[tokens, rotated channels]`."""
    width = cos.shape[-1]
    halves, cos, sin = (
        widened(y).unflatten(-1, (2, -1)) for y in (x[..., :width], cos[:, None], sin[:, None])
    )
    signed_sin = sin * (2 * torch.arange(2, device=x.device)[:, None] - 1)
    turned = (halves * signed_sin).flip(-2) if backwards else halves.flip(-2) * signed_sin
    rotated = (halves * cos + turned).flatten(-2).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return run_compiled(_rotate, (x, cos, sin), False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return run_compiled(_rotate, (grad.contiguous(), *ctx.saved_tensors), True), None, None


class FusedRope(Rope):
    def rotate(self, x: Tensor) -> Tensor:
        cos, sin = (_rows(table.to(x.dtype).expand(*x.shape[:-2], -1)) for table in self)
        return _Rotation.apply(x.flatten(0, -3), cos, sin).view(x.shape)
