"""What each step of a recipe does: its phase and its learning rates."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from msa_dist.errors import UserError
from msa_dist.parallel.mesh import Mesh
from msa_dist.recipe.keys import Recipe, StageRecipe, TrainRecipe

log = logging.getLogger(__name__)

_BATCH_KEYS = ("seq_len", "batch_size", "micro_batch_size")


@dataclass(frozen=True)
class Phase:
    """Steps with the same settings: the warm-up, a curriculum stage, or all the sparse steps."""

    name: str
    steps: range  # counted from 1
    dense: bool
    frozen: bool
    seq_len: int
    batch_size: int
    cp: int
    head_degree: int
    groups: int  # context-parallel groups that work side by side, on different sequences
    micro_batches: int  # that each group takes in a step
    indexer_lr: float
    micro_batch_size: int
    stage: StageRecipe | None = field(compare=False)  # of the curriculum; the warm-up has the first

    def key(self, setting: str) -> str:
        """What a recipe calls this phase's `seq_len`, `micro_batch_size` or `cp`."""
        if self.dense and setting != "micro_batch_size":
            return f"warmup.{setting}"
        if getattr(self.stage, setting, None) is not None:
            return f"the {setting} of {'stage 1' if self.dense else self.name}"
        return "parallel.cp" if setting == "cp" else f"train.{setting}"


def mesh_of(recipe: Recipe, cp: int = 1) -> Mesh:
    """This process's mesh, once the ranks have started. Only `cp` changes from phase to phase."""
    return Mesh.current(pipeline_stages=recipe.parallel.pipeline, cp=cp, ep=recipe.parallel.ep)


def _given(section: object, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(section, key, None)) is not None}


def phases_of(recipe: Recipe, world_size: int) -> list[Phase]:
    """The warm-up, then the sparse phase or the stages; without any that has no steps."""
    parallel, warmup = recipe.parallel, recipe.warmup
    all_ranks = Mesh(world_size, pipeline_stages=parallel.pipeline).pipeline_stage_size

    def sparse(name: str, steps: range, stage: StageRecipe | None, **changes: Any) -> Phase:
        changes = _given(stage, *_BATCH_KEYS, "cp", "lr", "indexer_lr") | changes
        cp = changes.pop("cp", parallel.cp) or all_ranks
        train, groups = replace(recipe.train, **changes), all_ranks // cp
        return Phase(
            name, steps, False, False, train.seq_len, train.batch_size, cp,
            # A phase on fewer ranks keeps as much of the split by heads as fits.
            math.gcd(parallel.head_degree, cp),
            groups, math.ceil(train.batch_size / (groups * train.micro_batch_size)),
            train.lr if train.indexer_lr is None else train.indexer_lr, train.micro_batch_size, stage,
        )  # fmt: skip

    first = min(warmup.steps, recipe.train.steps) + 1
    own = _given(warmup, "seq_len", "batch_size", "cp", "indexer_lr")
    dense = sparse("warmup", range(1, first), next(iter(recipe.stages), None), **own)
    phases = [replace(dense, dense=True, frozen=warmup.freeze_backbone)]
    for number, stage in enumerate(recipe.stages, start=1):
        phases.append(sparse(f"stage {number}", range(first, first := first + stage.steps), stage))
    if not recipe.stages:
        phases.append(sparse("sparse", range(first, recipe.train.steps + 1), None))
    return [phase for phase in phases if phase.steps]


def last_batches(recipe: Recipe) -> TrainRecipe:
    """`train`, with the batches of the last stage if there is one."""
    return replace(recipe.train, **_given(next(reversed(recipe.stages), None), *_BATCH_KEYS))


def sequences_at_once(phase: Phase) -> int:
    """The sequences in the phase's largest micro-batch."""
    return min(phase.micro_batch_size, math.ceil(phase.batch_size / phase.groups))


def _own_schedule(phase: Phase) -> dict[str, Any]:
    return _given(phase.stage, "lr", "indexer_lr", "schedule", "ramp_steps")


def learning_rates(recipe: Recipe, phase: Phase, step: int) -> dict[str, float]:
    train, thaws = recipe.train, recipe.warmup.steps + 1 if recipe.warmup.freeze_backbone else 1
    own, firsts = _own_schedule(phase), (thaws, 1)
    if own and phase.dense:  # the warm-up only takes the first stage's peak
        train = replace(train, lr=own.get("lr", train.lr))
    elif own:
        train, firsts = replace(train, steps=phase.steps[-1], **own), (phase.steps[0],) * 2
    return {
        "lr": 0.0 if phase.frozen else train.lr * lr_factor(train, step, firsts[0]),
        "indexer_lr": phase.indexer_lr * lr_factor(train, step, firsts[1]),
    }


def check_new_stages(recipe: Recipe, stored: Mapping[str, Any], step: int) -> None:
    """Refuses a new curriculum stage that would begin among the steps that a run has done."""
    had, start = len(stored.get("stages", ())), recipe.warmup.steps
    for number, stage in enumerate(recipe.stages, start=1):
        restates = number == 1 and start + stage.steps in (step, stored["train"]["steps"])
        if number > had and start < step and not restates:
            raise UserError(
                f"stage {number} is new, but would begin at step {start + 1}, and the run is at step {step}: "
                f"put a stage of {step - start} step(s) before it, for those that are done"
            )
        start += stage.steps


def warn_of_a_jump(recipe: Recipe, world_size: int, stored: Mapping[str, Any], step: int) -> None:
    """Warns if more steps stretch a falling schedule, and so lift the rate that a run had at `step`."""
    stages = [replace(now, steps=was["steps"]) for now, was in zip(recipe.stages, stored.get("stages", ()))]  # noqa: B905
    earlier = replace(recipe, stages=stages)
    earlier.train = replace(recipe.train, steps=stored["train"]["steps"])
    phases = [phases_of(version, world_size) for version in (earlier, recipe)]
    # A further stage with no schedule of its own takes up that of the whole run.
    then = step + any(
        x.steps[0] == step + 1 > earlier.train.steps and not _own_schedule(x) for x in phases[1]
    )
    rates = [
        learning_rates(version, phase, when)["lr"]
        for version, its_phases, when in zip((earlier, recipe), phases, (step, then), strict=True)
        for phase in its_phases
        if when in phase.steps
    ]
    if len(rates) == 2 and rates[0] and not math.isclose(*rates, rel_tol=0.01):
        log.warning(
            "The new number of steps stretches the schedule, so the learning rate jumps from %.3g to %.3g. "
            "To go on from where it was, keep the steps so far as one stage, and add another with its own lr",
            *rates,
        )


def lr_factor(train: TrainRecipe, step: int, first_step: int = 1) -> float:
    """The share of the peak learning rate at `step`, for weights that train from `first_step` on."""
    done = step - first_step
    if done < train.ramp_steps:
        return (done + 1) / train.ramp_steps
    if train.schedule == "constant":
        return 1.0
    progress = (done - train.ramp_steps) / max(train.steps - first_step - train.ramp_steps, 1)
    height = 1 - progress if train.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return train.final_lr_ratio + (1 - train.final_lr_ratio) * height
