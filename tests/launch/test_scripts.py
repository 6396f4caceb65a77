"""launch/torchrun.sh with real agents on loopback, and launch/slurm.sbatch with stand-ins for Slurm."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ranks import free_port

ROOT = Path(__file__).parents[2]
TORCHRUN, SBATCH = ROOT / "launch/torchrun.sh", ROOT / "launch/slurm.sbatch"
AWKWARD = ["train", "--output_dir", "a b; $(touch x) `y` 'q' \"r\" $$ ${local_rank} & \\ *", ""]

# Takes the place of msa_dist. Rank 1 dies once, after the ranks have met.
FAILS_ONCE = """
import json, os, pathlib, sys
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(())
dist.all_reduce(total)
if dist.get_rank() == 1 and not os.path.exists("died"):
    pathlib.Path("died").touch()
    os._exit(1)
dist.barrier()
pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps([total.item(), sys.argv[1:]]))
dist.barrier()
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def two_nodes(arguments, cwd, settings=(), **popen):
    environment = os.environ | {
        "NODES": "2",
        "GPUS_PER_NODE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "PYTHON": sys.executable,
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "5",
        "LOCAL_CACHE": str(cwd / "local"),
        **dict(settings),
    }
    agents = [subprocess.Popen([TORCHRUN, *arguments], cwd=cwd, env=environment, **popen) for _ in range(2)]
    try:
        yield agents
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


@pytest.mark.slow
def test_two_nodes_restart_after_a_failure_with_their_arguments_intact(tmp_path):
    (tmp_path / "msa_dist.py").write_text(FAILS_ONCE)
    with two_nodes(AWKWARD, tmp_path) as agents:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    assert (tmp_path / "died").exists()
    assert [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)] == [[2, AWKWARD]] * 2


# Takes the place of msa_dist.
REPORTS = """
import json, os, pathlib
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(dict(os.environ)))
"""


@pytest.mark.slow
def test_the_master_may_go_by_another_address_and_kernels_compile_on_the_node(tmp_path):
    """torchrun itself knows only 127.0.0.1 and the host's name as its own."""
    (tmp_path / "msa_dist.py").write_text(REPORTS)
    settings = {
        "MASTER_ADDR": "127.0.0.2",
        "PET_LOCAL_ADDR": "",
        "TRITON_CACHE_DIR": "",
        "WAIT_SECONDS": "60",
    }
    with two_nodes(["train"], tmp_path, settings) as agents:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    for rank in (0, 1):
        seen = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert (seen["MASTER_ADDR"], seen["TRITON_CACHE_DIR"]) == (
            "127.0.0.2",
            str(tmp_path / "local/triton"),
        )


@pytest.mark.long
@pytest.mark.slow
def test_a_node_waits_for_a_late_master_on_a_second_interface(tmp_path, network_namespaces):
    """torchrun's own patience ends after about 100 s."""
    (tmp_path / "msa_dist.py").write_text(REPORTS)
    environment = os.environ | {"NODES": "2", "GPUS_PER_NODE": "1", "MASTER_ADDR": "192.0.2.1"}
    environment |= {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "cable", "LOCAL_CACHE": str(tmp_path)}
    agents = []
    try:
        for name, pause in zip(reversed(network_namespaces), (105, 0), strict=True):
            command = ["ip", "netns", "exec", name, TORCHRUN, "train"]
            agents.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
            time.sleep(pause)
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    assert json.loads((tmp_path / "rank1.json").read_text())["MASTER_ADDR"].startswith("192.0.2.")


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_trainer_is_restarted_and_resumes(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 500)
    arguments = ["train", "--data.path=text.txt", "--data.cache_dir=cache", "--parallel.device=cpu"]
    arguments += ["--output_dir=run", "--train.steps=30", "--checkpoint.every=2", "--eval.every=0"]
    with (tmp_path / "log").open("w") as log, two_nodes(arguments, tmp_path, stderr=log) as agents:
        wait_until(lambda: any(tmp_path.glob("run/checkpoints/step-*")))
        (rank,) = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
        os.kill(int(rank), signal.SIGKILL)
        assert [agent.wait(600) for agent in agents] == [0, 0]
    assert "Resuming from" in (tmp_path / "log").read_text()
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 31))


@pytest.mark.slow
def test_the_doctor_checks_two_nodes(tmp_path):
    with two_nodes(["doctor", "--device=cpu"], tmp_path, stdout=subprocess.PIPE, text=True) as agents:
        printed = "".join(agent.communicate(timeout=300)[0] for agent in agents)
        assert [agent.returncode for agent in agents] == [0, 0]
    ends = [line.split()[:4] for line in printed.splitlines()][-2:]
    assert ends == [["ok", check, "ranks", "0-1"] for check in ("ring", "links")]
    assert "plan --nodes 2 --gpus-per-node 1 --between-nodes" in printed


@pytest.mark.parametrize(("arguments", "cause"), [([], "usage"), (["train"], "set MASTER_ADDR")])
def test_torchrun_sh_refuses_what_would_hang(arguments, cause):
    environment = {"PATH": os.environ["PATH"], "NODES": "2", "PYTHON": "false"}
    result = subprocess.run([TORCHRUN, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert cause in result.stderr


SLURM = {
    "scontrol": 'if [[ $1 == show ]]; then printf "%s\\n" node7 node8; else echo "$*" >scontrol.log; fi',
    "srun": 'while [[ $1 == --* ]]; do shift; done; echo $$ >step; exec "$@"',
    "scancel": 'echo "$*" >scancel.log; kill -TERM "$(<step)"',
    "getent": "exit 2",  # no name is looked up
    "python": """[[ $1 != -c ]] || exec "$REAL_PYTHON" "$@"
        printf '%s\\0' "$@" >arguments
        [[ $STATUS == none ]] || exit "$STATUS"
        trap 'sleep 0.2; [[ -z $SAVES ]] || mkdir -p "$SAVES"; touch saved; exit 1' TERM
        touch running
        for _ in {1..600}; do sleep 0.05; done""",
}


def submit(folder, status, arguments=AWKWARD, saves=""):
    """Runs a copy of the script from another folder, as Slurm does."""
    (folder / "bin").mkdir()
    for name, body in SLURM.items():
        (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    environment = {
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "node[7-8]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_ON_NODE": "4",
        "SLURM_SUBMIT_DIR": str(ROOT),
        "STATUS": str(status),
        "SAVES": saves,
        "REAL_PYTHON": sys.executable,
        "LOCAL_CACHE": str(folder),
    }
    return subprocess.Popen([shutil.copy(SBATCH, folder), *arguments], cwd=folder, env=environment)


@pytest.mark.parametrize("status", [0, 3])
def test_slurm_starts_torchrun_and_ends_with_its_status(tmp_path, status):
    assert submit(tmp_path, status).wait(60) == status
    words = (tmp_path / "arguments").read_text().split("\0")[:-1]
    assert {"--nnodes=2", "--rdzv-endpoint=node7:29500", "--rdzv-id=42-0", "--max-restarts=3"} <= set(words)
    assert words[-len(AWKWARD) :] == [word.replace("$", "$$") for word in AWKWARD]
    assert not (tmp_path / "scontrol.log").exists()


def run_out_of_time(folder, *arguments):
    job = submit(folder, "none", *arguments)
    wait_until((folder / "running").exists)
    job.send_signal(signal.SIGUSR1)
    return job.wait(60)


@pytest.mark.parametrize("done", [[], ["step-00000005"]], ids=["new", "resumed"])
def test_slurm_does_not_requeue_a_job_that_saved_nothing(tmp_path, done):
    for name in (*done, "incomplete-6-a"):
        (tmp_path / AWKWARD[2] / "checkpoints" / name).mkdir(parents=True)
    assert run_out_of_time(tmp_path) != 0
    assert not (tmp_path / "scontrol.log").exists()


@pytest.mark.parametrize(
    ("arguments", "output_dir"),
    [(AWKWARD, AWKWARD[2]), (["train", "--config", str(ROOT / "launch/recipes/tiny.yaml")], "runs/tiny")],
    ids=["option", "recipe"],
)
def test_slurm_saves_and_requeues_before_the_time_limit(tmp_path, arguments, output_dir):
    (tmp_path / output_dir / "checkpoints/step-00000005").mkdir(parents=True)
    run_out_of_time(tmp_path, arguments, f"{output_dir}/checkpoints/step-00000006")
    assert (tmp_path / "scancel.log").read_text() == "--signal=TERM 42\n"
    assert (tmp_path / "scontrol.log").read_text() == "requeue 42\n"
    assert (tmp_path / "saved").stat().st_mtime_ns <= (tmp_path / "scontrol.log").stat().st_mtime_ns


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_finds_nothing():
    others = [ROOT / name for name in ("benchmarks/run.sh", ".ci/run", ".ci/test-install")]
    assert subprocess.run(["shellcheck", TORCHRUN, SBATCH, *others]).returncode == 0
