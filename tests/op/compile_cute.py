"""Compiles every CuTe kernel that a step launches, with no GPU, and prints their names.

python -m tests.op.compile_cute
"""

import ctypes
import json

import torch
import triton
from cutlass.base_dsl.typing import get_c_pointers

from msa_dist.kernels.cute import CuteBackend, launch
from tests.op.compile_kernels import AbsentGpu, step


def assert_packed_as_the_dsl_would(arguments):
    forms = launch._Packed(arguments), launch._typed(arguments)
    ours, theirs = ([ctypes.string_at(pointer, 4) for pointer in get_c_pointers(form)] for form in forms)
    assert ours == theirs


def compile_instead_of_launching():
    compiled = {}

    def build(entry, shape, programs, arguments):
        if shape not in compiled:
            compiled[shape] = launch.compile_kernel(entry, shape, arguments)
            assert_packed_as_the_dsl_would(arguments)

    triton.runtime.driver.set_active(AbsentGpu(90))
    triton.JITFunction.run = lambda *args, **options: None
    launch.run, launch.multiprocessors = build, lambda device: 1
    return compiled


if __name__ == "__main__":
    compiled = compile_instead_of_launching()
    for group, dense, ordered in ((16, False, False), (16, True, False), (7, False, True)):
        torch.use_deterministic_algorithms(ordered)
        step(CuteBackend(strict=True), 128, 128, dense, parts=1, group=group)
    print(json.dumps([type(shape).__module__.rpartition(".")[2] for shape in compiled]))
