"""Recipes as the trainer makes them on GPUs, for the configs of real models."""

import functools
from pathlib import Path

import torch

from msa_dist.parallel.cost import Network
from msa_dist.plan import defaults, search
from msa_dist.plan.checks import Family
from msa_dist.plan.hardware import GIB, GPUS, Cluster
from msa_dist.plan.placement import Placer
from msa_dist.plan.shape import ModelShape
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of

CONFIGS = Path(__file__).with_name("configs")
ONE_H100 = Cluster(GPUS["H100"], 1, Network(1), host_memory=128 * GIB)


@functools.cache
def _shape(path, rank, index_dim):
    recipe = ModelRecipe(path=path, index_dim=index_dim)
    recipe.lora.rank = rank
    return ModelShape.of(recipe)


def shape(model):
    return _shape(model.path, model.lora.rank, model.index_dim)


def settled(*arguments, on=ONE_H100, stored=None):
    """The recipe as the trainer makes it, and its phases."""
    recipe = parse_recipe(arguments)
    if stored:
        defaults.keep_choices(recipe, stored)
    defaults.choose_extension(recipe)
    model, config = shape(recipe.model), model_config.load_config(recipe.model)
    defaults.choose_training(recipe, config, model.msa)
    Placer(Family(config, model.family.anatomy), on, torch.device("cuda"), torch.bfloat16).place(
        recipe, stored
    )
    return recipe, phases_of(recipe, on.world_size)


def plan_of(recipe, on):
    return search.estimate(recipe, shape(recipe.model), on)
