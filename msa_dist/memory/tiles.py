"""Runs a converted model's MLPs on a part of the tokens at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from msa_dist.memory.checkpoint import Run, Tape, current_tape, slot_for
from msa_dist.memory.random_state import RandomState
from msa_dist.models.conversion import converted_backbone, decoder_layers
from msa_dist.nn.linear import Computed


def tile_mlp(model: nn.Module, tiles: int = 8) -> None:
    """Runs every MLP on one of `tiles` parts of the tokens at a time, and again in the backward.

    The number is fixed, not the size, because under ZeRO-3 all ranks must call a module equally often.
    """
    if type(tiles) is not int or tiles < 1:
        raise ValueError(f"tiles is {tiles!r}; it must be a positive integer")
    from msa_dist.models.probe.probe import survives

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


def _tiled_forward(mlp: nn.Module, tiles: int, hidden: Tensor) -> Tensor:
    forward = vars(mlp).get("msa_forward") or partial(type(mlp).forward, mlp)
    # `split`, unlike `tensor_split`, joins the tiles' gradients in one step.
    parts = hidden.split([(hidden.shape[1] + tile) // tiles for tile in range(tiles)], dim=1)
    layer = current_tape.get()
    kept = layer.kept if layer is not None and layer.run is Run.FIRST else {}

    def run(part: Tensor) -> Tensor:
        # A tile of several rows is strided, and experts flatten their input by a view.
        tile = partial(Tape(kept).play, lambda rows: forward(rows.contiguous()))
        return checkpoint(tile, part, use_reentrant=False) if torch.is_grad_enabled() else tile(part)

    def whole() -> Tensor:
        return torch.cat([run(part) for part in parts], dim=1)

    if layer is None:
        return whole()
    if layer.run is not Run.FOR_BACKWARD:
        return _from_tape(mlp, whole, hidden.device)
    # The layer's recomputation owes the tiles only their inputs, and ends here unless it needs their result.
    for part in parts:
        checkpoint(torch.Tensor.detach, part, use_reentrant=False)
    trains = hidden.requires_grad or any(weight.requires_grad for weight in mlp.parameters())
    place = hidden.new_empty(()).requires_grad_(trains)
    return Computed.apply(place, lambda: _from_tape(mlp, whole, hidden.device))


def _from_tape(mlp: nn.Module, whole: Callable[[], Tensor], device: torch.device) -> Tensor:
    if (slot := slot_for(mlp)) is None:
        return whole()
    (out,) = slot.result(lambda: [whole()])
    if slot.run is Run.FIRST:
        slot.note = RandomState(device)
    else:
        slot.note.restore()  # for a later dropout, as if any in the MLP had run
    return out
