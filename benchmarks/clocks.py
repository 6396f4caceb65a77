"""Ways to time work on a GPU."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.profiler import ProfilerActivity, profile


def elapsed_ms(work: Callable[[], object], seconds: float = 1.0) -> float:
    """The median of runs queued back to back, as in training, so waits for the host count."""
    started = time.perf_counter()
    marks = [torch.cuda.Event(enable_timing=True)]
    marks[0].record()
    while len(marks) <= 3 or time.perf_counter() - started < seconds:
        work()
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
        marks[-2].synchronize()  # the host stays at most one run ahead
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))


def once_ms(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started)


class KernelClock:
    """Adds up kernels' own times under labels. The profiler slows later launches, so use it last."""

    def __init__(self) -> None:
        self.label: Hashable = None
        self._labels: list[Hashable] = []
        self._marker = torch.zeros(1, device="cuda")

    def switch(self, label: Hashable) -> None:
        self.label = label
        self._labels.append(label)
        self._marker.erf_()  # a kernel that nothing else launches, to find this place in the trace

    @contextmanager
    def measure(self) -> Iterator[dict[Hashable, dict[str, float]]]:
        """After the block, the result holds the milliseconds of each label's kernels, by name."""
        times: dict[Hashable, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._labels.clear()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            yield times
            torch.cuda.synchronize()
        events = [
            event for event in trace.profiler.kineto_results.events() if event.device_type().name == "CUDA"
        ]
        label = None
        for event in sorted(events, key=lambda event: event.start_ns()):
            if "erf_kernel" in event.name():
                label = self._labels.pop(0)
            else:
                times[label][event.name()] += event.duration_ns() / 1e6
        if self._labels:
            raise RuntimeError(f"the trace lost {len(self._labels)} markers")
