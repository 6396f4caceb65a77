"""A checkpoint's weights under the plain model's names, with their adapters merged in."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from msa_dist.checkpoints.checkpoint import WEIGHTS, Checkpoint
from msa_dist.errors import UserError
from msa_dist.nn import nf4


def check_weights(checkpoint: Checkpoint, likes: Mapping[str, Tensor]) -> None:
    """Raises unless the checkpoint holds these tensors and their adapters, and nothing else."""
    left = {key for key in checkpoint.shapes if key.startswith(f"{WEIGHTS}/")}
    for name, like in likes.items():
        stored = _stored_names(checkpoint, name)
        is_packed = _is_packed(checkpoint, stored[0], like)
        shapes = [nf4.packed_shape(like.shape) if is_packed else tuple(like.shape)]
        if len(stored) > 1:
            (*experts, rows, columns), rank = like.shape, _lora(checkpoint)["rank"]
            shapes += [(*experts, rank, columns), (*experts, rows, rank)]
        for key, shape in zip(stored, shapes, strict=True):
            if checkpoint.shape(WEIGHTS, key) != shape:
                raise UserError(
                    f"{key} in {checkpoint.folder} does not have the shape that its config gives it"
                )
            left.discard(f"{WEIGHTS}/{key}")
    if left:
        name = min(left).removeprefix(f"{WEIGHTS}/")
        raise UserError(f"{checkpoint.folder} holds {name}, which the model of its config lacks")


def merged(checkpoint: Checkpoint, name: str, like: Tensor, expert: int | None = None) -> Tensor:
    """Reads a weight as `like`, and adds its adapter. Of stacked experts, `expert` reads only that one."""

    weight, *adapter = _stored_names(checkpoint, name)

    def read(key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if key == weight and _is_packed(checkpoint, key, like):
            return nf4.unpacked(checkpoint.read(WEIGHTS, key, torch.uint8), torch.float32).to(dtype)
        if expert is None:
            return checkpoint.read(WEIGHTS, key, dtype)
        shape = checkpoint.shape(WEIGHTS, key)[1:]
        size = math.prod(shape)
        return checkpoint.read_range(WEIGHTS, key, expert * size, (expert + 1) * size, dtype).view(shape)

    if not adapter:
        return read(weight, like.dtype)
    if expert is None and len(shape := checkpoint.shape(WEIGHTS, weight)) == 3:
        stack = torch.empty(shape, dtype=like.dtype)
        for number in range(len(stack)):
            stack[number] = merged(checkpoint, name, like, number)
        return stack
    lora, (down, up) = _lora(checkpoint), map(read, adapter)
    # In float32, so that the sum is rounded once.
    return read(weight).addmm_(up, down, alpha=lora["alpha"] / lora["rank"]).to(like.dtype)


def _is_packed(checkpoint: Checkpoint, key: str, like: Tensor) -> bool:
    quantizes = checkpoint.state["recipe"]["model"].get("quantize") and like.dim() == 2
    return bool(quantizes) and checkpoint.shape(WEIGHTS, key) != tuple(like.shape)


def _lora(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.state["recipe"]["model"]["lora"]


def _stored_names(checkpoint: Checkpoint, name: str) -> list[str]:
    """The checkpoint's names for a weight, and for its adapter's A and B if it has one."""
    module, _, leaf = name.rpartition(".")
    if f"{WEIGHTS}/{module}.lora_A_{leaf}" in checkpoint.shapes:  # routed experts
        return [name, *(f"{module}.lora_{side}_{leaf}" for side in "AB")]
    if f"{WEIGHTS}/{module}.base_layer.{leaf}" not in checkpoint.shapes:
        return [name]
    adapter = [f"{module}.lora_{side}.default.weight" for side in "AB" if leaf == "weight"]
    return [f"{module}.base_layer.{leaf}", *adapter]
