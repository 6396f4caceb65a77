"""Forwards for attention, norms, gated MLPs, experts and LoRA layers that run fewer elementwise kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.models.conversion import Conversion
from msa_dist.models.m3 import M3
from msa_dist.models.run.forward_pass import autocast_dtype
from msa_dist.models.sharded import full_shape
from msa_dist.models.transformers_internals import attention_of
from msa_dist.nn.compiled import run_compiled
from msa_dist.nn.experts import Gate, Routing, grouped_linear
from msa_dist.nn.rope import Rope

ROPE_FUNCTION = "apply_rotary_pos_emb"
_NORMS = ("q_norm", "k_norm")


def rotate(kind: type[Rope], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Takes and returns `[batch, heads, tokens, dim]`, as the family's function does."""
    rope = kind(cos, sin)
    return rope.rotate(q.transpose(1, 2)).transpose(1, 2), rope.rotate(k.transpose(1, 2)).transpose(1, 2)


def norm_widths(module: Any) -> tuple[int | None, ...]:
    """How many channels the queries' and the keys' norm take at once: a head's, all, or None for no norm."""
    weights = (getattr(getattr(module, name, None), "weight", None) for name in _NORMS)
    return tuple(None if weight is None else full_shape(weight).numel() for weight in weights)


def standard_attention(
    rope: Callable[..., tuple[Tensor, Tensor]],
    widths: tuple[int | None, ...],
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """The attention that most families share, with a RoPE that writes one tensor in place of five."""
    if position_embeddings[0].requires_grad:  # our rotation has no gradient for the tables
        return type(module).forward(module, hidden_states, position_embeddings, attention_mask, **keywords)
    rows, heads = hidden_states.shape[:-1], []
    for name, width in zip("qkv", (*widths, None), strict=True):
        x = getattr(module, f"{name}_proj")(hidden_states)
        if width is not None:
            x = getattr(module, f"{name}_norm")(x.view(*rows, -1, width))
        heads.append(x.view(*rows, -1, module.head_dim).transpose(1, 2))
    (q, k), v = rope(heads.pop(0), heads.pop(0), *position_embeddings), heads.pop()
    for cache in (keywords.pop("cache", None), keywords.pop("past_key_values", None)):
        if cache is not None:
            k, v = cache.update(k, v, module.layer_idx)
    if module.config.model_type == M3 and module.indexer is not None:
        attention_mask = None  # it is for transformers' own indexer
    dropout = module.attention_dropout if module.training else 0.0
    attend = ALL_ATTENTION_FUNCTIONS[attention_of(module.config)]
    out, weights = attend(
        module, q, k, v, attention_mask, dropout=dropout, scaling=module.scaling, **keywords
    )
    return module.o_proj(out.reshape(*rows, -1)), weights


def use_standard_attention(conversion: Conversion, module: Any, kind: type[Rope]) -> None:
    widths = norm_widths(module)
    norms = [name for name, width in zip(_NORMS, widths, strict=True) if width is not None]
    function = partial(standard_attention, partial(rotate, kind), widths)
    conversion.use_fast_forward(module, function, bypassed=norms, functions=(ROPE_FUNCTION, "rotate_half"))


def rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    """transformers' own makes several float32 copies of its input, and keeps one for the backward."""
    if module.weight.itemsize > hidden_states.itemsize and not torch.is_autocast_enabled(
        hidden_states.device.type
    ):
        return type(module).forward(module, hidden_states)  # whose result has the weight's dtype
    weight = module.weight.to(hidden_states.dtype)
    return F.rms_norm(hidden_states, weight.shape, weight, module.variance_epsilon)


def offset_norm(norm: Callable[..., Tensor], module: Any, x: Tensor) -> Tensor:
    """Gemma's and MiniMax-M3's RMSNorm, whose gain is one more than the weight."""
    return norm(x, 1 + module.weight.to(accumulator_dtype(x.dtype)), module.eps)


def gated_norm(
    norm: Callable[..., Tensor], group: int | None, module: Any, hidden_states: Tensor, gate: Tensor
) -> Tensor:
    """The RMSNorm and gate that end a recurrence."""
    return norm(hidden_states, gate, module.weight, module.variance_epsilon, group)


def gated_mlp(activation: str, gated: Callable[..., Tensor], mlp: Any, x: Tensor) -> Tensor:
    joined = "gate_up_proj" in mlp._modules
    halves = mlp.gate_up_proj(x).chunk(2, -1) if joined else (mlp.gate_proj(x), mlp.up_proj(x))
    return mlp.down_proj(gated(*halves, activation))


def clamped_mlp(gate: Gate, mlp: Any, x: Tensor) -> Tensor:
    both = mlp.gate_up_proj(x).flatten(0, -2)
    return mlp.down_proj(gate(both, both.new_ones(len(both), 1)).unflatten(0, x.shape[:-1]))


@dataclass(frozen=True)
class FusedExperts:
    """The forward of experts that transformers stacks, if they are gated MLPs without biases."""

    gate: Gate

    def __call__(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routing = Routing(top_k_index, len(module.down_proj), run_compiled)
        dtype = autocast_dtype(hidden_states) or module.down_proj.dtype
        rows, weights = routing.dispatch(hidden_states.to(dtype), top_k_weights)
        rows = self.gate(grouped_linear(rows, module.gate_up_proj, routing.ends), weights)
        return routing.combine(grouped_linear(rows, module.down_proj, routing.ends)).to(hidden_states.dtype)


def lora(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Scales an adapter between its two matmuls, where a token has only `rank` values."""
    adapters = [name for name in layer.active_adapters if name in layer.lora_A]
    unusual = args or kwargs or layer.disable_adapters or layer.merged or layer.lora_variant
    if unusual or any(layer.lora_B[name].bias is not None for name in adapters):
        return type(layer).forward(layer, x, *args, **kwargs)
    result = base = layer.base_layer(x)
    for name in adapters:
        down, up = layer.lora_A[name], layer.lora_B[name]
        x = layer._cast_input_dtype(x, down.weight.dtype)
        result = result + up(down(layer.lora_dropout[name](x)) * layer.scaling[name])
    return result.to(base.dtype)
