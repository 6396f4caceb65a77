"""`data.facts`: what it writes into a document, and that every rank and every launch writes the same."""

import json
import random
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import msa_dist
from msa_dist.data import load_tokenizer
from msa_dist.data.facts import FactWriter
from msa_dist.data.packing import read_batch
from msa_dist.data.tokenizer import exportable
from msa_dist.errors import UserError
from msa_dist.evaluate.options import SetupOptions
from msa_dist.evaluate.setup import Setup
from msa_dist.plan.defaults import choose_extension, keep_choices
from msa_dist.recipe.keys import DataRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, SPARSITY, assert_same_metrics, options, read_metrics
from tests.train.test_resume import run_and_resume

TEXT = 10**6  # tokens from here on are the document's own


@pytest.mark.parametrize("name", ["bytes", "HuggingFaceTB/SmolLM2-135M"])
def test_only_answers_are_labelled_and_each_was_stated_before(name):
    tokenizer, rng, distances = load_tokenizer(name), random.Random(0), []
    for seed in range(12):
        length, share = rng.choice([3000, 20000]), rng.choice([0.1, 0.5])
        text = TEXT + np.arange(length)
        ids, labels = FactWriter(tokenizer, share, len(tokenizer)).write(text, text, str(seed))
        own = ids >= TEXT
        assert (len(ids), ids[0], ids[-1]) == (length, text[0], text[-1])
        assert share * length - 300 < (~own).sum() <= share * length
        (jump,) = np.flatnonzero(np.diff(ids[own]) != 1)
        assert np.flatnonzero(labels[own] != ids[own]).tolist() == [jump + 1]

        answers = ~own & (labels != -100)
        assert (labels[answers] == ids[answers]).all()
        stated = {}
        for line in np.split(np.arange(length), np.flatnonzero(np.diff(answers) | np.diff(own)) + 1):
            if own[line[0]]:
                continue
            words = tokenizer.decode(ids[line])
            if not answers[line[0]]:
                stated |= dict.fromkeys(re.findall(r" (\w+)\.\n", words), line[0])
                continue
            assert re.fullmatch(r" \w+(, \w+)*\.\n", words)
            distances.append(max(line[0] - stated[value] for value in re.findall(r"\w+", words)) / length)
    assert np.percentile(distances, [25, 50, 75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.06)


@pytest.mark.parametrize("name", ["bytes", "HuggingFaceTB/SmolLM2-135M"])
def test_no_character_is_split(name):
    tokenizer = exportable(load_tokenizer(name))
    text = np.array(tokenizer.encode("春眠不覺曉處處聞啼鳥夜來風雨聲花落知多少" * 60))
    for seed in "abcdef":
        ids, _ = FactWriter(load_tokenizer(name), 0.3, len(tokenizer)).write(text, text, seed)
        assert len(ids) == len(text)
        assert set(tokenizer.decode(ids)) & set(".\ufffd") == {"."}


def test_no_character_is_split_by_a_tokenizer_that_falls_back_on_bytes():
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(32, 127))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: token for token, x in enumerate(symbols)}, [], byte_fallback=True)
    )
    backend.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    text = np.array(tokenizer.encode("春眠不覺曉" * 200))
    ids, _ = FactWriter(tokenizer, 0.3, len(tokenizer)).write(text, text, "")
    assert set(tokenizer.decode(ids)) & set(".\ufffd") == {"."}


@pytest.mark.parametrize("length", [1, 2, 3, 20])
def test_a_document_with_no_room_stays_as_it_is(length):
    text = np.arange(length)
    assert all((x == text).all() for x in FactWriter(load_tokenizer("bytes"), 0.5, 259).write(text, text, ""))


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """Of the bytes 0 to 5, which no fact has."""
    rng, path = random.Random(1), tmp_path_factory.mktemp("books") / "books.jsonl"
    path.write_text("\n".join(json.dumps({"input_ids": rng.choices(range(3, 9), k=700)}) for _ in range(4)))
    return path


def with_facts(inputs, books, output_dir, changes=()):
    settings = {"data.path": books, "data.facts": 0.5, "train.seq_len": 700, "train.batch_size": 2}
    return options(inputs, output_dir, settings | {"warmup.seq_len": 700} | dict(changes))


@pytest.mark.parametrize("packing", ["split", "whole", "concatenate"])
def test_conversations_and_held_out_text_get_none_and_a_later_pass_gets_others(
    inputs, books, tmp_path, packing
):
    chats = ({"input_ids": [token] * 700, "labels": [-100] * 690 + [token] * 10} for token in range(3, 9))
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    sources = [{"path": str(books)}, {"path": str(tmp_path / "chats.jsonl")}]
    changes = {"data.path": None, "data.sources": sources, "data.packing": packing, "eval.every": 1}
    trainers = [
        Trainer(parse_recipe(with_facts(inputs, books, tmp_path, changes | {"data.facts": share})))
        for share in (0.5, 0)
    ]
    written, phase = [], trainers[0].phases[-1]
    for _ in range(8):
        for ours, plain in zip(*(trainer.data.take(phase) for trainer in trainers), strict=True):
            batch, original = read_batch([ours]), read_batch([plain])
            assert batch["cu_seqlens"] == original["cu_seqlens"]
            if ours.stream is trainers[0].stream:
                written.append(tuple(batch["input_ids"][batch["input_ids"] > 8].tolist()))
            else:
                assert torch.equal(batch["input_ids"], original["input_ids"])
    assert len(set(written) - {()}) == len(written) > 6
    largest = trainers[0].data.measure(
        phase, lambda x: {"eval_loss": read_batch(x)["input_ids"].max().item()}
    )
    assert largest["eval_loss/books"] == 8


@pytest.mark.slow
def test_sharded_and_resumed_runs_train_on_one_processs_facts(inputs, books, tmp_path):
    whole, resumed = (
        with_facts(
            inputs, books, tmp_path / name, {"checkpoint.every": 1, "train.steps": 2, "parallel.cp": cp}
        )
        for name, cp in (("whole", 2), ("resumed", 1))
    )
    run_ranks(2, run_and_resume, [(whole, resumed)])
    assert_same_metrics(tmp_path / "resumed", read_metrics(tmp_path / "whole"))

    trainer = Trainer(parse_recipe(with_facts(inputs, books, tmp_path / "plain")))
    model = msa_dist.convert(transformers.AutoModelForCausalLM.from_pretrained(inputs / "model"), **SPARSITY)
    batch = read_batch(trainer.data.take(trainer.phases[0]))
    output = model(**{key: batch[key].view(2, 700) for key in ("input_ids", "labels")}, dense=True)
    assert read_metrics(tmp_path / "whole", "loss")[0] == pytest.approx(output.lm_loss.item(), rel=1e-5)


def test_eval_and_the_search_measure_text_with_facts_only_if_asked(inputs, books):
    def setup(share):
        data = DataRecipe(path=str(books), cache_dir=str(inputs / "cache"), facts=share)
        return Setup(SetupOptions(str(inputs / "model"), "bytes", topk=2, data=data, seq_len=700))

    assert all(document["input_ids"].max() == 8 for document in setup(0).documents)
    assert all(document["input_ids"].max() > 8 for document in setup(0.5).documents)
    assert [setup(share).describe()["facts"] for share in (0, 0.5)] == [0, 0.5]
    assert setup(0.5).filler(700, 0).max() == 8
    with pytest.raises(UserError, match=r"data\.facts is 0\.6; it must be from 0 to 0\.5"):
        setup(0.6)


@pytest.mark.parametrize("share", [-0.1, 0.6, float("nan")])
def test_a_share_out_of_range_is_refused(inputs, books, tmp_path, share):
    recipe = parse_recipe(with_facts(inputs, books, tmp_path))
    recipe.data.facts = share
    with pytest.raises(UserError, match=r"data\.facts must be at"):
        Trainer(recipe)


@pytest.mark.parametrize(
    ("tokenizer", "vocab_size", "message"),
    [(None, 50000, "token ids of an unknown tokenizer"), ("bytes", 64, r"data\.facts has token \d+, but")],
)
def test_facts_in_another_vocabulary_are_refused(inputs, books, tmp_path, tokenizer, vocab_size, message):
    model = {"model.path": None, "model.config": ARCHITECTURE | {"vocab_size": vocab_size}}
    with pytest.raises(UserError, match=message):
        Trainer(parse_recipe(with_facts(inputs, books, tmp_path, model | {"model.tokenizer": tokenizer})))


def test_the_default_writes_no_facts_that_the_model_could_not_read(inputs, books, tmp_path):
    bases = tokenizers.models.WordLevel({x: token for token, x in enumerate(["<unk>", *"ACGT"])}, "<unk>")
    dna = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(bases), unk_token="<unk>"
    )
    dna.save_pretrained(tmp_path / "dna")

    def recipe(tokenizer, **changes):
        changes |= {"model.tokenizer": tokenizer, "data.path": books, "train.reach": 8192}
        return Trainer(parse_recipe(options(inputs, tmp_path / "run", changes))).recipe

    for chosen in map(recipe, ("bytes", tmp_path / "dna")):
        assert (chosen.data.facts, chosen.data.quotes) == (0, 0.1)
        assert chosen.chosen.reasons["data.facts"] == "no tokenizer can write them for this model"
    with pytest.raises(UserError, match="the tokenizer lacks tokens"):
        recipe(tmp_path / "dna", **{"data.facts": 0.1})


def test_a_share_of_0_is_kept_by_every_later_launch():
    longer = ["--model.path=HuggingFaceTB/SmolLM2-135M", "--train.seq_len=32768"]
    stored = parse_recipe([*longer, "--data.facts=0", "--data.quotes=0"]).stored()
    for _ in range(3):
        keep_choices(recipe := parse_recipe(longer), stored)
        choose_extension(recipe)
        assert (recipe.data.facts, recipe.data.quotes) == (0, 0)
        stored = recipe.stored()


@pytest.mark.parametrize(
    ("record", "changes", "warns"),
    [
        ({"input_ids": [5] * 700}, {}, False),
        ({"input_ids": [5] * 700}, {"train.seq_len": 128}, True),
        ({"input_ids": [5] * 700}, {"data.facts": 0.05}, True),
        ({"input_ids": [5] * 100}, {}, True),
        ({"input_ids": [5] * 100}, {"data.packing": "concatenate"}, False),
        ({"input_ids": [5] * 700, "labels": [-100] * 690 + [5] * 10}, {}, True),
    ],
)
def test_a_run_that_gets_few_facts_is_told(inputs, tmp_path, caplog, record, changes, warns):
    (tmp_path / "data.jsonl").write_text((json.dumps(record) + "\n") * 200)
    trainer = Trainer(parse_recipe(with_facts(inputs, tmp_path / "data.jsonl", tmp_path / "run", changes)))
    ids = torch.cat([read_batch(trainer.data.take(trainer.phases[-1]))["input_ids"] for _ in range(8)], -1)
    assert ("few facts or none" in caplog.text) == warns
    assert ((ids > 8).float().mean() < 0.7 * trainer.recipe.data.facts) == warns
