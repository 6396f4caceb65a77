"""Chooses the device and starts the ranks."""

import logging
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.errors import UserError

log = logging.getLogger(__name__)


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the world size, also before the ranks have met."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose_device(wanted: str = "auto", option: str = "parallel.device") -> torch.device:
    """This rank's device. `option` is the command-line option that `wanted` came from."""
    gpus, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if wanted == "auto" and 0 < gpus < ranks_on_this_node():
        raise UserError(
            f"{ranks_on_this_node()} ranks started here, but torch sees {gpus} GPU(s), and each needs its "
            f"own: launch with torchrun --nproc-per-node {gpus}, or pass --{option} cpu"
        )
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return torch.device("cpu")
    if local_rank >= gpus:
        raise UserError(
            f"{option} is cuda, but torch sees {gpus} GPU(s) here, and none for local rank {local_rank}: "
            f"check the driver and CUDA_VISIBLE_DEVICES, start one rank a GPU, or pass --{option} cpu"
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
            device_id=device if device.type == "cuda" else None,  # or torch would guess it from the rank
            **({} if "MASTER_ADDR" in os.environ else alone),
        )


def make_deterministic() -> None:
    """Turns on deterministic algorithms. Call it before the first matmul, when cuBLAS reads its setting."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def share_cores() -> None:
    """Divides the cores among the ranks, for an offloaded optimizer. torchrun gives each one thread."""
    if torch.get_num_threads() == 1:
        ranks = ranks_on_this_node()
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
        log.info("The offloaded optimizer takes %d thread(s) on each rank", torch.get_num_threads())
