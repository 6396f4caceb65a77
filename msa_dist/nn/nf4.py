"""Frozen weights in 4 bits, in bitsandbytes' NF4 format.

A packed weight is one tensor of bytes: all the codes, then a float32 scale for each block. So DeepSpeed and
checkpoints move it as any other frozen weight, and no cast can round its scales.
"""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
BYTES_A_WEIGHT = 1 / 2 + 4 / BLOCK


@functools.cache
def import_bitsandbytes() -> Any:
    """Without the `kernels` package, through which its import would run code from the hub on some CPUs."""
    with contextlib.ExitStack() as undo:
        if "kernels" in sys.modules:
            undo.callback(sys.modules.update, kernels=sys.modules["kernels"])
        undo.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        log = logging.getLogger("bitsandbytes.backends.cpu.ops")  # which would advise to install it
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        return importlib.import_module("bitsandbytes.functional")


def packed_shape(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0], int(shape[1] * BYTES_A_WEIGHT)


def pack(weight: Tensor) -> Tensor:
    """Its rows are whole blocks."""
    codes, state = import_bitsandbytes().quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
    return torch.cat([codes.view(-1), state.absmax.view(torch.uint8)]).view(packed_shape(weight.shape))


def unpacked(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a packed weight. Any other is returned as it is."""
    if weight.dtype != torch.uint8:
        return weight
    bnb, shape = import_bitsandbytes(), torch.Size([len(weight), int(weight.shape[1] / BYTES_A_WEIGHT)])
    codes, scales = weight.contiguous().view(-1).tensor_split([shape.numel() // 2])
    state = bnb.QuantState(scales.view(torch.float32), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return bnb.dequantize_4bit(codes[:, None], state)
