"""Chooses the keys that a recipe leaves out and that fit it to its devices."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch

from msa_dist.data.cache import digest_of
from msa_dist.engines.deepspeed_config import users_zero_stage
from msa_dist.errors import UserError
from msa_dist.memory.budget import GIB
from msa_dist.plan import search
from msa_dist.plan.checks import Family
from msa_dist.plan.hardware import Cluster
from msa_dist.plan.host import local_tokens
from msa_dist.plan.shape import ModelShape
from msa_dist.recipe.keys import DEVICE_KEYS, Recipe
from msa_dist.recipe.phases import phases_of

log = logging.getLogger(__name__)

# Beyond this share of a GPU's memory, no error of the planner's would let a run fit.
_HOPELESS = 1.15
# Rough, in elements: what a layer saves for each channel of a token's hidden state, and bytes a weight.
_ACTIVATIONS, _TRAINING_STATE = 24, 18


def choose_without_devices(recipe: Recipe, *, on_gpu: bool) -> None:
    recipe.choose("model.fuse", on_gpu, f"it pays {'on' if on_gpu else 'only on'} a GPU")
    if (stage := users_zero_stage(recipe.parallel)) is not None:
        recipe.choose("parallel.zero_stage", stage, "as parallel.deepspeed has it")


class Placer:
    """Makes the choice once for each set of batches. Every rank comes to the same."""

    def __init__(self, family: Family, cluster: Cluster, device: torch.device, dtype: torch.dtype) -> None:
        self._family, self._cluster, self._device, self._dtype = family, cluster, device, dtype

    def place(self, recipe: Recipe, earlier: Mapping[str, Any] | None) -> None:
        """Takes over the choices of an `earlier`, stored recipe if nothing that they rest on has changed."""
        chosen, keys = recipe.chosen, ("model.fuse", *search.RUN_KEYS)
        chosen.phases, chosen.planned_for = {}, self._premises(recipe)
        if earlier and (had := earlier.get("chosen", {})).get("planned_for") == chosen.planned_for:
            chosen.phases = had["phases"]
            chosen.reasons |= {name: had["reasons"][name] for name in chosen.phases}
            for key in filter(recipe.is_open, keys):
                recipe.choose(key, functools.reduce(dict.get, key.split("."), earlier), had["reasons"][key])  # type: ignore[arg-type]
            return
        choose_without_devices(recipe, on_gpu=self._device.type == "cuda")
        if self._device.type == "cpu":
            return self._place_safely(recipe, "a rough estimate for the CPU")
        try:
            search.check_modelled(recipe)
            model = ModelShape.of(recipe.model, self._family.config)
        except UserError as error:
            log.warning("The settings left out are safe ones, perhaps not the fastest, since %s", error)
            return self._place_safely(recipe, "a rough estimate, for want of a plan")
        self._place_as_planned(recipe, search.best_plan(recipe, model, self._cluster))

    def _premises(self, recipe: Recipe) -> str:
        cluster, model = self._cluster, recipe.model
        given = {key: recipe[key] for key in DEVICE_KEYS if key not in recipe.chosen.left_out}
        batches = [(x.name, x.seq_len, x.batch_size, x.frozen) for x in phases_of(recipe, cluster.world_size)]
        stages = [(stage.cp, stage.micro_batch_size) for stage in recipe.stages]
        devices = self._device.type, cluster.network, cluster.nodes, cluster.gpu.memory // GIB
        computing = self._dtype, model.backend, model.fp8, recipe.parallel.pipeline, recipe.parallel.deepspeed
        given["tables"] = model.train_special_tokens
        return digest_of((given, batches, stages, devices, cluster.host_memory // GIB, computing))

    def _place_as_planned(self, recipe: Recipe, plan: search.JobPlan) -> None:
        needed, there = plan.memory.peak / GIB, self._cluster.gpu.memory / GIB
        if not plan.fits:
            on_host, of_host = plan.memory.host / GIB, self._cluster.host_memory / GIB
            shortage = (
                f"the smallest plan needs {needed:.1f} GiB of a GPU's {there:.1f}, and {on_host:.0f} of a "
                f"rank's {of_host:.0f} on the host: use more GPUs, shorter sequences or model.lora.rank 16, "
                "and leave the memory keys out"
            )
            if needed > _HOPELESS * there:
                raise UserError(shortage)
            log.warning("Memory may run out, since %s", shortage)
        for key in search.RUN_KEYS:
            recipe.choose(
                key, plan.job.recipe[key], f"the shortest plan for {self._cluster.world_size} GPU(s)"
            )
        for phase in plan.phases:
            name, peak = phase.job.phase.name, phase.memory.peak / GIB
            recipe.chosen.phases[name] = search.settings_of(phase.job.phase)
            recipe.chosen.reasons[name] = (
                f"the plan needs {peak:.1f} of {there:.1f} GiB, and projects {phase.step.total:.3g} s a step"
            )

    def _place_safely(self, recipe: Recipe, reason: str) -> None:
        """All ranks share each sequence if they can, and whatever might not fit is saved."""
        cluster, anatomy, on_gpu = self._cluster, self._family.anatomy, self._device.type == "cuda"
        room, bytes_a_weight = cluster.usable_memory / 2, self._dtype.itemsize
        state = self._family.model.num_parameters() * (
            bytes_a_weight if recipe.model.lora.rank else _TRAINING_STATE
        )
        partitions = state > room and cluster.world_size > recipe.parallel.pipeline == 1
        partitions = partitions and not recipe.model.quantize
        for key, value in zip(search.RUN_KEYS, (3 if partitions else 1, 1, False), strict=True):
            recipe.choose(key, value, reason)
        for phase in phases_of(recipe, cluster.world_size):
            if anatomy.unshardable and not search.has_own_degree(recipe, phase):
                phase = phase.placed({"cp": 1})
            inputs = local_tokens(phase) * self._family.config.hidden_size * bytes_a_weight * anatomy.depth
            is_large = inputs * _ACTIVATIONS > room or (on_gpu and state > room)
            rung = 3 if inputs > room / 2 and on_gpu else int(is_large)
            saving = search.savings(recipe, phase, cluster, is_large and self._family.can_tile)[rung]
            if not on_gpu:  # where the peak that a budget goes by never falls
                saving.pop("budget_gib", None)
            recipe.chosen.phases[phase.name] = search.settings_of(phase.placed(saving))
            recipe.chosen.reasons[phase.name] = reason
