"""Hides a number in a long text, and asks for it at the end."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.evaluate.runner import Document, Runner
from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.train.errors import UserError

NEEDLE = "\nThe pass key is {key}. Remember it. {key} is the pass key.\n"
QUESTION = "\nWhat is the pass key? The pass key is"


def passkey_prompt(tokenizer: Any, filler: Tensor, depth: float, key: int) -> Document:
    """As long as `filler`. It ends with the key, whose tokens alone are labelled."""

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])

    needle, ending = encode(NEEDLE.format(key=key)), encode(f"{QUESTION} {key}")
    room = len(filler) - len(needle) - len(ending)
    if room < 1:
        raise UserError(
            f"a passkey prompt of {len(filler)} tokens is too short: give passkey.lengths above "
            f"{len(needle) + len(ending)}, or pass --passkey.trials 0"
        )
    # An end-of-text token would tell the model to forget what came before it.
    if tokenizer.eos_token_id is not None:
        filler = torch.cat(
            [filler[:1], filler[1:].where(filler[1:] != tokenizer.eos_token_id, encode("\n")[-1])]
        )
    place = max(1, round(depth * room))  # the first token may be the model's begin-of-text
    input_ids = torch.cat([filler[:place], needle, filler[place:room], ending])
    # A space that is a token of its own belongs to the question.
    spaced = encode(f"{QUESTION} ")
    answer = len(ending) - len(spaced if torch.equal(ending[: len(spaced)], spaced) else encode(QUESTION))
    labels = torch.full_like(input_ids, IGNORED_LABEL)
    labels[-answer:] = input_ids[-answer:]
    return {"input_ids": input_ids, "labels": labels}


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


def passkey_test(
    runner: Runner,
    tokenizer: Any,
    filler: Callable[[int, int], Tensor],
    *,
    lengths: Sequence[int],
    depths: Sequence[float],
    trials: int,
    attentions: Sequence[str],
    seed: int,
) -> Iterator[dict[str, Any]]:
    """A row for each length, depth and attention. `filler(length, trial)` gives that many tokens of text."""
    keys = random.Random(seed)
    for length, depth in product(lengths, depths):
        prompts = [
            passkey_prompt(tokenizer, filler(length, trial), depth, keys.randrange(10_000, 100_000))
            for trial in range(trials)
        ]
        for attention in attentions:
            right, losses = zip(*(score_answer(runner, prompt, attention) for prompt in prompts), strict=True)
            place = {"attention": attention, "length": length, "depth": depth}
            yield place | {"accuracy": sum(right) / trials, "loss": sum(losses) / trials}
