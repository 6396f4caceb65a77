"""`Scans` in plain torch, for any device and precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.parallel.peers import Peers, from_all_ranks

_CHUNK = 64
_EPSILON = 1e-6  # of the keys' squared length, as in fla-core


def _scan_chunk(
    state: Tensor, places: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the next state. Tensors are `[heads, tokens, dim]`, and `places` are in documents."""
    index = torch.arange(len(places), device=places.device)
    ages, total = index[:, None] - index, g.cumsum(1)
    decay = (total - total.mT).masked_fill((ages < 0) | (ages > places[:, None]), -torch.inf).exp()
    kept = total.exp() * (places > index)[:, None]  # of the state from before the chunk
    # What a token writes depends on what the earlier ones wrote, which makes a triangular system.
    written = torch.linalg.solve_triangular(
        beta * decay * (k @ k.mT), beta * (v - kept * k @ state), upper=False, unitriangular=True
    )
    out = kept * q @ state + decay * (q @ k.mT) @ written
    return out, kept[:, -1:] * state + (decay[:, -1:] * k.mT) @ written


class TorchScans:
    def __init__(self, bounds: Tensor, peers: Peers, device: torch.device) -> None:
        rows, bounds = int(bounds[-1]) // peers.size, bounds.to(device)
        tokens = torch.arange(rows, device=device) + rows * peers.rank
        self._peers, self._places = peers, tokens - bounds[torch.searchsorted(bounds, tokens, right=True) - 1]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        reach, wide = weight.shape[1] - 1, x.to(accumulator_dtype(x.dtype))
        if self._peers.size == 1:
            wide = F.pad(wide, (0, 0, reach, 0))
        else:
            ends = from_all_ranks(wide[len(x) - reach :], self._peers)
            wide = torch.cat([ends[self._peers.rank - 1], wide])
        out = wide.new_zeros(()) if bias is None else bias
        for tap in range(reach + 1):
            out = (
                out + wide[tap : tap + len(x)].where(self._places[:, None] >= reach - tap, 0) * weight[:, tap]
            )
        return (F.silu(out) if silu else out).to(x.dtype)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalise: bool) -> Tensor:
        dtype, (_, heads, value_dim), key_dim = v.dtype, v.shape, k.shape[2]
        with torch.autocast(v.device.type, enabled=False):
            inputs = q, k, v, g[..., None], beta[..., None]
            q, k, v, g, beta = (x.to(accumulator_dtype(dtype)).transpose(0, 1) for x in inputs)
            if normalise:
                q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _EPSILON) for x in (q, k))
                q = q * key_dim**-0.5
            q, k = (x.repeat_interleave(heads // len(x), dim=0) for x in (q, k))
            state = v.new_zeros(heads, key_dim, value_dim)
            if self._peers.size > 1:
                # All is linear in the state that arrives, and further columns follow what becomes of it.
                identity = torch.eye(key_dim, dtype=v.dtype, device=v.device).expand(heads, -1, -1)
                state, v = torch.cat([state, identity], dim=2), F.pad(v, (0, key_dim))
            outs = []
            for chunk in zip(
                self._places.split(_CHUNK), *(x.split(_CHUNK, dim=1) for x in (q, k, v, g, beta)), strict=True
            ):
                out, state = _scan_chunk(state, *chunk)
                outs.append(out)
            out = torch.cat(outs, dim=1)
            if self._peers.size > 1:
                out = out[..., :value_dim] + out[..., value_dim:] @ self._arriving_state(state, value_dim)
        return out.transpose(0, 1).to(dtype)

    def _arriving_state(self, summary: Tensor, value_dim: int) -> Tensor:
        states = [torch.zeros_like(summary[..., :value_dim])]
        for of_rank in from_all_ranks(summary, self._peers)[:-1]:
            states.append(of_rank[..., :value_dim] + of_rank[..., value_dim:] @ states[-1])
        return torch.stack(states)[self._peers.rank]
