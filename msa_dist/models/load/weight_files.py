"""Finds a pretrained model's safetensors files, and refuses any way by which a folder leads to a pickle."""

import json
import os
from pathlib import Path
from typing import Any

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(
    name_or_folder: str | os.PathLike[str], variant: str | None = None, **hub: Any
) -> list[Path]:
    """The weight files that transformers would read. A hub model's are downloaded, with `hub`'s options."""
    from transformers.utils import cached_file

    def find(name: str) -> Path | None:
        found = cached_file(name_or_folder, name, _raise_exceptions_for_missing_entries=False, **hub)
        return None if found is None else Path(found)

    if find("adapter_config.json") is not None and find("adapter_model.safetensors") is None:
        raise ValueError(
            f"{name_or_folder} holds an adapter that is not in safetensors, and no pickle is loaded"
        )
    config = find("config.json")
    named = json.loads(config.read_bytes()).get("transformers_weights") if config else None
    single = _SINGLE if variant is None else f"model.{variant}.safetensors"
    index = _INDEX if variant is None else f"model.safetensors.index.{variant}.json"
    names = [named or (single if find(single) else index)]
    if names[0].endswith(".json"):
        if (listing := find(names[0])) is None:
            raise OSError(
                f"{name_or_folder} has no {single}, and no pickle such as pytorch_model.bin is loaded: "
                "save the model as safetensors"
            )
        names = sorted(set(json.loads(listing.read_bytes()).get("weight_map", {}).values()))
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
