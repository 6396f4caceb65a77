"""The checkpoint function of a converted model's layers, and the results that a budget lets them keep."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.memory.budget import Result, choose
from msa_dist.memory.recompute import CheckpointedLayers, Recomputation
from msa_dist.memory.state import ModuleState
from msa_dist.memory.storage import OnDevice, OnHost, Storage
from msa_dist.models.conversion import Conversion
from msa_dist.models.overrides import fast_function_of, is_patched
from msa_dist.models.run.forward_pass import ForwardPass, autocast_dtype, current_pass
from msa_dist.models.sharded import has_sharded_weights
from msa_dist.nn.user_code import is_hooked
from msa_dist.op.tracing import untraced


@untraced
def checkpoint_layer(
    layer: nn.Module, chosen: Callable[..., Any], function: Callable[..., Any], *args: Any
) -> Any:
    """`chosen` is the checkpoint function that transformers was given. `recompute_layers` goes before it."""
    this, function = current_pass.get(), partial(ModuleState(layer).call, function)
    if this is None or not torch.is_grad_enabled():
        return chosen(function, *args)
    if layer in this.user_code:
        function = partial(_on_a_copy, function)
    if (settings := this.conversion.recomputation) is None:
        return chosen(function, *args)
    this.checkpoints = this.checkpoints or CheckpointedLayers(settings, _choose(this, settings, args[0]))
    return this.checkpoints.run(function, *args, alone=layer in this.user_code)


def _on_a_copy(function: Callable[..., Any], hidden: Tensor, *others: Any) -> Any:
    """The user's code may write to its input, which the recomputation needs as it was."""
    return function(hidden.clone(), *others)


def keepable_results(conversion: Conversion, element_bytes: int) -> list[Result]:
    anatomy = conversion.anatomy
    here = [x for x in anatomy.layers if conversion.module(x.name) is not None]
    results = [
        Result.of_attention(x.number, x.heads, x.head_dim, element_bytes, bool(x.window)) for x in here
    ]
    # Another library's RoPE kernel may overwrite a projection's result where torch cannot see it.
    safe = {x.name for x in here if x.tables is None or fast_function_of(conversion.module(x.name))}
    others = (conversion.module(x.name) for x in anatomy.mixers if x.attends and x.name not in safe)
    exposed = {part for module in others if module is not None for part in module.modules()}
    for number, name, module in conversion.linear_layers():
        # No gradient needs the result that closes a layer, so that is never computed again.
        if module not in exposed and name.removesuffix(".base_layer") != anatomy.closing_modules[number]:
            results.append(
                Result.of_matmul(module, number, module.in_features, module.out_features, element_bytes)
            )
    return results


def _exposes_results(this: ForwardPass, layer: nn.Module) -> bool:
    """Whether the user's code runs inside the layer. A hook on the layer itself sees only its ends."""
    only_hooked = is_hooked(layer) and not is_patched(layer) and this.user_code.isdisjoint(layer.children())
    return layer in this.user_code and not only_hooked


def _choose(this: ForwardPass, settings: Recomputation, hidden: Tensor) -> dict[Hashable, Storage]:
    conversion = this.conversion
    if settings.input_every > 1 and has_sharded_weights(conversion.backbone):
        raise ValueError(
            "input_every runs layers out of turn, when ZeRO-3 or FSDP has not gathered their weights: "
            "leave it at 1, and spread the sequence with context parallelism instead"
        )
    # The user's code may write to a result through `.data` or a kernel, where torch cannot see it.
    clean = {number for number, layer in enumerate(conversion.layers) if not _exposes_results(this, layer)}
    attentions = {
        x.number for x in conversion.anatomy.layers if conversion.module(x.name) not in this.user_code
    }
    if settings.keeps_or_skips and not this.user_code.isdisjoint(conversion.layers):
        warnings.warn(
            "a layer that holds a hook or a patched forward stores its input, whatever input_every says, and "
            "keeps no result that this code could change",
            stacklevel=1,
        )
    keeps: dict[Hashable, Storage] = {}
    if settings.input_every == 1 and conversion.tiled:
        # Where a norm follows a tiled MLP, recomputation would run the tiles a third time.
        for number in clean.intersection(conversion.anatomy.norm_after_mlp):
            keeps |= dict.fromkeys(conversion.mlps(number), settings.input_storage)
    if settings.keep_gib or settings.keep_host_gib:
        results = keepable_results(conversion, (autocast_dtype(hidden) or hidden.dtype).itemsize)
        results = [x for x in results if x.layer in (attentions if x.is_attention else clean)]
        chosen = choose(results, hidden.shape[:-1].numel(), settings.keep_gib, settings.keep_host_gib)
        keeps |= {result.key: OnDevice for result in chosen.on_device}
        keeps |= {result.key: OnHost for result in chosen.on_host}
    return keeps
