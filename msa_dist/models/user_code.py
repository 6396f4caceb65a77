"""Tells the hooks, patches and classes that a user has put into a model from its family's own code."""

from functools import partial
from typing import Any

from torch import nn

from msa_dist.models.overrides import Override
from msa_dist.torch_internals import has_hooks, input_hooks, is_compiled, output_hooks

# Their modules write nothing behind torch's back.
_LIBRARIES = {"deepspeed", "msa_dist", "peft", "torch", "torchao", "transformers"}
# The hooks from these files gather weights, count or record, and change no activation.
_HARMLESS_HOOKS = (
    "deepspeed.runtime.",
    "msa_dist.",
    "peft.peft_model",
    "peft.utils.other",
    "torch.distributed._composable.",
    "torch.distributed._tools.",
    "torch.distributed.fsdp.",
    "torch.nn.utils.",
    "torch.utils.module_tracker",
    "transformers.modeling_utils",
    "transformers.utils.",
    "trl.models.activation_offloading",
)


def _file_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    return str(getattr(code, "__module__", ""))


def package_of(code: Any) -> str:
    return _file_of(code).partition(".")[0]


def is_patched(module: nn.Module) -> bool:
    """Whether the user has put a forward on it. Hub kernels and `torch.compile` do not count."""
    forward = vars(module).get("forward")
    while isinstance(forward, Override):
        forward = forward.found
    return forward is not None and "_kernel_repo" not in vars(module) and not is_compiled(module)


def is_hooked(module: nn.Module, *, inputs: bool = True) -> bool:
    """Whether a hook of the user's sees its output, or its input too."""
    if not has_hooks(module):
        return False
    hooks = output_hooks(module) + (input_hooks(module) if inputs else [])
    return not all(_file_of(hook).startswith(_HARMLESS_HOOKS) for hook in hooks)


def is_users_class(module: nn.Module, family: str = "transformers") -> bool:
    """Whether its class's forward is from neither a known library nor the package `family`."""
    package = package_of(getattr(type(module), "forward", None))  # a scripted module's class shows none
    return package != family and package not in _LIBRARIES
