"""Retrieval tasks of RULER's kinds (arXiv 2404.06654), worded for a base model to continue."""

from collections.abc import Callable, Sequence
from itertools import cycle, pairwise
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from msa_dist.data import Corpus
from msa_dist.errors import UserError
from msa_dist.parallel.layout import IGNORED_LABEL

_NUMBERS = range(10_000, 100_000)
_NAMES = (
    *("apple", "bridge", "castle", "desert", "engine", "forest", "garden", "harbor", "island", "jungle"),
    *("kitchen", "lemon", "mirror", "needle", "ocean", "pencil", "queen", "river", "silver", "tiger"),
    *("uncle", "valley", "winter", "yellow", "anchor", "butter", "candle", "dragon", "eagle", "flower"),
)
MOST_KEYS = len(_NAMES)


class Problem(NamedTuple):
    facts: list[str]  # to hide in a text, in this order
    ending: list[tuple[str, str]]  # what follows the text: pairs of a cue and the answer that continues it


def passkey(random: Random) -> Problem:
    key = random.choice(_NUMBERS)
    return Problem(
        [f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n"],
        [("\nWhat is the pass key? The pass key is ", str(key))],
    )


def multikey(random: Random, keys: int = 4, *, asks_all: bool = False) -> Problem:
    """Several names have a number each, and one of them is asked for."""
    pairs = list(zip(random.sample(_NAMES, keys), random.sample(_NUMBERS, keys), strict=True))
    asked = random.sample(pairs, keys) if asks_all else [random.choice(pairs)]
    return Problem(
        [f"\nThe pass key for {name} is {number}.\n" for name, number in pairs],
        [(f"\nWhat is the pass key for {name}? The pass key for {name} is ", str(x)) for name, x in asked],
    )


def multivalue(random: Random, values: int = 3) -> Problem:
    """One name has several numbers, and all are asked for."""
    name = random.choice(_NAMES)
    numbers = [f"{first}{random.randrange(10_000):04d}" for first in random.sample(range(1, 10), values)]
    cues = [f"\nWhat are all the pass keys for {name}? The pass keys for {name} are ", *[", "] * (values - 1)]
    # Any order is right, and one pass can score only one. So each first digit is given, to say which is next.
    return Problem(
        [f"\nOne of the pass keys for {name} is {number}.\n" for number in random.sample(numbers, values)],
        [(cue + number[0], number[1:]) for cue, number in zip(cues, numbers, strict=True)],
    )


def variables(random: Random, chains: int = 2, hops: int = 2) -> Problem:
    """Numbers pass from variable to variable, and the path of one of them is asked for."""
    names = iter(random.sample(_NAMES, chains * (hops + 1)))
    paths = [[str(x), *(next(names) for _ in range(hops + 1))] for x in random.sample(_NUMBERS, chains)]
    links = [pairwise(path) for path in paths]
    mixed = random.sample(links * (hops + 1), chains * (hops + 1))  # each chain's links keep their order
    cues = [f"\nCopy {source} to " for source in paths[0][:-1]]
    cues[0] = f"\nThe steps that copy {paths[0][0]}, repeated exactly:{cues[0]}"
    return Problem(
        ["\nCopy {} to {}.\n".format(*next(chain)) for chain in mixed],
        list(zip(cues, paths[0][1:], strict=True)),
    )


TASKS: dict[str, Callable[[Random], Problem]] = {
    task.__name__: task for task in (passkey, multikey, multivalue, variables)
}


def filler_text(corpus: Corpus, length: int, seed: list[int]) -> Tensor:
    """`length` tokens, which repeat if there are too few."""
    order, parts = cycle(np.random.RandomState(seed).permutation(len(corpus)).tolist()), []
    while length:
        document = next(order)
        parts.append(corpus.read(document, 0, min(length, int(corpus.lengths[document])))[0])
        length -= len(parts[-1])
    return torch.from_numpy(np.concatenate(parts))


def draw_prompt(task: str, tokenizer: Any, filler: Tensor, seed: int | str) -> dict[str, Tensor]:
    """A problem whose facts lie at random depths. The seed alone decides both."""
    random = Random(f"{task} {seed}")
    problem = TASKS[task](random)
    return build_prompt(problem, tokenizer, filler, sorted(random.random() for _ in problem.facts))


def build_prompt(
    problem: Problem, tokenizer: Any, filler: Tensor, depths: Sequence[float]
) -> dict[str, Tensor]:
    """`input_ids` as long as `filler`, and `labels` for the answers alone. `depths` rise, from 0 to 1."""

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])

    facts = [encode(fact) for fact in problem.facts]
    ending = encode("".join(cue + answer for cue, answer in problem.ending))
    room = len(filler) - sum(map(len, facts)) - len(ending)
    if room < 1:
        raise UserError(f"a prompt of {len(filler)} tokens is too short, and needs {len(filler) - room + 1}")
    # An end-of-text token would tell the model to forget what came before it.
    if tokenizer.eos_token_id is not None:
        filler = torch.cat(
            [filler[:1], filler[1:].where(filler[1:] != tokenizer.eos_token_id, encode("\n")[-1])]
        )
    # The first token may be the model's begin-of-text.
    stretches = filler[:room].tensor_split([max(1, round(depth * room)) for depth in depths])
    input_ids = torch.cat([part for pair in zip(stretches, [*facts, ending], strict=True) for part in pair])
    labels, text = torch.full_like(input_ids, IGNORED_LABEL), ""
    for cue, answer in problem.ending:
        # A space that is a token of its own belongs to the cue.
        given = encode(text + cue)
        start = len(given if torch.equal(ending[: len(given)], given) else encode((text + cue).rstrip()))
        text += cue + answer
        span = slice(start, len(encode(text)))
        labels[-len(ending) :][span] = ending[span]
    return {"input_ids": input_ids, "labels": labels}
