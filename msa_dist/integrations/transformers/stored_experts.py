"""Reads some of a layer's experts from a pretrained model's files, and no others."""

import re
from collections import defaultdict
from pathlib import Path

import safetensors
from torch import Tensor

from msa_dist.integrations.transformers.weight_files import weight_files

# Files stack a layer's experts as the model does, or hold each one's matrices apart. Both have two spellings.
_LAYER = r"(?:model|language_model)\.(?:\w+\.)*?layers\.(\d+)\.\w+\."
_KEY = re.compile(_LAYER + r"(?:experts\.|(?<=moe\.)(?=(?:in|out)put_linear))(.+?)(?:\.weight)?")
_STACKED = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_APART = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}


class StoredExperts:
    def __init__(self, name_or_folder: str) -> None:
        self._name = name_or_folder
        self._places: dict[tuple[int, str], list[tuple[Path, str]]] = defaultdict(list)
        for path in weight_files(name_or_folder):
            for key in safetensors.safe_open(path, "pt").keys():  # noqa: SIM118
                if found := _KEY.fullmatch(key):
                    self._places[int(found[1]), _STACKED.get(found[2], found[2])].append((path, key))

    def read(self, layer: int, projection: str, experts: range, into: Tensor) -> None:
        """`into` is `[experts, outputs, inputs]`."""
        if (layer, projection) in self._places:
            self._copy(layer, projection, slice(experts.start, experts.stop), into)
            return
        usual, other = _APART[projection]
        names = other if (layer, f"0.{other[0]}") in self._places else usual
        for expert, matrices in zip(experts, into, strict=True):
            for name, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                self._copy(layer, f"{expert}.{name}", slice(None), matrix)

    def _copy(self, layer: int, name: str, rows: slice, into: Tensor) -> None:
        if len(places := self._places.get((layer, name), [])) != 1:
            raise ValueError(f"{self._name} has {len(places)} tensors for layer {layer}'s experts.{name}")
        path, key = places[0]
        values = safetensors.safe_open(path, "pt").get_slice(key)[rows]
        if values.shape != into.shape or not values.is_floating_point() or values.itemsize < 2:
            raise ValueError(
                f"{key} in {self._name} gives {values.dtype} of shape {tuple(values.shape)}, "
                f"but its config asks for unquantized weights of shape {tuple(into.shape)}"
            )
        into.copy_(values)
