"""The `forward` that a conversion puts on a module."""

import enum
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from torch import nn

Wrapper = Callable[..., Any]  # takes the module, the forward that it wraps, and that one's arguments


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


class Replacement(Protocol):
    """`layers.kernel.Kernel`."""

    function: Callable[..., Any]

    def stands_for(self, module: nn.Module) -> bool: ...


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
        self.kernel: Replacement | None = None
        self.wrappers: dict[Change, Wrapper] = {}
        self.keywords: Sequence[str] = ()  # that the wrappers take

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self.module, self.found
        if forward is None:
            forward = partial(self.usable_kernel() or type(module).forward, module)
        for wrapper in self.wrappers.values():
            forward = partial(wrapper, module, forward)
        return forward(*args, **kwargs)

    def usable_kernel(self) -> Callable[..., Any] | None:
        usable = self.found is None and self.kernel is not None and self.kernel.stands_for(self.module)
        return self.kernel.function if self.kernel and usable else None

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
