"""Runs the real trainer as one rank of a GPU job of any size, on the CPU, and measures memory and traffic.

Every tensor is allocated as on a GPU, those of DeepSpeed and the Triton backend included, but nothing large
is computed or sent. Its pages are never touched, so a million tokens take seconds and little real memory.

    python -m tests.plan.dry_run "WORLD_SIZE[:RANK] ARGUMENTS_OF_TRAIN" ...
"""

import contextlib
import importlib
import json
import mmap
import multiprocessing
import os
import shlex
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.ranks import SLOW_IMPORTS

_MAP_NORESERVE = 0x4000
_OVERRIDES = (
    "--model.dtype=bfloat16",
    "--model.backend=triton",
    "--parallel.device=cpu",
    "--checkpoint.every=0",
    "--eval.every=0",
)
_META = torch.device("meta")


def _is_large(tensor):
    """Integer tables steer the host's code, so only the very large ones are skipped."""
    return tensor.untyped_storage().nbytes() >= (1 << 19 if tensor.is_floating_point() else 1 << 24)


def _tensors(tree):
    """Runs several times for each operation, for which torch's pytrees are too slow."""
    if isinstance(tree, list | tuple | dict):
        return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _tensors(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _on_meta(x):
    if type(x) in (list, tuple):
        return type(x)(map(_on_meta, x))
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_META)
    return x


def _zeros_like(meta):
    """Zero pages that the system hands out only when they are written."""
    size = meta.untyped_storage().nbytes()
    if not _is_large(meta):
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype).zero_()
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())


class Meter(TorchDispatchMode):
    """Counts the bytes of live tensors, and those that collectives would send round a ring."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes, self.peak, self.sent = {}, 0, 0, 0
        self.on_host = self.host_peak = 0

    def count_on_host(self, tensor):
        def change(size):
            self.on_host += size
            self.host_peak = max(self.host_peak, self.on_host)

        change(tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), change, -tensor.nbytes)

    def take_peak_gib(self, _device):
        peak, self.peak = self.peak, self.bytes
        return peak / 2**30

    def _track(self, tensor, operation):
        storage = tensor.untyped_storage()
        if id(storage) not in self.live:
            self.live[id(storage)] = storage.nbytes(), operation, tensor.shape, tensor.dtype
            weakref.finalize(storage, self._free, id(storage))
            self.bytes += storage.nbytes()
            self.peak = max(self.peak, self.bytes)

    def _free(self, key):
        self.bytes -= self.live.pop(key)[0]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if operation.namespace == "c10d":
            return self._communicate(operation, args, kwargs)
        if kwargs.get("device") == _META or any(x.is_meta for x in _tensors(args)):
            return operation(*args, **kwargs)
        result = self._compute(operation, args, kwargs)
        if not (operation.is_view or operation._schema.is_mutable):
            for tensor in _tensors(result):
                self._track(tensor, operation)
        return result

    def _compute(self, operation, args, kwargs):
        inputs = _tensors((args, kwargs))
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.inplace_view} & set(operation.tags)
        large = any(map(_is_large, inputs))
        if operation.is_view or needs_values or operation.namespace != "aten":
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            if not large:
                return operation(*args, **kwargs)
            return kwargs.get("out", args[0]) if operation._schema.returns else None
        if not large and "device" not in kwargs and not any(x.is_floating_point() for x in inputs):
            return operation(*args, **kwargs)
        meta_args, meta_kwargs = _on_meta(args), {name: _on_meta(x) for name, x in kwargs.items()}
        shapes = operation(*meta_args, **meta_kwargs | ({"device": _META} if "device" in kwargs else {}))
        if large or any(map(_is_large, _tensors(shapes))) or "empty" in operation.__name__:
            return tree_map_only(torch.Tensor, _zeros_like, shapes)
        return operation(*args, **kwargs)

    def _communicate(self, operation, args, kwargs):
        group = next(x for x in args if isinstance(x, torch.ScriptObject))
        ranks, name = dist.ProcessGroup.unbox(group).size(), operation.__name__
        whole = max((sum(x.nbytes for x in _tensors(argument)) for argument in args), default=0)
        if "send" in name:
            self.sent += whole
        elif any(kind in name for kind in ("gather", "reduce", "alltoall")):
            self.sent += whole * (ranks - 1) / ranks * (2 if "allreduce" in name else 1)
        if any(x.untyped_storage().nbytes() >= 1 << 19 for x in _tensors(args)):
            args = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), args)
            if "alltoall_base" in name:
                args = (*args[:3], [], [], *args[5:])
        return operation(*args, **kwargs)


def _runs_kernels(_):
    """`convert` probes a model on a thread of its own, and there needs the right values."""
    return threading.current_thread() is threading.main_thread()


def _as_on_a_gpu(meter):
    from deepspeed.module_inject import auto_ep_layer
    from triton.runtime.interpreter import InterpretedFunction

    from msa_dist.kernels.triton import TritonBackend, sparse_plan
    from tests.op.plans import edge_bounds

    def select(backend, index_q, queries, *args, select=TritonBackend.select, **kwargs):
        """The worst case for a ring: a rank wants every earlier block."""
        indices = select(backend, index_q, queries, *args, **kwargs)
        with torch.utils._python_dispatch._disable_current_modes():
            if not _is_large(indices):
                indices.random_().remainder_((queries.own_block - queries.first_block + 1)[:, None, None])
        return indices

    def make_tasks(work, indices, cuts, make_tasks=sparse_plan.make_tasks):
        """A ring's host reads from the skipped kernels how many edges each segment has."""
        tasks, places = make_tasks(work, indices, cuts)
        with torch.utils._python_dispatch._disable_current_modes():
            tasks.bounds.zero_()
            if work.parts > 1 and not _is_large(indices):
                edges = torch.tensor(edge_bounds(work, indices, cuts))
                tasks.bounds[:] = torch.stack([edges // cuts.task_edges, edges], dim=1)
        return tasks, places

    def even_plan(chosen, experts, ranks, own, *_):
        counts = torch.full((ranks, own), chosen.numel() // experts, dtype=torch.int32)
        return auto_ep_layer.SplitPlan(*[[chosen.numel() // ranks] * ranks] * 2, counts)

    def nothing(*args, **kwargs):
        """Unlike a mock, this keeps no argument alive."""

    def on_host(size, _device):
        with torch.utils._python_dispatch._disable_current_modes():
            buffer = _zeros_like(torch.empty(size, dtype=torch.uint8, device=_META))
        meter.count_on_host(buffer)
        return buffer

    return [
        mock.patch.object(InterpretedFunction, "run", nothing),
        mock.patch.object(TritonBackend, "check", nothing),
        mock.patch.object(TritonBackend, "select", select),
        mock.patch.object(sparse_plan, "make_tasks", make_tasks),
        mock.patch.multiple(auto_ep_layer, compute_split_plan=even_plan),
        mock.patch.object(dist.ProcessGroup, "set_timeout", nothing),
        mock.patch("msa_dist.memory.storage._host_buffer", on_host),
        *(
            mock.patch(f"msa_dist.nn.{name}.runs_kernels", _runs_kernels)
            for name in ("experts", "fused", "loss")
        ),
        mock.patch("msa_dist.nn.loss._add_product", nothing),
        mock.patch("msa_dist.nn.linear.in_dispatch_mode", nothing),
        mock.patch("msa_dist.train.trainer.peak_memory_gib", meter.take_peak_gib),
    ]


def _as_given(recipe):
    from msa_dist.train.trainer import Trainer

    recipe.chosen.left_out.clear()
    return Trainer(recipe)


def _as_planned(recipe, world_size):
    """The trainer finds GPUs of the kind that the recipe's name ends in, or H100s."""
    from msa_dist.plan import hardware, placement
    from msa_dist.train import memory, preparation, trainer

    gpu = hardware.GPUS.get(Path(recipe.files[0]).stem[-4:].upper(), hardware.GPUS["H100"])
    network = hardware.Network(min(8, world_size), gpu.nvlink)
    cluster = hardware.Cluster(gpu, world_size // network.node_size, network, host_memory=128 * 2**30)
    preparation.Placer = lambda family, *_: placement.Placer(
        family, cluster, torch.device("cuda"), torch.bfloat16
    )
    memory.host_memory = lambda: gpu.memory * network.node_size  # by which a budget goes on the CPU
    return trainer.Trainer(recipe)


def dry_run(world_size, rank, arguments, meter):
    """Writes the usual metrics to the recipe's output_dir, with sent_bytes.txt and host_bytes.txt."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(min(8, world_size)))
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    from msa_dist.cluster import startup
    from msa_dist.recipe.parsing import parse_recipe
    from msa_dist.train import trainer

    recipe = parse_recipe([*arguments, *_OVERRIDES])
    run = _as_planned(recipe, world_size) if arguments[0] == "--config" else _as_given(recipe)
    startup.start_ranks(run.device)
    trainer.start_deepspeed()
    from deepspeed.runtime.pipe.engine import PipelineEngine

    Path(recipe.output_dir).mkdir(parents=True, exist_ok=True)
    Path(recipe.output_dir, "stored.json").write_text(json.dumps(run.recipe.stored()))
    step, run_phase, hidden_shape = trainer.Engine.step, trainer.Trainer._run_phase, []

    def reported_phase(run, phase):
        run.reporter = run.reporter or run._start_reporting()
        return run_phase(run, phase)

    def receiving_buffer(engine, _stage):
        """No other stage is there to send the shape."""
        return engine._allocate_or_extend_buffers(0, hidden_shape, torch.bfloat16)

    def counted_step(engine, shards, **kwargs):
        meter.sent, hidden_shape[:] = 0, [*shards[0].inputs["input_ids"].shape, run.config.hidden_size]
        results = step(engine, shards, **kwargs)
        Path(recipe.output_dir, "sent_bytes.txt").write_text(str(meter.sent))
        Path(recipe.output_dir, "host_bytes.txt").write_text(str(meter.host_peak))
        return results

    with contextlib.ExitStack() as stack:
        for patch in (
            *_as_on_a_gpu(meter),
            mock.patch.object(trainer.Engine, "step", counted_step),
            mock.patch.object(trainer.Trainer, "_run_phase", reported_phase),
            mock.patch.object(PipelineEngine, "_recv_tensor_meta", receiving_buffer),
            meter,
        ):
            stack.enter_context(patch)
        run.run()


def main():
    """Each run gets a process of its own, forked after the slow imports."""
    os.environ.update(TRITON_INTERPRET="1", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    slow = (*SLOW_IMPORTS["deepspeed"], *SLOW_IMPORTS["transformers"], "msa_dist.train.trainer")
    os.environ["PRELOAD"] = " ".join(slow)
    importlib.import_module("tests.preload")
    for ranks, *arguments in map(shlex.split, sys.argv[1:]):
        world_size, _, rank = ranks.partition(":")
        process = multiprocessing.get_context("fork").Process(
            target=dry_run, args=(int(world_size), int(rank or 0), arguments, Meter())
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"failed: {arguments}")


if __name__ == "__main__":
    main()
