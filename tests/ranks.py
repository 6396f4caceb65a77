"""Runs a function on real ranks that talk over loopback, or a command without the wait for its imports."""

import contextlib
import ctypes
import io
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import socket
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[1]
MSA_DIST = ROOT / "msa_dist/__main__.py"
# What the server imports, if the tests have imported the key.
SLOW_IMPORTS = {
    "torch": ["torch", "torch._dynamo", "pytest"],
    "tests.interpreter": ["tests.interpreter"],
    "transformers": ["transformers.models.llama.modeling_llama"],
    # With what its first engine imports.
    "deepspeed": [
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.ops.op_builder.all_ops",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "torch.utils.cpp_extension",
    ],
    "datasets": ["datasets"],
    "jsonargparse": ["jsonargparse", "docstring_parser"],
    "peft": ["peft"],
    "trl": ["trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"],
}


def _preloaded():
    if torch.cuda.is_available():  # importing DeepSpeed would start CUDA, which does not survive a fork
        return SLOW_IMPORTS["torch"]
    loaded = list(sys.modules)
    own = [name for name in loaded if name.startswith("msa_dist.")]
    return [module for name in SLOW_IMPORTS if name in loaded for module in SLOW_IMPORTS[name]] + own


def _server():
    """Its forks have made the slow imports: nearly as cheap as kept ranks, and they share no state."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    # The server gets neither arguments nor this process's path.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PRELOAD=" ".join(_preloaded()), PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()
    return context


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
    context = _server()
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


def _command_main(arguments, environment, cwd, output, namespace):
    os.environ.update(environment)
    os.chdir(cwd)
    torch.set_num_threads(1)
    if output is not None:
        with Path(output).open("w") as file:
            os.dup2(file.fileno(), 1)
    if namespace is not None:
        with Path("/var/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    multiprocessing.set_start_method(None, force=True)  # as in a new Python
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Command(psutil.Process):
    """A running command. Only the server can wait for it, so its status comes from there."""

    def __init__(self, process):
        super().__init__(process.pid)
        self._forked = process

    def poll(self):
        return self._forked.exitcode

    def wait(self, timeout=300):
        self._forked.join(timeout)
        assert self.poll() is not None, f"the command still ran after {timeout} s"
        return self.poll()


@contextlib.contextmanager
def python(*arguments, environment=(), cwd=".", output=None, namespace=None):
    """Starts `python -m MODULE ...` or `python SCRIPT ...` as a fork, and kills what is left at the end.

    `output` is a file for what it prints, and `namespace` a network namespace. Test what happens at import
    or at exit in a new Python instead.
    """
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **dict(environment)}
    settings = list(map(str, arguments)), environment, Path(cwd).resolve(), output, namespace
    process = _server().Process(target=_command_main, args=settings)
    process.start()
    command = Command(process)
    try:
        yield command
    finally:
        if command.poll() is None:
            for own in [*command.children(recursive=True), command]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    own.kill()
        process.join()


def torchrun(ranks, *options):
    """Arguments for `python`, to be followed by a script's path. Its ranks are forks too."""
    meeting = options or ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    return [*launcher, "--start-method=fork", "--run-path"]
