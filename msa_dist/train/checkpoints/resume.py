"""What makes a run the same run: as the checkpoint in its folder, and on every rank."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch.distributed as dist

from msa_dist.train.checkpoints.checkpoint import Checkpoint, newest_checkpoint
from msa_dist.train.data import Corpus
from msa_dist.train.errors import UserError
from msa_dist.train.recipe import Recipe

# These may change between launches, as may all of `parallel`, `memory`, the batches and the schedule.
_FREE = (
    "model.path",
    "model.tokenizer",
    "model.dtype",
    "model.backend",
    "model.index_loss_weight",
    "model.index_fp8",
)


def run_identity(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    """What the stored weights, optimizer state and place in the data have no meaning without."""
    identity = {f"model.{key}": value for key, value in dataclasses.asdict(recipe.model).items()}
    identity |= {
        "seed": recipe.seed,
        "train.optimizer": recipe.train.optimizer,
        "data.shuffle": recipe.data.shuffle,
        "the training data": f"{len(corpus):,} documents of {corpus.tokens:,} tokens",
    }
    return json.loads(json.dumps({key: value for key, value in identity.items() if key not in _FREE}))


def checkpoint_to_resume(output_dir: Path, identity: dict[str, Any]) -> Checkpoint | None:
    checkpoint = newest_checkpoint(output_dir)
    stored = checkpoint.state["identity"] if checkpoint else {}
    changes = [f"{key} was {was}, now {identity[key]}" for key, was in stored.items() if was != identity[key]]
    if changes:
        raise UserError(
            f"{output_dir} holds the checkpoints of another run ({'; '.join(changes)}): choose a new "
            "output_dir. To go on from those weights, export them and name the export in model.path"
        )
    return checkpoint


def check_ranks_agree(recipe: Recipe, identity: dict[str, Any], step: int) -> None:
    """Collective. Nodes that differ here would wait for one another, or train on mismatched shards."""
    own = identity | {"the step to resume from": step, "eval.every": recipe.eval.every}
    for section in ("train", "warmup", "parallel", "memory", "checkpoint"):
        own |= {f"{section}.{key}": value for key, value in vars(getattr(recipe, section)).items()}
    views: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(views, own)
    for rank, view in enumerate(views):
        for key in (key for key in own if view[key] != views[0][key]):
            raise UserError(
                f"{key} is {views[0][key]} on rank 0 but {view[key]} on rank {rank}: "
                "all nodes need the same recipe and data, and an output_dir that they share"
            )
