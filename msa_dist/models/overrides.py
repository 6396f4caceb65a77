"""The `forward` that a conversion puts on a module, and how it tells the user's code from the family's."""

import enum
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from torch import nn

from msa_dist.torch_internals import input_hooks, output_hooks

Wrapper = Callable[..., Any]  # takes the module, the forward that it wraps, and that one's arguments

# Their hooks gather weights or record outputs, and their modules write nothing behind torch's back.
_LIBRARIES = {"accelerate", "deepspeed", "msa_dist", "peft", "torch", "torchao", "transformers", "trl"}


class Change(enum.IntEnum):
    """Why a forward is wrapped. On one module, a later change stands around an earlier one."""

    EXACT_ROPE = enum.auto()
    SPREAD_EXPERTS = enum.auto()
    TILES = enum.auto()
    ROUTER_LOSS = enum.auto()
    MIXER = enum.auto()
    CHUNKED_HEAD = enum.auto()
    BACKBONE = enum.auto()
    LANGUAGE_MODEL = enum.auto()
    TRL_HEAD = enum.auto()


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
            if type(value) in (bool, int, float, str) and name != "training" and not name.startswith("_")
        }

    def _read_code(self, cls: type[nn.Module]) -> list[Any]:
        file = vars(sys.modules[self._class.__module__])
        methods = (getattr(cls, name, None) for name in self._methods)
        return [cls.forward, *methods, *map(file.get, self._functions)]

    def has_same_code(self, module: nn.Module) -> bool:
        return self._read_code(type(module)) == self._code and vars(module).keys().isdisjoint(self._methods)

    def describes(self, module: nn.Module) -> bool:
        return self.has_same_code(module) and self._values.items() <= vars(module).items()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Not all functions can be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_code"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._code = self._read_code(self._class)


class Kernel:
    """A faster form of a module's own forward. It steps aside when the user changes what it stands for.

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


class Override:
    """A module's forward: the wrappers, in the order of their `Change`, around the first there is of

    1. `found`, the forward that someone else had put on this module;
    2. `kernel`, while it stands for the class's forward;
    3. the class's forward.

    Hooks would not do, since they cannot replace a computation, and peft calls `forward` directly.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.found: Callable[..., Any] | None = vars(module).get("forward")
        self.kernel: Kernel | None = None
        self.wrappers: dict[Change, Wrapper] = {}
        self.keywords: Sequence[str] = ()  # that the wrappers take

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self.module, self.found
        if forward is None:
            usable = self.kernel is not None and self.kernel.stands_for(module)
            forward = partial(self.kernel.function if usable else type(module).forward, module)  # type: ignore[union-attr]
        for wrapper in self.wrappers.values():
            forward = partial(wrapper, module, forward)
        return forward(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer keeps the columns that it names, and `generate` the keywords."""
        own = inspect.signature(partial(type(self.module).forward, self.module)).parameters
        ours = (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in self.keywords
        )
        parameters = [*own.values(), *(parameter for parameter in ours if parameter.name not in own)]
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def override_of(module: nn.Module | None) -> Override | None:
    """None also if the user has since put another forward on the module."""
    forward = None if module is None else vars(module).get("forward")
    return forward if isinstance(forward, Override) else None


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
