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
from msa_dist.experts.find import routed_experts
from msa_dist.experts.stored import StoredExperts
from msa_dist.integrations.deepspeed.internals import is_partitioned, partition, register_expert_groups
from msa_dist.models.conversion import conversion_of
from msa_dist.models.load.placeholders import stand_in
from msa_dist.models.overrides import Change, fast_function_of
from msa_dist.models.sharded import full_shape, mark_as_expert
from msa_dist.nn.experts import PROJECTIONS, Routing, grouped_linear
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.model_config import blamed_on, is_pretrained
from msa_dist.recipe.phases import mesh_of

LORA_TARGET = "experts"


def adapts_experts(recipe: Recipe) -> bool:
    return recipe.model.lora.rank > 0 and LORA_TARGET in recipe.model.lora.targets


def add_adapters(network: Any, rank: int) -> None:
    """Adds a LoRA adapter to each expert's projections. They have no values until `spread_experts`."""
    for module in routed_experts(network).values():
        for name in PROJECTIONS:
            weight = getattr(module, name)
            experts, outputs, inputs = full_shape(weight)
            setattr(module, f"lora_A_{name}", stand_in((experts, rank, inputs), weight.dtype))
            setattr(module, f"lora_B_{name}", stand_in((experts, outputs, rank), weight.dtype))


def spread_experts(network: Any, recipe: Recipe, *, resuming: bool) -> None:
    """Collective. Leaves this rank its experts, and reads them unless a checkpoint is about to fill them.

    If ZeRO-3 has partitioned the other weights, it partitions these too, layer by layer, and the ranks that
    hold the same experts take turns at reading them.
    """
    from msa_dist.integrations.deepspeed.auto_ep import Exchange

    mesh, lora, ep = mesh_of(recipe), recipe.model.lora, recipe.parallel.ep
    if ep > 1:
        register_expert_groups(mesh, recipe.parallel.timeout_s)
    with failing_together(), blamed_on("model.path"):
        reads = ep > 1 and is_pretrained(recipe.model) and not resuming
        base = StoredExperts(str(recipe.model.path)) if reads else None
    partitioned = next((x for x in network.parameters() if is_partitioned(x)), None)
    conversion = conversion_of(network)
    for index, layer in enumerate(conversion.layers):
        modules, reader = routed_experts(layer).values(), index % mesh.expert_replicas
        fills = not resuming and (partitioned is None or mesh.expert_replica == reader)
        with failing_together(), blamed_on("model.path"):
            for module in modules:
                _keep_share(module, index, recipe, base, fills=fills)
        for module in modules:
            conversion.wrap(
                module, Change.SPREAD_EXPERTS, partial(_forward, ep, lora.alpha / max(lora.rank, 1))
            )
            if ep > 1:
                module.exchange = Exchange(module.num_experts, ep)
                for name, weight in module.named_parameters():
                    mark_as_expert(weight, ep)
                    if partitioned is not None and name in PROJECTIONS:
                        _partition(weight, mesh.expert_replica_group(), reader, like=partitioned)


def _partition(weight: Tensor, replicas: dist.ProcessGroup, reader: int, *, like: Tensor) -> None:
    """Partitions a weight, which the `reader` among the `replicas` has read, as ZeRO-3 did `like`."""
    weight.data = weight.data.to(like.device)
    dist.broadcast(weight.data, group=replicas, group_src=reader)
    partition([weight], like=like, group=replicas)


def _keep_share(module: Any, layer: int, recipe: Recipe, base: StoredExperts | None, *, fills: bool) -> None:
    own = mesh_of(recipe).own_experts(module.num_experts)
    for name, whole in list(module.named_parameters()):
        if recipe.parallel.ep == 1 and name in PROJECTIONS:
            continue
        share = torch.empty(len(own), *full_shape(whole)[1:], dtype=whole.dtype)
        if name not in PROJECTIONS:
            _start_adapters(share, name, own, f"{recipe.seed} {layer}")
        elif fills and base is not None:
            base.read(layer, name, own, share)
        elif fills:
            share.copy_(whole.detach()[own.start : own.stop])
        setattr(module, name, nn.Parameter(share))


def _start_adapters(adapters: Tensor, name: str, experts: range, seed: str) -> None:
    """Initializes adapters as peft does. Each has its own generator, so `ep` does not change its values."""
    if name.startswith("lora_B"):
        adapters.zero_()
        return
    for expert, down in zip(experts, adapters, strict=True):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {expert}".encode()))
        down.copy_(torch.empty(down.shape).uniform_(-1, 1, generator=generator) / math.sqrt(down.shape[1]))


def _forward(
    degree: int, lora_scale: float, module: Any, _: Any, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """In place of the family's forward, which knows neither other ranks' experts nor adapters."""
    from msa_dist.integrations.deepspeed.auto_ep import on_experts_ranks

    def project(name: str, rows: Tensor, ends: Tensor) -> Tensor:
        result = grouped_linear(rows, getattr(module, name), ends)
        if hasattr(module, f"lora_A_{name}"):
            down, up = getattr(module, f"lora_A_{name}"), getattr(module, f"lora_B_{name}")
            # A grouped product takes rows of whole 16 bytes.
            padding = -down.shape[1] % (16 // down.itemsize)
            narrow = grouped_linear(rows, F.pad(down, (0, 0, 0, padding)), ends) * lora_scale
            result = result + grouped_linear(narrow, F.pad(up, (0, padding)), ends)
        return result

    def compute(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        both = project("gate_up_proj", rows, ends)
        if fused:
            return project("down_proj", fused.gate(both, None, weights), ends)
        return project("down_proj", (module._apply_gate(both) * weights).to(both.dtype), ends)

    fused = fast_function_of(module)
    routing = Routing(chosen, module.num_experts)
    inputs = *routing.dispatch(hidden, weights), routing.ends
    return routing.combine(compute(*inputs) if degree == 1 else on_experts_ranks(compute, *inputs, degree))
