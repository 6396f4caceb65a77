"""Conversations and prompts: which tokens train, against masks that the tests make themselves."""

import functools
import json
import random
import re

import pyarrow
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
import transformers

from msa_dist.cli import main
from msa_dist.data import load_corpus, load_tokenizer
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DataRecipe
from tests.ranks import run_ranks
from tests.train.chats import CALL, PLAIN, answered, byte_tokenizer, labelled_runs, published, turns
from tests.train.runs import ARCHITECTURE, options, read_metrics, run_each
from tests.train.vocabularies import TOKENIZERS, trained_tokenizer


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
        return tokenizer.decode(ids), labelled_runs(tokenizer, ids, labels)

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", ["one<|im_end|>", "two<|im_end|>"]),
        ("llama3_2", ["one<|eot_id|>", "two<|eot_id|>"]),
        ("gemma3", ["one<end_of_turn>", "two<end_of_turn>"]),
        ("gptoss", [f"<|channel|>final<|message|>{x}" for x in ("one<|end|>", "two<|return|>")]),
        ("glm4moe", [f"\n<think></think>\n{x}" for x in ("one<|user|>", "two<|user|>")]),
    ],
)
def test_the_answers_and_their_end_tokens_train(read, name, expected):
    tokenizer = published(name)
    messages = turns("one two", "one", "one", "two")  # each answer stands in a question too
    text, trained = read(tokenizer, {"messages": messages})
    assert trained == expected
    date = r"\d+ \w+ \d{4}|\d{4}-\d\d-\d\d"
    assert re.sub(date, "", text).startswith(
        re.sub(date, "", tokenizer.apply_chat_template(messages, tokenize=False))
    )
    assert all("2025" in found for found in re.findall(date, text))


@pytest.mark.parametrize("parquet", [False, True])
def test_tool_calls_train_and_their_results_do_not(read, parquet):
    messages = turns("Where?", "", "north", "North.", roles=("user", "assistant", "tool", "assistant"))
    messages[1] = {"role": "assistant", "tool_calls": [CALL]}
    record = {"messages": messages, "tools": [{"name": "look", "description": "Looks."}]}
    text, trained = read(published("qwen2_5"), record, parquet=parquet)
    assert "Looks." in text
    call = '<tool_call>\n{"name": "look", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
    assert trained == [call, "North.<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "field"), [("gemma4", "reasoning"), ("gptoss", "thinking"), ("qwen3", "reasoning_content")]
)
def test_reasoning_before_a_call_trains_though_the_template_would_drop_it(read, name, field):
    messages = turns("QQ1", "", "RR1", "AA1", "QQ2", "AA2", roles=("user", "assistant", "tool", "assistant"))
    messages[1] |= {"tool_calls": [CALL], field: "hmm"}
    messages[2] |= {"tool_call_id": CALL["id"], "name": "look"}
    text, trained = read(published(name), {"messages": messages})
    assert "RR1" in text
    assert re.findall(r"hmm|look|QQ\d|RR\d|AA\d", "".join(trained)) == ["hmm", "look", "AA1", "AA2"]


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_parts_of_text_are_joined(read, name):
    tokenizer = published(name)
    parts = ([{"type": "text", "text": x} for x in words] for words in (["Which", " fox?"], ["A red one."]))
    assert read(tokenizer, {"messages": turns(*parts)}) == read(
        tokenizer, {"messages": turns("Which fox?", "A red one.")}
    )


def test_a_null_argument_is_kept(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"x": None}}]}
    assert '{"x": null}' in read(published("qwen2_5"), {"messages": [*turns("a"), call]})[1][0]


def test_reasoning_trains_in_every_turn(read):
    answers = [
        "<think>\nfirst\n</think>\n\nb",
        "<think>\n\n</think>\n\nd",
        "<think>\nif\n</think>\n\n</think>?",
    ]
    _, trained = read(published("qwen3"), {"messages": turns("a", answers[0], "c", "d", "e", answers[2])})
    assert trained == [f"{answer}<|im_end|>" for answer in answers]


def test_gpt_oss_learns_all_that_it_writes_around_a_call(read):
    messages = turns("a", "", "north", "North.", roles=("user", "assistant", "tool", "assistant"))
    messages[1] |= {"tool_calls": [CALL], "thinking": "hmm"}
    call = '<|start|>assistant to=functions.look<|channel|>commentary json<|message|>{"x": 1}<|call|>'
    assert read(published("gptoss"), {"messages": messages})[1] == [
        f"<|channel|>analysis<|message|>hmm<|end|>{call}",
        "<|channel|>final<|message|>North.<|return|>",
    ]


RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "north"}
TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
TRACE = turns(
    "Be brief.", "Where?", "", "north", "North.", roles=("system", "user", "assistant", "tool", "assistant")
)
TRACE[2] = {"role": "assistant", "tool_calls": [CALL]}
AS_STRING = {"name": "look", "arguments": '{"x": 1}'}
SHARE_GPT = [
    ("human", "Where?"),
    ("function_call", json.dumps(AS_STRING)),
    ("observation", "north"),
    ("gpt", "North."),
]
FORMS = {
    "strings of JSON": {"messages": json.dumps(TRACE), "tools": json.dumps([TOOL])},
    "arguments as a string": {
        "messages": [
            *TRACE[:2],
            {"role": "assistant", "content": None, "tool_calls": [{"function": AS_STRING}]},
            *TRACE[3:],
        ],
        "tools": [json.dumps(TOOL)],
    },
    "OpenAI's functions": {
        "messages": [
            TRACE[0] | {"role": "developer"},
            TRACE[1],
            {"role": "assistant", "function_call": AS_STRING},
            {"role": "function", "name": "look", "content": "north"},
            TRACE[4],
        ],
        "functions": [TOOL],
    },
    "ShareGPT": {
        "conversations": [{"from": role, "value": value} for role, value in SHARE_GPT],
        "system": "Be brief.",
        "tools": json.dumps([TOOL]),
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_every_form_of_a_trace_gives_what_transformers_makes_of_its_own(read, form, name):
    tokenizer, tools = published(name), [{"type": "function", "function": TOOL}]
    text, trained = read(tokenizer, FORMS[form])
    assert text == tokenizer.apply_chat_template(TRACE, tools=tools, tokenize=False)
    assert [('{"x": 1}' in run, "North." in run) for run in trained] == [(True, False), (False, True)]


PAIR = turns("a", "<think>\nhmm\n</think>\n\n0")
CALLED = answered("", tool_calls=[CALL])["messages"]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (answered("hmm\n</think>\n\n0"), PAIR),
        ({"prompt": json.dumps(PAIR[:1]), "completion": json.dumps(PAIR[1:])}, PAIR),
        ({"prompt": "a", "completion": PAIR[1:], "tools": "null"}, PAIR),
        ({"instruction": "", "input": "a", "output": 0, "reasoning": "hmm"}, PAIR),
        (answered("\n", tool_calls=[{"name": "look", "input": {"x": 1}}]), CALLED),
        (
            {"messages": [*CALLED, RESULT | {"content": [{"t": 0}]}]},
            [*CALLED, RESULT | {"content": '[{"t": 0}]'}],
        ),
    ],
)
def test_other_spellings_read_alike(read, record, messages):
    assert read(published("qwen3"), record) == read(published("qwen3"), {"messages": messages})


def test_alpaca_is_a_conversation(read):
    tokenizer = byte_tokenizer(PLAIN)
    record = {
        "instruction": "Add.",
        "input": "1 2",
        "output": "3",
        "history": [["Hi", "Ho"]],
        "system": "Go.",
    }
    messages = [{"role": "system", "content": "Go."}, *turns("Hi", "Ho", "Add.\n\n1 2", "3")]
    assert read(tokenizer, record) == read(tokenizer, {"messages": messages})


def test_results_follow_the_order_of_their_calls(read):
    calls = [CALL | {"id": name} for name in (0, 1)]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in (1, 0)]
    messages = [*turns("?"), {"role": "assistant", "tool_calls": calls}, *results]
    assert re.findall("of [01]", read(published("qwen3"), {"messages": messages})[0]) == ["of 0", "of 1"]


def test_the_assistant_may_speak_first_and_twice(read):
    messages = turns("Hi", "a", "b", "c", roles=("assistant", "user", "assistant", "assistant"))
    text, trained = read(tokenizer := published("qwen2_5"), {"messages": messages})
    assert text == tokenizer.apply_chat_template(messages, tokenize=False)
    assert trained == [f"{x}<|im_end|>" for x in ("Hi", "b", "c")]


def test_a_template_that_numbers_its_turns_gets_them_right(read):
    tokenizer, messages = (
        byte_tokenizer(PLAIN.replace(": ", " {{ loop.index }}: ").replace("assistant:", "assistant")),
        turns(*"abcdefgh"),
    )
    assert read(tokenizer, {"messages": messages})[0] == tokenizer.apply_chat_template(
        messages, tokenize=False
    )


def test_the_templates_work_is_linear_in_the_turns(read, monkeypatch):
    tokenizer, seen = published("qwen3"), []
    own = tokenizer.apply_chat_template
    counting = functools.wraps(own)(
        lambda messages, **options: seen.append(len(messages)) or own(messages, **options)
    )
    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    assert len(read(tokenizer, {"messages": turns(*map(str, range(600)))})[1]) == 300
    assert sum(seen) < 5 * 600


def test_a_document_ends_with_the_end_of_text_and_a_completion_with_the_turns_token(read):
    tokenizer = byte_tokenizer(PLAIN + "{# <|endoftext|> #}")
    assert (
        read(tokenizer, {"text": "a"})[0]
        == read(tokenizer, {"text": "a<|endoftext|>"})[0]
        == "a<|endoftext|>"
    )
    assert read(tokenizer, {"prompt": "a", "completion": "b"})[1] == ["b</s>"]


def test_show_marks_what_trains_and_prints_no_terminal_codes(tmp_path, capsys):
    byte_tokenizer(PLAIN).save_pretrained(tmp_path / "model")
    transformers.AutoConfig.for_model(**ARCHITECTURE).save_pretrained(tmp_path / "model")
    records = [{"messages": turns("a\x1b[2J", "b")}, {"text": ""}, {"messages": turns("c", "d")}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    main(["tokenize", "--show", "1", *options(tmp_path, tmp_path / "run", {"model.tokenizer": None})])
    printed = capsys.readouterr().out
    assert "<s>user: a\\x1b[2J<turn>\nassistant:[[ b<turn>]]\n" in printed
    assert "left out 1 with no text" in printed
    assert "user: c" not in printed


@pytest.mark.parametrize("kind", [*TOKENIZERS, "bytes"])
def test_only_a_completion_trains(read, kind):
    tokenizer = load_tokenizer(kind) if kind == "bytes" else trained_tokenizer(kind)
    text, (trained,) = read(tokenizer, {"prompt": "the usage of the parser", "completion": " is shown"})
    assert text == read(tokenizer, {"text": "the usage of the parser is shown"})[0]
    assert "".join(trained.split()).strip("▁Ġ").replace("▁", "") == f"isshown{tokenizer.eos_token}"


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}], ids=str
)
def test_a_turn_that_is_switched_off_does_not_train(read, parquet, switch):
    messages = turns("a", "wrong", "c", "right")
    messages[1] |= switch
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
        ({"messages": "hello"}, "not of JSON"),
        ({"messages": [{"speaker": "gpt", "value": "a"}]}, "message 1 needs a 'role'"),
        ({"messages": turns("a", "b", roles=("user", "ai"))}, "only 'assistant' trains"),
        ({"messages": turns("a", "b", roles=("critic", "assistant"))}, "does not know the role 'critic'"),
        ({"messages": turns([{"type": "image"}], "b")}, "not text"),
        ({"messages": turns("a", "b"), "conversations": turns("c", "d")}, "has both"),
        ({"messages": None, "question": "Why so?", "answer": "Just so."}, "only ..answer', 'question'"),
        (answered("", tool_calls=[CALL]), "leaves out a call of message 2"),
        (answered("Let me look.", tool_calls=[CALL]), "leaves out a call of message 2"),
        (answered("b", reasoning="hmm"), "leaves out the reasoning of message 2"),
        (answered("<think>a</think>b", reasoning="hmm"), "in two places"),
        (answered("b") | {"tools": [TOOL]}, "leaves out its tools"),
        (answered("b") | {"documents": [{"text": "a"}]}, "leaves out its documents"),
        (answered("b") | {"label": False}, "not to be learned"),
        (answered("b") | {"loss_mask": [0, 1]}, "is for input_ids"),
        ({"prompt": "a", "completion": "b", "label": False}, "not to be learned"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "needs a template"),
        ({"messages": [turns("a")[0] | {"train": True}, *answered("b")["messages"]]}, "asks for a loss"),
        *((answered("", tool_calls=[{"function": x}]), "its function's 'name'") for x in ("look", None)),
        (answered("", tool_calls=[{"name": "f", "arguments": "{'x': 1}"}]), "not of JSON"),
        (answered([{"type": "text", "text": None}]), "missing or not a string"),
        (answered([{"type": "text", "value": "b"}]), "missing or not a string"),
        (answered("b", weight=0.5), "must be 1 or 0"),
        (answered("b", weight=0), "marked to have no loss"),
        ({"messages": turns("a", "b"), "chat_template_kwargs": {"chat_template": "x"}}, "no variable"),
        ({"messages": turns("a", "b\ud800")}, "surrogate"),
        ('{"messages": [{"role": "assistant", "content": "a", "content": "b"}]}', "a field in it, twice"),
        ({"completion": "b"}, "neither 'prompt'"),
        ({"prompt": "a", "messages": turns("b", roles=["assistant"])}, "'prompt' is not among its messages"),
        ({"messages": turns("a", "b", "c"), "completion": "d"}, "'completion' is not among its messages"),
        ({"messages": None, "question": "你好吗", "answer": "很好"}, "neither 'text'"),
        ({"instruction": "a", "output": "b", "history": 5}, "list of pairs"),
        ({"text": "a", "train": False}, "not to be learned"),
        (answered("b") | {"weight": 0.5}, "is not read"),
        (answered("<think>hmm"), "does not end"),
        (answered("b", channel="analysis"), "leaves out the 'channel'"),
        (
            {"messages": [*answered("", tool_calls=[CALL])["messages"], *turns("c", "d"), RESULT]},
            "answers an earlier call",
        ),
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
