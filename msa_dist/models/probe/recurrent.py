"""Recognises the modules that mix tokens by a convolution or a recurrence."""

from typing import Any

from torch import nn

from msa_dist.models import recurrent
from msa_dist.models.anatomy import Mixer
from msa_dist.models.probe.replica import Replica


def is_recurrent(module: nn.Module) -> bool:
    """`A_log` is the decay of a delta rule's or a scan's state."""
    convolves = any(isinstance(x, nn.Conv1d) and x.kernel_size != (1,) for x in module.children())
    return convolves or "A_log" in module._parameters


def recurrent_mixer(replica: Replica, name: str, module: nn.Module, arguments: Any) -> Mixer:
    return (recurrent.Recurrence if "A_log" in module._parameters else recurrent.Convolution)(name)
