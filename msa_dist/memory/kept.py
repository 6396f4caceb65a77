"""Results of a checkpointed function's first run, which its recomputation takes and need not make."""

import enum
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from torch import Tensor

Value = TypeVar("Value")


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


class Run(enum.Enum):
    FIRST = enum.auto()
    PASSING = enum.auto()  # only for its output, which a later layer's recomputation starts from
    FOR_BACKWARD = enum.auto()


class Held(Protocol):
    """A tensor that waits for the backward."""

    def settle(self) -> None:
        """Ends the forward's part: from here on the original may be freed."""

    def is_intact(self) -> bool:
        """False if the model went on to change the original in place."""

    def prefetch(self) -> None: ...

    def take(self) -> Tensor: ...


Hold = Callable[[Tensor], Held]


class OnDevice:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def settle(self) -> None:
        pass

    prefetch = settle

    def is_intact(self) -> bool:
        return self._tensor._version == self._version

    def take(self) -> Tensor:
        return self._tensor.detach()


class Slot:
    """The results of one call. They serve one backward; a second through the same graph computes them."""

    def __init__(self, hold: Hold) -> None:
        self.run = Run.FIRST
        self.note: Any = None  # for whatever else the caller must pass from one run to another
        self._hold = hold
        self._held: list[Held | None] = []

    @property
    def held(self) -> list[Held]:
        return [held for held in self._held if held is not None]

    def result(self, compute: Callable[[], Sequence[Tensor | None]]) -> Sequence[Any]:
        if self.run is Run.FIRST:
            values = compute()
            self._held = [None if value is None else self._hold(value) for value in values]
            return values
        usable = self._held and all(held.is_intact() for held in self.held)
        values = [None if held is None else held.take() for held in self._held] if usable else compute()
        if self.run is Run.FOR_BACKWARD:
            self._held = []
        return values


class Tape:
    """Belongs to one call of a checkpointed function.

    Args:
        kept: How to hold the results of each key that is kept at all.
        stretch: The same for consecutive layers of which only the first has its input held; None if
            all have.
        offload: How a stretch holds selections off the device, if it does.
    """

    def __init__(
        self, kept: Mapping[Hashable, Hold], stretch: object = None, offload: Hold | None = None
    ) -> None:
        self.kept, self.stretch, self.offload = kept, stretch, offload
        self.run = Run.FIRST
        self._slots: dict[Hashable, Slot] = {}
        self._calls: Counter[Hashable] = Counter()

    def play(self, function: Callable[..., Value], *args: Any, passing: bool = False) -> Value:
        """Give this to `checkpoint`, which calls it once in the forward and once in each backward."""
        if passing:
            self.run = Run.PASSING
        self._calls.clear()
        try:
            with setting(current_tape, self):
                return function(*args)
        finally:
            if self.run is Run.FIRST:
                for held in self.held():
                    held.settle()
            self.run = Run.FOR_BACKWARD

    def held(self) -> list[Held]:
        return [held for slot in self._slots.values() for held in slot.held]

    def slot(self, key: Hashable) -> Slot | None:
        if key not in self.kept:
            return None
        self._calls[key] += 1
        slot = self._slots.setdefault((key, self._calls[key]), Slot(self.kept[key]))
        slot.run = self.run
        return slot


current_tape: ContextVar[Tape | None] = ContextVar("msa_tape", default=None)


def slot_for(key: Hashable) -> Slot | None:
    """None unless this runs inside a checkpointed function that keeps this key's results."""
    tape = current_tape.get()
    return None if tape is None else tape.slot(key)


def current_stretch() -> object:
    tape = current_tape.get()
    return None if tape is None else tape.stretch
