"""Measures tensor memory on the CPU."""

import gc
import re
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


def _live_bytes(function):
    gc.collect()  # or freeing an earlier test's tensors would count against the function's
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0)


def peak_bytes(function):
    """The most that the tensors made during `function()` take at one time."""
    return int(_live_bytes(function).max())


def net_bytes(function):
    """What the tensors made during `function()` still take at its end."""
    return int(_live_bytes(function)[-1])


def resident_growth(work):
    """How far the process's resident bytes rise at most during `work`."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
