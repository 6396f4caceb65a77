"""Scores a model on facts that are hidden in a long text, and asked for at its end."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.errors import UserError
from msa_dist.evaluate.intervals import accuracy_interval, difference_interval
from msa_dist.evaluate.options import PasskeyOptions, TaskOptions
from msa_dist.evaluate.runner import Document, Runner, labelled_places, summed
from msa_dist.evaluate.setup import Setup, require_at_least
from msa_dist.evaluate.tasks import build_prompt, draw_prompt, passkey

_SHORTEST_PROMPT = 128  # has room for the pass key and the question, even in bytes
_AMPLE_PROMPT = 1024  # has room for any trial of any task


class Case(NamedTuple):
    """Trials that are scored together. Their prompts are drawn as they are read, and can be read once."""

    settings: dict[str, Any]  # a task and a length, or a length and a depth
    prompts: Iterator[Document]


def task_cases(setup: Setup, tasks: TaskOptions, seed: str, section: str = "tasks") -> list[Case]:
    """Each task at each length. It refuses at once what would fail after the model has run.

    Each `seed` has facts of its own. A trial has the same ones at every length, whatever else is measured.
    """

    def prompts(task: str, length: int) -> Iterator[Document]:
        for trial in range(tasks.trials):
            yield draw_prompt(task, setup.tokenizer, setup.filler(length, trial), f"{seed} {trial}")

    require_at_least(0, **{f"{section}.trials": tasks.trials})
    if not tasks.trials:
        return []
    if not tasks.names:
        raise UserError(f"{section}.names is empty: name a task, or pass --{section}.trials 0")
    names, lengths = dict.fromkeys(tasks.names), sorted(set(tasks.lengths or [setup.seq_len]))
    require_at_least(1, **{f"{section}.lengths": lengths[0]})
    setup.check_length(lengths[-1])
    try:
        for task in names:
            list(prompts(task, min(lengths[0], _AMPLE_PROMPT)))
    except UserError as error:
        raise UserError(f"{error}: raise {section}.lengths, or pass --{section}.trials 0") from None
    return [Case({"task": task, "length": n}, prompts(task, n)) for task, n in product(names, lengths)]


def passkey_cases(setup: Setup, options: PasskeyOptions, seed: int) -> list[Case]:
    """Each length at each depth. Read them in order, since they draw their keys in turn."""
    keys = random.Random(seed)

    def prompts(length: int, depth: float) -> Iterator[Document]:
        for trial in range(options.trials):
            yield build_prompt(passkey(keys), setup.tokenizer, setup.filler(length, trial), [depth])

    if not options.trials:
        return []
    if not options.depths or not all(0 <= depth <= 1 for depth in options.depths):
        raise UserError(f"passkey.depths is {options.depths}; it must hold numbers from 0 to 1")
    usual = [max(length, _SHORTEST_PROMPT) for length in (setup.seq_len // 2, setup.seq_len)]
    lengths, depths = sorted(set(options.lengths or usual)), sorted(set(options.depths))
    task_cases(setup, TaskOptions(["passkey"], lengths, 1), "eval 0", "passkey")  # checks the lengths
    return [Case({"length": n, "depth": depth}, prompts(n, depth)) for n, depth in product(lengths, depths)]


def score_tokens(runner: Runner, prompt: Document, attention: str) -> tuple[Tensor, Tensor]:
    """For each labelled token, whether it is the likeliest after the right ones before it, and its loss."""
    places = labelled_places(prompt)
    own, logits = runner.logits(prompt, attention, places)
    labels = prompt["labels"].flatten().to(runner.device)[own + 1]
    scores = logits.new_zeros(2, prompt["labels"].numel())
    scores[:, own] = torch.stack(
        [logits.argmax(-1) == labels, F.cross_entropy(logits, labels, reduction="none")]
    )
    right, losses = summed(scores, runner.cp).cpu()[:, places]
    return right.bool(), losses


def score_answer(runner: Runner, prompt: Document, attention: str) -> tuple[bool, float]:
    right, losses = score_tokens(runner, prompt, attention)
    return bool(right.all()), losses.mean().item()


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
