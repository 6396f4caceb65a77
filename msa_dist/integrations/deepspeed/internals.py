"""DeepSpeed's private state, which is why its version has an upper bound.

The rest is in `auto_ep.py`, and in `models/sharded.py` for what it notes on a parameter. DeepSpeed picks its
device when it is imported, so it is imported only inside functions.
"""

import importlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.models.sharded import expert_group_name
from msa_dist.parallel.mesh import Mesh


def start_deepspeed() -> None:
    import deepspeed

    # For an op that only inference uses, it would probe every compiler, and on the CPU compile for long.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    deepspeed.init_distributed()


def forget_earlier_groups() -> None:
    """DeepSpeed keeps a run's pipeline and expert groups for the process, and would use them in the next."""
    from deepspeed.utils import groups

    groups.mpu = None
    for name, table in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(table, dict):
            table.clear()


def forget_earlier_engine(model: torch.nn.Module) -> None:
    """Removes what a destroyed ZeRO-3 engine leaves on modules. The next would call the dead one by it."""
    for module in model.modules():
        for name in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"):
            vars(module).pop(name, None)


def register_expert_groups(mesh: Mesh, timeout_s: float) -> None:
    """Collective. Gives DeepSpeed the mesh's expert groups, under the name that the experts carry."""
    from deepspeed.utils import groups

    name, experts = expert_group_name(mesh.ep), mesh.expert_group(timeout_s)
    replicas = mesh.expert_replica_group(timeout_s)
    groups._EXPERT_PARALLEL_GROUP[name], groups._EXPERT_DATA_PARALLEL_GROUP[name] = experts, replicas
    groups._EXPERT_PARALLEL_GROUP_RANKS[name] = dist.get_process_group_ranks(experts)
    groups._EXPERT_DATA_PARALLEL_GROUP_RANKS[name] = dist.get_process_group_ranks(replicas)


def pipeline_groups(module: Any) -> list[dist.ProcessGroup]:
    """This rank's share of the groups that every `PipelineModule` makes anew."""
    grid, ties = module.mpu(), [tie["group"] for tie in module.tied_comms.values()]
    along_stages = [grid.get_pipe_parallel_group(), grid.get_model_parallel_group()]
    within_stage = [grid.get_data_parallel_group(), grid.get_slice_parallel_group()]
    return [module.world_group, *along_stages, *within_stage, *ties]


def is_tied_copy(parameter: Tensor) -> bool:
    """Whether the first pipeline stage has the same weight."""
    return getattr(parameter, "ds_pipe_replicated", False)


def is_partitioned(tensor: Tensor) -> bool:
    """Whether ZeRO-3 has partitioned it."""
    return hasattr(tensor, "ds_id")


def partition(weights: list[Any], *, like: Any, group: dist.ProcessGroup | None = None) -> None:
    """Partitions `weights` as ZeRO-3 has partitioned `like`, among all ranks or those of `group`."""
    for weight in weights if group else ():
        weight.ds_zero_partition_process_group = group
    like.convert_to_zero_parameters(weights)


def zero3_partition(tensor: Any) -> tuple[Tensor, int, int]:
    """This rank's flat partition without its padding, where that starts, and its length with the padding."""
    size = tensor.ds_tensor.ds_numel
    start = min(dist.get_rank(tensor.ds_process_group) * size, tensor.ds_numel)
    return tensor.ds_tensor.detach()[: tensor.ds_numel - start], start, size


def float32_fragment(parameter: Any, moment: str | None) -> tuple[Tensor, int] | None:
    """Under ZeRO 1 and 2, this rank's part of a weight or of one of its moments, and where that starts."""
    if (mapping := parameter._hp_mapping) is None:
        return None
    return mapping.get_hp_fragment(moment).detach(), mapping.lp_fragment_address.start


def link_moments(optimizer: Any) -> None:
    """ZeRO 1 and 2 link weights to their moments once, when only the first parameter group has any."""
    optimizer._hp_optimizer_states_linked = False
    optimizer._lazy_init_hp_params_optimizer_state()


def watch_norms(optimizer: Any) -> list[tuple[int, Tensor]] | None:
    """A list to which ZeRO adds each gradient norm that it takes, with the number of its parameter group.

    The caller empties it after each step. None for the optimizers that take one norm over all groups.
    """
    if not hasattr(optimizer, "get_grad_norm_direct"):
        return None
    norms: list[tuple[int, Tensor]] = []
    groups = getattr(optimizer, "sub_group_to_group_id", {})  # ZeRO-3 splits large ones

    def noted(take: Any, *args: Any, **kwargs: Any) -> Tensor:
        norms.append((groups.get(len(norms), len(norms)), take(*args, **kwargs)))
        return norms[-1][1]

    for name in ("get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload"):
        setattr(optimizer, name, partial(noted, getattr(optimizer, name)))
    return norms


def flatten_own_norm(optimizer: Any) -> None:
    """ZeRO-1 in bf16 takes a norm of each gradient, which here only finds one that is not finite."""
    if (
        hasattr(optimizer, "fp32_groups_gradients_flat")
        and optimizer.mpu is None
        and not optimizer.has_moe_layers
    ):
        optimizer.get_grads_for_norm = partial(_flat_gradients, optimizer.fp32_groups_gradients_flat)


def _flat_gradients(flat: list[Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
    return flat, {}


def gradient_shares(optimizer: Any) -> list[list[Tensor]] | None:
    """Under ZeRO-1 in bf16, this rank's share of each group's gradients, which no other rank has."""
    if not hasattr(optimizer, "fp32_groups_gradients"):
        return None

    def share(weight: Any, gradient: Tensor) -> Tensor:
        if is_tied_copy(weight) or (fragment := float32_fragment(weight, None)) is None:
            return gradient.new_zeros(1)
        return gradient.view(-1)[fragment[1] :][: len(fragment[0])]

    return [
        list(map(share, *group))
        for group in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True)
    ]
