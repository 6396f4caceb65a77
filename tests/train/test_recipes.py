"""What is decided before a model loads: parsing, refusals, schedules, stages and DeepSpeed's config."""

import json
import operator
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from msa_dist import convert
from msa_dist.cli import main
from msa_dist.engines.deepspeed_config import deepspeed_config
from msa_dist.engines.pipeline_stages import split_layers
from msa_dist.errors import UserError
from msa_dist.plan.checks import check_recipe
from msa_dist.plan.flops import FlopCounter
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import ModelRecipe, Recipe, SourceRecipe, StageRecipe, TrainRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of
from msa_dist.recipe.schedule import lr_factor
from msa_dist.train.trainer import Trainer
from tests.train.runs import ARCHITECTURE

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "launch/recipes"


def test_options_override_the_default_recipe():
    recipe = parse_recipe(["--train.steps", "7", "--train.lr", "1e-3", "--model.config.hidden_size", "128"])
    tiny = parse_recipe(["--config", str(RECIPES / "tiny.yaml")])
    tiny.train.steps, tiny.train.lr, tiny.model.config["hidden_size"] = 7, 0.001, 128
    assert recipe == tiny
    assert parse_recipe(["--model.path", "some/model"]).model.config is None


def test_a_recipe_leaves_nothing_to_the_next():
    lists = ["--model.lora.targets+=experts", "--log.profile+=1", '--stages+={"steps": 1}']
    parse_recipe([*lists, "--model.rope.factor=2"]).data.include.append("*.md")
    assert parse_recipe(["--model.path=any"]) == Recipe(model=ModelRecipe(path="any"))


@pytest.mark.parametrize(
    "later",
    [
        ["--stages", "[{steps: 2}]", "--data.sources", "[{path: '1e3'}]"],
        ["--config", "{stages: [{steps: 2}], data: {sources: [{path: '1e3'}]}}"],
        ["--stages=[{steps: 2}]", "--data={sources: [{path: '1e3'}]}"],
    ],
)
def test_a_later_list_keeps_nothing_of_an_earlier_one(later):
    earlier = "{stages: [{steps: 1, indexers: 2}], data: {sources: [{path: a, weight: 9, min_tokens: 50}]}}"
    recipe = parse_recipe(["--config", earlier, *later, "--stages+={steps: 3, rope: {rope_theta: 1e6}}"])
    assert recipe.stages == [StageRecipe(steps=2), StageRecipe(steps=3, rope={"rope_theta": 1e6})]
    assert recipe.data.sources == [SourceRecipe(path="1e3")]


@pytest.mark.parametrize(
    "whole", ["parallel.deepspeed.zero_optimization", "model.config.rope_parameters", "stages.rope"]
)
def test_an_option_that_would_drop_its_neighbours_is_refused(whole, capsys):
    with pytest.raises(SystemExit):
        parse_recipe([f"--{whole}.key", "false"])
    assert f"give all of --{whole}," in capsys.readouterr().err


def test_a_deepspeed_setting_joins_a_config_in_place_and_never_replaces_a_file(capsys):
    setting = "--parallel.deepspeed.steps_per_print=5"
    joined = parse_recipe(["--parallel.deepspeed={dump_state: true}", setting]).parallel.deepspeed
    assert joined == {"dump_state": True, "steps_per_print": 5}
    with pytest.raises(SystemExit):
        parse_recipe(["--config={parallel: {deepspeed: zero.json}}", setting])
    assert "would take the place of zero.json" in capsys.readouterr().err


def test_a_recipe_made_in_python_is_checked_too():
    with pytest.raises(UserError, match=r"train\.lr must be at least 0 and finite, but is inf"):
        check_recipe(Recipe(train=TrainRecipe(lr=float("inf"))), 1)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("train:\n  stepz: 3", "stepz"),
        ("trian:\n  steps: 3", "trian"),
        ("parallel:\n  zero_stage: 4", "zero_stage"),
        ("train:\n  steps: 3\ntrain:\n  lr: 0.1", "train is given twice, in lines 1 and 3"),
        ("train:\n  steps: 3\n  steps: 4", "train.steps is given twice"),
        ("train.steps: 3\ntrain:\n  steps: 4", "train.steps is given twice"),
        ("model:\n  config: {head_dim: 16, head_dim: 32}", "model.config.head_dim is given twice"),
        ("train:\n\tsteps: 3", "line 2"),
        ("- train", "holds no recipe"),
        ("", "holds no recipe"),
        ("train: 3", "train"),
        ("# naïve".encode("latin-1"), "is not UTF-8"),
        ("seed: 1".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_mistyped_recipe_is_refused(tmp_path, capsys, text, named):
    (tmp_path / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(SystemExit) as stop:
        main(["train", "--config", str(tmp_path / "recipe.yaml")])
    assert stop.value.code == 2
    assert named in capsys.readouterr().err


def test_a_recipe_as_people_save_it(tmp_path):
    lines = ["\ufeff# naïve", "model:", "  path: '007'", "  lora:", "  rope: {rope_theta: 1e6}", "warmup:"]
    text = "\r\n".join([*lines, "train: {lr: 1e-5}"])
    (tmp_path / "recipe.yaml").write_bytes(text.encode())
    program = "import sys, msa_dist.recipe.parsing as p; print(p.parse_recipe(sys.argv[1:]))"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program, "--config", tmp_path / "recipe.yaml"]
    expected = Recipe(model=ModelRecipe(path="007", rope={"rope_theta": 1e6}), train=TrainRecipe(lr=1e-5))
    assert subprocess.check_output(command, env=ascii_locale, text=True).strip() == str(expected)


def test_a_section_may_be_a_file_beside_the_recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text("train: short.yaml")
    (tmp_path / "short.yaml").write_text("steps: 3")
    assert parse_recipe(["--config", str(tmp_path / "recipe.yaml")]).train.steps == 3


def test_a_path_means_the_same_in_every_key(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = ["output_dir", "model.path", "model.tokenizer", "data.path", "data.cache_dir", "eval.path"]
    keys += ["parallel.deepspeed"]
    (tmp_path / "recipe.yaml").write_text("\n".join(f"{key}: ~/m" for key in keys))
    for recipe in map(parse_recipe, (["--config=~/recipe.yaml"], [f"--{key}=~/m" for key in keys])):
        assert {operator.attrgetter(key)(recipe) for key in keys} == {str(tmp_path / "m")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--parallel.cp 3", "parallel.cp 3 needs a multiple of 3 ranks, but 8 started"),
        ("--warmup.cp 16", "warmup.cp 16 needs a multiple of 16 ranks"),
        ("--parallel.head_degree 3", "must divide parallel.cp 8"),
        ("--parallel.strategy heads", "8 ranks cannot split the model's 4 index heads"),
        ("--parallel.strategy auto --parallel.head_degree 2", "chooses parallel.head_degree itself"),
        ("--parallel.pipeline 2 --parallel.zero_stage 3", "needs parallel.zero_stage 1"),
        ("--parallel.pipeline 2 --model.index_share FS", "an IndexShare group stays whole"),
        ("--parallel.pipeline 2 --model.index_share DF --warmup.freeze_backbone true", "nothing to train"),
        ("--parallel.zero_stage 0 --parallel.offload_optimizer true", "needs parallel.zero_stage 1, 2 or 3"),
        ("--memory.offload_activations true --memory.recompute false", "set memory.recompute too"),
        ("--train.batch_size 0", "train.batch_size must be at least 1"),
        ("--train.seq_len 1000000000000", "train.seq_len must be at most 2,147,483,647"),
        ("--train.batch_size 1000000000000", "train.batch_size must be at most"),
        ("--warmup.batch_size 1000000000000", "warmup.batch_size must be at most"),
        ("--seed 4294967296", "seed must be at most 4,294,967,295"),
        ("--model.lora.rank -1", "model.lora.rank must be at least 0"),
        ("--data.facts 2", "data.facts must be at most"),
        ('--stages [{"steps":0}]', "the steps of stage 1 must be at least 1"),
        ('--stages [{"steps":1,"data":{"min_tokens":0}}]', "the data.min_tokens of stage 1 must be at least"),
        ('--data.sources [{"path":"a","max_tokens":0}]', "the max_tokens of source 1 of data must be at"),
        ("--model.path /no/such/model", "no such file or folder"),
        ("--model.tokenizer /no/such/tokenizer", "no such folder"),
        ("--train.lr .nan", "train.lr must be at least 0 and finite"),
        ("--model.block_size 100", "block_size is 100"),
        ("--model.index_share SF", "no F layer comes before it"),
        ("--model.backend tritn", "tritn"),
        ("--model.config.hiden_size 8", "a llama config has no hiden_size"),
        ("--model.config.attention_dropout 0.1", "no attention dropout"),
        ("--model.rope.factor 4.0", "a factor needs a rope_type"),
        ("--model.path . --model.config.model_type llama", "name exactly one model"),
        ("--data.path missing.jsonl", "missing.jsonl: no such file"),
        ("--parallel.deepspeed missing.json", "missing.json cannot be read"),
        (
            '--parallel.zero_stage 1 --parallel.deepspeed {"zero_optimization":{"stage":3}}',
            "set parallel.zero_stage",
        ),
        ('--parallel.deepspeed {"fp16":{"enabled":true}}', "set model.dtype"),
        ('--parallel.deepspeed {"optimizer":{"type":"Lamb"}}', "set train.optimizer"),
    ],
)
def test_an_impossible_recipe_is_refused_before_the_ranks_meet(monkeypatch, options, cause):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(UserError, match=cause):
        Trainer(parse_recipe(options.split()))


@pytest.mark.parametrize(("name", "ranks"), [("tiny", 3), ("llama-64k", 2), ("million-one-gpu", 1)])
def test_shipped_recipes_are_valid(name, ranks):
    recipe = parse_recipe(["--config", str(RECIPES / f"{name}.yaml")])
    check_recipe(recipe, ranks)
    settings = model_config.msa_settings(recipe.model, model_config.load_config(recipe.model))
    assert settings.topk * settings.block_size < recipe.train.seq_len


def test_the_users_deepspeed_config_is_merged(tmp_path):
    users = {
        "train_batch_size": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 99},
    }
    (tmp_path / "ds.json").write_text(json.dumps(users))
    config = deepspeed_config(
        parse_recipe(["--parallel.deepspeed", str(tmp_path / "ds.json")]), torch.bfloat16
    )
    assert config["zero_optimization"]["reduce_bucket_size"] == 99
    assert config["bf16"] == {"enabled": True}
    assert "train_batch_size" not in config


def test_learning_rates_ramp_up_then_fall():
    train = TrainRecipe(steps=7, ramp_steps=2, schedule="linear", final_lr_ratio=0.2)
    assert [lr_factor(train, step) for step in range(1, 8)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2])
    train.schedule = "cosine"
    assert [lr_factor(train, step, first_step=3) for step in range(3, 8)] == pytest.approx(
        [0.5, 1, 1, 0.6, 0.2]
    )


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("FFFFFF", [2, 2, 2]),
        ("FSSSFSFS", [4, 4]),
        ("FSSSSSFF", [6, 2]),
        ("DDFSDSFD", [2, 4, 2]),
        ("FDDD", [2, 2]),
    ],
)
def test_pipeline_stages_are_even_and_keep_groups_whole(pattern, sizes):
    assert [len(layers) for layers in split_layers(pattern, len(sizes))] == sizes


def test_flops_are_those_that_torch_counts_in_a_dense_model():
    config = transformers.AutoConfig.for_model(**ARCHITECTURE)
    dense = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokens = 64
    with FlopCounterMode(display=False) as counted:
        dense(torch.zeros(1, tokens, dtype=torch.long)).logits.sum().backward()
    hidden_pairs = tokens * (tokens - 1) / 2  # which the eager model computes and then masks
    masked = 12 * hidden_pairs * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    flops = FlopCounter(convert(dense, index_share="D"), lora=False).step_flops(
        [tokens], phases_of(Recipe(), 1)[1]
    )
    assert flops == pytest.approx(counted.get_total_flops() - masked, rel=0.01)
