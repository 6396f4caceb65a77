"""Recognises the modules that mix tokens by a convolution or a recurrence."""

import contextlib
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.anatomy import Place
from msa_dist.models.probe.replica import TOKENS, agree
from msa_dist.models.recurrent_forwards import FORWARDS, Forward
from msa_dist.parallel.peers import ALONE
from msa_dist.recurrent.torch_scans import TorchScans

_SCALES = (0.05, 20)  # of the input, so that a clamp or another epsilon shows


def is_recurrent(module: nn.Module) -> bool:
    """`A_log` is the decay of a delta rule's or a scan's state."""
    convolves = any(isinstance(x, nn.Conv1d) and x.kernel_size != (1,) for x in module.children())
    return convolves or "A_log" in module._parameters


def find_forward(
    module: nn.Module, arguments: Mapping[Place, Any], output: Any, stressed: set[Any]
) -> tuple[Place, Forward] | None:
    """The place of the hidden states, and the forward that gives the module's `output` from those alone.

    `stressed` collects what has also agreed on other scales. Once will do, and the family's own scan is slow.
    """
    tensors = [place for place, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()]
    if len(tensors) != 1 or (hidden := arguments[tensors[0]]).shape[:-1] != (1, TOKENS):
        return None
    scans = TorchScans(torch.tensor([0, TOKENS]), ALONE, hidden.device)
    for forward in FORWARDS:
        others = [] if (type(module), forward) in stressed else [scale * hidden for scale in _SCALES]
        cases = chain([(hidden, output)], ((x, module(x)) for x in others))
        with contextlib.suppress(Exception):  # the module has other parts
            if all(agree(forward(module, scans, x[0])[None], expected) for x, expected in cases):
                stressed.add((type(module), forward))
                return tensors[0], forward
    return None
