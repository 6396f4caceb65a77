"""Makes a family's own rotary embedding exact at a million tokens, by running its code in float64.

In float32 an angle at position 1,000,000 is off by up to 0.03, and DeepSpeed casts the frequencies to bf16
along with the weights. Running the family's code keeps its scaling, its channel order and its mRoPE.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from msa_dist.models.conversion import Conversion, conversion_of
from msa_dist.models.overrides import Change
from msa_dist.op.tracing import untraced
from msa_dist.torch_internals import after_to_empty


def is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """A family may have one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    groups = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return [group for group in groups if "rope_type" in group]


def rope_types(config: Any) -> set[str]:
    return {rope["rope_type"] for rope in _ropes(config)}


def stops_slow_channels(config: Any) -> bool:
    """Whether a llama3 scaling leaves them under a quarter of a turn. Llama's own leave half or more."""
    return any(
        rope["factor"] * rope["original_max_position_embeddings"] > 4 * config.max_position_embeddings
        for rope in _ropes(config)
        if rope["rope_type"] == "llama3"
    )


class _Float64(TorchFunctionMode):
    """Whatever asks for float32 gets float64, and each of the `exact` tensors' ids stands for its value."""

    def __init__(self, exact: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._exact = exact

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        promotes = getattr(function, "__name__", "") not in ("matmul", "__matmul__", "einsum")

        def widened(value: Any) -> Any:
            if not promotes and isinstance(value, Tensor) and value.dtype == torch.float32:
                return self._exact.get(id(value), value).double()
            return torch.float64 if value is torch.float32 else self._exact.get(id(value), value)

        function = Tensor.double if function is Tensor.float else function
        args, kwargs = tree_map(widened, (args, kwargs or {}), is_leaf=lambda x: isinstance(x, torch.Size))
        return function(*args, **kwargs)


def _frequencies(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module.named_buffers(recurse=False) if name.endswith("inv_freq")}


def _from_config(module: Any) -> nn.Module:
    with torch.device("cpu"):
        return type(module)(module.config)


def _unless_changed(exact: Tensor | None, held: Tensor) -> Tensor:
    """`exact` if `held` is only a rounding of it, else `held`. It does not wait for the device."""
    if exact is None or exact.shape != held.shape:
        return held.double()
    if held.is_meta:
        return exact
    held, exact = held.double(), exact.to(held.device)
    was_narrow = (held == held.bfloat16()).all() | (held == held.half()).all()
    tolerance = torch.where(was_narrow, 1.01 * 2**-8 * exact.abs() + 2**-25, 1e-5 * exact.abs())
    return torch.where(((held - exact).abs() <= tolerance).all(), exact, held)


class ExactRotary:
    """Wraps a rotary module's forward. Frequencies that the user has changed stay the user's."""

    def __init__(self, module: nn.Module) -> None:
        # Copied now, before a cast can round them.
        self._at_conversion = {name: x.detach().clone() for name, x in _frequencies(module).items()}
        self._owner: nn.Module = module
        self._exact: dict[str, Tensor] | None = None

    def _find_exact(self, module: nn.Module) -> dict[str, Tensor]:
        """Not at the conversion, where `zero.Init` may be rounding every new tensor."""
        defined: dict[str, Tensor] = {}
        if list(inspect.signature(type(module)).parameters)[:1] == ["config"]:
            with _Float64({}):
                defined = _frequencies(_from_config(module))
        held = self._at_conversion if module is self._owner else _frequencies(module)
        return {name: _unless_changed(defined.get(name), x) for name, x in held.items()}

    @untraced
    def __call__(
        self, module: nn.Module, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._exact is None or module is not self._owner:
            self._exact, self._owner = self._find_exact(module), module
        self._exact = known = {name: exact.to(x.device) for name, exact in self._exact.items()}
        # Held until the end: longrope replaces its buffer, whose id a new tensor would then get.
        held = _frequencies(module)
        with _Float64({id(x): _unless_changed(known.get(name), x) for name, x in held.items()}):
            tables = forward(x, *args, **kwargs)
        if x.dtype == torch.float64:
            return tables
        narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        return tree_map_only(Tensor, lambda table: table.to(narrower.get(table.dtype, table.dtype)), tables)


def _rebuild(module: nn.Module) -> None:
    """Gives it the frequencies and the scale that its config defines."""
    fresh, device = _from_config(module), next(module.buffers()).device
    module._buffers.update({name: x.to(device) for name, x in fresh.named_buffers(recurse=False)})
    for name in [name for name in vars(module) if name.endswith("inv_freq")]:  # longrope caches its own
        delattr(module, name)
    vars(module).update({name: x for name, x in vars(fresh).items() if name not in vars(nn.Module())})


def make_exact(conversion: Conversion) -> None:
    for module in filter(is_rotary, conversion.backbone.modules()):
        conversion.wrap(module, Change.EXACT_ROPE, ExactRotary(module))
        if next(module.buffers()).is_meta:  # no checkpoint holds the frequencies
            after_to_empty(module, _rebuild)


def change_rope(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Sets these keys in a converted model's configs, and makes its frequencies anew."""
    for module in model.modules():
        for key, value in settings.items():
            if hasattr(getattr(module, "config", None), key):
                setattr(module.config, key, copy.deepcopy(value))
    conversion = conversion_of(model)
    for module in filter(is_rotary, conversion.backbone.modules()):
        _rebuild(module)
    make_exact(conversion)


def split_tables(tables: Any) -> tuple[Tensor, Tensor]:
    """Cosines and sines, from a pair or from one complex tensor."""
    return (tables.real, tables.imag) if isinstance(tables, Tensor) else (tables[0], tables[1])
