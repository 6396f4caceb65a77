"""Runs the linear layers inside a converted model's decoder layers in FP8."""

import importlib.util
from functools import partial

from torch import nn

from msa_dist.models.conversion import conversion_of
from msa_dist.models.overrides import is_patched
from msa_dist.nn.linear import linear

FP8_SCALINGS = ("tensorwise", "rowwise")
# A router's narrow matmul gains nothing from FP8, and its rounding would change the experts.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def use_fp8(model: nn.Module, scaling: str = "tensorwise") -> None:
    """Runs the decoder layers' linear layers in FP8, with torchao's "tensorwise" or "rowwise" scales.

    It acts in training mode only. The weights keep their dtype, and indexers, adapters, routers, stacked
    experts and the head stay as they are.
    """
    if scaling not in FP8_SCALINGS:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {FP8_SCALINGS}")
    conversion = conversion_of(model)
    if importlib.util.find_spec("torchao") is None:
        raise ImportError("FP8 needs torchao: install msa-dist's 'fp8' extra")
    from msa_dist.nn.fp8 import ALIGNMENT, Fp8Matmuls

    found = [
        (path, module)
        for _, path, module in conversion.linear_layers()
        if _ROUTERS.isdisjoint(path.split("."))
    ]
    if not found:
        raise ValueError(f"the layers of {conversion.backbone.config.model_type} have no nn.Linear for FP8")
    for path, module in found:
        if module.in_features % ALIGNMENT or module.out_features % ALIGNMENT:
            raise ValueError(
                f"{path} is {module.in_features} × {module.out_features}, and FP8 needs multiples of "
                f"{ALIGNMENT}: train this model in bfloat16"
            )
        if is_patched(module):
            raise ValueError(
                f"{path} has a patched forward, as accelerate's offloading gives it, and FP8 would replace "
                "that: patch it after use_fp8, around the forward that is there"
            )
    for _, module in found:
        conversion.use_fast_forward(module, partial(linear, Fp8Matmuls(scaling)))
