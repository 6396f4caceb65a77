"""Forwards for the usual arrangements of a recurrent or convolutional module, on one row `[tokens, width]`.

The probe finds which of them computes what a module's own forward does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.nn.fused import widened
from msa_dist.recurrent import Scans

# A power of two, so that dividing by it is exact, and too small to erase anything in 2**31 tokens.
_NO_ERASING = 2.0**-70


def _run(child: Any, *rows: Tensor) -> Tensor:
    """With the batch axis that hooks and adapters expect."""
    return child(*(x[None] for x in rows)).squeeze(0)


def _convolved(scans: Scans, conv: Any, parts: Sequence[Tensor]) -> list[Tensor]:
    """Part by part, so that no result has to be copied out of a wider one."""
    widths = [x.shape[1] for x in parts]
    biases = [None] * len(parts) if conv.bias is None else conv.bias.split(widths)
    inputs = zip(parts, conv.weight.squeeze(1).split(widths), biases, strict=True)
    return [scans.convolve(x, weight, bias, silu=True) for x, weight, bias in inputs]


def _delta_net(module: Any, scans: Scans, qkv: Sequence[Tensor], a: Tensor, beta: Tensor) -> Tensor:
    """Returns a row for each token and head."""
    dims = module.head_k_dim, module.head_k_dim, module.head_v_dim
    convolved = _convolved(scans, module.conv1d, qkv)
    q, k, v = (x.unflatten(1, (-1, dim)) for x, dim in zip(convolved, dims, strict=True))
    g = -widened(module.A_log).exp() * F.softplus(widened(a) + module.dt_bias)
    return scans.delta_rule(q, k, v, g, beta, normalise=True).flatten(0, 1)


def _gated_output(norm: Any, projection: Any, out: Tensor, gate: Tensor) -> Tensor:
    return _run(projection, norm(out, gate.reshape(out.shape)).view(len(gate), -1))


def delta_net(module: Any, scans: Scans, x: Tensor) -> Tensor:
    """One projection makes the queries, keys and values."""
    qkv = _run(module.in_proj_qkv, x).split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    gate, b, a = (_run(child, x) for child in (module.in_proj_z, module.in_proj_b, module.in_proj_a))
    return _gated_output(module.norm, module.out_proj, _delta_net(module, scans, qkv, a, b.sigmoid()), gate)


def interleaved_delta_net(module: Any, scans: Scans, x: Tensor) -> Tensor:
    """The projections' channels are grouped by key head."""
    projected = module.in_proj_qkvz(x[None]), module.in_proj_ba(x[None])
    *qkv, gate, b, a = (part.reshape(len(x), -1) for part in module.fix_query_key_value_ordering(*projected))
    return _gated_output(module.norm, module.out_proj, _delta_net(module, scans, qkv, a, b.sigmoid()), gate)


def separate_delta_net(module: Any, scans: Scans, x: Tensor) -> Tensor:
    """Each input has a projection of its own."""
    *qkv, b, a, gate = (_run(getattr(module, f"{name}_proj"), x) for name in "qkvbag")
    out = _delta_net(module, scans, qkv, a, b.sigmoid() * (2 if module.allow_neg_eigval else 1))
    return _gated_output(module.o_norm, module.o_proj, out, gate)


def _selective_scan(module: Any, scans: Scans, projected: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan is a delta rule that erases nothing. Returns its result and the gate.

    fla-core's kernel for such a rule passes no state between ranks, nor runs on Hopper with Triton 3.6.
    """
    inner, states = module.intermediate_size, module.n_groups * module.ssm_state_size
    gate, *parts, dt = projected.split([inner, inner, states, states, module.num_heads], dim=1)
    x, k, q = _convolved(scans, module.conv1d, parts)
    x, (k, q) = (
        x.unflatten(1, (module.num_heads, -1)),
        (y.unflatten(1, (module.n_groups, -1)) for y in (k, q)),
    )
    dt = F.softplus(widened(dt) + module.dt_bias).clamp(*module.time_step_limit)
    dtype = torch.bfloat16 if x.dtype == torch.float16 else x.dtype  # for its range
    q, k, v = q.to(dtype), k.to(dtype), x.to(dtype) / _NO_ERASING
    out = scans.delta_rule(q, k, v, -widened(module.A_log).exp() * dt, dt * _NO_ERASING, normalise=False)
    return out.to(x.dtype).addcmul(x, module.D[:, None].to(x.dtype)).flatten(1), gate


def mamba2(module: Any, scans: Scans, x: Tensor) -> Tensor:
    out, gate = _selective_scan(module, scans, _run(module.in_proj, x))
    return _run(module.out_proj, _run(module.norm, out, gate).to(x.dtype))


def scaled_mamba2(module: Any, scans: Scans, x: Tensor) -> Tensor:
    """With the multipliers of µP, and perhaps no norm."""
    projected = _run(module.in_proj, x * module.ssm_in_multiplier)
    out, gate = _selective_scan(module, scans, (projected * module.mup_vector.view(-1)).to(projected.dtype))
    out = _run(module.norm, out, gate) if module.mamba_rms_norm else out * F.silu(gate)
    return _run(module.out_proj, out.to(x.dtype))


def gated_convolution(module: Any, scans: Scans, x: Tensor) -> Tensor:
    before, after, x = _run(module.in_proj, x).chunk(3, dim=1)
    convolved = scans.convolve(before * x, module.conv.weight.squeeze(1), module.conv.bias, silu=False)
    return _run(module.out_proj, after * convolved)


Forward = Callable[[Any, Scans, Tensor], Tensor]
FORWARDS: tuple[Forward, ...] = (
    *(delta_net, interleaved_delta_net, separate_delta_net),
    *(scaled_mamba2, mamba2, gated_convolution),
)
