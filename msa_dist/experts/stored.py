"""Reads some of a layer's experts from a pretrained model's files, and no others."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from msa_dist.models.load.stored_weights import stored_weights

# Files stack a layer's experts as the model does, or hold each one's matrices apart. Both have two spellings.
_LAYER = r"(?:model|language_model)\.(?:\w+\.)*?layers\.(\d+)\.(?:\w+\.)?"
_KEY = re.compile(_LAYER + r"(?:experts\.|(?<=moe\.)(?=(?:in|out)put_linear))(.+?)(?:\.weight)?")
_STACKED = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_APART = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
NUMBERED_MATRICES = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class StoredExperts:
    def __init__(self, name_or_folder: str) -> None:
        self._name = name_or_folder
        self._keys: dict[tuple[int, str], list[str]] = defaultdict(list)
        for key in stored_weights(name_or_folder, torch.float32):
            if found := _KEY.fullmatch(key):
                self._keys[int(found[1]), _STACKED.get(found[2], found[2])].append(key)

    def read(self, layer: int, projection: str, experts: range, into: Tensor) -> None:
        """Reads one projection of some `experts` into a tensor of `[experts, outputs, inputs]`."""
        # For this call only: the pages of an open file count as the process's memory.
        stored = stored_weights(self._name, into.dtype, containing=f"layers.{layer}.")
        for name, rows, target in self._pieces(layer, projection, experts, into):
            if len(keys := self._keys.get((layer, name), [])) != 1:
                raise ValueError(f"{self._name} has {len(keys)} tensors for layer {layer}'s experts.{name}")
            values = stored[keys[0]][rows]
            if values.dim() == 3 and values.shape != target.shape:  # as transformers tells Qwen3-VL's
                values = values.mT
            if values.shape != target.shape:
                raise ValueError(
                    f"{keys[0]} in {self._name} has shape {tuple(values.shape)}, "
                    f"but its config asks for {tuple(target.shape)}"
                )
            target.copy_(values)

    def _pieces(
        self, layer: int, projection: str, experts: range, into: Tensor
    ) -> Iterator[tuple[str, slice, Tensor]]:
        """Each stored tensor's name, the rows to read, and where they go."""
        if (layer, projection) in self._keys:
            yield projection, slice(experts.start, experts.stop), into
            return
        numbered = NUMBERED_MATRICES[projection]
        names = numbered if (layer, f"0.{numbered[0]}") in self._keys else _APART[projection]
        for expert, matrices in zip(experts, into, strict=True):
            for name, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                yield f"{expert}.{name}", slice(None), matrix
