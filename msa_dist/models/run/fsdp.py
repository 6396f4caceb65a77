"""Lets FSDP2 see the index loss.

It gathers a module's weights again when a gradient reaches that module's output. The index loss leaves a
layer by another way, and with a frozen backbone it is the only thing that gets a gradient. So for the time
of FSDP's own hook, it rides along in the output.
"""

import sys
from functools import partial
from typing import Any

from torch import nn

from msa_dist.models.run import keywords as calls
from msa_dist.models.run.attention import find_pass


def _attach(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    if (forward_pass := find_pass(args, kwargs)) is None:  # the backbone, whose pass is over
        return output, getattr(calls.outer_call.get(), "kl", None)
    return output, getattr(forward_pass.call, "running_kl", None)


def _detach(_: nn.Module, __: Any, output: Any) -> Any:
    return output[0]


def _holds_attention(kind: type, module: nn.Module) -> bool:
    unseen = isinstance(module, kind) and _detach not in module._forward_hooks.values()
    return unseen and any(hasattr(inner, "msa_layer") for inner in module.modules())


def watch(backbone: nn.Module) -> None:
    """Called before each pass, since a model is sharded after it is converted."""
    if (package := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in filter(partial(_holds_attention, package.FSDPModule), backbone.modules()):
            module.register_forward_hook(_attach, prepend=True, with_kwargs=True)
            module.register_forward_hook(_detach)
