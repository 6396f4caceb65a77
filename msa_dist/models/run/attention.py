"""The attention function that a converted model registers with transformers."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from msa_dist.models.run.forward_pass import KEYWORD
from msa_dist.models.run.keywords import HARMLESS_KEYWORDS
from msa_dist.models.run.masks import MaskRequest
from msa_dist.models.transformers_internals import attention_of
from msa_dist.models.user_code import package_of

IMPLEMENTATION = "msa"
SINKS = "s_aux"
ATTEND = "msa_attend"  # the keyword by which a converted layer's mixer passes its `_attend`

_FEATURES = {
    "softcap": "soft-capping of attention scores",
    "position_bias": "a bias on attention scores",
    "indices": "sparse attention of its own",
    "block_indices": "sparse attention of its own",
}


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, dim]` after RoPE, and returns `[batch, tokens, heads, dim]`."""
    in_a_pass = keywords.pop(KEYWORD, None) is not None
    if (of_mixer := keywords.pop(ATTEND, None)) is not None:
        return of_mixer(module, query, key, value, attention_mask, keywords)
    if in_a_pass and getattr(module, "is_causal", False):
        raise RuntimeError(
            f"a {type(module).__name__} was added, replaced or patched after convert, and would run dense: "
            "let a patched forward call the forward that was there, and change modules before convert"
        )
    # Cross-attention, or a dense model that was built from a converted one's config.
    return attend_densely(module, query, key, value, attention_mask, keywords)


def attend_densely(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """With transformers' own attention."""
    implementation = "sdpa" if keywords.keys().isdisjoint({*_FEATURES, SINKS}) else "eager"
    mask = mask.build(implementation) if isinstance(mask, MaskRequest) else mask
    function = ALL_ATTENTION_FUNCTIONS.get(implementation) or eager_attention(module)
    return function(module, query, key, value, mask, **keywords)


def eager_attention(module: nn.Module) -> Any:
    """The definition of this layer's attention, which stands in the file of its class."""
    files = (sys.modules.get(cls.__module__) for cls in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def check_implementation(config: Any) -> None:
    """Raises if the model is set to an attention function of the user's, which MSA would replace."""
    function = ALL_ATTENTION_FUNCTIONS.get(name := attention_of(config))
    if function is not None and package_of(function) not in ("transformers", "msa_dist"):
        raise ValueError(
            f"the model's attn_implementation {name!r} is a function of your own, and MSA would run in its "
            "place: set it to 'sdpa'"
        )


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


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, MaskRequest)
