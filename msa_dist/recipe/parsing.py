"""Recipes from YAML files and dotted command-line options."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader

from msa_dist.errors import UserError, explained
from msa_dist.recipe.keys import Recipe

DEFAULT_RECIPE = Path(__file__).with_name("tiny.yaml")
_TRAIN = "Trains a model with sparse attention. With no recipe and no model, trains a tiny one."
_SECTIONS = (*(name for name, value in vars(Recipe()).items() if hasattr(value, "__dict__")), "model.lora")


def parse_recipe(argv: Sequence[str], command: str = "train", description: str = _TRAIN) -> Recipe:
    """Reads `--config FILE` and options such as `--train.steps 20`, later ones over earlier ones.

    With neither a file nor a model, the options apply to the default recipe. A bad key or value exits.
    """
    parser = _parser(command, description)
    try:
        arguments = list(_with_files_read(argv))
    except UserError as error:
        parser.error(str(error))
    parsed = parser.parse_args(arguments)
    if not (parsed.config or parsed.model.path or "model_type" in (parsed.model.config or {})):
        parsed = parser.parse_args([f"--config={_read(DEFAULT_RECIPE)}", *arguments])
    for name in _SECTIONS:
        if not isinstance(parsed[name], Namespace):
            parser.error(
                f"{name} is {parsed[name]!r}, but it is a section: give it keys, as --help lists them"
            )
    sections = parser.instantiate(parsed)
    return Recipe(**{name: sections[name] for name in Recipe.__dataclass_fields__})


@functools.cache
def _parser(command: str, description: str) -> ArgumentParser:
    usage = "%(prog)s [--config RECIPE.yaml] [--section.key VALUE ...]"
    parser = ArgumentParser(prog=f"msa-dist {command}", usage=usage, description=description)
    parser.add_argument("--config", action="config", help="a YAML recipe")
    parser.add_class_arguments(Recipe)
    return parser


def _with_files_read(argv: Sequence[str]) -> Iterator[str]:
    """Replaces each `--config` file by its text. The parser would read it in the locale's encoding."""
    words = iter(argv)
    for word in words:
        option, joined, value = word.partition("=")
        is_config = len(option) > 3 and "--config".startswith(option)  # options may be abbreviated
        if is_config and (value := value if joined else next(words, "")):
            is_text = ("{" in value or ": " in value) and not os.path.exists(value)  # noqa: PTH110
            yield f"--config={value if is_text else _read(Path(value).expanduser())}"
        else:
            yield word


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
        _refuse_repeats(yaml.compose(text, yaml.SafeLoader), "", {})
        recipe = get_loader("yaml")(text)
    except OSError as error:
        raise UserError(explained(error)) from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{file}: {error}") from None
    if not isinstance(recipe, dict):
        raise UserError(f"{file} holds no recipe: it must have keys such as model and train")
    return _as_text(_with_sections_settled(recipe, "", file.parent))


def _as_text(recipe: dict[str, Any]) -> str:
    """One line of YAML with every string in quotes, so that none is read back as a number."""
    return yaml.safe_dump(recipe, default_style='"', default_flow_style=True, sort_keys=False, width=2**30)


def _refuse_repeats(node: yaml.Node | None, prefix: str, lines: dict[str, int]) -> None:
    """Refuses a key given twice, also as `train.steps` and under `train`. YAML would keep the last."""
    own = set()
    for number, item in enumerate(node.value if isinstance(node, yaml.SequenceNode) else (), start=1):
        _refuse_repeats(item, f"{prefix}{number}.", lines)
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in own or (name in lines and not isinstance(value, yaml.MappingNode)):
            raise ValueError(f"{name} is given twice, in lines {lines[name]} and {line}: keep one")
        if key.value != "<<":  # a merge, whose keys are meant to be overridden
            own.add(name)
            lines[name] = line
            _refuse_repeats(value, f"{name}.", lines)


def _with_sections_settled(section: dict[Any, Any], prefix: str, folder: Path) -> dict[str, Any]:
    """Drops empty sections, and finds a section that names a file in the recipe's `folder`."""
    kept = {}
    for key, value in section.items():
        if (name := f"{prefix}{key}") not in _SECTIONS:
            kept[str(key)] = value
        elif isinstance(value, dict):
            kept[key] = _with_sections_settled(value, f"{name}.", folder)
        elif isinstance(value, str) and (folder / value).is_file():
            kept[key] = str(folder / value)
        elif value is not None:
            kept[key] = value
    return kept
