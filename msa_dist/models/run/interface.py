"""The keywords that a converted model takes and the fields that it returns, beside its family's."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.utils import TransformersKwargs

PASS_KEYWORDS = ("layout", "dense", "kl_scale", "index_share", "selection", "observer", "index_loss")
LOSS_KEYWORDS = ("shift_labels", "num_items_in_batch", "return_logits", "return_log_probs", "msa_teacher")
CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it within the versions that we support
# transformers hands these down to every attention function, and none changes what a converted layer does.
HARMLESS_KEYWORDS = frozenset(
    {*TransformersKwargs.__annotations__, "cache_position", "labels", "logits_to_keep", "return_dict"}
    | {"shift_labels", "token_type_ids", "use_cache"}
)
_HINTS = {"cu_seqlens": "mark packed documents by position_ids that start again"}


@functools.cache
def _parameter_names(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as keywords, with any cache under the name that the family uses."""
    names = _parameter_names(type(module).forward)
    if len(args) > len(names):
        raise TypeError(f"forward takes at most {len(names)} positional arguments")
    keywords = dict(**dict(zip(names, args, strict=False)), **kwargs)
    for cache in take(keywords, CACHE_NAMES).values():
        keywords["cache" if "cache" in names else "past_key_values"] = cache
    return keywords


def take(keywords: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Removes these names, and returns those whose value is not None."""
    return {name: value for name in names if (value := keywords.pop(name, None)) is not None}


def refuse_unknown(keywords: dict[str, Any], known: Collection[str]) -> None:
    """transformers would hand an unknown keyword down to the attention, and nothing would use it."""
    known = {*known, *HARMLESS_KEYWORDS, *CACHE_NAMES}
    for name, value in keywords.items():
        if name not in known and value is not None:
            close = difflib.get_close_matches(name, [*known, *PASS_KEYWORDS, *LOSS_KEYWORDS], n=1)
            hint = _HINTS.get(name, f"did you mean {close[0]}?" if close else "leave it out")
            if name in LOSS_KEYWORDS:
                hint = "pass it to the model with the head; a patched forward must call the one it found"
            raise ValueError(f"the model has no use for the keyword {name}: {hint}")


def cache_of(keywords: dict[str, Any]) -> Any:
    return keywords.get("cache", keywords.get("past_key_values"))


def batch_inputs(keywords: dict[str, Any]) -> Tensor:
    """`input_ids` or `inputs_embeds`."""
    input_ids, inputs_embeds = keywords.get("input_ids"), keywords.get("inputs_embeds")
    inputs, dims = (input_ids, 2) if inputs_embeds is None else (inputs_embeds, 3)
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    if inputs.dim() != dims or not inputs.numel():
        raise ValueError(f"the inputs have shape {tuple(inputs.shape)}; they must start with [batch, tokens]")
    return inputs


def text_positions(keywords: dict[str, Any]) -> Tensor | None:
    """The `position_ids` that mark documents.

    mRoPE's three axes stand still or go back within an image, so only a fourth before them counts.
    """
    position_ids = keywords.get("position_ids")
    if position_ids is None or position_ids.dim() != 3:
        return position_ids
    return position_ids[0] if len(position_ids) == 4 else None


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
