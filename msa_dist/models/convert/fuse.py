"""Puts compiled kernels in place of a family's gated activation, RoPE, float32 norms and loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.models.conversion import converted_backbone
from msa_dist.models.layers import fused as fusion
from msa_dist.nn import fused

Forward = Callable[..., Tensor]  # takes the module first


def fuse_layers(model: nn.Module) -> list[str]:
    """Compiles a converted model's elementwise steps, and returns the names of the modules that changed.

    A module changes only if a probe finds that it computes what the kernel does.
    """
    backbone = converted_backbone(model)
    from msa_dist.models.probe.probe import running_twin
    from msa_dist.models.probe.replica import isolated

    forwards = isolated(lambda: dict(_find_forwards(running_twin(backbone)[0])))
    changed = []
    for name, forward in forwards.items():
        module = backbone.get_submodule(name)
        # The twin has no hooks, and the kernel would pass by any on the activation.
        passed_by = _activations(module) if "down_proj" in module._modules else []
        if not any(child._forward_hooks or child._forward_pre_hooks for child in passed_by):
            fusion.patch(module, partial(forward, module))
            own = vars(module)
            if own["forward"] in (own["msa_forward"], own.get("msa_tiled_forward")):
                changed.append(name)
    rotating = [layer.name for layer in backbone.msa_anatomy.layers if layer.tables is not None]
    for name in rotating:
        vars(backbone.get_submodule(name))["msa_rope"] = fused.FusedRope
    backbone.msa_fused = True
    return [*changed, *rotating]


def _find_forwards(twin: Any) -> Iterator[tuple[str, Forward]]:
    def inputs(width: int) -> Tensor:
        """Some are large, so that a clamp shows."""
        scales = torch.tensor([0.1, 1, 10, 100])[:, None]
        return (torch.randn(2, 4, width, generator=twin.generator) * scales).to(twin.device)

    for name, module in twin.model.named_modules():
        module.training = True  # so that its own dropout shows, and not an adapter's inside it
        for recognise in (_as_gated_mlp, _as_offset_norm, _as_lora):
            if forward := recognise(module, inputs):
                yield name, forward


def _gated_mlp(activation: str, gated: Callable[..., Tensor], mlp: Any, x: Tensor) -> Tensor:
    halves = (
        mlp.gate_up_proj(x).chunk(2, -1)
        if "gate_up_proj" in mlp._modules
        else (mlp.gate_proj(x), mlp.up_proj(x))
    )
    return mlp.down_proj(gated(*halves, activation))


def _activations(mlp: nn.Module) -> list[nn.Module]:
    return [child for name, child in mlp.named_children() if not name.endswith("_proj")]


def _as_gated_mlp(module: Any, inputs: Callable[[int], Tensor]) -> Forward | None:
    others = _activations(module)
    width = getattr(module._modules.get("down_proj"), "out_features", None)
    if width is None or len(others) != 1 or list(others[0].parameters()) or not fusion.takes_one(module):
        return None
    (own,), x = others, inputs(width)
    own.train()
    if fusion.same(lambda: _gated_mlp("", lambda gate, up, _: own(gate) * up, module, x), lambda: module(x)):
        for activation in fused.ACTIVATIONS:
            if fusion.same(partial(fused.activate, x, activation), lambda: own(x)):
                return partial(_gated_mlp, activation, fused.gated)
    return None


def _offset_norm(norm: Callable[..., Tensor], module: Any, x: Tensor) -> Tensor:
    return norm(x, 1 + module.weight.to(accumulator_dtype(x.dtype)), module.eps)


def _as_offset_norm(module: Any, inputs: Callable[[int], Tensor]) -> Forward | None:
    """Gemma's and MiniMax-M3's, whose gain is one more than the weight."""
    weight = module._parameters.get("weight")
    if len(module._parameters) != 1 or weight is None or weight.dim() != 1 or not fusion.takes_one(module):
        return None
    x = inputs(len(weight)) + 1
    same = fusion.same(lambda: _offset_norm(fused.wide_norm_definition, module, x), lambda: module(x))
    return partial(_offset_norm, fused.wide_norm) if same else None


def _lora(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Scales an adapter between its two products, where a token has only `rank` values."""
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


def _as_lora(module: Any, inputs: Callable[[int], Tensor]) -> Forward | None:
    """peft's own layer around a linear one, and none of its subclasses for quantized weights."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    x = inputs(module.in_features)
    module.scaling = dict.fromkeys(module.scaling, 2.0)  # which rounds alike in either place
    return _lora if fusion.same(lambda: _lora(module, x), lambda: module(x)) else None
