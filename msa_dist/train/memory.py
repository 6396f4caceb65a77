"""Works out what recomputed layers keep, on the device and on the host.

A segment is a run of `every` layers that are recomputed together, from the input of the first.
"""

import logging
import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from msa_dist.cluster.startup import ranks_on_this_node
from msa_dist.engines.pipeline_stages import split_layers
from msa_dist.errors import UserError
from msa_dist.memory.budget import GIB
from msa_dist.nn import MSAConfig, recompute_layers
from msa_dist.recipe.keys import USABLE_MEMORY, Recipe
from msa_dist.recipe.phases import Phase, sequences_at_once

log = logging.getLogger(__name__)

# The first has start-up's peak, and lacks the optimizer's state.
_MEASURED_STEP = 2


class HostUse(NamedTuple):
    input_every: int
    inputs_gib: float  # with the selections that wait beside them
    attention_gib: float  # of each micro-batch


def in_flight(recipe: Recipe, phase: Phase, pipeline_stage: int = 0) -> int:
    """The micro-batches whose activations a rank holds at once. The first pipeline stage has the most."""
    return min(recipe.parallel.pipeline - pipeline_stage, phase.micro_batches)


def _local_tokens(phase: Phase) -> float:
    return sequences_at_once(phase) * phase.seq_len / phase.cp


def holds_mlp_results(recipe: Recipe, input_every: int, closes_with_norm: bool) -> bool:
    """Whether MLP results are held beside the inputs, so that tiles before a norm do not run thrice."""
    return closes_with_norm and recipe.memory.mlp_tiles > 1 and input_every == 1


def inputs_on_host(recipe: Recipe, layers: int, batches: int, every: int, closes_with_norm: bool) -> int:
    """How many layer inputs the host holds. All but the last inside a segment wait there too."""
    held = 1 + holds_mlp_results(recipe, every, closes_with_norm)
    return recipe.memory.offload_activations * (
        batches * held * math.ceil(layers / every) + max(every - 2, 0)
    )


def selections_on_host(phase: Phase, settings: MSAConfig, every: int) -> int:
    """How many selections of a micro-batch the host holds: in segments, those of a single layer."""
    if every == 1 or phase.cp > 1 or phase.dense:
        return 0
    return sum(role == "F" and settings.served_by(x) == [x] for x, role in enumerate(settings.pattern))


def selection_bytes(phase: Phase, settings: MSAConfig) -> float:
    assert settings.index_heads is not None
    return _local_tokens(phase) * settings.index_heads * settings.topk * torch.int32.itemsize


def groups_cut(settings: MSAConfig, every: int) -> int:
    """IndexShare groups that reach into a later segment, for which the device holds the index."""
    indexers = (layer for layer, role in enumerate(settings.pattern) if role == "F")
    return sum(layer // every != settings.served_by(layer)[-1] // every for layer in indexers)


def host_use(
    recipe: Recipe, phase: Phase, settings: MSAConfig, token_bytes: int, closes_with_norm: bool = False
) -> HostUse:
    """Holds as many of the layers' inputs as `memory.host_gib` allows, and leaves the rest to attention.

    If not all fit, the segments are those that cut the fewest IndexShare groups.
    """
    memory, one_input = recipe.memory, _local_tokens(phase) * token_bytes / GIB
    pipeline_stages = [
        (replace(settings, pattern=settings.pattern[own.start : own.stop]), in_flight(recipe, phase, number))
        for number, own in enumerate(split_layers(settings.pattern, recipe.parallel.pipeline))
    ]

    def needed_gib(own: MSAConfig, batches: int, every: int) -> float:
        inputs = one_input * inputs_on_host(recipe, len(own.pattern), batches, every, closes_with_norm)
        return inputs + batches * selections_on_host(phase, own, every) * selection_bytes(phase, own) / GIB

    def use(every: int, limit: float) -> HostUse:
        """One setting serves all pipeline stages, so the fullest decides."""
        inputs = [(needed_gib(own, batches, every), batches) for own, batches in pipeline_stages]
        return HostUse(every, max(inputs)[0], min((limit - gib) / batches for gib, batches in inputs))

    if memory.host_gib is None:
        return use(1, 0)._replace(attention_gib=0.0)
    lengths = range(2, max(len(own.pattern) for own, _ in pipeline_stages) + 1)
    longer = sorted(lengths, key=lambda every: max(groups_cut(own, every) for own, _ in pipeline_stages))
    choices = [use(x, memory.host_gib) for x in ([1] if recipe.parallel.zero_stage == 3 else [1, *longer])]
    for choice in choices:
        if choice.inputs_gib <= memory.host_gib:
            return choice
    other = "a parallel.zero_stage below 3" if recipe.parallel.zero_stage == 3 else "shorter sequences"
    raise UserError(
        f"memory.host_gib is {memory.host_gib:g}, but in the {phase.name} phase the layers' inputs and "
        f"selections need at least {min(x.inputs_gib for x in choices):.3g} GiB: raise it or parallel.cp, "
        f"or use {other}"
    )


def device_budget_gib(recipe: Recipe, device_bytes: float) -> float | None:
    budget = recipe.memory.budget_gib
    return USABLE_MEMORY * device_bytes / GIB if budget == "auto" else budget


class MemoryBudget:
    """Sets a phase's recomputation. It measures a step that keeps nothing on the device, and spends the rest.

    All ranks make one together. What is kept changes no result, so a resumed run may decide otherwise.
    """

    def __init__(self, model: Any, recipe: Recipe, phase: Phase, host: HostUse, device: torch.device) -> None:
        self._model, self._recipe, self._phase, self._host, self._device = model, recipe, phase, host, device
        self._steps, self._keep_gib = 0, 0.0
        on_host = psutil.virtual_memory().total / ranks_on_this_node()
        total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else on_host
        # Ranks must keep the same, and nodes with the same GPUs can report different totals.
        least = torch.tensor(total, dtype=torch.float64, device=device)
        if recipe.memory.budget_gib == "auto":
            dist.all_reduce(least, op=dist.ReduceOp.MIN)
        self._budget_gib = device_budget_gib(recipe, least.item())
        if host.inputs_gib > on_host / GIB:
            log.warning(
                "The layers' inputs take %.0f GiB of a rank's %.0f of host memory: set memory.host_gib",
                *(host.inputs_gib, on_host / GIB),
            )
        if host.input_every > 1:
            log.info(
                "The host holds the input of one layer in %d; the others run once more", host.input_every
            )
        self._apply()

    def _apply(self) -> None:
        if self._recipe.memory.recompute:
            recompute_layers(
                self._model,
                offload=self._recipe.memory.offload_activations,
                input_every=self._host.input_every,
                keep_gib=self._keep_gib / in_flight(self._recipe, self._phase),
                keep_host_gib=self._host.attention_gib,
            )

    def note_step(self, peak_gib: float, tokens: int) -> None:
        """Collective. Adjusts to a step, given any rank's highest peak and this rank's longest shard."""
        self._steps += 1
        if self._budget_gib is None or self._steps < _MEASURED_STEP:
            return
        if self._steps == _MEASURED_STEP:
            spare = self._budget_gib - self._peak_at_full_length(peak_gib, tokens)
        elif self._keep_gib and peak_gib > self._budget_gib:  # transfers that start early need room too
            spare = self._keep_gib - (peak_gib - self._budget_gib)
        else:
            return
        self._keep_gib = max(spare, 0.0)
        log.info(
            "The step peaked at %.1f of %.1f GiB; recomputation now keeps up to %.1f GiB of results",
            *(peak_gib, self._budget_gib, self._keep_gib),
        )
        self._apply()

    def _peak_at_full_length(self, peak_gib: float, tokens: int) -> float:
        resident = torch.cuda.memory_allocated(self._device) / GIB if self._device.type == "cuda" else 0.0
        most = torch.tensor([resident, tokens], device=self._device)
        dist.all_reduce(most, op=dist.ReduceOp.MAX)
        resident, longest = most.tolist()
        return resident + (peak_gib - resident) * max(_local_tokens(self._phase) / longest, 1)


def limit_fragmentation(recipe: Recipe, device: torch.device) -> None:
    """Turns on expandable segments, since huge tensors leave gaps in the allocator's fixed ones."""
    fills_memory = recipe.memory.budget_gib is not None or recipe.memory.host_gib is not None
    chosen = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if device.type == "cuda" and fills_memory and not chosen:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
