"""Compiles every kernel that a step launches for one architecture, with no GPU, and prints its needs.

python -m tests.op.compile_kernels ARCH HEAD_SIZE BLOCK_SIZE
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from msa_dist.kernels import torch as blockwise
from msa_dist.kernels.backend import (
    CachedTokens,
    Heads,
    IndexGrads,
    IndexLoss,
    KeyGrads,
    Keys,
    SelectionRule,
    Upstream,
    Work,
)
from msa_dist.kernels.geometry import Documents
from msa_dist.kernels.triton import TritonBackend, sparse_plan, tuning
from msa_dist.op.arguments import MAX_INDEX_DIM
from tests.op.plans import edge_bounds


class AbsentGpu:
    def __init__(self, arch):
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(arch):
    compiled, launch = {}, triton.JITFunction.run

    def build(kernel, *args, grid, warmup, **options):
        binary = launch(kernel, *args, grid=grid, warmup=True, **options)
        compiled[binary.hash] = binary

    def make_tasks(work, indices, cuts, make_tasks=sparse_plan.make_tasks):
        """A ring's host sizes its scratch by what the kernels would have written."""
        tasks, places = make_tasks(work, indices, cuts)
        tasks.bounds[:] = torch.tensor(edge_bounds(work, indices, cuts))[:, None]
        return tasks, places

    triton.runtime.driver.set_active(AbsentGpu(arch))
    triton.JITFunction.run, sparse_plan.make_tasks = build, make_tasks
    return compiled


def step(kernels, dim, block_size, dense, parts, group=16, window=None):
    tokens, heads = 2 * block_size, Heads(group, 1, 1)
    rows = Documents([0, tokens], block_size).in_order(torch.device("cpu"))
    q, k = (torch.zeros(tokens, count, dim, dtype=torch.bfloat16) for count in (group, 1))
    index_k = k[..., :MAX_INDEX_DIM].contiguous()
    for fp8 in {False, tuning.architecture() >= 89}:
        kernels.select(index_k, rows, index_k, rows, SelectionRule(16, fp8=fp8))
    indices = None if dense else blockwise.select(index_k, rows, index_k, rows, SelectionRule(16))
    plan = kernels.plan(Work(rows, heads, indices, torch.zeros(2, dtype=torch.int64), parts, window))
    start, grad = rows.start_per_head(1), k.float()
    stream = [Keys(k, k, start, 0, range(1), KeyGrads(grad, grad, start))]
    out, lse = kernels.forward(plan, q, stream, 1.0)
    if window is not None:
        kernels.backward(plan, q, lse, stream, 1.0, Upstream(out, out), None)
        return
    grads = IndexGrads(grad.sum(), index_k.to(kernels.index_grad_dtype(plan, q.dtype)), index_k.float())
    index = IndexLoss(index_k, index_k, rows, 1.0, grad.sum(), grads)
    kernels.backward(plan, q, lse, stream, 1.0, Upstream(out, out), index)
    kernels.backward(
        plan, q, lse, stream, 1.0, None, IndexLoss(index_k, index_k, rows, 1.0, grad.sum(), None)
    )


def select_among_candidates(kernels, dim, block_size, blocks):
    rows = Documents([0, 5, blocks * block_size], block_size).in_order(torch.device("cpu"))
    k = torch.zeros(rows.rows, 1, min(dim, MAX_INDEX_DIM), dtype=torch.bfloat16)
    for fp8 in {False, tuning.architecture() >= 89}:
        kernels.select(k, rows, k, rows, SelectionRule(16, fp8=fp8, candidates=16))


def decoding_step(kernels, dim, block_size, padded, new=1, length=300):
    """A padded batch goes with a float32 cache, as autocast leaves it, since both need more shared memory."""
    real = torch.arange(length)[None] >= padded
    tokens, q = CachedTokens.of(real, new, block_size), torch.zeros(1, new, 32, dim, dtype=torch.bfloat16)
    k = torch.zeros(1, 2, length, dim, dtype=torch.float32 if padded else q.dtype).transpose(1, 2)
    for fp8 in {False, tuning.architecture() >= 89}:
        indices = kernels.decode_select(
            q[:, :, :2, :MAX_INDEX_DIM], k[..., :MAX_INDEX_DIM], tokens, SelectionRule(16, fp8=fp8)
        )
    for chosen in (indices, None):
        kernels.decode_attend(q, k, k, chosen, tokens, 1.0, q[0, 0, :, 0] if padded else None)


def stack_bytes(cubin):
    """Where spilled registers go."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


if __name__ == "__main__":
    arch, dim, block_size = map(int, sys.argv[1:])
    compiled = compile_instead_of_launching(arch)
    for dense in (False, True):
        for parts in (1, 2):
            torch.use_deterministic_algorithms(parts == 2)
            step(TritonBackend(), dim, block_size, dense, parts)
    step(TritonBackend(), dim, block_size, True, 1, window=16)
    select_among_candidates(TritonBackend(), dim, block_size, 20)
    for padded in (False, True):
        decoding_step(TritonBackend(), dim, block_size, padded)
    before = len(compiled)
    for new, length in ((1, 2), (16, 4096), (3, 4097)):
        decoding_step(TritonBackend(), dim, block_size, False, new, length)
    step(TritonBackend(), dim, block_size, True, 1, window=1)
    select_among_candidates(TritonBackend(), dim, block_size, 49)
    assert len(compiled) == before, "a new length compiled a kernel again"
    needs = [
        {
            "name": binary.name,
            "shared": binary.metadata.shared,
            "tensor_memory": getattr(binary.metadata, "tmem_size", 0) or 0,
            "cubin": len(binary.asm["cubin"]),
            "matmuls": sorted(set(re.findall(r"tcgen05\.mma|wgmma|mma\.sync", binary.asm["ptx"]))),
            "stack": stack_bytes(binary.asm["cubin"]),
        }
        for binary in compiled.values()
    ]
    print(json.dumps(needs))
