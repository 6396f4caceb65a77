"""`data.quotes` and `train.reach`."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from msa_dist import ContextParallel, convert
from msa_dist.checkpoints.export import export
from msa_dist.data import load_tokenizer
from msa_dist.data.cutting import Piece
from msa_dist.data.distances import quote, skipping_positions
from msa_dist.data.facts import FactWriter
from msa_dist.data.packing import Drawn, read_batch
from msa_dist.errors import UserError
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.models import dense_model
from tests.ranks import run_ranks
from tests.train.runs import SPARSITY, options, read_metrics, run_each


@pytest.mark.parametrize(("length", "share"), [(50_000, 0.05), (20_000, 0.25), (100, 0.25), (1, 0.1)])
def test_every_quote_stands_earlier_and_is_labelled_after_its_cue(length, share):
    text = np.arange(1, length + 1)
    ids, labels = quote(text, text, share, "seed")
    assert (text == np.arange(1, length + 1)).all()
    copied = ids != text
    assert copied.mean() == pytest.approx(share * (length > 1000), rel=0.2)
    edges = np.flatnonzero(np.diff(copied)) + 1
    unlabelled = np.zeros(length, bool)
    for start, stop in edges.reshape(-1, 2):
        earlier = np.lib.stride_tricks.sliding_window_view(ids[:start], stop - start)
        assert (earlier == ids[start:stop]).all(1).any()
        unlabelled[start : start + 8] = unlabelled[stop : stop + 4] = True
    assert (labels == np.where(unlabelled, -100, ids)).all()


def test_positions_rise_in_a_few_runs_and_cover_the_reach():
    draws = np.stack([skipping_positions(1000, 100_000, str(seed)) for seed in range(200)])
    steps = np.diff(draws)
    assert (draws[:, 0] == 0).all()
    assert (steps > 0).all()
    assert ((steps > 1).sum(1) <= 3).all()
    assert 99_000 < draws.max() < 100_000
    assert (np.histogram(draws, 10, (0, 100_000))[0] > 0.02 * draws.size).all()
    for length, reach in ((1, 50), (50, 50), (50, 0)):
        assert skipping_positions(length, reach, "").tolist() == list(range(length))


@pytest.mark.slow
def test_ranks_train_on_the_skipped_positions_with_a_rope_that_reaches_them(inputs, tmp_path):
    common = {"train.reach": 8192, "train.steps": 1, "warmup.steps": 0}
    cases = {"cp": {"parallel.cp": 2}, "pipeline": {"parallel.pipeline": 2, "train.micro_batch_size": 1}}
    run_ranks(2, run_each, [options(inputs, tmp_path / name, common | x) for name, x in cases.items()])
    export(tmp_path / "cp", tmp_path / "export")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "export")
    assert (config.max_position_embeddings, config.rope_parameters["rope_theta"]) == (8192, 90_800)

    trainer = Trainer(parse_recipe(options(inputs, tmp_path / "plain", common)))
    batch = read_batch(trainer.data.take(trainer.phases[0]))
    del batch["cu_seqlens"]
    assert batch["position_ids"].max() > 2048
    scaled = {"rope_parameters": config.rope_parameters, "max_position_embeddings": 8192}
    model = convert(transformers.AutoModelForCausalLM.from_pretrained(inputs / "model", **scaled), **SPARSITY)
    with torch.no_grad():
        expected = model(**batch).lm_loss.item()
    for name in cases:
        assert read_metrics(tmp_path / name, "loss") == pytest.approx([expected], rel=1e-5)


def test_the_warm_up_skips_no_position_and_text_alone_gets_quotes(inputs, tmp_path):
    changes = {"train.reach": 4096, "data.quotes": 0.25, "data.packing": "concatenate", "train.seq_len": 1500}
    ids = [3 + x * x % 251 for x in range(1400)]

    def batches(**labels):
        (file := tmp_path / f"{len(labels)}.jsonl").write_text(
            4 * (json.dumps({"input_ids": ids, **labels}) + "\n")
        )
        trainer = Trainer(parse_recipe(options(inputs, tmp_path / "run", changes | {"data.path": file})))
        return [read_batch(trainer.data.take(phase)) for phase in trainer.phases]

    warm_up, sparse = batches()
    assert "position_ids" not in warm_up
    assert sparse["position_ids"].max() > 1500
    assert (sparse["labels"] == -100).sum() > 50
    assert batches(labels=[-100] * 5 + ids[5:])[1]["input_ids"].tolist() == [4 * ids]


def test_the_facts_take_no_quotes_source():
    text, facts = 1000 + np.arange(30_000), FactWriter(load_tokenizer("bytes"), 0.3, 259)
    stream = mock.Mock(packing="split", corpus=mock.Mock(read=lambda *_: (text, text), masked=[False]))
    for seed in "abc":
        ((ids, _),) = Drawn(stream, [Piece(0, 0, len(text))], facts, seed, quotes=0.1).documents()
        own = ids[ids >= 1000]
        late = own < np.maximum.accumulate(own)
        assert late.mean() == pytest.approx(0.1, rel=0.3)
        assert set(own[late]) <= set(own[~late])


def test_a_model_whose_full_attention_has_no_rope_refuses_to_skip(inputs, tmp_path):
    dense_model("cohere2", vocab_size=261).save_pretrained(tmp_path / "model")
    changes = {"model.path": tmp_path / "model", "model.index_share": None, "model.index_heads": None}
    with pytest.raises(UserError, match="its full attention has no RoPE: leave reach out"):
        Trainer(parse_recipe(options(inputs, tmp_path / "run", changes | {"train.reach": 200})))


@pytest.mark.parametrize("reach", [64, 200])
def test_a_model_that_counts_its_own_positions_refuses_to_skip(inputs, tmp_path, reach):
    model = dense_model("minimax", vocab_size=261, num_local_experts=2, num_experts_per_tok=1, block_size=16)
    model.save_pretrained(tmp_path / "model")
    changes = {"model.path": tmp_path / "model", "model.index_share": "F", "model.index_heads": None}
    changes |= {"data.packing": "concatenate", "train.micro_batch_size": 1, "train.reach": reach}
    with pytest.raises(UserError, match="minimax cannot skip positions"):
        Trainer(parse_recipe(options(inputs, tmp_path / "run", changes)))
    batch = {"input_ids": torch.arange(40), "position_ids": 2 * torch.arange(40)}
    with pytest.raises(ValueError, match="counts positions itself"):
        convert(model, block_size=16)(**ContextParallel().layout([0, 40], 16).shard_batch(batch))
