"""Gathers K and V one KV head at a time, with the next head in flight."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from msa_dist.kernels.backend import KeyGrads, Keys
from msa_dist.kernels.geometry import Placement
from msa_dist.parallel.key_source import KeySource, as_every_head
from msa_dist.parallel.peers import Arriving, Peers, Transfer


def _add(summed: Arriving, grads: Sequence[Tensor]) -> None:
    for grad, terms in zip(grads, summed.wait().unbind(1), strict=True):
        grad.add_(terms)


class AllGather(KeySource):
    """Gives every rank all keys."""

    def __init__(self, peers: Peers, gathered: Placement, kv_heads: int) -> None:
        super().__init__(gathered, kv_heads)
        self._peers, self._rows = peers, gathered.rows

    def _two_buffers(self, like: Sequence[Tensor]) -> Tensor:
        """Buffers that the heads take in turn. That is safe, since a transfer waits for earlier kernels."""
        return like[0].new_empty(min(2, self._heads), self._rows, len(like), like[0].shape[2])

    def _gather(self, kv: Sequence[Tensor], head: int, buffers: Tensor) -> Transfer:
        local = torch.stack([tensor[:, head] for tensor in kv], dim=1)
        return self._peers.all_gather(buffers[head % 2], local)

    def start(self, kv: Sequence[Tensor]) -> Arriving:
        buffers = self._two_buffers(kv)
        return Arriving(buffers, self._gather(kv, 0, buffers))

    def stream(
        self, kv: Sequence[Tensor], grads: Sequence[Tensor] | None = None, first: Arriving | None = None
    ) -> Iterator[Keys]:
        buffers = (first or self.start(kv)).wait()
        grad_buffers = None if grads is None else self._two_buffers(grads)
        arriving = leaving = Transfer((), None)
        for head in range(self._heads):
            arriving.wait()
            if head + 1 < self._heads:
                arriving = self._gather(kv, head + 1, buffers)
            key_grads = None
            if grad_buffers is not None:
                key_grads = KeyGrads(*as_every_head(grad_buffers[head % 2].zero_(), self._heads), self._start)
            k, v = as_every_head(buffers[head % 2], self._heads)
            yield Keys(k, v, self._start, part=0, kv_heads=range(head, head + 1), grads=key_grads)
            leaving.wait()
            if grads is not None and grad_buffers is not None:
                summed = self._scatter(grad_buffers[head % 2])
                leaving = Transfer((), None, partial(_add, summed, [grad[:, head] for grad in grads]))
        leaving.wait()

    def _scatter(self, whole: Tensor) -> Arriving:
        """All ranks' gradients of this rank's keys, summed."""
        local = whole.new_empty(len(whole) // self._peers.size, *whole.shape[1:])
        return Arriving(local, self._peers.reduce_scatter(local, whole))
