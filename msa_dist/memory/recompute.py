"""Checkpoints a stack of layers: stores some of their inputs, and runs them again in the backward."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from msa_dist.memory.kept import Checkpoint, Run
from msa_dist.memory.state import RandomState
from msa_dist.memory.storage import OnDevice, OnHost, Storage, Stored
from msa_dist.op.tracing import profiled


@dataclass(frozen=True)
class Recomputation:
    """The arguments of `recompute_layers`."""

    offload: bool
    input_every: int
    keep_gib: float
    keep_host_gib: float

    def __post_init__(self) -> None:
        if type(self.input_every) is not int or self.input_every < 1:
            raise ValueError(f"input_every is {self.input_every!r}; it must be a positive integer")
        for name in ("keep_gib", "keep_host_gib"):
            gib = getattr(self, name)
            if isinstance(gib, bool) or not isinstance(gib, int | float) or not 0 <= gib <= math.inf:
                raise ValueError(f"{name} is {gib!r}; it must be a number of GiB, 0 or more")

    @property
    def keeps_or_skips(self) -> bool:
        """Whether it does more than store every input and recompute everything."""
        return bool(self.keep_gib or self.keep_host_gib or self.input_every > 1)

    @property
    def input_storage(self) -> Storage:
        return OnHost if self.offload else OnDevice


def _identity(tensor: Tensor) -> Hashable:
    """The same for the aliases that hooks on a module make of its input or output."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class _LayerCall:
    """One layer's call in one forward pass. It lives as long as its part of the graph."""

    def __init__(
        self, function: Callable[..., Any], others: tuple[Any, ...], checkpoint: Checkpoint, storage: Storage
    ) -> None:
        self._function, self._others, self.checkpoint, self._storage = function, others, checkpoint, storage
        self.input: Stored | None = None
        self.input_from: _LayerCall | None = None  # the layer to run again, if the input is not stored
        self.previous: weakref.ref[_LayerCall] | None = None

    def forward(self, hidden: Tensor) -> Any:
        run = partial(
            torch.utils.checkpoint.checkpoint, self._run, hidden, *self._others, use_reentrant=False
        )
        if self.checkpoint.segment is not None:
            device = hidden.device.type
            self._device, self._random = hidden.device, RandomState(hidden.device)
            self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            self._input_trains = hidden.requires_grad
        elif self._storage is OnDevice:
            return run()
        if self.input_from is None:
            self.input = self._storage(hidden)
        identity = _identity(hidden)  # the graph keeps the hooks, which therefore must not hold `hidden`
        with saved_tensors_hooks(
            lambda saved: None if _identity(saved) == identity else saved.detach(),
            lambda saved: self._take_input() if saved is None else saved,
        ):
            try:
                return run()
            finally:
                if self.input is not None:
                    self.input.release_original()

    def _run(self, *args: Any) -> Any:
        if self.checkpoint.run is Run.FORWARD:
            return self.checkpoint.call(self._function, *args)
        previous, wanted = None if self.previous is None else self.previous(), self.checkpoint.stored()
        # Inside a segment the device is short of memory, so the next layer's tensors do not come early.
        if previous is not None and self.input_from is None and previous.input_from is None:
            wanted += filter(None, (previous.input, *previous.checkpoint.stored()))
        for tensor in wanted:
            tensor.prefetch()
        with profiled("recompute"):
            return self.checkpoint.call(self._function, *args)

    def _take_input(self) -> Tensor:
        if self.input is None:
            return self._recompute_input()
        if not self.input.is_intact():
            raise RuntimeError("a layer's input was changed in place, so the layer cannot be recomputed")
        hidden = self.input.take()
        if self.input_from is not None:
            self.input = None
        return hidden

    @profiled("recompute inputs")
    def _recompute_input(self) -> Tensor:
        """Runs the layers from the last stored input, and stores those on the way for their own backward."""
        assert self.input_from is not None
        chain = [self.input_from]
        while chain[0].input is None and chain[0].input_from is not None:
            chain.insert(0, chain[0].input_from)
        hidden = chain[0]._take_input()
        for layer in chain:
            layer.input = layer.input or layer._storage(hidden)
            hidden = layer._recompute_output(hidden)
            layer.input.release_original()
        return hidden

    def _recompute_output(self, hidden: Tensor) -> Tensor:
        """With gradients on, so that the same kernels run as in the forward, but without saving anything."""
        on_gpu = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(on_gpu), torch.autocast(*self._autocast), torch.enable_grad():
            self._random.restore()
            self.checkpoint.run, hidden = Run.FOR_OUTPUT, hidden.detach().requires_grad_(self._input_trains)
            with saved_tensors_hooks(lambda _: None, lambda _: hidden.new_empty(0)):
                return _hidden_of(self.checkpoint.call(self._function, hidden, *self._others)).detach()


class CheckpointedLayers:
    """The layers of one forward pass. `keeps` says where each result that is kept waits."""

    def __init__(self, settings: Recomputation, keeps: Mapping[Hashable, Storage]) -> None:
        self._settings, self._keeps = settings, keeps
        self._last: _LayerCall | None = None
        self._last_output: OnDevice | None = None
        self._count = 0

    def _continues_segment(self, hidden: Tensor) -> bool:
        """Not where the family changes the hidden state between two layers."""
        output = self._last_output
        return output is not None and output.is_intact() and _identity(output.take()) == _identity(hidden)

    def run(self, function: Callable[..., Any], hidden: Tensor, *others: Any, alone: bool) -> Any:
        """Runs the next layer. One that is `alone` shares no segment with its neighbours."""
        settings = self._settings
        input_from = self._last if not alone and self._continues_segment(hidden) else None
        segment = object() if input_from is None else input_from.checkpoint.segment
        checkpoint = Checkpoint(self._keeps, segment if settings.input_every > 1 else None, settings.offload)
        layer = _LayerCall(function, others, checkpoint, settings.input_storage)
        layer.input_from, layer.previous = input_from, None if self._last is None else weakref.ref(self._last)
        self._last, self._last_output, self._count = layer, None, self._count + 1
        output = layer.forward(hidden)
        if self._count % settings.input_every and not alone:
            self._last_output = OnDevice(_hidden_of(output))
        return output
