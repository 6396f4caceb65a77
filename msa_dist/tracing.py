"""Keeps `torch.compile` out of the op's host code, which branches on values and talks to other ranks."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing the compiler, and Triton with it, into every program."""
    disabled = torch._disable_dynamo(function)  # imports it when first called

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return run


def as_graph_value(cu_seqlens: Sequence[int] | Tensor | None) -> Tensor | None:
    """A graph passes the packing on as a tensor, and only the operators read it, so it is no compile key."""
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor):
        return cu_seqlens
    return _host_tensor(list(cu_seqlens))


@torch.library.custom_op("msa_dist::host_tensor", mutates_args=())
def _host_tensor(values: Sequence[int]) -> Tensor:
    """Opaque, so that the compiler can neither specialise on the values nor move them to the GPU."""
    return torch.tensor(values, device="cpu")


@_host_tensor.register_fake
def _(values: Sequence[int]) -> Tensor:
    return torch.empty(len(values), dtype=torch.int64, device="cpu")
