"""Compiles, checks and times the kernels with given tiles."""

import functools
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.runtime import KernelInterface

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import Heads
from msa_dist.kernels.tile_store import Table
from msa_dist.kernels.triton import TritonBackend, tuning
from msa_dist.tune.step import Mode, Shape, Step

# The modes that are timed. A dense step has an eighth of the tokens, and so a small share of the time.
TIMED = {"sparse": Mode(), "dense": Mode(dense=True)}
_VARIANTS = {
    "deterministic ring": Mode(ordered_ring=True),
    "index loss alone": Mode(attention_grads=False, index_grads=False),
    "frozen backbone": Mode(attention_grads=False, kl=False),
    "no indexer": Mode(kl=False, index_grads=False),
    "float16 and FP8": Mode(other_dtypes=True),
    "other heads": Mode(other_heads=True),
    "cute": Mode(backend="auto"),  # which inherits some of Triton's kernels
}
MODES = TIMED | {
    f"{kind}, {name}": mode._replace(dense=kind == "dense")
    for kind in TIMED
    for name, mode in _VARIANTS.items()
}
MODES["candidates"] = Mode(candidates=True)
MODES["candidates in FP8"] = Mode(candidates=True, other_dtypes=True)
_TIMING_SECONDS = 0.2


class WrongResult(Exception):
    pass


def _error(found: Tensor, expected: Tensor) -> float:
    """That of the worst token, since an average over all would hide a few wrong rows."""
    found, expected = (torch.atleast_2d(x).flatten(1).float() for x in (found, expected))
    sizes = expected.norm(dim=1)
    return float(((found - expected).norm(dim=1) / (sizes + sizes.mean())).max())


@contextmanager
def _trying(tiles: Table, mode: Mode, generic: bool = False) -> Iterator[dict[str, tuning.Space]]:
    # Deterministic mode also fills new tensors with NaN, which shows any result that a kernel never writes.
    torch.use_deterministic_algorithms(mode.ordered_ring, warn_only=True)
    try:
        with mock.patch.object(tuning, "trial", tuning.Trial(tiles, generic, {})) as trial:
            yield trial.asked
    finally:
        torch.use_deterministic_algorithms(False)


class Bench:
    device = torch.device("cuda")

    def __init__(self, shape: Shape, tokens: int) -> None:
        # Two documents with ragged ends, the longer with more blocks than a query may take.
        bounds = (0, shape.block_size + 3, (shape.topk + 5) * shape.block_size - 5)
        other = shape._replace(heads=Heads(3, 1, 1), index_key_heads=1)
        self._checked = [Step(sizes, bounds, self.device) for sizes in (shape, other)]
        self._timed = [Step(shape, (0, length), self.device) for length in (tokens, tokens // 8)]
        self._reference = functools.cache(Step.reference)

    def clock(self) -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    def modes(self) -> list[str]:
        has_cute = type(load_backend("auto", self.device)) is not TritonBackend and not tuning.INTERPRETED
        return [name for name, mode in MODES.items() if has_cute or mode.backend == "triton"]

    def compile(self, tables: Sequence[Table], modes: Sequence[str]) -> None:
        """Fills Triton's cache on all cores. What fails here fails again, and is reported, in `check`."""
        unlaunched = mock.patch.object(
            KernelInterface,
            "__getitem__",
            lambda kernel, grid: functools.partial(kernel.run, grid=grid, warmup=True),
        )
        cores = ThreadPoolExecutor(min(32, len(os.sched_getaffinity(0))))
        with cores, triton.AsyncCompileMode(cores, ignore_errors=True):
            for tiles in tables:
                for mode in (MODES[name] for name in modes if MODES[name].backend == "triton"):
                    step = self._checked[mode.other_heads]
                    with _trying(tiles, mode):
                        stages = step.stages(mode, {}, step.selection)
                        stage = next(stages)
                        while stage:
                            # The host reads a plan, so that has to be real.
                            with nullcontext() if stage == "plan" else unlaunched:
                                stage = next(stages, "")

    def check(self, tiles: Table, name: str, generic: bool = False) -> dict[str, tuning.Space]:
        """Raises unless the mode's results are the reference's. Returns the entries that it used."""
        mode = MODES[name]
        step = self._checked[mode.other_heads]
        found: dict[str, Tensor] = {}
        again: dict[str, Tensor] = {}
        with _trying(tiles, mode, generic) as asked:
            for results in (found, again) if mode.ordered_ring else (found,):
                list(step.stages(mode, results, step.selection))
        if differing := [key for key in again if not torch.equal(found[key], again[key])]:
            raise WrongResult(f"two runs differ in {', '.join(differing)}")
        selection = step.reference_selection(candidates=True) if mode.candidates else step.selection
        if not mode.dense and not torch.equal(found.pop("selection"), selection):
            raise WrongResult("the selected blocks differ from the reference's")
        expected = self._reference(step, mode.dense)
        errors = {key: _error(value, expected[key]) for key, value in found.items()}
        tolerance = max(1e-5, 2.5 * torch.finfo(found.get("out", expected["out"]).dtype).eps)
        if wrong := [f"{key} by {error:.1e}" for key, error in errors.items() if not error <= tolerance]:
            raise WrongResult(f"results differ from the reference's: {', '.join(wrong)}")
        return asked

    def seconds(self, tiles: Table, name: str, entry: str | None = None) -> float:
        """Of a timed mode's step, or of those stages of it that use the entry."""
        mode = TIMED[name]
        with _trying(tiles, mode) as asked:
            self._lap(mode, entry, asked)  # fills the allocator's cache
            end = self.clock() + _TIMING_SECONDS
            laps = [self._lap(mode, entry, asked)]
            while self.clock() < end:
                laps.append(self._lap(mode, entry, asked))
        return statistics.median(laps)

    def _lap(self, mode: Mode, entry: str | None, asked: dict[str, tuning.Space]) -> float:
        stages, seconds = self._timed[mode.dense].stages(mode, {}), 0.0
        stage = next(stages)
        while stage:
            asked.pop(entry or "", None)
            start, stage = self.clock(), next(stages, "")
            if entry is None or entry in asked:
                seconds += self.clock() - start
        return seconds
