"""The forward and the backward as sequences of kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads, IndexLoss, Keys, Upstream, Work
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import rows_of
from msa_dist.kernels.triton.dense_forward import dense_attention
from msa_dist.kernels.triton.dense_plan import DensePlan
from msa_dist.kernels.triton.gradients import QueryGrads, recompute, softmax_delta, teacher_terms
from msa_dist.kernels.triton.index_loss import learn
from msa_dist.kernels.triton.merge import merge_partials
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.kernels.triton.sparse_plan import Merge, SparsePlan

Plan = SparsePlan | DensePlan


def plan(work: Work) -> Plan:
    return DensePlan(work) if work.indices is None else SparsePlan(work, work.indices)


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)


def _result_like(q: Tensor, accumulate: bool) -> Tensor:
    return q.new_zeros(q.shape, dtype=torch.float32) if accumulate else q.new_empty(q.shape)


def forward(plan: Plan, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
    lse = _empty_lse(q)
    out = _result_like(q, accumulate=plan.work.parts > 1)
    with torch.cuda.device_of(q):
        if isinstance(plan, SparsePlan):
            _sparse_forward(plan, q, stream, scale, out, lse)
        else:
            _dense_forward(plan, q, stream, scale, out, lse)
    return out.to(q.dtype), lse


def _sparse_forward(
    plan: SparsePlan, q: Tensor, stream: Iterable[Keys], scale: float, out: Tensor, lse: Tensor
) -> None:
    work, queries = plan.work, rows_of(q)
    group, size = work.heads.group, work.queries.documents.block_size
    capacity = plan.capacity(group * q.shape[2] * q.itemsize)
    partial_out, partial_lse = q.new_empty(capacity, group, q.shape[2]), lse.new_empty(capacity, group)
    for step in plan.steps(stream, capacity):
        if isinstance(step, Merge):
            merge_partials(plan, step, group, partial_out, partial_lse, out, lse, accumulate=work.parts > 1)
        else:
            keys, launch = step
            k, v, start = rows_of(keys.k), rows_of(keys.v), keys.start.contiguous()
            partial_attention(launch, work.heads, size, queries, k, v, start, scale, partial_out, partial_lse)


def _dense_forward(
    plan: DensePlan, q: Tensor, stream: Iterable[Keys], scale: float, out: Tensor, lse: Tensor
) -> None:
    work, queries = plan.work, rows_of(q)
    if work.queries.tokens < work.queries.rows:
        out.zero_()
    for keys in stream:
        dense_attention(
            plan.visits(keys.part), work.heads, work.heads.served_by(keys.kv_heads), work.queries.documents.block_size,
            queries, rows_of(keys.k), rows_of(keys.v), keys.start, scale, rows_of(out), lse, accumulate=work.parts > 1,
        )  # fmt: skip


def _student_lse(plan: Plan, index: IndexLoss) -> Tensor:
    """The forward without values, in one launch, since all index keys are at hand."""
    selecting, key_heads = plan.work.heads.selecting, index.index_k.shape[1]
    heads, size = Heads(selecting, key_heads, selecting), index.keys.documents.block_size
    inputs = (
        rows_of(index.index_q),
        rows_of(index.index_k),
        None,
        index.keys.start_per_head(key_heads),
        index.scale,
    )
    lse = _empty_lse(index.index_q)
    if isinstance(plan, SparsePlan):
        partial_lse = lse.new_empty(max(1, plan.edges))
        partial_attention(plan.launch(0, plan.segments, base=0), heads, size, *inputs, None, partial_lse)
        merge_partials(plan, plan.merge(0, plan.segments), 1, None, partial_lse, None, lse, accumulate=False)
    else:
        dense_attention(
            plan.visits(None), heads, range(selecting), size, *inputs, None, lse, accumulate=False
        )
    return lse


def backward(
    plan: Plan,
    q: Tensor,
    lse: Tensor,
    stream: Iterable[Keys],
    scale: float,
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> Tensor | None:
    with torch.cuda.device_of(q):
        dq = _backward(plan, q, lse, stream, scale, upstream, index)
    return None if dq is None else dq.to(q.dtype)


def _backward(
    plan: Plan,
    q: Tensor,
    lse: Tensor,
    stream: Iterable[Keys],
    scale: float,
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> Tensor | None:
    work, queries = plan.work, rows_of(q)
    group, size, dim = work.heads.group, work.queries.documents.block_size, q.shape[2]
    terms = teacher_terms(size, dim, group)
    # Partial dQs beat atomics, but need a short list of edges for each query and one program for each edge.
    merges_dq = (
        upstream is not None and isinstance(plan, SparsePlan) and tuning.backward(size, dim).keys == size
    )
    capacity = plan.capacity((group * dim if merges_dq else terms * size) * q.itemsize)

    dq = partial_dq = grads = teacher = student_lse = None
    if index is not None:
        student_lse = _student_lse(plan, index)
        teacher = q.new_empty((capacity, terms, size), dtype=q.dtype if q.itemsize > 2 else torch.float16)
    if upstream is not None:
        dout = rows_of(upstream.dout)
        dq = _result_like(q, accumulate=work.parts > 1 or not merges_dq)
        partial_dq = q.new_empty(capacity, group, dim) if merges_dq else None
        grads = QueryGrads(
            dout, softmax_delta(rows_of(upstream.out), dout), None if merges_dq else rows_of(dq), partial_dq
        )

    for step in plan.steps(stream, capacity):
        if not isinstance(step, Merge):
            keys, launch = step
            recompute(launch, work.heads, size, queries, keys, lse, scale, grads, teacher)
            if index is not None and student_lse is not None and teacher is not None:
                learn(launch, index, student_lse, teacher)
        elif merges_dq and isinstance(plan, SparsePlan):
            merge_partials(plan, step, group, partial_dq, None, dq, None, accumulate=work.parts > 1)
    return dq
