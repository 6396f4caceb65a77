"""Leaves each rank its share of the routed experts, and gives them LoRA adapters."""

import math
import zlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist.cluster.ranks import failing_together
from msa_dist.experts.find import PROJECTIONS, routed_experts
from msa_dist.experts.stored import StoredExperts
from msa_dist.models.conversion import decoder_layers
from msa_dist.models.load.placeholders import stand_in
from msa_dist.models.sharded import full_shape, mark_as_expert
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.model_config import blamed_on, is_pretrained

LORA_TARGET = "experts"


def adapts_experts(recipe: Recipe) -> bool:
    return recipe.model.lora.rank > 0 and LORA_TARGET in recipe.model.lora.targets


def add_adapters(network: Any, rank: int) -> None:
    """One for each expert's projection. They are stand-ins until `spread_experts` draws a rank's own."""
    for module in routed_experts(network).values():
        for name in PROJECTIONS:
            weight = getattr(module, name)
            experts, outputs, inputs = full_shape(weight)
            setattr(module, f"lora_A_{name}", stand_in((experts, rank, inputs), weight.dtype))
            setattr(module, f"lora_B_{name}", stand_in((experts, outputs, rank), weight.dtype))


def spread_experts(network: Any, recipe: Recipe, *, resuming: bool) -> None:
    """Collective. Reads a pretrained model's own experts, unless a checkpoint is about to fill them.

    If ZeRO-3 has partitioned the other weights, these follow layer by layer, and the ranks that have the same
    experts take turns at reading them.
    """
    from msa_dist.experts import exchange as expert_exchange

    parallel, lora, ep = recipe.parallel, recipe.model.lora, recipe.parallel.ep
    if ep > 1:
        expert_exchange.start_groups(ep, parallel.pipeline, parallel.timeout_s)
    with failing_together(), blamed_on("model.path"):
        reads = ep > 1 and is_pretrained(recipe.model) and not resuming
        base = StoredExperts(str(recipe.model.path)) if reads else None
    partitioned = next((x for x in network.parameters() if hasattr(x, "ds_id")), None)
    for index, layer in enumerate(decoder_layers(network)):
        modules, reader = routed_experts(layer).values(), index % (dist.get_world_size() // ep)
        fills = not resuming and (partitioned is None or dist.get_rank() // ep == reader)
        with failing_together(), blamed_on("model.path"):
            for module in modules:
                _keep_share(module, index, recipe, base, fills=fills)
        for module in modules:
            module.forward = partial(_forward, module, ep, lora.alpha / max(lora.rank, 1))
            if ep > 1:
                module.exchange = expert_exchange.Exchange(module.num_experts, ep)
                for name, weight in module.named_parameters():
                    mark_as_expert(weight, ep)
                    if partitioned is not None and name in PROJECTIONS:
                        expert_exchange.partition(weight, ep, reader, like=partitioned)


def _keep_share(module: Any, layer: int, recipe: Recipe, base: StoredExperts | None, *, fills: bool) -> None:
    ep = recipe.parallel.ep
    each = module.num_experts // ep
    own = range(module.num_experts)[dist.get_rank() % ep * each :][:each]
    for name, whole in list(module.named_parameters()):
        if ep == 1 and name in PROJECTIONS:
            continue
        share = torch.empty(each, *full_shape(whole)[1:], dtype=whole.dtype)
        if name not in PROJECTIONS:
            _start_adapters(share, name, own, f"{recipe.seed} {layer}")
        elif fills and base is not None:
            base.read(layer, name, own, share)
        elif fills:
            share.copy_(whole.detach()[own.start : own.stop])
        setattr(module, name, nn.Parameter(share))


def _start_adapters(adapters: Tensor, name: str, experts: range, seed: str) -> None:
    """As peft starts a linear layer's. Each has its own generator, so that no rank draws another's."""
    if name.startswith("lora_B"):
        adapters.zero_()
        return
    for expert, down in zip(experts, adapters, strict=True):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {expert}".encode()))
        down.copy_(torch.empty(down.shape).uniform_(-1, 1, generator=generator) / math.sqrt(down.shape[1]))


def _forward(
    module: Any, degree: int, lora_scale: float, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    from msa_dist.experts.exchange import through_experts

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
