"""A whole job's time: the steps of each phase, its held-out measurements and its saves."""

from dataclasses import dataclass, replace

from msa_dist.data.sources import all_sources
from msa_dist.plan import hardware
from msa_dist.plan.job import Job
from msa_dist.plan.memory import Memory, spend_budget
from msa_dist.plan.shape import BF16
from msa_dist.plan.timing import FORWARD_SHARE, StepTime, step_time
from msa_dist.recipe.keys import MemoryRecipe


@dataclass(frozen=True)
class PhasePlan:
    """What a phase needs, and spends its time on. Seconds are those of one step, measurement and save."""

    jobs: list[Job]  # its pipeline stages, with their budget spent
    memory: Memory  # that the fullest needs with nothing kept
    step: StepTime
    measurements: int
    measurement_seconds: float
    saves: int
    save_bytes: float  # over all ranks, without the frozen weights, which are written once
    frozen_bytes: float
    save_seconds: float  # for which training waits

    @property
    def job(self) -> Job:
        return self.jobs[0]

    @property
    def fits(self) -> bool:
        return self.memory.fits(self.job.cluster)

    @property
    def seconds(self) -> float:
        return (
            len(self.job.phase.steps) * self.step.total
            + self.measurements * self.measurement_seconds
            + self.saves * self.save_seconds
        )


def _times_due(job: Job, every: int) -> int:
    if not every:
        return 0
    steps = job.phase.steps
    after_the_last = steps[-1] == job.recipe.train.steps and steps[-1] % every != 0
    return steps[-1] // every - (steps[0] - 1) // every + after_the_last


def _measuring(job: Job) -> Job:
    phase = replace(job.phase, frozen=False, batch_size=job.recipe.eval.sequences, memory=MemoryRecipe())
    return replace(job, keep_gib=0.0, phase=phase)


def plan_phase(jobs: list[Job], memory: Memory) -> PhasePlan:
    """`jobs` are the phase's pipeline stages, and `memory` is their `needed_memory`."""
    jobs = spend_budget(jobs, memory)
    job, recipe, step = jobs[0], jobs[0].recipe, step_time(jobs)
    trained = job.whole.trained(job.phase.frozen)
    size = trained * job.optimizer_bytes
    own = size / job.cluster.world_size
    writing = 2 * own * job.cluster.network.node_size / job.cluster.storage  # and reading back
    if recipe.checkpoint.background:
        # A save that outlasts the steps until the next holds that one up.
        waiting = own / hardware.TO_HOST_BYTES_PER_S + max(writing - recipe.checkpoint.every * step.total, 0)
    else:
        waiting = writing
    measurements = _times_due(job, recipe.eval.every) * (1 if recipe.eval.path else len(all_sources(recipe)))
    return PhasePlan(
        jobs,
        memory,
        step,
        measurements,
        measurements and FORWARD_SHARE * step_time(list(map(_measuring, jobs))).total,
        _times_due(job, recipe.checkpoint.every),
        size,
        BF16 * (job.whole.weights - trained),
        waiting,
    )
