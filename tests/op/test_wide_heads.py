"""Heads of more than 256, which the Triton kernels take a slice at a time."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from msa_dist import ContextParallel
from msa_dist.kernels.backend import Heads
from msa_dist.kernels.tile_store import Tiles
from msa_dist.tune.bench import Bench
from msa_dist.tune.step import Shape
from tests.cases import (
    GPU,
    INTERPRETER,
    MODES,
    TORCH,
    Case,
    assert_same,
    check,
    interpreted,
    large,
    run_op,
    run_reference,
    run_sharded,
)
from tests.op import test_decode
from tests.ranks import run_ranks

on_triton = pytest.mark.parametrize(
    "target",
    [
        pytest.param(INTERPRETER, id="interpreter", marks=interpreted),
        pytest.param(GPU._replace(backend="auto"), id="auto", marks=pytest.mark.gpu),
    ],
)
# One KV head of Gemma 4's global layers. The last slice and the last tile of heads are ragged in the other.
GEMMA = Case((0, 300, 2700), heads=8, index_heads=1, dim=512, index_dim=256, block_size=128, topk=16)
RAGGED = Case((0, 5, 5, 60), heads=6, kv_heads=2, dim=264, topk=2, exact_scores=True)


def case_for(target):
    return GEMMA if target.device == "cuda" else RAGGED


@on_triton
@pytest.mark.parametrize(
    "mode",
    [{"sinks": True}, large({"dense": True, "fast": True}), large(MODES["window"])],
    ids=["sparse", "dense", "window"],
)
def test_results_are_the_references(target, mode, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.SCRATCH_BYTES", 1)  # many launches and merges
    check(target, case_for(target), **mode)


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(TORCH, id="torch"),
        pytest.param(INTERPRETER._replace(dtype=torch.float16), id="interpreter", marks=interpreted),
    ],
)
@pytest.mark.slow_to_interpret
def test_gemmas_shape_without_a_gpu(target, dense):
    check(target, replace(GEMMA, bounds=(0, 270), topk=2), dense=dense, fast=True)


@on_triton
@pytest.mark.slow_to_interpret
def test_deterministic_runs_agree_to_the_bit(target, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.TASK_ROWS", 128)
    case = case_for(target)
    inputs = case.inputs(target)
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS, in the reference, only warns
        for dense in (False, True):
            check(target, case, inputs, dense=dense, fast=True)
            first, second = (run_op(target, inputs, fast=True, dense=dense, **case.settings) for _ in "ab")
            assert all(torch.equal(first[name], second[name]) for name in first)
    finally:
        torch.use_deterministic_algorithms(False)


@on_triton
@pytest.mark.slow_to_interpret
def test_decoding(target):
    case = replace(case_for(target), bounds=(0, 5 * case_for(target).block_size + 1), topk=4)
    for dense in (False, True):
        test_decode.check(target, case, 3, ((), ((0, 37),)), dense)


def check_sharded():
    inputs = RAGGED.inputs(INTERPRETER)
    for mode in (MODES["fast"], MODES["dense"]):
        expected = run_reference(RAGGED, inputs, **mode)
        for strategy in ("allgather", "ring", "heads"):
            got = run_sharded(RAGGED, inputs, ContextParallel(strategy=strategy), target=INTERPRETER, **mode)
            assert_same(got, expected, (strategy, mode, dist.get_rank()))


@pytest.mark.slow
@pytest.mark.long
@interpreted
def test_every_strategy():
    run_ranks(2, check_sharded)


@pytest.mark.slow
@pytest.mark.long
@interpreted
def test_the_tuner_checks_them_in_every_mode_and_may_split_a_blocks_keys(monkeypatch):
    monkeypatch.setattr(Bench, "device", torch.device("cpu"))
    bench = Bench(Shape(Heads(2, 1, 1), 1, 264, 16, 32, 2), 8)
    assert "key_gradient block_size=32 dim=264" in {
        name for mode in bench.modes() for name in bench.check({}, mode)
    }
    for mode in ("sparse", "dense"):
        bench.check({"backward block_size=32 dim=264": Tiles(32, 16, 4, 1)}, mode)
