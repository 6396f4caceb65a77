"""The planner takes the rates of the kernels that the trainer would run."""

from dataclasses import replace

import pytest

from msa_dist.kernels.backend import Heads
from msa_dist.plan.job import Job, ModelShape
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of
from tests.plan.test_plan import LLAMA, cluster


@pytest.mark.slow
def test_the_planner_follows_the_coverage_of_the_hopper_kernels():
    llama = ModelShape.of(parse_recipe(LLAMA).model)
    recipes = [parse_recipe([*LLAMA, f"--model.backend={name}"]) for name in ("auto", "cute")]

    def kernels(**changes):
        model = replace(llama, attention=replace(llama.attention, **changes))
        return [Job(recipe, phases_of(recipe, 8)[0], model, cluster(1)).kernels for recipe in recipes]

    assert kernels() == ["cute", "cute"]
    assert kernels(head_dim=64) == kernels(index_dim=32) == ["cute", "cute"]
    assert kernels(heads=Heads(16, 8, 8))[0] == "triton"
