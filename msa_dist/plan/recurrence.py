"""What a recurrent or convolutional module costs on fla-core's kernels, besides its projections."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from msa_dist.models.recurrent import Recurrence
from msa_dist.plan.hardware import CONVOLUTION_PICOSECONDS, SCAN_PICOSECONDS

_CHUNK = 64  # tokens, for each of which the backward stores a state and its gradient
# In 16-bit values a channel: the float32 copies that a family's own gated norm saves.
_PLAIN_NORM = 9


@dataclass(unsafe_hash=True)
class ScanShape:
    """The sizes count 16-bit values for one token. It finds them by standing in for `Scans`."""

    projected: int
    convolved: int = 0
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    @classmethod
    def of(cls, mixer: Recurrence, module: Any, hidden: int) -> Self:
        """`module` has no weights."""
        linears = (x for x in module.children() if isinstance(x, torch.nn.Linear))
        shape = cls(sum(x.out_features for x in linears) - hidden)
        mixer.forward(module, shape, next(module.parameters()).new_empty(1, hidden))
        return shape

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        self.convolved += x.shape[1]
        return x

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalise: bool) -> Tensor:
        self.key_dim, (_, self.heads, self.value_dim) = k.shape[2], v.shape
        return v

    @property
    def state(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    @property
    def passed_on(self) -> int:
        """Values that a rank gives all others: the state that it adds, and the matrix that it applies."""
        return self.state + self.heads * self.key_dim**2

    def saved(self, fused: bool) -> int:
        """From the projections' results to the input of the last projection."""
        out = self.heads * self.value_dim or self.convolved
        norm = 0 if fused or not self.heads else _PLAIN_NORM * out
        return self.projected + self.convolved + self.heads * _CHUNK + 2 * out + norm

    @property
    def working(self) -> int:
        """What the backward adds to that at its peak."""
        scan = 2 * self.state // _CHUNK + 3 * self.heads * (self.key_dim + self.value_dim)
        return max(scan, self.projected)

    @property
    def picoseconds(self) -> float:
        """For a token's forward and backward, on an H100."""
        return CONVOLUTION_PICOSECONDS * self.convolved + SCAN_PICOSECONDS * self.state
