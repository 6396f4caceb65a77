"""Finds a pretrained model's safetensors files, and refuses any way by which a folder leads to a pickle."""

import json
import os
from pathlib import Path
from typing import Any

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def find_file(name_or_folder: str | os.PathLike[str], name: str, **hub: Any) -> Path | None:
    from transformers.utils import cached_file

    found = cached_file(name_or_folder, name, _raise_exceptions_for_missing_entries=False, **hub)
    return None if found is None else Path(found)


def read_json(name_or_folder: str | os.PathLike[str], name: str, **hub: Any) -> dict[str, Any] | None:
    file = find_file(name_or_folder, name, **hub)
    return None if file is None else json.loads(file.read_bytes())


def has_model_weights(name_or_folder: str | os.PathLike[str], **hub: Any) -> bool:
    return any(find_file(name_or_folder, name, **hub) for name in (_SINGLE, _INDEX))


def adapter_file(name_or_folder: str | os.PathLike[str], **hub: Any) -> Path:
    if (file := find_file(name_or_folder, "adapter_model.safetensors", **hub)) is None:
        raise ValueError(
            f"{name_or_folder} holds an adapter that is not in safetensors, and no pickle is loaded: "
            "save it with safe_serialization=True"
        )
    return file


def weight_files(
    name_or_folder: str | os.PathLike[str], variant: str | None = None, **hub: Any
) -> list[Path]:
    """The weight files that transformers would read. A hub model's are downloaded, with `hub`'s options."""

    def find(name: str) -> Path | None:
        return find_file(name_or_folder, name, **hub)

    if find("adapter_config.json"):  # transformers would load that adapter too
        adapter_file(name_or_folder, **hub)
    named = (read_json(name_or_folder, "config.json", **hub) or {}).get("transformers_weights")
    single = _SINGLE if variant is None else f"model.{variant}.safetensors"
    index = _INDEX if variant is None else f"model.safetensors.index.{variant}.json"
    names = [named or (single if find(single) else index)]
    if names[0].endswith(".json"):
        if (listing := read_json(name_or_folder, names[0], **hub)) is None:
            raise OSError(
                f"{name_or_folder} has no {single}, and no pickle such as pytorch_model.bin is loaded: "
                "save the model as safetensors"
            )
        names = sorted(set(listing.get("weight_map", {}).values()))
    files = []
    for name in names:
        if not name.endswith(".safetensors"):
            raise ValueError(
                f"{name_or_folder} names {name} among its weights, and no pickle is loaded: "
                "save the model as safetensors"
            )
        if (file := find(name)) is None:
            raise OSError(f"{name_or_folder} lacks {name}, which holds some of its weights")
        files.append(file)
    return files
