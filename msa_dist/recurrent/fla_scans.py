"""`Scans` by fla-core's GPU kernels, which pass a document's state from rank to rank themselves."""

from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.cp import build_cp_context
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from msa_dist.kernels.geometry import upload
from msa_dist.parallel.peers import Peers


class FlaScans:
    def __init__(self, bounds: Tensor, peers: Peers, device: torch.device) -> None:
        self._peers, self._packing = peers, {"cu_seqlens": upload(bounds, device), "cu_seqlens_cpu": bounds}
        self._contexts: dict[int | None, Any] = {}

    def _documents(self, width: int | None = None) -> dict[str, Any]:
        if self._peers.size == 1:
            return self._packing
        if width not in self._contexts:
            group = self._peers.group
            self._contexts[width] = build_cp_context(**self._packing, group=group, conv1d_kernel_size=width)
        return {"cp_context": self._contexts[width]}

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        activation, documents = "silu" if silu else None, self._documents(weight.shape[1])
        return causal_conv1d(x[None], weight, bias, activation=activation, **documents)[0].squeeze(0)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalise: bool) -> Tensor:
        inputs, scale = (x[None] for x in (q, k, v, g, beta)), None if normalise else 1.0
        out, _ = chunk_gated_delta_rule(
            *inputs, scale, use_qk_l2norm_in_kernel=normalise, **self._documents()
        )
        return out.squeeze(0)
