"""The `forward` that a conversion puts on a module."""

import enum
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from msa_dist.nn.user_code import Definition, is_hooked
from msa_dist.torch_internals import is_compiled

Wrapper = Callable[..., Any]  # takes the module, the forward that it wraps, and that one's arguments


class Change(enum.IntEnum):
    """Why a forward is wrapped. On one module, a later change stands around an earlier one."""

    EXACT_ROPE = enum.auto()
    SPREAD_EXPERTS = enum.auto()
    TILES = enum.auto()
    ROUTER_LOSS = enum.auto()
    MIXER = enum.auto()
    VISION_TOWER = enum.auto()
    CHUNKED_HEAD = enum.auto()
    BACKBONE = enum.auto()
    LANGUAGE_MODEL = enum.auto()
    TRL_HEAD = enum.auto()


class FastForward:
    """A function that a probe has found to compute what the module's own forward does.

    It steps aside when the user changes what it stands for.

    Args:
        function: Takes the module first.
        bypassed: Children that it skips or calls with other tensors, so that no hook may be on them.
        functions: Those of the class's file that it replaces.
    """

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        bypassed: Sequence[str],
        functions: Sequence[str],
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
    2. `fast`, while it stands for the class's forward;
    3. the class's forward.

    Hooks would not do, since they cannot replace a computation, and peft calls `forward` directly.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.found: Callable[..., Any] | None = vars(module).get("forward")
        self.fast: FastForward | None = None
        self.wrappers: dict[Change, Wrapper] = {}
        self.keywords: Sequence[str] = ()  # that the wrappers take

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self.module, self.found
        if forward is None:
            forward = partial(self.fast_function() or type(module).forward, module)
        for wrapper in self.wrappers.values():
            forward = partial(wrapper, module, forward)
        return forward(*args, **kwargs)

    def fast_function(self) -> Callable[..., Any] | None:
        fast = self.fast if self.found is None else None
        return fast.function if fast is not None and fast.stands_for(self.module) else None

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


def fast_function_of(module: nn.Module) -> Any:
    """The function of its `FastForward`, if that is what runs now. Else None."""
    override = override_of(module)
    return None if override is None else override.fast_function()


def is_wrapped(module: nn.Module, change: Change) -> bool:
    override = override_of(module)
    return override is not None and change in override.wrappers


def is_patched(module: nn.Module) -> bool:
    """Whether the user has put a forward on it. Hub kernels and `torch.compile` do not count."""
    forward = vars(module).get("forward")
    while isinstance(forward, Override):
        forward = forward.found
    return forward is not None and "_kernel_repo" not in vars(module) and not is_compiled(module)
