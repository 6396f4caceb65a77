"""Adds our fields to a family's output."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor


@functools.cache
def _extended(base: type) -> type:
    fields = [
        (name, Tensor | None, dataclasses.field(default=None)) for name in ("lm_loss", "kl", "log_probs")
    ]
    members = {"__reduce__": lambda self: (extended_output, (base, dict(self)))}
    return dataclasses.make_dataclass(f"MSA{base.__name__}", fields, bases=(base,), namespace=members)


def extended_output(base: type, values: Mapping[str, Any]) -> Any:
    """An instance of a subclass of `base` that also has `lm_loss`, `kl` and `log_probs`."""
    return _extended(base)(**values)


def as_asked(output: Any, config: Any, return_dict: bool | None) -> Any:
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()
