"""Tells the hooks, patches and classes that a user has put into a model from its family's own code."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from msa_dist.models.overrides import Override
from msa_dist.torch_internals import has_hooks, input_hooks, output_hooks

# Their hooks gather weights or record outputs, and their modules write nothing behind torch's back.
_LIBRARIES = {"accelerate", "deepspeed", "msa_dist", "peft", "torch", "torchao", "transformers", "trl"}


def package_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_patched(module: nn.Module) -> bool:
    """Whether the user has put a forward on it. A hub kernel computes what the class does."""
    forward = vars(module).get("forward")
    while isinstance(forward, Override):
        forward = forward.found
    return forward is not None and "_kernel_repo" not in vars(module)


def is_hooked(module: nn.Module, *, inputs: bool = True) -> bool:
    """Whether a hook of the user's sees its output, or its input too."""
    if not has_hooks(module):
        return False
    hooks = output_hooks(module) + (input_hooks(module) if inputs else [])
    return any(package_of(hook) not in _LIBRARIES for hook in hooks)


def code_inside(root: nn.Module) -> Iterator[Any]:
    """Every forward and hook that a call of it runs."""
    for module in root.modules():
        yield from (
            type(module).forward,
            vars(module).get("forward"),
            *input_hooks(module),
            *output_hooks(module),
        )


def runs_user_code(module: nn.Module, family: str) -> bool:
    """Whether it is patched, hooked, or of a class from neither a known library nor the package `family`."""
    package = package_of(type(module).forward)
    return (package != family and package not in _LIBRARIES) or is_patched(module) or is_hooked(module)
