"""Measures the experts' load over a whole step, and evens it out.

The auxiliary loss multiplies two means over all the step's real tokens: how often each expert is chosen,
and its mean probability. Only the second has a gradient. So once the first is known, each layer adds its own
tokens' share of that gradient in the backward, on whichever rank and micro-batch it runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.experts.find import expert_blocks, has_switch_loss, router_of, routing_biases, switch_loss
from msa_dist.integrations.deepspeed.sharding import Shard
from msa_dist.models.anatomy import router_loss_weight
from msa_dist.models.conversion import conversion_of
from msa_dist.models.overrides import Change


class Balance:
    """Counts each expert's tokens over a step, for the router loss, the routing bias and the metrics.

    Make it after the MLPs are tiled, while the model has all its layers.
    """

    def __init__(self, model: Any, bias_rate: float, device: torch.device) -> None:
        self._bias_rate, self._layers = bias_rate, conversion_of(model).layers
        self.has_loss = bool(getattr(model.config, "output_router_logits", False)) and has_switch_loss(model)
        if self.has_loss:
            self._weight, self._topk = router_loss_weight(model), model.num_experts_per_tok
        counts = [0]
        for index, layer in enumerate(self._layers):
            for block, experts in expert_blocks(layer):
                counts.append(experts.num_experts)
                experts.register_forward_pre_hook(partial(self._count, index))
                if self.has_loss:
                    # Not a hook: ZeRO-3 may take a block's gradients as soon as it has that of its input.
                    score = partial(self._score, router_of(model, block))
                    conversion_of(model).wrap(block, Change.ROUTER_LOSS, score)
        # Each layer's tokens for each expert, then the two sums of `switch_loss`.
        self._sums = torch.zeros(len(self._layers) + 2, max(counts), dtype=torch.float64, device=device)
        self._slope = torch.zeros(max(counts), device=device)
        self._real: Tensor | None = None
        self._counted: dict[int, int] = {}
        self._ranks = 1

    @contextmanager
    def counting(self, shard: Shard) -> Iterator[dict[str, Any]]:
        """Counts the tokens of a forward, whose keywords it yields. Recomputation is not counted again."""
        if self._sums.numel():
            self._real = (shard.inputs["layout"].mask & (shard.share > 0)).to(self._sums.device)
            self._counted, self._ranks = {}, shard.ranks
        try:
            yield shard.inputs | ({"output_router_logits": False} if self.has_loss else {})
        finally:
            self._real = None

    def _count(self, layer: int, _: Any, inputs: tuple[Tensor, ...]) -> None:
        if self._real is not None:
            chosen, first = inputs[1], self._counted.get(layer, 0)  # tiles come in turn
            self._counted[layer] = first + len(chosen)
            self._add_choices(layer, chosen, self._real[first : first + len(chosen)])

    def _add_choices(self, row: int, chosen: Tensor, real: Tensor) -> None:
        self._sums[row].index_add_(0, chosen.flatten(), real[:, None].expand_as(chosen).flatten().double())

    def _score(
        self, router: Any, _: Any, forward: Callable[..., Any], hidden: Tensor, *others: Any, **keywords: Any
    ) -> Any:
        """Runs the router once more, since the block's own call may come in tiles."""
        probabilities = router(hidden.flatten(0, -2))[0].softmax(-1)
        if self._real is not None:
            with torch.no_grad():
                self._add_choices(-2, probabilities.topk(self._topk).indices, self._real)
                self._sums[-1] += probabilities.where(self._real[:, None], 0).sum(0, dtype=torch.float32)
        return forward(
            _WithRouterLoss.apply(hidden, probabilities, self._real, self._slope), *others, **keywords
        )

    def reset(self) -> None:
        self._sums.zero_()

    def settle(self) -> None:
        """Collective. Fixes the loss's gradient, once all the step's tokens have been counted."""
        choices = self._sums[-2].clone()
        dist.all_reduce(choices)
        rows = (choices.sum() / self._topk).clamp(min=1)
        # DeepSpeed takes the mean of the ranks' gradients.
        self._slope.copy_(self._weight * self._ranks * len(choices) * choices / rows**2)

    def finish(self, *, update: bool) -> dict[str, float]:
        """Collective. Returns the step's metrics, and moves each routing bias towards an even load."""
        if not self._sums.numel():
            return {}
        dist.all_reduce(self._sums)
        load, mean = self._sums[:-2], self._sums[:-2].mean(1, keepdim=True)
        if update and self._bias_rate:
            for layer, change in zip(self._layers, self._bias_rate * (mean - load).sign(), strict=True):
                for bias in routing_biases(layer):
                    bias += change
        relative = (load / mean).nan_to_num(1.0)  # a layer without experts counts as even
        metrics = {"expert_load_max": relative.max(), "expert_load_min": relative.min()}
        if self.has_loss:
            metrics["router_loss"] = switch_loss(self._sums[-2], self._sums[-1], self._topk)
        return {name: float(value) for name, value in metrics.items()}


class _WithRouterLoss(torch.autograd.Function):
    """Passes `hidden` on. `slope` is read in the backward, by when it has been settled."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, probabilities: Tensor, real: Tensor | None, slope: Tensor
    ) -> Tensor:
        ctx.real, ctx.slope, ctx.dtype = real, slope, probabilities.dtype
        # Not a view, which a family may change in place.
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return grad, (ctx.real[:, None] * ctx.slope).to(ctx.dtype), None, None
