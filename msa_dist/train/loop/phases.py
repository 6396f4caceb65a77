"""What each step of a recipe does: its phase and its learning rates."""

import math
from dataclasses import dataclass

from msa_dist.train.recipe import Recipe, TrainRecipe


@dataclass(frozen=True)
class Phase:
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


def phases_of(recipe: Recipe, world_size: int) -> list[Phase]:
    """The warm-up and the sparse phase, without one that has no steps."""
    train, warmup, parallel = recipe.train, recipe.warmup, recipe.parallel
    stage_size = world_size // parallel.pipeline
    cp = parallel.cp or stage_size
    indexer_lr = train.lr if train.indexer_lr is None else train.indexer_lr
    switch = min(warmup.steps, train.steps) + 1

    def spread(batch_size: int, degree: int) -> dict[str, int]:
        groups = stage_size // degree
        return {
            "batch_size": batch_size,
            "cp": degree,
            # A warm-up on fewer ranks keeps as much of the split by heads as fits.
            "head_degree": math.gcd(parallel.head_degree, degree),
            "groups": groups,
            "micro_batches": math.ceil(batch_size / (groups * train.micro_batch_size)),
        }

    phases = [
        Phase(
            name="warmup",
            steps=range(1, switch),
            dense=True,
            frozen=warmup.freeze_backbone,
            seq_len=warmup.seq_len or train.seq_len,
            indexer_lr=indexer_lr if warmup.indexer_lr is None else warmup.indexer_lr,
            **spread(warmup.batch_size or train.batch_size, warmup.cp or cp),
        ),
        Phase(
            name="sparse",
            steps=range(switch, train.steps + 1),
            dense=False,
            frozen=False,
            seq_len=train.seq_len,
            indexer_lr=indexer_lr,
            **spread(train.batch_size, cp),
        ),
    ]
    return [phase for phase in phases if phase.steps]


def sequences_at_once(train: TrainRecipe, phase: Phase) -> int:
    """In the largest micro-batch."""
    return min(train.micro_batch_size, math.ceil(phase.batch_size / phase.groups))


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
