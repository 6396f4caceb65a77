"""The private parts of torch's modules, autograd and FSDP that the model layer relies on."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# The attributes in which a module holds its forward hooks and their options.
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_GLOBAL_TABLES = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def read_state(module: nn.Module) -> tuple[Any, ...]:
    """Its mode, the forward that was put on it, and copies of its forward hooks."""
    own = vars(module)
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"]
    return (
        own["training"],
        own.get("forward"),
        [own[name].copy() for name in _HOOK_TABLES] if hooked else None,
    )


@contextmanager
def in_state(module: nn.Module, state: tuple[Any, ...]) -> Iterator[None]:
    """Puts the module back as `read_state` found it, for the length of the block."""
    own, (training, forward, hooks) = vars(module), state
    present = {name: own.pop(name) for name in ("training", "forward", *_HOOK_TABLES) if name in own}
    own.update(
        zip(_HOOK_TABLES, hooks or [OrderedDict() for _ in _HOOK_TABLES], strict=True), training=training
    )
    own.update({} if forward is None else {"forward": forward})
    try:
        yield
    finally:
        own.pop("forward", None)
        own.update(present)


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_opaque(weight: torch.Tensor) -> bool:
    """Whether it stands for other tensors, as torchao's quantized ones do, which have few operators."""
    return hasattr(weight, "__tensor_flatten__") and not hasattr(weight, "device_mesh")


def hooks_of(module: nn.Module, inputs: bool) -> list[Callable[..., Any]]:
    """Those, global ones too, that see its output or that one's gradient, or with `inputs` its input."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    if not any(tables) and not any(_GLOBAL_TABLES):
        return []
    first = 0 if inputs else 1
    return [hook for table in (*tables[first:], *_GLOBAL_TABLES[first:]) for hook in table.values()]


def _call_with_own_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for hook in module._forward_pre_hooks.values():
        args, kwargs = hook(module, args, kwargs)
    output = module.forward(*args, **kwargs)
    for hook in module._forward_hooks.values():
        output = output if (changed := hook(module, args, output)) is None else changed
    return output


def hide_from_global_hooks(module: nn.Module) -> None:
    """From now on only the module's own hooks run. Its pre-hooks must take and return keywords."""
    vars(module)["_compiled_call_impl"] = partial(_call_with_own_hooks, module)


def _apply_then(module: nn.Module, callback: Callable[[Any], None], *args: Any, **kwargs: Any) -> nn.Module:
    def on_meta() -> bool:
        return any(x.is_meta for x in (*module.parameters(), *module.buffers()))

    was_on_meta = on_meta()
    type(module)._apply(module, *args, **kwargs)
    if was_on_meta and not on_meta():
        with torch.no_grad():
            callback(module)
    return module


def after_to_empty(module: nn.Module, callback: Callable[[Any], None]) -> None:
    """Calls `callback(module)` when `to_empty` takes the module off the meta device."""
    vars(module)["_apply"] = partial(_apply_then, module, callback)


def backward_accumulates(weights: Iterable[Tensor]) -> bool:
    """Inside a backward: whether it adds to these weights' `.grad`, which `autograd.grad` never does."""
    if torch.autograd._is_checkpoint_valid():  # a plain `backward()`
        return True
    try:
        node = torch.autograd.graph.get_gradient_edge(next(x for x in weights if x.requires_grad)).node
        return torch._C._will_engine_execute_node(node)
    except (RuntimeError, StopIteration):  # `autograd.grad` was asked for that weight, or none trains
        return False


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` returns."""
    return "_orig_mod" in module._modules


def is_fsdp(module: nn.Module) -> bool:
    """Whether either version of FSDP shards this module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def gather_before_backward(module: Any, result: Tensor) -> None:
    """If FSDP2 shards the module, it treats `result` as an output: its gradient gathers the weights."""
    if hasattr(type(module), "_get_fsdp_state"):
        module._get_fsdp_state()._register_pre_backward_hook(result)


def weights_of_calling_ddp() -> set[int]:
    """The ids of the weights known to the `DistributedDataParallel` whose forward is running, if any."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is None:
        return set()
    ignored = (weight for name, weight in ddp.module.named_parameters() if name in ddp.parameters_to_ignore)
    return set(map(id, (*ddp._module_parameters, *ignored)))


def in_torch_context_parallel() -> bool:
    patching = sys.modules.get("torch.distributed.tensor.experimental._context_parallel._attention")
    return nn.functional.scaled_dot_product_attention in getattr(patching, "_replaced_functions", ())
