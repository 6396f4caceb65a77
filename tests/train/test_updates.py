"""Every way to spread a step over ranks gives one process's update."""

import pytest
import torch

from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.nn import is_indexer_parameter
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


OFFLOAD = {"parallel.offload_optimizer": True}
# Together these have every pair of a ZeRO stage, a degree, and one or several micro-batches.
QUICK = {
    "zero0-cp4-ring": spread(0, 4, 1) | {"parallel.strategy": "ring"},
    "zero1-cp1": spread(1, 1, 2),
    "zero2-cp2-offload": spread(2, 2, 4) | OFFLOAD,
    "zero3-cp2-recompute": spread(3, 2, 2) | {"memory.recompute": True, "memory.mlp_tiles": 2},
    "pipeline2-cp2": spread(1, 2, 4, pipeline=2),
}
OTHERS = {
    "zero0-cp1": spread(0, 1, 2),
    "zero0-cp2": spread(0, 2, 1),
    "zero1-heads": spread(1, 2, 2) | OFFLOAD | {"parallel.strategy": "heads", "parallel.order": "contiguous"},
    "zero1-cp4": spread(1, 4, 1),
    "zero2-cp1": spread(2, 1, 1),
    "zero2-hybrid": spread(2, 4, 1)
    | {"parallel.strategy": "ring", "parallel.head_degree": 2, "warmup.cp": 1},
    "zero3-cp1-offload": spread(3, 1, 1) | OFFLOAD,
    "zero3-auto": spread(3, 4, 2) | {"parallel.strategy": "auto", "parallel.order": "zigzag"},
}


@pytest.mark.parametrize(
    "cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["quick", "others"]
)
def test_each_zero_stage_degree_and_strategy(inputs, tmp_path, cases):
    check(inputs, tmp_path, BATCH, cases)


@pytest.mark.slow
def test_pipeline_through_a_frozen_warmup(inputs, tmp_path):
    cases = {"pipeline2": spread(1, 2, 2, pipeline=2) | {"warmup.cp": 1, "memory.recompute": True}}
    check(inputs, tmp_path, BATCH | FROZEN_WARMUP, cases)


@pytest.mark.parametrize("zero_stages", [(0, 3), pytest.param((1, 2), marks=pytest.mark.slow)])
def test_frozen_warmup_at_another_length_and_degree(inputs, tmp_path, zero_stages):
    """Three sequences on two groups in the warm-up, so that one rank has no data in the last micro-batch."""
    phases = {"train.micro_batch_size": 1, "warmup.cp": 1, "parallel.cp": 2}
    cases = {f"zero{zero}": phases | {"parallel.zero_stage": zero} for zero in zero_stages}
    check(inputs, tmp_path, FROZEN_WARMUP | {"train.batch_size": 3}, cases, ranks=2)


@pytest.mark.slow
def test_bf16_updates_have_the_right_size(inputs, tmp_path):
    """DeepSpeed has other optimizers for bf16. A wrong factor or a lost micro-batch is far beyond 10%."""
    common = BATCH | {"model.dtype": "bfloat16", "train.steps": 1}
    cases = {f"zero{zero}": {"parallel.zero_stage": zero} for zero in range(4)} | {"offload": OFFLOAD}
    run_ranks(2, run_each, [options(inputs, tmp_path / name, common | case) for name, case in cases.items()])
    cases["pipeline"] = spread(1, 2, 2, pipeline=2)
    run_ranks(RANKS, run_each, [options(inputs, tmp_path / "pipeline", common | cases["pipeline"])])
    plain = PlainRun(options(inputs, tmp_path / "plain", common))
    for name in cases:
        assert_same_metrics(tmp_path / name, plain.metrics, rtol=0.02)
        plain.assert_same_updates(tmp_path / name, rtol=0.1)


@pytest.mark.slow
def test_three_pipeline_stages_with_lora_and_held_out_loss(inputs, tmp_path):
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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_clipping_keeps_the_index_losss_weight_out_of_the_backbones_update(inputs, tmp_path, dtype):
    cases = {f"zero{zero}": {"parallel.zero_stage": zero} for zero in range(4)}
    cases |= {"pipeline": {"parallel.pipeline": 2}, "offload": OFFLOAD | {"parallel.zero_stage": 2}}
    common, weights = {"train.steps": 1, "warmup.steps": 0, "train.clip": 0.1, "model.dtype": dtype}, (1, 64)
    runs = [
        options(inputs, tmp_path / f"{name}-{weight}", common | case | {"model.index_loss_weight": weight})
        for name, case in cases.items()
        for weight in weights
    ]
    run_ranks(2, run_each, runs)
    plain = PlainRun(options(inputs, tmp_path / "plain", common))
    for name in cases:
        light, heavy = (newest_checkpoint(tmp_path / f"{name}-{weight}") for weight in weights)
        squares = [0.0, 0.0]
        for key, initial in plain.initial.items():
            trained = heavy.read("weights", key)
            assert is_indexer_parameter(key) or torch.equal(light.read("weights", key), trained), (name, key)
            squares[is_indexer_parameter(key)] += (trained - initial).square().sum().item()
        # Each of the two has moved by its rate times the limit.
        assert squares[0] ** 0.5 == pytest.approx(0.1 * 0.1, rel=1e-3), name
        assert squares[1] ** 0.5 == pytest.approx(0.5 * 0.1, rel=1e-3), name
