"""The command as users start it: alone, under torchrun, and on two nodes."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.errors import UserError
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train import trainer
from tests.ranks import free_port, run_ranks
from tests.train.runs import assert_same_metrics, options, read_metrics, run_each

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
STEPS = 4


def tiny(inputs, output_dir, *more):
    where = [f"--output_dir={output_dir}", f"--data.cache_dir={inputs / 'cache'}", "--parallel.device=cpu"]
    return ["--config", str(ROOT / "launch/recipes/tiny.yaml"), *where, f"--train.steps={STEPS}", *more]


def two_ranks():
    return [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


@contextlib.contextmanager
def started(launcher, arguments, interface="lo"):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    process = psutil.Popen([*launcher, "-m", "msa_dist", "train", *arguments], cwd=ROOT, env=environment)
    try:
        yield process
    finally:
        if process.poll() is None:
            for own in [*process.children(recursive=True), process]:
                own.kill()
            process.wait()


def wait_for_a_step(process, output_dir):
    metrics = output_dir / "metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size):
        assert process.poll() is None
        time.sleep(0.05)


@pytest.fixture(scope="module")
def one_rank(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    run_ranks(1, run_each, [tiny(inputs, folder)])
    return read_metrics(folder)


def test_the_tiny_recipe_under_torchrun(inputs, tmp_path, one_rank):
    with started(two_ranks(), tiny(inputs, tmp_path)) as torchrun:
        assert torchrun.wait() == 0
    assert_same_metrics(tmp_path, one_rank)
    lines = read_metrics(tmp_path)
    assert [line["phase"] for line in lines] == ["warmup", "warmup", "sparse", "sparse"]
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert all(line["tokens"] == 1024 and line["tokens_per_s"] > 0 for line in lines)


@pytest.mark.parametrize(
    "spread",
    [
        "--parallel.cp=4 --parallel.zero_stage=3",
        "--parallel.cp=2",
        "--parallel.pipeline=2",
    ],
)
@pytest.mark.slow
def test_the_tiny_recipe_on_four_ranks(inputs, tmp_path, one_rank, spread):
    run_ranks(4, run_each, [tiny(inputs, tmp_path, *spread.split())])
    assert_same_metrics(tmp_path, one_rank)


@pytest.mark.slow
def test_sigterm_without_a_launcher_then_the_same_command(inputs, tmp_path, one_rank):
    with started([sys.executable], tiny(inputs, tmp_path)) as process:
        wait_for_a_step(process, tmp_path)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert newest_checkpoint(tmp_path).progress.step < STEPS
    with started([sys.executable], tiny(inputs, tmp_path)) as process:
        assert process.wait() == 0
    assert_same_metrics(tmp_path, one_rank, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)], ids=["killed", "hung"]
)
def test_a_lost_rank_ends_the_job(inputs, tmp_path, fault):
    with started(
        two_ranks(), tiny(inputs, tmp_path, "--train.steps=100000", "--parallel.timeout_s=45")
    ) as torchrun:
        wait_for_a_step(torchrun, tmp_path)
        torchrun.children()[-1].send_signal(fault)
        assert torchrun.wait(timeout=45 if fault == signal.SIGKILL else 150) != 0


@pytest.mark.slow
def test_two_nodes_give_the_losses_of_one(inputs, tmp_path, one_rank, network_namespaces):
    arguments = tiny(inputs, tmp_path, "--parallel.strategy=ring", "--checkpoint.every=2")
    with contextlib.ExitStack() as stack:
        agents = []
        for node, name in enumerate(network_namespaces):
            meeting = ["--nnodes=2", f"--node-rank={node}", "--nproc-per-node=2", "--master-addr=192.0.2.1"]
            agents.append(
                stack.enter_context(
                    started(["ip", "netns", "exec", name, *TORCHRUN, *meeting], arguments, "cable")
                )
            )
        assert [agent.wait() for agent in agents] == [0, 0]
    assert_same_metrics(tmp_path, one_rank)
    assert newest_checkpoint(tmp_path).progress.step == STEPS


def start_with_other_steps(arguments):
    with pytest.raises(UserError, match=r"train.steps is 5 on rank 0 but 6 on rank 1"):
        run_each([[*arguments, f"--train.steps={5 + dist.get_rank()}"]])
    return True


def test_ranks_with_different_recipes_all_say_so(inputs, tmp_path):
    assert run_ranks(2, start_with_other_steps, tiny(inputs, tmp_path)) == [True, True]


def start_with_a_slow_rank(arguments, fault):
    """Rank 1 prepares for three times as long as a collective would wait."""
    load_streams = trainer.load_streams

    def slowly(*args, **kwargs):
        time.sleep(6)
        if fault:
            raise UserError("a.jsonl cannot be read")
        return load_streams(*args, **kwargs)

    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    with mock.patch.object(trainer, "load_streams", slowly if dist.get_rank() else load_streams):
        try:
            with mock.patch.object(trainer.Trainer, "run", side_effect=lambda: dist.barrier() or "trained"):
                return trainer.train(parse_recipe([*arguments, "--parallel.timeout_s=2"]))
        except UserError as error:
            return str(error)
        finally:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))


@pytest.mark.slow
def test_ranks_wait_for_one_with_a_cold_cache(inputs, tmp_path):
    assert run_ranks(2, start_with_a_slow_rank, options(inputs, tmp_path), False) == ["trained"] * 2


@pytest.mark.slow
def test_ranks_say_why_another_failed_to_prepare(inputs, tmp_path):
    told, own = run_ranks(2, start_with_a_slow_rank, options(inputs, tmp_path), True)
    assert (told.startswith("rank 1 on "), told.endswith(own)) == (True, True)


def threads_after(runs):
    with mock.patch("os.sched_getaffinity", return_value=set(range(6))):
        return [run_each([arguments]) or torch.get_num_threads() for arguments in runs]


@pytest.mark.slow
def test_an_offloaded_optimizer_gets_the_ranks_share_of_the_cores(inputs, tmp_path):
    runs = [
        options(inputs, tmp_path / str(offload), {"parallel.offload_optimizer": offload, "train.steps": 1})
        for offload in (False, True)
    ]
    assert run_ranks(2, threads_after, runs) == [[1, 3]] * 2
