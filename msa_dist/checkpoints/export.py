"""Turns a training checkpoint into a folder for `msa_dist.from_pretrained`, a few tensors at a time."""

import contextlib
import functools
import glob
import json
import logging
import resource
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from msa_dist.checkpoints import description, merging, published
from msa_dist.checkpoints.checkpoint import STATE, Checkpoint, newest_checkpoint
from msa_dist.checkpoints.engine_state import stored_buffers
from msa_dist.checkpoints.model_card import model_card
from msa_dist.checkpoints.multimodal_base import MultimodalBase
from msa_dist.checkpoints.tensor_file import Entry, write_tensors
from msa_dist.engines.model import empty_model
from msa_dist.errors import UserError
from msa_dist.models import transformers_internals as internals
from msa_dist.models.load.stored_weights import QUANTIZATION_KEYS
from msa_dist.models.m3 import M3
from msa_dist.models.saved_attention import saved_implementation
from msa_dist.nn import is_indexer_parameter
from msa_dist.nn.config import FORMAT_VERSION
from msa_dist.recipe.keys import ModelRecipe

log = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9
_SCRATCH = ".msa-dist-export-"
# vLLM multiplies the least of a config's lengths by a linear RoPE's factor. transformers ignores this one.
_UNSCALED_REACH = "max_sequence_length"
_STALE = ("attn_implementation", "auto_map", _UNSCALED_REACH, *QUANTIZATION_KEYS)
_ADDED_BY_CONVERT = ("msa", "keys_to_ignore_at_inference")


def export(
    source: Path,
    destination: Path,
    *,
    dtype: str | None = None,
    dense: bool = False,
    as_published: bool = False,
    base: str | None = None,
    text_only: bool = False,
) -> int:
    """Exports a checkpoint, or the newest in a run's folder, with LoRA merged in. Returns its step.

    `dense` leaves a plain model of its family, with no indexers.
    `as_published` makes the model multimodal again, from the run's base or from `base`. Unless `text_only`,
    that is also the default for a multimodal base other than MiniMax-M3.
    """
    checkpoint = _open(source)
    if destination.exists() and (
        destination.is_file() or any(not path.name.startswith(_SCRATCH) for path in destination.iterdir())
    ):
        raise UserError(f"{destination} is in use: name a new or empty folder")
    config = description.stored_config(checkpoint)
    if dense and config.model_type == M3:
        raise UserError(
            "--dense is not for MiniMax-M3, whose indexers belong to its architecture and run in its "
            "servers: export it with --published alone"
        )
    if text_only and (as_published or base):
        raise UserError("--text-only goes with neither --published nor --base")
    had_towers = (checkpoint.state.get("base") or {}).get("multimodal") and config.model_type != M3
    is_whole = as_published or base or (had_towers and not text_only)
    whole = MultimodalBase(checkpoint, config, base, dtype) if is_whole else None
    text_dtype = getattr(torch, dtype) if dtype else config.dtype
    with torch.device("meta"):
        model = empty_model(config, whole.dtype if whole else text_dtype)
    likes = {name: x.detach() for name, x in (dict(model.named_parameters()) | stored_buffers(model)).items()}
    merging.check_weights(checkpoint, likes)
    files = _description(checkpoint, model)
    if dense:
        likes = {name: like for name, like in likes.items() if not is_indexer_parameter(name)}
    entries: Iterable[Entry]
    if whole is None:
        written = json.loads(files[description.CONFIG]) | {"dtype": str(model.dtype).removeprefix("torch.")}
        entries = _entries(checkpoint, model, likes, lambda name: name)
        if config.model_type == M3:
            log.warning("This is MiniMax-M3's text model alone: --published writes what its servers read")
    else:
        files, written = published.with_processor(files, whole), published.whole_config(model, whole)
        if config.model_type == M3:
            entries = published.m3_entries(checkpoint, likes, whole)
        else:
            own = _entries(checkpoint, whole.model, likes, whole.name_of)
            entries = (published.laid_out_as_base(entry, whole) for entry in own)
        entries = [*whole.other_entries(), *entries]
    implementation = None if dense else saved_implementation(whole.config if whole else config, config)
    files[description.CONFIG] = _for_inference(written, implementation, dense=dense)
    files["README.md"] = model_card(checkpoint, config, dense=dense, multimodal=bool(whole)).encode()
    with _appearing_whole(destination) as folder:
        _write_shards({entry.key: entry for entry in entries}, folder)
        description.write_description(files, folder)
        if whole:  # beside whose config the tokenizer may load as another class
            description.save_tokenizer(description.stored_tokenizer(checkpoint), folder, config)
    return checkpoint.progress.step


@contextlib.contextmanager
def _appearing_whole(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder to write in: inside a destination that exists, which may be a mount point."""
    exists = destination.exists()
    home, prefix = (
        (destination, _SCRATCH) if exists else (destination.parent, f"{_SCRATCH}{destination.name}-")
    )
    home.mkdir(parents=True, exist_ok=True)
    for abandoned in home.glob(glob.escape(prefix) + "?" * 8):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as scratch:
        (folder := Path(scratch, "export")).mkdir()
        yield folder
        if not exists:
            folder.rename(destination)
            return
        # Nothing loads the folder before it has its config.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == description.CONFIG):
            path.rename(destination / path.name)


def _open(source: Path) -> Checkpoint:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each rank of the run
    if (source / STATE).exists():
        return Checkpoint(source, open_all_files=True)
    if (newest := newest_checkpoint(source, open_all_files=True)) is None:
        raise UserError(f"{source} holds no checkpoint: train with --checkpoint.every above 0")
    return newest


def _description(checkpoint: Checkpoint, model: Any) -> dict[str, bytes]:
    if checkpoint.state["format_version"] == 1:
        asked = checkpoint.state["recipe"]["model"]
        recipe = ModelRecipe(**{key: asked[key] for key in ("path", "config", "tokenizer")})
        model.generation_config = description.stored_generation(checkpoint)
        return description.describe(model, description.stored_tokenizer(checkpoint), recipe, has_text=True)
    return dict(checkpoint.description)


def _for_inference(config: dict[str, Any], implementation: str | dict | None, *, dense: bool) -> bytes:
    """The config's file, without what held only for the base or for training."""
    text = config.get("text_config") or config
    for section in (config, text):
        for key in (*_STALE, *(_ADDED_BY_CONVERT if dense else ())):
            section.pop(key, None)
        if section.get("output_router_logits"):  # with which generation fails on padding
            section["output_router_logits"] = False
    if not dense:
        text["msa"]["format_version"] = FORMAT_VERSION
    if implementation:
        config["attn_implementation"] = implementation
    rope, reach = text.get("rope_parameters") or {}, text.get("max_position_embeddings")
    if reach and rope.get("rope_type") == "linear":
        text[_UNSCALED_REACH] = int(reach / rope["factor"])
    return json.dumps(config, indent=2).encode() + b"\n"


def _entries(
    checkpoint: Checkpoint, model: Any, likes: dict[str, Tensor], name_in_model: Callable[[str], str]
) -> Iterator[Entry]:
    """The tensors to write, named as by `save_pretrained`, which may split or fuse a block's tensors."""

    def saved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(model, {name_in_model(name): x for name, x in tensors.items()})

    internals.settle_saved_names(model)
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, like in likes.items():
        blocks[name.rsplit(".", 2)[0]][name] = like
    # Most families rename nothing, and then one tensor at a time is enough.
    groups = []
    for block in blocks.values():
        renamed = saved(block).keys() != set(map(name_in_model, block))
        groups += [block] if renamed else [{name: like} for name, like in block.items()]
    held: dict[int, dict[str, Tensor]] = {}

    def value(group: int, key: str) -> Tensor:
        if group not in held:
            held.clear()
            trained = {name: merging.merged(checkpoint, name, x) for name, x in groups[group].items()}
            held[group] = saved(trained)
        return held[group].pop(key)

    for number, group in enumerate(groups):
        for key, like in saved(group).items():
            yield Entry(key, like.dtype, tuple(like.shape), functools.partial(value, number, key))


def _write_shards(entries: dict[str, Entry], folder: Path) -> None:
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for name, keys in split.filename_to_tensors.items():
        write_tensors(folder / name, [entries[key] for key in keys], checksums=False)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="ascii")
