"""Small functions that `torch.compile` turns into kernels, once for any number of tokens.

They run inside our own autograd functions and see plain tensors, never a module. So ZeRO-3's and FSDP's hooks
break no graph, and nothing about a layer, a packing or a phase is a compile key.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Each width, dtype and direction is a variant, and torch's default of 8 is meant for whole models.
_MOST_VARIANTS = 1024


@functools.cache
def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def run_compiled(function: Callable[..., Any], by_token: tuple[Tensor, ...], *others: Any) -> Any:
    """`function(*by_token, *others)`, without gradients. The first axis of `by_token` may have any length."""
    if torch.compiler.is_compiling() or not len(by_token[0]):
        return function(*by_token, *others)
    arguments = [x.detach() if isinstance(x, Tensor) else x for x in (*by_token, *others)]
    for tensor in arguments[: len(by_token)]:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    limits = torch._dynamo.config.patch(
        recompile_limit=_MOST_VARIANTS, accumulated_recompile_limit=_MOST_VARIANTS
    )
    with limits, torch.no_grad(), torch.autocast(by_token[0].device.type, enabled=False):
        return _kernel(function)(*arguments)
