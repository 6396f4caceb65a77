"""All that a model is besides its weights: its config, its generation settings and its tokenizer.

A run makes these files once. Every checkpoint holds them, and an export hands them on.
"""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from msa_dist.checkpoints.checkpoint import WEIGHTS, Checkpoint
from msa_dist.data.tokenizer import exportable, load_tokenizer
from msa_dist.errors import UserError
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import (
    head_and_embeddings,
    is_pretrained,
    read_config,
    tokenizer_is_known,
    without_remote_code,
)

CONFIG, _GENERATION, _TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
_SAMPLE = "The 12345 red foxes'  den\n\n\tdef f(x):\r\n  naïve e\u0301 ﬁ 日本語 🦊 <b>HTML</b> "


def describe(
    model: Any,
    tokenizer: Any,
    recipe: ModelRecipe,
    *,
    has_text: bool,
    closing_tokens: Sequence[int | None] = (),
) -> dict[str, bytes]:
    """The contents of a model's config and tokenizer files, by name.

    Args:
        has_text: Whether the tokenizer made any of the run's tokens.
        closing_tokens: The last tokens of the data's answers. Generation will stop at the special ones.
    """
    config, generation = copy.deepcopy(model.config), copy.deepcopy(model.generation_config)
    config.architectures = [type(model).__name__]
    if tokenizer_is_known(recipe, has_text=has_text):
        _take_special_tokens(config, generation, tokenizer, recipe)
    ends, added = _listed(generation.eos_token_id), tokenizer.added_tokens_decoder
    special = {token for token in added if token in closing_tokens and added[token].special}
    if more := sorted(special - set(ends)):
        generation.eos_token_id = [*ends, *more]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config.to_json_file(folder / CONFIG)
        # `save_pretrained` refuses some settings that published models have.
        generation.to_json_file(folder / _GENERATION)
        save_tokenizer(exportable(tokenizer), folder, config)
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def _is_the_bases_vocabulary(tokenizer: Any, recipe: ModelRecipe) -> bool:
    if not is_pretrained(recipe) or recipe.tokenizer is None:
        return is_pretrained(recipe)
    with contextlib.suppress(UserError):  # the base has no tokenizer
        return load_tokenizer(str(recipe.path)).get_vocab() == tokenizer.get_vocab()
    return False


def _take_special_tokens(config: Any, generation: Any, tokenizer: Any, recipe: ModelRecipe) -> None:
    """Gives both configs the tokenizer's special tokens: generation must stop where documents end."""
    asked = recipe.config or {}
    ends = _listed(generation.eos_token_id) if is_pretrained(recipe) else []
    if not _is_the_bases_vocabulary(tokenizer, recipe):
        # The model's numbers were meant for another vocabulary, in which they may be ordinary text.
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        special -= {tokenizer.unk_token_id, tokenizer.pad_token_id}
        ends = [token for token in ends if token in special]
        generation.pad_token_id = asked.get("pad_token_id", tokenizer.pad_token_id)
        config.bos_token_id = generation.bos_token_id = asked.get("bos_token_id", tokenizer.bos_token_id)
    ends = list(dict.fromkeys([*ends, *_listed(asked.get("eos_token_id")), *_listed(tokenizer.eos_token_id)]))
    generation.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    if tokenizer.eos_token_id not in _listed(getattr(config, "eos_token_id", None)):
        config.eos_token_id = tokenizer.eos_token_id
    generation._from_model_config = False  # or loading would make it anew from the config


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    ids = tokenizer(_SAMPLE, verbose=False)["input_ids"]
    return ids, tokenizer.decode(ids), tokenizer.eos_token_id, tokenizer.get_vocab()


def save_tokenizer(tokenizer: Any, folder: Path, config: Any) -> None:
    """Saves the tokenizer and checks that it loads again: the config beside it can change its class."""

    def comes_back() -> bool:
        with contextlib.suppress(UserError):
            return _behaviour(load_tokenizer(str(folder))) == _behaviour(tokenizer)
        return False

    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
    settings.pop("auto_map", None)  # the code that it names is not exported
    # Or `truncation=True` would cut at the base's length.
    reach = getattr(config, "max_position_embeddings", None) or 0
    settings["model_max_length"] = max(tokenizer.model_max_length, reach)
    # An entry that names no code stops transformers from putting the family's class in the saved one's place.
    for pinned in ({}, {"auto_map": {"AutoTokenizer": [None, None]}}):
        (folder / _TOKENIZER_CONFIG).write_text(json.dumps(settings | pinned, indent=2), encoding="ascii")
        if comes_back():
            return
    raise UserError(
        f"beside a {config.model_type} config transformers would not load this {type(tokenizer).__name__} "
        "again, so no export could be used: set model.tokenizer to one that has a tokenizer.json"
    )


@contextlib.contextmanager
def _unpacked(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        write_description(files, Path(scratch))
        yield Path(scratch)


def write_description(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def stored_config(checkpoint: Checkpoint) -> Any:
    try:
        with _unpacked({CONFIG: checkpoint.description[CONFIG]}) as folder:
            config = without_remote_code(read_config(str(folder)))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"the {CONFIG} of {checkpoint.folder} cannot be used: {error}") from None
    # Format 1 kept a base's flag even where the base had a head of its own.
    if has_own_head(checkpoint, config):
        config.tie_word_embeddings = False
    return config


def has_own_head(checkpoint: Checkpoint, config: Any) -> bool:
    """Whether a head is stored, though the config would tie it to the embeddings."""
    pairs = head_and_embeddings(config).items()
    return any(all(f"{WEIGHTS}/{name}" in checkpoint.shapes for name in pair) for pair in pairs)


def stored_generation(checkpoint: Checkpoint) -> Any:
    return transformers.GenerationConfig.from_dict(json.loads(checkpoint.description[_GENERATION]))


def stored_tokenizer(checkpoint: Checkpoint) -> Any:
    """Since format 2 it is made to load beside the config, and may need that."""
    left_out = CONFIG if checkpoint.state["format_version"] == 1 else None
    with _unpacked({name: x for name, x in checkpoint.description.items() if name != left_out}) as folder:
        return load_tokenizer(str(folder))
