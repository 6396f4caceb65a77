"""Which weights train, and the optimizer over them."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from msa_dist.integrations.deepspeed.parameters import full_shape
from msa_dist.nn import is_indexer_parameter
from msa_dist.train.recipe import TrainRecipe


def set_trainable(model: torch.nn.Module, *, frozen: bool, lora: bool) -> None:
    for name, parameter in model.named_parameters():
        trains_later = "lora_" in name or not lora
        parameter.requires_grad_(is_indexer_parameter(name) or (trains_later and not frozen))


def build_optimizer(
    parameters: Mapping[str, torch.nn.Parameter], train: TrainRecipe
) -> torch.optim.Optimizer:
    """Each group says whether it holds `indexer` weights. The learning rates are set before every step."""
    groups: list[dict[str, Any]] = []
    for indexer, decays in itertools.product([False, True], repeat=2):
        members = [
            parameter
            for name, parameter in parameters.items()
            if parameter.requires_grad
            and is_indexer_parameter(name) == indexer
            and (len(full_shape(parameter)) > 1) == decays
        ]
        if members:
            groups.append(
                {"params": members, "indexer": indexer, "weight_decay": train.weight_decay * decays}
            )
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, betas=train.betas, fused=True)
