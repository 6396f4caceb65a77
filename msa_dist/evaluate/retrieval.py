"""Scores a model on facts that are hidden in a long text, and asked for at its end."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.evaluate.intervals import accuracy_interval, difference_interval
from msa_dist.evaluate.runner import Document, Runner
from msa_dist.evaluate.tasks import build_prompt, passkey
from msa_dist.parallel.layout import IGNORED_LABEL

Filler = Callable[[int, int], Tensor]  # for a length and a trial, that many tokens of text


@torch.no_grad()
def score_answer(runner: Runner, prompt: Document, attention: str) -> tuple[bool, float]:
    """Whether each labelled token is the likeliest after the right ones before it, and their mean loss."""
    inputs = runner.inputs(prompt, attention)
    labels, count = inputs.pop("shift_labels")[0], inputs.pop("num_items_in_batch")
    rows = (labels != IGNORED_LABEL).nonzero().flatten()
    logits = runner.model(**inputs, logits_to_keep=rows).logits[0].float()
    wrong = (logits.argmax(-1) != labels[rows]).sum()
    wrong, loss = runner.summed(torch.stack([wrong, F.cross_entropy(logits, labels[rows], reduction="sum")]))
    return bool(wrong == 0), loss.item() / count


def compare(runner: Runner, prompts: Iterable[Document], attentions: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each attention, all on the same prompts, of which one is held at a time."""
    scores = [{name: score_answer(runner, prompt, name) for name in attentions} for prompt in prompts]
    rows = []
    for attention in attentions:
        right, losses = zip(*(trial[attention] for trial in scores), strict=True)
        row = {"attention": attention, "accuracy": fmean(right), "interval": accuracy_interval(right)}
        if attention != "dense" and "dense" in attentions:
            dense = [trial["dense"][0] for trial in scores]
            row["minus_dense"] = (sum(right) - sum(dense)) / len(right)
            row["minus_dense_interval"] = difference_interval(right, dense)
        outcomes = "".join(str(int(x)) for x in right)
        rows.append(row | {"loss": fmean(losses), "trials": len(right), "outcomes": outcomes})
    return rows


def passkey_test(
    runner: Runner,
    tokenizer: Any,
    filler: Filler,
    *,
    lengths: Sequence[int],
    depths: Sequence[float],
    trials: int,
    attentions: Sequence[str],
    seed: int,
) -> Iterator[dict[str, Any]]:
    """A row for each length, depth and attention."""
    keys = random.Random(seed)
    for length, depth in product(lengths, depths):
        prompts = (build_prompt(passkey(keys), tokenizer, filler(length, x), [depth]) for x in range(trials))
        yield from ({"length": length, "depth": depth} | row for row in compare(runner, prompts, attentions))
