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


class _Visit:
    """A tile, with access to its rows of query-side and key-side tensors."""

    def __init__(self, plan: TilePlan, tile: Tile, start: Tensor, dtype: torch.dtype) -> None:
        self.tile = tile
        self._dtype = dtype
        self._index_heads = plan.work.heads.index_heads
        self._block_size = plan.work.queries.documents.block_size
        self._key_head = tile.head // (self._index_heads // start.shape[1])
        self._start = start
        age = (plan.work.queries.position[tile.rows, None] - tile.key_position)[:, None]
        self.unseen = age < 0 if plan.work.window is None else (age < 0) | (age >= plan.work.window)

    def _of_head(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (self._index_heads, -1))[:, self.tile.head]

    def queries(self, tensor: Tensor) -> Tensor:
        return self._of_head(tensor).index_select(0, self.tile.rows).to(self._dtype)

    def set_queries(self, tensor: Tensor, values: Tensor) -> None:
        self._of_head(tensor).index_copy_(0, self.tile.rows, values)

    def add_to_queries(self, tensor: Tensor, values: Tensor) -> None:
        self.set_queries(tensor, self.queries(tensor).add_(values))

    def keys(self, tensor: Tensor) -> Tensor:
        rows = self.tile.key_rows(self._start[:, self._key_head], self._block_size)
        return tensor[:, self._key_head].index_select(0, rows).to(self._dtype)

    def add_to_keys(self, tensor: Tensor, start: Tensor, weights: Tensor, queries: Tensor) -> None:
        rows = self.tile.key_rows(start[:, self._key_head], self._block_size)
        target = tensor[:, self._key_head]
        target.index_copy_(0, rows, target[rows].addmm_(weights.flatten(0, 1).T, queries.flatten(0, 1)))

    def scores(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        return _product(q, k.T).mul_(scale).masked_fill_(self.unseen, -torch.inf)


def _visits(plan: TilePlan, stream: Iterable[Keys], dtype: torch.dtype) -> Iterator[tuple[Keys, _Visit]]:
    for keys in stream:
        for tile in plan.tiles(keys.part, plan.work.heads.served_by(keys.kv_heads)):
            yield keys, _Visit(plan, tile, keys.start, dtype)


class _OnlineSoftmax:
    def __init__(self, q: Tensor) -> None:
        self.peak = q.new_full((*q.shape[:2], 1), -torch.inf, dtype=accumulator_dtype(q.dtype))
        self.total = torch.zeros_like(self.peak)

    def add(self, visit: _Visit, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tile's unnormalised probabilities, and the factor that rescales earlier ones."""
        old_peak = visit.queries(self.peak)
        peak = torch.maximum(old_peak, scores.amax(-1, keepdim=True))
        weights, rescale = scores.sub_(peak).exp_(), old_peak.sub_(peak).exp_()
        visit.set_queries(self.peak, peak)
        visit.set_queries(self.total, visit.queries(self.total) * rescale + weights.sum(-1, keepdim=True))
        return weights, rescale

    def lse(self) -> Tensor:
        return self.peak + self.total.log()


def forward(plan: TilePlan, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
    softmax = _OnlineSoftmax(q)
    out = q.new_zeros(q.shape, dtype=softmax.peak.dtype)
    for keys, visit in _visits(plan, stream, out.dtype):
        weights, rescale = softmax.add(visit, visit.scores(visit.queries(q), visit.keys(keys.k), scale))
        visit.set_queries(out, visit.queries(out).mul_(rescale).add_(_product(weights, visit.keys(keys.v))))
    return out.div_(softmax.total.masked_fill(softmax.total == 0, 1)).to(q.dtype), softmax.lse().squeeze(-1)


class _Student:
    """The indexer's distribution over the selected tokens, which each tile's teacher is held against."""

    def __init__(self, plan: TilePlan, index: IndexLoss) -> None:
        self._plan, self._index = plan, index
        self._start = index.keys.start_per_head(index.index_k.shape[1])
        self._dtype = accumulator_dtype(index.index_q.dtype)
        softmax = _OnlineSoftmax(index.index_q)
        for part in range(plan.work.parts):
            for tile in plan.tiles(part, range(plan.work.heads.index_heads)):
                visit = _Visit(plan, tile, self._start, self._dtype)
                softmax.add(
                    visit, visit.scores(visit.queries(index.index_q), visit.keys(index.index_k), index.scale)
                )
        self._lse = softmax.lse()

    def learn(self, tile: Tile, teacher: Tensor) -> None:
        index = self._index
        visit = _Visit(self._plan, tile, self._start, self._dtype)
        index_q, index_k, teacher = (
            visit.queries(index.index_q),
            visit.keys(index.index_k),
            teacher.to(self._dtype),
        )
        log_student = visit.scores(index_q, index_k, index.scale).sub_(visit.queries(self._lse))
        if index.divergence is not None:
            log_ratio = teacher.clamp(min=torch.finfo(self._dtype).tiny).log_().sub_(log_student)
            index.divergence.add_(log_ratio.masked_fill_(visit.unseen, 0).mul_(teacher).sum())
        if index.grads is not None:
            d_scores = log_student.exp_().sub_(teacher).mul_(index.grads.weight * index.scale)
            visit.add_to_queries(index.grads.d_index_q, d_scores @ index_k)
            visit.add_to_keys(index.grads.d_index_k, self._start, d_scores, index_q)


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
    for keys, visit in _visits(plan, stream, lse.dtype):
        tile_q, k = visit.queries(q), visit.keys(keys.k)
        probabilities = visit.scores(tile_q, k, scale).sub_(visit.queries(lse[..., None])).exp_()
        if student is not None:
            student.learn(visit.tile, probabilities.mean(1, keepdim=True))
        if upstream is not None:
            assert keys.grads is not None
            dout = visit.queries(upstream.dout)
            d_scores = (
                (dout @ visit.keys(keys.v).T).sub_(visit.queries(delta)).mul_(probabilities).mul_(scale)
            )
            visit.add_to_queries(dq, d_scores @ k)
            visit.add_to_keys(keys.grads.dk, keys.grads.start, d_scores, tile_q)
            visit.add_to_keys(keys.grads.dv, keys.grads.start, probabilities, dout)
    return None if upstream is None else dq.to(q.dtype)
