"""Reports each step: to metrics.jsonl, a progress bar, DeepSpeed's monitors and a profiler's trace."""

import contextlib
import itertools
import json
import logging
import math
import os
import resource
import statistics
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import Phase, mesh_of

log = logging.getLogger(__name__)

MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet")
_SHOWN = {
    "loss": "loss {:.4f}",
    "kl": "kl {:.4f}",
    "divergence": "divergence {:.4f}",
    "backbone_grad_norm": "grad norm {:.3g}",
    "indexer_grad_norm": "indexers' {:.3g}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "step_s": "{:.2f} s",
    "peak_memory_gib": "{:.1f} GiB",
}
_MEASURED = {"eval_loss": "eval_loss {:.4f}", "recall": "recall {:.3f}", "retrieval": "retrieval {:.0%}"}


class Reporter:
    """Writes the metrics, on rank 0. It drops the lines after step `done`, which will be taken again."""

    def __init__(self, output_dir: Path, done: int, phases: list[Phase], monitors: dict[str, Any]) -> None:
        from deepspeed.monitor.config import get_monitor_config
        from deepspeed.monitor.monitor import MonitorMaster

        self._file = (output_dir / "metrics.jsonl").open("a+b", buffering=0)
        self._file.seek(0)
        lines = self._file.read().splitlines(keepends=True)
        self._file.truncate(sum(map(len, itertools.takewhile(lambda line: _step(line) <= done, lines))))
        self._monitor = MonitorMaster(get_monitor_config(monitors))
        self._phases, self._steps = phases, phases[-1].steps[-1]
        self._paces: deque[float] = deque(maxlen=9)  # the latest steps' seconds for a token
        # disable=None shows the bar on a terminal only; a log file gets the lines.
        self._bar = tqdm(total=self._steps, initial=done, unit="step", disable=None, leave=False)

    def report(self, metrics: dict[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if isinstance(value, float)}
        unwritable = {key: None for key, value in numbers.items() if not math.isfinite(value)}
        self._file.write(json.dumps(metrics | unwritable).encode() + b"\n")
        self._monitor.write_events(
            [(f"train/{key}", value, metrics["step"]) for key, value in numbers.items()]
        )
        self._bar.write("\n".join(self._lines(metrics)))
        sys.stdout.flush()
        self._bar.update()

    def _lines(self, metrics: dict[str, Any]) -> Iterator[str]:
        def shown(forms: dict[str, str]) -> str:
            return "  ".join(form.format(metrics[key]) for key, form in forms.items() if key in metrics)

        left = tqdm.format_interval(self._seconds_left(metrics["step"], metrics["step_s"]))
        yield f"step {metrics['step']}/{self._steps}  {metrics['phase']}  {shown(_SHOWN)}  {left} left"
        if measured := shown(_MEASURED):
            yield f"  {measured}"
        for name in ("kl", "recall"):
            if layers := [f"{x:.2f}" for key, x in metrics.items() if key.startswith(f"{name}/")]:
                yield f"  {name} by layer: {' '.join(layers)}"

    def _seconds_left(self, step: int, seconds: float) -> float:
        """At this phase's pace for each token, where a frozen step has a third of the arithmetic."""
        work = {x: x.batch_size * x.seq_len / (3 if x.frozen else 1) for x in self._phases}
        phase = next(x for x in self._phases if step in x.steps)
        if step == phase.steps[0]:
            self._paces.clear()
        self._paces.append(seconds / work[phase])
        ahead = sum(work[x] * len(range(max(step + 1, x.steps.start), x.steps.stop)) for x in work)
        return ahead * statistics.median_low(self._paces)

    def flush(self) -> None:
        """Syncs the file, so that no checkpoint outlives the lines of its steps."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._bar.close()
        self._file.close()


def _step(line: bytes) -> float:
    """A line's step; infinite if a crash has torn the line."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


def peak_memory_gib(device: torch.device) -> float:
    """On a GPU, the most that was allocated since the last call; on the CPU, the most ever resident."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / 2**30


@contextlib.contextmanager
def profiled(recipe: Recipe, step: int) -> Iterator[None]:
    """Traces a step of `log.profile` on each pipeline stage's first rank; the others do the same work."""
    mesh = mesh_of(recipe)
    if step not in recipe.log.profile or mesh.rank_in_pipeline_stage > 0:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = Path(recipe.output_dir, "profile", f"step-{step}-rank-{mesh.rank}.json.gz")
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    log.info("Wrote %s", path)
