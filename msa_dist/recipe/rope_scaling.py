"""Scales a model's RoPE to longer sequences: only the global layers', if each kind of layer has its own."""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from msa_dist.models.anatomy import AttentionLayer
from msa_dist.models.load.pretrained import check_config
from msa_dist.models.rotary import stops_slow_channels

REACH = "max_position_embeddings"
_GLOBAL, _LOCAL = "full_attention", {"sliding_attention", "chunked_attention"}
# What RoPE is before any scaling.
UNSCALED = ("rope_theta", "partial_rotary_factor")
_KEYS = {
    *(*UNSCALED, "rope_type", "factor", "original_max_position_embeddings", "attention_factor", "truncate"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor"),
}


def _parameters(config: Any) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters if "rope_type" in parameters else parameters.get(_GLOBAL) or {}


def _set_parameters(config: Any, rope: dict[str, Any]) -> None:
    by_kind = "rope_type" not in config.rope_parameters
    config.rope_parameters = config.rope_parameters | {_GLOBAL: rope} if by_kind else rope


def _respelled(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Renames `type`, as older configs have it, to `rope_type`."""
    return {"rope_type" if key == "type" else key: value for key, value in rope.items()}


def _unscaled(rope: Mapping[str, Any]) -> dict[str, Any]:
    """With the way in which a multimodal RoPE divides its channels among an image's axes."""
    return {key: x for key, x in rope.items() if key in UNSCALED or key.endswith(("section", "interleaved"))}


def replace_rope(config: Any, rope: Mapping[str, Any] | None) -> None:
    """Drops any scaling that the model had, and keeps its base unless `rope` has another."""
    before = _parameters(config)
    if not before or _GLOBAL in (rope or {}):
        config.rope_parameters = rope
        return
    kind = "proportional" if before["rope_type"] == "proportional" else "default"
    _set_parameters(config, {"rope_type": kind, **_unscaled(before), **_respelled(rope or {})})
    config.standardize_rope_params()
    config.validate_rope()


def scale_rope(config: Any, rope: Mapping[str, Any]) -> None:
    """Merges `rope` into the config's. A `factor` is the whole one, and not one on top of the model's own."""
    before, rope = _parameters(config), _respelled(rope)
    if not before:
        raise ValueError(f"{config.model_type} has no RoPE to scale in its full-attention layers")
    if type(stated := rope.pop(REACH, 1)) is not int or stated < 1:
        raise ValueError(f"{REACH} is {stated!r}; it must be a number of tokens")
    was, kind = before["rope_type"], rope.get("rope_type", before["rope_type"])
    _check_composition(before, rope, kind, _own_factor(config))
    original = {**before, **rope}.get("original_max_position_embeddings", config.max_position_embeddings)
    kept = before if kind == was else _unscaled(before)
    anchor = {"original_max_position_embeddings": original} if kind in ("yarn", "llama3") else {}
    if "factor" in rope and stated == 1:
        reach = original * rope["factor"]
        if kind == was and before.get("factor"):
            # Llama 3.1 reaches 16 times its original length with a factor of 8.
            grown = config.max_position_embeddings * rope["factor"] / before["factor"]
            reach = max(reach, grown) if anchor and not stops_slow_channels(config) else grown
        config.max_position_embeddings = round(reach)
    config.max_position_embeddings = max(config.max_position_embeddings, stated)
    _set_parameters(config, {**kept, **anchor, **rope})
    config.validate_rope()


def state_yarns_reach(config: Any) -> None:
    """Model cards have users add a YaRN to a config and leave its length as it was."""
    if (rope := _parameters(config)).get("rope_type") == "yarn" and rope.get("factor"):
        reach = rope.get("original_max_position_embeddings", 0) * rope["factor"]
        config.max_position_embeddings = max(config.max_position_embeddings, round(reach))


def has_unknown_reach(rope: Mapping[str, Any] | None) -> bool:
    """Whether it sets a base without saying for how many tokens."""
    return rope is not None and "rope_theta" in rope and REACH not in rope


def scaling_to_reach(config: Any, tokens: int) -> dict[str, Any] | None:
    """What `scale_rope` needs for that: a larger base or factor. None if it needs none, or none would do."""
    rope, reach = _parameters(config), getattr(config, "max_position_embeddings", None)
    scalable = rope.get("rope_type") in ("default", "linear", "llama3", "yarn", "proportional")
    if not reach or tokens <= reach or not scalable or fits_any_length(config):
        return None
    if rope["rope_type"] != "default":
        return {"factor": math.ceil(100 * _own_factor(config) * tokens / reach) / 100}
    # The channels that never completed a turn, by which heads match content, must still complete none.
    exponent = math.log(tokens / math.tau) / math.log(reach / math.tau)
    return {"rope_theta": float(f"{rope['rope_theta'] ** exponent:.3g}"), REACH: tokens}


def scaling_far(config: Any, tokens: int) -> dict[str, Any] | None:
    """As `scaling_to_reach`, but an unscaled RoPE keeps its fast channels, and its slow ones all but stop.

    Those with under five turns in the old reach make at most an eighth of one in the new.
    """
    wavelength = max(config.max_position_embeddings // 5, 1)
    band = {"original_max_position_embeddings": wavelength, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    far = {"rope_type": "llama3", "factor": math.ceil(8 * tokens / wavelength), **band, REACH: tokens}
    if _parameters(config)["rope_type"] == "default":
        with contextlib.suppress(ValueError, TypeError):  # Phi's configs take no scaling but their own
            scale_rope(copy.deepcopy(config), far)
            return far
    return scaling_to_reach(config, tokens)


def first_full_layers(config: Any, depth: int) -> list[AttentionLayer]:
    """Among the first `depth` layers, since probing all would take many seconds. None of a refused model."""
    short = copy.deepcopy(config)
    short.num_hidden_layers = min(depth, config.num_hidden_layers)
    with contextlib.suppress(ValueError):  # `examine` says why
        return check_config(short).full_layers
    return []


def fits_any_length(config: Any) -> bool:
    """Whether longer sequences show its RoPE no new angle, so that scaling would only blur near tokens.

    The global layers of Llama 4 or Cohere 2 have none, and the slowest pair of Gemma 4's turns in 190 tokens.
    """
    rope = _parameters(config)
    if rope.get("rope_type") == "proportional":
        wavelength = 2 * math.pi * rope["rope_theta"] ** rope.get("partial_rotary_factor", 1.0)
        return wavelength * _own_factor(config) <= config.max_position_embeddings
    kinds = getattr(config, "layer_types", None) or ()
    if rope is config.rope_parameters and _GLOBAL in kinds and not _LOCAL.isdisjoint(kinds):
        layers = first_full_layers(config, kinds.index(_GLOBAL) + 1)
        return bool(layers) and all(layer.tables is None for layer in layers)
    return False


def _own_factor(config: Any) -> float:
    """The config's scaling factor. LongRoPE's follows from the two lengths."""
    parameters, reach = _parameters(config), config.max_position_embeddings
    if parameters["rope_type"] == "default":
        return 1
    return parameters.get("factor") or reach / parameters.get("original_max_position_embeddings", reach)


def _check_composition(before: Mapping[str, Any], rope: Mapping[str, Any], kind: str, had: float) -> None:
    was = before["rope_type"]
    if unknown := sorted(rope.keys() - _KEYS - before.keys()):
        raise ValueError(f"RoPE has no {unknown[0]}; choose from {', '.join(sorted(_KEYS))}")
    if kind not in (was, "default", *ROPE_INIT_FUNCTIONS):
        raise ValueError(f"there is no rope_type {kind!r}; choose from {', '.join(ROPE_INIT_FUNCTIONS)}")
    base = rope.get("rope_theta", 2)
    if not isinstance(base, int | float) or not 1 < base < math.inf:
        raise ValueError(f"rope_theta is {base!r}; it must be a number above 1, such as 1.0e+6")
    if kind == "default" and "factor" in rope:
        raise ValueError("a factor needs a rope_type: linear, yarn or llama3")
    factor = rope.get("factor", had)
    if type(factor) not in (int, float) or not 1 <= factor < 2**31:
        raise ValueError(f"factor is {factor!r}; it must be a number of at least 1")
    if was == "proportional" != kind:
        raise ValueError(
            f"the model's RoPE is proportional, and {kind} would turn other channels: leave rope_type out"
        )
    if was != "default" and kind != was:
        raise ValueError(
            f"the model is scaled already, by {was} with a factor of {had}, and {kind} would undo that: "
            f"leave rope_type out and give a factor above {had}, or replace model.config.rope_parameters"
        )
    if factor < had:
        raise ValueError(
            f"a factor of {factor} would take the place of the model's {had} and shorten its reach: "
            f"to reach {factor} times as far, give {factor * had}"
        )
    start = "original_max_position_embeddings"
    if was != "default" and start in before and rope.get(start, before[start]) < before[start]:
        raise ValueError(f"{start} is below the model's {before[start]}, which would shorten its reach")
