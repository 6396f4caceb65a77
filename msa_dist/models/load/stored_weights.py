"""A pretrained model's tensors, read on demand, with FP8 and MXFP4 weights as the numbers they stand for.

transformers would load FP8 of a method that it does not know without the scales.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.models.load.weight_files import read_json, weight_files

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_METHODS = (None, "fp8", "mxfp8", "mxfp4", "modelopt", "fbgemm_fp8", "compressed-tensors")
_SCALES = ("_scale_inv", "_scale", "_weight_scale")  # after a weight's name. All of them multiply
_OF_ACTIVATIONS = re.compile(r"[._](input_scale|input_scale_ub|activation_scale)$|\.[kv]_scale$")
_OF_OTHER_FORMATS = re.compile(r"[._](weight_(scale\w*|packed|zero_point)|pre_quant_scale|qweight)$")
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and their negatives
_CURE = "only FP8 and MXFP4 are dequantized, so take the model's unquantized release"


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Of a config's contents."""
    sections = (config, config.get("text_config") or {})
    return next((x[key] for x in sections for key in QUANTIZATION_KEYS if x.get(key)), {})


def drop_quantization(config: Any) -> None:
    """Makes the config that of the dequantized model. Raises if `stored_weights` cannot give that one."""
    quantization = quantization_of(config.to_dict())
    if (method := quantization.get("quant_method")) not in _METHODS:
        again = ", and set model.quantize to nf4" * (method == "bitsandbytes")
        raise ValueError(f"the model is quantized with {method}: {_CURE}{again}")
    if quantization.get("transform_config"):
        raise ValueError("the model's weights were rotated to quantize them: take its unquantized release")
    for key in QUANTIZATION_KEYS:
        for section in (config, config.get_text_config()):
            vars(section).pop(key, None)


class Dequantized:
    """Stands for a slice of a safetensors file. `compute` takes one matrix of the values and its scales."""

    def __init__(
        self,
        compute: Callable[[Tensor, Tensor], Tensor],
        parts: tuple[Any, Any],
        shape: list[int],
        dtype: torch.dtype,
    ) -> None:
        self._compute, self._parts, self._shape, self._dtype = compute, parts, shape, dtype

    def get_shape(self) -> list[int]:
        return self._shape

    def __getitem__(self, index: Any) -> Tensor:
        """Stacked experts take a slice of their first dimension, and are read one at a time."""
        values, scales = self._parts
        if len(self._shape) == 2:
            return self._compute(values[...], scales[...]).to(self._dtype)[index]
        experts = range(self._shape[0])[slice(None) if index is ... else index]
        stack, is_shared = torch.empty(len(experts), *self._shape[1:], dtype=self._dtype), _is_one(scales)
        for expert, matrix in zip(experts, stack, strict=True):
            own = slice(expert, expert + 1)
            matrix.copy_(self._compute(values[own][0], scales[...] if is_shared else scales[own][0]))
        return stack


class _Stacked:
    """Stands for Llama 4's `[experts, inputs, outputs]`, which its FP8 releases store as linear layers."""

    def __init__(self, experts: list[list[Dequantized]]) -> None:
        self._experts = experts

    def get_shape(self) -> list[int]:
        outputs, inputs = self._experts[0][0].get_shape()
        return [len(self._experts), inputs, outputs * len(self._experts[0])]

    def __getitem__(self, index: Any) -> Tensor:
        experts = self._experts[slice(None) if index is ... else index]
        return torch.stack([torch.cat([matrix[...] for matrix in expert]).T for expert in experts])


def _stack_experts(stored: dict[str, Any], count: int) -> None:
    for block in [key.partition(".0.down_proj")[0] for key in stored if key.endswith(".0.down_proj.weight")]:
        for name in ("gate_up", "down"):
            keys = ([f"{block}.{n}.{part}_proj.weight" for part in name.split("_")] for n in range(count))
            stored[f"{block}.{name}_proj"] = _Stacked([list(map(stored.pop, expert)) for expert in keys])


def _is_one(scales: Any) -> bool:
    return math.prod(scales.get_shape()) == 1


def _factors(scales: Tensor) -> Tensor:
    """A byte is a power of two."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """A byte holds two values, the first in its low half. The matrix is stored transposed."""
    table = torch.tensor([*_FP4, *(-x for x in _FP4)])
    values = table[torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2).int()]
    return (values * _factors(scales)[..., None]).flatten(1).T


def _from_fp8(block: Sequence[int], values: Tensor, scales: Tensor) -> Tensor:
    (rows, columns), (high, wide) = values.shape, block
    padded = F.pad(values.float(), (0, -columns % wide, 0, -rows % high))
    blocks = padded.view(len(padded) // high, high, -1, wide)
    blocks *= _factors(scales).view(len(blocks), 1, -1, 1)
    return padded[:rows, :columns]


def _block(key: str, shape: list[int], scales: Any, stated: Sequence[int] | None) -> list[int]:
    """The rows and columns that share a scale. Unless the config says otherwise, all or a power of two."""
    grid = [] if _is_one(scales) else scales.get_shape()
    fits = len(shape) == 2 or (len(shape) == 3 and grid[:1] in ([], shape[:1]))
    grid = grid[len(shape) - 2 :]
    if len(grid) == 4 and grid[1::2] == [1, 1]:
        grid = grid[::2]
    fits = fits and (len(grid) == 2 or grid in ([], [1], shape[-2:-1]))
    block = []
    for size, count, given in zip(shape[-2:], [*grid, 1, 1], stated or (0, 0), strict=False):
        sides = (size, 1, given) if given else (size, *(2**power for power in range(12)))
        block += [side for side in sides if math.ceil(size / side) == count][:1]
    if not fits or len(block) != 2:
        raise ValueError(
            f"{key} has shape {shape}, which its scales of shape {scales.get_shape()} do not fit"
        )
    return block


def stored_weights(
    name_or_folder: str | os.PathLike[str],
    dtype: torch.dtype,
    variant: str | None = None,
    containing: str = "",
    **hub: Any,
) -> dict[str, Any]:
    """By key, what gives a tensor's values when it is indexed. Dequantized ones have this `dtype`.

    Only the keys `containing` that text are looked at.
    """
    files = [safetensors.safe_open(path, "pt") for path in weight_files(name_or_folder, variant, **hub)]
    stored = {key: file.get_slice(key) for file in files for key in file.keys() if containing in key}  # noqa: SIM118
    config = read_json(name_or_folder, "config.json", **hub) or {}
    stated = quantization_of(config).get("weight_block_size")
    kinds = {key: tensor.get_dtype() for key, tensor in stored.items()}
    for key, kind in kinds.items():
        if kind.startswith(("F8_E4", "F8_E5")) and not _OF_OTHER_FORMATS.search(key):
            names = [key + ending for ending in _SCALES] + [key.removesuffix("weight") + "scale"]
            if (name := next(filter(stored.__contains__, names), None)) is None:
                raise ValueError(f"{key} in {name_or_folder} is in FP8, but has no scale: {_CURE}")
            parts, shape = (stored[key], stored.pop(name)), stored[key].get_shape()
            compute = partial(_from_fp8, _block(key, shape, parts[1], stated))
            stored[key] = Dequantized(compute, parts, shape, dtype)
        elif kind == "U8" and (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in stored:
            parts = stored.pop(key), stored.pop(f"{name}_scales")
            *experts, outputs, blocks, width = parts[0].get_shape()
            stored[name] = Dequantized(_from_mxfp4, parts, [*experts, 2 * blocks * width, outputs], dtype)
    for key in stored:
        if _OF_OTHER_FORMATS.search(key) or (key.endswith(".weight") and kinds[key] in ("U8", "I8", "I32")):
            raise ValueError(f"{key} in {name_or_folder} belongs to another kind of quantization: {_CURE}")
    if (text := config.get("text_config") or config).get("model_type") == "llama4_text":
        _stack_experts(stored, text.get("num_local_experts", 16))
    return {key: tensor for key, tensor in stored.items() if not _OF_ACTIVATIONS.search(key)}
