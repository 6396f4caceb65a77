"""The forward and the backward as sequences of kernels."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads, IndexLoss, Keys, Upstream, Work
from msa_dist.kernels.geometry import pays_for_rectangles
from msa_dist.kernels.triton import cudnn, scratch, tuning
from msa_dist.kernels.triton.access import PROBABILITY_SCALE, Launch, Problem, rows_of
from msa_dist.kernels.triton.dense_forward import dense_attention
from msa_dist.kernels.triton.dense_plan import DensePlan
from msa_dist.kernels.triton.gradients import QuerySide, teacher_terms
from msa_dist.kernels.triton.merge import Partials, Totals, merge_partials
from msa_dist.kernels.triton.query_sums import QuerySums
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.kernels.triton.sparse_plan import Merge, SparsePlan
from msa_dist.kernels.triton.statistics import pack_statistics
from msa_dist.kernels.triton.wide_heads import Scores

TaskPlan = SparsePlan | DensePlan
Result = tuple[Tensor, Tensor]  # an output and its log-sum-exp


class Kernel(NamedTuple):
    """A stage that a backend may replace. It takes the arguments of the Triton one."""

    run: Callable[..., None]
    interleaved: bool = False  # as `Partials.interleaved`; a dense dQ is summed in that order too
    adds_scaled: bool = False  # to `QuerySums`, which in Triton is slower than partials


def empty_lse(q: Tensor) -> Tensor:
    return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)


def problem_of(work: Work, q: Tensor, scale: float) -> Problem:
    return Problem(rows_of(q), work.heads, work.queries.documents.block_size, scale, work.window)


def _totals(plan: SparsePlan, capacity: int, values: Tensor, lse: Tensor | None = None) -> Totals:
    if plan.work.parts == 1 or capacity >= plan.edges:
        return Totals(values, lse)
    in_place = values.dtype == torch.float32
    return Totals(values, lse, values if in_place else values.new_empty(values.shape, dtype=torch.float32))


def after(prepare: Callable[[Keys], None], stream: Iterable[Keys]) -> Iterator[Keys]:
    for keys in stream:
        prepare(keys)
        yield keys


def sparse_forward(
    kernel: Kernel, plan: SparsePlan, problem: Problem, stream: Iterable[Keys], begun: Result | None = None
) -> Result:
    """`begun` is the result to go on from. Each head's is ready when its keys arrive."""
    q, group, dim = problem.q.data, problem.heads.group, problem.dim
    out, lse = begun or (q.new_empty(q.shape), empty_lse(q))
    capacity = plan.capacity(group * dim * q.itemsize)
    partials = Partials(q.new_empty(capacity, group, dim), lse.new_empty(capacity, group), kernel.interleaved)
    totals = _totals(plan, capacity, out, lse)._replace(begun=begun is not None)
    for step in plan.steps(stream, capacity):
        if isinstance(step, Merge):
            merge_partials(plan, step, partials, totals)
        else:
            keys, launch = step
            kernel.run(launch, problem, keys, partials)
    return out, lse


def _beside_cudnn(plan: DensePlan, q: Tensor) -> DensePlan | None:
    """The plan for our kernels if cuDNN takes some of the work. It could give the indexer no teacher."""
    work = plan.work
    if work.has_index_loss:
        return None
    longest, group = int(work.queries.documents.lengths.max()), work.heads.query // work.heads.kv
    takes_part = pays_for_rectangles(longest, group, q.shape[2]) and cudnn.takes(q)
    return plan.with_rectangles if takes_part else None


def dense_forward(plan: DensePlan, problem: Problem, stream: Iterable[Keys]) -> Result:
    q = problem.q.data
    rest = _beside_cudnn(plan, q)
    accumulate = plan.work.parts > 1 or rest is not None
    out, lse = q.new_zeros(q.shape, dtype=torch.float32 if accumulate else q.dtype), empty_lse(q)
    for keys in stream:
        if rest is not None:
            cudnn.forward(rest, q, problem.scale, out, lse, keys)
        dense_attention((rest or plan).visits(keys.part), problem, keys, out, lse, accumulate)
    return out.to(q.dtype), lse


def _student_lse(plan: TaskPlan, index: IndexLoss, heads: Heads, keys: Keys) -> Tensor:
    """The forward without values, in one launch, since all index keys are at hand."""
    problem = Problem(rows_of(index.index_q), heads, index.keys.documents.block_size, index.scale)
    lse = empty_lse(index.index_q)
    if isinstance(plan, SparsePlan):
        partials = Partials(None, lse.new_empty(max(1, plan.edges), 1))
        partial_attention(plan.launch(0, plan.segments, 0), problem, keys, partials)
        merge_partials(plan, plan.merge(0, plan.segments), partials, Totals(None, lse))
    else:
        dense_attention(plan.visits(None), problem, keys, None, lse, accumulate=False)
    return lse


class _Student:
    """The index loss's side of a backward: it takes each launch's teacher as soon as that is written."""

    def __init__(self, kernel: Kernel, plan: TaskPlan, index: IndexLoss, teacher: Tensor) -> None:
        self._kernel, self._index, self.teacher = kernel, index, teacher
        index_heads, key_heads = plan.work.heads.index_heads, index.index_k.shape[1]
        heads = Heads(index_heads, key_heads, index_heads)
        keys = Keys(index.index_k, index.index_k, index.keys.start_per_head(key_heads), 0, range(key_heads))
        self._statistics = pack_statistics(_student_lse(plan, index, heads, keys))
        self._dq = self._query_sums = None
        self.sums: list[tuple[Partials, Totals]] = []
        if not isinstance(plan, SparsePlan) or index.grads is None:
            return
        d_index_q = index.grads.d_index_q
        if kernel.adds_scaled and d_index_q.itemsize == 2 and _adds_dq(plan, heads, d_index_q.dtype):
            self._query_sums = QuerySums(plan.work, heads, d_index_q, self._statistics)
            self._query_sums.choose_factors(keys, with_values=False)
            self._dq = self._query_sums.scaled
        else:
            # The gradient of a mean over many tokens is too small for float16.
            dtype = torch.bfloat16 if index.index_q.dtype == torch.bfloat16 else torch.float32
            self._dq = teacher.new_empty((len(teacher), 1, index.index_q.shape[2]), dtype=dtype)
            self.sums.append(
                (Partials(self._dq, None, kernel.interleaved), _totals(plan, len(teacher), d_index_q))
            )

    def learn(self, launch: Launch) -> None:
        self._kernel.run(launch, self._index, self._statistics, self.teacher, self._dq)

    def finish(self) -> None:
        if self._query_sums is not None and self._index.grads is not None:
            scale = self._index.scale / PROBABILITY_SCALE.value
            self._query_sums.finish(scale, self._kernel.interleaved, self._index.grads.weight)


def _adds_dq(plan: SparsePlan, heads: Heads, dtype: torch.dtype) -> bool:
    """Whether `QuerySums` stand in for partials. They have no precision to spare for a float16 result."""
    work = plan.work
    return (
        dtype != torch.float16
        and not torch.are_deterministic_algorithms_enabled()
        and scratch.sums_pay(plan.edges, heads, work.queries.documents.tokens, work.parts > 1)
    )


def backward(
    kernels: tuple[Kernel, Kernel],
    plan: TaskPlan,
    problem: Problem,
    lse: Tensor,
    stream: Iterable[Keys],
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> Tensor | None:
    """`kernels` are for attention's gradients and for the index loss."""
    work, q, (kernel, index_kernel) = plan.work, problem.q.data, kernels
    group, size, dim = work.heads.group, problem.block_size, problem.dim
    terms = teacher_terms(size, dim, group)
    has_partials = isinstance(plan, SparsePlan) and not (
        kernel.adds_scaled and _adds_dq(plan, work.heads, q.dtype)
    )
    stores_scores = upstream is not None and tuning.is_wide(dim)
    widest = group * max(dim * has_partials, 2 * size * stores_scores)
    edge_width = scratch.backward_width(widest, terms * size, isinstance(plan, SparsePlan))
    capacity = plan.capacity(edge_width * q.itemsize)

    student, sums = None, []
    if index is not None:
        teacher = q.new_empty((capacity, terms, size), dtype=torch.float16 if q.itemsize == 2 else q.dtype)
        student = _Student(index_kernel, plan, index, teacher)
        sums += student.sums

    dq = query_sums = None
    if upstream is None:
        side = QuerySide(pack_statistics(lse))
    else:
        out, dout = rows_of(upstream.out), rows_of(upstream.dout)
        statistics = pack_statistics(lse, out, dout, None if work.window is None else work.queries.position)
        if isinstance(plan, DensePlan):
            dq = q.new_zeros(q.shape, dtype=torch.float32)
            side = QuerySide(statistics, dout, rows_of(dq))
            if (rest := _beside_cudnn(plan, q)) is not None:
                inputs = problem.q.data, lse, problem.scale, Upstream(out.data, dout.data)
                stream = after(partial(cudnn.backward, rest, *inputs, dq, kernel.interleaved), stream)
                plan = rest
        elif has_partials:
            dq = q.new_empty(q.shape)
            side = QuerySide(statistics, dout, partial_dq=q.new_empty(capacity, group, dim))
            sums.append((Partials(side.partial_dq, None, kernel.interleaved), _totals(plan, capacity, dq)))
        else:
            query_sums = QuerySums(work, work.heads, q.new_zeros(q.shape), statistics)
            side = QuerySide(statistics, dout, rows_of(query_sums.scaled))
            stream = after(query_sums.choose_factors, stream)
    if stores_scores:
        side = side._replace(stored=Scores(*q.new_empty(2, capacity, group, size)))

    for step in plan.steps(stream, capacity, ordered=torch.are_deterministic_algorithms_enabled()):
        if isinstance(step, Merge):
            assert isinstance(plan, SparsePlan)
            for partials, totals in sums:
                merge_partials(plan, step, partials, totals)
        else:
            keys, launch = step
            kernel.run(launch, problem, keys, side, student and student.teacher)
            if student is not None:
                student.learn(launch)

    if student is not None:
        student.finish()
    if query_sums is not None:
        return query_sums.finish(problem.scale, kernel.interleaved)
    if dq is not None and kernel.interleaved and isinstance(plan, DensePlan):
        grid = dq.unflatten(2, (-1, 4, 4, 2)).transpose(3, 4)
        return grid.to(q.dtype, memory_format=torch.contiguous_format).flatten(2)
    return None if dq is None else dq.to(q.dtype)
