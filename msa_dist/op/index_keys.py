"""Moves the index keys once for all the layers that share an indexer, and their gradients once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.parallel.peers import Arriving
from msa_dist.parallel.route import Route


class GatheredKeys:
    """The whole sequence's index keys, and the sum of their gradients on this rank."""

    def __init__(self, route: Route, index_k: Tensor) -> None:
        self._route, self._heads = route, index_k.shape[1]
        self.keys: Arriving = route.gather_index_keys(index_k)
        self._grad: Tensor | None = None

    def accumulator(self) -> Tensor:
        if self._grad is None:
            keys = self.keys.tensor
            self._grad = keys.new_zeros(keys.shape, dtype=accumulator_dtype(keys.dtype))
        return self._grad

    def own_gradient(self) -> Tensor | None:
        """Collective. All ranks' gradients of this rank's keys."""
        return None if self._grad is None else self._route.scatter_index_key_grads(self._grad, self._heads)


class SharedKeys:
    """The layers take the keys that `pass_through` returned, and leave their gradients here."""

    def __init__(self) -> None:
        self._by_head_degree: dict[int, GatheredKeys] = {}
        self._backward = -1

    def pass_through(self, index_k: Tensor) -> Tensor:
        return _Deliver.apply(index_k, self)

    def _of_this_backward(self) -> dict[int, GatheredKeys]:
        """One that did not reach the indexer, as `autograd.grad` may not, must leave nothing to the next."""
        if self._backward != (backward := torch._C._current_graph_task_id()):
            self._backward, self._by_head_degree = backward, {}
        return self._by_head_degree

    def gathered(self, route: Route, index_k: Tensor) -> GatheredKeys:
        known = self._of_this_backward()
        if route.head_degree not in known:
            known[route.head_degree] = GatheredKeys(route, index_k)
        return known[route.head_degree]

    def take_gradients(self) -> list[Tensor | None]:
        known, self._by_head_degree = self._of_this_backward(), {}
        return [keys.own_gradient() for keys in known.values()]


class _Deliver(torch.autograd.Function):
    """Autograd comes here after every layer that read the keys."""

    @staticmethod
    def forward(ctx: Any, index_k: Tensor, shared: SharedKeys) -> Tensor:
        ctx.shared = shared
        ctx.set_materialize_grads(False)
        return index_k.view_as(index_k)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        grads = [part for part in (grad, *ctx.shared.take_gradients()) if part is not None]
        return sum(grads[1:], grads[0]) if grads else None, None
