"""Rotary position embedding that stays exact at a million tokens, in transformers' half-split order."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


def _rotate(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    half, width = first_sin.shape[-1], cos.shape[-1]
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    torch.mul(x[..., :width], cos, out=out[..., :width])
    out[..., :half].addcmul_(x[..., half:width], first_sin, value=-sign)
    out[..., half:width].addcmul_(x[..., :half], second_sin, value=sign)
    out[..., width:] = x[..., width:]
    return out


class _Rotation(torch.autograd.Function):
    """Writes one buffer where the textbook form makes five, in the backward too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, dim=-1)
        return _rotate(x, cos, first_sin, second_sin, sign=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, dim=-1)
        return _rotate(grad, cos, second_sin, first_sin, sign=-1), None, None


def slowest_channels(x: Tensor, kept: int, dim: int) -> Tensor:
    """The `kept` rotated channels along `dim` that turn slowest, which are those that match at long range."""
    return torch.cat([half.narrow(dim, -(kept // 2), kept // 2) for half in x.chunk(2, dim)], dim)


class Rope(NamedTuple):
    """Tables `[..., tokens, rotated channels]`, as transformers' rotary embeddings return them."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, dim: int, theta: float, dtype: torch.dtype) -> Self:
        """The usual RoPE of base `theta` over `dim` channels."""
        exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / dim
        return cls.from_frequencies(positions, 1.0 / theta**exponents, 1.0, dtype)

    @classmethod
    def from_frequencies(
        cls, positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype
    ) -> Self:
        # In float32 an angle at position 1,000,000 is off by up to 0.03.
        angles = positions[..., None].double() * frequencies
        return cls((angles.cos() * scale).to(dtype).tile(2), (angles.sin() * scale).to(dtype).tile(2))

    def rotate(self, x: Tensor) -> Tensor:
        """Rotates the leading channels of `[..., tokens, heads, dim]`."""
        return _Rotation.apply(x, self.cos.unsqueeze(-2).to(x.dtype), self.sin.unsqueeze(-2).to(x.dtype))
