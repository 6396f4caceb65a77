"""The forward and the backward as sequences of kernels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads, IndexLoss, Keys, Upstream, Work
from msa_dist.kernels.geometry import Placement
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import rows_of
from msa_dist.kernels.triton.dense_forward import dense_attention
from msa_dist.kernels.triton.dense_plan import DensePlan
from msa_dist.kernels.triton.gradients import QueryGrads, recompute, teacher_terms
from msa_dist.kernels.triton.index_loss import learn
from msa_dist.kernels.triton.merge import Partials, merge_partials
from msa_dist.kernels.triton.select import select
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.kernels.triton.sparse_plan import Merge, SparsePlan
from msa_dist.kernels.triton.statistics import pack_statistics

Plan = SparsePlan | DensePlan


class HeavyKernels(NamedTuple):
    """The two kernels that take most of a step, which another backend may replace."""

    partial_attention: Callable[..., None]
    recompute: Callable[..., None]
    interleaved: bool  # as `Partials.interleaved`


_OWN_KERNELS = HeavyKernels(partial_attention, recompute, interleaved=False)


@dataclass(frozen=True)
class TritonBackend:
    def check(self, name: str, tensor: Tensor) -> None:
        if tuning.INTERPRETED:
            if tensor.dtype not in (torch.float16, torch.float32):
                raise TypeError(f"{name} is {tensor.dtype}; Triton's interpreter needs float16 or float32")
        elif not tensor.is_cuda:
            raise ValueError(
                f"{name} is on {tensor.device}; this backend needs a GPU, so use backend='torch'"
            )
        elif tensor.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(
                f"{name} is {tensor.dtype}; the GPU kernels need bfloat16 or float16. "
                "Cast it or use autocast; backend='torch' takes any float, slowly"
            )
        elif torch.cuda.get_device_capability(tensor.device) < (8, 0):
            raise ValueError(
                f"{name} is on a {torch.cuda.get_device_name(tensor.device)}; the GPU kernels need compute "
                "capability 8.0 or later. backend='torch' runs anywhere, slowly"
            )

    def select(
        self,
        index_q: Tensor,
        queries: Placement,
        index_k: Tensor,
        keys: Placement,
        topk: int,
        local_blocks: int,
        fp8: bool,
    ) -> Tensor:
        with torch.cuda.device_of(index_q):
            return select(index_q, queries, index_k, keys, topk, local_blocks, fp8)

    def plan(self, work: Work) -> Plan:
        return DensePlan(work) if work.indices is None else SparsePlan(work, work.indices)

    def heavy_kernels(self, work: Work, q: Tensor) -> HeavyKernels:
        return _OWN_KERNELS

    def forward(self, plan: Plan, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
        out, lse = _result_like(q, accumulate=plan.work.parts > 1), _empty_lse(q)
        with torch.cuda.device_of(q):
            if isinstance(plan, SparsePlan):
                _sparse_forward(self.heavy_kernels(plan.work, q), plan, q, stream, scale, out, lse)
            else:
                _dense_forward(plan, q, stream, scale, out, lse)
        return out.to(q.dtype), lse

    def backward(
        self,
        plan: Plan,
        q: Tensor,
        lse: Tensor,
        stream: Iterable[Keys],
        scale: float,
        upstream: Upstream | None,
        index: IndexLoss | None,
    ) -> Tensor | None:
        kernels = _OWN_KERNELS if upstream is None else self.heavy_kernels(plan.work, q)
        with torch.cuda.device_of(q):
            dq = _backward(kernels, plan, q, lse, stream, scale, upstream, index)
        return None if dq is None else dq.to(q.dtype)


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)


def _result_like(q: Tensor, accumulate: bool) -> Tensor:
    return q.new_zeros(q.shape, dtype=torch.float32) if accumulate else q.new_empty(q.shape)


def _sparse_forward(
    kernels: HeavyKernels,
    plan: SparsePlan,
    q: Tensor,
    stream: Iterable[Keys],
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    work, queries = plan.work, rows_of(q)
    group, size, dim = work.heads.group, work.queries.documents.block_size, q.shape[2]
    capacity = plan.capacity(group * dim * q.itemsize)
    partials = Partials(
        q.new_empty(capacity, group, dim), lse.new_empty(capacity, group), kernels.interleaved
    )
    for step in plan.steps(stream, capacity):
        if isinstance(step, Merge):
            merge_partials(plan, step, partials, out, lse, accumulate=work.parts > 1)
        else:
            keys, launch = step
            k, v, start = rows_of(keys.k), rows_of(keys.v), keys.start.contiguous()
            kernels.partial_attention(launch, work.heads, size, queries, k, v, start, scale, partials)


def _dense_forward(
    plan: DensePlan, q: Tensor, stream: Iterable[Keys], scale: float, out: Tensor, lse: Tensor
) -> None:
    work, queries, size = plan.work, rows_of(q), plan.work.queries.documents.block_size
    if work.queries.tokens < work.queries.rows:
        out.zero_()
    for keys in stream:
        dense_attention(
            plan.visits(keys.part), work.heads, work.heads.served_by(keys.kv_heads), size, queries,
            rows_of(keys.k), rows_of(keys.v), keys.start, scale, rows_of(out), lse, accumulate=work.parts > 1,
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
        partials = Partials(None, lse.new_empty(max(1, plan.edges), 1))
        partial_attention(plan.launch(0, plan.segments, base=0), heads, size, *inputs, partials)
        merge_partials(plan, plan.merge(0, plan.segments), partials, None, lse, accumulate=False)
    else:
        dense_attention(
            plan.visits(None), heads, range(selecting), size, *inputs, None, lse, accumulate=False
        )
    return lse


def _backward(
    kernels: HeavyKernels,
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
    # Writing a query's gradient once an edge and merging beats atomics, while it has few edges.
    sparse = isinstance(plan, SparsePlan)
    capacity = plan.capacity(max(group * dim if sparse else 0, terms * size) * q.itemsize)
    sums: list[tuple[Partials, Tensor]] = []

    dq = grads = None
    if upstream is None:
        statistics = pack_statistics(lse)
    else:
        dout = rows_of(upstream.dout)
        statistics = pack_statistics(lse, rows_of(upstream.out), dout)
        dq = _result_like(q, accumulate=work.parts > 1 or not sparse)
        grads = QueryGrads(dout, rows_of(dq), None)
        if sparse:
            grads = QueryGrads(dout, None, q.new_empty(capacity, group, dim))
            sums.append((Partials(grads.partial_dq, None, kernels.interleaved), dq))

    teacher = partial_index_dq = None
    if index is not None:
        student = pack_statistics(_student_lse(plan, index))
        teacher = q.new_empty((capacity, terms, size), dtype=torch.float16 if q.itemsize == 2 else q.dtype)
        if sparse and index.grads is not None:
            # The gradient of a mean over many tokens is too small for float16.
            dtype = torch.bfloat16 if index.index_q.dtype == torch.bfloat16 else torch.float32
            partial_index_dq = q.new_empty((capacity, 1, index.index_q.shape[2]), dtype=dtype)
            sums.append((Partials(partial_index_dq, None), index.grads.d_index_q))

    for step in plan.steps(stream, capacity, ordered=torch.are_deterministic_algorithms_enabled()):
        if isinstance(step, Merge):
            assert isinstance(plan, SparsePlan)
            for partials, total in sums:
                merge_partials(plan, step, partials, total, None, accumulate=work.parts > 1)
        else:
            keys, launch = step
            kernels.recompute(launch, work.heads, size, queries, keys, statistics, scale, grads, teacher)
            if index is not None and teacher is not None:
                learn(launch, index, student, teacher, partial_index_dq)
    return dq
