"""Adds our fields to a family's output, and ties the index loss to whatever loss is made from it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


@functools.cache
def _extended(base: type) -> type:
    fields = [
        (name, Tensor | None, dataclasses.field(default=None)) for name in ("lm_loss", "kl", "log_probs")
    ]
    members = {"__reduce__": lambda self: (extended_output, (base, dict(self)))}
    return dataclasses.make_dataclass(f"MSA{base.__name__}", fields, bases=(base,), namespace=members)


def extended_output(base: type, values: Mapping[str, Any]) -> Any:
    """An instance of a subclass of `base` that also has `lm_loss`, `kl` and `log_probs`."""
    return _extended(base)(**values)


class _Tie(torch.autograd.Function):
    """Hands tensors on. If gradients come back for them and none for `kl`, it makes up that one."""

    @staticmethod
    def forward(ctx: Any, weight: Callable[[], float | Tensor], kl: Tensor, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.one, ctx.delivered = weight, torch.ones_like(kl), False
        # Unlike the views that autograd would make, these may be changed in place.
        return tuple(x.detach() for x in (kl, *tensors))

    @staticmethod
    def backward(ctx: Any, d_kl: Tensor | None, *grads: Tensor | None) -> Any:
        if d_kl is None and not ctx.delivered:
            if torch._C._autograd._get_current_graph_task_keep_graph():
                warnings.warn(
                    "this backward keeps its graph, so it leaves the index loss to a later one; "
                    "if there is none, add output.kl to the loss, or the indexers will not train",
                    stacklevel=1,
                )
            else:
                d_kl = ctx.one * ctx.weight()
        ctx.delivered |= d_kl is not None
        return None, d_kl, *grads


def tie(values: Mapping[str, Any], kl: Tensor, weight: Callable[[], float | Tensor]) -> dict[str, Any]:
    """`values` and `kl`, such that a backward from any of them also delivers that of `weight() * kl`.

    A loss that uses the returned `kl` sets its weight itself.
    """
    leaves, structure = tree_flatten(dict(values))
    places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
    kl, *tied = _Tie.apply(weight, kl, *(leaves[place] for place in places))
    for place, tensor in zip(places, tied, strict=True):
        leaves[place] = tensor
    return {**tree_unflatten(leaves, structure), "kl": kl}
