"""Hands torch tensors to CuTe kernels as addresses and strides, so that no size is a compile key.

A kernel's arguments are nested tuples. It sees ints and the addresses of tensors as Int64, and floats as
Float32. None is no argument.
"""

import ctypes
import hashlib
import platform
import struct
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float8E4M3FN, Float16, Float32, Int32, Int64, cute
from torch import Tensor
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from msa_dist.kernels.cute.ptx import WARP_GROUP
from msa_dist.kernels.triton.access import Launch

DTYPES = {
    torch.float32: Float32,
    torch.bfloat16: BFloat16,
    torch.float16: Float16,
    torch.float8_e4m3fn: Float8E4M3FN,
}
_loaded: dict[Any, Callable[..., None]] = {}


def or_null(tensor: Tensor | None) -> Tensor | int:
    return 0 if tensor is None else tensor


class Strided(NamedTuple):
    """A `[rows, heads, dim]` tensor whose rows start on multiples of 16 bytes."""

    start: Int64
    row_bytes: Int64
    head_bytes: Int64

    def address(self, row: Int32, head: Int32) -> Int64:
        return self.start + Int64(row) * self.row_bytes + Int64(head) * self.head_bytes


def strided(*tensors: Tensor) -> tuple[Strided, ...]:
    return tuple(Strided(x, x.stride(0) * x.itemsize, x.stride(1) * x.itemsize) for x in tensors)


class TaskList(NamedTuple):
    """A `Launch`."""

    table: Int64
    rows: Int64
    blocks: Int64
    begin: Int64  # these three are the addresses of the segments' bounds
    end: Int64
    base: Int64
    counter: Int64  # a zeroed int32 for each of `Shape.splits`, from which programs take tickets


def _typed(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_typed, value))
    if isinstance(value, Tensor):
        return Int64(value.data_ptr())
    return value if value is None else Float32(value) if isinstance(value, float) else Int64(value)


def _flatten(values: tuple[Any, ...], into: list[int]) -> list[int]:
    """A float becomes the bits of its float32."""
    for value in values:
        if isinstance(value, int):
            into.append(value)
        elif isinstance(value, tuple):
            _flatten(value, into)
        elif isinstance(value, Tensor):
            into.append(value.data_ptr())
        elif value is not None:
            into += struct.unpack("i", struct.pack("f", value))
    return into


class _Packed:
    """The arguments, 8 bytes each. The DSL's own conversion takes longer than a short sequence's kernel."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._words = array("q", _flatten(arguments, []))

    def __c_pointers__(self) -> list[ctypes.c_void_p]:
        start, count = self._words.buffer_info()
        return list(map(ctypes.c_void_p, range(start, start + 8 * count, 8)))


@cute.jit
def _entry(kernel: Constexpr, shape: Constexpr, programs: Int32, stream: CUstream, arguments: tuple) -> None:
    """A program is one loading warp group and `shape.readers` computing ones, alone on its multiprocessor."""
    block = ((1 + shape.readers) * WARP_GROUP, 1, 1)
    kernel(shape, *arguments).launch(
        grid=(programs, 1, 1), block=block, smem=shape.shared_bytes, stream=stream, min_blocks_per_mp=1
    )


def compile_kernel(kernel: Any, shape: Any, arguments: tuple[Any, ...]) -> Any:
    examples = Int32(1), CUstream(0), _typed(arguments)
    return cute.compile(_entry, kernel, shape, *examples, options="--gpu-arch sm_90a")


@cache
def _sources_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


def object_file(kernel: Any, shape: Any, arguments: tuple[Any, ...]) -> str:
    """Compiles once for all processes, into Triton's cache. The DSL's own would trace the kernel again."""
    key = repr((_sources_digest(), cutlass.__version__, platform.machine(), type(shape), shape))
    folder = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if (path := folder.get_file("kernel.o")) is not None:
        return path
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=False):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # the dump looks for its symbols in the process
    return folder.put(compile_kernel(kernel, shape, arguments).dump_to_object("kernel"), "kernel.o")


def run(kernel: Any, shape: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    """Queues `kernel(shape, *arguments)` on torch's stream."""
    if programs == 0:
        return
    if shape not in _loaded:
        _loaded[shape] = cute.runtime.load_module(object_file(kernel, shape, arguments))["kernel"]
    stream = CUstream(driver.active.get_current_stream(torch.cuda.current_device()))  # torch's is slow
    _loaded[shape](Int32(programs), stream, _Packed(arguments))


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def run_tasks(kernel: Any, shape: Any, work: Launch, *arguments: Any) -> None:
    """On a persistent grid, with a `TaskList` in front of the arguments."""
    counter = work.tasks.table.new_zeros(shape.splits)
    table, rows, bounds, blocks = work.tasks
    begin, end, base = (bounds.data_ptr() + 8 * segment for segment in (work.begin, work.end, work.base))
    tasks = TaskList(table, rows, blocks, begin, end, base, counter)
    at_once = min(work.programs, multiprocessors(counter.device) // shape.splits)
    run(kernel, shape, at_once * shape.splits, (tasks, *arguments))
