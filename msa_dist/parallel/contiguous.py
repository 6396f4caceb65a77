"""Moves a layout's tokens into contiguous shards of equal length, and back, for the layers that scan them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.geometry import ceil_div
from msa_dist.parallel.peers import Peers
from msa_dist.parallel.shards import Shards

_ALIGNMENT = 64  # rows: more than any convolution reaches back, and whole tiles for FP8 matmuls


class _Side(NamedTuple):
    """A rank's buffer at one end of the move."""

    rows: int
    counts: list[int]  # of the tokens that each peer has at the other end
    order: Tensor | None  # the rows of those tokens, peer after peer; None for the first rows, in order


def _move(x: Tensor, peers: Peers, source: _Side, target: _Side) -> Tensor:
    sent = x[: sum(source.counts)].contiguous() if source.order is None else x.index_select(0, source.order)
    tokens = sum(target.counts)
    moved = (x.new_empty if tokens == target.rows else x.new_zeros)(target.rows, *x.shape[1:])
    received = moved[:tokens] if target.order is None else x.new_empty(tokens, *x.shape[1:])
    sends, receives = (
        list(enumerate(sent.split(source.counts))),
        list(enumerate(received.split(target.counts))),
    )
    receives.pop(peers.rank)[1].copy_(sends.pop(peers.rank)[1])
    peers.exchange(sends, receives).wait()
    return moved if target.order is None else moved.index_copy_(0, target.order, received)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers, source: _Side, target: _Side) -> Tensor:
        ctx.way_back = peers, target, source
        return _move(x, peers, source, target)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _move(grad, *ctx.way_back), None, None, None


class ContiguousShards:
    """Rank r holds the r-th run of `rows` tokens. Zeros fill up the last runs."""

    def __init__(self, shards: Shards, peers: Peers, device: torch.device) -> None:
        documents, self._peers = shards.documents, peers
        self.rows = rows = ceil_div(documents.tokens, _ALIGNMENT * peers.size) * _ALIGNMENT
        firsts = rows * torch.arange(peers.size, device="cpu")[:, None]
        start, end = documents.block_start - firsts, documents.block_start + documents.block_length - firsts
        overlap = end.clamp(0, rows) - start.clamp(0, rows)
        counts = overlap.new_zeros(peers.size, peers.size).index_add_(1, shards.owner, overlap)

        local = shards.local(peers.rank, device)
        ends = local.start[local.held] + documents.block_length[local.held]
        has_holes = bool((ends > local.tokens).any())
        self._in_layout = _Side(
            shards.rows, counts[:, peers.rank].tolist(), local.order if has_holes else None
        )
        origins = shards.gathered(device).order[peers.rank * rows :][:rows]
        self._contiguous = _Side(rows, counts[peers.rank].tolist(), origins.argsort())

    def from_layout(self, x: Tensor) -> Tensor:
        return _Move.apply(x, self._peers, self._in_layout, self._contiguous)

    def to_layout(self, x: Tensor) -> Tensor:
        return _Move.apply(x, self._peers, self._contiguous, self._in_layout)
