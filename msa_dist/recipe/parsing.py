"""Recipes from YAML files and dotted command-line options."""

import contextlib
import difflib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any, NoReturn, Optional, cast

import jsonargparse
import yaml
from jsonargparse import DefaultHelpFormatter, Namespace, get_loader

from msa_dist.errors import UserError, explained
from msa_dist.recipe.keys import OPEN_KEYS, Choices, Recipe, SourceRecipe, StageRecipe
from msa_dist.recipe.paths import expanded

DEFAULT_RECIPE = Path(__file__).with_name("tiny.yaml")
_TRAIN = "Trains a model with sparse attention. With no recipe and no model, trains a tiny one."
_USAGE = "%(prog)s [--config RECIPE.yaml] [--section.key VALUE ...]"
_KEYS = [key.name for key in fields(Recipe) if key.compare]
_SECTIONS = (*(name for name in _KEYS if hasattr(Recipe()[name], "__dict__")), "model.lora")
# The parser would merge such a list item by item into an earlier one of its length. So the items stay plain
# dicts until all options are read.
_LISTS: dict[str, Any] = {"stages": list[StageRecipe], "data.sources": list[SourceRecipe]}
# Two levels into a free-form value, the parser would drop the key's neighbours and keep its value as text.
_TOO_DEEP = re.compile(r"--(model\.config|model\.rope|parallel\.deepspeed|stages|data\.sources)\.\w+(?=\.)")
_UNKNOWN_KEY = re.compile(
    r"unrecognized arguments:.*?--([\w.-]+)|(?:Group '(.*)' does not accept o|O)ption '(.*?)'"
)


class _Help(DefaultHelpFormatter):
    def _expand_help(self, action: Any) -> str:
        """A key whose default is null says in words what that stands for."""
        return super()._expand_help(action).replace(", default: null)", ")")


class ArgumentParser(jsonargparse.ArgumentParser):
    """Suggests the keys that a mistyped one may have meant."""

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", _Help)
        super().__init__(**options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if (found := _UNKNOWN_KEY.search(message)) and "Did you mean" not in message:
            wrong = ".".join(filter(None, found.groups())).replace("-", "_").replace("learning_rate", "lr")
            keys = [action.dest for action in self._actions]
            if "class_path" in message:  # inside a list
                keys = [key.name for key in fields(StageRecipe if "StageRecipe" in message else SourceRecipe)]
            elsewhere = [key for key in keys if key.rpartition(".")[2] == wrong.rpartition(".")[2]]
            close = difflib.get_close_matches(wrong, keys, n=1, cutoff=0.8) or elsewhere
            if close := close or difflib.get_close_matches(wrong, keys, n=1):
                message += f". Did you mean {' or '.join(close)}?"
        super().error(message, ex)


def parse_recipe(argv: Sequence[str], command: str = "train", description: str = _TRAIN) -> Recipe:
    """Reads `--config FILE` and options such as `--train.steps 20`, later ones over earlier ones.

    With neither a file nor a model, the options apply to the default recipe. A bad key or value exits.
    """
    parser, files = _parser(command, description), list[str]()
    try:
        arguments = list(_with_files_read(argv, files))
    except UserError as error:
        parser.error(str(error))
    for place, word in enumerate(arguments):
        if word.startswith("--parallel.deepspeed.") and isinstance(
            file := parser.parse_args(arguments[:place]).parallel.deepspeed, str
        ):
            parser.error(f"{word} would take the place of {file}: put the setting into that file")
    parsed = parser.parse_args(arguments)
    if not (parsed.config or parsed.model.path or "model_type" in (parsed.model.config or {})):
        parsed = parser.parse_args([f"--config={_read(DEFAULT_RECIPE)}", *arguments])
    for name in _SECTIONS:
        if not isinstance(parsed[name], Namespace):
            parser.error(
                f"{name} is {parsed[name]!r}, but it is a section: give it keys, as --help lists them"
            )
    if parsed.train.steps is not None and parsed.train.epochs is not None:
        options = [word.partition("=")[0] for word in argv]
        if len(in_file := [key for key in ("train.steps", "train.epochs") if f"--{key}" not in options]) != 1:
            parser.error("train.steps and train.epochs are both given: keep one")
        parsed[in_file[0]] = None
    left_out = [key for key in OPEN_KEYS if parsed[key] is None]
    for key in left_out:
        parsed[key] = Recipe()[key]
    sections, of_lists = parser.instantiate(parsed), _list_parser(command)
    lists = of_lists.instantiate(of_lists.parse_object({key: parsed[key] for key in _LISTS}))
    sections["stages"], sections["data"].sources = lists["stages"], lists["data.sources"]
    for name in sorted({key.rpartition(".")[0] for key in OPEN_KEYS}):  # back to the classes in `keys`
        outer, _, inner = name.rpartition(".")
        holder, key = (vars(sections[outer]), inner) if outer else (sections, name)
        holder[key] = type(Recipe()[name])(**vars(holder[key]))
    left_out += [f"stages.{number}.rope" for number, x in enumerate(sections["stages"]) if x.rope is None]
    return Recipe(**{name: sections[name] for name in _KEYS}, chosen=Choices(left_out), files=files)


@functools.cache
def _parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"msa-dist {command}", usage=_USAGE, description=description)
    parser.add_argument("--config", action="config", help="a YAML recipe")
    parser.add_class_arguments(_as_parsed(Recipe), skip={"chosen", "files"})
    return parser


@functools.cache
def _list_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"msa-dist {command}", usage=_USAGE)
    for key, kind in _LISTS.items():
        parser.add_argument(f"--{key}", type=kind)
    return parser


def _as_parsed(section: type, prefix: str = "") -> type:
    """A subclass in which the open keys take null and have it by default, and the `_LISTS` hold dicts."""
    changed: list[tuple[str, Any, Any]] = []
    for key in fields(section):
        if (name := prefix + key.name) in OPEN_KEYS:
            changed.append((key.name, Optional[key.type], field(default=None)))  # noqa: UP045
        elif name in _LISTS:
            changed.append((key.name, list[dict], field(default_factory=list)))
        elif any(other.startswith(f"{name}.") for other in OPEN_KEYS):
            inner: Any = _as_parsed(cast(type, key.type), f"{name}.")
            changed.append((key.name, inner, field(default_factory=inner)))
    members = {"__doc__": section.__doc__}
    return make_dataclass(section.__name__, changed, bases=(section,), namespace=members)


def _with_files_read(argv: Sequence[str], files: list[str]) -> Iterator[str]:
    """Replaces each `--config` file by its text, and lists it. The parser would use the locale's encoding."""
    words = iter(argv)
    for word in words:
        option, joined, value = word.partition("=")
        if found := _TOO_DEEP.match(option):
            raise UserError(f"{option} cannot be set alone: give all of {found[0]}, as '{{key: value, ...}}'")
        is_config = len(option) > 3 and "--config".startswith(option)  # options may be abbreviated
        if is_config and (value := value if joined else next(words, "")):
            if ("{" not in value and ": " not in value) or os.path.exists(value):  # noqa: PTH110
                files.append(str(file := Path(value).expanduser()))
                value = _read(file)
            yield f"--config={value}"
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
    if _belongs_to_its_folder(file, recipe.get("output_dir")):
        recipe["output_dir"] = str(file.parent)
    return _as_text(_with_sections_settled(recipe, "", file.parent))


def _belongs_to_its_folder(file: Path, output_dir: object) -> bool:
    """Whether it is the recipe of the run in whose folder it lies, which may have been copied or moved."""
    first_names = set()
    for state in file.parent.glob("checkpoints/step-*/state.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # resuming reports the damage
            first_names.add(Path(json.loads(state.read_bytes())["recipe"]["output_dir"]))
    if first_names and output_dir is not None:
        return Path(expanded(str(output_dir))) in first_names
    return file.name.startswith("recipe.") and file.with_name("metrics.jsonl").exists()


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
