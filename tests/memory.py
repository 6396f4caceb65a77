"""Measures tensor memory on the CPU."""

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(function):
    """The most that the tensors made during `function()` take at one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())
