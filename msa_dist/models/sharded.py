"""What DeepSpeed notes on a parameter. ZeRO-3 leaves each an empty tensor between its uses."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered(
    parameters: Iterable[Tensor], write: bool = False, writer: int = 0
) -> contextlib.AbstractContextManager[Any]:
    """All ranks enter it together, and can then read these, or `write` the `writer`'s values to them."""
    partitioned = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not partitioned:
        return contextlib.nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned, modifier_rank=writer if write else None)


def expert_group_name(degree: int) -> str:
    return f"ep_size_{degree}"


def mark_as_expert(parameter: Any, degree: int) -> None:
    """DeepSpeed then sums its gradients, and partitions it, among the ranks that hold the same experts."""
    parameter.allreduce, parameter.ds_zero_placement_family = False, "autoep_expert"
    parameter.group_name = parameter.ds_zero_partition_group_name = expert_group_name(degree)


def is_expert(parameter: Tensor) -> bool:
    return not getattr(parameter, "allreduce", True)
