"""Rotary position embedding that stays exact at a million tokens, in transformers' half-split order."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn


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
        return cls.from_frequencies(positions, _frequencies(dim, theta, positions.device), 1.0, dtype)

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


def _frequencies(dim: int, theta: float, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, dim, 2, dtype=dtype, device=device) / dim)


class ExactRotary(nn.Module):
    """A transformers model's RoPE. It keeps no buffer, because DeepSpeed casts those with the weights."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.config = config
        self.width = width
        self._frequencies: Tensor | None = None
        self._scale = 1.0

    def forward(self, x: Tensor, position_ids: Tensor) -> Rope:
        # Not in the constructor: there `zero.Init` rounds every new tensor to the model's dtype.
        if self._frequencies is None:
            self._frequencies, self._scale = self._from_config()
        self._frequencies = self._frequencies.to(x.device)
        return Rope.from_frequencies(position_ids, self._frequencies, self._scale, x.dtype)

    def _from_config(self) -> tuple[Tensor, float]:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters, cpu = self.config.rope_parameters, torch.device("cpu")
        exact = _frequencies(self.width, parameters["rope_theta"], cpu)
        if parameters["rope_type"] == "default":
            return exact, 1.0
        # transformers scales in float32, so take only its factor for each frequency.
        scaled, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self.config)
        unscaled = _frequencies(self.width, parameters["rope_theta"], cpu, torch.float32)
        return exact * (scaled.cpu().double() / unscaled), scale
