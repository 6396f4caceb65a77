from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from msa_dist.kernels.backend import IndexLoss, Keys, Work
from msa_dist.kernels.cute import backward, forward, index_loss, select, shared_forward
from msa_dist.kernels.cute_coverage import cute_objection, shares_tiles
from msa_dist.kernels.geometry import compute_capability
from msa_dist.kernels.triton import TritonBackend, passes
from msa_dist.kernels.triton.passes import Kernel, Result, TaskPlan
from msa_dist.kernels.triton.shared_tiles import SharingPlan


@dataclass(frozen=True)
class CuteBackend(TritonBackend):
    """For a shape outside these kernels it takes Triton's, or raises if `strict`."""

    strict: bool

    def check(self, name: str, tensor: Tensor) -> None:
        super().check(name, tensor)
        if not tensor.is_cuda or compute_capability(tensor.device) != (9, 0):
            raise ValueError(
                f"{name} is not on an H100 or H200, which backend='cute' needs; use backend='auto'"
            )
        self._covers(**{"index_dim" if name.startswith("index") else "head_dim": tensor.shape[-1]})

    def _covers(self, **sizes: int) -> bool:
        objection = cute_objection(**sizes)
        if objection and self.strict:
            raise ValueError(f"{objection}; use backend='auto' or 'triton'")
        return objection is None

    def plan(self, work: Work) -> TaskPlan:
        group, block_size = work.heads.group, work.queries.documents.block_size
        if work.indices is not None and shares_tiles(group, block_size, work.parts > 1):
            return SharingPlan(work, work.indices, shared_forward.tile_queries(group))
        return super().plan(work)

    def forward(self, plan: TaskPlan, q: Tensor, stream: Iterable[Keys], scale: float) -> Result:
        if not isinstance(plan, SharingPlan) or q.shape[2] not in shared_forward.HEAD_SIZES:
            return super().forward(plan, q, stream, scale)
        kernel, _ = self.attention_kernels(plan.work, q)
        with torch.cuda.device_of(q):
            problem = passes.problem_of(plan.work, q, scale)
            begun = q.new_empty(q.shape), passes.empty_lse(q)
            stream = passes.after(lambda keys: shared_forward.attend(plan, problem, *begun, keys), stream)
            return passes.sparse_forward(kernel, plan.sharing.rest, problem, stream, begun)

    def select_kernel(self, block_size: int, dim: int, topk: int) -> Kernel:
        if self._covers(topk=topk, block_size=block_size, index_dim=dim):
            return Kernel(select.select)
        return super().select_kernel(block_size, dim, topk)

    def attention_kernels(self, work: Work, q: Tensor) -> tuple[Kernel, Kernel]:
        block_size = work.queries.documents.block_size
        if self._covers(group=work.heads.group, block_size=block_size, head_dim=q.shape[2]):
            gradients = Kernel(backward.recompute, interleaved=True, adds_scaled=True)
            return Kernel(forward.partial_attention, interleaved=True), gradients
        return super().attention_kernels(work, q)

    def index_kernel(self, work: Work, index: IndexLoss) -> Kernel:
        # Elsewhere the gradient needs atomics or float32 partials, or there is none to make.
        sparse_bfloat16 = work.indices is not None and index.index_q.dtype == torch.bfloat16
        fits = self._covers(block_size=work.queries.documents.block_size, index_dim=index.index_q.shape[2])
        if sparse_bfloat16 and fits and index.grads is not None:
            return Kernel(index_loss.learn, interleaved=True, adds_scaled=True)
        return super().index_kernel(work, index)
