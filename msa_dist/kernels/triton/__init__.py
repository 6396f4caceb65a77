"""The Triton backend: the default on a GPU."""

import torch
from torch import Tensor

from msa_dist.kernels.triton.passes import backward, forward, plan
from msa_dist.kernels.triton.select import select
from msa_dist.kernels.triton.tuning import INTERPRETED

__all__ = ["backward", "check", "forward", "plan", "select"]


def check(name: str, tensor: Tensor) -> None:
    if INTERPRETED:
        if tensor.dtype not in (torch.float16, torch.float32):
            raise TypeError(f"{name} is {tensor.dtype}; Triton's interpreter needs float16 or float32")
    elif not tensor.is_cuda:
        raise ValueError(
            f"{name} is on {tensor.device}; backend='triton' needs a GPU, so use backend='torch'"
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
