"""A recipe's RoPE on top of a model's own."""

from pathlib import Path

import pytest
import transformers

from msa_dist.errors import UserError
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import load_config

LLAMA, QWEN = (str(Path(__file__).parents[1] / "plan/configs" / x) for x in ("llama-3.1-8b", "qwen3-8b"))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("rope", "cause"),
    [
        ({"rope_type": "yarn", "factor": 4.0}, "scaled already, by llama3 with a factor of 8"),
        ({"type": "linear", "factor": 16.0}, "scaled already"),
        ({"rope_type": "default"}, "scaled already"),
        ({"factor": 4.0}, "to reach 4.0 times as far, give 32"),
        ({"factor": 16.0, "original_max_position_embeddings": 2048}, "below the model's 8192"),
        ({"factr": 16.0}, "RoPE has no factr"),
        ({"factor": "big"}, "must be a number"),
    ],
)
def test_what_would_shorten_a_scaled_models_reach_is_refused(rope, cause):
    for recipe in (ModelRecipe(LLAMA, rope=rope), ModelRecipe(LLAMA, {"rope_scaling": rope})):
        with pytest.raises(UserError, match=cause):
            load_config(recipe)


@pytest.mark.parametrize("first", [YARN, {"rope_type": "linear", "factor": 4.0}], ids=["yarn", "linear"])
def test_scaling_twice_in_a_row_is_scaling_once(tmp_path, first):
    load_config(ModelRecipe(QWEN, rope=first)).save_pretrained(tmp_path)
    for factor in (4.0, 16.0):
        twice = load_config(ModelRecipe(str(tmp_path), rope={"factor": factor}))
        once = load_config(ModelRecipe(QWEN, rope=first | {"factor": factor}))
        assert twice.rope_parameters == once.rope_parameters
        assert twice.max_position_embeddings == once.max_position_embeddings


@pytest.mark.parametrize(
    ("path", "changes", "expected"),
    [
        (QWEN, {"rope_scaling": YARN}, YARN | {"rope_theta": 1e6}),
        (
            QWEN,
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_type": "linear", "rope_theta": 1e6},
        ),
        (QWEN, {"rope_scaling": YARN, "rope_theta": 5e6}, YARN | {"rope_theta": 5e6}),
        (LLAMA, {"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}),
        (LLAMA, {"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}),
        (LLAMA, {"rope_theta": 1e6}, {"rope_type": "llama3", "factor": 8.0, "rope_theta": 1e6}),
    ],
)
def test_rope_keys_in_the_config_keep_the_base(path, changes, expected):
    assert expected.items() <= load_config(ModelRecipe(path, changes)).rope_parameters.items()


def test_longropes_unstated_factor_counts(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    transformers.Phi3Config(max_position_embeddings=131072, rope_parameters=rope).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="the place of the model's 32"):
        load_config(ModelRecipe(str(tmp_path), rope={"factor": 4.0}))
