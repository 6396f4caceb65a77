import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msa_dist.cli import main
from msa_dist.doctor import checks as doctor
from msa_dist.kernels import load_backend
from msa_dist.kernels.tile_store import Tiles
from msa_dist.kernels.triton import tuning
from tests.cases import interpreted
from tests.ranks import run_ranks

torch_backend = load_backend("torch", torch.device("cpu"))
CHECKS = ["device", "backend", "versions", "kernels", "all-reduce", "storage", "heads", "allgather", "ring"]


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("MASTER_ADDR", None)
        yield


def with_wrong_dq(*args, backward=torch_backend.backward):
    dq = backward(*args)
    return None if dq is None else 1.001 * dq


def test_a_healthy_process_reports_versions_and_its_backend(capsys):
    main(["doctor", "--device", "cpu"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    # PyPI's wheels leave the build, as in "+cu130", out of their metadata.
    assert any(
        ["torch", version] in lines for version in (torch.__version__, torch.__version__.split("+")[0])
    )
    assert ["ok", "backend", "rank", "0", "torch"] in lines
    assert [line[1] for line in lines if line[:1] == ["ok"]] == CHECKS[:5]


def test_a_wrong_gradient_fails(capsys, monkeypatch):
    monkeypatch.setattr(torch_backend, "backward", with_wrong_dq)
    with pytest.raises(SystemExit) as stop:
        main(["doctor", "--device", "cpu"])
    assert stop.value.code == 1
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("FAILED  kernels")
    assert last.endswith("d_q by 1.0e-03")


def test_a_missing_gpu_fails(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(torch.cuda.device_count()))
    with pytest.raises(SystemExit, match="none for local rank"):
        main(["doctor", "--device", "cuda"])


def outcomes(device, output_dir=None):
    examined = doctor.examine(torch.device(device), "auto", output_dir)
    return {findings[0].check: [finding.passed for finding in findings] for findings in examined}


def healthy_then_with_faults_on_rank_1():
    results = [outcomes("cpu")]
    faults = {"msa_dist.kernels.torch.backward": with_wrong_dq, "platform.python_version": lambda: "2.7"}
    for target, fault in faults.items():
        with mock.patch(target, fault) if dist.get_rank() == 1 else mock.MagicMock():
            results.append(outcomes("cpu"))
    return results


def test_every_rank_learns_which_rank_is_faulty():
    for healthy, wrong_kernel, other_version in run_ranks(2, healthy_then_with_faults_on_rank_1):
        assert healthy == {check: [True, True] for check in CHECKS}
        assert list(wrong_kernel.items())[-1] == ("kernels", [True, False])
        assert list(other_version.items())[-1] == ("versions", [True, False])


def findings_on_tiles():
    """Up to the kernels' check, which is slow in the interpreter."""
    tuning._store.cache_clear()
    found = {}
    for findings in doctor.examine(torch.device("cpu"), "triton"):
        found[findings[0].check] = [(finding.passed, finding.detail) for finding in findings]
        if "same tiles" in found:
            break
    return found


def with_tiles_on_no_rank_then_one_then_both_then_damaged(folder):
    os.environ["MSA_DIST_TILES"] = str(folder / str(dist.get_rank()))
    results = [findings_on_tiles()]
    for rank in (1, 0):
        if dist.get_rank() == rank:
            tuning.store().add({"forward block_size=128 dim=64": Tiles(128, 128, 8, 2)})
        results.append(findings_on_tiles())
    if dist.get_rank() == 1:
        tuning.store().path.write_text("{")
    return [*results, findings_on_tiles()]


@interpreted
def test_untuned_differing_and_damaged_tiles_are_reported(tmp_path):
    none, one, both, damaged = run_ranks(2, with_tiles_on_no_rank_then_one_then_both_then_damaged, tmp_path)[
        0
    ]
    assert all(passed and "UNTUNED" in text and "msa-dist tune" in text for passed, text in none["tiles"])
    assert [passed for passed, _ in one["same tiles"]] == [True, False]
    assert "other tiles for forward block_size=128 dim=64" in one["same tiles"][1][1]
    assert all("tuned for block_size=128 dim=64" in text for _, text in both["tiles"])
    assert none["same tiles"] == both["same tiles"] == [(True, "the same on every rank")] * 2
    assert [passed for passed, _ in damaged["tiles"]] == [True, False]
    assert "Delete it" in damaged["tiles"][1][1]
    assert "same tiles" not in damaged


def with_shared_then_own_storage(folder):
    shared = outcomes("cpu", folder / "runs/new")
    own = folder / f"node{dist.get_rank() // 2}"
    own.mkdir(exist_ok=True)
    os.chdir(own)
    return shared, outcomes("cpu", Path("/proc/self/cwd"))


@pytest.mark.slow
def test_four_ranks_check_the_hybrids_and_their_storage(tmp_path):
    shared, apart = run_ranks(4, with_shared_then_own_storage, tmp_path)[0]
    assert shared == {check: [True] * 4 for check in (*CHECKS, "heads+allgather", "heads+ring")}
    assert list(apart.items())[-1] == ("storage", [False] * 4)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["node0", "node1"]


@pytest.mark.gpu
def test_on_two_nccl_ranks():
    expected = {check: [True, True] for check in (*CHECKS, "tiles", "same tiles")}
    assert run_ranks(2, outcomes, "cuda:0", backend="nccl")[0] == expected
