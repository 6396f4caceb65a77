"""Tells the hooks, classes and changes that a user has put into a model from its family's own code."""

import inspect
import re
import sys
from collections.abc import Sequence
from functools import partial
from types import NoneType
from typing import Any, Self

from torch import nn

from msa_dist.torch_internals import hooks_of

# Their modules write nothing behind torch's back.
_LIBRARIES = {"bitsandbytes", "deepspeed", "msa_dist", "peft", "torch", "torchao", "transformers"}
# The hooks from these files gather weights, count or record, and change no activation.
_HARMLESS_HOOKS = (
    "deepspeed.runtime.",
    "deepspeed.utils.nvtx",  # which wraps ZeRO-3's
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
# Attributes that start so change by themselves, as ZeRO-3's counters do.
_NOT_SETTINGS = ("_", "applied_pre_backward", "ds_", "indexer", "training")


def _file_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    return str(getattr(code, "__module__", ""))


def package_of(code: Any) -> str:
    return _file_of(code).partition(".")[0]


def is_hooked(module: nn.Module, *, inputs: bool = True) -> bool:
    """Whether a hook of the user's sees its output, or its input too."""
    hooks = hooks_of(module, inputs)
    return bool(hooks) and not all(_file_of(hook).startswith(_HARMLESS_HOOKS) for hook in hooks)


def is_users_class(module: nn.Module, family: str = "transformers") -> bool:
    """Whether its class's forward is from neither a known library nor the package `family`."""
    package = package_of(getattr(type(module), "forward", None))  # a scripted module's class shows none
    return package != family and package not in _LIBRARIES


class Definition:
    """What decides a module's computation, besides its weights and children, at the time of a probe.

    That is its class's forward and private methods, its plain attributes, and any `functions` of that
    class's file.
    """

    def __init__(self, module: nn.Module, functions: Sequence[str] = ()) -> None:
        self._class = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        own = {} if self._class is nn.Module else vars(self._class)
        self._methods = [name for name in own if re.match("_[a-z]", name) and inspect.isfunction(own[name])]
        self._functions = functions
        self._code = self._read_code(self._class)
        self._values = {
            name: value
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str, NoneType) and not name.startswith(_NOT_SETTINGS)
        }

    def _read_code(self, cls: type[nn.Module]) -> list[Any]:
        file = vars(sys.modules[self._class.__module__])
        methods = (getattr(cls, name, None) for name in ("forward", *self._methods))
        return [*methods, *(file.get(name) for name in self._functions)]

    def has_same_code(self, module: nn.Module) -> bool:
        pairs = zip(self._read_code(type(module)), self._code, strict=True)
        return all(now is then for now, then in pairs) and not any(
            name in vars(module) for name in self._methods
        )

    def describes(self, module: nn.Module) -> bool:
        same_values = all(getattr(module, name, None) == value for name, value in self._values.items())
        return same_values and self.has_same_code(module)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Not all functions can be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_code"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._code = self._read_code(self._class)
