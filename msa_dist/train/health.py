"""Whether a run's sparse attention works: each layer's KL and recall, and whether hidden numbers are found.

One sparse forward shows it all, on a document of the phase's length that is the same at every evaluation.
"""

import contextlib
import math
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.data import Corpus
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from msa_dist.evaluate.layers import LayerProbe
from msa_dist.evaluate.tasks import build_prompt, filler_text, multikey
from msa_dist.integrations.deepspeed.sharding import Sharder
from msa_dist.parallel import ContextParallel
from msa_dist.parallel.layout import IGNORED_LABEL

_QUERIES = 128  # sampled for the recall
_NUMBERS = (8, 2)  # the second if a sequence is too short for the first


def _prompt(filler: Tensor, tokenizer: Any | None, vocab_size: int) -> dict[str, Tensor]:
    """It has no label if no question fits, or none can be written in the model's tokens."""
    for count in _NUMBERS if tokenizer else ():
        with contextlib.suppress(UserError):
            depths = [(number + 0.5) / count for number in range(count)]
            prompt = build_prompt(multikey(Random(0), count, asks_all=True), tokenizer, filler, depths)
            if prompt["input_ids"].max() < vocab_size:
                return prompt
    return {"input_ids": filler, "labels": torch.full_like(filler, IGNORED_LABEL)}


def measure_health(
    engine: Engine, sharder: Sharder, corpus: Corpus, tokenizer: Any | None, seq_len: int
) -> dict[str, float]:
    """Collective. `tokenizer` is None if the data's is unknown."""
    prompt = _prompt(filler_text(corpus, seq_len, [0]), tokenizer, engine.model.config.vocab_size)
    probe, has_it = LayerProbe(engine.model, _QUERIES, sharder.device), sharder.data_rank == 0
    (shard,) = sharder.shard([prompt if has_it else None])
    own = engine.log_probs(replace(shard, inputs=shard.inputs | {"observer": probe if has_it else None}))

    log_probs = torch.zeros(seq_len, device=sharder.device)
    if own is not None and has_it:
        answers = shard.inputs["shift_labels"] != IGNORED_LABEL
        log_probs[shard.inputs["position_ids"][answers] + 1] = own[answers].float()
    dist.all_reduce(log_probs)
    return _of_layers(probe.results(ContextParallel())) | _of_answers(log_probs.cpu(), prompt["labels"])


def _of_layers(rows: list[dict[str, Any]]) -> dict[str, float]:
    """No query has a recall if each sees the whole document."""
    recalls = {f"recall/{x['layer']}": x["score_recall"] for x in rows if not math.isnan(x["score_recall"])}
    mean = {"recall": fmean(recalls.values())} if recalls else {}
    return mean | recalls | {f"kl/{row['layer']}": row["kl"] for row in rows}


def _of_answers(log_probs: Tensor, labels: Tensor) -> dict[str, float]:
    """A number counts as found if the model gives it over half of the probability."""
    labelled = labels != IGNORED_LABEL
    if not labelled.any():
        return {}
    lengths = labelled.unique_consecutive(return_counts=True)[1]
    answers = torch.stack([part.sum() for part in log_probs.split(lengths.tolist())[1::2]])
    found = (answers > math.log(0.5)).double().mean()
    return {"retrieval": found.item(), "retrieval_loss": -log_probs[labelled].mean().item()}
