from dataclasses import dataclass

import torch
from torch import Tensor

from msa_dist.kernels.backend import IndexLoss, Work
from msa_dist.kernels.cute import backward, forward, index_loss, select
from msa_dist.kernels.cute.pipeline import BLOCK, DIM
from msa_dist.kernels.triton import TritonBackend
from msa_dist.kernels.triton.passes import Kernel

# Fewer heads would need more registers for the teacher than the backward has left.
_GROUPS = range(3, 65)


@dataclass(frozen=True)
class CuteBackend(TritonBackend):
    """For a shape outside these kernels it takes Triton's, or raises if `strict`."""

    strict: bool

    def check(self, name: str, tensor: Tensor) -> None:
        super().check(name, tensor)
        if not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device) != (9, 0):
            raise ValueError(
                f"{name} is not on an H100 or H200, which backend='cute' needs; use backend='auto'"
            )
        self._covers(tensor.shape[-1] == DIM, f"{name} has head size {tensor.shape[-1]}", f"{DIM}")

    def _covers(self, covered: bool, found: str, needed: str) -> bool:
        if self.strict and not covered:
            raise ValueError(f"{found}, but backend='cute' needs {needed}; use backend='auto' or 'triton'")
        return covered

    def _covers_blocks(self, block_size: int) -> bool:
        return self._covers(block_size == BLOCK, f"block_size is {block_size}", f"{BLOCK}")

    def select_kernel(self, block_size: int, dim: int, topk: int) -> Kernel:
        fits = self._covers(topk <= select.MAX_TOPK, f"topk is {topk}", f"at most {select.MAX_TOPK}")
        if self._covers_blocks(block_size) and fits and dim == DIM:
            return Kernel(select.select)
        return super().select_kernel(block_size, dim, topk)

    def attention_kernels(self, work: Work, q: Tensor) -> tuple[Kernel, Kernel]:
        group = work.heads.group
        fits = self._covers(group in _GROUPS, f"q has {group} heads for each index head", "3 to 64")
        if self._covers_blocks(work.queries.documents.block_size) and fits and q.shape[2] == DIM:
            return Kernel(forward.partial_attention, interleaved=True), Kernel(
                backward.recompute, interleaved=True
            )
        return super().attention_kernels(work, q)

    def index_kernel(self, work: Work, index: IndexLoss) -> Kernel:
        # Elsewhere the gradient needs atomics or float32 partials, or there is none to make.
        sparse_bfloat16 = work.indices is not None and index.index_q.dtype == torch.bfloat16
        fits = work.queries.documents.block_size == BLOCK and index.index_q.shape[2] == DIM
        if sparse_bfloat16 and fits and index.grads is not None:
            return Kernel(index_loss.learn, interleaved=True)
        return super().index_kernel(work, index)
