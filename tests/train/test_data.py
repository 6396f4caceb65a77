import bz2
import gzip
import io
import json
import logging
import lzma
import os
import signal
import tarfile
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from msa_dist.data import SequenceStream, load_corpus, load_tokenizer, records
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DataRecipe, Recipe
from msa_dist.train.batches import Data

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


def zstd(text):
    """Two frames, as a parallel compressor writes."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (text[:9], text[9:]))


def tar(text):
    archive, member = io.BytesIO(), tarfile.TarInfo("a.jsonl")
    member.size = len(text.encode())
    with tarfile.open(fileobj=archive, mode="w") as writer:
        writer.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2)
SAVED_AS = {
    "a.jsonl.zst": zstd(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "A.JSONL.GZ": gzip.compress(JSONL.encode()),
    "a.parquet.gz": gzip.compress(parquet(text=TEXTS)),
    "a.jsonlines": JSONL,
    "part-00000": JSONL,
    "part-00000.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.1": JSONL,
    "records.txt": JSONL,
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in JSONL.split("\n")),
    "array.json": ARRAY,
    "array": json.dumps([{"meta": {"a": [1]}, "text": text} for text in TEXTS]),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_any_compression_and_name_gives_the_clean_result(load, name):
    assert documents(load({name: SAVED_AS[name]})) == [as_tokens(text) for text in TEXTS]


@pytest.mark.parametrize("text", ['{"version": 3}', '{\n"text": "x"}', '[{"id": 1}]', "[section]\n{}\n{}"])
def test_a_text_that_only_resembles_records_is_text(load, text):
    assert documents(load({"a.txt": text})) == [as_tokens(text)]


def test_a_folder_includes_compressed_files_and_linked_folders(load, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/c.txt").write_text("third")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    files = {"a.txt": "first", "b.JSON.ZST": zstd(jsonl({"text": "second"}).encode())}
    assert documents(load(files)) == [as_tokens(text) for text in ("first", "second", "third")]


def test_no_file_is_read_twice_through_a_link_or_as_a_compressed_copy(load, tmp_path):
    (tmp_path / "data/v2").mkdir(parents=True)
    (tmp_path / "data/latest").symlink_to("v2")
    files = {"v2/a.txt": "once", "v2/a.txt.xz": lzma.compress(b"once")}
    assert documents(load(files)) == [as_tokens("once")]
    everything = DataRecipe(path=str(tmp_path / "data/**/*.txt"), cache_dir=str(tmp_path / "cache"))
    assert len(load_corpus(everything, load_tokenizer("bytes"), 259)) == 1
    (tmp_path / "data/v3").symlink_to("nowhere")
    with pytest.raises(UserError, match="v3 is a link to nowhere"):
        load_corpus(everything, load_tokenizer("bytes"), 259)


@pytest.mark.parametrize("name", ["gone.jsonl", "folder"])
def test_a_dangling_link_is_named(load, tmp_path, name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).symlink_to("nowhere")
    with pytest.raises(UserError, match=f"{name} is a link to nowhere"):
        load({"a.txt": "a", "b.txt": "b"})


def test_an_installed_packages_source_is_read_and_never_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    files = {"trial/__init__.py": "raise SystemExit", "trial/a/b.py": "x = 1", "trial/a/c.txt": "notes"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def found(path):
        data = DataRecipe(path=path, cache_dir=str(tmp_path / "cache"))
        return [token for ids in documents(load_corpus(data, load_tokenizer("bytes"), 259)) for token in ids]

    assert found("python:trial") == as_tokens("raise SystemExit", "x = 1")
    assert found("python:trial.a") == as_tokens("x = 1")
    for missing in ("python:trial.b", "python:no_such_package", "python:", "python:.trial", "python:os"):
        with pytest.raises(UserError, match="no such package is installed"):
            found(missing)


def test_a_glob_and_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("b/2.txt", "a/1.txt", "a/3.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def found(path):
        return documents(load_corpus(DataRecipe(path=path, cache_dir="~/.c"), load_tokenizer("bytes"), 259))

    assert found("~/*/*.txt") == found("~/**/*.txt") == [as_tokens("a/1.txt"), as_tokens("b/2.txt")]
    assert (tmp_path / ".c").is_dir()
    with pytest.raises(UserError, match=r"\*.jsonl: no such file"):
        found("~/*.jsonl")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="not a regular file"):
        found("~/pipe")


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
        (
            "a.jsonl",
            JSONL + '{"body": "x"}',
            r", line 4: it has neither 'text' nor 'input_ids', only \['body'\]",
        ),
        ("a.jsonl", JSONL + '{"text": "cut', ", line 4, column 10: Unterminated string"),
        ("a.jsonl", '{"text": 5}', ", line 1: 'text' must be a string"),
        ("a.jsonl", '{"text": "\\ud83d"}', ", line 1: 'text' has half a surrogate pair"),
        ("a.json", '[{"text": "x"}, "y"]', ", record 2 is a JSON str"),
        ("a.json", '[{"text": "x"},\n{"text"}]', ", line 2, column 8"),
        ("a.jsonl", '{"text": "x"}\n[1]', ", line 2 is a JSON list"),
        ("a.jsonl", '{"text": "x", "text": "y"}', ", line 1: it has 'text', or a field in it, twice"),
        ("part-00000", '{"body": "x"}', " looks like JSONL.*data.text_key"),
        ("part-00000", '{"text": "cut', " looks like JSONL.*mend that line"),
        ("a.tar.gz", gzip.compress(tar(JSONL)), " is an archive"),
        ("bundle", tar("plain"), " is an archive"),
        ("a.jsonl.bak", '{"content": "x"}\n{"content": "y"}', " looks like JSONL.*data.text_key"),
        *(
            (f"a.jsonl{suffix}", compress(JSONL.encode()) + b"?" + compress(b"lost")[1:], " cannot be read")
            for suffix, compress in {".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd}.items()
        ),
        ("a.zip", "PK", " is an archive"),
        ("a.txt", "text".encode("utf-16-le"), " is not UTF-8"),
        ("a.jsonl", gzip.compress(JSONL.encode()), " is not UTF-8.*compressed"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:12] + bytes(range(200, 250)), ".*if it is damaged"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:10] + b"\xff" * 50, " cannot be read"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-3], " cannot be read"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-9], " cannot be read"),
        ("a.jsonl.bz2", JSONL, " cannot be read"),
        ("a.jsonl", '{"input_ids": [1, 100000000000000000000000]}', ", line 1: 'input_ids' has a number"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1, -100]}', " has nothing to learn"),
        ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [0, -1e9]}', ", line 1: 'attention_mask'"),
        ("a.jsonl", "", " has no text"),
        ("a.txt", "\n\n", " has no text"),
        ("a.txt", "naïve".encode("latin-1"), " is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), " is not UTF-8"),
        ("a.csv", "text\nx", ": .csv tables are not read"),
        ("a.parquet", "not parquet", " cannot be read"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:30], " cannot be read"),
        ("a.parquet", parquet(body=["x"]), ", row 1: it has neither"),
        ("a.jsonl", '{"input_ids": [1, 259]}', ", line 1 has token 259"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [-1, 2]}', ", line 1 has token -1"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2]}', ", line 1: it has 2 input_ids but 1 labels"),
        ("a.jsonl", '{"input_ids": [[1, 2]]}', ", line 1: 'input_ids' must be a flat list"),
        (
            "a.jsonl",
            '{"input_ids": [1, 2], "attention_mask": [1]}',
            ", line 1: it has 2 input_ids but 1 attention_mask",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_file_is_named_with_its_fault(load, name, content, cause):
    with pytest.raises(UserError, match=name + cause):
        load({name: content})


def test_tokenized_records_keep_their_labels_and_lose_their_padding(load):
    given = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": []},
        {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0], "text": "already tokenized"},
        {"input_ids": [0, 3, 4], "attention_mask": [False, True, True]},
    ]
    corpus = load({"a.jsonl": jsonl(*given)})
    assert documents(corpus) == [[5, 6, 7], [8, 9], [3, 4]]
    assert documents(corpus, column=1) == [[-100, -100, 7], [8, 9], [3, 4]]


def test_a_trained_tokenizer_ends_each_record_once(load):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "a": 1, "b": 2}, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    corpus = load({"a.jsonl": jsonl({"text": "a b"}, {"text": "b <end>"})}, tokenizer)
    assert documents(corpus) == [[1, 2, 0], [2, 0]]


def test_text_from_a_chat_template_gets_one_bos_token(load):
    vocabulary = {"<end>": 0, "a": 1, "<begin>": 2}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    framing = "<begin> $A <end>", None, [("<begin>", 2), ("<end>", 0)]
    words.post_processor = tokenizers.processors.TemplateProcessing(*framing)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    files = {"a.jsonl": jsonl({"text": "a"}, {"text": "<begin> a <end>"})}
    assert documents(load(files, tokenizer)) == [[2, 1, 0]] * 2


def test_a_record_beyond_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(records, "LONGEST", 100)
    for name, content in {"a.txt": "word\n" * 30, "a.jsonl": jsonl({"text": "a" * 100})}.items():
        with pytest.raises(UserError, match="has over 100 characters in one piece"):
            load({name: content})


def test_text_files_join_by_their_folder_though_their_content_is_cached_once(load):
    corpus = load({"x/a.txt": "same", "x/b.txt": "more", "x/c.txt": "", "y/a.txt": "same"}, join_by="folder")
    assert documents(corpus) == [as_tokens("same", "more"), as_tokens("same")]


def test_the_digest_is_of_the_tokens_and_labels_alone(load):
    rows = [{"input_ids": as_tokens(text)} for text in TEXTS]
    same = [{"a.jsonl": JSONL}, {"b.parquet": parquet(text=TEXTS)}, {"c.jsonl": jsonl(*rows)}]
    assert len({load(files).digest() for files in same}) == 1
    masked = rows[0] | {"labels": [-100, *rows[0]["input_ids"][1:]]}
    swapped = {"input_ids": rows[0]["input_ids"][::-1]}
    others = [rows, rows[::-1], [masked, *rows[1:]], [swapped, *rows[1:]]]
    assert len({load({"d.jsonl": jsonl(*each)}).digest() for each in others}) == len(others)
    with_a_dropped_one = {"e.jsonl": jsonl(rows[0], {"text": "x"}, *rows[1:])}
    assert load(with_a_dropped_one, min_tokens=3).digest() == load(same[0]).digest()


def test_records_join_by_a_key_before_the_length_filter(load):
    rows = [("x", "ab"), ("y", "c"), ("z", "a long one"), ("x", "de"), ("w", "f"), ("y", "gh")]
    files = {"a.jsonl": jsonl(*({"repo": repo, "text": text} for repo, text in rows))}
    corpus = load(files, join_by="repo", min_tokens=5, max_tokens=6)
    assert documents(corpus) == [as_tokens("ab", "de"), as_tokens("c", "gh")]
    assert corpus.read(0, 1, 5)[0].tolist() == as_tokens("ab", "de")[1:5]
    with pytest.raises(UserError, match="line 1: it has no 'book'"):
        load(files, join_by="book")
    with pytest.raises(UserError, match=r"leave nothing.*longest 11"):
        load(files, min_tokens=12)


def test_workers_give_the_same_documents(load):
    files = {f"{n}.txt": f"file {n}" for n in range(5)}
    assert documents(load(files, workers=2)) == [as_tokens(text) for text in files.values()]


def test_a_killed_worker_is_a_message(load, monkeypatch):
    monkeypatch.setattr("msa_dist.data.cache.write_tokens", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(UserError, match=r"SIGKILL.*lower data.workers"):
        load({"a.txt": "a", "b.txt": "b"}, workers=2)


def test_a_worker_names_a_bad_line(load):
    with pytest.raises(UserError, match=r"b.jsonl, line 4, column 2"):
        load({"a.jsonl": JSONL, "b.jsonl": JSONL + "{", "c.jsonl": JSONL}, workers=2)


@pytest.mark.parametrize("packing", ["split", "whole", "concatenate"])
def test_a_pass_has_every_token_once_and_resumes_anywhere(load, packing):
    lengths = [2, 7, 16, 40, 3, 9, 12, 34, 5]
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
        Data(recipe, load_tokenizer("bytes"), 259).describe([], reach=2048)
    for words in (
        "2 documents, 110 tokens",
        "shortest 10,",
        "longest 100",
        "No document is long",
        "never be sparse",
    ):
        assert words in caplog.text
