"""Tokenizing: no work is repeated, none needs a lock, and memory is bounded."""

import argparse
import errno
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from msa_dist.cli import main
from msa_dist.data import cache, encoder, load_corpus, load_tokenizer
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DataRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.train.test_data import as_tokens, documents, jsonl
from tests.train.vocabularies import TOKENIZERS, trained_tokenizer

BYTES = load_tokenizer("bytes")


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The names of the files that any process has tokenized since the last call."""
    log, read_records = tmp_path / "reads", cache.read_records

    def logged(file, *args, **kwargs):
        with log.open("a") as names:
            print(file.name, file=names)
        return read_records(file, *args, **kwargs)

    def since():
        names = sorted(log.read_text().split()) if log.exists() else []
        log.unlink(missing_ok=True)
        return names

    monkeypatch.setattr(cache, "read_records", logged)
    return since


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for name in "abc":
        (tmp_path / f"data/{name}.jsonl").write_text(jsonl({"text": name * 3}))
    return DataRecipe(path=str(tmp_path / "data"), cache_dir=str(tmp_path / "cache"))


def texts(data, vocab_size=259):
    return [
        bytes(token - 3 for token in ids[:-1]).decode()
        for ids in documents(load_corpus(data, BYTES, vocab_size))
    ]


def test_only_new_content_is_tokenized(data, reads, tmp_path):
    assert (texts(data), reads()) == (["aaa", "bbb", "ccc"], ["a.jsonl", "b.jsonl", "c.jsonl"])
    Path(data.path, "d.jsonl").write_text(jsonl({"text": "ddd"}))
    changed, before = Path(data.path, "b.jsonl"), Path(data.path, "b.jsonl").stat()
    changed.write_text(jsonl({"text": "xxx"}))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (texts(data), reads()) == (["aaa", "xxx", "ccc", "ddd"], ["b.jsonl", "d.jsonl"])
    data.path = str(shutil.copytree(data.path, tmp_path / "moved"))
    assert (texts(data, vocab_size=300), reads()) == (["aaa", "xxx", "ccc", "ddd"], [])
    with pytest.raises(UserError, match="vocab_size is 101"):
        texts(data, vocab_size=101)


def test_an_interruption_loses_one_file_at_most(data, reads):
    write = cache.write_tokens
    with mock.patch.object(cache, "write_tokens", side_effect=[mock.DEFAULT, KeyboardInterrupt], wraps=write):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            texts(data)
    assert reads() == ["a.jsonl"]
    assert (texts(data), reads()) == (["aaa", "bbb", "ccc"], ["b.jsonl", "c.jsonl"])


def test_the_draft_of_a_killed_process_is_removed(data):
    def die(*_):
        os.kill(os.getpid(), 9)

    with mock.patch.object(cache, "write_tokens", die):
        process = multiprocessing.get_context("fork").Process(target=texts, args=(data,))
        process.start()
        process.join()
    assert list(Path(data.cache_dir).rglob("*.partial"))
    assert texts(data) == ["aaa", "bbb", "ccc"]
    assert not list(Path(data.cache_dir).rglob("*.partial"))


def test_jobs_share_the_work_without_flock(data, reads, monkeypatch):
    for lock in ("flock", "lockf"):
        monkeypatch.setattr(f"fcntl.{lock}", mock.Mock(side_effect=OSError(errno.ENOLCK, "no locks")))
    for number in range(60):
        Path(data.path, f"x{number:02d}.txt").write_text(f"file {number}")
    with multiprocessing.get_context("fork").Pool(6) as jobs:
        results = jobs.map(texts, [data] * 6)
    assert results == [["aaa", "bbb", "ccc", *(f"file {number}" for number in range(60))]] * 6
    assert reads() == sorted(path.name for path in Path(data.path).iterdir())


@pytest.mark.parametrize("place", [0, 20, -30, -1], ids=["tokens", "checksums", "records", "footer"])
def test_a_damaged_cache_is_never_trained_on(data, place):
    texts(data)
    file = min(Path(data.cache_dir).glob("*/tokens/*"))
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
    if place >= 0:
        with pytest.raises(UserError, match="token cache was damaged"):
            texts(data)
    assert texts(data) == ["aaa", "bbb", "ccc"]


def test_a_full_cache_is_a_message(data):
    full = mock.patch.object(cache, "write_tokens", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(UserError, match=r"data.cache_dir.*No space left: free some space"):
        texts(data)


def test_any_range_of_long_labelled_records(data):
    rng = random.Random(0)
    rows = [[[rng.randrange(259) for _ in range(n)] for _ in "il"] for n in (9000, 3, 4096, 12000)]
    data.path = str(Path(data.path, "a.jsonl"))
    Path(data.path).write_text(jsonl(*({"input_ids": ids, "labels": labels} for ids, labels in rows)))
    corpus = load_corpus(data, BYTES, 259)
    for number, columns in list(enumerate(rows)) * 10:
        start, stop = sorted(rng.sample(range(len(columns[0]) + 1), 2))
        assert [x.tolist() for x in corpus.read(number, start, stop)] == [x[start:stop] for x in columns]


def test_the_command_fills_the_cache_for_the_trainer(data, reads, tmp_path, capsys):
    (tmp_path / "held.txt").write_text("held out")
    arguments = [f"--data.path={data.path}", f"--data.cache_dir={data.cache_dir}", "--data.workers=2"]
    arguments += [f"--eval.path={tmp_path / 'held.txt'}", f"--output_dir={tmp_path / 'run'}"]
    with mock.patch("msa_dist.cli.tokenize.show_log"):
        main(["tokenize", *arguments, "--parallel.cp=64", "--parallel.device=cuda"])
    assert "Data: 3 documents, 12 tokens" in capsys.readouterr().out
    assert len(reads()) == 4
    assert documents(Trainer(parse_recipe(arguments)).held_out.corpus) == [as_tokens("held out")]
    assert reads() == []


def awkward_text(rng):
    code = Path(argparse.__file__).read_text()
    oddities = [
        " " * 700,
        "\n" * 300,
        "=" * 2000,
        "日本語のテキスト。\n" * 90,
        "<end>",
        "e\u0301 1234567 ",
        "\t\n ",
    ]
    parts = ((code[rng.randrange(len(code)) :][: rng.randrange(3000)], oddity) for oddity in oddities * 3)
    return "".join(part for pair in parts for part in pair)


@pytest.mark.parametrize("kind", [*TOKENIZERS, pytest.param("SmolLM2", marks=pytest.mark.slow)])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(kind, monkeypatch):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M") if kind == "SmolLM2" else trained_tokenizer(kind)
    monkeypatch.setattr(encoder, "_PIECE", 700)
    text, pieces = awkward_text(random.Random(0)) + "done", encoder.Encoder(tokenizer)
    assert len(list(pieces._pieces(text))) > 20
    assert pieces.encode([text])[0].tolist() == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]


def test_a_text_that_cannot_be_cut_is_refused(data, monkeypatch):
    monkeypatch.setattr(encoder, "LONGEST_PIECE", 200_000)
    Path(data.path, "genome.txt").write_text("ACGT" * 300_000)
    with pytest.raises(UserError, match=r"genome.txt has over 200,000 characters with no white space"):
        load_corpus(data, trained_tokenizer("byte-level"), 1000)


GROWTH = """
import sys
from msa_dist.data import load_corpus, load_tokenizer
from msa_dist.recipe.keys import DataRecipe
from tests.memory import resident_growth
tokenizer, data = load_tokenizer(sys.argv[1]), DataRecipe(path=sys.argv[2], cache_dir=sys.argv[3])
print(resident_growth(lambda: load_corpus(data, tokenizer, 10**6)) / 2**20)
"""


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(1, 10**7), (64, 250_000)])
def test_memory_is_bounded_by_bytes(tmp_path, count, size):
    text = (Path(argparse.__file__).read_text() * 200)[:size]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'text': text})}\n" * count)
    arguments = ["HuggingFaceTB/SmolLM2-135M", tmp_path / "a.jsonl", tmp_path]
    grown_mib = float(subprocess.check_output([sys.executable, "-c", GROWTH, *arguments]))
    print(f"{grown_mib:.0f} MiB")
    assert 0 < grown_mib < 250


@pytest.mark.timeout(120)
def test_workers_do_not_wait_for_the_tokenizers_lost_threads(data, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    tokenizer, data.workers = trained_tokenizer("byte-level"), 2
    tokenizer(["starts its", "threads"])
    assert len(load_corpus(data, tokenizer, 1000)) == 3
