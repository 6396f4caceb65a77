"""What the wrappers around a model's and a backbone's forward share: keywords, and who is calling."""

import difflib
import inspect
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from msa_dist.models.run.attention import HARMLESS_KEYWORDS
from msa_dist.nn.packing import Packing
from msa_dist.parallel import ContextParallel, Layout

BACKBONE_KEYWORDS = ("layout", "dense", "kl_scale", "index_share", "selection", "observer", "index_loss")
LOSS_KEYWORDS = ("shift_labels", "num_items_in_batch", "return_logits", "return_log_probs")
_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it within the versions that we support
_HINTS = {"cu_seqlens": "mark packed documents by position_ids that start again"}
_MEMORY_NOTE = (
    "To save memory, call the model with return_logits=False, and use msa_dist.nn.recompute_layers (with a "
    "lower keep_gib, then offload=True) and msa_dist.nn.tile_mlp, or a higher context-parallel degree."
)


class Supervisor(Protocol):
    """A trainer's hold on the model calls of one of its steps."""

    cp: ContextParallel | None  # shares each call's tokens; its ranks all get the whole result
    wants_logits: bool  # of a call with labels
    repeats: int  # how often `num_items_in_batch` counts each label; the trainer's factor makes up for it

    def wants_index_loss(self) -> bool: ...

    def kl_scale(self, tokens: int) -> float | None:
        """That of the fast path, if this call may take it."""

    def note(self, kl: Tensor, tokens: int) -> Callable[[], float | Tensor]:
        """Takes this rank's share of the mean over `tokens`. The result gives the whole mean's weight."""


@dataclass
class OuterCall:
    """Passes between a backbone and the wrapper around it, past the family's code, which knows none of it."""

    backbone: Any
    options: dict[str, Any]
    keeps_shards: bool = False  # under a supervisor's `cp`, the last hidden state is not gathered
    made_mask: bool = False  # the attention mask is not the caller's, and marks no padding
    # The backbone fills in the rest.
    packing: Packing | None = None
    layout: Layout | None = None  # the one that it made, if it left the hidden state sharded
    kl: Tensor | None = None
    kl_weight: Callable[[], float | Tensor] | None = None


supervisor: ContextVar[Supervisor | None] = ContextVar("msa_supervisor", default=None)
outer_call: ContextVar[OuterCall | None] = ContextVar("msa_outer_call", default=None)


class WrappedForward:
    """Stands around a module's forward, on the instance. Hooks would miss peft, which calls `forward`."""

    def __init__(self, module: nn.Module, around: Callable[..., Any], keywords: Collection[str]) -> None:
        self._module, self._around, self._patched = module, around, vars(module).get("forward")
        own = list(inspect.signature(partial(type(module).forward, module)).parameters.values())
        named = [parameter for parameter in own if parameter.kind is not parameter.VAR_KEYWORD]
        self._names = [parameter.name for parameter in named]
        ours = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in keywords
            if name not in self._names
        ]
        # Trainer keeps the columns that it names, and `generate` the keywords.
        self.__signature__ = inspect.Signature([*named, *ours, *own[len(named) :]])

    @torch._disable_dynamo(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self._names):
            raise TypeError(f"forward takes at most {len(self._names)} positional arguments")
        keywords = dict(**dict(zip(self._names, args, strict=False)), **kwargs)
        caches = [cache for name in _CACHE_NAMES if (cache := keywords.pop(name, None)) is not None]
        if caches:
            keywords["cache" if "cache" in self._names else "past_key_values"] = caches[0]
        inner = self._patched or partial(type(self._module).forward, self._module)
        try:
            return self._around(self._module, inner, keywords)
        except torch.OutOfMemoryError as error:
            if _MEMORY_NOTE not in getattr(error, "__notes__", ()):
                error.add_note(_MEMORY_NOTE)
            raise


def cache_of(keywords: dict[str, Any]) -> Any:
    return keywords.get("cache", keywords.get("past_key_values"))


def take(keywords: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Removes them, and returns those that are not None."""
    return {name: value for name in names if (value := keywords.pop(name, None)) is not None}


def refuse_unknown(keywords: dict[str, Any], known: Collection[str]) -> None:
    """transformers would hand an unknown keyword down to the attention, and nothing would use it."""
    known = {*known, *HARMLESS_KEYWORDS, *_CACHE_NAMES}
    for name, value in keywords.items():
        if name not in known and value is not None:
            close = difflib.get_close_matches(name, [*known, *BACKBONE_KEYWORDS, *LOSS_KEYWORDS], n=1)
            hint = _HINTS.get(name, f"did you mean {close[0]}?" if close else "leave it out")
            if name in LOSS_KEYWORDS:
                hint = "it belongs to the model with the head, not to its backbone"
            raise ValueError(f"the model has no use for the keyword {name}: {hint}")


def as_asked(output: Any, config: Any, return_dict: bool | None) -> Any:
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()
