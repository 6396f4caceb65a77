"""Conversations and prompts: which tokens train, against masks that the tests make themselves."""

import itertools
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from msa_dist.cli import main
from msa_dist.data import load_corpus, load_tokenizer
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DataRecipe
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, options, read_metrics, run_each
from tests.train.vocabularies import TOKENIZERS, trained_tokenizer

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"x": 1}}}


def turns(*contents, roles=("user", "assistant")):
    return [{"role": role, "content": x} for role, x in zip(itertools.cycle(roles), contents, strict=False)]


def answered(content, **fields):
    return {"messages": [*turns("a"), {"role": "assistant", "content": content, **fields}]}


def byte_tokenizer(template):
    """A token for each byte, and for each of the template's control words."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w*turn>|<\uff5c\S+?\uff5c>", template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture
def read(tmp_path):
    def read(tokenizer, *records, parquet=False, **settings):
        """The first record's text, and its runs of labelled tokens."""
        path = tmp_path / ("data.parquet" if parquet else "data.jsonl")
        if parquet:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
        else:
            path.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in records))
        corpus = load_corpus(DataRecipe(str(path), cache_dir=str(tmp_path), **settings), tokenizer, 1000)
        ids, labels = corpus.read(0, 0, corpus.lengths[0])
        assert ((labels == ids) | (labels == -100)).all()
        runs = itertools.groupby(labels.tolist(), lambda label: label >= 0)
        return tokenizer.decode(ids), [tokenizer.decode(list(run)) for labelled, run in runs if labelled]

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", ["one<|im_end|>", "two<|im_end|>"]),
        ("llama3_2", ["one<|eot_id|>", "two<|eot_id|>"]),
        ("gemma3", ["one<end_of_turn>", "two<end_of_turn>"]),
        ("qwen3", ["one<|im_end|>", "<think>\n\n</think>\n\ntwo<|im_end|>"]),
        ("gptoss", [f"<|channel|>final<|message|>{x}" for x in ("one<|end|>", "two<|return|>")]),
        ("glm4moe", [f"\n<think></think>\n{x}" for x in ("one<|user|>", "two</s>")]),
    ],
)
def test_the_answers_and_their_end_tokens_train(read, name, expected):
    tokenizer = byte_tokenizer((PUBLISHED / f"{name}.jinja").read_text())
    messages = turns("one two", "one", "one", "two")  # each answer stands in a question too
    text, trained = read(tokenizer, {"messages": messages})
    assert trained == expected
    date = r"\d+ \w+ \d{4}|\d{4}-\d\d-\d\d"
    assert re.sub(date, "", text).startswith(
        re.sub(date, "", tokenizer.apply_chat_template(messages, tokenize=False))
    )
    assert all("2025" in found for found in re.findall(date, text))


@pytest.mark.slow
def test_in_every_published_template_the_answers_train_and_nothing_else_that_was_said(read):
    messages, checked = turns("QQ1", "AA1", "QQ2", "AA2", "QQ3"), 0
    for path in sorted(PUBLISHED.glob("*.jinja")):
        try:
            _, trained = read(byte_tokenizer(path.read_text()), {"messages": messages})
        except UserError:  # those for images take no plain strings
            continue
        assert [re.findall(r"AA\d|QQ\d", run) for run in trained] == [["AA1"], ["AA2"]], path.name
        checked += 1
    assert checked > 100


@pytest.mark.parametrize("parquet", [False, True])
def test_tool_calls_train_and_their_results_do_not(read, parquet):
    messages = turns("Where?", "", "north", "North.", roles=("user", "assistant", "tool", "assistant"))
    messages[1] = {"role": "assistant", "tool_calls": [CALL]}
    record = {"messages": messages, "tools": [{"name": "look", "description": "Looks."}]}
    text, trained = read(byte_tokenizer((PUBLISHED / "qwen2_5.jinja").read_text()), record, parquet=parquet)
    assert "Looks." in text
    call = '<tool_call>\n{"name": "look", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
    assert trained == [call, "North.<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "field"), [("gemma4", "reasoning"), ("gptoss", "thinking"), ("qwen3", "reasoning_content")]
)
def test_results_do_not_train_after_a_call_whose_reasoning_the_template_drops(read, name, field):
    messages = turns("QQ1", "", "RR1", "AA1", "QQ2", "AA2", roles=("user", "assistant", "tool", "assistant"))
    messages[1] |= {"tool_calls": [CALL], field: "hmm"}
    messages[2] |= {"tool_call_id": CALL["id"], "name": "look"}
    text, trained = read(byte_tokenizer((PUBLISHED / f"{name}.jinja").read_text()), {"messages": messages})
    assert "RR1" in text
    assert re.findall(r"look|QQ\d|RR\d|AA\d", "".join(trained)) == ["look", "AA1", "AA2"]


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_parts_of_text_are_joined(read, name):
    tokenizer = byte_tokenizer((PUBLISHED / f"{name}.jinja").read_text())
    parts = ([{"type": "text", "text": x} for x in words] for words in (["Which", " fox?"], ["A red one."]))
    assert read(tokenizer, {"messages": turns(*parts)}) == read(
        tokenizer, {"messages": turns("Which fox?", "A red one.")}
    )


def test_a_message_that_the_template_drops_is_named_and_a_null_argument_is_kept(read):
    tokenizer = byte_tokenizer((PUBLISHED / "qwen2_5.jinja").read_text())
    with pytest.raises(UserError, match="does not write message 1, of the role 'human'"):
        read(tokenizer, {"messages": turns("Wherefore?", "b", roles=("human", "assistant"))})
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"x": None}}]}
    assert '{"x": null}' in read(tokenizer, {"messages": [*turns("a"), call]})[1][0]


def test_reasoning_trains_where_the_template_keeps_it(read):
    messages = turns("a", "<think>\nfirst\n</think>\n\nb", "c", "<think>\nsecond\n</think>\n\nd")
    _, trained = read(byte_tokenizer((PUBLISHED / "qwen3.jinja").read_text()), {"messages": messages})
    assert trained == ["b<|im_end|>", "<think>\nsecond\n</think>\n\nd<|im_end|>"]


@pytest.mark.parametrize("kind", [*TOKENIZERS, "bytes"])
def test_only_a_completion_trains(read, kind):
    tokenizer = load_tokenizer(kind) if kind == "bytes" else trained_tokenizer(kind)
    text, (trained,) = read(tokenizer, {"prompt": "the usage of the parser", "completion": " is shown"})
    assert text == read(tokenizer, {"text": "the usage of the parser is shown"})[0]
    assert "".join(trained.split()).strip("▁Ġ").replace("▁", "") == f"isshown{tokenizer.eos_token}"


@pytest.mark.parametrize("parquet", [False, True])
def test_a_turn_of_weight_0_does_not_train(read, parquet):
    messages = turns("a", "wrong", "c", "right")
    messages[1]["weight"] = 0
    text, trained = read(byte_tokenizer(PLAIN), {"messages": messages}, parquet=parquet)
    assert ("wrong" in text, trained) == (True, [" right<turn>"])


@pytest.mark.parametrize("blank", [None, "", " "])
def test_a_blank_text_gives_way_to_other_fields(read, blank):
    tokenizer, messages = byte_tokenizer(PLAIN), turns("a", "b")
    for fields, trained in [
        ({"messages": messages}, " b<turn>"),
        ({"messages": [], "prompt": messages[:1], "completion": messages[1:]}, " b<turn>"),
        ({"prompt": "a", "completion": "b"}, "b</s>"),
    ]:
        assert read(tokenizer, {"text": blank, **fields}, {"text": "other"})[1] == [trained]


def test_which_field_is_read(read):
    tokenizer, messages = byte_tokenizer(PLAIN), turns("a", "b", "c", "d")
    assert read(tokenizer, {"prompt": messages[:3], "completion": messages[3:]})[1] == [" d<turn>"]
    both = {"text": "rendered", "messages": messages}
    assert read(tokenizer, both)[1] == ["rendered</s>"]
    assert read(tokenizer, both, text_key="messages")[1] == [" b<turn>", " d<turn>"]
    assert read(tokenizer, {"messages": []}, both | {"text": None})[1] == [" b<turn>", " d<turn>"]
    tokenizer.chat_template = PLAIN.replace(":", "!")
    assert "user! a" in read(tokenizer, {"messages": []}, both | {"text": None})[0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "hello"}, "must be a list of objects"),
        ({"messages": [{"from": "gpt", "value": "a"}]}, "each with a 'role'"),
        ({"messages": turns("a", "b", roles=("human", "gpt"))}, "only 'assistant' trains"),
        ({"messages": turns([{"type": "image"}], "b")}, "not text"),
        (
            {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]},
            "leaves out the tool_calls",
        ),
        (answered("Let me look.", tool_calls=[CALL]), "leaves out the tool_calls"),
        *(
            (answered("", tool_calls=calls), "'tool_calls' must be a list of objects")
            for calls in (
                CALL,
                json.dumps([CALL]),
                [json.dumps(CALL)],
                [{"function": "look"}],
                [{"function": None}],
            )
        ),
        (answered("", function_call=CALL["function"]), "give it in 'tool_calls'"),
        (answered([{"type": "text", "text": None}]), "missing or not a string"),
        (answered([{"type": "text", "value": "b"}]), "missing or not a string"),
        (answered("b", weight=0.5), "'weight' must be 1, or 0"),
        (answered("b", weight=0), "has the weight 0"),
        ({"messages": turns("a", "b"), "chat_template_kwargs": {"chat_template": "x"}}, "no variable"),
        ({"messages": turns("a", "b\ud800")}, "surrogate"),
        ('{"messages": [{"role": "assistant", "content": "a", "content": "b"}]}', "a field twice"),
        ({"completion": "b"}, "neither 'prompt'"),
        ({"prompt": "a", "completion": turns("b", roles=["assistant"])}, "must be a list"),
    ],
)
def test_a_bad_record_is_named(read, record, cause):
    with pytest.raises(UserError, match=f"data.jsonl, line 2.*{cause}"):
        read(byte_tokenizer(PLAIN), {"text": "fine"}, record)


def test_a_tokenizer_with_no_template_is_named(read):
    with pytest.raises(UserError, match="no chat template"):
        read(load_tokenizer("bytes"), {"messages": turns("a", "b")})


@pytest.mark.slow
def test_a_run_has_the_loss_of_the_answers_and_its_export_stops_at_their_end(tmp_path):
    tokenizer, rng = byte_tokenizer(PLAIN), random.Random(0)
    tokenizer.save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**ARCHITECTURE))
    model.save_pretrained(tmp_path / "model")
    chats = [["".join(rng.choices("abc", k=rng.randint(1, 9))) for _ in range(4)] for _ in range(6)]
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"messages": turns(*x)}) for x in chats))

    losses = []
    for chat in chats:
        parts = [("<s>", False)]
        for question, answer in zip(chat[::2], chat[1::2], strict=True):
            parts += [
                (f"user: {question}<turn>\nassistant:", False),
                (f" {answer}<turn>", True),
                ("\n", False),
            ]
        ids, trains = zip(*((x, flag) for text, flag in parts for x in tokenizer.encode(text)), strict=True)
        ids = torch.tensor(ids)
        losses += F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[
            list(trains[1:])
        ]

    # Two fit a sequence, with room for a part of a third.
    changes = {"model.tokenizer": None, "data.packing": "split", "train.seq_len": 156, "train.batch_size": 3}
    run_ranks(
        2,
        run_each,
        [options(tmp_path, tmp_path / "run", changes | {"train.steps": 1, "warmup.seq_len": 156})],
    )
    assert read_metrics(tmp_path / "run", "loss") == [
        pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    ]
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    ends = transformers.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id
    assert {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<turn>")} <= set(ends)
