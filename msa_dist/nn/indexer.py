"""The small projections whose scores choose the blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.nn.config import MSAConfig
from msa_dist.nn.fused import Norm
from msa_dist.nn.rope import Rope, slowest_channels
from msa_dist.nn.user_code import is_hooked

Index = tuple[Tensor, Tensor]  # index_q, index_k


def is_indexer_parameter(name: str) -> bool:
    """Whether a name from `named_parameters()` or `state_dict()` belongs to an indexer."""
    return "indexer" in name.split(".")


class RMSNorm(nn.RMSNorm):
    """Rotates each head in the same kernel, if it is given a `rope`."""

    def forward(self, x: Tensor, rope: Rope | None = None) -> Tensor:
        return Norm(torch.finfo(x.dtype).eps if self.eps is None else self.eps)(x, self.weight, rope=rope)


def project_heads(
    hidden: Tensor, projection: nn.Module, norm: nn.Module | None, dim: int, rope: Rope | None
) -> Tensor:
    """`[..., hidden]` to `[..., heads, dim]`, each head normalised and then rotated."""
    x = projection(hidden).unflatten(-1, (-1, dim))
    if type(norm) is RMSNorm and "forward" not in vars(norm) and not is_hooked(norm):
        return norm(x, rope=rope)
    if norm is not None:
        x = norm(x).to(x.dtype)
    return x if rope is None else rope.rotate(x)


class Indexer(nn.Module):
    """Its parameters have the names of MiniMax-M3's.

    In a layer that borrows its keys it has no `k_proj`, and its index keys are None.
    """

    def __init__(
        self,
        q_proj: nn.Module,
        k_proj: nn.Module | None,
        q_norm: nn.Module,
        k_norm: nn.Module | None,
        dim: int,
    ) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.q_norm, self.k_norm = q_proj, k_proj, q_norm, k_norm
        self.dim = dim

    def _narrowed(self, table: Tensor) -> Tensor:
        """A RoPE table for an index head that is narrower than it: the lowest frequencies."""
        return slowest_channels(table, self.dim, -1)

    def forward(self, hidden: Tensor, rope: Rope | None) -> tuple[Tensor, Any]:
        """Returns `index_q` and `index_k`, through which no gradient reaches `hidden`."""
        hidden = hidden.detach()
        if rope is not None and rope.cos.shape[-1] > self.dim:
            rope = Rope(*map(self._narrowed, rope))
        index_q = project_heads(hidden, self.q_proj, self.q_norm, self.dim, rope)
        if self.k_proj is None:
            return index_q, None
        return index_q, project_heads(hidden, self.k_proj, self.k_norm, self.dim, rope)


def run_indexer(
    indexer: nn.Module | None, layer: int, config: MSAConfig, hidden: Tensor, rope: Rope | None
) -> Index | None:
    """None unless the layer is F in this call's pattern."""
    if config.pattern[layer] != "F":
        return None
    if indexer is None:
        raise ValueError(f"layer {layer} is F in {config.pattern!r}, but it has no indexer")
    return indexer(hidden, rope)
