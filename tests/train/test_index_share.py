"""A recipe's `index_share` in the model that the trainer builds."""

import pytest
import torch

from msa_dist.engines.model import build_model
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import load_config, msa_settings
from tests.nn.models import dense_model


@pytest.mark.parametrize(("short", "whole"), [("DF", "DFDF"), ("DFS", "DFSD"), ("FS", "FSFS")])
def test_a_short_pattern_is_laid_over_the_layers_once(short, whole, tmp_path):
    dense_model().save_pretrained(tmp_path)
    recipe = ModelRecipe(str(tmp_path), index_share=short)
    assert msa_settings(recipe, load_config(recipe)).pattern == whole
    assert build_model(recipe, load_config(recipe), torch.float32).config.msa["pattern"] == whole
