"""Clips the indexers' gradient and the backbone's apart.

The two come from different losses. Under one norm, the larger would set the size of the other's steps.
"""

import math
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.integrations.deepspeed import internals


class SeparateClipping:
    """Stands before each step of the torch `optimizer`, whose groups say whether they hold `indexer` weights.

    `wrapper` is what DeepSpeed has made of that optimizer, with its own clipping off.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, wrapper: Any, limit: float) -> None:
        self._limit = limit or math.inf
        self._is_indexer = [group["indexer"] for group in optimizer.param_groups]
        self._norms: list[float] | None = None  # the backbone's and the indexers', in this step
        self._zero_norms = internals.watch_norms(wrapper)
        self._shares = internals.gradient_shares(wrapper)
        internals.flatten_own_norm(wrapper)
        optimizer.register_step_pre_hook(self._clip)

    def _clip(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """ZeRO steps one group at a time, so this may run several times in a step."""
        self._norms = norms = self._norms or self._measure(optimizer)
        for group in optimizer.param_groups:
            factor = self._limit / (norms[group["indexer"]] + 1e-6)
            for parameter in (x for x in group["params"] if x.grad is not None):
                if not math.isfinite(sum(norms)):  # DeepSpeed skips such a step, but in float32 without ZeRO
                    parameter.grad = None
                elif factor < 1:
                    parameter.grad.mul_(factor)

    def _measure(self, optimizer: torch.optim.Optimizer) -> list[float]:
        if self._zero_norms is not None:
            squares = [(group, float(norm) ** 2) for group, norm in self._zero_norms]
        else:
            groups = optimizer.param_groups
            parts = self._shares or ([x.grad for x in g["params"] if x.grad is not None] for g in groups)
            norms = [torch.nn.utils.get_total_norm(x).to(groups[0]["params"][0].device) for x in parts]
            sums = torch.stack(norms).double() ** 2
            if self._shares is not None:
                dist.all_reduce(sums)
            squares = list(enumerate(sums.tolist()))
        return [
            sum(x for group, x in squares if self._is_indexer[group] == kind) ** 0.5 for kind in (False, True)
        ]

    def finish_step(self) -> dict[str, float]:
        """The step's norms before clipping. None is finite if the step was skipped."""
        backbone, indexers = (
            self._norms if self._norms and math.isfinite(sum(self._norms)) else [math.nan] * 2
        )
        self._norms = None
        if self._zero_norms is not None:
            self._zero_norms.clear()
        whole = math.hypot(backbone, indexers)
        return {"grad_norm": whole, "backbone_grad_norm": backbone, "indexer_grad_norm": indexers}
