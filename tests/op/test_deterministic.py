import pytest
import torch

from msa_dist.kernels.backend import Heads, Keys, Work
from msa_dist.kernels.geometry import Documents
from tests.cases import GPU_TARGETS, TRITON_TARGETS, Case, check, run_op


@pytest.fixture(autouse=True)
def deterministic_with_many_tasks(monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.TASK_ROWS", 128)
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS, in the reference, only warns
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("target", TRITON_TARGETS)
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_results_are_still_right(target, dense):
    check(target, Case((0, 30, 130)), dense=dense, fast=True)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_runs_agree_to_the_bit(target, dense):
    case = Case((0, 3000, 3700), heads=32, kv_heads=1, dim=128, index_dim=128, block_size=128, topk=16)
    inputs = case.inputs(target)
    check(target, case, inputs, dense=dense, fast=True)
    torch.use_deterministic_algorithms(True)
    first, *others = (run_op(target, inputs, fast=True, dense=dense, **case.settings) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize("window", [None, 5, 100])
@pytest.mark.parametrize("bounds", [(0, 700), (0, 3, 3, 40, 300, 301, 700), range(0, 701, 7)])
def test_no_two_dense_tasks_of_a_launch_add_to_the_same_place(bounds, window):
    from msa_dist.kernels.triton.dense_plan import DensePlan

    rows = Documents(list(bounds), 16).in_order(torch.device("cpu"))
    plan = DensePlan(Work(rows, Heads(12, 1, 3), None, torch.zeros_like(rows.start), parts=1, window=window))
    stream = [Keys(None, None, None, 0, range(1))]

    def launches(ordered):
        for _, (tasks, programs, begin, *_) in plan.steps(stream, plan.capacity(1), ordered):
            yield tasks.table[tasks.bounds[begin, 0] :][:programs].tolist()

    for tasks in launches(ordered=True):
        queries = [(head, row) for head, _, first, edges, _ in tasks for row in range(first, first + edges)]
        blocks = [block for _, block, *_ in tasks]
        assert len(set(queries)) == len(queries)
        assert len(set(blocks)) == len(blocks)
    ordered, free = (sorted(task[:4] for tasks in launches(mode) for task in tasks) for mode in (True, False))
    assert ordered == free
