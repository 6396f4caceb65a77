"""Refuses an impossible recipe, before any rank reads data or loads a model."""

import functools
import importlib.util
import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from msa_dist.data.sources import all_sources
from msa_dist.engines.optimizer import makes_queries_or_keys
from msa_dist.engines.pipeline_stages import can_split, split_layers
from msa_dist.errors import UserError
from msa_dist.experts.find import count_experts, expert_blocks, has_switch_loss, routing_biases
from msa_dist.experts.spread import adapts_experts
from msa_dist.kernels import BACKENDS
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.convert.optimize import can_tile
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.nn import MSAConfig
from msa_dist.recipe.keys import STANDARD_LIBRARY, DataRecipe, MemoryRecipe, Recipe, StageDataRecipe
from msa_dist.recipe.model_config import blamed_on
from msa_dist.recipe.phases import phases_of
from msa_dist.recurrent import MISSING_KERNELS, has_kernels, wants_kernels


def _check_numbers(section: Any, naming: str = "{}") -> None:
    """Checks each key of a section, and of those within it, against the range that its field declares."""
    for key in fields(section):
        name, value = naming.format(key.name), getattr(section, key.name)
        if is_dataclass(value):
            _check_numbers(value, naming.format(key.name + ".{}"))
        elif "range" in key.metadata and isinstance(value, int | float):
            least, most = key.metadata["range"]
            if not least <= value < math.inf:
                raise UserError(f"{name} must be at least {least} and finite, but is {value}")
            if value > most:
                raise UserError(f"{name} must be at most {most:,}, but is {value:,}")


def _check_sources(name: str, data: DataRecipe | StageDataRecipe) -> None:
    if data.sources and data.path not in (None, STANDARD_LIBRARY):  # which the demo's recipes name
        raise UserError(f"{name} has both a path and sources: keep one")
    for number, source in enumerate(data.sources, start=1):
        where = f"source {number} of {name}"
        if source.path is None:
            raise UserError(f"{where} has no path")
        if not 0 < source.weight < math.inf:
            raise UserError(f"the weight of {where} must be above 0, not {source.weight}")
        _check_numbers(source, f"the {{}} of {where}")


def check_ranges(recipe: Recipe) -> None:
    _check_numbers(recipe)
    _check_sources("data", recipe.data)
    for number, stage in enumerate(recipe.stages, start=1):
        _check_numbers(stage, f"the {{}} of stage {number}")
        if stage.data is not None:
            _check_sources(f"stage {number}'s data", stage.data)
        if stage.indexers and recipe.parallel.pipeline > 1:
            raise UserError(
                f"stage {number} searches for its indexers, which does not work with parallel.pipeline: set "
                "that to 1, or search in a run of its own and train on from its export"
            )
    if recipe.stages and recipe.train.epochs:
        raise UserError("train.epochs does not go with stages, which have their own steps: leave it out")
    if recipe.stages and recipe.train.steps != recipe.staged_steps and not recipe.is_open("warmup.steps"):
        raise UserError(
            f"train.steps is {recipe.train.steps}, but the warm-up and the stages have "
            f"{recipe.staged_steps}: leave train.steps out or make it that, and change the stages' own steps"
        )
    if recipe.model.quantize and not recipe.model.lora.rank:
        raise UserError("model.quantize is for frozen weights: set model.lora.rank too")
    if recipe.model.quantize and recipe.parallel.zero_stage == 3:
        raise UserError(
            "ZeRO-3 cannot partition what model.quantize packs: set parallel.zero_stage to 1 or 2"
        )
    if recipe.train.distill and recipe.parallel.pipeline > 1:
        raise UserError("train.distill does not work with parallel.pipeline: set that to 1")
    if not math.isfinite(recipe.model.lora.alpha):
        raise UserError("model.lora.alpha must be finite")
    if not 0 <= recipe.eval.fraction < 1:
        raise UserError(f"eval.fraction must be at least 0 and below 1, not {recipe.eval.fraction}")


def needs_recomputing(memory: MemoryRecipe) -> str | None:
    """A key that is set, and has no effect without `recompute`."""
    keys = ("offload_activations", "budget_gib", "host_gib")
    return next((key for key in keys if getattr(memory, key) != getattr(MemoryRecipe(), key)), None)


def check_recipe(recipe: Recipe, world_size: int) -> None:
    check_ranges(recipe)
    memory, steps = recipe.memory, recipe.train.steps
    if not all(0 <= beta < 1 for beta in recipe.train.betas):
        raise UserError("train.betas must be at least 0 and below 1")
    if not recipe.eval.every and not recipe.is_open("eval.every"):
        if recipe.eval.path is not None:
            raise UserError("eval.path is given, but eval.every is 0: set how often to measure")
        if any(source.eval_path is not None for source in all_sources(recipe)):
            raise UserError("a source has an eval_path, but eval.every is 0: set how often to measure")
    if not memory.recompute and not recipe.is_open("memory.recompute") and (key := needs_recomputing(memory)):
        raise UserError(f"memory.{key} is for what recomputed layers keep: set memory.recompute too")
    if not all(1 <= step <= steps for step in recipe.log.profile) and not recipe.is_open("train.steps"):
        raise UserError(f"log.profile is {recipe.log.profile}, but the steps are 1 to {steps}")
    _check_ranks(recipe, world_size)
    for key, wanted, package in [
        ("model.lora", recipe.model.lora.rank, "peft"),
        ("model.quantize", recipe.model.quantize, "bitsandbytes"),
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
        if world_size % needed:
            raise UserError(
                f"{key} {cp or 1}{where} needs a multiple of {needed} ranks, but {world_size} started: "
                f"change it, or launch with torchrun --nproc-per-node {needed}"
            )
    cp, head_degree = parallel.cp or world_size // parallel.pipeline, parallel.head_degree
    if cp % head_degree:
        raise UserError(f"parallel.head_degree {head_degree} must divide parallel.cp {cp}")
    if head_degree > 1 and (strategy := parallel.strategy) in ("heads", "auto"):
        raise UserError(f"parallel.strategy {strategy} chooses parallel.head_degree itself: leave that at 1")
    if parallel.pipeline > 1 and (parallel.zero_stage != 1 or parallel.offload_optimizer):
        raise UserError("parallel.pipeline needs parallel.zero_stage 1 without parallel.offload_optimizer")
    if parallel.zero_stage == 0 and parallel.offload_optimizer:
        raise UserError("parallel.offload_optimizer needs parallel.zero_stage 1, 2 or 3")
    if parallel.zero_stage == 0 and parallel.ep > 1:
        raise UserError(
            "parallel.ep needs parallel.zero_stage 1, 2 or 3: at 0 the experts would escape the clipping"
        )


def check_device(recipe: Recipe, device: torch.device) -> None:
    backend, choices = recipe.model.backend, ("auto", *BACKENDS)
    if backend not in choices:
        raise UserError(f"model.backend is {backend!r}; it must be one of {choices}")
    if device.type == "cuda" and recipe.model.dtype == "float32" and backend != "torch":
        raise UserError(
            "the GPU kernels take no float32: set model.dtype to bfloat16, "
            "or model.backend to the slow 'torch'"
        )
    if recipe.model.fp8:
        from msa_dist.nn import fp8

        with blamed_on("model.fp8"):
            fp8.check_device(device)


def check_recurrent_kernels(recipe: Recipe, anatomy: Anatomy, device: torch.device) -> None:
    if anatomy.recurrences and wants_kernels(recipe.model.backend, device) and not has_kernels():
        raise UserError(MISSING_KERNELS)


def check_against_model(recipe: Recipe, world_size: int, settings: MSAConfig) -> None:
    index_heads, indexers = settings.index_heads or 1, settings.pattern.count("F")
    for number, stage in enumerate(recipe.stages, start=1):
        if (kept := stage.indexers or indexers) > indexers:
            raise UserError(
                f"stage {number} is to keep {kept} indexers, but the model has only {indexers} by then: "
                "lower its indexers"
            )
        indexers = kept
    pipeline_layers = split_layers(settings.pattern, recipe.parallel.pipeline)
    for phase in phases_of(recipe, world_size):
        if phase.frozen and any("F" not in settings.pattern[own.start : own.stop] for own in pipeline_layers):
            raise UserError(
                "warmup.freeze_backbone leaves some ranks nothing to train: "
                f"of the layers {settings.pattern}, each pipeline stage needs an F"
            )
        degree = phase.cp if phase.strategy == "heads" else phase.head_degree
        if index_heads % degree:
            raise UserError(
                f"{degree} ranks cannot split the model's {index_heads} index heads: "
                f"use the allgather or ring strategy, with a parallel.head_degree that divides {index_heads}"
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
    def spreadable_experts(self) -> int:
        """Of a layer; 1 if `parallel.ep` cannot spread them."""
        try:
            return self.experts
        except ValueError:
            return 1

    @functools.cached_property
    def can_tile(self) -> bool:
        if getattr(self.config, "output_router_logits", False) and not self.has_switch_loss:
            return False
        return can_tile(self.model.get_submodule(self.anatomy.backbone), self.anatomy)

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
    if anatomy.unshardable is not None and any(phase.cp > 1 for phase in phases):
        raise UserError(
            f"{name} cannot run under context parallelism, since {anatomy.unshardable}: set parallel.cp to 1"
        )
    one_document = recipe.data.packing == "concatenate" and all(x.micro_batch_size == 1 for x in phases)
    if anatomy.unpackable is not None and not one_document:
        raise UserError(
            f"{name} cannot keep packed documents apart, since {anatomy.unpackable}: "
            "set data.packing to concatenate and train.micro_batch_size to 1"
        )
    if any(phase.reach for phase in phases):
        rotates = any(layer.tables is not None for layer in anatomy.full_layers or anatomy.layers)
        unseen = None if rotates or anatomy.absolute_positions else "its full attention has no RoPE"
        if reason := anatomy.unpackable or unseen:
            raise UserError(f"{name} cannot skip positions, since {reason}: leave reach out")
    if recipe.train.qk_lr is not None:
        trained = recipe.model.lora.targets if recipe.model.lora.rank else family.model.state_dict()
        if not any(map(makes_queries_or_keys, trained)):
            raise UserError(f"this run trains no q_proj or k_proj of {name}: leave train.qk_lr out")
    _check_experts(recipe, family)
    if any(phase.memory.mlp_tiles > 1 for phase in phases) and not family.can_tile:
        raise UserError(
            f"memory.mlp_tiles: the MLPs of {name} cannot run in tiles, which needs a module `mlp` or "
            "`feed_forward` in each layer that turns every token into one vector by itself: set it to 1"
        )
    if recipe.parallel.pipeline > 1 and anatomy.lenders:
        raise UserError(
            f"{name} cannot be cut into pipeline stages, since its last layers borrow the keys of layer "
            f"{min(anatomy.lenders.values())}: set parallel.pipeline to 1"
        )
    if recipe.parallel.pipeline > 1 and not family.can_split:
        raise UserError(
            f"{name} cannot be cut into pipeline stages, since it does more outside its layers than embed, "
            "normalise and predict: set parallel.pipeline to 1"
        )


def _check_experts(recipe: Recipe, family: Family) -> None:
    config, degree = family.config, recipe.parallel.ep
    if degree > 1 or adapts_experts(recipe):
        with blamed_on("parallel.ep" if degree > 1 else "model.lora.targets"):
            experts = family.experts
        if experts % degree:
            raise UserError(f"parallel.ep {degree} must divide the {experts} experts of a layer")
    if recipe.train.routing_bias_rate and not family.has_routing_bias:
        raise UserError(
            f"train.routing_bias_rate is set, but {config.model_type} has no routing bias: "
            "for its auxiliary loss, set model.config.output_router_logits"
        )
    in_parts = recipe.parallel.pipeline > 1 or recipe.memory.mlp_tiles > 1
    if getattr(config, "output_router_logits", False) and in_parts and not family.has_switch_loss:
        raise UserError(
            f"the routers' loss of {config.model_type} works neither with parallel.pipeline nor with "
            "memory.mlp_tiles: leave those at 1, or set model.config.output_router_logits to false"
        )
