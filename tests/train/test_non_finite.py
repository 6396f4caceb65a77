"""A loss or gradient that is not finite, on one rank, changes no weight and no optimizer state."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

from msa_dist.checkpoints.checkpoint import Checkpoint, newest_checkpoint
from tests.ranks import run_ranks
from tests.train.runs import options, read_metrics, run_each

COMMON = {
    "train.optimizer": "adamw",
    "train.lr": 0.01,
    "train.indexer_lr": 0.01,
    "train.batch_size": 1,
    "warmup.steps": 0,
    "checkpoint.every": 1,
    "checkpoint.keep": 3,
}


def run_with_faults(runs, bad_steps):
    for arguments, fault in runs:
        steps = itertools.count(1)

        def spoil(module, _, output, fault=fault, steps=steps):
            is_head = isinstance(module, torch.nn.Linear) and output.dim() == 0  # it returns the summed loss
            if not is_head or dist.get_rank() != dist.get_world_size() - 1 or next(steps) not in bad_steps:
                return None
            if fault == "loss":
                return output + math.inf  # whose gradient is finite
            output.register_hook(lambda grad: grad * math.nan)

        with torch.nn.modules.module.register_module_forward_hook(spoil):
            run_each([arguments])


def case(zero, dtype, fault, **parallel):
    changes = {"parallel.zero_stage": zero, "model.dtype": dtype}
    return changes | {f"parallel.{key}": value for key, value in parallel.items()}, fault


QUICK = [case(0, "float32", "gradient"), case(1, "bfloat16", "loss"), case(3, "float32", "loss")]
OTHERS = [
    case(0, "bfloat16", "gradient"),
    case(2, "float32", "gradient"),
    case(2, "bfloat16", "loss", offload_optimizer=True),
    case(3, "bfloat16", "gradient", offload_optimizer=True),
    case(1, "float32", "gradient", pipeline=2),
    case(1, "bfloat16", "loss", pipeline=2),
]


@pytest.mark.parametrize(
    "cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["quick", "others"]
)
def test_the_step_is_skipped_and_training_goes_on(inputs, tmp_path, cases):
    runs = [
        (options(inputs, tmp_path / str(n), COMMON | changes), fault)
        for n, (changes, fault) in enumerate(cases)
    ]
    run_ranks(2, run_with_faults, runs, [2])
    for n, which in enumerate(cases):
        assert [norm is None for norm in read_metrics(tmp_path / str(n), "grad_norm")] == [
            False,
            True,
            False,
        ], which
        before, skipped, after = map(Checkpoint, sorted((tmp_path / str(n) / "checkpoints").iterdir()))
        assert [saved.progress.optimizer_steps for saved in (before, skipped, after)] == [1, 1, 2], which
        for kind, layer in itertools.product(["weights", "exp_avg"], [0, 2]):
            key = kind, f"model.layers.{layer}.self_attn.indexer.q_proj.weight"
            assert torch.equal(before.read(*key), skipped.read(*key)), which
            assert not torch.equal(skipped.read(*key), after.read(*key)), which


def test_a_run_that_stays_non_finite_ends(inputs, tmp_path):
    arguments = options(inputs, tmp_path, COMMON | {"train.steps": 20})
    with pytest.raises(AssertionError, match="not finite in 5 steps in a row"):
        run_ranks(1, run_with_faults, [(arguments, "gradient")], range(2, 21))
    assert newest_checkpoint(tmp_path).progress.optimizer_steps == 1
