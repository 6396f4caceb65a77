"""Recipes from YAML files and dotted command-line options."""

from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser

from msa_dist.train.recipe import Recipe

DEFAULT_RECIPE = Path(__file__).with_name("tiny.yaml")


def parse_recipe(argv: Sequence[str]) -> Recipe:
    """Reads `--config FILE` and options such as `--train.steps 20`, later ones over earlier ones.

    With neither a file nor a model, the options apply to the default recipe. A bad key or value exits.
    """
    parser = ArgumentParser(
        prog="msa-dist train",
        usage="%(prog)s [--config RECIPE.yaml] [--section.key VALUE ...]",
        description="Trains a model with sparse attention. With no recipe and no model, trains a tiny one.",
    )
    parser.add_argument("--config", action="config", help="a YAML recipe")
    parser.add_class_arguments(Recipe)
    parsed = parser.parse_args(list(argv))
    if not (parsed.config or parsed.model.path or "model_type" in (parsed.model.config or {})):
        parsed = parser.parse_args(["--config", str(DEFAULT_RECIPE), *argv])
    sections = parser.instantiate(parsed)
    return Recipe(**{name: sections[name] for name in Recipe.__dataclass_fields__})
