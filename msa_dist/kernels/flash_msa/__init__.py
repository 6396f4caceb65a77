"""The published Flash-MSA kernels as a backend, for whole sequences on one device.

They compute the attention and all five gradients. Our kernels supply decoding and the index loss's value,
which they lack, and the selection, since they round the scores to 16 bits before ranking them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from msa_dist.kernels.backend import Backend, IndexLoss, Keys, Upstream, Work
from msa_dist.kernels.flash_msa import published
from msa_dist.kernels.flash_msa.limits import BLOCK_SIZE, check
from msa_dist.kernels.geometry import Placement

# The (query, head) pairs in a task of the backward, as Flash-MSA's own two functions cut them.
_SPARSE_TASK_ROWS = 128
_DENSE_TASK_ROWS = 64


class _Batch:
    """Turns a buffer's rows into `[sequences, heads, tokens, ...]` in the order of the text, and back."""

    def __init__(self, placement: Placement) -> None:
        self._rows = placement.rows
        self._order = placement.order.view(-1, int(placement.documents.lengths.max()))
        self.sequences, self.length = self._order.shape

    def gather(self, rows: Tensor) -> Tensor:
        return rows[self._order].transpose(1, 2).contiguous()

    def scatter(self, batch: Tensor, padding: float = 0) -> Tensor:
        rows = batch.new_full((self._rows, batch.shape[1], *batch.shape[3:]), padding)
        return rows.index_put_((self._order,), batch.transpose(1, 2))


class BatchPlan:
    def __init__(self, own_backend: Backend, work: Work) -> None:
        self.own_backend, self.work, self.batch = own_backend, work, _Batch(work.queries)
        self.metadata = None
        if work.indices is not None:
            with torch.cuda.device_of(work.indices):
                # It skips a slot of -1, as it does any block out of range.
                self.metadata = published.load().sparse_metadata(
                    self.batch.gather(work.indices),
                    backward_query_chunk=_SPARSE_TASK_ROWS // work.heads.group,
                )

    @cached_property
    def own_plan(self) -> Any:
        return self.own_backend.plan(self.work)

    @cached_property
    def tasks(self) -> tuple[Tensor, Tensor]:
        """The backward's work: each task's (sequence, index head, block, count), and its queries."""
        kernels, batch, heads = published.load(), self.batch, self.work.heads
        blocks = batch.length // BLOCK_SIZE
        if self.metadata is None:
            # It drops the blocks after a query's own. Its default workspace is shared, and never freed.
            every_block = torch.arange(blocks, dtype=torch.int32, device=self.work.queries.device)
            return kernels.reverse_index(
                every_block.expand(batch.sequences, heads.index_heads, batch.length, blocks),
                query_chunk=_DENSE_TASK_ROWS // heads.group,
                workspace=kernels.workspace(),
            )
        # The backward is compiled for a number of tasks. Empty ones make that the same for every selection.
        table, queries = self.metadata.task_meta, self.metadata.task_qids
        edges = BLOCK_SIZE * sum(min(block + 1, self.metadata.top_k_blocks) for block in range(blocks))
        empty = batch.sequences * heads.index_heads * (edges // queries.shape[1] + blocks) - len(table)
        return pad(table, (0, 0, 0, empty)), pad(queries, (0, 0, 0, empty), value=-1)


def forward(plan: BatchPlan, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
    (keys,), kernels, batch = stream, published.load(), plan.batch
    inputs = map(batch.gather, (q, keys.k, keys.v))
    with torch.cuda.device_of(q):
        if plan.metadata is None:
            out, lse, _ = kernels.dense_forward(*inputs, scale=scale)
        else:
            out, lse, _ = kernels.sparse_forward(*inputs, scale=scale, metadata=plan.metadata)
    return batch.scatter(out), batch.scatter(lse, padding=-torch.inf)


def backward(
    plan: BatchPlan,
    q: Tensor,
    lse: Tensor,
    stream: Iterable[Keys],
    scale: float,
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> Tensor | None:
    (keys,) = stream
    if index is not None and index.divergence is not None:
        value_only = replace(index, grads=None)
        plan.own_backend.backward(plan.own_plan, q, lse, [replace(keys, grads=None)], scale, None, value_only)
    if index is not None and index.grads is None:
        index = None
    if upstream is None and index is None:
        return None

    with torch.cuda.device_of(q):
        d_index_q, d_index_k, dq, dk, dv = _gradients(plan, q, lse, keys, scale, upstream, index)
    if index is not None and index.grads is not None:
        index.grads.d_index_q.addcmul_(plan.batch.scatter(d_index_q), index.grads.weight)
        index.grads.d_index_k.addcmul_(_Batch(index.keys).scatter(d_index_k), index.grads.weight)
    if upstream is None:
        return None
    assert keys.grads is not None
    keys.grads.dk.add_(plan.batch.scatter(dk))
    keys.grads.dv.add_(plan.batch.scatter(dv))
    return plan.batch.scatter(dq.to(q.dtype))


def _gradients(
    plan: BatchPlan,
    q: Tensor,
    lse: Tensor,
    keys: Keys,
    scale: float,
    upstream: Upstream | None,
    index: IndexLoss | None,
) -> tuple[Tensor, ...]:
    """All five in float32, the indexer's unweighted. The kernel wants every input, used or not."""
    kernels, batch = published.load(), plan.batch
    q, k, v, lse = map(batch.gather, (q, keys.k, keys.v, lse))
    if upstream is None:
        dout, delta = torch.zeros_like(q), torch.zeros_like(lse)
    else:
        dout = batch.gather(upstream.dout)
        delta = batch.gather((upstream.out.float() * upstream.dout).sum(-1))
    if index is None:
        index_heads = plan.work.heads.index_heads
        index_q, index_k, student_lse = q[:, :index_heads], k[:, :1], lse[:, :index_heads]
    else:
        index_q, index_k = batch.gather(index.index_q), _Batch(index.keys).gather(index.index_k)
        if plan.metadata is None:
            _, student_lse, _ = kernels.dense_forward(index_q, index_k, index_k, scale=scale)
        else:
            student_lse = kernels.sparse_student_lse(index_q, index_k, scale=scale, metadata=plan.metadata)
    # The kernel rounds the scaled gradient of each score to 16 bits, where a mean's 1 / tokens underflows.
    return kernels.backward(
        index_q, index_k, q, k, v, dout, lse, student_lse, delta, *plan.tasks,
        scale=scale, grad_kl_scale=float(index is not None), cast_outputs=False,
    )  # fmt: skip


@dataclass(unsafe_hash=True)  # a selection keeps its plans by backend
class FlashMsaBackend:
    own: Backend  # supplies what the published kernels lack

    def __post_init__(self) -> None:
        own = self.own
        self.check, self.plan, self.forward, self.backward = check, partial(BatchPlan, own), forward, backward
        self.select, self.decode_select, self.decode_attend = own.select, own.decode_select, own.decode_attend

    def index_grad_dtype(self, plan: object, dtype: torch.dtype) -> torch.dtype:
        return torch.float32
