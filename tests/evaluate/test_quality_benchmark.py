"""The benchmark that holds sparse training against dense training, on a tiny model."""

import json
import math
import random
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import transformers

import msa_dist
from benchmarks import long_context_quality
from msa_dist.engines.engine import Engine
from msa_dist.plan.defaults import choose_extension, choose_training
from msa_dist.recipe.keys import TRAINING_KEYS
from msa_dist.recipe.model_config import examine, load_config, msa_settings
from msa_dist.recipe.parsing import parse_recipe
from tests.evaluate.definitions import mean_loss
from tests.nn.models import dense_model
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
LENGTH = 256
VARIANTS = ["dense+facts", "sparse+rate+heads+layers+facts", "sparse+topk", "quarter+rewarm", "sparse+open"]


def run_twice(arguments):
    """Returns the batch and the backbone's learning rate of every step."""
    steps, step = [], Engine.step

    def noting(engine, shards, **settings):
        steps.append((shards[0].inputs["input_ids"].tolist(), settings["lr"]))
        return step(engine, shards, **settings)

    Engine.step = noting
    for trials in (1, 2):
        long_context_quality.main([*arguments, f"--trials={trials}"])
    return steps


@pytest.mark.slow
@pytest.mark.long
def test_variants_train_on_the_dense_runs_tokens_and_are_measured_as_exported(tmp_path):
    dense_model(vocab_size=259).save_pretrained(tmp_path / "base")
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path / "base")
    rng = random.Random(0)
    documents = [rng.choices(range(40, 120), k=length) for length in (LENGTH, *[600] * 6)]
    for name, some in (("held-out", documents[:1]), ("train", documents[1:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"input_ids": ids}) for ids in some))
    recipe = {
        "model": {"path": str(tmp_path / "base"), "topk": 3, "block_size": 16},
        "data": {
            "path": str(tmp_path / "train.jsonl"),
            "cache_dir": str(tmp_path / "cache"),
            "packing": "concatenate",
        },
        "train": {"batch_size": 1, "lr": 1e-4},
        "warmup": {"steps": 1, "seq_len": 2048, "freeze_backbone": False},
        "stages": [
            {"steps": 2, "seq_len": 128},
            {"steps": 2, "seq_len": LENGTH, "rope": {"rope_theta": 5e4}},
        ],
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    paths = {"recipe": "recipe.yaml", "folder": "runs", "held-out": "held-out.jsonl", "output": "out.json"}
    arguments = [*VARIANTS, *(f"--{key}={tmp_path / name}" for key, name in paths.items())]
    (steps,) = run_ranks(1, run_twice, [*arguments, "--tasks=passkey"])

    assert len(steps) == 4 * 5 + 1
    assert steps[:5] == steps[5:10] != steps[10:15] == steps[15:20]
    dense, changed, wider, quarter, opened = (
        runs["0"] for runs in json.loads((tmp_path / "out.json").read_text())["runs"].values()
    )
    assert [run["pattern"] for run in (dense, changed, wider, quarter)] == ["DDDD", "DFFF", "FFFF", "FSSS"]
    assert len(dense["outcomes"]["passkey"]) == 2
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "runs/dense+facts/0/export")
    sparse = msa_dist.nn.reconfigure(msa_dist.from_pretrained(tmp_path / "runs/sparse/0/export"), topk=6)
    held_out = [dict.fromkeys(("input_ids", "labels"), torch.tensor(documents[0]))]
    dense_twin = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "runs/sparse/0/export", attn_implementation="sdpa"
    )
    for run, model in ((dense, plain), (wider, sparse), (opened, dense_twin)):
        expected = mean_loss(lambda ids, model=model: model(ids[None]).logits[0], held_out)
        assert run["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_shipped_recipe_trains_as_the_variant_that_the_manual_reports(tmp_path):
    """But for the indexers' rate, which follows from the weights."""
    dense_model(hidden_size=576).save_pretrained(tmp_path)
    model = f"--model.path={tmp_path}"
    experiment = long_context_quality.Experiment(Namespace(recipe=long_context_quality.RECIPE), [model])
    measured = experiment.recipe(("sparse", "facts", "wide", "rate"), 0, tmp_path)
    shipped = parse_recipe([f"--config={ROOT / 'launch/recipes/smollm2-32k.yaml'}", model])
    for recipe in (measured, shipped):
        choose_extension(recipe)
        config = load_config(recipe.model)
        choose_training(recipe, config, msa_settings(recipe.model, config, examine(config)))
    for key in {*TRAINING_KEYS, "train.steps", "model.topk", "data", "stages"} - {"train.indexer_lr"}:
        assert shipped[key] == measured[key], key


def test_a_variant_may_set_any_option_and_is_held_against_itself_without_it(tmp_path):
    dense_model().save_pretrained(tmp_path)
    variant = long_context_quality.parse_variant("sparse+data.quotes=0.2+facts")
    options = Namespace(recipe=long_context_quality.RECIPE)
    recipe = long_context_quality.Experiment(options, [f"--model.path={tmp_path}"]).recipe(
        variant, 0, tmp_path
    )
    assert (recipe.data.quotes, recipe.data.facts) == (0.2, 0.1)
    assert long_context_quality.twin_of(variant) == ("sparse", "facts")


def test_the_table_pairs_a_variant_with_its_twins_seeds():
    def run(perplexity, outcomes):
        return {
            "loss": math.log(perplexity),
            "outcomes": {"passkey": outcomes},
            "answer_loss": {"passkey": 0.5},
        }

    results = {
        "dense+facts": {"0": run(2, "1111")},
        "sparse+heads+facts": {"0": run(2.02, "1101"), "1": run(9, "0000")},
        "sparse": {"0": run(3, "1000")},
    }
    rows = long_context_quality.table(results, ["passkey"]).splitlines()[2:]
    assert rows[0] == "| dense+facts | 1 | 2.0000 | 100.0% | 0.500 |"
    assert rows[1].startswith("| sparse+heads+facts | 1 | 2.0200 (+1.00%) | 75.0% (-25.0: ")
    assert rows[2] == "| sparse | 1 | 3.0000 | 25.0% | 0.500 |"
