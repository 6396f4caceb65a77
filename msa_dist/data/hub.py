"""Datasets on the Hugging Face hub, named `OWNER/NAME[:SUBSET[:SPLIT]]`."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import xxhash

from msa_dist.data.cache import publish
from msa_dist.errors import UserError


def is_dataset_name(name: str) -> bool:
    """Whether this can name a hub dataset. `data/books` is a mistyped path if there is a folder `data`."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[^:]*){0,2}", name, re.ASCII)
    return shaped is not None and not Path(name.partition("/")[0]).exists()


def dataset_files(name: str, cache: Path) -> list[Path]:
    """Downloads a dataset's files once. Later calls give the same revision, and need no network."""
    listing = cache / f"hub-{xxhash.xxh3_128_hexdigest(name.encode())}.json"
    if listing.exists():
        files = list(map(Path, json.loads(listing.read_bytes())))
        if all(map(Path.is_file, files)):
            return files
    try:
        files = _download(*[*name.split(":"), "", ""][:3])
    except UserError:
        raise
    except Exception as error:  # of the network, the hub and two libraries
        raise UserError(
            f"{name}: no such file or folder, nor a dataset that the hub gives ({error})"
        ) from None
    with publish(listing) as file:
        file.write(json.dumps(list(map(str, files))).encode())
    return files


def _download(repository: str, subset: str, split: str) -> list[Path]:
    import datasets
    import huggingface_hub

    splits = datasets.load_dataset_builder(repository, subset or None).config.data_files
    if (split or "train") not in splits:
        raise UserError(
            f"{repository} has no split {split or 'train'}, only {', '.join(map(str, splits))}: "
            f"name one as {repository}:{subset}:SPLIT"
        )
    places: Any = map(huggingface_hub.HfFileSystem().resolve_path, splits[split or "train"])
    download = functools.partial(huggingface_hub.hf_hub_download, repo_type="dataset")
    return [Path(download(x.repo_id, x.path_in_repo, revision=x.revision)) for x in places]
