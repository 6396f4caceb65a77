"""Refuses an impossible recipe, before any rank reads data or loads a model."""

import functools
import importlib.util
import math
from dataclasses import dataclass
from typing import Any

import torch

from msa_dist.data.facts import MOST_FACTS
from msa_dist.data.sources import all_sources
from msa_dist.engines.pipeline_stages import can_split, split_layers
from msa_dist.errors import UserError
from msa_dist.experts.find import count_experts
from msa_dist.experts.routers import expert_blocks, has_switch_loss, routing_biases
from msa_dist.experts.spread import adapts_experts
from msa_dist.kernels import BACKENDS
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.nn import MSAConfig
from msa_dist.recipe.keys import DataRecipe, Recipe, StageDataRecipe
from msa_dist.recipe.model_config import blamed_on
from msa_dist.recipe.phases import phases_of

_AT_LEAST = {
    "seed": 0,
    "model.lora.rank": 0,
    "model.index_loss_weight": 0,
    "data.min_tokens": 1,
    "data.max_tokens": 1,
    "data.workers": 1,
    "data.facts": 0,
    "train.steps": 1,
    "train.seq_len": 2,
    "train.batch_size": 1,
    "train.micro_batch_size": 1,
    "train.lr": 0,
    "train.indexer_lr": 0,
    "train.ramp_steps": 0,
    "train.final_lr_ratio": 0,
    "train.weight_decay": 0,
    "train.clip": 0,
    "train.routing_bias_rate": 0,
    "warmup.steps": 0,
    "warmup.seq_len": 2,
    "warmup.batch_size": 1,
    "warmup.cp": 1,
    "warmup.indexer_lr": 0,
    "parallel.cp": 1,
    "parallel.head_degree": 1,
    "parallel.pipeline": 1,
    "parallel.ep": 1,
    "parallel.timeout_s": 1,
    "memory.mlp_tiles": 1,
    "memory.budget_gib": 0,
    "memory.host_gib": 0,
    "checkpoint.every": 0,
    "checkpoint.keep": 1,
    "eval.every": 0,
    "eval.sequences": 1,
    "log.peak_tflops": 1e-6,
}
MOST_SEED = 2**32 - 1
_AT_MOST = {
    "seed": MOST_SEED,
    "model.lora.rank": 2**16,
    "data.workers": 1024,
    "data.facts": MOST_FACTS,
    "train.steps": 10**8 - 1,  # the digits in a checkpoint's name
    "train.seq_len": 2**31 - 1,
    "train.batch_size": 2**20,
    "train.micro_batch_size": 2**20,
    "warmup.seq_len": 2**31 - 1,
    "warmup.batch_size": 2**20,
    "parallel.timeout_s": 10**8,
    "memory.mlp_tiles": 2**16,
}


def _check_range(name: str, value: object, like: str) -> None:
    if isinstance(value, int | float):
        least, most = _AT_LEAST[like], _AT_MOST.get(like, math.inf)
        _require(least <= value < math.inf, f"{name} must be at least {least} and finite, but is {value}")
        _require(value <= most, f"{name} must be at most {most:,}, but is {value:,}")


def _check_stages(recipe: Recipe) -> None:
    _check_sources("data", recipe.data)
    for number, stage in enumerate(recipe.stages, start=1):
        for key, value in vars(stage).items():
            _check_range(
                f"the {key} of stage {number}", value, "parallel.cp" if key == "cp" else f"train.{key}"
            )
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
    for section in (data, *data.sources):
        for key in ("min_tokens", "max_tokens"):
            _check_range(f"{key} in {name}", getattr(section, key), f"data.{key}")


def check_ranges(recipe: Recipe) -> None:
    for key in _AT_LEAST:
        _check_range(key, functools.reduce(getattr, key.split("."), recipe), key)
    _check_stages(recipe)
    _require(math.isfinite(recipe.model.lora.alpha), "model.lora.alpha must be finite")
    _require(
        0 < recipe.eval.fraction < 1, f"eval.fraction must be between 0 and 1, not {recipe.eval.fraction}"
    )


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
        stages = f" in each of parallel.pipeline {parallel.pipeline} stages" if parallel.pipeline > 1 else ""
        _require(
            world_size % needed == 0,
            f"{key} {cp or 1}{stages} needs a multiple of {needed} ranks, but {world_size} started: "
            f"change it, or launch with torchrun --nproc-per-node {needed}",
        )
    cp = parallel.cp or world_size // parallel.pipeline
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
    stages = split_layers(settings.pattern, recipe.parallel.pipeline)
    for phase in phases_of(recipe, world_size):
        _require(
            not phase.frozen or all("F" in settings.pattern[stage.start : stage.stop] for stage in stages),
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
    """What recipes are checked against. Each answer is found once, and only if a recipe needs it."""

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
    name, stages, anatomy = family.config.model_type, recipe.parallel.pipeline, family.anatomy
    phases = phases_of(recipe, world_size)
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
        stages == 1 or family.can_split,
        f"{name} cannot be cut into stages, since it does more outside its layers than embed, normalise and "
        "predict: set parallel.pipeline to 1",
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
