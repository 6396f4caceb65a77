from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from msa_dist.kernels.backend import IndexLoss, Keys, Upstream, accumulator_dtype
from msa_dist.kernels.torch.tiles import Tile, TilePlan

_PRODUCT_QUERIES = 32


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`[queries, group, n] @ [n, m]` in slabs of one shape.

    BLAS picks its summation order by shape. Without the slabs, a later token joining a tile could
    change the last bits of an earlier token's output.
    """
    queries, group, _ = left.shape
    padded = torch.nn.functional.pad(left, (0, 0, 0, 0, 0, -queries % _PRODUCT_QUERIES))
    slabs = padded.reshape(-1, _PRODUCT_QUERIES * group, left.shape[2])
    return torch.bmm(slabs, right.expand(len(slabs), -1, -1)).view(-1, group, right.shape[1])[:queries]


def _scores(tile: Tile, q: Tensor, k: Tensor, scale: float) -> Tensor:
    return _product(q, k.T).mul_(scale).masked_fill_(tile.unseen, -torch.inf)


def _tiles(plan: TilePlan, stream: Iterable[Keys]) -> Iterator[tuple[Keys, Tile]]:
    for keys in stream:
        for tile in plan.tiles(keys.part, plan.work.heads.served_by(keys.kv_heads)):
            yield keys, tile


class _OnlineSoftmax:
    def __init__(self, q: Tensor) -> None:
        self.peak = q.new_full((*q.shape[:2], 1), -torch.inf, dtype=accumulator_dtype(q.dtype))
        self.total = torch.zeros_like(self.peak)

    def add(self, tile: Tile, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tile's unnormalised probabilities, and the factor that rescales earlier ones."""
        old_peak = tile.queries(self.peak)
        peak = torch.maximum(old_peak, scores.amax(-1, keepdim=True))
        weights, rescale = scores.sub_(peak).exp_(), old_peak.sub_(peak).exp_()
        tile.set_queries(self.peak, peak)
        tile.set_queries(self.total, tile.queries(self.total) * rescale + weights.sum(-1, keepdim=True))
        return weights, rescale

    def lse(self) -> Tensor:
        return self.peak + self.total.log()


def forward(plan: TilePlan, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
    softmax = _OnlineSoftmax(q)
    out = q.new_zeros(q.shape, dtype=softmax.peak.dtype)
    for keys, tile in _tiles(plan, stream):
        k, v = tile.keys(keys.k, keys.start), tile.keys(keys.v, keys.start)
        weights, rescale = softmax.add(tile, _scores(tile, tile.queries(q), k, scale))
        tile.set_queries(out, tile.queries(out).mul_(rescale).add_(_product(weights, v)))
    return out.div_(softmax.total.masked_fill(softmax.total == 0, 1)).to(q.dtype), softmax.lse().squeeze(-1)


class _Student:
    """The indexer's distribution over the selected tokens, which each tile's teacher is held against."""

    def __init__(self, plan: TilePlan, index: IndexLoss) -> None:
        self._index = index
        self._start = index.keys.start_per_head(index.index_k.shape[1])
        softmax = _OnlineSoftmax(index.index_q)
        for part in range(plan.work.parts):
            for tile in plan.tiles(part, range(plan.work.heads.index_heads)):
                index_q, index_k = tile.queries(index.index_q), tile.keys(index.index_k, self._start)
                softmax.add(tile, _scores(tile, index_q, index_k, index.scale))
        self._lse = softmax.lse()

    def learn(self, tile: Tile, teacher: Tensor) -> None:
        index, teacher = self._index, teacher.to(self._lse.dtype)
        index_q, index_k = tile.queries(index.index_q), tile.keys(index.index_k, self._start)
        log_student = _scores(tile, index_q, index_k, index.scale).sub_(tile.queries(self._lse))
        if index.divergence is not None:
            log_ratio = teacher.clamp(min=torch.finfo(teacher.dtype).tiny).log_().sub_(log_student)
            index.divergence.add_(log_ratio.masked_fill_(tile.unseen, 0).mul_(teacher).sum())
        if index.grads is not None:
            d_scores = log_student.exp_().sub_(teacher).mul_(index.grads.weight * index.scale)
            tile.add_to_queries(index.grads.d_index_q, d_scores @ index_k)
            tile.add_to_keys(index.grads.d_index_k, self._start, d_scores, index_q)


def backward(
    plan: TilePlan,
    q: Tensor,
    lse: Tensor,
    stream: Iterable[Keys],
    scale: float,
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> Tensor | None:
    student = None if index is None else _Student(plan, index)
    if upstream is not None:
        dq = q.new_zeros(q.shape, dtype=lse.dtype)
        delta = (upstream.out.to(lse.dtype) * upstream.dout).sum(-1, keepdim=True)
    for keys, tile in _tiles(plan, stream):
        tile_q, k = tile.queries(q), tile.keys(keys.k, keys.start)
        probabilities = _scores(tile, tile_q, k, scale).sub_(tile.queries(lse[..., None])).exp_()
        if student is not None:
            student.learn(tile, probabilities.mean(1, keepdim=True))
        if upstream is not None:
            assert keys.grads is not None
            dout, v = tile.queries(upstream.dout), tile.keys(keys.v, keys.start)
            d_scores = (dout @ v.T).sub_(tile.queries(delta)).mul_(probabilities).mul_(scale)
            tile.add_to_queries(dq, d_scores @ k)
            tile.add_to_keys(keys.grads.dk, keys.grads.start, d_scores, tile_q)
            tile.add_to_keys(keys.grads.dv, keys.grads.start, probabilities, dout)
    return None if upstream is None else dq.to(q.dtype)
