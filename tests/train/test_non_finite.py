"""A loss or gradient that is not finite, on one rank, changes no weight and no optimizer state."""

import itertools
import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msa_dist.checkpoints.checkpoint import Checkpoint, newest_checkpoint
from msa_dist.models.run import causal_lm
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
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
    summed_loss = causal_lm.chunked_summed_loss
    for arguments, fault in runs:
        steps = itertools.count(1)

        def spoiled(*args, fault=fault, steps=steps, **keywords):
            loss = summed_loss(*args, **keywords)
            if dist.get_rank() != dist.get_world_size() - 1 or next(steps) not in bad_steps:
                return loss
            if fault == "loss":
                return loss + math.inf  # whose gradient is finite
            loss.register_hook(lambda grad: grad * math.nan)
            return loss

        with mock.patch.object(causal_lm, "chunked_summed_loss", spoiled):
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


def test_a_run_that_stays_non_finite_saves_its_good_steps_and_names_the_records(inputs, tmp_path):
    arguments = options(inputs, tmp_path, COMMON | {"train.steps": 20, "checkpoint.every": 100})
    with pytest.raises(AssertionError, match="not finite in 5 steps in a row") as raised:
        run_ranks(1, run_with_faults, [([*arguments, "--data.shuffle=false"], "gradient")], range(3, 21))
    saved = newest_checkpoint(tmp_path).progress
    assert (saved.step, saved.optimizer_steps) == (7, 2)
    stream = Trainer(parse_recipe([*arguments, "--data.shuffle=false"])).stream
    records = {piece.document + 1 for piece in stream.take(0, 7, 64)[0][-1]}
    assert set(map(int, re.findall(r"record (\d+) of \S+data.jsonl", str(raised.value)))) == records
