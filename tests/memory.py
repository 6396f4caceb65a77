"""Measures tensor memory on the CPU."""

import re
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(function):
    """The most that the tensors made during `function()` take at one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def resident_growth(work):
    """How far the process's resident bytes rise at most during `work`."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
