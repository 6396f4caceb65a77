"""What a recomputation must find as the forward left it, besides its inputs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from msa_dist.torch_internals import in_state, read_state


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
        # The wrappers of `torch.compile` and TorchScript have no mode of their own.
        self._saved = [
            (module, read_state(module)) for module in root.modules() if "training" in vars(module)
        ]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs it in that state."""
        with ExitStack() as stack:
            for module, state in self._saved:
                if read_state(module) != state:
                    stack.enter_context(in_state(module, state))
            return function(*args)
