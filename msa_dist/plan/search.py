"""Tries the ways to spread a recipe over a cluster. A key that the recipe gives is never changed."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, product
from typing import Any

from msa_dist.errors import UserError
from msa_dist.memory.budget import GIB
from msa_dist.parallel.cost import possible_splits
from msa_dist.plan.checks import check_against_family, check_against_model, check_recipe, needs_recomputing
from msa_dist.plan.hardware import HOST_SHARES, Cluster
from msa_dist.plan.job import Job
from msa_dist.plan.memory import Memory, needed_memory
from msa_dist.plan.schedule import PhasePlan, plan_phase
from msa_dist.plan.shape import ModelShape
from msa_dist.plan.timing import StepTime, StepTraffic
from msa_dist.recipe.keys import Choices, Recipe
from msa_dist.recipe.phases import Phase, batches_of, phases_of, sequences_at_once

# A rank's tokens in a tile of an MLP: as many as still save most of its memory, and the fewest that are fast.
TILE_TOKENS = 32768, 8192
# Elements of hidden state in a micro-batch, below which a GPU waits for the host.
_BUSY_GPU = 2**25
# Times leave out the host's work, so each feature that adds some must gain this much.
_MARGIN = 1.02
RUN_KEYS = ("parallel.zero_stage", "parallel.ep", "parallel.offload_optimizer")

Settings = dict[str, Any]  # as `Phase.placed` takes them


@dataclass(frozen=True)
class JobPlan:
    """One way to run a recipe. `job`, `step` and `sent` are of its last phase."""

    phases: tuple[PhasePlan, ...]

    @property
    def pipeline_stages(self) -> list[Job]:
        return self.phases[-1].jobs

    @property
    def job(self) -> Job:
        return self.phases[-1].job

    @property
    def step(self) -> StepTime:
        return self.phases[-1].step

    @property
    def sent(self) -> StepTraffic:
        """By the rank that sends most."""
        return max(map(StepTraffic.of, self.pipeline_stages), key=lambda sent: sent.total.total)

    @property
    def memory(self) -> Memory:
        """What the fullest phase and rank need."""
        return max((phase.memory for phase in self.phases), key=lambda memory: memory.peak)

    @property
    def peak(self) -> float:
        """What they take once the budget is spent."""
        return needed_memory([job for phase in self.phases for job in phase.jobs]).peak

    @property
    def fits(self) -> bool:
        return all(phase.fits for phase in self.phases)

    @property
    def job_seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)


def settings_of(phase: Phase) -> Settings:
    keys = ("cp", "strategy", "head_degree", "micro_batch_size")
    return {key: getattr(phase, key) for key in keys} | asdict(phase.memory)


def estimate(recipe: Recipe, model: ModelShape, cluster: Cluster) -> JobPlan:
    """Plans the recipe as it stands. Raises what the trainer would, if it cannot run on this cluster."""
    _check(recipe, model, cluster)
    jobs = [_jobs(recipe, phase, model, cluster) for phase in phases_of(recipe, cluster.world_size)]
    return JobPlan(tuple(plan_phase(x, needed_memory(x)) for x in jobs))


def best_plan(recipe: Recipe, model: ModelShape, cluster: Cluster) -> JobPlan:
    """The trainer's choice for the keys that are open."""
    return _ranked([recipe], model, cluster)[0]


def ranked_plans(recipe: Recipe, model: ModelShape, cluster: Cluster) -> list[JobPlan]:
    """Those that fit, the shortest job first, and then the others, smallest first.

    It opens the keys that spread the work, and tries pipelines whose stages are whole nodes.
    """
    spread = [f"parallel.{key}" for key in ("cp", "strategy", "head_degree", "zero_stage", "ep")]
    unused = [f"memory.{key}" for key in ("recompute", "offload_activations") if not recipe[f"memory.{key}"]]
    opened = [
        *recipe.chosen.left_out,
        *spread,
        *unused,
        *["memory.mlp_tiles"] * (recipe.memory.mlp_tiles == 1),
    ]
    recipes = []
    for pipeline in _divisors(cluster.nodes):
        if pipeline <= batches_of(recipe)[-1].batch_size:
            parallel = replace(
                recipe.parallel, pipeline=pipeline, cp=None, strategy="allgather", head_degree=1
            )
            recipes.append(replace(recipe, parallel=parallel, chosen=Choices(opened, recipe.chosen.reasons)))
    return _ranked(recipes, model, cluster)


def _ranked(recipes: list[Recipe], model: ModelShape, cluster: Cluster) -> list[JobPlan]:
    plans, refusals = list[JobPlan](), []
    for recipe in chain(*(_engines(x, model, cluster) for x in recipes)):
        # An optimizer on the host is slow in a way that no time here shows.
        if recipe.parallel.offload_optimizer and any(x.fits and not _offloads(x.job) for x in plans):
            continue
        try:
            check_recipe(recipe, cluster.world_size)
            *earlier, last = (
                _options(recipe, x, model, cluster) for x in phases_of(recipe, cluster.world_size)
            )
            best = [min(options, key=_cost) for options in earlier]
            made = [JobPlan((*best, option)) for option in last]
            placed = {x.job.phase.name: settings_of(x.job.phase) for x in made[0].phases}
            _check(replace(recipe, chosen=replace(recipe.chosen, phases=placed)), model, cluster)
            plans += made
        except UserError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return sorted(plans, key=lambda plan: _cost(*plan.phases))


def _offloads(job: Job) -> bool:
    return job.recipe.parallel.offload_optimizer


def _cost(*phases: PhasePlan) -> tuple[float, float]:
    excess = max(0 if phase.fits else phase.memory.peak for phase in phases)
    seconds = 0.0
    for phase in phases:
        job, parallel = phase.job, phase.job.recipe.parallel
        features = parallel.zero_stage == 3, parallel.ep > 1, job.pipelined, job.has_ring, job.phase.cp > 1
        seconds += phase.seconds * _MARGIN ** (sum(features) + job.phase.memory.offload_activations)
    return excess, seconds


def _check(recipe: Recipe, model: ModelShape, cluster: Cluster) -> None:
    check_modelled(recipe)
    check_recipe(recipe, cluster.world_size)
    check_against_model(recipe, cluster.world_size, model.msa)
    check_against_family(recipe, cluster.world_size, model.family)


def check_modelled(recipe: Recipe) -> None:
    for key, value, unknown in [
        ("model.dtype", "bfloat16", recipe.model.dtype == "float32"),
        ("model.backend", "auto", recipe.model.backend in ("torch", "flash_msa")),
    ]:
        if unknown:
            raise UserError(f"there is no model of memory and time for this {key}: plan with --{key} {value}")


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _engines(recipe: Recipe, model: ModelShape, cluster: Cluster) -> Iterator[Recipe]:
    """The recipe with each choice of the `RUN_KEYS`. ZeRO-0 is none: it sums bf16 gradients in bf16."""
    ranks = max(cluster.world_size // recipe.parallel.pipeline, 1)
    most = math.gcd(model.family.spreadable_experts, ranks)
    # None spreads the experts over part of a node.
    degrees = [ep for ep in _divisors(most) if ep == 1 or ep >= math.gcd(most, cluster.network.node_size)]
    stages = (
        [1] if recipe.parallel.pipeline > 1 else [1, 2, 3][: 2 + (ranks > 1 and not recipe.model.quantize)]
    )
    tried: dict[str, list[Any]] = {"offload_optimizer": [False, True], "ep": degrees, "zero_stage": stages}
    tried = {key: values for key, values in tried.items() if recipe.is_open(f"parallel.{key}")}
    for values in product(*tried.values()):
        yield replace(recipe, parallel=replace(recipe.parallel, **dict(zip(tried, values, strict=True))))


def _jobs(recipe: Recipe, phase: Phase, model: ModelShape, cluster: Cluster) -> list[Job]:
    return [Job(recipe, phase, model, cluster, number) for number in range(recipe.parallel.pipeline)]


def _options(recipe: Recipe, phase: Phase, model: ModelShape, cluster: Cluster) -> list[PhasePlan]:
    """A plan for each degree and strategy. A warm-up's short sequences stop at the first degree that fits."""
    options = list[PhasePlan]()
    for cp in _degrees(recipe, phase):
        if phase.dense and any(option.fits for option in options):
            break
        batches = {"cp": cp, "micro_batch_size": _micro_batch_size(recipe, phase, model, cp)}
        for split in _splits(recipe, model, cp):
            options.append(_fitted(recipe, phase.placed(batches | split), model, cluster))
    if not options:
        raise UserError(f"parallel.strategy and parallel.head_degree fit no degree in the {phase.name} phase")
    return options


def _micro_batch_size(recipe: Recipe, phase: Phase, model: ModelShape, cp: int) -> int:
    """A group's sequences in equal parts that keep a GPU busy."""
    is_given = not recipe.is_open("train.micro_batch_size") or (phase.stage and phase.stage.micro_batch_size)
    if is_given or recipe.parallel.pipeline > 1:
        return phase.micro_batch_size
    sequences = math.ceil(phase.batch_size * cp / phase.ranks)
    most = max(_BUSY_GPU * cp // (phase.seq_len * model.hidden), 1)
    return math.ceil(sequences / math.ceil(sequences / most))


def has_own_degree(recipe: Recipe, phase: Phase) -> bool:
    return bool(recipe.parallel.cp or (phase.stage and phase.stage.cp) or (phase.dense and recipe.warmup.cp))


def _degrees(recipe: Recipe, phase: Phase) -> list[int]:
    """Every rank gets a sequence, and a given head degree is used whole."""
    if has_own_degree(recipe, phase):
        return [phase.cp]
    groups = max(phase.batch_size // recipe.parallel.pipeline, 1)
    unit = 1 if phase.dense else recipe.parallel.head_degree
    return [cp for cp in _divisors(phase.ranks) if phase.ranks // cp <= groups and cp % unit == 0]


def _splits(recipe: Recipe, model: ModelShape, cp: int) -> list[Settings]:
    strategy, head_degree = recipe.parallel.strategy, math.gcd(recipe.parallel.head_degree, cp)
    if not recipe.is_open("parallel.strategy"):
        fits = strategy != "heads" or model.attention.heads.index_heads % cp == 0 or recipe.parallel.cp
        return [{"head_degree": head_degree}] if fits else []
    if not recipe.is_open("parallel.head_degree") or cp == 1:
        return [{"strategy": x, "head_degree": head_degree} for x in ("allgather", "ring")[: 1 + (cp > 1)]]
    splits = possible_splits(model.attention.heads, cp)
    return [{"strategy": name, "head_degree": 1 if name == "heads" else degree} for name, degree in splits]


def savings(recipe: Recipe, phase: Phase, cluster: Cluster, can_tile: bool) -> list[Settings]:
    """The open keys for: no saving; recomputation; that with offloading; and all that can be saved."""
    tokens, given = sequences_at_once(phase) * phase.seq_len // phase.cp, phase.memory
    large, small = (math.ceil(tokens / size) if can_tile and tokens else 1 for size in TILE_TOKENS)
    usual, most = (share * cluster.host_memory // GIB for share in HOST_SHARES)
    recomputed: Settings = {"mlp_tiles": large}
    offloaded: Settings = {}
    if given.recompute or recipe.is_open("memory.recompute"):
        recomputed |= {"recompute": True, "budget_gib": "auto"}
        if given.offload_activations or recipe.is_open("memory.offload_activations"):
            offloaded = {"offload_activations": True, "host_gib": usual}
    if given.offload_activations:
        recomputed |= offloaded
    least = recomputed if given.recompute or needs_recomputing(given) else {}
    utmost = recomputed | {"mlp_tiles": small} | (offloaded and offloaded | {"host_gib": most})
    ladder = least, recomputed, recomputed | offloaded, utmost
    return [{key: value for key, value in rung.items() if recipe.is_open(f"memory.{key}")} for rung in ladder]


def _fitted(recipe: Recipe, phase: Phase, model: ModelShape, cluster: Cluster) -> PhasePlan:
    """Saves no more memory than it must, but offloads where that leaves room to recompute much less."""
    plans, tried = list[PhasePlan](), list[tuple[list[Job], Memory]]()
    for rung, settings in enumerate(savings(recipe, phase, cluster, model.family.can_tile)):
        if tried and tried[-1][1].state > cluster.usable_memory and rung < 3:  # which no saving lowers
            continue
        try:
            jobs = _jobs(recipe, phase.placed(settings), model, cluster)
        except UserError:  # the host is too small
            if not tried and rung == 3:
                raise
            continue
        tried.append((jobs, needed_memory(jobs)))
        if tried[-1][1].fits(cluster):
            plans.append(plan_phase(*tried[-1]))
        if plans and (rung > 1 or not jobs[0].phase.memory.recompute):
            break
    return min(plans, key=_cost) if plans else plan_phase(*tried[-1])
