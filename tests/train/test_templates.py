"""Drawn conversations in every template that TRL ships: nothing is lost, and exactly the answers train."""

import json
import random
import re

import pytest

from msa_dist.data.chat import ChatEncoder
from msa_dist.data.conversation import conversation_of
from tests.train.chats import PUBLISHED, labelled_runs, published

NAMES = sorted(path.stem for path in PUBLISHED.glob("*.jinja"))
FEATURES = ("system", "developer", "late system", "reasoning", "calls", "parallel", "words", "tools")
# What these templates have no way to write.
INEXPRESSIBLE = {
    "qwen3": [],
    "glm4moe": [],
    "glm5": [],
    "qwen3_5_think": [{"late system"}],
    "qwen3_5_nothink": [{"late system"}],
    "llama3_1": [{"reasoning"}, {"parallel"}, {"words"}],
    "gptoss": [{"late system"}, {"parallel"}, {"words", "reasoning"}],
}
MARKER = r"(?:SAID|HEARD)\d+x"


def draw(rng, features):
    """A record with all the features. Each part is a marker, which says whether the assistant wrote it."""
    count = iter(range(100, 1000))

    def word(kind):
        return f"{kind}{next(count)}x"

    def heard(role, **more):
        return {"role": role, "content": word("HEARD"), **more}

    def said(content, **more):
        thought = {"reasoning_content": word("SAID")} if "reasoning" in features else {}
        return {"role": "assistant", "content": word("SAID") if content else "", **thought, **more}

    messages, rounds = [heard(role) for role in FEATURES[:2] if role in features], rng.randint(2, 3)
    for number in range(rounds):
        messages += [heard("system")] * ("late system" in features and number == 1) + [heard("user")]
        for _ in range(rng.randint(number == 0, 2) * ("calls" in features)):
            ids = [f"call{next(count)}id" for _ in range(1 + ("parallel" in features))]
            functions = ({"name": "look", "arguments": {"at": word("SAID")}} for _ in ids)
            calls = [
                {"id": x, "type": "function", "function": f} for x, f in zip(ids, functions, strict=True)
            ]
            messages += [said("words" in features, tool_calls=calls)]
            messages += [heard("tool", tool_call_id=x, name="look") for x in ids]
        messages.append(said(True))
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}}
    tool = {"name": "look", "description": word("HEARD"), "parameters": parameters}
    return {"messages": messages} | (
        {"tools": [{"type": "function", "function": tool}]} if "tools" in features else {}
    )


def outcomes(name, draws):
    """Yields each draw's features, its record, and its refusal or its text and labelled runs."""
    rng, encoder = random.Random(name), ChatEncoder(tokenizer := published(name))
    for number in range(draws):
        features = {x for x in FEATURES if number and rng.random() < (0.6 if x == "calls" else 0.3)}
        features -= set() if "calls" in features else {"parallel", "words"}
        record = draw(rng, features)
        try:
            ids, labels = encoder.encode(conversation_of(record, "text"))
            yield features, record, (tokenizer.decode(ids), labelled_runs(tokenizer, ids, labels))
        except ValueError as error:
            yield features, record, str(error)


def assert_all_is_there(record, text, runs):
    markers, labelled = set(re.findall(MARKER, json.dumps(record))), re.findall(MARKER, " ".join(runs))
    assert set(re.findall(MARKER, text)) == markers
    assert sorted(labelled) == sorted(x for x in markers if x.startswith("SAID"))
    assert len(runs) == sum(message["role"] == "assistant" for message in record["messages"])
    assert "Xq7" not in text


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_well_known_templates_refuse_only_what_they_cannot_express(name):
    for features, record, outcome in outcomes(name, 40):
        assert isinstance(outcome, str) == any(x <= features for x in INEXPRESSIBLE[name]), (
            features,
            outcome,
        )
        if not isinstance(outcome, str):
            assert_all_is_there(record, *outcome)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_each_part_is_in_the_tokens_and_labelled_if_the_assistant_wrote_it_or_the_record_is_refused(part):
    for name in NAMES[part::2]:
        for features, record, outcome in outcomes(name, 12):
            if isinstance(outcome, str):
                assert features, (name, outcome)
            else:
                assert_all_is_there(record, *outcome)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "gemma3", "smollm3"]
)
def test_the_labels_are_the_mask_of_trls_training_template(name):
    """But for the line break after an end token. Of earlier reasoning, only Qwen3's keeps any."""
    tokenizer, source, compared = published(name), (PUBLISHED / f"{name}_training.jinja").read_text(), 0
    unlike = {"developer", *(() if name == "qwen3" else ("reasoning", "words"))}
    for features, record, outcome in outcomes(name, 30):
        if isinstance(outcome, str) or features & unlike:
            continue
        theirs = tokenizer.apply_chat_template(
            record["messages"],
            tools=record.get("tools"),
            chat_template=source,
            return_assistant_tokens_mask=True,
        )
        runs = labelled_runs(tokenizer, theirs["input_ids"], [x - 1 for x in theirs["assistant_masks"]])
        assert outcome[1] == [run.rstrip("\n") for run in runs], features
        compared += 1
    assert compared > 2
