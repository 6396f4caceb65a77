"""A faster forward for a module, which steps aside when the user changes what it stands for."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Self

from torch import nn

from msa_dist.models.user_code import is_hooked, is_patched

# Attributes that start so change by themselves, as ZeRO-3's counters do.
_NOT_SETTINGS = ("_", "applied_pre_backward", "ds_", "indexer", "training")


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


class Kernel:
    """A function that a probe has found to compute what the module's own forward does.

    Args:
        function: Takes the module first.
        bypassed: Children that it skips or calls with other tensors, so that no hook may be on them.
        functions: Those of the class's file that it replaces.
    """

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        bypassed: Sequence[str] = (),
        functions: Sequence[str] = (),
    ) -> None:
        self.function, self._definition = function, Definition(module, functions)
        self._bypassed = {name: Definition(getattr(module, name)) for name in bypassed}

    def stands_for(self, module: nn.Module) -> bool:
        for name, definition in self._bypassed.items():
            if (child := module._modules.get(name)) is None or not definition.describes(child):
                return False
            if any(is_patched(part) or is_hooked(part) for part in child.modules()):
                return False
        return self._definition.describes(module)
