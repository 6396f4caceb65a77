"""Refuses an impossible recipe, before any rank reads data or loads a model."""

import functools
import importlib.util
import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from msa_dist.data.facts import MOST_FACTS
from msa_dist.data.sources import all_sources
from msa_dist.engines.pipeline_stages import can_split, split_layers
from msa_dist.errors import UserError
from msa_dist.experts.find import count_experts, expert_blocks, has_switch_loss, routing_biases
from msa_dist.experts.spread import adapts_experts
from msa_dist.kernels import BACKENDS
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.nn import MSAConfig
from msa_dist.parallel.mesh import Mesh
from msa_dist.recipe.keys import DataRecipe, Recipe, StageDataRecipe
from msa_dist.recipe.model_config import blamed_on
from msa_dist.recipe.phases import phases_of


def _check_numbers(section: Any, naming: str = "{}") -> None:
    """Checks each key of a section, and of those within it, against the range that its field declares."""
    for key in fields(section):
        name, value = naming.format(key.name), getattr(section, key.name)
        if is_dataclass(value):
            _check_numbers(value, naming.format(key.name + ".{}"))
        elif "range" in key.metadata and isinstance(value, int | float):
            least, most = key.metadata["range"]
            _require(least <= value < math.inf, f"{name} must be at least {least} and finite, but is {value}")
            _require(value <= most, f"{name} must be at most {most:,}, but is {value:,}")


def _check_curriculum(recipe: Recipe) -> None:
    _check_sources("data", recipe.data)
    for number, stage in enumerate(recipe.stages, start=1):
        _check_numbers(stage, f"the {{}} of stage {number}")
        if stage.data is not None:
            _check_sources(f"stage {number}'s data", stage.data)
    _require(
        not recipe.stages or recipe.train.steps == recipe.staged_steps,
        f"train.steps is {recipe.train.steps}, but the warm-up and the stages have {recipe.staged_steps}: "
        "leave train.steps out or make it that, and change the stages' own steps",
    )


def _check_sources(name: str, data: DataRecipe | StageDataRecipe) -> None:
    _require(not data.sources or data.path is None, f"{name} has both a path and sources: keep one")
    for number, source in enumerate(data.sources, start=1):
        where = f"source {number} of {name}"
        _require(source.path is not None, f"{where} has no path")
        _require(0 < source.weight < math.inf, f"the weight of {where} must be above 0, not {source.weight}")
        _check_numbers(source, f"the {{}} of {where}")


def check_ranges(recipe: Recipe) -> None:
    _check_numbers(recipe)
    _check_curriculum(recipe)
    facts, fraction = recipe.data.facts, recipe.eval.fraction
    _require(facts <= MOST_FACTS, f"data.facts must be at most {MOST_FACTS}, but is {facts}")
    _require(math.isfinite(recipe.model.lora.alpha), "model.lora.alpha must be finite")
    _require(0 < fraction < 1, f"eval.fraction must be between 0 and 1, not {fraction}")


def check_recipe(recipe: Recipe, world_size: int) -> None:
    check_ranges(recipe)
    _require(all(0 <= beta < 1 for beta in recipe.train.betas), "train.betas must be at least 0 and below 1")
    _require(
        recipe.eval.every > 0 or recipe.eval.path is None,
        "eval.path is given, but eval.every is 0: set how often to measure",
    )
    _require(
        recipe.eval.every > 0 or all(source.eval_path is None for source in all_sources(recipe)),
        "a source has an eval_path, but eval.every is 0: set how often to measure",
    )
    _require(
        recipe.memory.recompute or not recipe.memory.offload_activations,
        "memory.offload_activations moves the inputs of recomputed layers: set memory.recompute too",
    )
    for key in ("budget_gib", "host_gib"):
        _require(
            recipe.memory.recompute or getattr(recipe.memory, key) is None,
            f"memory.{key} is for what recomputed layers keep: set memory.recompute too",
        )
    _require(
        all(1 <= step <= recipe.train.steps for step in recipe.log.profile),
        f"log.profile is {recipe.log.profile}, but the steps are 1 to {recipe.train.steps}",
    )
    _check_ranks(recipe, world_size)
    for key, wanted, package in [
        ("model.lora", recipe.model.lora.rank, "peft"),
        ("model.fp8", recipe.model.fp8, "torchao"),
        ("log.tensorboard", recipe.log.tensorboard, "tensorboard"),
        ("log.wandb", recipe.log.wandb, "wandb"),
    ]:
        if wanted and importlib.util.find_spec(package) is None:
            raise UserError(f"{key} needs a package that is missing: pip install {package}")


def _check_ranks(recipe: Recipe, world_size: int) -> None:
    parallel = recipe.parallel
    for key, cp in {
        "parallel.cp": parallel.cp,
        "warmup.cp": recipe.warmup.cp,
        "parallel.ep": parallel.ep,
        **{f"stage {number}'s cp": stage.cp for number, stage in enumerate(recipe.stages, start=1)},
    }.items():
        needed = (cp or 1) * parallel.pipeline
        where = f" in each of parallel.pipeline {parallel.pipeline} stages" if parallel.pipeline > 1 else ""
        _require(
            world_size % needed == 0,
            f"{key} {cp or 1}{where} needs a multiple of {needed} ranks, but {world_size} started: "
            f"change it, or launch with torchrun --nproc-per-node {needed}",
        )
    cp = parallel.cp or Mesh(world_size, pipeline_stages=parallel.pipeline).pipeline_stage_size
    _require(
        cp % parallel.head_degree == 0,
        f"parallel.head_degree {parallel.head_degree} must divide parallel.cp {cp}",
    )
    _require(
        parallel.head_degree == 1 or parallel.strategy in ("allgather", "ring"),
        f"parallel.strategy {parallel.strategy} chooses parallel.head_degree itself: leave that at 1",
    )
    _require(
        parallel.pipeline == 1 or (parallel.zero_stage == 1 and not parallel.offload_optimizer),
        "parallel.pipeline needs parallel.zero_stage 1 without parallel.offload_optimizer",
    )
    _require(
        parallel.zero_stage > 0 or not parallel.offload_optimizer,
        "parallel.offload_optimizer needs parallel.zero_stage 1, 2 or 3",
    )
    _require(
        parallel.zero_stage > 0 or parallel.ep == 1,
        "parallel.ep needs parallel.zero_stage 1, 2 or 3: at 0 the experts would be left out of the clipping",
    )


def check_device(recipe: Recipe, device: torch.device) -> None:
    backend, choices = recipe.model.backend, ("auto", *BACKENDS)
    _require(backend in choices, f"model.backend is {backend!r}; it must be one of {choices}")
    _require(
        device.type == "cpu" or recipe.model.dtype != "float32" or backend == "torch",
        "the GPU kernels take no float32: set model.dtype to bfloat16, or model.backend to the slow 'torch'",
    )
    if recipe.model.fp8:
        from msa_dist.nn import fp8

        with blamed_on("model.fp8"):
            fp8.check_device(device)


def check_against_model(recipe: Recipe, world_size: int, settings: MSAConfig) -> None:
    index_heads = settings.index_heads or 1
    pipeline_layers = split_layers(settings.pattern, recipe.parallel.pipeline)
    for phase in phases_of(recipe, world_size):
        _require(
            not phase.frozen or all("F" in settings.pattern[own.start : own.stop] for own in pipeline_layers),
            f"warmup.freeze_backbone leaves some ranks nothing to train: of the layers {settings.pattern}, "
            "each pipeline stage needs an F",
        )
        degree = phase.cp if recipe.parallel.strategy == "heads" else phase.head_degree
        _require(
            index_heads % degree == 0,
            f"{degree} ranks cannot split the model's {index_heads} index heads: "
            f"use the allgather or ring strategy, with a parallel.head_degree that divides {index_heads}",
        )


@dataclass(frozen=True, eq=False)
class Family:
    """The facts about a model that recipes are checked against, each found once and only if needed."""

    config: Any
    anatomy: Anatomy

    @functools.cached_property
    def model(self) -> Any:
        return weightless_model(self.config)

    @functools.cached_property
    def experts(self) -> int:
        return count_experts(self.model)

    @functools.cached_property
    def has_routing_bias(self) -> bool:
        return any(routing_biases(block) for block, _ in expert_blocks(self.model))

    @functools.cached_property
    def has_switch_loss(self) -> bool:
        return has_switch_loss(self.model)

    @functools.cached_property
    def can_split(self) -> bool:
        return can_split(self.config)


def check_against_family(recipe: Recipe, world_size: int, family: Family) -> None:
    name, anatomy, phases = family.config.model_type, family.anatomy, phases_of(recipe, world_size)
    _require(
        anatomy.unshardable is None or all(phase.cp == 1 for phase in phases),
        f"{name} cannot run under context parallelism, since {anatomy.unshardable}: set parallel.cp to 1",
    )
    one_document = recipe.data.packing == "concatenate" and all(x.micro_batch_size == 1 for x in phases)
    _require(
        anatomy.unpackable is None or one_document,
        f"{name} cannot keep packed documents apart, since {anatomy.unpackable}: "
        "set data.packing to concatenate and train.micro_batch_size to 1",
    )
    _check_experts(recipe, family)
    _require(
        recipe.parallel.pipeline == 1 or family.can_split,
        f"{name} cannot be cut into pipeline stages, since it does more outside its layers than embed, "
        "normalise and predict: set parallel.pipeline to 1",
    )


def _check_experts(recipe: Recipe, family: Family) -> None:
    config, degree = family.config, recipe.parallel.ep
    if degree > 1 or adapts_experts(recipe):
        with blamed_on("parallel.ep" if degree > 1 else "model.lora.targets"):
            experts = family.experts
        _require(experts % degree == 0, f"parallel.ep {degree} must divide the {experts} experts of a layer")
    _require(
        not recipe.train.routing_bias_rate or family.has_routing_bias,
        f"train.routing_bias_rate is set, but {config.model_type} has no routing bias: "
        "for its auxiliary loss, set model.config.output_router_logits",
    )
    _require(
        not getattr(config, "output_router_logits", False)
        or recipe.parallel.pipeline == recipe.memory.mlp_tiles == 1
        or family.has_switch_loss,
        f"the routers' loss of {config.model_type} works neither with parallel.pipeline nor with "
        "memory.mlp_tiles: leave those at 1, or set model.config.output_router_logits to false",
    )


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)
