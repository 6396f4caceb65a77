"""Leaves each rank its share of the routed experts, and gives them LoRA adapters."""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist.integrations.deepspeed.parameters import full_shape, mark_as_expert
from msa_dist.integrations.transformers.conversion import decoder_layers
from msa_dist.integrations.transformers.experts import PROJECTIONS, routed_experts
from msa_dist.integrations.transformers.stored_experts import StoredExperts
from msa_dist.train.model_config import blamed_on, is_pretrained
from msa_dist.train.ranks import failing_together
from msa_dist.train.recipe import Recipe

LORA_TARGET = "experts"


def adapts_experts(recipe: Recipe) -> bool:
    return recipe.model.lora.rank > 0 and LORA_TARGET in recipe.model.lora.targets


def add_adapters(network: Any, rank: int) -> None:
    """One for each expert's projection, started as peft starts a linear layer's."""
    for module in routed_experts(network).values():
        for name in PROJECTIONS:
            weight = getattr(module, name)
            experts, outputs, inputs = full_shape(weight)
            down = torch.empty(experts, rank, inputs).uniform_(-1, 1) / math.sqrt(inputs)
            setattr(module, f"lora_A_{name}", nn.Parameter(down.to(weight.dtype)))
            setattr(
                module,
                f"lora_B_{name}",
                nn.Parameter(torch.zeros(experts, outputs, rank, dtype=weight.dtype)),
            )


def spread_experts(network: Any, recipe: Recipe, *, resuming: bool) -> None:
    """Collective. Reads a pretrained model's own experts, unless a checkpoint is about to fill them."""
    from msa_dist.integrations.deepspeed import expert_exchange

    parallel, lora = recipe.parallel, recipe.model.lora
    found = [
        (index, module)
        for index, layer in enumerate(decoder_layers(network))
        for module in routed_experts(layer).values()
    ]
    for _, module in found:
        module.forward = partial(_forward, module, parallel.ep, lora.alpha / max(lora.rank, 1))
    if parallel.ep == 1:
        return
    expert_exchange.start_groups(parallel.ep, parallel.pipeline, parallel.timeout_s)
    with failing_together(), blamed_on("model.path"):
        base = StoredExperts(str(recipe.model.path)) if is_pretrained(recipe.model) and not resuming else None
        for index, module in found:
            module.exchange = expert_exchange.Exchange(module.num_experts, parallel.ep)
            each = module.num_experts // parallel.ep
            own = range(module.num_experts)[dist.get_rank() % parallel.ep * each :][:each]
            for name, whole in list(module.named_parameters()):
                share = torch.empty(each, *full_shape(whole)[1:], dtype=whole.dtype)
                if base is not None and name in PROJECTIONS:
                    base.read(index, name, own, share)
                elif not resuming:
                    share.copy_(whole.detach()[own.start : own.stop])
                setattr(module, name, nn.Parameter(share))
                mark_as_expert(getattr(module, name), parallel.ep)


def _forward(
    module: Any, degree: int, lora_scale: float, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    from msa_dist.integrations.deepspeed.expert_exchange import through_experts

    def project(name: str, rows: Tensor, ends: Tensor) -> Tensor:
        result = _grouped(rows, getattr(module, name), ends)
        if hasattr(module, f"lora_A_{name}"):
            down, up = getattr(module, f"lora_A_{name}"), getattr(module, f"lora_B_{name}")
            # A grouped product takes rows of whole 16 bytes.
            padding = -down.shape[1] % (16 // down.itemsize)
            narrow = _grouped(rows, F.pad(down, (0, 0, 0, padding)), ends) * lora_scale
            result = result + _grouped(narrow, F.pad(up, (0, padding)), ends)
        return result

    def compute(rows: Tensor, ends: Tensor) -> Tensor:
        return project("down_proj", module._apply_gate(project("gate_up_proj", rows, ends)), ends)

    return through_experts(hidden, chosen, weights, module.num_experts, degree, compute)


def _grouped(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    # ZeRO lays weights end to end, so one may start anywhere.
    aligned = weights.clone() if weights.data_ptr() % 16 else weights
    return F.grouped_mm(rows, aligned.mT, offs=ends)
