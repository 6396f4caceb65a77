"""Packs a recipe's frozen linear layers into 4 bits."""

import re
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from msa_dist.models.probe.replica import survives
from msa_dist.models.quantized import quantizable
from msa_dist.nn import nf4
from msa_dist.nn.linear import Nf4Linear


def _in_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for name, module in quantizable(model).items() if re.search(r"\.\d+\.", name)]


def _can_quantize(model: nn.Module) -> bool:
    """Whether the family only calls those layers. Some read a weight, or cast to its dtype."""

    def hide_weights(replica: nn.Module) -> None:
        for module in _in_layers(replica):
            vars(module)["forward"] = partial(lambda w, b, x: F.linear(x, w, b), module.weight, module.bias)
            module.weight = nn.Parameter(torch.zeros(1, 1, dtype=torch.uint8), requires_grad=False)

    return survives(model, hide_weights)


def quantize(model: nn.Module, device: torch.device | None) -> None:
    """Packs the `quantizable` weights, one at a time on `device`. With None it only makes room for them."""
    if not _in_layers(model):
        raise ValueError(f"the layers have no linear layer whose inputs are a multiple of {nf4.BLOCK}")
    if not _can_quantize(model):
        raise ValueError(
            f"{type(model).__name__} reads its linear layers' weights itself, so none can be packed"
        )
    for module in _in_layers(model):
        weight = module.weight.detach()
        if not any(weight.stride()):  # another pipeline stage's
            packed = torch.zeros((), dtype=torch.uint8).expand(nf4.packed_shape(weight.shape))
        elif device is not None:
            packed = nf4.pack(weight.to(device)).cpu()
        else:
            packed = weight.new_empty(nf4.packed_shape(weight.shape), dtype=torch.uint8)
        module.__class__ = Nf4Linear
        module.weight = nn.Parameter(packed, requires_grad=False)
