"""Retrieval tests that ask many questions in one prompt, so that a few long prompts measure a model.

`needles` hides numbers and asks for each. `quotes` repeats passages of the text itself, whose second halves a
model that finds them again predicts almost for nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from msa_dist.errors import UserError
from msa_dist.evaluate.intervals import accuracy_interval
from msa_dist.evaluate.options import ManyOptions
from msa_dist.evaluate.retrieval import score_tokens
from msa_dist.evaluate.runner import Document, Runner
from msa_dist.evaluate.setup import Setup, require_at_least
from msa_dist.evaluate.tasks import MOST_KEYS, build_prompt, multikey
from msa_dist.parallel.layout import IGNORED_LABEL

QUOTE_TOKENS = 64
USUAL_TRIALS, USUAL_FROM = 2, 4096  # prompts, and the tokens from which they are asked by default
DEPTH_BINS = 4


class Prompt(NamedTuple):
    document: Document  # each run of labels is an answer, or the second half of a passage or of its repeat
    depths: list[float]  # of what each question asks for, in the questions' order


def _depths(random: Random, count: int) -> list[float]:
    """One in each of `count` equal parts."""
    return [(part + random.random()) / count for part in range(count)]


def needles(tokenizer: Any, filler: Tensor, count: int, random: Random) -> Prompt:
    if count > MOST_KEYS:
        raise UserError(f"a prompt hides at most {MOST_KEYS} numbers")
    problem, depths = multikey(random, count, asks_all=True), _depths(random, count)
    places = (next(n for n, fact in enumerate(problem.facts) if x in fact) for _, x in problem.ending)
    return Prompt(build_prompt(problem, tokenizer, filler, depths), [depths[place] for place in places])


def quotes(tokenizer: Any, filler: Tensor, count: int, random: Random) -> Prompt:
    """The labels mark the passages in their order, and then the repeats in that of `Prompt.depths`."""
    gap = torch.tensor(tokenizer("\n\n", add_special_tokens=False)["input_ids"])
    room = len(filler) - count * (len(gap) + QUOTE_TOKENS)
    if (part := room // count) <= QUOTE_TOKENS:
        raise UserError(f"a prompt of {len(filler)} tokens is too short for {count} passages")
    starts = [number * part + random.randrange(part - QUOTE_TOKENS) for number in range(count)]
    asked = random.sample(starts, count)
    repeats = [torch.cat([gap, filler[start : start + QUOTE_TOKENS]]) for start in asked]
    input_ids = torch.cat([filler[:room], *repeats])
    labels = torch.full_like(input_ids, IGNORED_LABEL)
    ends = [start + QUOTE_TOKENS for start in starts] + [
        room + (n + 1) * len(repeats[0]) for n in range(count)
    ]
    for end in ends:
        labels[end - QUOTE_TOKENS // 2 : end] = input_ids[end - QUOTE_TOKENS // 2 : end]
    return Prompt({"input_ids": input_ids, "labels": labels}, [start / room for start in asked])


def prompts_by_length(
    setup: Setup, test: Callable[..., Prompt], options: ManyOptions, seed: str
) -> dict[int, Iterator[Prompt]]:
    """They are drawn as they are read. It refuses at once what would fail after the model has run."""
    name, lengths = test.__name__, sorted(set(options.lengths or [setup.seq_len]))
    longest = setup.tokens if test is quotes else lengths[-1]  # repeated filler would give the passages away
    trials = options.trials
    if trials is None:
        trials = USUAL_TRIALS * (bool(options.lengths) or USUAL_FROM <= setup.seq_len <= longest)
    require_at_least(0, **{f"{name}.trials": trials})
    if not trials:
        return {}
    require_at_least(1, **{f"{name}.lengths": lengths[0], f"{name}.count": options.count})
    setup.check_length(lengths[-1])
    if lengths[-1] > longest:
        raise UserError(
            f"{name} needs {lengths[-1]:,} tokens of text, and the data has {longest:,}: give more"
        )

    def prompt(length: int, trial: int) -> Prompt:
        filler = setup.filler(length, trial)
        return test(setup.tokenizer, filler, options.count, Random(f"{name} {seed} {trial}"))

    try:
        prompt(lengths[0], 0)
    except UserError as error:
        raise UserError(f"{error}: raise {name}.lengths, or lower {name}.count") from None
    return {length: map(prompt, [length] * trials, range(trials)) for length in lengths}


def _answers(runner: Runner, prompt: Prompt, attention: str) -> list[tuple[bool, float]]:
    """For each run of labels, whether all its tokens were the likeliest, and their mean loss."""
    marks, sizes = (prompt.document["labels"] != IGNORED_LABEL).unique_consecutive(return_counts=True)
    right, losses = (x.split(sizes[marks].tolist()) for x in score_tokens(runner, prompt.document, attention))
    return [(bool(x.all()), y.mean().item()) for x, y in zip(right, losses, strict=True)]


def _by_depth(rows: Sequence[Sequence[Any]], figure: Callable[..., float]) -> list[list[float]]:
    """The middle of each range of depths that has rows, and their figure. A row starts with its depth."""
    bins = ([row for row in rows if int(row[0] * DEPTH_BINS) == part] for part in range(DEPTH_BINS))
    return [[(part + 0.5) / DEPTH_BINS, figure(some)] for part, some in enumerate(bins) if some]


def score_needles(runner: Runner, prompts: Sequence[Prompt], attention: str) -> dict[str, Any]:
    rows = [
        (x, *y)
        for prompt in prompts
        for x, y in zip(prompt.depths, _answers(runner, prompt, attention), strict=True)
    ]
    _, right, losses = zip(*rows, strict=True)
    return {
        "accuracy": fmean(right),
        "interval": accuracy_interval(right),
        "loss": fmean(losses),
        "questions": len(rows),
        "by_depth": _by_depth(rows, lambda some: fmean(row[1] for row in some)),
    }


def score_quotes(runner: Runner, prompts: Sequence[Prompt], attention: str) -> dict[str, Any]:
    rows: list[tuple[float, float, float]] = []  # the depth, and the loss at first and in the repeat
    for prompt in prompts:
        losses, count = [loss for _, loss in _answers(runner, prompt, attention)], len(prompt.depths)
        first = dict(zip(sorted(prompt.depths), losses[:count], strict=True))
        rows += [(x, first[x], again) for x, again in zip(prompt.depths, losses[count:], strict=True)]

    def ratio(some: Sequence[Sequence[float]]) -> float:
        return sum(row[2] for row in some) / sum(row[1] for row in some)

    _, first_losses, repeats = zip(*rows, strict=True)
    return {
        "ratio": ratio(rows),
        "first_loss": fmean(first_losses),
        "repeat_loss": fmean(repeats),
        "questions": len(rows),
        "by_depth": _by_depth(rows, ratio),
    }


def only_repeats(prompt: Prompt) -> Document:
    """A prompt of `quotes` without the labels of the passages' first places."""
    labels = prompt.document["labels"].clone()
    labelled = (labels != IGNORED_LABEL).nonzero().flatten()
    labels[labelled[: len(labelled) // 2]] = IGNORED_LABEL
    return {**prompt.document, "labels": labels}
