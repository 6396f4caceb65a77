"""Reads and writes weights that ZeRO-3 or FSDP has sharded."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.torch_internals import is_fsdp


def full_shape(parameter: Tensor) -> torch.Size:
    """ZeRO-3 leaves a parameter an empty tensor between its uses."""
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


def whole(parameter: Tensor) -> Tensor:
    """All of its values, gathered if FSDP2 has sharded it."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter.detach()


def local_part(parameter: Tensor) -> Tensor:
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


def assign(parameter: Any, values: Tensor) -> None:
    """Collective if the parameter is sharded. `values` are whole, and the same on every rank."""
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values.detach(), parameter.device_mesh, parameter.placements)
    with gathered([parameter], write=True):
        parameter.copy_(values)


def has_sharded_weights(model: nn.Module) -> bool:
    return any(map(is_fsdp, model.modules())) or any(hasattr(x, "ds_id") for x in model.parameters())


def is_held_by_an_engine(model: nn.Module) -> bool:
    """Whether FSDP or a DeepSpeed engine has taken its weights. `zero.Init` alone has not."""
    marks = ("device_mesh", "_fsdp_flattened", "_hp_mapping", "_z3_optimizer")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def expert_group_name(degree: int) -> str:
    return f"ep_size_{degree}"


def mark_as_expert(parameter: Any, degree: int) -> None:
    """DeepSpeed then sums its gradients, and partitions it, among the ranks that hold the same experts."""
    parameter.allreduce, parameter.ds_zero_placement_family = False, "autoep_expert"
    parameter.group_name = parameter.ds_zero_partition_group_name = expert_group_name(degree)


def is_expert(parameter: Tensor) -> bool:
    return not getattr(parameter, "allreduce", True)
