"""Forwards for norms, gated MLPs and LoRA layers that do their elementwise work in fewer kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.kernels.backend import accumulator_dtype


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


def gated_mlp(activation: str, gated: Callable[..., Tensor], mlp: Any, x: Tensor) -> Tensor:
    joined = "gate_up_proj" in mlp._modules
    halves = mlp.gate_up_proj(x).chunk(2, -1) if joined else (mlp.gate_proj(x), mlp.up_proj(x))
    return mlp.down_proj(gated(*halves, activation))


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
