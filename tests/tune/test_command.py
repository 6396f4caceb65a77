"""`msa-dist tune` with the real kernels and the real reference."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from msa_dist.cli import main, tune
from msa_dist.kernels.backend import Heads
from msa_dist.kernels.tile_store import Tiles
from msa_dist.kernels.triton import backend, gradients, passes, tuning
from msa_dist.tune.bench import TIMED, Bench, WrongResult
from msa_dist.tune.step import Shape
from tests import interpreter  # noqa: F401  (for the search's workers, which import this file)
from tests.cases import interpreted
from tests.op.test_compilation import SHARED_MEMORY_KIB, build

SMALL = Shape(Heads(2, 1, 1), 1, 16, 16, 16, 2)
DENSE = "dense_forward block_size=16 dim=16"
KERNELS = {"select", "forward", "dense_forward", "backward", "index_loss", "merge"}

# Prints the rows with which the dense forward is launched.
LATER_RUN = """
from msa_dist.kernels.triton.dense_forward import _dense_attention_kernel as kernel
from tests.cases import GPU, INTERPRETER, Case, check
kernel.run = lambda *args, run=kernel.run, **options: print(options["ROWS"]) or run(*args, **options)
check({})
"""


class Interpreted(Bench):
    device = torch.device("cpu")


class Rigged(Interpreted):
    """Offers the dense forward a few tiles. By its clock, fewer rows and more keys are faster."""

    now = 0.0

    def clock(self):
        tiles = tuning.trial.tiles[DENSE]
        self.now += 1 + tiles.rows / tiles.keys
        return self.now

    def modes(self):
        return [*TIMED, "dense, float16 and FP8"]

    def check(self, tiles, name, generic):
        if DENSE in tiles and tiles[DENSE][:2] == (128, 16):
            os.kill(os.getpid(), signal.SIGKILL)
        asked = super().check(tiles, name, generic)
        # 24 rows cannot be built, and with more keys than a block has the kernel skips the earlier blocks.
        choices = {"rows": (16, 24, 128), "keys": (32,)}
        return {
            entry: space._replace(choices=choices if entry == DENSE else {}) for entry, space in asked.items()
        }


def launched_rows(arguments):
    return set(
        subprocess.check_output([sys.executable, "-c", LATER_RUN.format(arguments)], text=True).split()
    )


@pytest.mark.slow
@interpreted
def test_the_fastest_right_tiles_are_stored_and_a_later_process_uses_them(own_tiles, capsys):
    arguments = "--heads 2 --kv-heads 1 --head-dim 16 --block-size 16 --topk 2 --tokens 8 --from-generic"
    tune.main(arguments.split(), Rigged)
    report = capsys.readouterr().out
    rejected = dict(re.findall(r"REJECTED  (rows=\d+ keys=\d+).*?: (.*)", report))
    assert "differ from the reference's: out by" in rejected["rows=32 keys=32"]
    assert "power of 2" in rejected["rows=24 keys=16"]
    assert "died with status -9" in rejected["rows=128 keys=16"]
    assert "A dense step, in ms: 9000.00 before, 6000.00 after, 9000.00 built in" in report

    stored = own_tiles.read()
    assert {entry.split()[0] for entry in stored} == KERNELS
    assert stored[DENSE] == Tiles(16, 16, 4, 3)
    assert launched_rows("INTERPRETER, Case((0, 40)), dense=True") == {"16"}


@pytest.mark.slow
@interpreted
def test_the_built_in_tiles_pass_in_every_mode():
    bench = Interpreted(SMALL, 8)
    used = [entry for mode in bench.modes() for entry in bench.check({}, mode)]
    assert {entry.split()[0] for entry in used} == KERNELS


@pytest.mark.slow
@interpreted
def test_one_row_that_a_rings_merge_gets_wrong_is_found(monkeypatch):
    def merge(plan, step, partials, totals, merge=passes.merge_partials):
        merge(plan, step, partials, totals)
        if totals.unfinished is not None and totals.lse is not None:
            totals.values[50, 1] *= 1.001

    monkeypatch.setattr(passes, "merge_partials", merge)
    bench = Interpreted(SMALL, 8)
    bench.check({}, "sparse")
    with pytest.raises(WrongResult, match="out by"):
        bench.check({}, "sparse, deterministic ring")


@interpreted
def test_one_wrong_block_among_candidates_is_found(monkeypatch):
    def select(*arguments, select=backend.select_scouted):
        select(*arguments)
        arguments[-1][-1, 0, 0] += 1

    monkeypatch.setattr(backend, "select_scouted", select)
    with pytest.raises(WrongResult, match="selected blocks differ"):
        Interpreted(SMALL, 8).check({}, "candidates")


@pytest.mark.parametrize(("arch", "fewest"), [(90, 64), (80, 32)])
def test_on_hopper_no_candidate_splits_the_teacher_further(arch, fewest, monkeypatch):
    monkeypatch.setattr(tuning, "architecture", lambda: arch)
    monkeypatch.setattr(tuning, "trial", tuning.Trial({}, True, {}))
    assert gradients.teacher_terms(128, 128, 64) == 1
    ((start, choices),) = tuning.trial.asked.values()
    assert min(choices["rows"]) == fewest
    assert start == Tiles(64, 128, 8, 2)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_candidates_compile_ahead_of_their_launch(arch):
    built = build("compile_candidates", arch)
    assert built["late"] == []
    assert all(candidate["shared"] for candidate in built["candidates"])
    fitting = [one for one in built["candidates"] if max(one["shared"]) <= SHARED_MEMORY_KIB[arch] * 1024]
    assert {candidate["entry"].split()[0] for candidate in fitting} == KERNELS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--heads 12", "8 index heads must divide --heads (12)"),
        ("--index-heads 4", "multiple of --kv-heads (8)"),
        ("--head-dim 513", "--head-dim is 513; it must be from 1 to 512"),
        ("--index-dim 512", "--index-dim is 512; it must be from 1 to 256"),
        ("--index-heads 0", "--index-heads is 0"),
        ("--block-size 100", "invalid choice"),
    ],
)
def test_a_bad_shape_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["tune", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpu", "ranks", "message"),
    [(False, 1, "torch sees no GPU"), (True, 1, "TRITON_INTERPRET"), (True, 8, "without a launcher")],
)
def test_it_refuses_to_run_where_times_would_mean_nothing(gpu, ranks, message, monkeypatch, own_tiles):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(tuning, "INTERPRETED", True)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(SystemExit, match=message):
        main(["tune"])
    assert not own_tiles.path.exists()


@interpreted
def test_a_damaged_store_ends_the_command_with_its_cure(own_tiles, monkeypatch):
    own_tiles.add({})
    own_tiles.path.write_text("{")
    monkeypatch.setattr(tune, "main", lambda argv, run=tune.main: run(argv, Interpreted))
    with pytest.raises(SystemExit, match=r"msa-dist tune: .* is damaged.*Delete it"):
        main(["tune"])


class FewChoices(Bench):
    """Real kernels, checks and times. The whole search is a benchmark."""

    def check(self, tiles, name, generic):
        return {
            entry: space._replace(choices={"keys": (128,)} if entry.startswith("dense") else {})
            for entry, space in super().check(tiles, name, generic).items()
        }


@pytest.mark.gpu
def test_on_a_gpu(own_tiles):
    tune.main(["--heads", "8", "--kv-heads", "2", "--tokens", "16384", "--from-generic"], FewChoices)
    stored = own_tiles.read()
    assert {entry.split()[0] for entry in stored} == KERNELS
    case = "Case((0, 700, 3000), heads=32, kv_heads=2, dim=128, index_dim=128, block_size=128, topk=16)"
    rows = stored["dense_forward block_size=128 dim=128"].rows
    assert launched_rows(f"GPU, {case}, dense=True); check(GPU, {case}") == {str(rows)}
