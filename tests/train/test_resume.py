"""A run that stops and goes on, on any ranks, is the run that never stopped."""

import gc
import itertools
import json
import os
import random
import signal
import sys

import pytest
import torch
import torch.distributed as dist

from msa_dist.train.checkpoints.checkpoint import Checkpoint, newest_checkpoint
from msa_dist.train.errors import UserError
from msa_dist.train.loop.trainer import Trainer
from msa_dist.train.parsing import parse_recipe
from tests.ranks import run_ranks
from tests.train.runs import PlainRun, assert_same_metrics, options, read_metrics, run_each

ADAMW = {
    "train.optimizer": "adamw",
    "train.lr": 0.003,
    "train.indexer_lr": 0.01,
    "train.weight_decay": 0.1,
    "train.clip": 1.0,
    "warmup.steps": 2,
    "warmup.freeze_backbone": True,
}


def layout(zero, cp, pipeline=1):
    return {"parallel.zero_stage": zero, "parallel.cp": cp, "parallel.pipeline": pipeline}


def relay(inputs, folder, launches):
    """Each run takes one more step, so that every step but the first starts from a checkpoint."""
    steps = itertools.count(1)
    for ranks, layouts in launches:
        runs = [
            options(inputs, folder, ADAMW | changes | {"train.steps": next(steps)}) for changes in layouts
        ]
        run_ranks(ranks, run_each, runs)
    plain = PlainRun(options(inputs, folder / "plain", ADAMW | {"train.steps": next(steps) - 1}))
    assert_same_metrics(folder, plain.metrics, rtol=1e-4)
    plain.assert_same_updates(folder, rtol=1e-2)  # Adam makes a full step of a gradient's rounding error


def test_resumes_at_another_degree_stage_and_world_size(inputs, tmp_path):
    relay(
        inputs,
        tmp_path,
        [
            (4, [layout(1, 2), layout(3, 4), layout(2, 2)]),
            (3, [layout(3, 3)]),
            (2, [layout(0, 2), layout(1, 1)]),
        ],
    )
    kept = sorted(folder.name for folder in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-00000005", "step-00000006"]


@pytest.mark.slow
def test_resumes_into_and_out_of_a_pipeline(inputs, tmp_path):
    piped = layout(1, 2, pipeline=2)
    relay(inputs, tmp_path, [(4, [piped] * 3), (2, [layout(2, 2)]), (4, [piped]), (1, [layout(0, 1)])])


def test_bf16_resumes_bit_for_bit(inputs, tmp_path):
    """The float32 originals must survive, not only the rounded weights."""
    runs = []
    for zero in range(4):
        common = (
            ADAMW | layout(zero, 1) | {"model.dtype": "bfloat16", "warmup.steps": 0, "train.batch_size": 2}
        )
        runs.append(options(inputs, tmp_path / f"whole{zero}", common | {"train.steps": 2}))
        runs += [
            options(inputs, tmp_path / f"halves{zero}", common | {"train.steps": last}) for last in (1, 2)
        ]
    run_ranks(2, run_each, runs)
    for zero in range(4):
        whole, halves = (newest_checkpoint(tmp_path / f"{name}{zero}") for name in ("whole", "halves"))
        assert whole.progress == halves.progress
        assert whole.progress.optimizer_steps == 2
        for kind in ("weights", "exp_avg", "exp_avg_sq"):
            name = "model.layers.0.self_attn.q_proj.weight"
            assert whole.read(kind, name).dtype == torch.float32
            assert torch.equal(whole.read(kind, name), halves.read(kind, name)), f"ZeRO-{zero} {kind}"


def run_until_killed(arguments, victim, forwards, during_save, countdown):
    """After so many forward passes, SIGKILL comes at the countdown-th file operation or function call."""
    gc.freeze()
    trainer, passes, events = Trainer(parse_recipe(arguments)), itertools.count(), itertools.count()

    def tick(*_):
        if next(events) == countdown:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, details):
        if event in ("os.rename", "os.remove") or (event == "open" and "incomplete" in str(details[0])):
            tick()

    def arm(module, _):
        if isinstance(module, torch.nn.Embedding) and next(passes) == forwards:
            sys.addaudithook(audit) if during_save else sys.setprofile(tick)

    if dist.get_rank() == victim:
        torch.nn.modules.module.register_module_forward_pre_hook(arm)
    trainer.run()


@pytest.mark.slow
def test_ten_kills_at_random_moments(inputs, tmp_path):
    common = ADAMW | layout(2, 2) | {"train.steps": 14, "train.batch_size": 1, "train.schedule": "cosine"}
    killed = options(inputs, tmp_path / "killed", common | {"checkpoint.every": 1, "checkpoint.keep": 1})
    rng, torn_saves, steps = random.Random(0), 0, set()
    for attempt in range(10):
        during_save = attempt % 2 == 1
        victim, events = (0, 30) if during_save else (rng.randrange(2), 50_000)
        moment = victim, rng.randrange(3), during_save, rng.randrange(events)
        with pytest.raises((EOFError, AssertionError), match=r"^$|Connection (closed|reset)"):
            run_ranks(2, run_until_killed, killed, *moment)
        torn_saves += during_save and (tmp_path / "killed/checkpoints/incomplete").exists()
        steps.add(checkpoint.progress.step if (checkpoint := newest_checkpoint(tmp_path / "killed")) else 0)
    assert torn_saves >= 3
    assert len(steps) >= 4
    run_ranks(2, run_each, [killed, options(inputs, tmp_path / "unbroken", common)])
    assert_same_metrics(tmp_path / "killed", read_metrics(tmp_path / "unbroken"), rtol=0)


def run_with_sigterm(arguments):
    def terminate(*_):
        hook.remove()
        os.kill(os.getpid(), signal.SIGTERM)

    if dist.get_rank() == 1:
        hook = torch.nn.modules.module.register_module_forward_pre_hook(terminate)
    return Trainer(parse_recipe(arguments)).run()


@pytest.fixture(scope="module")
def terminated(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminated")
    return folder, run_ranks(2, run_with_sigterm, options(inputs, folder, {"checkpoint.every": 0}))


def test_sigterm_to_one_rank_saves_and_stops_all(terminated):
    folder, finished = terminated
    assert finished == [False, False]
    assert newest_checkpoint(folder).progress.step == 1
    assert read_metrics(folder, "step") == [1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0, now 1"),
        ({"model.topk": 3}, "model.topk was 2"),
        ({"data.min_tokens": 6}, "training data was 40 documents"),
    ],
)
def test_another_runs_checkpoint_is_refused(inputs, terminated, change, named):
    with pytest.raises(UserError, match=named):
        Trainer(parse_recipe(options(inputs, terminated[0], change)))


def test_damaged_and_newer_checkpoints_are_named(terminated, tmp_path):
    state = newest_checkpoint(terminated[0]).state
    (tmp_path / "state.json").write_text(json.dumps(state))
    (tmp_path / state["files"][0]).write_bytes(b"torn")
    with pytest.raises(UserError, match="is damaged"):
        Checkpoint(tmp_path)
    (tmp_path / "state.json").write_text(json.dumps(state | {"format_version": 2}))
    with pytest.raises(UserError, match="upgrade msa-dist"):
        Checkpoint(tmp_path)
