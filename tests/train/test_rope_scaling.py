"""A recipe's RoPE on top of a model's own."""

from pathlib import Path

import pytest
import torch
import transformers

from msa_dist import convert
from msa_dist.errors import UserError
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.nn import reconfigure
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import fit_length, load_config, msa_settings
from msa_dist.recipe.rope_scaling import scale_rope, scaling_far, scaling_to_reach
from tests.nn.families import family_config
from tests.nn.models import tiny_config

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


def saved(folder, model_type, **keys):
    transformers.AutoConfig.for_model(model_type, num_hidden_layers=6, **keys).save_pretrained(folder)
    return str(folder)


def frequencies(config):
    return dict(type(weightless_model(config).model.rotary_emb)(config).named_buffers())


GEMMA3_4B = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


@pytest.mark.parametrize(
    ("model_type", "keys", "rope"),
    [
        ("gemma3_text", GEMMA3_4B, {"factor": 64.0}),
        ("gemma3_text", {}, {"rope_type": "yarn", "factor": 8.0}),
        ("gemma4_text", {}, {"factor": 8.0}),
    ],
)
def test_only_the_global_layers_are_scaled(model_type, keys, rope, tmp_path):
    path = saved(tmp_path / "base", model_type, **keys)
    load_config(ModelRecipe(path, rope=rope)).save_pretrained(tmp_path / "scaled")
    base, scaled = (load_config(ModelRecipe(str(tmp_path / name))) for name in ("base", "scaled"))
    before, after = frequencies(base), frequencies(scaled)
    assert torch.equal(after["sliding_attention_inv_freq"], before["sliding_attention_inv_freq"])
    slowest = [x["full_attention_inv_freq"][x["full_attention_inv_freq"] > 0][-1] for x in (before, after)]
    assert (slowest[0] / slowest[1], scaled.max_position_embeddings) == (pytest.approx(8), 2**20)
    if model_type == "gemma3_text":
        scale_rope(base, scaling_to_reach(base, 2**20))
        chosen = frequencies(base)
        assert torch.equal(chosen["sliding_attention_inv_freq"], before["sliding_attention_inv_freq"])
        # An unscaled one gets a larger base, where this test gave it YaRN.
        rebased = {} if keys else {"full_attention": {"rope_type": "default", "rope_theta": 1.8e7}}
        assert base.rope_parameters == scaled.rope_parameters | rebased
        assert base.max_position_embeddings == scaled.max_position_embeddings
        assert chosen["full_attention_inv_freq"][-1] <= slowest[1]


@pytest.mark.parametrize("model_type", ["gemma4_text", "llama4_text", "cohere2", "exaone4"])
def test_a_rope_that_meets_no_new_angle_is_left_alone(model_type, tmp_path, caplog):
    family_config(model_type).save_pretrained(tmp_path)
    config = load_config(recipe := ModelRecipe(str(tmp_path), {"max_position_embeddings": 4096}))
    assert scaling_to_reach(config, 2**20) is None
    fit_length(recipe, config, 2**20)
    assert config.max_position_embeddings == 2**20
    assert "consider model.rope" not in caplog.text


def far_model():
    config = tiny_config(max_position_embeddings=64)
    scale_rope(config, scaling_far(config, 1000))
    return transformers.AutoModelForCausalLM.from_config(config)


def test_new_indexers_are_narrow_wherever_they_meet_stopped_channels():
    """As when a dense export is converted again."""
    settings = convert(far_model(), topk=8).config.msa
    assert (settings["index_dim"], settings["local_blocks"]) == (4, 2)
    with pytest.warns(UserWarning, match="an index_dim above 4 loses retrieval"):
        convert(far_model(), index_dim=8)


@pytest.mark.parametrize(("topk", "local_blocks"), [(32, 4), (8, 2), (4, 1), (2, 1)])
def test_a_lower_topk_leaves_the_indexers_a_choice(topk, local_blocks, tmp_path):
    (model := convert(far_model())).save_pretrained(tmp_path)
    recipe = ModelRecipe(str(tmp_path), topk=topk)
    assert msa_settings(recipe, load_config(recipe)).local_blocks == local_blocks
    assert reconfigure(model, topk=topk).config.msa["local_blocks"] == local_blocks


def test_twice_the_factor_of_stopped_channels_reaches_twice_as_far():
    config = far_model().config
    scale_rope(config, {"factor": 2 * config.rope_parameters["factor"]})
    assert config.max_position_embeddings == 2000


def test_windows_alone_do_not_stop_the_scaling():
    assert scaling_to_reach(family_config("gpt_oss"), 2**20)


@pytest.mark.parametrize("keys", [{"rope": YARN}, {"config": {"rope_parameters": YARN}}])
def test_a_new_type_keeps_the_axes_of_images(keys, tmp_path):
    axes = {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    path = saved(tmp_path, "qwen3_5_text", rope_parameters={"rope_type": "default", **axes})
    found = load_config(ModelRecipe(path, **keys)).rope_parameters
    assert found == found | YARN | axes


def test_a_proportional_rope_keeps_its_type(tmp_path):
    path = saved(tmp_path, "gemma4_text")
    with pytest.raises(UserError, match="would turn other channels"):
        load_config(ModelRecipe(path, rope=YARN))
    unscaled = load_config(ModelRecipe(path, {"rope_scaling": None}))
    assert unscaled.rope_parameters == load_config(ModelRecipe(path)).rope_parameters


def test_a_yarn_that_was_added_to_a_config_reaches_as_far_as_its_factor(tmp_path):
    config = transformers.AutoConfig.from_pretrained(QWEN)
    config.rope_parameters |= YARN  # as the model card says, which leaves the length at 40,960
    config.save_pretrained(tmp_path)
    loaded = load_config(ModelRecipe(str(tmp_path)))
    assert [scaling_to_reach(loaded, tokens) for tokens in (2**17, 2**18)] == [None, {"factor": 8}]


def test_a_config_claims_the_stated_length_or_else_the_trained_one(caplog):
    slowed = {"rope_type": "llama3", "factor": 8192, "original_max_position_embeddings": 1024}
    slowed |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "max_position_embeddings": 2**20}
    assert load_config(ModelRecipe(QWEN, rope=slowed)).max_position_embeddings == 2**20
    config = load_config(rebased := ModelRecipe(LLAMA, rope={"rope_theta": 1e7}))
    fit_length(rebased, config, 2**18)
    assert config.max_position_embeddings == 2**18
    assert "consider model.rope" not in caplog.text
