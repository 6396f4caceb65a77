"""Makes a family's own rotary embedding exact at a million tokens, by running its code in float64.

In float32 an angle at position 1,000,000 is off by up to 0.03, and DeepSpeed casts the frequencies to bf16
along with the weights. Running the family's code keeps its scaling, its channel order and its mRoPE.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from msa_dist.op.tracing import untraced


def is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers)


def rope_types(config: Any) -> set[str]:
    """A family may have one kind for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    groups = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return {group["rope_type"] for group in groups if "rope_type" in group}


class _Float64(TorchFunctionMode):
    """Whatever asks for float32 gets float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(widened, args), **{name: widened(x) for name, x in (kwargs or {}).items()})


class ExactRotary:
    """The forward of a rotary module. Its float64 copy is outside the model, where no cast reaches it."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._exact: nn.Module | None = None

    @untraced
    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        with _Float64():
            # Not in the constructor: there `zero.Init` rounds every new tensor to the model's dtype.
            if self._exact is None:
                with torch.device("cpu"):
                    self._exact = type(self._module)(self._module.config)
            tables = self._exact.to(x.device)(x, *args, **kwargs)
        if x.dtype == torch.float64:
            return tables
        narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        return tree_map_only(Tensor, lambda table: table.to(narrower.get(table.dtype, table.dtype)), tables)


def change_rope(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Sets these keys in a converted model's configs, from which its tables are then made anew."""
    for module in model.modules():
        for key, value in settings.items():
            if hasattr(getattr(module, "config", None), key):
                setattr(module.config, key, copy.deepcopy(value))
    make_exact(model)


def make_exact(backbone: nn.Module) -> None:
    for module in filter(is_rotary, backbone.modules()):
        module.forward = ExactRotary(module)
