"""Triton kernels for the steps between a layer's matmuls. They take contiguous tensors.

They compute in float32 and round once. None is compiled again for another number of tokens.
"""

import importlib.util
from functools import cache
from typing import Any

import torch
from torch import Tensor

FP8_ALIGNMENT = 16  # of the sizes that the tensor cores take


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_kernels(x: Tensor) -> bool:
    """Otherwise a step runs as its definition in torch, which `torch.compile` can also fuse."""
    return x.is_cuda and x.itemsize <= 4 and not torch.compiler.is_compiling() and _has_triton()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, **constants: Any) -> None:
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *others, **constants)
