"""The search and its worker, on a bench whose times and faults are made up."""

import os
import signal
import time
from contextlib import closing

import pytest
from triton.runtime import OutOfResources

from msa_dist.kernels.tile_store import Tiles
from msa_dist.kernels.triton.tuning import Space
from msa_dist.tune.search import Search
from msa_dist.tune.worker import Failure, Worker

START = Tiles(64, 128, 4, 2)
CHOICES = {"rows": (32, 64, 128, 256), "warps": (4, 8), "stages": (1, 2, 3, 4, 5)}
BEST = Tiles(256, 128, 8, 5)


class MadeUp:
    """More rows pay only with more warps, and of the stages only the fifth does."""

    def __init__(self, fault=lambda tiles, mode: None):
        self.fault = fault

    def call(self, method, *arguments, patience=1):
        return getattr(self, method)(*arguments)

    def modes(self):
        return ["sparse", "dense", "ring"]

    def compile(self, tables, modes):
        pass

    def check(self, tiles, mode, generic):
        self.fault(tiles, mode)
        return {entry: Space(tiles.get(entry, START), CHOICES) for entry in ("first", "second")}

    def seconds(self, table, mode, entry):
        def cost(tiles):
            spills = tiles.rows > 64 and tiles.warps == 4
            return 1 + 64 / tiles.rows + 2 * spills + 0.1 * (tiles.warps == 8) + 0.2 * (tiles.stages < 5)

        return sum(map(cost, table.values())) / 1e3


def test_it_finds_tiles_that_no_single_change_leads_to(own_tiles, capsys):
    Search(MadeUp(), own_tiles).run(generic=False)
    assert own_tiles.read() == {"first": BEST, "second": BEST}
    assert "A sparse step, in ms: 4.40 before, 2.70 after\n" in capsys.readouterr().out


def test_tiles_that_are_wrong_only_in_an_untimed_mode_and_beside_others_are_not_stored(own_tiles, capsys):
    def fault(tiles, mode):
        if mode == "ring" and tiles["first"].rows == tiles["second"].rows == 256:
            raise Failure("wrong")

    Search(MadeUp(fault), own_tiles).run(generic=False)
    assert own_tiles.read() == {"first": BEST, "second": BEST._replace(rows=128)}
    assert "REJECTED  rows=256 keys=128 warps=8 stages=5: (ring) wrong" in capsys.readouterr().out


def test_an_interrupted_search_keeps_its_finished_kernels_and_the_next_starts_from_them(own_tiles, capsys):
    def interrupt(tiles, mode):
        if tiles.get("second", START) != START:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Search(MadeUp(interrupt), own_tiles).run(generic=False)
    assert own_tiles.read() == {"first": BEST}
    Search(MadeUp(), own_tiles).run(generic=False)
    assert "3.55 before, 2.70 after, 4.40 built in" in capsys.readouterr().out
    Search(MadeUp(), own_tiles).run(generic=True)
    assert "4.40 before, 2.70 after" in capsys.readouterr().out


def test_wrong_starting_tiles_are_not_stored(own_tiles):
    def fault(tiles, mode):
        if mode == "ring":
            raise Failure("wrong")

    with pytest.raises(Failure, match="ring"):
        Search(MadeUp(fault), own_tiles).run(generic=False)
    assert own_tiles.read() == {}


class Faulty:
    def process(self):
        return os.getpid()

    def overflow(self):
        raise OutOfResources(300_000, 232_448, "shared memory")

    def poison(self):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def hang(self):
        time.sleep(600)

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_the_worker_is_replaced_after_any_fault_that_may_have_harmed_it():
    faults = {
        "overflow": "shared memory",
        "poison": "illegal",
        "hang": "no answer in 3 s",
        "crash": "status -9",
    }
    with closing(Worker(Faulty, timeout=30)) as worker:
        process = worker.call("process")
        for fault, message in faults.items():
            with pytest.raises(Failure, match=message):
                worker.call(fault, patience=0.1)
            previous, process = process, worker.call("process")
            assert (process == previous) == (fault == "overflow")
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
