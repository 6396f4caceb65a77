"""Starts DeepSpeed. It picks its device when it is imported, so it is imported only inside functions."""

import json
from pathlib import Path
from typing import Any

import torch


def start_deepspeed() -> None:
    import deepspeed

    # On the CPU DeepSpeed would first compile, for half a minute, an op that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()


def forget_earlier_groups() -> None:
    """DeepSpeed keeps a run's pipeline and expert groups for the process, and would use them in the next."""
    from deepspeed.utils import groups

    groups.mpu = None
    for name, table in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(table, dict):
            table.clear()


def initialize(*, model: torch.nn.Module, config: dict[str, Any] | str, **kwargs: Any) -> tuple[Any, ...]:
    """`deepspeed.initialize` for a model that will be fed by a `Sharder`; the same arguments and results.

    To DeepSpeed, context-parallel ranks must be plain data-parallel ones, so this refuses the settings
    that say otherwise. Unless the config chooses, bf16 gradients are summed in float32.
    """
    import deepspeed

    config = (
        dict(config) if isinstance(config, dict) else json.loads(Path(config).read_text(encoding="utf-8-sig"))
    )
    others = {
        "mpu": kwargs.get("mpu") is not None,
        "mesh_param": kwargs.get("mesh_param") is not None,
        "training_data": kwargs.get("training_data") is not None,
        "sequence_parallel_size": config.get("sequence_parallel_size", 1) > 1,
        "tensor_parallel": config.get("tensor_parallel", {}).get("autotp_size", 1) > 1,
    }
    if found := [name for name, given in others.items() if given]:
        raise ValueError(
            f"remove {' and '.join(found)}: the Sharder divides the ranks and the data, "
            "and gradients would be wrong if DeepSpeed did so too"
        )
    if config.get("bf16", {}).get("enabled"):
        config.setdefault("communication_data_type", "fp32")
        if config.get("zero_optimization", {}).get("stage", 0) > 0:  # stage 0 has no such accumulator
            config["data_types"] = {"grad_accum_dtype": "fp32", **config.get("data_types", {})}
    start_deepspeed()
    # A destroyed ZeRO-3 engine leaves these behind, and through them the next would use the dead one.
    for module in model.modules():
        for name in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"):
            vars(module).pop(name, None)
    return deepspeed.initialize(model=model, config=config, **kwargs)
