"""Linear layers with 4-bit weights: bitsandbytes' own in a user's model, and `Nf4Linear` in recipes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.sharded import full_shape, whole
from msa_dist.nn import nf4
from msa_dist.nn.linear import Nf4Linear, base_linears

_LARGEST_WEIGHT = 16  # of a trained model, by far


def is_router(name: str) -> bool:
    """A router's narrow matmul gains nothing from fewer bits, and its rounding would change the experts."""
    return any(part in ("gate", "router", "shared_expert_gate") for part in name.split("."))


def is_quantized(module: nn.Module) -> bool:
    is_theirs = any(cls.__name__ == "Linear4bit" for cls in type(module).__mro__)
    return isinstance(module, Nf4Linear) or (is_theirs and isinstance(module, nn.Linear))


def dense_weight(module: Any) -> Tensor:
    """All values of a projection's weight."""
    if not is_quantized(module):
        return whole(module.weight)
    if isinstance(module, Nf4Linear):
        return nf4.unpacked(module.weight, torch.float32)
    module.state_dict()  # undoes the layout that it takes for inference on some CPUs
    return nf4.import_bitsandbytes().dequantize_4bit(module.weight.data, module.weight.quant_state)


def count_weights(parameter: Tensor) -> int:
    """Those that it stands for, if it is packed."""
    count = full_shape(parameter).numel()
    return int(count / nf4.BYTES_A_WEIGHT) if parameter.dtype == torch.uint8 else count


def check_quantization(model: Any) -> None:
    """Raises unless the model's weights are floating-point, or bitsandbytes' 4 bits outside the indexers."""
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        raise ValueError(
            "the model is quantized, and only BitsAndBytesConfig(load_in_4bit=True) converts: load it so, or "
            "in floating point, which FineGrainedFP8Config and Mxfp4Config give with dequantize=True"
        )
    for name, module in model.named_modules():
        if is_quantized(module) and ".indexer." in name:
            raise ValueError(
                f"{name} is quantized, so it cannot train: load the model with msa_dist.from_pretrained"
            )
        if isinstance(module, nn.Linear) and _lacks_its_scale(module.weight):
            raise ValueError(
                f"{name} holds FP8 values that were loaded without their scales: take the model's "
                "unquantized release, or train it with a recipe, which dequantizes it"
            )


def _lacks_its_scale(weight: Tensor) -> bool:
    if (
        type(weight) is not nn.Parameter
        or weight.is_meta
        or weight.dim() != 2
        or not weight.is_floating_point()
    ):
        return False
    row = weight.detach()[:1].cpu().float()
    return bool((row.abs() > _LARGEST_WEIGHT).any()) and torch.equal(row.to(torch.float8_e4m3fn).float(), row)


@contextlib.contextmanager
def sparing_indexers(model: nn.Module) -> Iterator[None]:
    """transformers quantizes the modules whose class is exactly `nn.Linear`. Meanwhile no indexer's is."""
    spared = [x for name, x in model.named_modules() if ".indexer." in name and type(x) is nn.Linear]
    for module in spared:
        module.__class__ = type("Linear", (nn.Linear,), {})
    yield
    for module in spared:
        module.__class__ = nn.Linear


def quantizable(layers: nn.Module) -> dict[str, nn.Linear]:
    """Of decoder layers, the linear layers whose rows are whole blocks, but for routers and indexers."""
    linears = base_linears(layers)
    return {name: x for name, x in linears if x.in_features % nf4.BLOCK == 0 and not is_router(name)}
