"""The command as users start it: alone, under torchrun, and on two nodes."""

import contextlib
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.errors import UserError
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train import preparation, trainer
from tests.ranks import MSA_DIST, free_port, python, run_ranks, torchrun
from tests.train.runs import assert_same_metrics, options, read_metrics, run_each

ROOT = Path(__file__).parents[2]
TRAIN = [MSA_DIST, "train"]
STEPS = 4


def tiny(inputs, output_dir, *more):
    """At half the recipe's length, which is still twice what a query selects."""
    where = [f"--output_dir={output_dir}", f"--data.cache_dir={inputs / 'cache'}", "--parallel.device=cpu"]
    sizes = [f"--train.steps={STEPS}", "--train.seq_len=128", "--eval.sequences=2"]
    return ["--config", str(ROOT / "launch/recipes/tiny.yaml"), *where, *sizes, *more]


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


def wait_for_a_step(process, output_dir):
    metrics = output_dir / "metrics.jsonl"
    wait_until(process, lambda: metrics.exists() and metrics.stat().st_size)


def ranks_of(launcher):
    return sorted(launcher.children(), key=lambda child: child.pid)


@pytest.fixture(scope="module")
def one_rank(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    run_ranks(1, run_each, [tiny(inputs, folder)])
    return read_metrics(folder)


def test_the_tiny_recipe_under_torchrun(inputs, tmp_path, one_rank):
    with python(*torchrun(2), *TRAIN, *tiny(inputs, tmp_path)) as launcher:
        assert launcher.wait() == 0
    assert_same_metrics(tmp_path, one_rank)
    lines = read_metrics(tmp_path)
    assert [line["phase"] for line in lines] == ["warmup", "warmup", "sparse", "sparse"]
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert all(line["tokens"] == 512 and line["tokens_per_s"] > 0 for line in lines)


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
    with python(*TRAIN, *tiny(inputs, tmp_path)) as process:
        wait_for_a_step(process, tmp_path)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert newest_checkpoint(tmp_path).progress.step < STEPS
    with python(*TRAIN, *tiny(inputs, tmp_path)) as process:
        assert process.wait() == 0
    assert_same_metrics(tmp_path, one_rank, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)], ids=["killed", "hung"]
)
def test_a_lost_rank_ends_the_job(inputs, tmp_path, fault):
    # A killed rank must end the job by itself, long before its peer's collective gives up.
    timeout = 1800 if fault == signal.SIGKILL else 45
    arguments = tiny(inputs, tmp_path, "--train.steps=100000", f"--parallel.timeout_s={timeout}")
    with python(*torchrun(2), *TRAIN, *arguments) as launcher:
        wait_for_a_step(launcher, tmp_path)
        ranks_of(launcher)[-1].send_signal(fault)
        assert launcher.wait() != 0


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "zero_stage"), [(0, 3), (1, 1)])
def test_a_job_that_torchrun_restarts_after_a_kill_has_the_same_losses(
    inputs, tmp_path, one_rank, victim, zero_stage
):
    arguments = tiny(inputs, tmp_path, "--checkpoint.every=1", f"--parallel.zero_stage={zero_stage}")
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    restarts = torchrun(2, *meeting, "--max-restarts=1")
    as_in_torchrun_sh = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with python(*restarts, *TRAIN, *arguments, environment=as_in_torchrun_sh) as launcher:
        wait_until(launcher, lambda: any(tmp_path.glob("checkpoints/step-*")))
        first_step = read_metrics(tmp_path)[0]
        ranks_of(launcher)[victim].kill()
        assert not (tmp_path / f"checkpoints/step-{STEPS:08d}").exists()
        assert launcher.wait() == 0
    assert_same_metrics(tmp_path, one_rank)
    assert read_metrics(tmp_path)[0] == first_step  # with its speed, so it was not made again


@pytest.mark.slow
def test_two_nodes_give_the_losses_of_one(inputs, tmp_path, one_rank, network_namespaces):
    arguments = tiny(inputs, tmp_path, "--parallel.strategy=ring", "--checkpoint.every=2")
    with contextlib.ExitStack() as stack:
        agents = []
        for node, name in enumerate(network_namespaces):
            launcher = torchrun(2, "--nnodes=2", f"--node-rank={node}", "--master-addr=192.0.2.1")
            cable = {"namespace": name, "environment": {"GLOO_SOCKET_IFNAME": "cable"}}
            agents.append(stack.enter_context(python(*launcher, *TRAIN, *arguments, **cable)))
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
    load_data = preparation.Data

    def slowly(*args, **kwargs):
        time.sleep(6)
        if fault:
            raise UserError("a.jsonl cannot be read")
        return load_data(*args, **kwargs)

    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    with mock.patch.object(preparation, "Data", slowly if dist.get_rank() else load_data):
        try:
            with mock.patch.object(trainer.Trainer, "run", side_effect=lambda: dist.barrier() or "trained"):
                return trainer.prepared(parse_recipe([*arguments, "--parallel.timeout_s=2"])).run()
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
