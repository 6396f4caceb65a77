"""Leaner code for steps of a layer, on this model's modules alone, wherever it gives the family's result.

transformers' RMSNorm makes several float32 copies of its input and keeps one for the backward, and its RoPE
writes five tensors where one is enough. `convert` replaces both with steps that need no compiler.
"""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist.nn.rope import Rope

_ROPE_FUNCTION = "apply_rotary_pos_emb"


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight = module.weight.to(hidden_states.dtype)
    return F.rms_norm(hidden_states, weight.shape, weight, module.variance_epsilon)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, kind: type[Rope] = Rope) -> tuple[Tensor, Tensor]:
    rope = kind(cos, sin)
    return rope.rotate(q.transpose(1, 2)).transpose(1, 2), rope.rotate(k.transpose(1, 2)).transpose(1, 2)


def _apply_rope(own: Callable[..., Any], kind: type[Rope], *args: Any, **kwargs: Any) -> Any:
    usual = len(args) == 4 and not kwargs and args[0].dim() == 4 and args[2].dim() == 3
    return _rotate(args[0], args[1], args[2], args[3], kind) if usual else own(*args, **kwargs)


def same(ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
    try:
        torch.testing.assert_close(ours(), theirs())
    except Exception:  # another signature or shape is a difference too
        return False
    return True


def takes_one(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def is_plain_norm(module: Any, generator: torch.Generator) -> bool:
    """Of a twin's module: whether it multiplies its one argument by `weight`, over its root mean square."""
    if list(module._parameters) != ["weight"] or not hasattr(module, "variance_epsilon"):
        return False
    if module.weight.dim() != 1 or not takes_one(module):
        return False
    x = (torch.randn(2, 3, len(module.weight), generator=generator) + 1).to(module.weight.device)
    return same(lambda: _rms_norm(module, x), lambda: module(x))


def has_plain_rope(attention: nn.Module, head_dim: int, rotated: int, generator: torch.Generator) -> bool:
    """Of a twin's module: whether its forward rotates by a function that ours can stand in for."""
    forward = inspect.unwrap(type(attention).forward)
    if _ROPE_FUNCTION not in forward.__code__.co_names:
        return False
    inputs = (
        *torch.randn(2, 2, 3, 5, head_dim, generator=generator),
        *torch.randn(2, 2, 5, rotated, generator=generator),
    )
    return same(lambda: _rotate(*inputs), lambda: forward.__globals__[_ROPE_FUNCTION](*inputs))


def _with_our_rope(function: Any, kind: type[Rope]) -> Any:
    """A copy of the function, and of the decorators around it, that looks the RoPE function up elsewhere."""
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        names = {**names, _ROPE_FUNCTION: partial(_apply_rope, names[_ROPE_FUNCTION], kind)}
    else:
        ours = types.CellType(_with_our_rope(inner, kind))
        cells = tuple(ours if cell.cell_contents is inner else cell for cell in cells)
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_FORWARDS: dict[Any, Any] = {}  # with our RoPE, by the class's own


def _attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    own, kind = key = type(module).forward, rope_kind(module)
    if key not in _FORWARDS:
        plain = _ROPE_FUNCTION in getattr(inspect.unwrap(own), "__globals__", ())
        _FORWARDS[key] = _with_our_rope(own, kind) if plain else own
    return _FORWARDS[key](module, *args, **kwargs)


def rope_kind(attention: nn.Module) -> type[Rope]:
    return vars(attention).get("msa_rope", Rope)


def patch(module: nn.Module, forward: Callable[..., Any]) -> None:
    vars(module)["msa_forward"] = forward
    vars(module).setdefault("forward", forward)


def fuse_norm(module: nn.Module) -> None:
    patch(module, partial(_rms_norm, module))


def fuse_rope(attention: nn.Module) -> None:
    patch(attention, partial(_attention_forward, attention))


def restore_forwards(backbone: nn.Module) -> None:
    """With hub kernels on, transformers resets the forward of norms and MLPs at each `train()` and `eval()`.

    A hub kernel may stand in for a fusion, but not for an MLP's tiles, which the memory depends on.
    """
    for attributes in map(vars, backbone.modules()):
        if "msa_tiled_forward" in attributes and (
            "forward" not in attributes or "_kernel_repo" in attributes
        ):
            attributes["forward"] = attributes["msa_tiled_forward"]
        elif "msa_forward" in attributes:
            attributes.setdefault("forward", attributes["msa_forward"])
