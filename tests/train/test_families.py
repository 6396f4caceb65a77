"""Recipes on families other than Llama."""

import pytest

from msa_dist.train.errors import UserError
from msa_dist.train.loop.trainer import Trainer
from msa_dist.train.parsing import parse_recipe
from tests.nn.families import family_model
from tests.ranks import run_ranks
from tests.train.runs import PlainRun, assert_same_metrics, options, run_each

RUNS = {
    "granite": {"parallel.cp": 2, "parallel.zero_stage": 3, "memory.recompute": True, "memory.mlp_tiles": 2},
    "qwen3_moe": {"parallel.cp": 2, "parallel.zero_stage": 2},
    "phi3": {"parallel.cp": 1, "parallel.pipeline": 2, "train.micro_batch_size": 2},
}
# At their default of 1 these would go untested, and the scores be so large that rounding steers the run.
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 3.0,
}


def options_of(family, inputs, folder, changes, **overrides):
    sizes = {"vocab_size": 261, "num_hidden_layers": 3, "num_key_value_heads": 2}
    family_model(family, **sizes, **overrides).save_pretrained(folder / family)
    return options(inputs, folder / f"{family}-run", {"model.path": folder / family, **changes})


@pytest.mark.slow
def test_two_ranks_train_them_as_one_process_does(inputs, tmp_path):
    runs = {
        family: options_of(family, inputs, tmp_path, changes, **(MULTIPLIERS if family == "granite" else {}))
        for family, changes in RUNS.items()
    }
    run_ranks(2, run_each, list(runs.values()))
    for family in runs:
        plain = PlainRun(options(inputs, tmp_path / "plain", {"model.path": tmp_path / family}))
        assert_same_metrics(tmp_path / f"{family}-run", plain.metrics, rtol=1e-4)
        plain.assert_same_updates(tmp_path / f"{family}-run")


@pytest.mark.parametrize(
    ("family", "overrides", "changes", "message"),
    [
        (
            "lfm2",
            {"layer_types": ["full_attention", "conv", "full_attention"]},
            {"model.index_share": "F"},
            "packed documents",
        ),
        ("gemma2", {"layer_types": ["full_attention"] * 3}, {}, "soft-capping"),
    ],
)
def test_what_a_family_cannot_do_is_refused_at_the_start(
    family, overrides, changes, message, inputs, tmp_path
):
    with pytest.raises(UserError, match=message):
        Trainer(parse_recipe(options_of(family, inputs, tmp_path, changes, **overrides)))
