"""Every way to spread a step over ranks gives one process's update."""

import itertools

import pytest

from tests.ranks import run_ranks
from tests.train.runs import PlainRun, assert_same_metrics, options, read_metrics, run_each

RANKS = 4
BATCH = {"train.batch_size": 8}
FROZEN_WARMUP = {
    "warmup.freeze_backbone": True,
    "warmup.seq_len": 40,
    "train.weight_decay": 0.1,
    "train.clip": 0.5,
}


def spread(zero, cp, accumulation, pipeline=1):
    groups = RANKS // (cp * pipeline)
    return {
        "parallel.zero_stage": zero,
        "parallel.cp": cp,
        "parallel.pipeline": pipeline,
        "train.micro_batch_size": BATCH["train.batch_size"] // (groups * accumulation),
    }


def check(inputs, folder, common, cases, ranks=RANKS):
    runs = [options(inputs, folder / name, common | changes) for name, changes in cases.items()]
    plain = PlainRun(options(inputs, folder / "plain", common))
    run_ranks(ranks, run_each, runs, timeout=800)
    for name in cases:
        try:
            assert_same_metrics(folder / name, plain.metrics)
            plain.assert_same_updates(folder / name)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def test_each_zero_stage(inputs, tmp_path):
    memory = {"memory.recompute": True, "memory.mlp_tiles": 2}
    cases = {
        "zero0-cp4-ring": spread(0, 4, 1) | {"parallel.strategy": "ring"},
        "zero1-cp1": spread(1, 1, 2),
        "zero2-cp2-offload": spread(2, 2, 4) | {"parallel.offload_optimizer": True},
        "zero3-cp2-recompute": spread(3, 2, 2) | memory,
    }
    check(inputs, tmp_path, BATCH, cases)


@pytest.mark.slow
@pytest.mark.parametrize("zero", range(4))
def test_full_matrix(inputs, tmp_path, zero):
    shapes = itertools.product([1, 2, 4], [1, 2])
    cases = {f"cp{cp}-accumulation{count}": spread(zero, cp, count) for cp, count in shapes}
    cases["cp2-accumulation4"] = spread(zero, 2, 4)
    if zero:
        cases["offload"] = spread(zero, 2, 2) | {"parallel.offload_optimizer": True}
    check(inputs, tmp_path, BATCH, cases)


@pytest.mark.slow
def test_every_strategy_and_order(inputs, tmp_path):
    cases = {
        "heads": spread(1, 2, 2) | {"parallel.strategy": "heads", "parallel.order": "contiguous"},
        "hybrid": spread(2, 4, 1) | {"parallel.strategy": "ring", "parallel.head_degree": 2, "warmup.cp": 1},
        "auto": spread(3, 4, 2) | {"parallel.strategy": "auto", "parallel.order": "zigzag"},
    }
    check(inputs, tmp_path, BATCH, cases)


def test_pipeline_with_context_parallelism(inputs, tmp_path):
    check(inputs, tmp_path, BATCH, {"pipeline2-cp2": spread(1, 2, 4, pipeline=2)})


@pytest.mark.slow
def test_pipeline_through_a_frozen_warmup(inputs, tmp_path):
    cases = {"pipeline2": spread(1, 2, 2, pipeline=2) | {"warmup.cp": 1, "memory.recompute": True}}
    check(inputs, tmp_path, BATCH | FROZEN_WARMUP, cases)


@pytest.mark.parametrize("stages", [(0, 3), pytest.param((1, 2), marks=pytest.mark.slow)])
def test_frozen_warmup_at_another_length_and_degree(inputs, tmp_path, stages):
    """Three sequences on two groups in the warm-up, so that one rank has no data in the last micro-batch."""
    phases = {"train.micro_batch_size": 1, "warmup.cp": 1, "parallel.cp": 2}
    cases = {f"zero{zero}": phases | {"parallel.zero_stage": zero} for zero in stages}
    check(inputs, tmp_path, FROZEN_WARMUP | {"train.batch_size": 3}, cases, ranks=2)


@pytest.mark.slow
def test_bf16_updates_have_the_right_size(inputs, tmp_path):
    """DeepSpeed has other optimizers for bf16. A wrong factor or a lost micro-batch is far beyond 10%."""
    common = BATCH | {"model.dtype": "bfloat16", "train.steps": 1}
    cases = {f"zero{zero}": spread(zero, 2, 2) for zero in range(4)}
    cases["offload"] = spread(1, 2, 2) | {"parallel.offload_optimizer": True}
    cases["pipeline"] = spread(1, 2, 2, pipeline=2)
    runs = [options(inputs, tmp_path / name, common | case) for name, case in cases.items()]
    run_ranks(RANKS, run_each, runs)
    plain = PlainRun(options(inputs, tmp_path / "plain", common))
    for name in cases:
        assert_same_metrics(tmp_path / name, plain.metrics, rtol=0.02)
        plain.assert_same_updates(tmp_path / name, rtol=0.1)


@pytest.mark.slow
def test_three_stages_with_lora_and_held_out_loss(inputs, tmp_path):
    """The pipeline is stopped and resumed after its frozen warm-up; one rank runs through."""
    common = FROZEN_WARMUP | {"model.lora.rank": 2, "model.index_share": "F", "train.micro_batch_size": 1}
    common |= {"eval.every": 1, "eval.fraction": 0.2}
    piped = [
        options(inputs, tmp_path / "piped", common | {"parallel.pipeline": 3, "train.steps": last})
        for last in (2, 3)
    ]
    run_ranks(3, run_each, piped)
    run_ranks(1, run_each, [options(inputs, tmp_path / "alone", common)])
    assert_same_metrics(tmp_path / "piped", read_metrics(tmp_path / "alone"))
