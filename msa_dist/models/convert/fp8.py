"""Takes over the linear layers inside a converted model's decoder layers, to keep results or use FP8."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from msa_dist.memory.checkpoint import slot_for
from msa_dist.models.conversion import converted_backbone, decoder_layers
from msa_dist.nn.linear import PlainProducts, is_plain_linear, linear
from msa_dist.op.tracing import untraced

FP8_SCALINGS = ("tensorwise", "rowwise")
# A router's narrow product gains nothing from FP8, and its rounding would change the experts.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def linear_layers(model: nn.Module) -> Iterator[tuple[int, str, nn.Linear]]:
    """Each with its decoder layer's number and its name in that. Indexers and adapters are left out."""
    for number, layer in enumerate(decoder_layers(model)):
        for name, module in layer.named_modules():
            apart = any(part == "indexer" or part.startswith("lora_") for part in name.split("."))
            if is_plain_linear(module) and not apart:
                yield number, name, module


@untraced
def _forward(module: Any, input: Tensor) -> Tensor:
    products = vars(module).get("msa_products") if module.training else None
    return linear(input, module.weight, module.bias, products or PlainProducts(), slot_for(module))


def take_over(name: str, module: nn.Linear) -> None:
    own = vars(module)
    if "msa_forward" not in own:
        if "forward" in own:
            raise ValueError(
                f"another library has replaced the forward of {name}, as accelerate's offloading does: "
                "load the model without it"
            )
        own["forward"] = own["msa_forward"] = partial(_forward, module)


def use_fp8(model: nn.Module, scaling: str = "tensorwise") -> None:
    """Runs the decoder layers' linear layers in FP8, with torchao's "tensorwise" or "rowwise" scales.

    It acts in training mode only. The weights keep their dtype, and indexers, adapters, routers, stacked
    experts and the head stay as they are.
    """
    if scaling not in FP8_SCALINGS:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {FP8_SCALINGS}")
    name = converted_backbone(model).config.model_type
    if importlib.util.find_spec("torchao") is None:
        raise ImportError("FP8 needs torchao: install msa-dist's 'fp8' extra")
    from msa_dist.nn.fp8 import ALIGNMENT, Fp8Products

    found = [
        (path, module) for _, path, module in linear_layers(model) if _ROUTERS.isdisjoint(path.split("."))
    ]
    if not found:
        raise ValueError(f"the layers of {name} have no nn.Linear that FP8 could take over")
    for path, module in found:
        if module.in_features % ALIGNMENT or module.out_features % ALIGNMENT:
            raise ValueError(
                f"{path} is {module.in_features} × {module.out_features}, and FP8 needs multiples of "
                f"{ALIGNMENT}: train this model in bfloat16"
            )
    for path, module in found:
        take_over(path, module)
        vars(module)["msa_products"] = Fp8Products(scaling)
