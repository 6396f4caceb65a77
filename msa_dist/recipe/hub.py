"""Turns a hub name into a folder of one commit, with as few requests as the hub's rate limit needs."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub
import torch.distributed as dist
from filelock import FileLock
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from msa_dist.cluster.ranks import failing_together, from_every_rank
from msa_dist.errors import UserError
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.paths import could_be_on_the_hub

# Configs, tokenizers and chat templates, but neither weights nor code.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.codes"]


def is_hub_name(name: str | None) -> bool:
    return name is not None and could_be_on_the_hub(name) and not Path(name).exists()


@contextlib.contextmanager
def _asking_for(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the network, the hub and the cache
        raise UserError(f"{name}: no such folder, nor a model that the hub gives ({error})") from None


def snapshot(name: str, revision: str | None = None) -> Path:
    """Collective. The folder of a hub model's small files, at the commit that rank 0 finds."""
    commit, files = "", list[str]()
    with failing_together(), _asking_for(name):
        if not dist.is_initialized() or dist.get_rank() == 0:
            folder = Path(
                huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES)
            )
            commit = folder.name
            files = [str(x.relative_to(folder)) for pattern in _SMALL_FILES for x in folder.rglob(pattern)]
    commit, files = from_every_rank((commit, files))[0]
    with failing_together(), _asking_for(name):
        return _download(name, commit, files)


def download_base(recipe: Recipe) -> None:
    """Adds the safetensors files to the snapshot of a hub model. Loading says so if there are none."""
    if not (name := recipe.chosen.hub_names.get("path")):
        return
    folder = Path(str(recipe.model.path))
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    files, index = [named or "model.safetensors"], folder / (named or "model.safetensors.index.json")
    if index.suffix == ".json" and index.exists():
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    with _asking_for(name):
        try:
            _download(name, folder.name, [file for file in files if file.endswith(".safetensors")])
        except EntryNotFoundError as error:
            if isinstance(error, LocalEntryNotFoundError):
                raise


def _download(name: str, commit: str, files: list[str]) -> Path:
    """A cached file of a known commit takes no request. The lock lets one rank ask for all on its cache."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    folder = repository / "snapshots" / commit
    if missing := [file for file in files if not (folder / file).exists()]:
        with FileLock(repository / ".msa-dist.lock"), ThreadPoolExecutor(8) as threads:
            list(threads.map(partial(huggingface_hub.hf_hub_download, name, revision=commit), missing))
    return folder


def use_snapshots(recipe: Recipe) -> None:
    """Collective. Puts folders in place of the recipe's hub names, and their commit in `model.revision`."""
    model, names = recipe.model, recipe.chosen.hub_names
    if is_hub_name(model.path):
        names["path"] = str(model.path)
        folder = snapshot(names["path"], model.revision)
        recipe.choose("model.revision", folder.name, "the hub's main")
        model.path, model.revision = str(folder), folder.name
    elif model.revision and not names and "model.revision" not in recipe.chosen.left_out:
        raise UserError(f"model.revision is for a hub model, and model.path is {model.path}: leave it out")
    if model.tokenizer != "bytes" and is_hub_name(model.tokenizer):
        names["tokenizer"] = name = str(model.tokenizer)
        model.tokenizer = model.path if name == names.get("path") else str(snapshot(name))
