"""The steps around routed experts' matmuls: tokens to rows sorted by expert, and back.

The router's weight goes in with the gate, where a row is narrowest. No gradient then needs the experts'
results, so they are never saved, and a recomputation ends before the second matmul.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from msa_dist.kernels.layers import runs_kernels
from msa_dist.nn.fused import widened

PROJECTIONS = ("gate_up_proj", "down_proj")
_EXTRAS = {"has_bias": "biases", "is_transposed": "transposed weights", "has_post_expert_norm": "a norm"}


def unusual_feature(experts: nn.Module) -> str | None:
    """What transformers' stacked experts have that plain gated MLPs do not, by the flags that it sets."""
    for flag, feature in _EXTRAS.items():
        if getattr(experts, flag, False):
            return feature
    weights = {name for name, _ in experts.named_parameters() if not name.startswith("lora_")}
    return None if weights == set(PROJECTIONS) else "other weights than a gated MLP"


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is `[experts, outputs, inputs]`. Rows after the last of `ends` get arbitrary results."""
    # ZeRO lays weights end to end, so one may start anywhere.
    aligned = weights.clone() if weights.data_ptr() % 16 else weights
    return F.grouped_mm(rows, aligned.to(rows.dtype).mT, offs=ends)


def _move(x: Tensor, places: Tensor, sums: bool) -> Tensor:
    """Copies each row `i` to the rows `places[i]`, or `sums` those. A negative place is left out."""
    if runs_kernels(x):
        from msa_dist.kernels.layers import rows

        return rows.move(x.contiguous(), places, sums)
    if sums:
        terms = (widened(x[place]).masked_fill_(place[:, None] < 0, 0) for place in places.T)
        return reduce(torch.add, terms).to(x.dtype)
    out = x.new_zeros(places.numel() + 1, x.shape[1])  # whose last row takes what is left out
    out[places] = x[:, None]
    return out[:-1]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, sums: bool) -> Tensor:
        ctx.back = places, not sums  # not saved, or a recomputation would have to run as far as this
        return _move(x, places, sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _move(grad, *ctx.back), None, None


class Routing:
    """Sorts the tokens' choices `[tokens, topk]` by expert, without a wait for the device.

    A choice beyond `experts`, by which transformers marks another rank's expert, adds nothing.

    Attributes:
        ends: int32, where each expert's rows end.
    """

    def __init__(self, chosen: Tensor, experts: int) -> None:
        keys, order = chosen.flatten().int().sort(stable=True)
        numbers = torch.arange(experts, device=chosen.device, dtype=torch.int32)
        self.ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
        rows = torch.arange(len(order), device=chosen.device, dtype=torch.int32).where(keys < experts, -1)
        self._rows = torch.empty_like(rows).scatter_(0, order, rows).view(chosen.shape)

    def dispatch(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sorted rows, and a column of their weights."""
        rows = _Move.apply(hidden, self._rows, False)
        return rows, _Move.apply(weights.reshape(-1, 1), self._rows.view(-1, 1), False)

    def combine(self, rows: Tensor) -> Tensor:
        return _Move.apply(rows, self._rows, True)
