"""Checks a trainer, and puts the other parts of this package in place on that one object."""

import math
from typing import Any, TypeVar

import torch.distributed as dist

from msa_dist.models.conversion import conversion_of
from msa_dist.models.convert.convert import require_transformers
from msa_dist.parallel import ContextParallel
from msa_dist.parallel.mesh import Mesh

Trainer = TypeVar("Trainer")

_SHARDING_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer")


def prepare_trainer(
    trainer: Trainer,
    cp: int = 1,
    strategy: str = "allgather",
    head_degree: int = 1,
    *,
    warmup_steps: int | None = None,
    indexer_lr: float | None = None,
) -> Trainer:
    """Makes a transformers or TRL trainer train a converted model exactly, and returns the trainer.

    Every rank calls it once, before `train()`. Each run of `cp` consecutive ranks then takes one batch and
    divides its tokens, so a step has `world_size / cp` batches. `strategy` and `head_degree` are
    `ContextParallel`'s.

    At any degree, the index loss gets its weight in the whole step and the loss scale, and is logged as
    `kl`. A reference model that is still dense gets the trained model's attention.

    For the first `warmup_steps`, attention is dense within short pieces of each document, and only the
    indexers train. `indexer_lr` is their peak rate. Left None, both are chosen as for a recipe.
    """
    require_transformers("prepare_trainer")
    from msa_dist.integrations.trainer import indexer_training, shared_batches, supervisor, trl_models

    _check_trainer(trainer)
    if warmup_steps is not None and (type(warmup_steps) is not int or warmup_steps < 0):
        raise ValueError(f"warmup_steps is {warmup_steps!r}; it must be an int of at least 0")
    if indexer_lr is not None and (type(indexer_lr) not in (int, float) or not 0 <= indexer_lr < math.inf):
        raise ValueError(f"indexer_lr is {indexer_lr!r}; it must be a finite number of at least 0")
    bound: Any = trainer
    _check_degree(bound, cp)
    ranks = _context_parallel(bound, cp, strategy, head_degree)
    trl_models.match_attention(bound)
    if cp > 1:
        shared_batches.share_batches(bound, ranks)
    if cp > 1 and _trl_class(bound) is not None:
        for model in filter(None, (bound.model, getattr(bound, "ref_model", None))):
            trl_models.keep_shards(model)
    indexers = indexer_training.IndexerTraining(bound, warmup_steps, indexer_lr)
    bound.msa_supervisor = supervisor.TrainerSupervisor(bound, ranks if cp > 1 else None, indexers)
    return trainer


def _context_parallel(trainer: Any, cp: int, strategy: str, head_degree: int) -> ContextParallel:
    group = Mesh.current(cp=cp).cp_peers(trainer.args.ddp_timeout) if dist.is_initialized() else None
    ranks = ContextParallel(group, strategy=strategy, head_degree=head_degree)
    if (index_heads := conversion_of(trainer.model).settings.index_heads or 1) % ranks.head_degree:
        raise ValueError(
            f"{ranks.head_degree} ranks cannot split the model's {index_heads} index heads: "
            "use the allgather or ring strategy, with a head_degree that divides them"
        )
    return ranks


def _check_trainer(trainer: Any) -> None:
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; it must be a transformers or TRL trainer")
    if hasattr(trainer, "msa_supervisor"):
        raise ValueError("prepare_trainer was already called on this trainer: make a new one")
    conversion_of(trainer.model)
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"the trainer would run {trainer.args.n_gpu} GPUs from one process: launch it with torchrun, "
            "or show it one GPU through CUDA_VISIBLE_DEVICES"
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError(
            "the trainer has a tp_size, cp_size or sp_size, whose schemes do not compute MSA: "
            "set them to 1, and give the degree as prepare_trainer's cp"
        )


def _trl_class(trainer: Any) -> str | None:
    return next((cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)


def _check_degree(trainer: Any, cp: int) -> None:
    world_size = trainer.accelerator.num_processes
    if type(cp) is not int or cp < 1 or world_size % cp:
        raise ValueError(f"cp is {cp!r}; it must be an int that divides the number of ranks, {world_size}")
    if cp == 1:
        return
    conversion = conversion_of(trainer.model)
    if (reason := conversion.anatomy.unshardable) is not None:
        raise ValueError(
            f"{conversion.backbone.config.model_type} cannot run under context parallelism, since {reason}: "
            "use cp=1"
        )
    if (from_trl := _trl_class(trainer)) not in (None, *_SHARDING_TRL_TRAINERS):
        raise ValueError(
            f"TRL's {from_trl} works with cp=1 only; {' and '.join(_SHARDING_TRL_TRAINERS)} take more"
        )
    if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
        raise ValueError(
            "train_sampling_strategy='batch_rebalance' gives every rank its own batch, and a "
            "context-parallel group needs the same one: choose another strategy"
        )
    if trainer.args.neftune_noise_alpha:
        raise ValueError(
            "neftune_noise_alpha would scale its noise by a shard's length: use cp=1, or no noise"
        )
    if trainer.accelerator.dispatch_batches:
        raise ValueError(
            "dispatch_batches=True gives every rank its own batch, and a context-parallel group needs the "
            "same one: leave it out of accelerator_config"
        )
