import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from msa_dist.kernels.triton import TritonBackend

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
TENSOR_MEMORY_COLUMNS = 512
KERNELS = {"select", "partial_attention", "dense_attention", "merge", "statistics", "gradients", "index_loss"}
KERNELS |= {"edge_keys", "places", "task_table", "scout", "best", "rescore", "choose"}
KERNELS |= {"decode_scores", "decode_rank", "decode_attention", "decode_merge"}
SIZES = [(128, 128), (256, 128), (24, 16), (512, 128)]  # of a head and of a block
# With the B200's own test, each architecture once at least. The other pairs are `long`.
IN_CI = {(80, 256), (89, 24), (90, 128)}
BUILDS = [
    pytest.param(arch, *sizes, marks=() if (arch, sizes[0]) in IN_CI else pytest.mark.long)
    for arch in SHARED_MEMORY_KIB
    for sizes in SIZES
    if arch != 89 or sizes[0] <= 128
]


def build(module, *arguments):
    """In another process, since this one has defined the kernels for the interpreter."""
    result = subprocess.run(
        [sys.executable, "-m", f"tests.op.{module}", *map(str, arguments)],
        env={**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": "sm_90a"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dim", "block_size"), BUILDS)
def test_every_kernel_compiles_and_fits(arch, dim, block_size, monkeypatch):
    # Triton settles a kernel's memory before ptxas runs, and nothing here reads the machine code.
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    kernels = build("compile_kernels", arch, dim, block_size)
    names = KERNELS | ({"quantize_queries", "pack_keys"} if arch >= 89 else set())
    names |= {"key_gradient"} if dim > 256 else set()
    assert {kernel["name"] for kernel in kernels} == {f"_{name}_kernel" for name in names}
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= SHARED_MEMORY_KIB[arch] * 1024, kernel
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, kernel


# Bytes a thread. A tile of 32 rows would end the backward's spill, which only a B200 can weigh.
KNOWN_SPILLS = {"_gradients_kernel": 24, "_decode_rank_kernel": 136, "_decode_attention_kernel": 8}


@pytest.mark.slow
def test_a_b200_gets_its_own_matrix_instructions_and_no_new_spill():
    kernels = build("compile_kernels", 100, 128, 128)
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_KIB[100] * 1024, kernel
        assert kernel["stack"] <= KNOWN_SPILLS.get(kernel["name"], 0), kernel
        if kernel["name"] != "_decode_attention_kernel":  # one token's heads are too few rows for them
            assert kernel["matmuls"] in ([], ["tcgen05.mma"]), kernel
    multiplying = {kernel["name"] for kernel in kernels if kernel["matmuls"]}
    assert multiplying >= {f"_{x}_kernel" for x in ("select", "partial_attention", "gradients", "index_loss")}


@pytest.mark.parametrize("dim", [256, 512])
def test_heads_too_large_for_shared_memory_are_refused(dim, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.INTERPRETED", False)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (8, 9))
    TritonBackend().check("q", mock.Mock(dtype=torch.bfloat16, shape=(4, 1, 128)))
    with pytest.raises(ValueError, match="shared memory holds at most 128"):
        TritonBackend().check("q", mock.Mock(dtype=torch.bfloat16, shape=(4, 1, dim)))
