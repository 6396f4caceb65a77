"""Decides whether a run can go on from the newest checkpoint in its folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint, newest_checkpoint
from .data import Corpus
from .errors import UserError
from .recipe import Recipe

# These may change between launches, as may all of `parallel`, `memory`, the batches and the schedule.
_FREE = ("model.path", "model.tokenizer", "model.dtype", "model.backend", "model.index_loss_weight")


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
