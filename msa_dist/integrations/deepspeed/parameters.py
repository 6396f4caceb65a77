"""ZeRO-3 leaves each parameter an empty tensor between its uses."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered(parameters: Iterable[Tensor], write: bool = False) -> contextlib.AbstractContextManager[Any]:
    """All ranks enter it together, and can then read these, or `write` the same to them."""
    partitioned = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not partitioned:
        return contextlib.nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned, modifier_rank=0 if write else None)
