"""Notices when the indexers that `convert` made no longer fit the model's weights."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.sharded import local_part
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.torch_internals import after_to_empty, weights_of_calling_ddp


def _is_readable(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.dim() == 2 and not weight.is_meta


def _sample(indexer: Any) -> list[float] | None:
    """A few weights, which training changes and a cast does not. None if they cannot be read here."""
    weight = indexer.q_proj.weight
    return weight[0, :16].bfloat16().tolist() if _is_readable(weight) else None


def _mark_unset(indexer: nn.Module) -> None:
    """In the values, so that loading clears the mark however it is done."""
    for weight in indexer.parameters():
        weight.fill_(torch.nan)


class NewIndexers:
    """It knows them by the name of their attention module, until they are loaded."""

    def __init__(self, backbone: nn.Module) -> None:
        self._backbone = backbone
        self._samples: dict[str, list[float] | None] = {}  # as they were made
        self._stale: set[str] = set()  # other weights have been loaded under these
        self._unchecked: set[str] = set()  # made on the meta device
        backbone.register_load_state_dict_pre_hook(self._note_loading)

    def add(self, name: str, indexer: Any) -> None:
        self._samples[name] = _sample(indexer)
        self._stale.discard(name)
        if indexer.q_proj.weight.is_meta:
            self._unchecked.add(name)
            after_to_empty(indexer, _mark_unset)

    def forget(self) -> None:
        """All have been loaded."""
        self._samples, self._stale, self._unchecked = {}, set(), set()

    def are_untrained(self) -> bool:
        """Whether any is still as it was made, as far as its weights can be read here."""
        return self._any_unchanged(self._samples)

    def _any_unchanged(self, names: Collection[str]) -> bool:
        samples = ((self._samples[name], _sample(x)) for name, x in self._indexers(names).items())
        return any(then is None or now is None or then == now for then, now in samples)

    def _note_loading(self, backbone: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        held = dict(backbone.named_parameters(prefix=prefix.rstrip(".")))

        def changes(key: str) -> bool:
            comparable = _is_readable(held[key]) and _is_readable(state[key])
            return not comparable or not torch.equal(held[key], state[key].to(held[key]))

        for name in list(self._samples):
            keys = [key for key in state if key.startswith(f"{prefix}{name}.") and "lora_" not in key]
            if any(map(is_indexer_parameter, keys)):
                del self._samples[name]
                self._stale.discard(name)
            elif any(changes(key) for key in keys if key in held and state[key].dim() == 2):
                self._stale.add(name)

    def _indexers(self, names: Collection[str]) -> dict[str, nn.Module]:
        """Without those that are gone, as on another pipeline stage."""
        modules = dict(self._backbone.named_modules()) if names else {}
        return {name: modules[f"{name}.indexer"] for name in names if f"{name}.indexer" in modules}

    def check(self) -> None:
        """Called before each forward."""
        unchecked = (x for indexer in self._indexers(self._unchecked).values() for x in indexer.parameters())
        is_unset = any(weight.is_meta or local_part(weight).isnan().any() for weight in unchecked)
        if is_unset or self._any_unchanged(self._stale):
            raise RuntimeError(
                "the indexers were made before the model had its present weights, so they imitate nothing: "
                "call msa_dist.nn.reset_indexers(model), or load trained ones"
            )
        self._unchecked, self._stale = set(), set()
        known = weights_of_calling_ddp()
        if known and id(next(self._backbone.parameters())) in known:
            weights = (x for indexer in self._indexers(self._samples).values() for x in indexer.parameters())
            if any(weight.requires_grad and id(weight) not in known for weight in weights):
                raise RuntimeError(
                    "DistributedDataParallel took the model before it had these indexers, and would never "
                    "reduce their gradients: convert it first"
                )
