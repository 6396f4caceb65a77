"""Runs a function on real ranks that talk over loopback."""

import io
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# Ranks fork from a server that has imported these once, which saves seconds a rank.
_SLOW_IMPORTS = {
    "torch": ["torch", "torch._dynamo", "pytest"],
    "transformers": ["transformers.models.llama.modeling_llama"],
    "deepspeed": ["deepspeed"],
    "datasets": ["datasets"],
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def shared_gpu_environment(rank):
    """Lets several NCCL ranks use one GPU, by posing as separate hosts."""
    return {
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "LOCAL_RANK": "0",
    }


def _rank_main(environment, backend, timeout, function, args, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        result = io.BytesIO()
        torch.save(function(*args), result)
        dist.barrier()
        pipe.send((True, result.getvalue()))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    # A rank that left now would close its sockets under another's last NCCL kernel.
    multiprocessing.parent_process().join()


def run_ranks(world_size, function, *args, backend="gloo", timeout=300):
    """Returns `function(*args)` of every rank, in rank order. `function` must be defined at module level."""
    context = multiprocessing.get_context("forkserver")
    # On a GPU host, importing DeepSpeed starts CUDA, which does not survive a fork.
    packages = (
        ["torch"] if torch.cuda.is_available() else [name for name in _SLOW_IMPORTS if name in sys.modules]
    )
    context.set_forkserver_preload([module for name in packages for module in _SLOW_IMPORTS[name]])
    common = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    processes, waiting, results = [], {}, [None] * world_size
    try:
        for rank in range(world_size):
            environment = {**os.environ, **common, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            if backend == "nccl":
                environment |= shared_gpu_environment(rank)
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(
                target=_rank_main, args=(environment, backend, timeout, function, args, writer)
            )
            process.start()
            writer.close()
            processes.append(process)
            waiting[reader] = rank
        deadline = time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} still ran after {timeout} s"
            for reader in ready:
                rank = waiting.pop(reader)
                succeeded, payload = reader.recv()
                assert succeeded, f"rank {rank} failed:\n{payload}"
                results[rank] = torch.load(io.BytesIO(payload))
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
