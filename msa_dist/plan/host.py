"""Works out what recomputed layers keep in host memory, for the trainer and the planner alike.

A segment is a run of `every` layers that are recomputed together, from the input of the first.
"""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import torch

from msa_dist.engines.pipeline_stages import split_layers
from msa_dist.errors import UserError
from msa_dist.memory.budget import GIB
from msa_dist.nn import MSAConfig
from msa_dist.recipe.keys import USABLE_MEMORY, Recipe
from msa_dist.recipe.phases import Phase, sequences_at_once


class HostUse(NamedTuple):
    input_every: int
    inputs_gib: float  # with the selections that wait beside them
    attention_gib: float  # of each micro-batch


def in_flight(recipe: Recipe, phase: Phase, pipeline_stage: int = 0) -> int:
    """The micro-batches whose activations a rank holds at once. The first pipeline stage has the most."""
    return min(recipe.parallel.pipeline - pipeline_stage, phase.micro_batches)


def local_tokens(phase: Phase) -> float:
    return sequences_at_once(phase) * phase.seq_len / phase.cp


def holds_mlp_results(phase: Phase, input_every: int, closes_with_norm: bool) -> bool:
    """Whether MLP results are held beside the inputs, so that tiles before a norm do not run thrice."""
    return closes_with_norm and phase.memory.mlp_tiles > 1 and input_every == 1


def inputs_on_host(phase: Phase, layers: int, batches: int, every: int, closes_with_norm: bool) -> int:
    """How many layer inputs the host holds. All but the last inside a segment wait there too."""
    held = 1 + holds_mlp_results(phase, every, closes_with_norm)
    return phase.memory.offload_activations * (batches * held * math.ceil(layers / every) + max(every - 2, 0))


def selections_on_host(phase: Phase, settings: MSAConfig, every: int) -> int:
    """How many selections of a micro-batch the host holds: in segments, those of a single layer."""
    if every == 1 or phase.cp > 1 or phase.dense:
        return 0
    return len(re.findall("F(?!D*S)", settings.pattern))


def selection_bytes(phase: Phase, settings: MSAConfig) -> float:
    assert settings.index_heads is not None
    return local_tokens(phase) * settings.index_heads * settings.topk * torch.int32.itemsize


def groups_cut(settings: MSAConfig, every: int) -> int:
    """IndexShare groups that reach into a later segment, for which the device holds the index."""
    groups = re.finditer("F[DS]*S", settings.pattern)
    return sum(group.start() // every != (group.end() - 1) // every for group in groups)


def host_use(
    recipe: Recipe, phase: Phase, settings: MSAConfig, token_bytes: int, closes_with_norm: bool = False
) -> HostUse:
    """Holds as many of the layers' inputs as `memory.host_gib` allows, and leaves the rest to attention.

    If not all fit, the segments are those that cut the fewest IndexShare groups.
    """
    memory, one_input = phase.memory, local_tokens(phase) * token_bytes / GIB
    pipeline_stages = [
        (replace(settings, pattern=settings.pattern[own.start : own.stop]), in_flight(recipe, phase, number))
        for number, own in enumerate(split_layers(settings.pattern, recipe.parallel.pipeline))
    ]

    def needed_gib(own: MSAConfig, batches: int, every: int) -> float:
        inputs = one_input * inputs_on_host(phase, len(own.pattern), batches, every, closes_with_norm)
        return inputs + batches * selections_on_host(phase, own, every) * selection_bytes(phase, own) / GIB

    def use(every: int, limit: float) -> HostUse:
        """One setting serves all pipeline stages, so the fullest decides."""
        inputs = [(needed_gib(own, batches, every), batches) for own, batches in pipeline_stages]
        return HostUse(every, max(inputs)[0], min((limit - gib) / batches for gib, batches in inputs))

    if memory.host_gib is None:
        return use(1, 0)._replace(attention_gib=0.0)
    if (all_inputs := use(1, memory.host_gib)).inputs_gib <= memory.host_gib:
        return all_inputs
    lengths = range(2, max(len(own.pattern) for own, _ in pipeline_stages) + 1)
    longer = sorted(lengths, key=lambda every: max(groups_cut(own, every) for own, _ in pipeline_stages))
    choices = [all_inputs, *(use(x, memory.host_gib) for x in longer if recipe.parallel.zero_stage < 3)]
    for choice in choices:
        if choice.inputs_gib <= memory.host_gib:
            return choice
    other = "a parallel.zero_stage below 3" if recipe.parallel.zero_stage == 3 else "shorter sequences"
    raise UserError(
        f"memory.host_gib is {memory.host_gib:g}, but in the {phase.name} phase the layers' inputs and "
        f"selections need at least {min(x.inputs_gib for x in choices):.3g} GiB: raise it or parallel.cp, "
        f"or use {other}"
    )


def device_budget_gib(phase: Phase, device_bytes: float) -> float | None:
    budget = phase.memory.budget_gib
    return USABLE_MEMORY * device_bytes / GIB if budget == "auto" else budget
