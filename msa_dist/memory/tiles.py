"""Runs an MLP on a part of the tokens at a time, so that only one tile's activations exist at once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from msa_dist.memory.kept import Checkpoint, Computed, Run, current_checkpoint, kept_result
from msa_dist.memory.state import ModuleState

Forward = Callable[[Tensor], Tensor]  # of `[batch, tokens, width]`


def in_tiles(mlp: nn.Module, forward: Forward, hidden: Tensor, tiles: int) -> Tensor:
    """`forward(hidden)`, with each tile checkpointed."""
    # `split`, unlike `tensor_split`, joins the tiles' gradients in one step.
    parts = hidden.split([(hidden.shape[1] + tile) // tiles for tile in range(tiles)], dim=1)
    layer = current_checkpoint.get()
    keeps = layer.keeps if layer is not None and layer.run is Run.FORWARD else {}

    def compute() -> list[Tensor]:
        # A tile of several rows is strided, and experts flatten their input by a view.
        tile = partial(ModuleState(mlp).call, lambda rows: forward(rows.contiguous()))
        run = partial(checkpoint, use_reentrant=False) if torch.is_grad_enabled() else lambda f, x: f(x)
        return [torch.cat([run(partial(Checkpoint(keeps).call, tile), part) for part in parts], dim=1)]

    def result() -> Tensor:
        kept = kept_result(mlp)
        return (compute() if kept is None else kept.get(compute, draws_on=hidden.device))[0]

    if layer is None or layer.run is not Run.FOR_BACKWARD:
        return result()
    # The layer's recomputation owes the tiles only their inputs, and ends here unless it needs their result.
    for part in parts:
        checkpoint(torch.Tensor.detach, part, use_reentrant=False)
    trains = hidden.requires_grad or any(weight.requires_grad for weight in mlp.parameters())
    return Computed.apply(hidden.new_empty(()).requires_grad_(trains), result)
