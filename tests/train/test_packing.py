"""How records become sequences: none with masked labels is cut, and no token is lost or repeated."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from msa_dist.data import SequenceStream, load_corpus, load_tokenizer
from msa_dist.data.mixture import Mixture
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DataRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.train.runs import options


@pytest.fixture
def corpus_of(tmp_path):
    def corpus_of(lengths, masked=lambda number: True, groups=None):
        lines = (
            {"input_ids": [5] * size, "labels": [-100, -100][:size] + [5] * (size - 2) if masked(n) else None}
            | {"group": groups and groups[n]}
            for n, size in enumerate(lengths)
        )
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl").write_text(
            "\n".join(map(json.dumps, lines))
        )
        data = DataRecipe(str(path), cache_dir=str(tmp_path), join_by=groups and "group")
        return load_corpus(data, load_tokenizer("bytes"), 259)

    return corpus_of


def whole_pass(stream, seq_len, position=0):
    sequences = []
    while position < stream.corpus.tokens:
        (pieces,), position = stream.take(position, 1, seq_len)
        sequences.append(pieces)
    return sequences


def size(pieces):
    return sum(piece.stop - piece.start for piece in pieces)


@pytest.mark.parametrize("packing", ["split", "whole", "concatenate"])
def test_chat_records_fill_the_sequences_and_none_is_cut(corpus_of, packing):
    lengths = np.random.default_rng(0).lognormal(4.7, 0.7, 2500).astype(int).clip(3, 512).tolist()
    stream = SequenceStream(corpus_of(lengths), packing=packing, seed=0)
    sequences = whole_pass(stream, 512)
    assert sorted(piece for pieces in sequences for piece in pieces) == [
        (n, 0, x) for n, x in enumerate(lengths)
    ]
    assert max(map(size, sequences)) <= 512
    assert sum(lengths) / (512 * len(sequences)) >= 0.97


def test_joined_records_are_cut_between_them_and_one_that_is_too_long_is_left_out(corpus_of):
    stream = SequenceStream(corpus_of([40, 40, 40, 150, 30], groups=["a"] * 5))
    assert sorted(x[1:] for pieces in stream.sample(9, 100) for x in pieces) == [
        (0, 80),
        (80, 120),
        (270, 300),
    ]


def test_a_record_with_no_label_stays_with_the_next_one_that_it_is_joined_to_or_is_left_out(corpus_of):
    stream = SequenceStream(corpus_of([9, 2, 9, 2, 2], groups=["a", "a", "a", "a", "b"]))
    assert sorted(stream.sample(9, 12)) == [[(0, 0, 9)], [(0, 9, 20)]]


def test_a_record_that_a_short_phase_leaves_out_waits_for_the_long_one(corpus_of):
    stream = SequenceStream(corpus_of([10, 90] * 4), seed=0)
    first, position = stream.take(0, 2, 20)
    taken = [x for pieces in (*first, *whole_pass(stream, 100, position)) for x in pieces]
    assert sorted(taken) == [(n, 0, (10, 90)[n % 2]) for n in range(8)]


@pytest.mark.parametrize("seed", range(4))
def test_through_any_changes_of_length_an_answer_has_its_prompt_and_a_sequence_a_label(corpus_of, seed):
    rng = random.Random(seed)
    corpus = corpus_of(
        [rng.choice([2, 3, 9, 31, 33, 70, 300]) for _ in range(40)], lambda _: rng.random() < 0.8
    )
    mixture = Mixture({"a": SequenceStream(corpus, packing=rng.choice(["split", "whole"]), seed=seed)})
    for _ in range(60):
        for drawn in mixture.take({"a": 1.0}, rng.randint(1, 5), rng.choice([32, 100, 299])):
            assert all(x[1:] == (0, corpus.lengths[x[0]]) for x in drawn.pieces if corpus.masked[x[0]])
            assert any((labels[1:] >= 0).any() for _, labels in drawn.documents())


def start(inputs, folder, lengths, changes):
    records = ({"input_ids": [5] * n, "completion_mask": [0, 0] + [1] * (n - 2)} for n in lengths)
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = {"data.path": folder / "a.jsonl"} | changes
    return Trainer(parse_recipe(options(inputs, folder / "run", settings)))


def test_held_out_records_that_fit_no_sequence_are_not_measured(inputs, tmp_path, caplog):
    (tmp_path / "long.jsonl").write_text(json.dumps({"input_ids": [6] * 99, "loss_mask": [0] * 9 + [1] * 90}))
    trainer = start(inputs, tmp_path, [20], {"eval.every": 1, "eval.path": tmp_path / "long.jsonl"})
    assert trainer.data.measure(trainer.phases[-1], lambda _: pytest.fail("a batch of no sequences")) == {}
    assert "No held-out record fits" in caplog.text


def test_start_up_counts_what_is_left_out_and_refuses_many(inputs, tmp_path, caplog):
    start(inputs, tmp_path, [20] * 20 + [50] * 9 + [99, 2], {"warmup.seq_len": 32})
    assert "10 record(s) of a with masked labels are longer than the 32 tokens of the warmup" in caplog.text
    assert "1 record(s) of a with masked labels are longer than the 64 tokens of the sparse" in caplog.text
    assert "1 record(s) of a with no label" in caplog.text
    for lengths, changes, cure in [
        ([20, 99], {}, "raise train.seq_len"),
        ([50], {"warmup.seq_len": 32}, "raise warmup.seq_len"),
        (
            [20],
            {
                "data.path": None,
                "data.sources": [{"path": str(x)} for x in (tmp_path / "a.jsonl", inputs / "data.jsonl")],
            },
            "nearly empty",
        ),
    ]:
        with pytest.raises(UserError, match=cure):
            start(inputs, tmp_path, lengths, changes)


@pytest.mark.parametrize("seed", range(6))
def test_through_any_changes_and_restarts_a_pass_has_every_token_once(corpus_of, seed, monkeypatch):
    monkeypatch.setattr("msa_dist.data.cutting._GROUP_SEQUENCES", 5)
    monkeypatch.setattr("msa_dist.data.cutting._GROUP_DOCUMENTS", 2)
    rng, share = random.Random(seed), (0, 0.5, 1)[seed % 3]
    lengths = [rng.choice([4, 10, 30, 32, 70, 300]) for _ in range(40)]  # even, so no sequence has one token
    corpus = corpus_of(lengths, lambda n: lengths[n] <= 32 and rng.random() < share)
    seen, state = Counter(), Mixture({}).state()
    for passes in (1, 2):
        while seen.total() < passes * corpus.tokens:
            stream = SequenceStream(corpus, packing=rng.choice(["split", "whole"]), seed=seed or None)
            (mixture := Mixture({"a": stream})).restore(json.loads(json.dumps(state)))
            seq_len = rng.choice([32, 100, 100, 256])
            for _ in range(rng.randint(1, 9)):
                if seen.total() < passes * corpus.tokens:
                    ((_, pieces, *_),) = mixture.take({"a": 1.0}, 1, seq_len)
                    assert 0 < size(pieces) <= seq_len
                    seen.update((x.document, token) for x in pieces for token in range(x.start, x.stop))
            state = mixture.state()
        assert set(seen.values()) == {passes}
        assert len(seen) == corpus.tokens


def test_a_short_stage_leaves_most_documents_whole_for_a_long_one(corpus_of):
    stream = SequenceStream(corpus_of([256] * 400, lambda _: False), seed=0)
    _, position = stream.take(0, 3200, 16)  # half of the pass
    left = Counter()
    for piece in (piece for pieces in whole_pass(stream, 256, position) for piece in pieces):
        left[piece.document] += piece.stop - piece.start
    assert len(left) - list(left.values()).count(256) <= 32  # one group's


def test_a_mixture_keeps_to_its_shares_of_the_tokens(corpus_of):
    corpora = corpus_of([150] * 50), corpus_of([1000] * 3, lambda _: False), corpus_of([20, 77] * 9 + [900])
    streams = {name: SequenceStream(corpus, seed=0) for name, corpus in zip("abc", corpora, strict=True)}
    mixture = Mixture(streams)
    for shares in ({"a": 0.7, "b": 0.3}, {"a": 0.1, "b": 0.25, "c": 0.65}):
        tokens = Counter()
        for stream, pieces, *_ in mixture.take(shares, 200, 256):
            tokens[stream] += size(pieces)
        assert {x: tokens[streams[x]] / tokens.total() for x in shares} == pytest.approx(shares, abs=0.005)
