"""The forward and the backward as sequences of kernels."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads, IndexLoss, Keys, Upstream
from msa_dist.kernels.triton.access import Launch, Rows, rows_of
from msa_dist.kernels.triton.dense_forward import dense_attention
from msa_dist.kernels.triton.dense_plan import DensePlan
from msa_dist.kernels.triton.gradients import QueryGrads, teacher_terms
from msa_dist.kernels.triton.merge import Partials, Totals, merge_partials
from msa_dist.kernels.triton.shared_tiles import SharingPlan
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.kernels.triton.sparse_plan import Merge, SparsePlan
from msa_dist.kernels.triton.statistics import pack_statistics

TaskPlan = SparsePlan | DensePlan


class Kernel(NamedTuple):
    """A stage that a backend may replace. It takes the arguments of the Triton one."""

    run: Callable[..., None]
    interleaved: bool = False  # as `Partials.interleaved`; a dense dQ is summed in that order too


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)


def _totals(plan: SparsePlan, capacity: int, values: Tensor, lse: Tensor | None = None) -> Totals:
    if plan.work.parts == 1 or capacity >= plan.edges:
        return Totals(values, lse)
    in_place = values.dtype == torch.float32
    return Totals(values, lse, values if in_place else values.new_empty(values.shape, dtype=torch.float32))


def _after_shared_tiles(
    plan: SharingPlan, q: Rows, stream: Iterable[Keys], scale: float, out: Tensor, lse: Tensor
) -> Iterator[Keys]:
    for keys in stream:
        plan.attend(q, keys, scale, out, lse)
        yield keys


def sparse_forward(
    kernel: Kernel, plan: SparsePlan, q: Tensor, stream: Iterable[Keys], scale: float
) -> tuple[Tensor, Tensor]:
    work, queries = plan.work, rows_of(q)
    group, size, dim = work.heads.group, work.queries.documents.block_size, q.shape[2]
    out, lse, begun = q.new_empty(q.shape), _empty_lse(q), isinstance(plan, SharingPlan)
    if isinstance(plan, SharingPlan):
        stream = _after_shared_tiles(plan, queries, stream, scale, out, lse)
        plan = plan.rest
    capacity = plan.capacity(group * dim * q.itemsize)
    partials = Partials(q.new_empty(capacity, group, dim), lse.new_empty(capacity, group), kernel.interleaved)
    totals = _totals(plan, capacity, out, lse)._replace(begun=begun)
    for step in plan.steps(stream, capacity):
        if isinstance(step, Merge):
            merge_partials(plan, step, partials, totals)
        else:
            keys, launch = step
            k, v, start = rows_of(keys.k), rows_of(keys.v), keys.start.contiguous()
            kernel.run(launch, work.heads, size, queries, k, v, start, scale, partials)
    return out, lse


def dense_forward(plan: DensePlan, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
    work, queries, size = plan.work, rows_of(q), plan.work.queries.documents.block_size
    accumulate = work.parts > 1
    out, lse = q.new_zeros(q.shape, dtype=torch.float32 if accumulate else q.dtype), _empty_lse(q)
    for keys in stream:
        dense_attention(
            plan.visits(keys.part), work.heads, work.heads.served_by(keys.kv_heads), size, queries,
            rows_of(keys.k), rows_of(keys.v), keys.start, scale, rows_of(out), lse, accumulate,
        )  # fmt: skip
    return out.to(q.dtype), lse


def _student_lse(plan: TaskPlan, index: IndexLoss) -> Tensor:
    """The forward without values, in one launch, since all index keys are at hand."""
    index_heads, key_heads = plan.work.heads.index_heads, index.index_k.shape[1]
    heads, size = Heads(index_heads, key_heads, index_heads), index.keys.documents.block_size
    q, k, start = rows_of(index.index_q), rows_of(index.index_k), index.keys.start_per_head(key_heads)
    lse = _empty_lse(index.index_q)
    if isinstance(plan, SparsePlan):
        partials = Partials(None, lse.new_empty(max(1, plan.edges), 1))
        partial_attention(
            plan.launch(0, plan.segments, 0), heads, size, q, k, None, start, index.scale, partials
        )
        merge_partials(plan, plan.merge(0, plan.segments), partials, Totals(None, lse))
    else:
        visits = plan.visits(None)
        dense_attention(
            visits, heads, range(index_heads), size, q, k, None, start, index.scale, None, lse, False
        )
    return lse


class _Student:
    """The index loss's side of a backward: it takes each launch's teacher as soon as that is written."""

    def __init__(self, kernel: Kernel, plan: TaskPlan, index: IndexLoss, teacher: Tensor) -> None:
        self._kernel, self._index, self.teacher = kernel, index, teacher
        self._statistics = pack_statistics(_student_lse(plan, index))
        self._partial_dq = None
        self.sums: list[tuple[Partials, Totals]] = []
        if isinstance(plan, SparsePlan) and index.grads is not None:
            # The gradient of a mean over many tokens is too small for float16.
            dtype = torch.bfloat16 if index.index_q.dtype == torch.bfloat16 else torch.float32
            self._partial_dq = teacher.new_empty((len(teacher), 1, index.index_q.shape[2]), dtype=dtype)
            partials = Partials(self._partial_dq, None, kernel.interleaved)
            self.sums.append((partials, _totals(plan, len(teacher), index.grads.d_index_q)))

    def learn(self, launch: Launch) -> None:
        self._kernel.run(launch, self._index, self._statistics, self.teacher, self._partial_dq)


def backward(
    kernels: tuple[Kernel, Kernel],
    plan: TaskPlan,
    q: Tensor,
    lse: Tensor,
    stream: Iterable[Keys],
    scale: float,
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> Tensor | None:
    """`kernels` are for attention's gradients and for the index loss."""
    work, queries, (kernel, index_kernel) = plan.work, rows_of(q), kernels
    group, size, dim = work.heads.group, work.queries.documents.block_size, q.shape[2]
    terms = teacher_terms(size, dim, group)
    capacity = plan.capacity(
        max(group * dim if isinstance(plan, SparsePlan) else 0, terms * size) * q.itemsize
    )

    student, sums = None, []
    if index is not None:
        teacher = q.new_empty((capacity, terms, size), dtype=torch.float16 if q.itemsize == 2 else q.dtype)
        student = _Student(index_kernel, plan, index, teacher)
        sums += student.sums

    dq = grads = None
    if upstream is None:
        statistics = pack_statistics(lse)
    else:
        dout = rows_of(upstream.dout)
        statistics = pack_statistics(lse, rows_of(upstream.out), dout)
        # Writing a query's gradient once an edge and merging beats atomics, while it has few edges.
        if isinstance(plan, SparsePlan):
            dq, grads = q.new_empty(q.shape), QueryGrads(dout, None, q.new_empty(capacity, group, dim))
            sums.append((Partials(grads.partial_dq, None, kernel.interleaved), _totals(plan, capacity, dq)))
        else:
            dq = q.new_zeros(q.shape, dtype=torch.float32)
            grads = QueryGrads(dout, rows_of(dq), None)

    for step in plan.steps(stream, capacity, ordered=torch.are_deterministic_algorithms_enabled()):
        if isinstance(step, Merge):
            assert isinstance(plan, SparsePlan)
            for partials, totals in sums:
                merge_partials(plan, step, partials, totals)
        else:
            keys, launch = step
            kernel.run(
                launch, work.heads, size, queries, keys, statistics, scale, grads, student and student.teacher
            )
            if student is not None:
                student.learn(launch)

    if dq is not None and kernel.interleaved and isinstance(plan, DensePlan):
        grid = dq.unflatten(2, (-1, 4, 4, 2)).transpose(3, 4)
        return grid.to(q.dtype, memory_format=torch.contiguous_format).flatten(2)
    return None if dq is None else dq.to(q.dtype)
