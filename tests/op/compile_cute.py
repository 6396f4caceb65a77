"""Compiles every CuTe kernel that a step launches, with no GPU.

python -m tests.op.compile_cute SIZE    # prints the needs of each variant for heads of this size
python -m tests.op.compile_cute count   # prints how many of two kernels the cache lacked
"""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import triton
from cutlass import cute
from cutlass.base_dsl.typing import get_c_pointers

from msa_dist.kernels.backend import SelectionRule
from msa_dist.kernels.cute import CuteBackend, launch
from msa_dist.kernels.geometry import Documents
from msa_dist.kernels.triton import TritonBackend, query_sums, shared_tiles
from tests.op.compile_kernels import AbsentGpu, step


def assert_packed_as_the_dsl_would(arguments):
    forms = launch._Packed(arguments), launch._typed(arguments)
    ours, theirs = ([ctypes.string_at(pointer, 4) for pointer in get_c_pointers(form)] for form in forms)
    assert ours == theirs


class IndexerOnly(CuteBackend):
    """For a size that only index heads may have."""

    attention_kernels = TritonBackend.attention_kernels


def name_of(shape):
    return type(shape).__module__.rpartition(".")[2]


def needs(kernel, shape, arguments):
    with TemporaryDirectory() as folder:
        keep, compile_ = f" --keep-ptx --keep-cubin --dump-dir {folder}", cute.compile
        with mock.patch.object(
            cute, "compile", lambda *args, options: compile_(*args, options=options + keep)
        ):
            launch.compile_kernel(kernel, shape, arguments)
        (ptx,), (cubin,) = (Path(folder).glob(f"*.{kind}") for kind in ("ptx", "cubin"))
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
        ptx, sass = ptx.read_text(), subprocess.check_output(dump, text=True)
    readers = shape.readers
    loader, reader = (int(re.search(rf"setmaxnreg\.{way}\S+\s+(\d+)", ptx)[1]) for way in ("dec", "inc"))
    return {
        "name": name_of(shape),
        "shape": repr(shape),
        "shared": shape.shared_bytes,
        "spare_registers": int(re.search(r"REG:(\d+)", sass)[1]) * (1 + readers) - loader - readers * reader,
        "added_waits": sass.count("WARPGROUP.DEPBAR") - ptx.count("wgmma.wait_group"),
    }


def compile_instead_of_launching():
    compiled = {}

    def build(kernel, shape, programs, arguments):
        if shape not in compiled:
            compiled[shape] = needs(kernel, shape, arguments)
            assert_packed_as_the_dsl_would(arguments)

    triton.runtime.driver.set_active(AbsentGpu(90))
    # The Triton kernels that only this backend launches are compiled too.
    own, run = (query_sums.__name__, shared_tiles.__name__), triton.JITFunction.run
    triton.JITFunction.run = lambda kernel, *args, warmup, **options: (
        run(kernel, *args, warmup=True, **options) if kernel.fn.__module__ in own else None
    )
    launch.run, launch.multiprocessors = build, lambda device: 1
    return compiled


def steps(dim):
    kernels = (IndexerOnly if dim == 32 else CuteBackend)(strict=True)
    for group, dense, ordered in ((16, False, False), (16, True, False), (7, False, True)):
        torch.use_deterministic_algorithms(ordered)
        step(kernels, dim, 128, dense, parts=1, group=group)
    torch.use_deterministic_algorithms(False)
    step(kernels, dim, 128, True, parts=1, window=100)


def long_selections(dim):
    rows = Documents([0, 256], 128).in_order(torch.device("cpu"))
    index = torch.zeros(256, 1, dim, dtype=torch.bfloat16)
    for topk, fp8 in ((32, True), (64, False)):
        CuteBackend(strict=True).select(index, rows, index, rows, SelectionRule(topk, fp8=fp8))


if __name__ == "__main__":
    compiled = compile_instead_of_launching()
    if sys.argv[1] == "count":
        launch.run = lambda kernel, shape, _, arguments: launch.object_file(kernel, shape, arguments)
        with mock.patch.object(launch, "compile_kernel", wraps=launch.compile_kernel) as compiler:
            long_selections(64)
        print(compiler.call_count)
        sys.exit()
    steps(int(sys.argv[1]))
    long_selections(int(sys.argv[1]))
    print(json.dumps(list(compiled.values())))
