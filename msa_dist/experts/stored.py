"""Reads some of a layer's experts from a pretrained model's files, and no others."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import safetensors
from torch import Tensor

from msa_dist.models.load.weight_files import weight_files

# Files stack a layer's experts as the model does, or hold each one's matrices apart. Both have two spellings.
_LAYER = r"(?:model|language_model)\.(?:\w+\.)*?layers\.(\d+)\.\w+\."
_KEY = re.compile(_LAYER + r"(?:experts\.|(?<=moe\.)(?=(?:in|out)put_linear))(.+?)(?:\.weight)?")
_STACKED = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_APART = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
NUMBERED_MATRICES = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class StoredExperts:
    def __init__(self, name_or_folder: str) -> None:
        self._name = name_or_folder
        self._places: dict[tuple[int, str], list[tuple[Path, str]]] = defaultdict(list)
        for path in weight_files(name_or_folder):
            for key in safetensors.safe_open(path, "pt").keys():  # noqa: SIM118
                if found := _KEY.fullmatch(key):
                    self._places[int(found[1]), _STACKED.get(found[2], found[2])].append((path, key))

    def read(self, layer: int, projection: str, experts: range, into: Tensor) -> None:
        """Reads one projection of some `experts` into a tensor of `[experts, outputs, inputs]`."""
        # For this call only: the pages of an open file count as the process's memory.
        opened = functools.cache(safetensors.safe_open)
        for name, rows, target in self._pieces(layer, projection, experts, into):
            if len(places := self._places.get((layer, name), [])) != 1:
                raise ValueError(f"{self._name} has {len(places)} tensors for layer {layer}'s experts.{name}")
            path, key = places[0]
            values = opened(path, "pt").get_slice(key)[rows]
            if values.shape != target.shape or not values.is_floating_point() or values.itemsize < 2:
                raise ValueError(
                    f"{key} in {self._name} gives {values.dtype} of shape {tuple(values.shape)}, "
                    f"but its config asks for unquantized weights of shape {tuple(target.shape)}"
                )
            target.copy_(values)

    def _pieces(
        self, layer: int, projection: str, experts: range, into: Tensor
    ) -> Iterator[tuple[str, slice, Tensor]]:
        """Each stored tensor's name, the rows to read, and where they go."""
        if (layer, projection) in self._places:
            yield projection, slice(experts.start, experts.stop), into
            return
        numbered = NUMBERED_MATRICES[projection]
        names = numbered if (layer, f"0.{numbered[0]}") in self._places else _APART[projection]
        for expert, matrices in zip(experts, into, strict=True):
            for name, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                yield f"{expert}.{name}", slice(None), matrix
