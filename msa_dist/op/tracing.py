"""What torch's tools see of the op.

`torch.compile` stays out of its host code, which branches on values and talks to other ranks.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Work lists are made on the host, so a CUDA graph would replay stale ones.
OPERATOR_TAGS = (torch.Tag.cudagraph_unsafe,)


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing the compiler, and Triton with it, into every program."""
    disabled = torch._disable_dynamo(function)  # imports it when first called

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return run


@contextmanager
def profiled(name: str) -> Iterator[None]:
    """Names a block or a function in a profiler's trace."""
    recording = torch.autograd.profiler._is_profiler_enabled  # an idle record costs as much as a launch
    with torch.profiler.record_function(f"msa: {name}") if recording else nullcontext():
        yield


def as_graph_value(cu_seqlens: Sequence[int] | Tensor | None) -> Tensor | None:
    """A copy on the host. Only the operators read it, so the packing is no compile key."""
    if cu_seqlens is None:
        return None
    return (
        _host_copy(cu_seqlens, []) if isinstance(cu_seqlens, Tensor) else _host_copy(None, list(cu_seqlens))
    )


@torch.library.custom_op("msa_dist::host_copy", mutates_args=(), tags=OPERATOR_TAGS)
def _host_copy(tensor: Tensor | None, values: Sequence[int]) -> Tensor:
    """Opaque, so that the compiler neither specialises on the values nor moves them to the GPU."""
    if tensor is None:
        return torch.tensor(values, dtype=torch.int64, device="cpu")
    return tensor.to("cpu", copy=True)


@_host_copy.register_fake
def _(tensor: Tensor | None, values: Sequence[int]) -> Tensor:
    if tensor is None:
        return torch.empty(len(values), dtype=torch.int64, device="cpu")
    return torch.empty_like(tensor, device="cpu")
