"""Placeholders for the weights that a rank does not hold: they have a shape, but are never read or stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Skipped = Callable[[str], bool]  # from a weight's name to whether this rank leaves it out


def inside(modules: Iterable[str]) -> Skipped:
    """Skips the weights of these modules."""
    prefixes = tuple(f"{name}." for name in modules)
    return lambda name: name.startswith(prefixes)


def stand_in(shape: Iterable[int], dtype: torch.dtype) -> nn.Parameter:
    """A placeholder: one NaN, expanded to `shape`."""
    # On the meta device a new indexer would draw no random numbers, and so change later ones.
    return nn.Parameter(torch.full((), torch.nan, dtype=dtype).expand(*shape))


def weights_on_meta() -> RemovableHandle:
    """A context in which new weights go to the meta device, while buffers keep their memory."""

    def moved(_module: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return nn.Parameter(weight.to("meta")) if weight.requires_grad and not weight.is_meta else None

    return nn.modules.module.register_module_parameter_registration_hook(moved)  # type: ignore[arg-type]


def hide_from_loading(model: Any, skipped: Skipped) -> RemovableHandle:
    """A context in which `from_pretrained` leaves these weights unread, on the meta device."""
    hidden = {name for name, weight in model.named_parameters() if weight.requires_grad and skipped(name)}
    for pair in model.all_tied_weights_keys.items():  # the files may have either name
        if not hidden.issuperset(pair):
            hidden.difference_update(pair)
    unread = {re.escape(name.removeprefix(f"{model.base_model_prefix}.")) for name in hidden}
    model._keys_to_ignore_on_load_unexpected = unread.union(model._keys_to_ignore_on_load_unexpected or ())

    def drop(_model: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for name in hidden:
            del state[name]

    return model.register_state_dict_post_hook(drop)


def leave_meta(model: Any, skipped: Skipped) -> None:
    """Gives each weight on the meta device empty memory, or a placeholder if all its names are `skipped`."""
    model.tie_weights(recompute_mapping=False)
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.is_meta:
            names[weight].append(name)
    for weight, own in names.items():
        if all(map(skipped, own)):
            new = stand_in(weight.shape, weight.dtype)
        else:
            new = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype))
        for module, _, leaf in (name.rpartition(".") for name in own):
            setattr(model.get_submodule(module), leaf, new)
