"""Forwards for attention, norms, gated MLPs, experts and LoRA layers that run fewer elementwise kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from msa_dist.models.conversion import Conversion
from msa_dist.models.m3 import M3
from msa_dist.models.overrides import fast_function_of
from msa_dist.models.run.forward_pass import autocast_dtype
from msa_dist.models.sharded import full_shape
from msa_dist.models.transformers_internals import attention_of
from msa_dist.nn.experts import Routing, grouped_linear
from msa_dist.nn.fused import Gate, Norm
from msa_dist.nn.linear import linear, sharing
from msa_dist.nn.rope import Rope

ROPE_FUNCTION = "apply_rotary_pos_emb"
_NORMS = ("q_norm", "k_norm")


def norm_widths(module: Any) -> tuple[int | None, ...]:
    """How many channels the queries' and the keys' norm take at once: a head's, all, or None for no norm."""
    weights = (getattr(getattr(module, name, None), "weight", None) for name in _NORMS)
    return tuple(None if weight is None else full_shape(weight).numel() for weight in weights)


def _heads(module: Any, name: str, width: int | None, hidden: Tensor, rope: Rope | None) -> Tensor:
    """Returns `[batch, heads, tokens, dim]`."""
    x, rows = getattr(module, f"{name}_proj")(hidden), hidden.shape[:-1]
    if width is not None:
        norm, x = getattr(module, f"{name}_norm"), x.view(*rows, -1, width)
        if width == module.head_dim and fast_function_of(norm) in (rms_norm, offset_norm):
            return norm(x, rope=rope).transpose(1, 2)
        x = norm(x)
    x = x.view(*rows, -1, module.head_dim)
    return (x if rope is None else rope.rotate(x)).transpose(1, 2)


def standard_attention(
    familys_rope: Callable[..., tuple[Tensor, Tensor]] | None,
    widths: tuple[int | None, ...],
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """The attention that most families share, with norm and RoPE in one kernel. The probe passes a rope."""
    rope = None if familys_rope else Rope(*position_embeddings)
    with sharing(hidden_states):
        q, k = (
            _heads(module, name, width, hidden_states, rope) for name, width in zip("qk", widths, strict=True)
        )
        v = _heads(module, "v", None, hidden_states, None)
    if familys_rope:
        q, k = familys_rope(q, k, *position_embeddings)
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
    return module.o_proj(out.reshape(*hidden_states.shape[:-1], -1)), weights


def use_standard_attention(conversion: Conversion, module: Any) -> None:
    widths = norm_widths(module)
    norms = [name for name, width in zip(_NORMS, widths, strict=True) if width is not None]
    function = partial(standard_attention, None, widths)
    conversion.use_fast_forward(module, function, bypassed=norms, functions=(ROPE_FUNCTION, "rotate_half"))


def rms_norm(module: Any, hidden_states: Tensor, rope: Rope | None = None) -> Tensor:
    x, weight = hidden_states, module.weight
    if weight.itemsize > x.itemsize and not torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)  # as the family's result has
    return Norm(module.variance_epsilon)(x, weight, rope=rope)


def offset_norm(module: Any, x: Tensor, rope: Rope | None = None) -> Tensor:
    """Gemma's and MiniMax-M3's RMSNorm, whose gain is one more than the weight."""
    return Norm(module.eps, offset=1.0)(x, module.weight, rope=rope)


def gated_norm(group: int | None, module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """The RMSNorm and gate that end a recurrence."""
    return Norm(module.variance_epsilon, group=group)(hidden_states, module.weight, gate)


def gated_mlp(gate: Callable[..., Tensor], mlp: Any, x: Tensor) -> Tensor:
    with sharing(x):
        joined = "gate_up_proj" in mlp._modules
        gated = gate(mlp.gate_up_proj(x)) if joined else gate(mlp.gate_proj(x), mlp.up_proj(x))
    return mlp.down_proj(gated)


@dataclass(frozen=True)
class FusedExperts:
    """The forward of experts that transformers stacks, if they are gated MLPs without biases."""

    gate: Gate

    def __call__(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routing = Routing(top_k_index, len(module.down_proj))
        dtype = autocast_dtype(hidden_states) or module.down_proj.dtype
        rows, weights = routing.dispatch(hidden_states.to(dtype), top_k_weights)
        rows = self.gate(grouped_linear(rows, module.gate_up_proj, routing.ends), None, weights)
        return routing.combine(grouped_linear(rows, module.down_proj, routing.ends)).to(hidden_states.dtype)


def is_fused_linear(module: Any) -> bool:
    """Whether it runs our forward for linear layers, with fused `Matmuls`."""
    function = fast_function_of(module)
    return getattr(function, "func", None) is linear and function.args[0].fused


def lora(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Scales an adapter where a token has only `rank` values, and adds it inside the base layer's matmul.

    That matmul comes last, so a recomputation that does not need its result ends before it.
    """
    adapters = [name for name in layer.active_adapters if name in layer.lora_A]
    unusual = args or kwargs or layer.disable_adapters or layer.merged or layer.lora_variant
    if unusual or not adapters or any(layer.lora_B[name].bias is not None for name in adapters):
        return type(layer).forward(layer, x, *args, **kwargs)

    def update(name: str) -> Tensor:
        down, up = layer.lora_A[name], layer.lora_B[name]
        dropped = layer.lora_dropout[name](layer._cast_input_dtype(x, down.weight.dtype))
        return up(down(dropped) * layer.scaling[name])

    with sharing(x):
        updates = reduce(torch.add, map(update, adapters))
        if is_fused_linear(layer.base_layer):
            return layer.base_layer(x, onto=updates)
        base = layer.base_layer(x)
    return (base + updates).to(base.dtype)
