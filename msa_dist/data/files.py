"""Finds the files that a recipe's paths stand for, on this machine or on the Hugging Face hub."""

import functools
import glob
import importlib.util
import json
import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from msa_dist.data.cache import publish
from msa_dist.data.records import without_compression
from msa_dist.errors import UserError, explained
from msa_dist.recipe.keys import PYTHON_SOURCE, STANDARD_LIBRARY

log = logging.getLogger(__name__)


def standard_library_files() -> list[Path]:
    """The running Python's own source, without its tests, some of which are malformed on purpose."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    packages = [folder for folder in root.iterdir() if folder.name not in left_out]
    files = [*root.glob("*.py"), *(file for folder in packages for file in folder.rglob("*.py"))]
    return sorted(file for file in files if left_out.isdisjoint(file.relative_to(root).parts))


def _package_files(name: str) -> list[Path]:
    """The source of an installed package, as in `python:torch.nn`. Nothing of it is imported."""
    package, *inner = name.removeprefix(PYTHON_SOURCE).split(".")
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    roots = (spec and spec.submodule_search_locations) or ()
    if not (files := sorted(file for root in roots for file in Path(root, *inner).rglob("*.py"))):
        raise UserError(f"{name}: no such package is installed")
    return files


def find_files(paths: str | Sequence[str], include: Sequence[str], cache: Path) -> list[Path]:
    """The files of these files, folders, globs or hub datasets. `include` picks among a folder's."""
    files = []
    for name in [paths] if isinstance(paths, str) else paths:
        if name.startswith(PYTHON_SOURCE):
            files += standard_library_files() if name == STANDARD_LIBRARY else _package_files(name)
            continue
        found = [name] if os.path.lexists(name) else _matches(name)
        if not found and _is_dataset_name(name):
            files += _dataset_files(name, cache)
        elif not found:
            raise UserError(f"{name}: no such file or folder")
        named: dict[Path, Path] = {}  # a `**` or a link may lead to one file twice
        for path in (Path(each).absolute() for each in found):
            for file in _folder_files(path, include) if path.is_dir() else [_regular(path)]:
                named.setdefault(file.parent.resolve() / file.name, file)
        files += named.values()
    return files


def _matches(pattern: str) -> list[str]:
    def found(part: object) -> list[str]:
        return sorted(glob.glob(str(part), recursive=True))  # noqa: PTH207

    for folder in (Path(each) for parent in Path(pattern).parents for each in found(parent)):
        if not (folder.suffix or folder.exists()):  # a dangling link, which glob would pass over
            _regular(folder)
    return found(pattern)


def _regular(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} is a link to {path.readlink()}, which does not exist: mend or remove it")
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, and data is read more than once: save it to one")
    return path


def _visible(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up, to files that are found anyway
        return
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise UserError(explained(error)) from None
    for path in entries:
        yield from _visible(path, (*above, real)) if path.is_dir() else [path]


def _folder_files(folder: Path, include: Sequence[str]) -> list[Path]:
    def is_wanted(file: Path) -> bool:
        name = str(file).lower()
        plain = without_compression(name)[0]
        is_copy = plain != name and file.with_suffix("").exists()  # of a file that is read uncompressed
        names = [name] if plain == name or is_copy else [name, plain, f"{plain}.gz"]
        return any(Path(each).match(pattern.lower()) for each in names for pattern in filter(None, include))

    visible = sorted(_visible(folder))
    # A dangling link with no suffix may have been a folder.
    files = [_regular(file) for file in visible if is_wanted(file) or not (file.suffix or file.exists())]
    if not files:
        raise UserError(f"{folder} has no file like {', '.join(include)}: name yours in data.include")
    if others := sorted(set(visible) - set(files)):
        examples = ", ".join({file.suffix: file.name for file in others}.values())
        log.warning("%s: data.include leaves out %d file(s), such as %.200s", folder, len(others), examples)
    return files


def _is_dataset_name(name: str) -> bool:
    """Whether this can be `OWNER/NAME[:SUBSET[:SPLIT]]`. With a folder `OWNER` it is a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[^:]*){0,2}", name, re.ASCII)
    return shaped is not None and not Path(name.partition("/")[0]).exists()


def _dataset_files(name: str, cache: Path) -> list[Path]:
    """Downloads a dataset's files once. Later calls give the same revision, and need no network."""
    listing = cache / f"hub-{xxhash.xxh3_128_hexdigest(name.encode())}.json"
    if listing.exists():
        files = list(map(Path, json.loads(listing.read_bytes())))
        if all(map(Path.is_file, files)):
            return files
    try:
        files = _download(*name.split(":"))
    except UserError:
        raise
    except Exception as error:  # of the network, the hub and two libraries
        raise UserError(
            f"{name}: no such file or folder, nor a dataset that the hub gives ({error})"
        ) from None
    with publish(listing) as file:
        file.write(json.dumps(list(map(str, files))).encode())
    return files


def _download(repository: str, subset: str = "", split: str = "") -> list[Path]:
    import datasets
    import huggingface_hub

    split = split or "train"
    splits = datasets.load_dataset_builder(repository, subset or None).config.data_files
    if split not in splits:
        raise UserError(
            f"{repository} has no split {split}, only {', '.join(map(str, splits))}: "
            f"name one as {repository}:{subset}:SPLIT"
        )
    places: Any = map(huggingface_hub.HfFileSystem().resolve_path, splits[split])
    download = functools.partial(huggingface_hub.hf_hub_download, repo_type="dataset")
    return [Path(download(x.repo_id, x.path_in_repo, revision=x.revision)) for x in places]
