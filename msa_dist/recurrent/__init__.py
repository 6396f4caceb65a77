"""Causal convolutions and gated delta rules over packed documents, in contiguous shards of equal length."""

import importlib.util
from typing import Protocol

import torch
from torch import Tensor

from msa_dist.parallel.peers import Peers
from msa_dist.recurrent.torch_scans import TorchScans

MISSING_KERNELS = (
    "on a GPU, recurrent and convolutional layers need fla-core: install msa-dist's 'hybrid' extra"
)


class Scans(Protocol):
    """Tensors are this rank's `[tokens, ...]`. Nothing passes from a document into the next."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """Each channel apart, with `weight` of `[channels, width]`."""

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalise: bool) -> Tensor:
        """Each token sets `S = exp(g) S`, then `S += beta k (v - Sᵀk)ᵀ`, and returns `Sᵀq`.

        Args:
            q, k: `[tokens, key heads, dim]`. A key head serves consecutive value heads.
            v: `[tokens, heads, value dim]`.
            g, beta: `[tokens, heads]`.
            normalise: First scales `k` to a length of 1, and `q` to one of `dim ** -0.5`.
        """


def wants_kernels(backend: str, device: torch.device) -> bool:
    return device.type == "cuda" and backend != "torch"


def has_kernels() -> bool:
    return importlib.util.find_spec("fla") is not None


def load_scans(backend: str, bounds: Tensor, peers: Peers, device: torch.device) -> Scans:
    """`bounds` are the `cu_seqlens` of all ranks' tokens, on the host and with no empty document."""
    if not wants_kernels(backend, device):
        return TorchScans(bounds, peers, device)
    if not has_kernels():
        raise ImportError(MISSING_KERNELS)
    from msa_dist.recurrent.fla_scans import FlaScans

    return FlaScans(bounds, peers, device)
