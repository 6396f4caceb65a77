"""Trades time for device memory in a converted model."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from msa_dist.integrations.transformers.conversion import converted_backbone, decoder_layers


def _tiled_forward(mlp: nn.Module, tiles: int, hidden: Tensor) -> Tensor:
    forward = partial(type(mlp).forward, mlp)
    if torch.is_grad_enabled():
        forward = partial(checkpoint, forward, use_reentrant=False)
    # `split`, unlike `tensor_split`, joins the tiles' gradients in one step.
    sizes = [(hidden.shape[1] + tile) // tiles for tile in range(tiles)]
    return torch.cat([forward(tile) for tile in hidden.split(sizes, dim=1)], dim=1)


def tile_mlp(model: nn.Module, tiles: int = 8) -> None:
    """Runs every MLP on one of `tiles` parts of the tokens at a time, and again in the backward.

    The number is fixed, not the size, because under ZeRO-3 all ranks must call a module equally often.
    """
    if type(tiles) is not int or tiles < 1:
        raise ValueError(f"tiles is {tiles!r}; it must be a positive integer")
    from msa_dist.integrations.transformers.probe import survives

    backbone = converted_backbone(model)
    stack = backbone.msa_anatomy.stack
    if not survives(backbone, lambda twin: _tile(twin.get_submodule(stack), 3)):
        raise ValueError(
            f"the MLPs of {backbone.config.model_type} cannot run in tiles, which needs a module `mlp` or "
            "`feed_forward` in each layer that turns every token into one vector by itself"
        )
    _tile(decoder_layers(model), tiles)
    backbone.msa_tiles = tiles


def _tile(layers: nn.ModuleList, tiles: int) -> None:
    for layer in layers:
        mlp: Any = layer.mlp if hasattr(layer, "mlp") else layer.feed_forward
        mlp.forward = mlp.msa_tiled_forward = partial(_tiled_forward, mlp, tiles)


class _Parked:
    """A tensor that waits in pinned host memory. Its copies run on a stream of their own."""

    def __init__(self, tensor: Tensor, previous: "_Parked | None") -> None:
        self.previous = None if previous is None else weakref.ref(previous)
        self.device = tensor.device
        self.stream: torch.cuda.Stream = (
            torch.cuda.Stream(self.device) if previous is None else previous.stream
        )
        self.fetched: Tensor | None = None
        self.host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copy(self.host, tensor)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            target.copy_(source.detach(), non_blocking=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def prefetch(self) -> Tensor:
        if self.fetched is None:
            self.fetched = torch.empty(self.host.shape, dtype=self.host.dtype, device=self.device)
            self._copy(self.fetched, self.host)
        return self.fetched

    def take(self) -> Tensor:
        """Returns the tensor, and starts to fetch the one that the backward needs next."""
        tensor = self.prefetch()
        self.wait()
        self.fetched = None
        if self.previous is not None and (previous := self.previous()) is not None:
            previous.prefetch()
        return tensor

    def __del__(self) -> None:
        if self.fetched is not None:
            self.wait()  # before the allocator hands out memory that is still being written


class _OffloadingCheckpoint:
    """Checkpoints a layer, and moves its input to the host while the layer computes."""

    def __init__(self) -> None:
        self._last: weakref.ref[_Parked] | None = None

    def __call__(self, layer: Callable[..., Any], hidden: Tensor, *others: Any) -> Any:
        if not hidden.is_cuda or not torch.is_grad_enabled():
            return checkpoint(layer, hidden, *others, use_reentrant=False)
        parked = _Parked(hidden, None if self._last is None else self._last())
        self._last = weakref.ref(parked)
        address = hidden.data_ptr()  # the graph keeps the hooks, which therefore must not hold `hidden`
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: None if saved.data_ptr() == address else saved.detach(),
            lambda saved: parked.take() if saved is None else saved,
        ):
            try:
                return checkpoint(layer, hidden, *others, use_reentrant=False)
            finally:
                # Unlike `record_stream`, this frees the input at once for a host that runs layers ahead.
                parked.wait()


def recompute_layers(model: nn.Module, *, offload: bool = False) -> None:
    """Keeps only each layer's input and selection for the backward; `offload` moves inputs to the host."""
    function = _OffloadingCheckpoint() if offload else partial(checkpoint, use_reentrant=False)
    # The public switch also makes embeddings require gradients, which costs a frozen backbone a backward.
    converted_backbone(model)._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)
