"""The public functions that trade time for memory. `msa_dist.memory` has the mechanisms."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from msa_dist.memory.recompute import Recomputation
from msa_dist.memory.tiles import in_tiles
from msa_dist.models.anatomy import mlp_name
from msa_dist.models.conversion import Conversion, conversion_of
from msa_dist.models.overrides import Change, is_patched
from msa_dist.models.transformers_internals import enable_checkpointing
from msa_dist.models.user_code import is_hooked, is_users_class
from msa_dist.nn.linear import Matmuls, linear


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
    settings = Recomputation(bool(offload), input_every, keep_gib, keep_host_gib)
    conversion = conversion_of(model)
    enable_checkpointing(conversion.backbone, partial(checkpoint, use_reentrant=False))
    for _, _, module in conversion.linear_layers() if keep_gib else ():
        if not conversion.runs_fast_forward(module):  # FP8's keeps results too
            conversion.use_fast_forward(module, partial(linear, Matmuls()))
    conversion.recomputation = settings


def tile_mlp(model: nn.Module, tiles: int = 8) -> None:
    """Runs every MLP on one of `tiles` parts of the tokens at a time, and again in the backward.

    The number is fixed, not the size, because under ZeRO-3 all ranks must call a module equally often.
    """
    if type(tiles) is not int or tiles < 1:
        raise ValueError(f"tiles is {tiles!r}; it must be a positive integer")
    conversion = conversion_of(model)
    from msa_dist.models.probe.probe import survives

    if not survives(conversion.backbone, lambda replica: _tile(Conversion(replica, conversion.anatomy), 3)):
        raise ValueError(
            f"the MLPs of {conversion.backbone.config.model_type} cannot run in tiles, which needs a module "
            "`mlp` or `feed_forward` in each layer that turns every token into one vector by itself"
        )
    _tile(conversion, tiles)


def _tile(conversion: Conversion, tiles: int) -> None:
    for layer in conversion.layers:
        mlp = getattr(layer, mlp_name(layer))
        probed = {
            getattr(type(module), "forward", None) for module in mlp.modules() if is_users_class(module)
        }
        conversion.wrap(mlp, Change.TILES, partial(_around_mlp, tiles, probed))
    conversion.tiled = True


def _around_mlp(
    tiles: int, probed: set[Any], mlp: nn.Module, forward: Callable[..., Any], hidden: Tensor
) -> Tensor:
    """The user's code may mix tokens or keep what it sees, so it gets all. `probed` forwards do neither."""
    for module in mlp.modules():
        is_new = is_users_class(module) and getattr(type(module), "forward", None) not in probed
        if is_new or is_patched(module) or (module is not mlp and is_hooked(module)):
            warnings.warn(
                "an MLP that holds a hook or a patched forward runs whole, not in tiles", stacklevel=1
            )
            return forward(hidden)
    return in_tiles(mlp, forward, hidden, tiles)
