"""Runs a converted model's layers again in the backward, apart from the results that a budget keeps."""

import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from msa_dist.memory.budget import Result, choose
from msa_dist.memory.checkpoint import Held, Hold, OnDevice, Run, Tape, setting
from msa_dist.memory.random_state import RandomState
from msa_dist.memory.storage import OnHost
from msa_dist.models.conversion import converted_backbone, decoder_layers
from msa_dist.models.convert import fp8 as linears
from msa_dist.op.tracing import stage, untraced


@dataclass(frozen=True)
class Recomputation:
    offload: bool
    input_every: int
    keep_gib: float
    keep_host_gib: float


def recompute_layers(
    model: nn.Module,
    *,
    offload: bool = False,
    input_every: int = 1,
    keep_gib: float = 0.0,
    keep_host_gib: float = 0.0,
) -> None:
    """Holds each layer's input and selection, and runs the layer again in the backward.

    Args:
        offload: Holds the inputs in host memory; with `input_every`, the selections of single layers too.
        input_every: Holds only every n-th layer's input. The others cost one more forward.
        keep_gib: Device memory, for each forward pass, for results that then need no recomputing:
            first attention's, then the linear layers'.
        keep_host_gib: Host memory for attention's results.
    """
    if type(input_every) is not int or input_every < 1:
        raise ValueError(f"input_every is {input_every!r}; it must be a positive integer")
    for name, gib in {"keep_gib": keep_gib, "keep_host_gib": keep_host_gib}.items():
        if isinstance(gib, bool) or not isinstance(gib, int | float) or not 0 <= gib <= math.inf:
            raise ValueError(f"{name} is {gib!r}; it must be a number of GiB, 0 or more")
    backbone = converted_backbone(model)
    if keep_gib:
        for _, name, module in linears.linear_layers(backbone):
            linears.take_over(name, module)
    # The public switch also makes embeddings require gradients, which costs a frozen backbone a backward.
    backbone._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=_checkpoint)
    backbone.msa_recomputation = Recomputation(bool(offload), input_every, keep_gib, keep_host_gib)


def keepable_results(backbone: Any, element_bytes: int) -> list[Result]:
    anatomy, layers = backbone.msa_anatomy, decoder_layers(backbone)
    # Another pipeline stage's layers are empty stand-ins.
    here = [x for x in anatomy.layers if any(layers[x.number].children())]
    results = [
        Result.of_attention(x.number, x.heads, x.head_dim, element_bytes, bool(x.window)) for x in here
    ]
    # Another library's RoPE kernel may overwrite a projection's result where torch cannot see it.
    foreign = {*anatomy.native, *(x.name for x in here if x.tables is not None and not x.plain_rope)}
    exposed = {
        x for name, attention in backbone.named_modules() if name in foreign for x in attention.modules()
    }
    for number, name, module in linears.linear_layers(backbone):
        # No gradient needs the result that closes a layer, so that is never made again.
        if module not in exposed and name.removesuffix(".base_layer") != anatomy.closing_modules[number]:
            results.append(
                Result.of_product(module, number, module.in_features, module.out_features, element_bytes)
            )
    return results


def _needed_tiled_mlps(backbone: Any) -> Iterator[nn.Module]:
    """Those whose result goes on into a norm, for which recomputation would run the tiles a third time."""
    for layer, closing in zip(decoder_layers(backbone), backbone.msa_anatomy.closing_modules, strict=True):
        for name, module in layer.named_children():
            if "msa_tiled_forward" in vars(module) and closing.partition(".")[0] != name:
                yield module


def _identity(tensor: Tensor) -> Hashable:
    """The same for the aliases that hooks on a module make of its input or output."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class _Layer:
    """One layer's call in one forward pass. It lives as long as its part of the graph."""

    def __init__(self, function: Callable[..., Any], others: tuple[Any, ...], tape: Tape, hold: Hold) -> None:
        self._function, self._others, self.tape, self._hold = function, others, tape, hold
        self.input: Held | None = None
        self.made_by: _Layer | None = None  # if the input is not held
        self.before: weakref.ref[_Layer] | None = None

    def forward(self, hidden: Tensor) -> Any:
        run = partial(checkpoint, self._play, hidden, *self._others, use_reentrant=False)
        if self.tape.stretch is not None:
            device = hidden.device.type
            self._device, self._random = hidden.device, RandomState(hidden.device)
            self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            self._input_trains = hidden.requires_grad
        elif self._hold is OnDevice:
            return run()
        if self.made_by is None:
            self.input = self._hold(hidden)
        identity = _identity(hidden)  # the graph keeps the hooks, which therefore must not hold `hidden`
        with saved_tensors_hooks(
            lambda saved: None if _identity(saved) == identity else saved.detach(),
            lambda saved: self._take_input() if saved is None else saved,
        ):
            try:
                return run()
            finally:
                if self.input is not None:
                    self.input.settle()

    def _play(self, *args: Any) -> Any:
        if self.tape.run is Run.FIRST:
            return self.tape.play(self._function, *args)
        before = None if self.before is None else self.before()
        for held in self.tape.held():
            held.prefetch()
        # Beside made inputs, an early one would be one more on a device that is short of memory.
        if before is not None and self.made_by is None and before.made_by is None:
            for held in filter(None, (before.input, *before.tape.held())):
                held.prefetch()
        with stage("recompute"):
            return self.tape.play(self._function, *args)

    def _take_input(self) -> Tensor:
        if self.input is None:
            return self._make_input()
        if not self.input.is_intact():
            raise RuntimeError("a layer's input was changed in place, so the layer cannot be recomputed")
        hidden = self.input.take()
        if self.made_by is not None:
            self.input = None
        return hidden

    @stage("recompute inputs")
    def _make_input(self) -> Tensor:
        """Runs the layers from the last held input, and holds those on the way for their own backward."""
        assert self.made_by is not None
        chain = [self.made_by]
        while chain[0].input is None and chain[0].made_by is not None:
            chain.insert(0, chain[0].made_by)
        hidden = chain[0]._take_input()
        for layer in chain:
            layer.input = layer.input or layer._hold(hidden)
            hidden = layer._pass(hidden)
            layer.input.settle()
        return hidden

    def _pass(self, hidden: Tensor) -> Tensor:
        """With gradients on, so that the same kernels run as in the forward, but without saving anything."""
        on_gpu = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(on_gpu), torch.autocast(*self._autocast), torch.enable_grad():
            self._random.restore()
            hidden = hidden.detach().requires_grad_(self._input_trains)
            with saved_tensors_hooks(lambda _: None, lambda _: hidden.new_empty(0)):
                return _hidden_of(
                    self.tape.play(self._function, hidden, *self._others, passing=True)
                ).detach()


class _RecomputedPass:
    def __init__(self, backbone: Any, settings: Recomputation) -> None:
        self._backbone, self._settings = backbone, settings
        self._hold: Hold = OnHost if settings.offload else OnDevice
        self._kept: dict[Hashable, Hold] | None = None
        self._last: _Layer | None = None
        self._last_output: OnDevice | None = None
        self._layers = 0

    def _choose(self, hidden: Tensor) -> dict[Hashable, Hold]:
        settings, device = self._settings, hidden.device.type
        kept: dict[Hashable, Hold] = {}
        if settings.input_every == 1:
            kept |= dict.fromkeys(_needed_tiled_mlps(self._backbone), self._hold)
        if settings.keep_gib or settings.keep_host_gib:
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
            results = keepable_results(self._backbone, dtype.itemsize)
            chosen = choose(results, hidden.shape[:-1].numel(), settings.keep_gib, settings.keep_host_gib)
            kept |= {result.key: OnDevice for result in chosen.on_device}
            kept |= {result.key: OnHost for result in chosen.on_host}
        return kept

    def _continues_stretch(self, hidden: Tensor) -> bool:
        """Not where the family changes the hidden state between two layers."""
        output = self._last_output
        if self._layers % self._settings.input_every == 0 or output is None:
            return False
        return output.is_intact() and _identity(output.take()) == _identity(hidden)

    def run_layer(self, function: Callable[..., Any], hidden: Tensor, *others: Any) -> Any:
        if self._kept is None:
            self._kept = self._choose(hidden)
        made_by = self._last if self._continues_stretch(hidden) else None
        stretch = object() if made_by is None else made_by.tape.stretch
        offload = OnHost if self._settings.offload else None
        tape = Tape(self._kept, stretch if self._settings.input_every > 1 else None, offload)
        layer = _Layer(function, others, tape, self._hold)
        layer.made_by, layer.before = made_by, None if self._last is None else weakref.ref(self._last)
        self._last, self._last_output, self._layers = layer, None, self._layers + 1
        output = layer.forward(hidden)
        if self._layers % self._settings.input_every:
            self._last_output = OnDevice(_hidden_of(output))
        return output


_current_pass: ContextVar[_RecomputedPass | None] = ContextVar("msa_recomputation", default=None)


@untraced
def _checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    if (forward_pass := _current_pass.get()) is None or not torch.is_grad_enabled():
        return checkpoint(function, *args, use_reentrant=False)
    return forward_pass.run_layer(function, *args)


@contextmanager
def recomputing(backbone: Any) -> Iterator[None]:
    """Stands around the backbone's forward."""
    settings: Recomputation | None = vars(backbone).get("msa_recomputation")
    if settings is not None:
        for layer in decoder_layers(backbone):
            if "_gradient_checkpointing_func" in vars(layer):  # `Trainer` puts torch's own in its place
                vars(layer)["_gradient_checkpointing_func"] = _checkpoint
        if settings.input_every > 1 and _has_sharded_weights(backbone):
            raise ValueError(
                "input_every runs layers out of turn, when ZeRO-3 or FSDP has not gathered their weights: "
                "leave it at 1, and spread the sequence with context parallelism instead"
            )
    with setting(_current_pass, None if settings is None else _RecomputedPass(backbone, settings)):
        yield


def _has_sharded_weights(backbone: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = () if fsdp is None else (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    layers = decoder_layers(backbone)
    partitioned = any(hasattr(weight, "ds_id") for weight in layers.parameters())
    return partitioned or any(isinstance(module, wrappers) for module in backbone.modules())
