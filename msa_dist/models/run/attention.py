"""Where transformers' attention layers hand over: the registered function, and hooks that feed it."""

import copy
import sys
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import TransformersKwargs

from msa_dist.models.anatomy import AttentionLayer, Place
from msa_dist.models.run.cache import with_index_keys
from msa_dist.models.run.masks import MaskRequest
from msa_dist.nn.indexer import Index

IMPLEMENTATION = "msa"
KEYWORD = "msa_pass"
SINKS = "s_aux"

# transformers hands these down to every attention function, and none changes what a converted layer does.
HARMLESS_KEYWORDS = frozenset(
    {*TransformersKwargs.__annotations__, "cache_position", "labels", "logits_to_keep", "return_dict"}
    | {"shift_labels", "token_type_ids", "use_cache"}
)
_FEATURES = {
    "softcap": "soft-capping of attention scores",
    "position_bias": "a bias on attention scores",
    "indices": "sparse attention of its own",
    "block_indices": "sparse attention of its own",
}


class Visit(NamedTuple):
    """What the attention function needs from its module's arguments, which transformers does not pass on."""

    forward_pass: Any
    hidden: Tensor
    tables: Any
    cached_index: list[Index | None]  # one entry once the layer has updated a cache


def argument(place: Place | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(place, int):
        return args[place]
    return None if place is None else kwargs[place]


def check_keywords(keywords: Mapping[str, Any], passed_down: Collection[str] = ()) -> None:
    """Raises if the layer asks its attention function for anything that the op does not compute."""
    if dropout := keywords.get("dropout"):
        raise ValueError(
            f"attention_dropout is {dropout}; MSA has no attention dropout: load the model with "
            "attention_dropout=0.0, or whatever its config calls that"
        )
    if keywords.get("is_causal") is False:
        raise ValueError("the model asks for is_causal=False; MSA is causal")
    understood = {"dropout", "scaling", "sliding_window", SINKS, *HARMLESS_KEYWORDS, *passed_down}
    for name, value in keywords.items():
        if name not in understood and value is not None and value is not False:
            feature = _FEATURES.get(name, "a feature that msa_dist does not know")
            raise ValueError(f"the model's attention has {feature} ({name}), which MSA does not compute")


def eager_attention(module: nn.Module) -> Any:
    """The definition of this layer's attention, which stands in the file of its class."""
    files = (sys.modules.get(cls.__module__) for cls in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, dim]` after RoPE, and returns `[batch, tokens, heads, dim]`."""
    visit = keywords.pop(KEYWORD, None)
    # Cross-attention has no `msa_layer`, nor has a dense model that was built from a converted one's config.
    if not hasattr(module, "msa_layer") or visit.forward_pass.leaves_to_transformers(module.msa_layer):
        implementation = "sdpa" if keywords.keys().isdisjoint({*_FEATURES, SINKS}) else "eager"
        if isinstance(attention_mask, MaskRequest):
            attention_mask = attention_mask.build(implementation)
        function = ALL_ATTENTION_FUNCTIONS.get(implementation) or eager_attention(module)
        return function(module, query, key, value, attention_mask, **keywords)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return visit.forward_pass.attend(module, visit, q, k, v, attention_mask, keywords), None


def find_pass(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The `ForwardPass` among a module's arguments, or None."""
    masks = (x.forward_pass for x in (*args, *kwargs.values()) if isinstance(x, MaskRequest))
    carried = kwargs.get(KEYWORD) or next(masks, None)
    return carried.forward_pass if isinstance(carried, Visit) else carried


def _feed(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    layer: AttentionLayer = module.msa_layer
    if (forward_pass := find_pass(args, kwargs)) is None:
        raise RuntimeError(
            f"the attention of layer {layer.number} was called without the {KEYWORD} keyword, which holds "
            "its packing and selections: call the model or its backbone, and let any wrapper pass keywords on"
        )
    visit = Visit(
        forward_pass, argument(layer.hidden, args, kwargs), argument(layer.tables, args, kwargs), []
    )

    def prepared(x: Any) -> Any:
        if not isinstance(x, Cache):
            return x
        return with_index_keys(x, partial(forward_pass.index, module, visit), visit.cached_index)

    return tuple(map(prepared, args)), {**{name: prepared(x) for name, x in kwargs.items()}, KEYWORD: visit}


def _build_masks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    packing = getattr(find_pass(args, kwargs), "packing", None)

    def built(x: Any) -> Any:
        return x.build(module.config._attn_implementation, packing) if isinstance(x, MaskRequest) else x

    return tuple(map(built, args)), {name: built(x) for name, x in kwargs.items() if name != KEYWORD}


def take_over(attention: Any, layer: AttentionLayer) -> None:
    attention.msa_layer = layer
    attention.config._attn_implementation_internal = IMPLEMENTATION
    attention.register_forward_pre_hook(_feed, with_kwargs=True)


def leave_native(attention: Any, implementation: str) -> None:
    """The layer goes on with the kernels that the model was loaded with."""
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation_internal = implementation
    attention.register_forward_pre_hook(_build_masks, with_kwargs=True)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, MaskRequest)
