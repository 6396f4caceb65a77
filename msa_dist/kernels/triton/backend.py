"""Chooses the kernel for each stage. A subclass replaces those that it has faster ones for."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from msa_dist.kernels.backend import IndexLoss, Keys, SelectionRule, Upstream, Work
from msa_dist.kernels.geometry import Placement, compute_capability
from msa_dist.kernels.triton import passes, tuning
from msa_dist.kernels.triton.candidates import select_scouted, unscouted
from msa_dist.kernels.triton.decode_attend import attend_to_cache
from msa_dist.kernels.triton.decode_select import select_from_cache
from msa_dist.kernels.triton.dense_plan import DensePlan
from msa_dist.kernels.triton.gradients import recompute
from msa_dist.kernels.triton.index_loss import learn
from msa_dist.kernels.triton.passes import Kernel, Result, TaskPlan
from msa_dist.kernels.triton.select import prepare_inputs, select
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.kernels.triton.sparse_plan import SparsePlan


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
        elif (capability := compute_capability(tensor.device)) < (8, 0):
            raise ValueError(
                f"{name} is on a {torch.cuda.get_device_name(tensor.device)}; the GPU kernels need compute "
                "capability 8.0 or later. backend='torch' runs anywhere, slowly"
            )
        elif tensor.shape[-1] > 128 and capability not in tuning.LARGE_SHARED_MEMORY:
            raise ValueError(
                f"{name} has heads of size {tensor.shape[-1]}, and this GPU's shared memory holds at most "
                "128: use an A100, H100 or B200, or backend='torch', which is slow"
            )

    def select(
        self, index_q: Tensor, queries: Placement, index_k: Tensor, keys: Placement, rule: SelectionRule
    ) -> Tensor:
        kernel = self.select_kernel(queries.documents.block_size, index_q.shape[2], rule.topk)
        indices = torch.full((*index_q.shape[:2], rule.topk), -1, dtype=torch.int32, device=index_q.device)
        with torch.cuda.device_of(index_q):
            inputs = prepare_inputs(index_q, index_k, keys, rule.fp8)
            if rule.candidates:
                select_scouted(index_q, inputs, queries, rule, indices)
                queries = queries.derived(unscouted, rule)
            kernel.run(inputs, queries, rule.local_blocks, indices)
        return indices

    def plan(self, work: Work) -> TaskPlan:
        return DensePlan(work) if work.indices is None else SparsePlan(work, work.indices)

    def index_grad_dtype(self, plan: TaskPlan, dtype: torch.dtype) -> torch.dtype:
        """A sparse plan in one part writes each row once."""
        return dtype if isinstance(plan, SparsePlan) and plan.work.parts == 1 else torch.float32

    def forward(self, plan: TaskPlan, q: Tensor, stream: Iterable[Keys], scale: float) -> Result:
        # Also for a dense plan, so that a backend refuses a shape now rather than in the backward.
        kernel, _ = self.attention_kernels(plan.work, q)
        with torch.cuda.device_of(q):
            problem = passes.problem_of(plan.work, q, scale)
            if isinstance(plan, DensePlan):
                return passes.dense_forward(plan, problem, stream)
            return passes.sparse_forward(kernel, plan, problem, stream)

    def backward(
        self,
        plan: TaskPlan,
        q: Tensor,
        lse: Tensor,
        stream: Iterable[Keys],
        scale: float,
        upstream: Upstream | None,
        index: IndexLoss | None,
    ) -> Tensor | None:
        kernels = (
            Kernel(recompute) if upstream is None else self.attention_kernels(plan.work, q)[1],
            Kernel(learn) if index is None else self.index_kernel(plan.work, index),
        )
        with torch.cuda.device_of(q):
            problem = passes.problem_of(plan.work, q, scale)
            return passes.backward(kernels, plan, problem, lse, stream, upstream, index)

    decode_select = staticmethod(select_from_cache)
    decode_attend = staticmethod(attend_to_cache)

    def select_kernel(self, block_size: int, dim: int, topk: int) -> Kernel:
        return Kernel(select)

    def attention_kernels(self, work: Work, q: Tensor) -> tuple[Kernel, Kernel]:
        """The sparse forward, and the backward."""
        return Kernel(partial_attention), Kernel(recompute)

    def index_kernel(self, work: Work, index: IndexLoss) -> Kernel:
        return Kernel(learn)
