import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msa_dist import msa_attention
from msa_dist.cli import main
from msa_dist.doctor import checks as doctor
from msa_dist.kernels import load_backend
from msa_dist.kernels.tile_store import Tiles
from msa_dist.kernels.triton import tuning
from tests.cases import interpreted
from tests.ranks import run_ranks

torch_backend = load_backend("torch", torch.device("cpu"))
CHECKS = ["device", "backend", "versions", "kernels", "all-reduce", "storage", "heads", "allgather", "ring"]
CHECKS += ["links"]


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
    os.environ["LOCAL_WORLD_SIZE"] = "2"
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


def links_and_groups_used():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    used, start = set(), dist.batch_isend_irecv

    def noting(operations):
        used.update((x.group.size(), x.peer // 2 == dist.get_rank() // 2) for x in operations)
        return start(operations)

    with mock.patch.object(dist, "batch_isend_irecv", noting):
        return {x[0].check: x[0].detail for x in doctor.examine(torch.device("cpu"), "auto")}["links"], used


@pytest.mark.slow
def test_two_nodes_have_a_group_each_and_their_rates_go_to_the_planner(capsys):
    (links, *_), used = zip(*run_ranks(4, links_and_groups_used), strict=True)
    assert set.union(*used) == {(2, True), (4, False)}, used
    options = links.partition("msa-dist ")[2].split()
    assert options[:5] == ["plan", "--nodes", "2", "--gpus-per-node", "2"]
    main(
        [*options, f"--model.path={Path(__file__).parents[1]}/plan/configs/qwen3-8b", "--train.seq_len=4096"]
    )
    assert (
        f"sends {float(options[6]):g} GB/s in its node and {float(options[8]):g}" in capsys.readouterr().out
    )


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_an_untested_gpu_checks_the_kernels_at_their_first_use(mode, monkeypatch):
    monkeypatch.setattr("msa_dist.op.attention.is_untested", lambda *_: True)
    monkeypatch.setattr("msa_dist.op.self_check._passed", set())
    inputs = [torch.randn(40, heads, dim) for heads, dim in ((6, 24), (2, 24), (2, 24), (2, 16), (1, 16))]
    with mode():
        with mock.patch.object(torch_backend, "backward", with_wrong_dq):
            for _ in range(2):
                with pytest.raises(RuntimeError, match=r"fail their first check: .* d_q by 1\.0e-03"):
                    msa_attention(*inputs, block_size=16)
        with mock.patch.object(torch_backend, "backward", wraps=torch_backend.backward) as backward:
            msa_attention(*inputs, block_size=16)
            checked = backward.call_count
            msa_attention(*inputs, block_size=16)
    assert backward.call_count == checked + 1  # for the second call's own index loss


@pytest.mark.gpu
def test_on_two_nccl_ranks():
    expected = {check: [True, True] for check in (*CHECKS, "tiles", "same tiles")}
    assert run_ranks(2, outcomes, "cuda:0", backend="nccl")[0] == expected
