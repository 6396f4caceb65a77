"""A run that stops and goes on, on any ranks, is the run that never stopped."""

import gc
import itertools
import os
import random
import shutil
import signal
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.engines.engine import Engine
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, PlainRun, assert_same_metrics, options, read_metrics, run_each

ADAMW = {
    "train.optimizer": "adamw",
    "train.lr": 0.003,
    "train.qk_lr": 0.009,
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


@pytest.mark.slow
def test_resumes_at_another_degree_stage_and_world_size_and_in_a_pipeline(inputs, tmp_path):
    """The first two steps are the frozen warm-up."""
    piped = layout(1, 2, pipeline=2)
    on_two = [layout(2, 2), layout(0, 1), layout(1, 1, pipeline=2)]
    relay(inputs, tmp_path, [(3, [layout(3, 3)]), (4, [piped, piped, layout(3, 2)]), (2, on_two)])
    kept = sorted(folder.name for folder in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-00000006", "step-00000007"]


@pytest.mark.long
@pytest.mark.slow
def test_resumes_with_an_offloaded_optimizer_and_without_background_saves(inputs, tmp_path):
    offloaded = {"parallel.offload_optimizer": True}
    changes = [
        layout(3, 2) | offloaded,
        layout(2, 1) | offloaded,
        layout(3, 1) | {"checkpoint.background": False},
    ]
    relay(inputs, tmp_path, [(2, changes + changes[:1])])


def run_and_resume(pairs):
    """Runs each first command line, and then the second from a copy of that run's first checkpoint."""
    for whole, resumed in pairs:
        run_each([whole])
        if dist.get_rank() == 0:
            folders = (parse_recipe(arguments).output_dir for arguments in (whole, resumed))
            shutil.copytree(*folders, ignore=shutil.ignore_patterns("step-0000000[2-9]"))
        dist.barrier()
        run_each([resumed])


@pytest.mark.slow
def test_bf16_resumes_bit_for_bit(inputs, tmp_path):
    """The float32 originals must survive, not only the rounded weights."""
    common = ADAMW | {"model.path": None, "model.config": ARCHITECTURE | {"num_hidden_layers": 1}}
    common |= {"model.index_share": "F", "model.dtype": "bfloat16", "checkpoint.every": 1}
    common |= {"warmup.steps": 0, "train.batch_size": 2, "train.steps": 2}
    pairs = [
        [
            options(inputs, tmp_path / f"{name}{zero}", common | layout(zero, 1))
            for name in ("whole", "halves")
        ]
        for zero in range(4)
    ]
    run_ranks(2, run_and_resume, pairs)
    for zero in range(4):
        whole, halves = (newest_checkpoint(tmp_path / f"{name}{zero}") for name in ("whole", "halves"))
        assert whole.progress == halves.progress
        assert whole.progress.optimizer_steps == 2
        for kind in ("weights", "exp_avg", "exp_avg_sq"):
            name = "model.layers.0.self_attn.q_proj.weight"
            assert whole.read(kind, name).dtype == torch.float32
            assert torch.equal(whole.read(kind, name), halves.read(kind, name)), f"ZeRO-{zero} {kind}"


def run_until_killed(arguments, victim, steps, during_save, countdown):
    """After so many steps, SIGKILL comes at the countdown-th file operation or function call."""
    gc.freeze()
    trainer, passes, events = Trainer(parse_recipe(arguments)), itertools.count(), itertools.count()

    def tick(*_):
        if next(events) == countdown:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, details):
        in_the_background = threading.current_thread() is not threading.main_thread()
        if in_the_background and event in ("open", "os.rename", "os.remove", "os.link", "os.mkdir"):
            tick()

    def arming(*args, step=Engine.step, **kwargs):
        if dist.get_rank() == victim and next(passes) == steps:
            sys.addaudithook(audit) if during_save else sys.setprofile(tick)
        return step(*args, **kwargs)

    with mock.patch.object(Engine, "step", arming):
        trainer.run()


@pytest.mark.slow
@pytest.mark.long
def test_twenty_kills_at_random_moments(inputs, tmp_path):
    common = ADAMW | {"train.steps": 40, "train.batch_size": 1, "train.schedule": "cosine", "warmup.steps": 4}
    common |= layout(3, 2) | {"model.lora.rank": 2, "model.path": None, "model.index_share": "F"}
    common |= {"model.config": ARCHITECTURE | {"num_hidden_layers": 1}}
    killed = options(inputs, tmp_path / "killed", common | {"checkpoint.every": 1, "checkpoint.keep": 1})
    rng, torn_saves, steps = random.Random(0), 0, set()
    for attempt in range(40):
        # How far a background save gets depends on the machine, so some need more kills to spread them.
        if attempt >= 20 and torn_saves >= 6 and len(steps) >= 8:
            break
        during_save, victim = attempt % 2 == 1, rng.randrange(2)
        events = 50_000 if not during_save else 6 if victim else 40
        moment = victim, rng.randrange(3), during_save, rng.randrange(events)
        with pytest.raises((EOFError, AssertionError), match=r"^$|Connection (closed|reset)"):
            run_ranks(2, run_until_killed, killed, *moment)
        torn_saves += during_save and any(tmp_path.glob("killed/checkpoints/incomplete*"))
        steps.add(checkpoint.progress.step if (checkpoint := newest_checkpoint(tmp_path / "killed")) else 0)
    assert torn_saves >= 6
    assert len(steps) >= 8
    run_ranks(2, run_each, [killed, options(inputs, tmp_path / "unbroken", common)])
    assert_same_metrics(tmp_path / "killed", read_metrics(tmp_path / "unbroken"), rtol=0)
    assert [folder.name for folder in (tmp_path / "killed/checkpoints").iterdir()] == ["step-00000040"]


# Weights above ZeRO-3's default threshold of 100,000 elements, and below it.
WIDE = {"hidden_size": 384, "intermediate_size": 384, "head_dim": 96, "initializer_range": 0.02}
WIDE |= {"num_hidden_layers": 2}


def run_and_resume_after(others, pairs):
    run_each(others)
    run_and_resume(pairs)


@pytest.mark.slow
def test_zero3_after_a_frozen_warm_up_trains_as_zero1(inputs, tmp_path):
    """With LoRA and without. Only the first also resumes at the end of the warm-up."""
    common = {"model.path": None, "model.config": ARCHITECTURE | WIDE, "parallel.deepspeed": None}
    common |= {"model.index_share": "FS", "memory.recompute": True, "warmup.freeze_backbone": True}
    common |= {"train.batch_size": 1, "train.steps": 4, "train.lr": 0.01, "train.indexer_lr": 0.01}
    common |= {"checkpoint.every": 1, "checkpoint.keep": 4}

    def run(name, lora, zero):
        return options(
            inputs, tmp_path / name, common | {"model.lora.rank": lora, "parallel.zero_stage": zero}
        )

    others = [run("all-one", 0, 1), run("all-three", 0, 3), run("lora-one", 2, 1)]
    run_ranks(2, run_and_resume_after, others, [(run("lora-three", 2, 3), run("lora-resumed", 2, 3))])
    for name, same in [("all-three", "all-one"), ("lora-three", "lora-one"), ("lora-resumed", "lora-one")]:
        assert_same_metrics(tmp_path / name, read_metrics(tmp_path / same), rtol=1e-4)


def run_with_signals_in_a_step(runs, step=Engine.step):
    def signalled(*args, **kwargs):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), number)
        return step(*args, **kwargs)

    stopped_by = []
    with mock.patch.object(Engine, "step", signalled):
        for number, arguments in runs.items():
            signal.signal(number, signal.SIG_DFL)  # a job in the background ignores some
            stopped_by.append(Trainer(parse_recipe(arguments)).run())
    return stopped_by


def test_a_signal_to_one_rank_saves_and_stops_all(inputs, tmp_path):
    numbers, changes = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], {"checkpoint.every": 0}
    runs = {number: options(inputs, tmp_path / number.name, changes) for number in numbers}
    assert run_ranks(2, run_with_signals_in_a_step, runs) == [numbers, numbers]
    for number in numbers:
        assert newest_checkpoint(tmp_path / number.name).progress.step == 1
        assert read_metrics(tmp_path / number.name, "step") == [1]
