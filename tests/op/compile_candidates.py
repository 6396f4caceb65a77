"""Compiles the candidates of `msa-dist tune` for one architecture, with no GPU, and prints their needs.

python -m tests.op.compile_candidates ARCH [all]

It takes each kernel's smallest neighbour, or all those of a search's first round.
"""

import json
import math
import sys
from unittest import mock

import torch
import triton

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.triton import TritonBackend, tuning
from msa_dist.tune.bench import TIMED, Bench
from msa_dist.tune.search import neighbours
from msa_dist.tune.step import Shape, Step
from tests.op.compile_kernels import AbsentGpu, compile_instead_of_launching

SHAPE = Shape(Heads(16, 1, 1), 1, 128, 128, 128, 16)


class BenchWithoutGpu(Bench):
    device = torch.device("cpu")


def launch(step, tiles):
    """Runs the timed modes, and returns the entries that they use."""
    tuning.trial = tuning.Trial(tiles, True, {})
    for mode in TIMED.values():
        list(step.stages(mode, {}, step.selection))
    return tuning.trial.asked


if __name__ == "__main__":
    arch = int(sys.argv[1])
    TritonBackend.check = lambda *_: None
    triton.runtime.driver.set_active(AbsentGpu(arch))
    step = Step(SHAPE, (0, 256), BenchWithoutGpu.device)
    with mock.patch.object(triton.JITFunction, "run"):
        spaces = launch(step, {})
    start, candidates = {entry: space.start for entry, space in spaces.items()}, []
    for entry, space in spaces.items():
        near = sorted(neighbours(*space), key=lambda tiles: math.prod(filter(None, tiles)))
        candidates += [(entry, tiles) for tiles in (near if sys.argv[2:] else near[:1])]
    # A plan's kernels are launched even then, and here they cannot be.
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, warmup, **options: run(*args, warmup=True, **options)
    BenchWithoutGpu(SHAPE, 8).compile(
        [start, *(start | {entry: tiles} for entry, tiles in candidates)], TIMED
    )

    compiled, late, needs = compile_instead_of_launching(arch), [], []
    triton.knobs.runtime.jit_cache_hook = lambda **details: late.append(details["repr"])
    launch(step, start)
    for entry, tiles in candidates:
        known = set(compiled)
        launch(step, start | {entry: tiles})
        shared = [compiled[key].metadata.shared for key in compiled.keys() - known]
        needs.append({"entry": entry, "tiles": tiles, "shared": shared})
    print(json.dumps({"start": start, "candidates": needs, "late": late}))
