"""Tries every way to spread a recipe over a cluster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

from msa_dist.errors import UserError
from msa_dist.parallel.cost import possible_splits
from msa_dist.plan.checks import check_against_family, check_against_model, check_recipe
from msa_dist.plan.hardware import Cluster
from msa_dist.plan.job import Job, ModelShape
from msa_dist.plan.memory import Memory, peak_memory, spend_budget
from msa_dist.plan.schedule import PhasePlan, plan_phase
from msa_dist.plan.timing import StepTime, StepTraffic
from msa_dist.recipe.keys import MemoryRecipe, Recipe
from msa_dist.recipe.phases import last_batches, phases_of

_MLP_TILES = 8


@dataclass(frozen=True)
class JobPlan:
    """One way to run a recipe. Traffic and time are those of the last phase's step.

    `memory` is what the fullest phase and rank need, and `peak` what they take once the budget is spent.
    `sent` is that of the rank that sends most.
    """

    pipeline_stages: list[Job]
    memory: Memory
    peak: float
    sent: StepTraffic
    phases: tuple[PhasePlan, ...]

    @property
    def job(self) -> Job:
        return self.pipeline_stages[0]

    @property
    def job_seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def step(self) -> StepTime:
        return self.phases[-1].step

    @property
    def fits(self) -> bool:
        return self.memory.peak <= self.job.cluster.usable_memory


def estimate(recipe: Recipe, model: ModelShape, cluster: Cluster) -> JobPlan:
    """Plans the recipe as it is. Raises what the trainer would, if the recipe cannot run on this cluster."""
    _check_modelled(recipe)
    check_recipe(recipe, cluster.world_size)
    check_against_model(recipe, cluster.world_size, model.msa)
    check_against_family(recipe, cluster.world_size, model.family)
    phases = [
        [Job(recipe, phase, model, cluster, number) for number in range(recipe.parallel.pipeline)]
        for phase in phases_of(recipe, cluster.world_size)
    ]
    memory = max(map(peak_memory, chain(*phases)), key=lambda memory: memory.peak)
    phases = list(map(spend_budget, phases))
    return JobPlan(
        phases[-1],
        memory,
        max(peak_memory(job).peak for job in chain(*phases)),
        max(map(StepTraffic.of, phases[-1]), key=lambda sent: sent.total.total),
        tuple(map(plan_phase, phases)),
    )


def ranked_plans(recipe: Recipe, model: ModelShape, cluster: Cluster) -> list[JobPlan]:
    """The plans that fit, the shortest job first, and then the others, smallest first.

    Each saves no more memory than it must, and at least as much as the recipe says. One that
    recomputes spends the spare memory on results.
    """
    plans, refusals = [], []
    for spread in _spreads(recipe, model, cluster):
        try:
            for memory in _savings(recipe.memory):
                plan = estimate(replace(spread, memory=memory), model, cluster)
                if plan.fits:
                    break
            plans.append(plan)
        except UserError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return sorted(plans, key=_rank)


def _rank(plan: JobPlan) -> tuple[float, ...]:
    """A ring that sends as much as the all-gather loses to it, by launching more kernels."""
    return 0 if plan.fits else plan.memory.peak, plan.job_seconds, plan.job.split.strategy == "ring"


def _check_modelled(recipe: Recipe) -> None:
    for key, value, unknown in [
        ("model.dtype", "bfloat16", recipe.model.dtype == "float32"),
        ("model.backend", "auto", recipe.model.backend in ("torch", "flash_msa")),
    ]:
        if unknown:
            raise UserError(f"there is no model of memory and time for this {key}: plan with --{key} {value}")


def _spreads(recipe: Recipe, model: ModelShape, cluster: Cluster) -> Iterator[Recipe]:
    """The parallel settings to try. Every rank gets a sequence, and every pipeline stage whole nodes."""
    for pipeline, groups in product(_divisors(cluster.nodes), _divisors(cluster.world_size)):
        ranks = cluster.world_size // pipeline
        if ranks % groups or pipeline * groups > max(1, last_batches(recipe).batch_size):
            continue
        cp, eps = ranks // groups, _expert_degrees(model, ranks, cluster.network.node_size)
        zero_stages = [1] if pipeline > 1 else range(recipe.parallel.offload_optimizer, 4)
        for split, ep, zero_stage in product(possible_splits(model.attention.heads, cp), eps, zero_stages):
            settings: dict[str, Any] = {"pipeline": pipeline, "cp": cp, "ep": ep, "zero_stage": zero_stage}
            settings["strategy"] = split.strategy if cp > 1 else "allgather"
            settings["head_degree"] = 1 if split.strategy == "heads" else split.head_degree
            yield replace(recipe, parallel=replace(recipe.parallel, **settings))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _expert_degrees(model: ModelShape, ranks: int, node_size: int) -> list[int]:
    """None spreads the experts over part of a node."""
    most = math.gcd(model.spreadable_experts, ranks)
    return [ep for ep in _divisors(most) if ep == 1 or ep >= math.gcd(most, node_size)]


def _savings(least: MemoryRecipe) -> list[MemoryRecipe]:
    budget = "auto" if least.budget_gib is None else least.budget_gib
    recomputed = replace(least, recompute=True, budget_gib=budget)
    tiled = replace(recomputed, mlp_tiles=max(least.mlp_tiles, _MLP_TILES))
    savings = [recomputed, tiled, replace(tiled, offload_activations=True)]
    return savings if least.recompute else [least, *savings]
