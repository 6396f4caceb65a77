"""What a recomputation must find as the forward left it, besides its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from msa_dist.torch_internals import HOOK_TABLES


class RandomState:
    """The CPU's and the device's generators as they are now, so that dropout can draw the same again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_cpu = torch.get_rng_state()
        self._on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        if self._on_gpu is not None:
            torch.cuda.set_rng_state(self._on_gpu, self._device)


class ModuleState:
    """The modes, hooks and forwards inside a module as they are now.

    A caller may call `eval()` or remove a hook before the backward, which would then recompute
    another function.
    """

    def __init__(self, root: nn.Module) -> None:
        self._saved = [
            (attributes, name, value.copy() if name in HOOK_TABLES else value)
            for attributes in map(vars, root.modules())
            for name in ("training", "forward", *HOOK_TABLES)
            for value in [attributes.get(name)]
        ]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs it in that state."""
        changed = [(own, name, value) for own, name, value in self._saved if own.get(name) != value]
        present = [(own, name, own.get(name)) for own, name, _ in changed]
        _assign(changed)
        try:
            return function(*args)
        finally:
            _assign(present)


def _assign(entries: list[tuple[dict[str, Any], str, Any]]) -> None:
    for attributes, name, value in entries:
        if value is None:
            attributes.pop(name, None)
        else:
            attributes[name] = value
