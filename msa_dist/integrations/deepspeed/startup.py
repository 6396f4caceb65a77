"""Starts DeepSpeed. It picks its device when it is imported, so it is imported only inside functions."""

import json
from pathlib import Path
from typing import Any

import torch

from msa_dist.integrations.deepspeed.internals import forget_earlier_engine, start_deepspeed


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
    forget_earlier_engine(model)
    return deepspeed.initialize(model=model, config=config, **kwargs)
