"""Finds out what single modules of a replica compute: which have a fast forward, and what the head does."""

import inspect
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from msa_dist.models import fast_forwards as fast
from msa_dist.models.anatomy import Head, logit_settings, router_loss_weight
from msa_dist.models.probe.replica import Replica, agree, running_replica
from msa_dist.models.run.images import GRID, frames_of
from msa_dist.nn.experts import unusual_feature
from msa_dist.nn.fused import ACTIVATIONS, Gate, Norm, activate
from msa_dist.nn.user_code import is_users_class

Found = tuple[Callable[..., Tensor], list[str]]  # a forward, and the children that it bypasses

_MOVES_NOTHING = {"__get__", "contiguous", "numel", "reshape", "size", "transpose", "view"}
_FEW_TOKENS = 4
_ALIGNMENT = 8  # channels: a grouped matmul takes rows of whole 16 bytes
_TINY, _HUGE = 2.0**-20, 2.0**20


def _same(ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
    try:
        torch.testing.assert_close(ours(), theirs())
    except Exception:  # another signature or shape is a difference too
        return False
    return True


def _takes_one(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _inputs(replica: Replica, width: int) -> Tensor:
    """Some are large, so that a clamp shows."""
    scales = torch.tensor([0.1, 1, 10, 100])[:, None]
    return (torch.randn(2, 4, width, generator=replica.generator) * scales).to(replica.device)


def _has_only_a_gain(module: Any) -> bool:
    is_alone = list(module._parameters) == ["weight"] and not module._modules
    return is_alone and getattr(module.weight, "ndim", 0) == 1


def _computes_norm(replica: Replica, module: Any, eps: str, offset: float) -> bool:
    """`eps` is an attribute's name."""
    if not _has_only_a_gain(module) or not _takes_one(module):
        return False
    x = _inputs(replica, len(module.weight)) + 1
    return _same(lambda: Norm(getattr(module, eps), offset).definition(x, module.weight), lambda: module(x))


def plain_norms(replica: Replica, backbone: nn.Module) -> list[str]:
    return [name for name, x in backbone.named_modules() if _computes_norm(replica, x, "variance_epsilon", 0)]


class _Operations(TorchFunctionMode):
    """Counts the functions that compute something."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[function.__name__] += function.__name__ not in _MOVES_NOTHING
        return function(*args, **(kwargs or {}))


class _WatchedConfig:
    """Notes which of a config's settings are read."""

    def __init__(self, config: Any) -> None:
        self.config, self.read = config, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.config, name)


def is_standard_attention(replica: Replica, module: Any, args: Any, kwargs: Any, rotated: int) -> bool:
    """Whether its forward runs the operations of `standard_attention`, with that one's result.

    The result alone would not do: a clamp, or a factor that grows with the position, changes nothing here.
    Nor may it read a setting from its config, which the user could turn on later.
    """
    rope = getattr(sys.modules[type(module).__module__], fast.ROPE_FUNCTION, None)
    if rope is None or not rotated or not hasattr(module, "head_dim"):
        return False
    draw = partial(torch.randn, generator=replica.generator)
    heads, tables = draw(2, 2, 3, 5, module.head_dim), draw(2, 2, 5, rotated)
    turned = [Norm().definition(x.transpose(1, 2), None, None, *tables).transpose(1, 2) for x in heads]

    def observe(forward: Callable[..., Any]) -> tuple[Tensor, dict[str, int]]:
        with _Operations() as operations:
            return forward(*args, **kwargs)[0], +operations.counts

    module.config = watched = _WatchedConfig(module.config)
    module.training = True  # so that a dropout shows
    ours = partial(fast.standard_attention, rope, fast.norm_widths(module), module)
    same = _same(lambda: observe(ours), lambda: observe(module.forward))
    module.config, module.training = watched.config, False
    rotates_alike = _same(lambda: turned, lambda: rope(*heads, *tables))
    return same and rotates_alike and watched.read <= {"_attn_implementation", "model_type", "sliding_window"}


def _as_offset_norm(replica: Replica, module: nn.Module) -> Found | None:
    return (fast.offset_norm, []) if _computes_norm(replica, module, "eps", 1) else None


def _as_gated_norm(replica: Replica, module: Any) -> Found | None:
    if not _has_only_a_gain(module):
        return None
    x, gate = _inputs(replica, len(module.weight)), _inputs(replica, len(module.weight)).flip(1)
    for group in (None, getattr(module, "group_size", None) or len(module.weight)):
        norm = Norm(getattr(module, "variance_epsilon", math.nan), group=group)
        if _same(partial(norm.definition, x, module.weight, gate), partial(module, x, gate)):
            return partial(fast.gated_norm, group), []
    return None


def _gates(module: Any) -> list[Gate]:
    """Those that it may compute."""
    settings: Any = getattr(module, "swiglu_alpha", None), getattr(module, "swiglu_limit", None)
    return [*([] if None in settings else [Gate("silu", *map(float, settings))]), *map(Gate, ACTIVATIONS)]


def _as_gated_mlp(replica: Replica, module: Any) -> Found | None:
    others = {name: child for name, child in module.named_children() if not name.endswith("_proj")}
    width = getattr(module._modules.get("down_proj"), "out_features", None)
    if width is None or len(others) > 1 or not _takes_one(module):
        return None
    x, gates = _inputs(replica, width), _gates(module)
    for own in others.values():  # its activation, alone, since small weights could hide a difference
        if list(own.train().parameters()) or is_users_class(own):
            return None
        gates = [y for y in gates if _same(partial(activate, x, y.activation), partial(own, x))]
    for gate in gates if others else [y for y in gates if y.limit is not None]:
        if _same(partial(fast.gated_mlp, gate.definition, module, x), partial(module, x)):
            return partial(fast.gated_mlp, gate.__call__), list(others)
    return None


def _as_experts(replica: Replica, module: Any) -> Found | None:
    """transformers has attributes say what experts compute, for its own faster forwards."""
    if not hasattr(module, "_apply_gate") or unusual_feature(module):
        return None
    is_aligned = all(size % _ALIGNMENT == 0 for size in module.down_proj.shape[1:])
    if not is_aligned or any(map(is_users_class, module.children())):
        return None
    both = _inputs(replica, 64).flatten(0, 1)
    for gate in _gates(module):
        if _same(partial(gate.definition, both), partial(module._apply_gate, both)):
            return fast.FusedExperts(gate), list(module._modules)
    return None


def _as_lora(replica: Replica, module: Any) -> Found | None:
    """peft's own layer around a linear one, and none of its subclasses for quantized weights."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    x = _inputs(replica, module.in_features)
    module.scaling = dict.fromkeys(module.scaling, 2.0)  # which rounds alike in either place
    agrees = _same(lambda: fast.lora(module, x), lambda: module(x))
    return (fast.lora, ["lora_B", "base_layer"]) if agrees else None


def fusable_modules(backbone: nn.Module) -> Iterator[tuple[str, Found]]:
    """Those for `fuse_layers`, by name."""
    replica, _ = running_replica(backbone)
    for name, module in replica.model.named_modules():
        module.training = True  # so that its own dropout shows, and not an adapter's inside it
        for recognise in (_as_gated_mlp, _as_experts, _as_offset_norm, _as_gated_norm, _as_lora):
            if found := recognise(replica, module):
                yield name, found


def encodes_frames_apart(replica: Replica, module: Any) -> bool:
    """Whether it is a vision tower whose result is that of each frame alone, concatenated."""
    if not isinstance(module, PreTrainedModel) or GRID not in inspect.signature(module.forward).parameters:
        return False

    def encode(pixels: Tensor, grid: Tensor) -> list[Tensor]:
        return tree_leaves(module(pixels, **{GRID: grid}))

    try:
        config: Any = module.config
        side, width = config.spatial_merge_size, 3 * config.temporal_patch_size * config.patch_size**2
        grid = torch.tensor([[2, 2 * side, side], [1, side, 3 * side]], device=replica.device)
        sizes = frames_of(grid).prod(1).tolist()
        pixels = torch.randn(sum(sizes), width, generator=replica.generator).to(replica.device)
        apart = map(encode, pixels.split(sizes), frames_of(grid).split(1))
        return all(map(agree, map(torch.cat, zip(*apart, strict=True)), encode(pixels, grid)))
    except Exception:  # it takes other patches, or more arguments
        return False


def trace_head(replica: Replica) -> Head | None:
    """Has the output layer return known values, and fits a scale and a cap to the logits that result."""
    sent: list[Tensor] = []

    def send(_: Any, __: Any, output: Tensor) -> Tensor:
        values = torch.linspace(-200, 200, output.numel(), dtype=torch.float64, device=output.device)
        values[0], values[1] = _TINY, _HUGE
        sent.append(values.view(output.shape))
        return sent[-1].clone()

    layer = replica.model.get_output_embeddings()
    name = next(name for name, module in replica.model.named_modules() if module is layer)
    with layer.register_forward_hook(send):
        logits = replica.result(replica.tokens[:, :_FEW_TOKENS]).double()
    if len(sent) != 1 or logits.shape != sent[0].shape or logits.shape[:2] != (1, _FEW_TOKENS):
        return None
    scale, largest = logits[0, 0, 0].item() / _TINY, logits[0, 0, 1].item()
    cap = None if math.isclose(largest, scale * _HUGE, rel_tol=1e-6) else largest
    head = Head(name, scale, cap, logit_settings(replica.model))
    fitted = scale * sent[0] if head.cap is None else head.cap * torch.tanh(scale * sent[0] / head.cap)
    return head if torch.allclose(fitted, logits, rtol=1e-5, atol=1e-5) else None


def has_plain_loss(replica: Replica) -> bool:
    tokens = replica.tokens[:, :_FEW_TOKENS]
    routed = hasattr(replica.model.config.get_text_config(), "output_router_logits")
    try:
        output = replica(tokens, labels=tokens, **({"output_router_logits": True} if routed else {}))
        plain = F.cross_entropy(output.logits[0, :-1].float(), tokens[0, 1:])
        if output.get("aux_loss") is not None:
            plain = plain + router_loss_weight(replica.model) * output.aux_loss
        return math.isclose(output.loss, plain, rel_tol=1e-5)
    except Exception:  # whatever the family does with labels, it will be left to do
        return False
