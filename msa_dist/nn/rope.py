"""Rotary position embedding that stays exact at a million tokens, in transformers' half-split order."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from msa_dist.nn.fused import Norm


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
        # In float32 an angle at position 1,000,000 is off by up to 0.03.
        angles = positions[..., None].double() * (1.0 / theta**exponents)
        return cls(angles.cos().to(dtype).tile(2), angles.sin().to(dtype).tile(2))

    def rotate(self, x: Tensor) -> Tensor:
        """Rotates the leading channels of `[..., tokens, heads, dim]`."""
        return Norm()(x, None, rope=self)
