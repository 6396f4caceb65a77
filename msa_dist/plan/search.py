"""Tries every way to spread a recipe over a cluster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from msa_dist.parallel.cost import Traffic, possible_splits
from msa_dist.plan.hardware import Cluster
from msa_dist.plan.job import Job, ModelShape
from msa_dist.plan.memory import Memory, peak_memory, spend_budget
from msa_dist.plan.schedule import PhasePlan, plan_phase
from msa_dist.plan.timing import attention_traffic, expert_traffic
from msa_dist.plan.zero import zero_traffic
from msa_dist.train.checks import check_against_model, check_recipe
from msa_dist.train.errors import UserError
from msa_dist.train.loop.phases import phases_of
from msa_dist.train.recipe import MemoryRecipe, Recipe

_MLP_TILES = 8


@dataclass(frozen=True)
class JobPlan:
    """Memory is that of the fullest phase; traffic and time are those of one step of the last.

    `memory` is what the job needs, and `peak` what it takes once its budget is spent.
    """

    job: Job
    memory: Memory
    peak: float
    attention_traffic: Traffic
    zero_traffic: Traffic
    expert_traffic: Traffic
    phases: tuple[PhasePlan, ...]

    @property
    def job_seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def traffic(self) -> Traffic:
        return self.attention_traffic + self.zero_traffic + self.expert_traffic

    @property
    def compute_seconds(self) -> float:
        return self.phases[-1].step.computing

    @property
    def seconds(self) -> float:
        return self.phases[-1].step_seconds

    @property
    def fits(self) -> bool:
        return self.memory.peak <= self.job.cluster.usable_memory


def estimate(recipe: Recipe, model: ModelShape, cluster: Cluster) -> JobPlan:
    """Raises what the trainer would, if the recipe cannot run on this cluster."""
    _check_modelled(recipe)
    check_recipe(recipe, cluster.world_size)
    check_against_model(recipe, cluster.world_size, model.msa)
    if model.spreadable_experts % recipe.parallel.ep:
        raise UserError(f"parallel.ep {recipe.parallel.ep} must divide the routed experts of a layer")
    jobs = [Job(recipe, phase, model, cluster) for phase in phases_of(recipe, cluster.world_size)]
    memory = max(map(peak_memory, jobs), key=lambda memory: memory.peak)
    jobs = list(map(spend_budget, jobs))
    peak, last = max(peak_memory(job).peak for job in jobs), jobs[-1]
    return JobPlan(
        last,
        memory,
        peak,
        attention_traffic(last),
        zero_traffic(last),
        expert_traffic(last),
        tuple(map(plan_phase, jobs)),
    )


def ranked_plans(recipe: Recipe, model: ModelShape, cluster: Cluster) -> list[JobPlan]:
    """Those that fit, the shortest job first, and then the others, smallest first.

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
        ("parallel.pipeline", 1, recipe.parallel.pipeline > 1),
        ("model.dtype", "bfloat16", recipe.model.dtype == "float32"),
        ("model.backend", "auto", recipe.model.backend in ("torch", "flash_msa")),
    ]:
        if unknown:
            raise UserError(f"there is no model of memory and time for this {key}: plan with --{key} {value}")


def _spreads(recipe: Recipe, model: ModelShape, cluster: Cluster) -> Iterator[Recipe]:
    """Without those that leave a group with no sequence, or spread the experts over part of a node."""
    world_size = cluster.world_size
    groups = range(1, max(1, min(world_size, recipe.train.batch_size)) + 1)
    most_ep = math.gcd(model.spreadable_experts, world_size)
    least_ep = math.gcd(most_ep, cluster.network.node_size)
    degrees = sorted({1, *(ep for ep in range(least_ep, most_ep + 1) if most_ep % ep == 0)})
    for cp in (world_size // count for count in groups if world_size % count == 0):
        for strategy, head_degree in possible_splits(model.attention.heads, cp):
            settings = {
                "cp": cp,
                "strategy": strategy if cp > 1 else "allgather",
                "head_degree": 1 if strategy == "heads" else head_degree,
            }
            for ep, stage in product(degrees, range(recipe.parallel.offload_optimizer, 4)):
                parallel = replace(recipe.parallel, zero_stage=stage, ep=ep, **settings)  # type: ignore[arg-type]
                yield replace(recipe, parallel=parallel)


def _savings(least: MemoryRecipe) -> list[MemoryRecipe]:
    budget = "auto" if least.budget_gib is None else least.budget_gib
    recomputed = replace(least, recompute=True, budget_gib=budget)
    tiled = replace(recomputed, mlp_tiles=max(least.mlp_tiles, _MLP_TILES))
    savings = [recomputed, tiled, replace(tiled, offload_activations=True)]
    return savings if least.recompute else [least, *savings]
