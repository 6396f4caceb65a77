"""The DeepSpeed config of a recipe: the trainer's own, with the user's merged over it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace

from msa_dist.errors import UserError
from msa_dist.recipe.keys import ParallelRecipe, Recipe

# DeepSpeed's default of 5e8 elements would take 2 GB whatever the model's size.
_BUCKET = 50_000_000
_FROM_THE_RECIPE = {
    "optimizer": "train.optimizer and train.lr",
    "scheduler": "train.schedule",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.batch_size",
    "managed_gradient_accumulation": "train.batch_size",
    "gradient_clipping": "train.clip",
    "zero_optimization.stage": "parallel.zero_stage",
    "bf16.enabled": "model.dtype",
    "fp16.enabled": "model.dtype",
    "torch_autocast.enabled": "model.dtype",
    "sequence_parallel_size": "parallel.cp",
    "expert_parallel": "parallel.ep",
    "tensor_parallel": "parallel.cp or parallel.pipeline",
}


def deepspeed_config(recipe: Recipe, dtype: torch.dtype) -> dict[str, Any]:
    parallel = recipe.parallel
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": recipe.train.clip,  # `Engine` clips in DeepSpeed's place
        "bf16.enabled": dtype == torch.bfloat16,
        "fp16.enabled": False,
        "torch_autocast.enabled": False,
        "zero_optimization.stage": parallel.zero_stage,
        "zero_optimization.reduce_bucket_size": _BUCKET,
        "zero_optimization.allgather_bucket_size": _BUCKET,
        # torch's optimizers need no compiler, as DeepSpeed's own do.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if parallel.offload_optimizer:
        settings["zero_optimization.offload_optimizer.device"] = "cpu"
    if recipe.log.tensorboard:
        settings["tensorboard.enabled"] = True
        settings["tensorboard.output_path"] = recipe.output_dir
        settings["tensorboard.job_name"] = "tensorboard"
    if recipe.log.wandb:
        settings["wandb.enabled"] = True
        settings["wandb.project"] = recipe.log.wandb
        settings["wandb.group"] = Path(recipe.output_dir).name
    for key, value in _flatten(_users_config(parallel.deepspeed)):
        if value == "auto":  # as transformers' Trainer spells "fill this in"
            continue
        owner = _FROM_THE_RECIPE.get(key) or _FROM_THE_RECIPE.get(key.split(".")[0])
        if owner and value != settings.get(key):
            raise UserError(
                f"parallel.deepspeed sets {key} to {value!r}, but the recipe decides that: "
                f'remove it or make it "auto", and set {owner}'
            )
        settings[key] = value
    _refuse_wrong_results(settings, parallel)
    return Namespace(settings).as_dict()  # which nests the dotted keys


def users_zero_stage(parallel: ParallelRecipe) -> int | None:
    stage = dict(_flatten(_users_config(parallel.deepspeed))).get("zero_optimization.stage")
    return stage if stage in (0, 1, 2, 3) else None


def _refuse_wrong_results(settings: dict[str, Any], parallel: ParallelRecipe) -> None:
    if parallel.zero_stage in (1, 2) and settings.get("zero_optimization.round_robin_gradients"):
        raise UserError(
            "parallel.deepspeed sets zero_optimization.round_robin_gradients, with which DeepSpeed misplaces "
            "the weights that a checkpoint saves: remove it. Checkpoints that were saved with it are "
            "scrambled, so start such a run again in a new output_dir"
        )
    for key in ("zero_optimization.contiguous_gradients", "zero_optimization.reduce_scatter"):
        if parallel.ep > 1 and not settings.get(key, True):
            raise UserError(
                f"parallel.deepspeed turns {key} off, and DeepSpeed would then add up the gradients of "
                "different experts: remove it, or leave parallel.ep at 1"
            )


def _users_config(given: str | dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, str):
        return given or {}
    try:
        config = json.loads(Path(given).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"parallel.deepspeed: {given} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"parallel.deepspeed: {given} must hold a JSON object")
    return config


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
