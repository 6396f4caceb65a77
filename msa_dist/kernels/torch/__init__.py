"""The blockwise backend in plain torch: any device and dtype, memory linear in the length."""

import torch
from torch import Tensor

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.kernels.torch.attention import backward, forward
from msa_dist.kernels.torch.decode import decode_attend, decode_select
from msa_dist.kernels.torch.select import select
from msa_dist.kernels.torch.tiles import TilePlan as plan

__all__ = [
    "backward",
    "check",
    "decode_attend",
    "decode_select",
    "forward",
    "index_grad_dtype",
    "plan",
    "select",
]


def check(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise TypeError(f"{name} is {tensor.dtype}; it must be bfloat16, float16, float32 or float64")


def index_grad_dtype(plan: object, dtype: torch.dtype) -> torch.dtype:
    return accumulator_dtype(dtype)
