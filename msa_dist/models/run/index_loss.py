"""The one route by which a converted model's indexers get their gradient.

The outputs pass through one autograd node. In the backward it gives `kl` its gradient, from the first of:

1. `kl` itself, if the caller's loss includes it;
2. the factor that `kl_scale` or a prepared trainer states;
3. the gradient of `loss` or `lm_loss`, which is the caller's factor;
4. any other output, whose gradient shows no factor, so that it is taken to be 1.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from msa_dist.models.run.forward_pass import ForwardPass, autocast_dtype, summed_over_ranks
from msa_dist.nn.call import MSACall
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.torch_internals import backward_accumulates

_CURE = "add index_loss_weight * output.kl to the loss"


class _Source(enum.IntEnum):
    KL = 1
    STATED = 2
    LOSS = 3
    OTHER = 4


@dataclass(eq=False)
class _Weight:
    """Finds the gradient of one forward's `kl`, in each backward through it."""

    configured: float
    stated: Callable[[], float | Tensor] | None
    share: float | Tensor
    half: bool
    backbone: nn.Module
    delivered_by: _Source | None = None  # in an earlier backward through the same graph

    def find(self, d_kl: Tensor | None, d_losses: list[Tensor]) -> float | Tensor | None:
        weight: float | Tensor
        if d_kl is not None:
            source, weight = _Source.KL, d_kl
        elif self.stated is not None:
            source, weight = _Source.STATED, self.configured * self.stated()
        elif d_losses:
            source, weight = _Source.LOSS, self.configured * self.share * sum(d_losses)
        else:
            source, weight = _Source.OTHER, self.configured * self.share
        indexers = (x for name, x in self.backbone.named_parameters() if is_indexer_parameter(name))
        if not backward_accumulates(indexers):
            return weight
        earlier = self.delivered_by
        if earlier is not None and earlier < source:
            return None
        if earlier is not None and (earlier > source or source is _Source.OTHER):
            raise RuntimeError(
                "an earlier backward through this output has already given the indexers their gradient: "
                f"{_CURE} of the first backward, or sum the losses and call backward once"
            )
        if source is _Source.OTHER and self.half:
            raise RuntimeError(
                "float16's loss scale cannot reach the indexers through a loss of your own: "
                f"{_CURE}, pass kl_scale, or call msa_dist.prepare_trainer"
            )
        self.delivered_by = source
        return weight


class _IndexLoss(torch.autograd.Function):
    """Hands on `kl`, then some losses, then the other outputs."""

    @staticmethod
    def forward(ctx: Any, weight: _Weight, losses: int, kl: Tensor, *outputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.losses, ctx.one = weight, losses, torch.ones_like(kl)
        # Unlike the views that autograd would make, these may be changed in place.
        return tuple(x.detach() for x in (kl, *outputs))

    @staticmethod
    def backward(ctx: Any, d_kl: Tensor | None, *grads: Tensor | None) -> Any:
        weight = ctx.weight.find(d_kl, [grad for grad in grads[: ctx.losses] if grad is not None])
        return None, None, None if weight is None else ctx.one * weight, *grads


def with_index_loss(
    this: ForwardPass, values: Mapping[str, Any], share: float | Tensor = 1.0
) -> dict[str, Any]:
    """The outputs and `kl`, such that a backward from any of them trains the indexers.

    `share` is this call's part of the labels that its loss is divided by.
    """
    kl, call, values = this.kl, this.attention, dict(values)
    if kl is None or not isinstance(call, MSACall):
        return values | {"kl": None}
    scale = this.options.get("kl_scale")
    stated = None if scale is None else lambda: scale
    if this.step is not None:
        of_trainer = this.step.record(
            kl.detach() if call.deferred_kl is None else call.deferred_kl, this.tokens
        )
        stated = stated or of_trainer
    if kl.requires_grad:
        half = torch.float16 in (autocast_dtype(kl), this.conversion.backbone.dtype)
        weight = _Weight(call.config.index_loss_weight, stated, share, half, this.conversion.backbone)
        losses = [name for name in ("loss", "lm_loss") if name in values]
        leaves, structure = tree_flatten({name: values[name] for name in (*losses, *values)})
        places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
        kl, *outputs = _IndexLoss.apply(weight, len(losses), kl, *(leaves[place] for place in places))
        for place, output in zip(places, outputs, strict=True):
            leaves[place] = output
        values = tree_unflatten(leaves, structure)
    if call.deferred_kl is not None:
        kl = call.deferred_kl
    elif this.own_layout is not None:
        kl = summed_over_ranks(kl, this.own_layout)
    return values | {"kl": kl}
