import gzip
import json
import logging
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from msa_dist.train.data import SequenceStream, load_corpus, load_tokenizer, tokens
from msa_dist.train.errors import UserError
from msa_dist.train.loop.batches import load_streams
from msa_dist.train.recipe import DataRecipe, Recipe

TEXTS = ["first\nline two", "naïve — 日本語 \u2028 </s>", "2020-01-01"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def load(tmp_path):
    def load(files, tokenizer=None, **settings):
        for name, content in files.items():
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "data" / name).write_bytes(content.encode() if isinstance(content, str) else content)
        path = tmp_path / "data" / (next(iter(files)) if len(files) == 1 else "")
        data = DataRecipe(path=str(path), cache_dir=str(tmp_path / "cache"), **settings)
        return load_corpus(data, tokenizer or load_tokenizer("bytes"), 259)

    return load


def documents(corpus, column=0):
    return [corpus.read(n, 0, length)[column].tolist() for n, length in enumerate(corpus.lengths)]


def as_tokens(*texts):
    return [token for text in texts for token in [*(byte + 3 for byte in text.encode()), 1]]


def jsonl(*records):
    return "\n".join(map(json.dumps, records))


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": JSONL},
        {"a.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n")},
        {"a.jsonl": "\n" + JSONL.replace("\n", "\n \n")},
        {"a.jsonl": '{"text": ""}\n{"text": null}\n{"text": " \\n"}\n' + JSONL.rstrip()},
        {
            "a.jsonl": jsonl(
                *({"text": text, "meta": meta} for text, meta in zip(TEXTS, [1, "x", {}], strict=True))
            )
        },
        {"a [1].jsonl.gz": gzip.compress(JSONL.encode())},
        {"a.parquet": parquet(text=[None, *TEXTS])},
        {
            "a.txt": "\ufefffirst\r\nline two",
            "b/c.TXT": TEXTS[1],
            "c.jsonl": jsonl({"text": TEXTS[2]}),
            "d.txt": "",
            ".git/e.txt": "x",
        },
    ],
    ids=["clean", "windows", "blank lines", "empty text", "metadata", "gzip", "parquet", "folder"],
)
def test_ordinary_files_give_the_clean_result(load, files):
    assert documents(load(files)) == [as_tokens(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", JSONL + '{"body": "x"}', r", line 4 has neither 'text' nor 'input_ids', only \['body'\]"),
        ("a.jsonl", JSONL + '{"text": "cut', ", line 4, column 10: Unterminated string"),
        ("a.jsonl", '{"text": 5}', ", line 1: 'text' must be a string"),
        ("a.jsonl", '{"text": "\\ud83d"}', ", line 1: 'text' has half a surrogate pair"),
        ("a.json", '[{"text": "x"}]', ", line 1 is a JSON list"),
        ("a.jsonl", "", " has no text"),
        ("a.txt", "\n\n", " has no text"),
        ("a.txt", "naïve".encode("latin-1"), " is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), " is not UTF-8"),
        ("a.csv", "text\nx", ": .csv tables are not read"),
        ("a.parquet", "not parquet", " cannot be read"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:30], " cannot be read"),
        ("a.parquet", parquet(body=["x"]), ", row 1 has neither"),
        ("a.jsonl", '{"input_ids": [1, 259]}', ", line 1 has token 259"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [-1, 2]}', ", line 1 has token -1"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2]}', ", line 1 has 2 input_ids but 1 labels"),
        ("a.jsonl", '{"input_ids": [[1, 2]]}', ", line 1: 'input_ids' must be a flat list"),
        (
            "a.jsonl",
            '{"input_ids": [1, 2], "attention_mask": [1]}',
            ", line 1 has 2 input_ids but 1 attention_mask",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_file_is_named_with_its_fault(load, name, content, cause):
    with pytest.raises(UserError, match=name + cause):
        load({name: content})


def test_tokenized_records_keep_their_labels_and_lose_their_padding(load):
    records = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": []},
        {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0], "text": "already tokenized"},
    ]
    corpus = load({"a.jsonl": jsonl(*records)})
    assert documents(corpus) == [[5, 6, 7], [8, 9]]
    assert documents(corpus, column=1) == [[-100, -100, 7], [8, 9]]


def test_a_trained_tokenizer_ends_each_record_once(load):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "a": 1, "b": 2}, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    corpus = load({"a.jsonl": jsonl({"text": "a b"}, {"text": "b <end>"})}, tokenizer)
    assert documents(corpus) == [[1, 2, 0], [2, 0]]


def test_records_join_by_a_key_before_the_length_filter(load):
    rows = [("x", "ab"), ("y", "c"), ("z", "a long one"), ("x", "de"), ("w", "f"), ("y", "gh")]
    files = {"a.jsonl": jsonl(*({"repo": repo, "text": text} for repo, text in rows))}
    corpus = load(files, join_by="repo", min_tokens=5, max_tokens=6)
    assert documents(corpus) == [as_tokens("ab", "de"), as_tokens("c", "gh")]
    assert corpus.read(0, 1, 5)[0].tolist() == as_tokens("ab", "de")[1:5]
    with pytest.raises(UserError, match="line 1 has no 'book'"):
        load(files, join_by="book")
    with pytest.raises(UserError, match=r"leave nothing.*longest 11"):
        load(files, min_tokens=12)


def test_files_are_tokenized_again_only_when_they_change(tmp_path, monkeypatch):
    reads, read_records = [], tokens.read_records
    monkeypatch.setattr(tokens, "read_records", lambda *given: reads.append(given) or read_records(*given))
    file = tmp_path / "a.txt"
    data = DataRecipe(path=str(file), cache_dir=str(tmp_path / "cache"))
    for text in ("one", "other"):
        file.write_text(text)
        for _ in range(2):
            assert documents(load_corpus(data, load_tokenizer("bytes"), 259)) == [as_tokens(text)]
    assert len(reads) == 2


def test_workers_give_the_same_documents(load):
    files = {f"{n}.txt": f"file {n}" for n in range(5)}
    assert documents(load(files, workers=2)) == [as_tokens(text) for text in files.values()]


@pytest.mark.parametrize("packing", ["split", "whole", "concatenate"])
def test_a_pass_has_every_token_once_and_resumes_anywhere(load, packing):
    lengths = [1, 7, 16, 40, 3, 9, 12, 33, 5]
    ids = iter(range(sum(lengths)))
    corpus = load({"a.jsonl": jsonl(*({"input_ids": [next(ids) for _ in range(n)]} for n in lengths))})
    stream, position, passes = SequenceStream(corpus, packing=packing, seed=1), 0, [[], []]
    while position < 2 * corpus.tokens:
        fresh = SequenceStream(corpus, packing=packing, seed=1).take(position, 1, 16)
        sequences, following = stream.take(position, 1, 16)
        assert (sequences, following) == fresh
        batch = stream.read(sequences)
        tokens, edges = batch["input_ids"][0].tolist(), batch["cu_seqlens"]
        assert len(tokens) == edges[-1] == following - position <= 16
        if packing == "whole":
            assert all(stop - start == lengths[n] or lengths[n] > 16 for n, start, stop in sequences[0])
        else:
            assert len(tokens) == 16 or following % corpus.tokens == 0
        assert len(edges) - 1 == (1 if packing == "concatenate" else len(sequences[0]))
        passes[position // corpus.tokens] += tokens
        position = following
    assert Counter(passes[0]) == Counter(passes[1]) == Counter(range(sum(lengths)))
    assert passes[0] != passes[1]
    unshuffled = SequenceStream(corpus, packing=packing)
    assert unshuffled.read(unshuffled.sample(99, 16))["input_ids"][0].tolist() == list(range(sum(lengths)))


def test_start_up_shows_the_lengths_and_warns_when_none_is_long(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text(jsonl({"text": "a" * 9}, {"text": "b" * 99}))
    recipe = Recipe(data=DataRecipe(path=str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "cache")))
    with caplog.at_level(logging.INFO, "msa_dist.train"):
        load_streams(recipe, load_tokenizer("bytes"), 259, reach=2048)
    for words in (
        "2 documents, 110 tokens",
        "shortest 10,",
        "longest 100",
        "No document is long",
        "never be sparse",
    ):
        assert words in caplog.text
