"""Options from a command line, spelled as `msa-dist train` spells its own."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TypeVar

from jsonargparse import ArgumentParser

from msa_dist.evaluate.options import SetupOptions
from msa_dist.recipe.keys import DataRecipe

Options = TypeVar("Options", bound=SetupOptions)


def parse_options(kind: type[Options], command: str, description: str, argv: Sequence[str]) -> Options:
    """A bad key or value exits."""
    parser = ArgumentParser(
        prog=f"msa-dist {command}", usage="%(prog)s MODEL [--key VALUE ...]", description=description
    )
    parser.add_argument(
        "model",
        nargs="?",
        help="an export, or a hub name or folder; a dense model is converted, with indexers not yet trained",
    )
    parser.add_class_arguments(kind, skip={"model", "data"})
    # How sequences are cut and ordered is for `concatenate` and `seed` to say.
    parser.add_class_arguments(DataRecipe, "data", skip={"packing", "shuffle", "sources"})
    parsed = parser.instantiate(parser.parse_args(list(argv)))
    return kind(**{field.name: parsed[field.name] for field in fields(kind)})
