"""Many questions in one prompt, put to a model whose abilities are known: it copies within a distance."""

from random import Random
from types import SimpleNamespace

import pytest
import torch
from transformers import ByT5Tokenizer

from msa_dist.evaluate import many
from msa_dist.evaluate.runner import Runner
from msa_dist.parallel import ContextParallel

LENGTH, WORDS, TOKENIZER = 4000, 259, ByT5Tokenizer(extra_ids=0)


def copier(reach):
    """Goes on as the text did after its longest match, of four tokens or more, from `reach` on."""

    def forward(input_ids, logits_to_keep, **_):
        text, logits = "".join(map(chr, input_ids[0].tolist())), torch.zeros(1, len(logits_to_keep), WORDS)
        for row, place in enumerate(logits_to_keep.tolist()):
            for size in range(30, 3, -1):
                if (found := text.find(text[place + 1 - size : place + 1], reach, place)) >= 0:
                    logits[0, row, ord(text[found + size])] = 30
                    break
        return SimpleNamespace(logits=logits)

    runner = Runner.__new__(Runner)
    vars(runner).update(
        model=forward, cp=ContextParallel(), device="cpu", settings=SimpleNamespace(block_size=16)
    )
    return runner


def prompts(test):
    fillers = torch.randint(140, WORDS, (3, LENGTH), generator=torch.Generator().manual_seed(0))
    return [test(TOKENIZER, filler, 4, Random(seed)) for seed, filler in enumerate(fillers)]


@pytest.mark.parametrize("test", [many.needles, many.quotes])
def test_a_prompt_has_its_length_and_a_question_in_each_part(test):
    for document, depths in prompts(test):
        assert document["input_ids"].shape == document["labels"].shape == (LENGTH,)
        assert sorted(int(4 * depth) for depth in depths) == [0, 1, 2, 3]


def test_needles_are_scored_one_by_one_at_their_own_depths():
    asked = prompts(many.needles)
    # The answer after "for NAME is " stands in the fact, and no earlier question has that name.
    assert many.score_needles(copier(0), asked, "sparse")["accuracy"] == 1
    for prompt in asked:
        first_fact = prompt.document["input_ids"].tolist().index(TOKENIZER("T").input_ids[0])
        answers = many._answers(copier(first_fact + 30), prompt, "sparse")
        assert [right for right, _ in answers] == [depth > 0.25 for depth in prompt.depths]


def test_quotes_compare_each_repeat_with_its_own_first_place():
    asked = prompts(many.quotes)
    room = LENGTH - 4 * (2 + many.QUOTE_TOKENS)
    scores = many.score_quotes(copier(room // 2), asked, "sparse")
    assert scores["first_loss"] == pytest.approx(torch.tensor(WORDS).log().item())
    torch.testing.assert_close(scores["by_depth"], [[0.125, 1.0], [0.375, 1.0], [0.625, 0.0], [0.875, 0.0]])
    assert (scores["ratio"], scores["questions"]) == (pytest.approx(0.5), 12)
    labels = many.only_repeats(asked[0])["labels"]
    assert (labels[:room] < 0).all()
    assert (labels[room:] >= 0).sum() == 4 * many.QUOTE_TOKENS // 2
