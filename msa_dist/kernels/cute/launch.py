"""Hands torch tensors to CuTe kernels as addresses and strides, so that no size is a compile key."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float8E4M3FN, Float16, Int32, Int64, cute
from torch import Tensor

from msa_dist.kernels.triton.access import Launch

OPTIONS = "--gpu-arch sm_90a"
DTYPES = {torch.bfloat16: BFloat16, torch.float16: Float16, torch.float8_e4m3fn: Float8E4M3FN}


def address(tensor: Tensor | None) -> Int64:
    return Int64(0 if tensor is None else tensor.data_ptr())


class Strided(NamedTuple):
    """A `[rows, heads, dim]` tensor whose rows start on multiples of 16 bytes."""

    start: Int64
    row_bytes: Int64
    head_bytes: Int64

    def address(self, row: Int32, head: Int32) -> Int64:
        return self.start + Int64(row) * self.row_bytes + Int64(head) * self.head_bytes


def strided(*tensors: Tensor) -> tuple[Strided, ...]:
    """The caller keeps the tensors alive until their kernel is queued."""
    return tuple(
        Strided(
            address(tensor),
            Int64(tensor.stride(0) * tensor.itemsize),
            Int64(tensor.stride(1) * tensor.itemsize),
        )
        for tensor in tensors
    )


class TaskList(NamedTuple):
    """A `Launch`."""

    table: Int64
    rows: Int64
    bounds: Int64
    blocks: Int64
    begin: Int32
    end: Int32
    base: Int32
    counter: Int64  # a zeroed int32 from which programs take tickets


@cache
def _compiled_kernels(device: int) -> dict[Any, Callable[..., None]]:
    return {}


def run(entry: Callable[..., None], shape: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    """Queues `entry(shape, programs, stream, arguments)` on torch's stream, compiling once a `shape`."""
    if programs == 0:
        return
    values = Int32(programs), CUstream(torch.cuda.current_stream().cuda_stream), arguments
    compiled = _compiled_kernels(torch.cuda.current_device())
    if shape not in compiled:
        compiled[shape] = cute.compile(entry, shape, *values, options=OPTIONS)
    compiled[shape](*values)


def multiprocessors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def run_tasks(entry: Callable[..., None], shape: Any, work: Launch, *arguments: Any) -> None:
    """On a persistent grid, with a `TaskList` in front of the arguments."""
    counter = work.tasks.table.new_zeros(1)
    table, rows, bounds, blocks = map(address, work.tasks)
    segments = Int32(work.begin), Int32(work.end), Int32(work.base)
    tasks = TaskList(table, rows, bounds, blocks, *segments, address(counter))
    run(entry, shape, min(work.programs, multiprocessors()), (tasks, *arguments))
