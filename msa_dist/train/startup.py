"""Starts the ranks and DeepSpeed.

DeepSpeed picks its device when it is imported, so this package imports it only inside functions.
"""

import json
import logging
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.train.errors import UserError

log = logging.getLogger(__name__)


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the world size, also before the ranks have met."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def choose_device(wanted: str = "auto") -> torch.device:
    gpus, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if wanted == "auto" and 0 < gpus < local_ranks:
        log.warning(
            "%d ranks but only %d GPU(s), and each rank needs its own: using the CPU", local_ranks, gpus
        )
    if wanted == "cpu" or (wanted == "auto" and gpus < local_ranks):
        return torch.device("cpu")
    if local_rank >= gpus:
        raise UserError(
            f"parallel.device is cuda, but this node has {gpus} GPU(s) for {local_ranks} rank(s): "
            "start one rank a GPU, or pass --parallel.device cpu"
        )
    return torch.device("cuda", local_rank)


def start_ranks(device: torch.device, timeout_s: int = 1800) -> None:
    """Joins the ranks that torchrun started; without a launcher, this process is the only rank."""
    os.environ.setdefault("LOCAL_RANK", "0")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    if not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            timeout=timedelta(seconds=timeout_s),
            **({} if "MASTER_ADDR" in os.environ else alone),
        )


def make_deterministic() -> None:
    """Before the first product on a GPU, since cuBLAS reads its setting then."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def start_deepspeed() -> None:
    import deepspeed

    # On the CPU DeepSpeed would first compile, for half a minute, an op that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()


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
        raise UserError(
            f"remove {' and '.join(found)}: the Sharder divides the ranks and the data, "
            "and gradients would be wrong if DeepSpeed did so too"
        )
    if config.get("bf16", {}).get("enabled"):
        config.setdefault("communication_data_type", "fp32")
        if config.get("zero_optimization", {}).get("stage", 0) > 0:  # stage 0 has no such accumulator
            config["data_types"] = {"grad_accum_dtype": "fp32", **config.get("data_types", {})}
    start_deepspeed()
    return deepspeed.initialize(model=model, config=config, **kwargs)
