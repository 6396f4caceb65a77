"""Results that a checkpointed function keeps from its forward, so that it need not compute them again.

torch's selective checkpointing does this in a dispatch mode, which runs Python for every operator. It also
cannot hold a result on the host, or serve more than one recomputation.
"""

import enum
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from msa_dist.memory.state import RandomState
from msa_dist.memory.storage import Storage, Stored
from msa_dist.scope import setting


class Run(enum.Enum):
    """Why a checkpointed function is running."""

    FORWARD = enum.auto()
    FOR_OUTPUT = enum.auto()  # a later layer's input was not stored
    FOR_BACKWARD = enum.auto()


class KeptResult:
    """The tensors of one call. They serve one backward; a second through the same graph computes them.

    Attributes:
        transfers: What attention's recomputation has started to fetch for its backward.
    """

    def __init__(self, storage: Storage) -> None:
        self.run, self._storage = Run.FORWARD, storage
        self.transfers: Any = None
        self._tensors: list[Stored | None] = []
        self._random: RandomState | None = None

    @property
    def precedes_backward(self) -> bool:
        return self.run is Run.FOR_BACKWARD

    @property
    def stored(self) -> list[Stored]:
        return [tensor for tensor in self._tensors if tensor is not None]

    def get(
        self, compute: Callable[[], Sequence[Tensor | None]], draws_on: torch.device | None = None
    ) -> Sequence[Any]:
        """What `compute` returns. `draws_on` is the device whose random numbers it may use up."""
        if self.run is Run.FORWARD:
            values = compute()
            self._tensors = [None if value is None else self._storage(value) for value in values]
            self._random = None if draws_on is None else RandomState(draws_on)
            return values
        usable = self._tensors and all(tensor.is_intact() for tensor in self.stored)
        values = [None if x is None else x.take() for x in self._tensors] if usable else compute()
        if self._random is not None:
            self._random.restore()
        if self.precedes_backward:
            self._tensors = []
        return values


class Checkpoint:
    """One call of a checkpointed function, through all its runs.

    Args:
        keeps: Where to store the results of each key that is kept at all.
        segment: The same object for consecutive layers of which only the first has its input stored.
            None if all have.
        offloads: Whether a segment moves selections to the host.
    """

    def __init__(
        self, keeps: Mapping[Hashable, Storage], segment: object = None, offloads: bool = False
    ) -> None:
        self.keeps, self.segment, self.offloads = keeps, segment, offloads
        self.run = Run.FORWARD
        self._results: dict[Hashable, KeptResult] = {}
        self._calls: Counter[Hashable] = Counter()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Give this to torch's `checkpoint`, which calls it once in the forward and once in each backward."""
        self._calls.clear()
        try:
            with setting(current_checkpoint, self):
                return function(*args)
        finally:
            if self.run is Run.FORWARD:
                for tensor in self.stored():
                    tensor.release_original()
            self.run = Run.FOR_BACKWARD

    def stored(self) -> list[Stored]:
        return [tensor for result in self._results.values() for tensor in result.stored]

    def result(self, key: Hashable) -> KeptResult | None:
        if key not in self.keeps:
            return None
        self._calls[key] += 1
        result = self._results.setdefault((key, self._calls[key]), KeptResult(self.keeps[key]))
        result.run = self.run
        return result


# Not an argument, since the family's code stands between a layer and the modules inside it.
current_checkpoint: ContextVar[Checkpoint | None] = ContextVar("msa_checkpoint", default=None)


def kept_result(key: Hashable) -> KeptResult | None:
    """None unless this runs inside a checkpointed function that keeps this key's results."""
    checkpoint = current_checkpoint.get()
    return None if checkpoint is None else checkpoint.result(key)


def current_segment() -> object:
    checkpoint = current_checkpoint.get()
    return None if checkpoint is None else checkpoint.segment


class Computed(torch.autograd.Function):
    """The result of `compute()`, whose gradient goes to `place`.

    Recomputation stops when the last tensor is saved, and an autograd function saves after it has computed.
    Where the node behind `place` does the saving, a layer's last computation is therefore skipped.
    """

    @staticmethod
    def forward(ctx: Any, place: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
