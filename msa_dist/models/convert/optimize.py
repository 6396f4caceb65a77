"""The public functions that make a converted model's layers take less memory or time."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from msa_dist.kernels.layers import FP8_ALIGNMENT
from msa_dist.memory.recompute import Recomputation
from msa_dist.memory.tiles import in_tiles
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.conversion import Conversion, conversion_of
from msa_dist.models.overrides import Change, fast_function_of, is_patched, override_of
from msa_dist.models.quantized import is_router
from msa_dist.models.transformers_internals import SETS_CHECKPOINTING, enable_checkpointing
from msa_dist.nn.fp8 import Fp8Matmuls
from msa_dist.nn.linear import Matmuls, is_plain_linear, linear
from msa_dist.nn.user_code import is_hooked, is_users_class

FP8_SCALINGS = ("tensorwise", "rowwise")
_WORTH_FUSING = 1024  # inputs of a linear layer. With fewer, the host loses more time than the GPU gains.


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
        if not fast_function_of(module):  # the fused and FP8's keep results too
            conversion.use_fast_forward(module, partial(linear, Matmuls()))
    conversion.recomputation = settings


def tile_mlp(model: nn.Module, tiles: int = 8) -> None:
    """Runs every MLP on one of `tiles` parts of the tokens at a time, and again in the backward.

    The number is fixed, not the size, because under ZeRO-3 all ranks must call a module equally often.
    """
    if type(tiles) is not int or tiles < 1:
        raise ValueError(f"tiles is {tiles!r}; it must be a positive integer")
    conversion = conversion_of(model)
    if not can_tile(conversion.backbone, conversion.anatomy):
        raise ValueError(
            f"the MLPs of {conversion.backbone.config.model_type} cannot run in tiles, which needs a module "
            "such as `mlp` in its layers that turns every token into one vector by itself"
        )
    set_tiles(conversion, tiles)


def can_tile(backbone: nn.Module, anatomy: Anatomy) -> bool:
    from msa_dist.models.probe.replica import survives

    return any(anatomy.mlps) and survives(
        backbone, lambda replica: set_tiles(Conversion(replica, anatomy, replica.config), 3)
    )


def stop_saving_memory(model: nn.Module) -> None:
    """Undoes `recompute_layers` and `tile_mlp`."""
    conversion = conversion_of(model)
    if conversion.recomputation is not None:
        getattr(conversion.backbone, SETS_CHECKPOINTING)(enable=False)
    for override in filter(None, map(override_of, conversion.layers.modules())):
        override.wrappers = {x: wrapper for x, wrapper in override.wrappers.items() if x != Change.TILES}
    conversion.recomputation, conversion.tiled = None, False


def set_tiles(conversion: Conversion, tiles: int) -> None:
    """As `tile_mlp`, unchecked."""
    for number in range(len(conversion.layers)):
        around = _around_tuple_mlp if number in conversion.anatomy.tuple_mlps else _around_mlp
        for mlp in conversion.mlps(number):
            probed = {getattr(type(x), "forward", None) for x in mlp.modules() if is_users_class(x)}
            conversion.wrap(mlp, Change.TILES, partial(around, tiles, probed))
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


def _around_tuple_mlp(
    tiles: int, probed: set[Any], mlp: nn.Module, forward: Callable[..., Any], hidden: Tensor
) -> tuple[Tensor, None]:
    """Leaves out the router's scores, which its layer drops."""
    return _around_mlp(tiles, probed, mlp, lambda x: forward(x)[0].view_as(x), hidden), None


def fuse_layers(model: nn.Module) -> list[str]:
    """Fuses a converted model's gates, experts, adapters and further norms, and returns those modules' names.

    A module changes only if a probe finds that it computes what the kernel does.
    """
    conversion = conversion_of(model)
    from msa_dist.models.fast_forwards import is_fused_linear
    from msa_dist.models.probe.modules import fusable_modules
    from msa_dist.models.probe.replica import isolated

    fusable = isolated(lambda: list(fusable_modules(conversion.backbone)))
    names = [name for name, found in fusable if conversion.use_fast_forward(conversion.module(name), *found)]
    wide = [module for _, _, module in conversion.linear_layers() if module.in_features >= _WORTH_FUSING]
    adapted = [layer for layer in map(conversion.module, names) if hasattr(layer, "base_layer")]
    for module in (*wide, *(part for x in adapted for part in (x.base_layer, *x.lora_A.values()))):
        if is_plain_linear(module) and not is_fused_linear(module):
            conversion.use_fast_forward(module, partial(linear, Matmuls(fused=True)))
    conversion.fused = True
    return names


def use_fp8(model: nn.Module, scaling: str = "tensorwise") -> None:
    """Runs the decoder layers' linear layers in FP8, with torchao's "tensorwise" or "rowwise" scales.

    It acts in training mode only. The weights keep their dtype, and indexers, adapters, routers, stacked
    experts and the head stay as they are.
    """
    if scaling not in FP8_SCALINGS:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {FP8_SCALINGS}")
    conversion = conversion_of(model)
    found = [(path, module) for _, path, module in conversion.linear_layers() if not is_router(path)]
    if getattr(model, "is_quantized", False):
        raise ValueError(
            "FP8 does not work on bitsandbytes' layers: load the model with floating-point weights"
        )
    if not found:
        raise ValueError(f"the layers of {conversion.backbone.config.model_type} have no nn.Linear for FP8")
    for path, module in found:
        if module.in_features % FP8_ALIGNMENT or module.out_features % FP8_ALIGNMENT:
            raise ValueError(
                f"{path} is {module.in_features} × {module.out_features}, and FP8 needs multiples of "
                f"{FP8_ALIGNMENT}: train this model in bfloat16"
            )
        if is_patched(module):
            raise ValueError(
                f"{path} has a patched forward, as accelerate's offloading gives it, and FP8 would replace "
                "that: patch it after use_fp8, around the forward that is there"
            )
    for _, module in found:
        conversion.use_fast_forward(module, partial(linear, Fp8Matmuls(scaling)))
