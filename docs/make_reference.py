"""Writes docs/reference.md from the commands, the public signatures and the recipe's docstrings.

python -m docs.make_reference
"""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msa_dist
import msa_dist.nn
import msa_dist.train
from msa_dist.cli import COMMANDS
from msa_dist.recipe.keys import OPEN_KEYS, Recipe

PAGE = Path(__file__).with_name("reference.md")
# Where the manual explains each public name.
SECTIONS = {
    "op.md#msa_attention": ["msa_attention"],
    "op.md#selections": ["select_blocks", "Selection"],
    "op.md#sharding-a-sequence": ["ContextParallel", "Layout", "context_parallel_mesh"],
    "op.md#flash-msa": ["flash_msa_func", "flash_msa_warmup_func"],
    "own-code.md#converting-a-model": ["convert", "reconfigure", "reset_indexers", "is_indexer_parameter"],
    "own-code.md#calling-the-model": ["LayerTrace"],
    "own-code.md#saving-and-generating": ["from_pretrained"],
    "own-code.md#trainer-and-trl": ["prepare_trainer"],
    "own-code.md#a-deepspeed-script": ["initialize", "Sharder", "Shard"],
    "own-code.md#a-model-of-your-own": ["MSAttention", "MSAConfig", "MSACall", "Rope"],
    "scaling.md#memory": ["recompute_layers", "tile_mlp", "fuse_layers", "use_fp8"],
}
MADE_BY_THE_LIBRARY = {"Layout", "Selection", "LayerTrace", "Shard"}  # their constructors are not public


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return f"{first}{'|---' * len(header)}|\n{''.join(others)}"


def signature(function: Any) -> str:
    whole = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(inspect.Signature(parameters)).replace("'", '"')


def public_names() -> Iterator[str]:
    section_of = {name: section for section, names in SECTIONS.items() for name in names}
    for module in (msa_dist, msa_dist.nn, msa_dist.train):
        names = [name for name in module.__all__ if module is msa_dist or name not in msa_dist.__all__]
        if missing := set(names) - section_of.keys():
            raise KeyError(f"describe {sorted(missing)} in the manual, and add the place to SECTIONS")
        yield f"\n### `{module.__name__}`\n\n"
        for name in sorted(names, key=list(section_of).index):
            arguments = "" if name in MADE_BY_THE_LIBRARY else f"`{signature(getattr(module, name))}`"
            yield f"- [`{name}`]({section_of[name]}){arguments}\n"


def descriptions(section: type) -> dict[str, str]:
    """The `Args:` entries of a dataclass and of its bases, which `--help` shows too."""
    found = {}
    for base in reversed(section.__mro__):
        entries = inspect.cleandoc(base.__doc__ or "").partition("Args:\n")[2]
        for name, text in re.findall(r"^    (\w+): (.*(?:\n        .*)*)", entries, re.MULTILINE):
            found[name] = " ".join(text.split())
    return found


def parts(hint: Any) -> Iterator[Any]:
    """A type and all the types inside it."""
    yield hint
    if typing.get_origin(hint) is not typing.Literal:
        for argument in typing.get_args(hint):
            yield from parts(argument)


def default(field: dataclasses.Field) -> str:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    if value is None or value == []:
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def keys(section: type, prefix: str, seen: dict[type, str]) -> Iterator[tuple[str, str, str]]:
    """Keys with no description of their own, such as a stage's overrides, share one row."""
    seen[section] = prefix
    hints, described = typing.get_type_hints(section), descriptions(section)
    overrides, inner = [], []
    for field in (field for field in dataclasses.fields(section) if field.compare):
        key, hint, text = prefix + field.name, hints[field.name], described.get(field.name, "")
        nested = next(filter(dataclasses.is_dataclass, parts(hint)), None)
        if nested in seen:
            text = text or f"As `{seen[nested].rstrip('[].')}`."
        elif nested:
            inner.append((nested, f"{key}[]." if typing.get_origin(hint) is list else f"{key}."))
            if not text:
                continue
        literals = (part for part in parts(hint) if typing.get_origin(part) is typing.Literal)
        choices = [f"`{choice}`" for part in literals for choice in typing.get_args(part)]
        if text and len(choices) > 1:
            text += f" One of {', '.join(choices)}."
        if text or default(field):
            yield f"`{key}`", "" if key in OPEN_KEYS else default(field), text
        else:
            overrides.append(f"`{field.name}`")
    if overrides:
        yield f"`{prefix}*`", "", f"Overrides the recipe's {', '.join(overrides)}."
    for nested, nested_prefix in inner:
        yield from keys(nested, nested_prefix, seen)


def page() -> str:
    commands = ((f"`{name}`", summary) for name, summary in COMMANDS.items())
    return f"""\
# Reference

`python -m docs.make_reference` writes this page from the code.

## Commands

`msa-dist COMMAND --help` lists a command's options.

{table(("command", "purpose"), commands)}
## Public names

These names, and the members that the manual describes, are stable. Everything else may change.
{"".join(public_names())}
## Recipe keys

Where the default is empty, the key is unset or [chosen for the run](recipes.md#what-is-chosen-for-you), as
its meaning says. Null is the same as leaving a key out. A converted model brings its own defaults for the
sparsity.

{table(("key", "default", "meaning"), keys(Recipe, "", {}))}"""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
