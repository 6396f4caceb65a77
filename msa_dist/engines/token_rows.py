"""Trains the embeddings of special tokens beside LoRA, where a base model has never learned them.

Such tokens share one row, so no adapter can make the model tell them apart, or end a turn.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from msa_dist.models.load.stored_weights import stored_weights

_ALIKE = 0.02  # of a usual row's length: rows that are closer are the same to a model


def untrained_token(path: str, config: Any, special: Sequence[int], used: Collection[int]) -> int | None:
    """A `used` one of the `special` tokens whose row, in the embedding or the head, is also another's."""
    for table in stored_weights(path, torch.float32).values():
        if table.get_shape() != [config.vocab_size, config.hidden_size]:
            continue
        table = table[...]
        rows = table[list(special)].float()
        near = _ALIKE * table[:1024].float().norm(dim=1).median()
        for token, row in zip(special, rows, strict=True):
            if token in used and ((rows - row).norm(dim=1) < near).sum() > 1:
                return token
    return None


def train_rows(model: Any, tokens: Sequence[int]) -> None:
    """Marks the embedding and the head as weights that train, in these rows."""
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.msa_trained_rows = torch.tensor(tokens)


def trains_rows(weight: torch.Tensor) -> bool:
    return hasattr(weight, "msa_trained_rows")


def mask_other_rows(weights: Iterable[Any]) -> None:
    """Call it after DeepSpeed has started, whose broadcast of a tied weight drops that weight's hooks."""
    for weight in filter(trains_rows, weights):
        weight.register_hook(partial(_only_rows, weight.msa_trained_rows))


def _only_rows(tokens: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    tokens = tokens.to(gradient.device)
    return torch.zeros_like(gradient).index_copy_(0, tokens, gradient[tokens])
