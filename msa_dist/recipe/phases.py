"""The phases of a recipe: runs of steps with the same settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from msa_dist.parallel.mesh import Mesh
from msa_dist.recipe.keys import MemoryRecipe, Recipe, StageRecipe, TrainRecipe

_BATCH_KEYS = ("seq_len", "reach", "batch_size", "micro_batch_size")


@dataclass(frozen=True)
class Phase:
    """The warm-up, a curriculum stage, or all the sparse steps."""

    name: str
    steps: range  # counted from 1
    dense: bool
    frozen: bool
    seq_len: int
    batch_size: int
    micro_batch_size: int
    ranks: int  # of a pipeline stage
    cp: int
    strategy: str
    head_degree: int
    memory: MemoryRecipe = field(hash=False)
    stage: StageRecipe | None = field(compare=False)  # of the curriculum; the warm-up has the first
    reach: int | None = None

    @property
    def span(self) -> int:
        """The positions that a sequence can cover."""
        return max(self.seq_len, self.reach or 0)

    @property
    def groups(self) -> int:
        """The context-parallel groups that work side by side, on different sequences."""
        return self.ranks // self.cp

    @property
    def micro_batches(self) -> int:
        """Those that each group takes in a step."""
        return math.ceil(self.batch_size / (self.groups * self.micro_batch_size))

    def placed(self, settings: Mapping[str, Any]) -> Self:
        """With these of its own fields and of its memory's. It keeps as much of a split by heads as fits."""
        memory = {key: value for key, value in settings.items() if key in vars(self.memory)}
        own = replace(self, **{key: value for key, value in settings.items() if key not in memory})
        return replace(
            own, head_degree=math.gcd(own.head_degree, own.cp), memory=replace(own.memory, **memory)
        )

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


def given(section: object, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(section, key, None)) is not None}


def phases_of(recipe: Recipe, world_size: int) -> list[Phase]:
    """The warm-up, then the sparse phase or the stages; without any that has no steps."""
    parallel, warmup, stages = recipe.parallel, recipe.warmup, recipe.stages
    ranks = Mesh(world_size, pipeline_stages=parallel.pipeline).pipeline_stage_size
    common: dict[str, Any] = {"dense": False, "frozen": False, "cp": ranks}
    common |= given(recipe.train, *_BATCH_KEYS) | given(parallel, "cp", "strategy", "head_degree")

    def phase(name: str, steps: range, stage: StageRecipe | None, **own: Any) -> Phase:
        settings = common | given(stage, *_BATCH_KEYS, "cp") | own
        made = Phase(name, steps, ranks=ranks, memory=recipe.memory, stage=stage, **settings)
        return made.placed(recipe.chosen.phases.get(name, {}))

    first = min(warmup.steps, recipe.train.steps) + 1
    own = given(warmup, "seq_len", "batch_size", "cp") | {"dense": True, "frozen": warmup.freeze_backbone}
    phases = [phase("warmup", range(1, first), next(iter(stages), None), **own, reach=None)]
    for number, stage in enumerate(stages, start=1):
        phases.append(phase(f"stage {number}", range(first, first := first + stage.steps), stage))
    if not stages:
        phases.append(phase("sparse", range(first, recipe.train.steps + 1), None))
    return [phase for phase in phases if phase.steps]


def batches_of(recipe: Recipe) -> list[TrainRecipe]:
    """`train`, or for each stage `train` with that stage's batches."""
    return [replace(recipe.train, **given(stage, *_BATCH_KEYS)) for stage in recipe.stages] or [recipe.train]


def sequences_at_once(phase: Phase) -> int:
    """The sequences in the phase's largest micro-batch."""
    return min(phase.micro_batch_size, math.ceil(phase.batch_size / phase.groups))
