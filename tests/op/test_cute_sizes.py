"""Which sizes go to the Hopper kernels, and what the shared suite's cases are too small to show of them."""

from dataclasses import replace

import pytest
import torch

from msa_dist import select_blocks
from msa_dist.kernels.backend import Heads, IndexGrads, IndexLoss, Work
from msa_dist.kernels.geometry import Documents
from msa_dist.reference import reference_select
from tests.cases import CUTE, GPU, GPU_TARGETS, OTHER_CUTE_SIZES, Case, check, hopper, run_op
from tests.op.test_compilation import SHARED_MEMORY_KIB, build
from tests.op.test_package import run_python
from tests.op.test_selection import whole_numbers

other_sizes = pytest.mark.parametrize("target", OTHER_CUTE_SIZES)
sparse_and_dense = pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
STAGES = {"select", "forward", "backward", "index_loss"}


def stages_in_cute(named, dim=128, index_dim=128, topk=16, group=4, block_size=128):
    from msa_dist.kernels.cute import CuteBackend

    backend, rows = CuteBackend(strict=named), Documents([0, 1], block_size).in_order(torch.device("cpu"))
    work = Work(rows, Heads(group, 1, 1), torch.zeros(1, 1, topk), rows.start, parts=1)
    index = torch.zeros(1, 1, index_dim, dtype=torch.bfloat16)
    kernels = (
        backend.select_kernel(block_size, index_dim, topk),
        *backend.attention_kernels(work, torch.zeros(1, group, dim)),
        backend.index_kernel(work, IndexLoss(index, index, rows, 1.0, None, IndexGrads(index, index, index))),
    )
    return {kernel.run.__module__.removeprefix("msa_dist.kernels.cute.") for kernel in kernels} & STAGES


@pytest.mark.parametrize(
    "sizes", [{}, {"dim": 64}, {"dim": 256}, {"index_dim": 32}, {"index_dim": 256}, {"topk": 64}], ids=str
)
def test_auto_takes_the_hopper_kernels_wherever_they_fit(sizes):
    assert stages_in_cute(named=True, **sizes) == stages_in_cute(named=False, **sizes) == STAGES


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dim": 32}, "the head size is 32.*needs 64 or 128 or 256"),
        ({"index_dim": 96}, "the index head size is 96"),
        ({"group": 2}, "query heads for each index head is 2.*needs 3 to 64"),
        ({"block_size": 64}, "block_size is 64.*needs 128"),
    ],
)
def test_other_sizes_are_refused_by_name_and_left_to_triton_by_auto(sizes, message):
    with pytest.raises(ValueError, match=f"{message}.*backend='auto'"):
        stages_in_cute(named=True, **sizes)
    assert stages_in_cute(named=False, **sizes) < STAGES


@pytest.mark.slow
def test_the_coverage_needs_no_compiler():
    assert run_python("""
import sys
sys.modules.update(cutlass=None, triton=None)
from msa_dist.kernels.cute_coverage import cute_objection
print(cute_objection(head_dim=128))
""") == ["None"]


@pytest.mark.slow
@pytest.mark.parametrize("dim", [32, 128, *(pytest.param(dim, marks=pytest.mark.long) for dim in (64, 256))])
def test_every_size_compiles_and_fits(dim):
    kernels = build("compile_cute", dim)
    expected = {32: {"select", "index_loss"}, 256: STAGES}.get(dim, {*STAGES, "shared_forward"})
    assert {kernel["name"] for kernel in kernels} == expected
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_KIB[90] * 1024, kernel
        # A warp group that asks for more registers than its program was given waits for ever.
        assert kernel["spare_registers"] >= 0, kernel
        # Short of registers, ptxas waits after every product.
        assert kernel["added_waits"] <= 0, kernel


@pytest.mark.slow
def test_a_kernel_is_compiled_once_for_all_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert [build("compile_cute", "count") for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("target", [*GPU_TARGETS, *OTHER_CUTE_SIZES])
@pytest.mark.parametrize(("topk", "local_blocks", "fp8"), [(17, 1, False), (32, 3, True), (64, 1, False)])
def test_a_long_selection_from_many_more_blocks(target, topk, local_blocks, fp8):
    case = target.fit(Case((0, 300, 13_000), index_dim=128, block_size=128, topk=topk))
    index = [x.clamp(-15, 15) for x in whole_numbers(case, target)]
    options = {"local_blocks": local_blocks, **case.settings}
    got = select_blocks(*index, fp8=fp8, backend=target.backend, **options).indices
    assert torch.equal(got, reference_select(*index, **options))


@pytest.mark.parametrize("target", [*GPU_TARGETS, *OTHER_CUTE_SIZES])
def test_fp8_ranks_blocks_whose_scores_are_all_negative(target):
    case = target.fit(Case((0, 6_000), index_dim=128, block_size=128, topk=4))
    index_q, index_k = (x.clamp(-15, 15) for x in whole_numbers(case, target))
    # The first queries see only negative scores, and the later ones blocks of both kinds.
    index_q[:5_000], index_k[:3_000] = -index_q[:5_000].abs(), index_k[:3_000].abs()
    got = select_blocks(index_q, index_k, fp8=True, backend=target.backend, **case.settings).indices
    assert torch.equal(got, reference_select(index_q, index_k, **case.settings))


@other_sizes
@sparse_and_dense
def test_long_tasks_and_many_launches(target, dense, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.SCRATCH_BYTES", 1 << 24)
    case = Case((0, 3000, 3300), heads=32, kv_heads=8, index_heads=8, block_size=128, topk=16)
    check(target, case, dense=dense, fast=True)


@other_sizes
@sparse_and_dense
def test_deterministic_runs_agree_to_the_bit(target, dense, monkeypatch, request):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.TASK_ROWS", 512)
    case = target.fit(Case((0, 3000, 3700), heads=8, block_size=128, topk=16))
    inputs = case.inputs(target)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    first, *others = (run_op(target, inputs, fast=True, dense=dense, **case.settings) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize(
    ("target", "heads", "dim"),
    [(GPU._replace(backend="auto"), 72, 128), (GPU, 40, 256), (CUTE, 40, 256)],
)
def test_a_teacher_of_several_terms(target, heads, dim):
    case = Case((0, 400), index_heads=1, index_dim=128, block_size=128, topk=2)
    check(target._replace(dim=dim), replace(case, heads=heads, dim=dim), fast=True)
