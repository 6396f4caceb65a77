import math
import re
from itertools import product
from typing import get_args

import pytest
import torch
from transformers import AutoTokenizer, ByT5Tokenizer

from msa_dist.evaluate.intervals import accuracy_interval, difference_interval
from msa_dist.evaluate.options import Task
from msa_dist.evaluate.tasks import TASKS, draw_prompt

FILLER = "Some words go here.\n" * 200


def solve(task, text):
    """From the text alone: what the labels must spell, and how many facts there are."""
    text, question = re.split(r"\n(?:What|The steps) ", text)
    if task == "variables":
        links = re.findall(r"Copy (\w+) to (\w+)\.", text)
        path = re.findall(r"\d+", question)[:1]
        for source, target in links:  # in order, so that a link before its source's own would be lost
            path += [target] * (source == path[-1])
        assert len(path) == 4
        return "".join(path[1:]), len(links)
    facts = re.findall(r"pass keys? (?:for (\w+) )?is (\d{5})\.", text)
    numbers = [number for name, number in facts if f"{name}?" in question]
    if task == "multivalue":
        by_first_digit = {number[0]: number[1:] for number in numbers}
        assert len(by_first_digit) == 3
        return "".join(by_first_digit[first] for first in re.findall(r" (\d)", question)), len(facts)
    (number,) = numbers
    return number, len(facts)


@pytest.fixture(scope="module", params=["bytes", pytest.param("smollm2", marks=pytest.mark.slow)])
def tokenizer(request):
    if request.param == "bytes":
        return ByT5Tokenizer(extra_ids=0)
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")


@pytest.mark.parametrize(
    ("task", "facts"), [("passkey", 1), ("multikey", 4), ("multivalue", 3), ("variables", 6)]
)
def test_the_labels_are_the_answer_that_the_text_gives(tokenizer, task, facts):
    filler, answers, places = torch.tensor(tokenizer(FILLER)["input_ids"][:600]), set(), []
    for seed in range(12):
        ids, labels = draw_prompt(task, tokenizer, filler, seed).values()
        assert len(ids) == 600
        assert torch.equal(ids[labels != -100], labels[labels != -100])
        answer = tokenizer.decode(labels[labels != -100]).replace(" ", "")
        assert solve(task, tokenizer.decode(ids)) == (answer, facts)
        answers.add(answer)
        places.append((ids != filler).nonzero()[0].item())
    assert len(answers) == 12
    assert max(places) > 2 * min(places)
    assert torch.equal(draw_prompt(task, tokenizer, filler, 11)["input_ids"], ids)


def test_the_options_name_every_task():
    assert get_args(Task) == tuple(TASKS)


@pytest.mark.parametrize(("hits", "trials"), [(0, 20), (1, 1), (81, 263), (200, 200)])
def test_the_accuracys_interval_ends_where_a_score_test_would_reject(hits, trials):
    low, high = accuracy_interval([True] * hits + [False] * (trials - hits))
    assert 0 <= low <= hits / trials <= high <= 1
    assert high > low
    for end in (low, high):
        assert (hits - trials * end) ** 2 == pytest.approx(1.959964**2 * trials * end * (1 - end), abs=1e-4)


@pytest.mark.parametrize(("win", "lose"), [(0.02, 0.15), (0.1, 0.1), (0.3, 0.05)])
def test_the_differences_interval_holds_the_truth_19_times_in_20(win, lose):
    trials, covered = 100, 0.0
    for won, lost in product(range(50), repeat=2):
        tied = trials - won - lost
        right, baseline = [True] * won + [False] * lost, [False] * won + [True] * lost
        low, high = difference_interval(right + [True] * tied, baseline + [True] * tied)
        chance = math.comb(trials, won) * math.comb(trials - won, lost) * win**won * lose**lost
        covered += chance * (1 - win - lose) ** tied * (low <= win - lose <= high)
    assert covered == pytest.approx(0.95, abs=0.01)
