"""Which converted models the plugin runs, and how their configs and weights map to vLLM's."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from msa_dist.models.m3 import M3, M3_WITH_VISION
from msa_dist.nn.config import MSAConfig

# Of a block, a page of the cache, a head and an index head in vLLM's MiniMax-M3 kernels.
PAGE = WIDTH = 128
ARCHITECTURES = {
    "llama": "MSALlamaForCausalLM",
    "qwen2": "MSALlamaForCausalLM",
    "qwen3": "MSAQwen3ForCausalLM",
    "qwen3_moe": "MSAQwen3MoeForCausalLM",
}
_ROPES = ("default", "linear", "llama3", "yarn")
_DENSE = "serve it dense, from `msa-dist export --dense`"


def refusal(config: Any, settings: MSAConfig) -> str | None:
    """Why vLLM cannot run this model sparse, and what to change. None if it can."""
    if config.model_type in (M3, M3_WITH_VISION):  # which vLLM runs by itself
        if "S" in settings.pattern:
            return "MiniMax-M3's S layers would run dense: train it without IndexShare"
        return None if settings.block_size == PAGE else f"model.block_size must be {PAGE}"
    if config.model_type not in ARCHITECTURES:
        return f"the plugin runs only {', '.join(ARCHITECTURES)}, and this is {config.model_type}: {_DENSE}"
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if head_dim > WIDTH:
        return f"its heads are {head_dim} wide, and vLLM's kernels take at most {WIDTH}: {_DENSE}"
    if getattr(config, "sliding_window", None):
        return f"it has sliding-window layers: {_DENSE}"
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPES or any(map(rope.get, ("attention_factor", "mscale"))):
        return f"vLLM computes its RoPE otherwise: use one of {', '.join(_ROPES)}, with no scale of its own"
    index_heads, _, index_dim = settings.index_shape(heads, kv_heads, head_dim)
    limits = (
        ("block_size", settings.block_size, settings.block_size == PAGE, PAGE),
        # For those between, vLLM may tune a kernel that keeps only 32 blocks of each 64.
        ("topk", settings.topk, not 32 < settings.topk < 64, "at most 32, or 64"),
        ("index_heads", index_heads, index_heads == kv_heads, f"{kv_heads}, one for each KV head"),
        ("index_dim", index_dim, index_dim <= WIDTH, f"at most {WIDTH}"),
    )
    unmet = [f"model.{key} is {value} and must be {limit}" for key, value, met, limit in limits if not met]
    return f"{'; '.join(unmet)}: train it so, or {_DENSE}" if unmet else None


def checked_settings(config: Any) -> MSAConfig:
    settings = MSAConfig.from_stored(config.get_text_config().msa)
    if (reason := refusal(config, settings)) or config.model_type == M3:
        reason = reason or "it is MiniMax-M3's text model alone: export it with --published"
        raise ValueError(f"vLLM cannot serve this model sparse, since {reason}")
    return settings


def adapt_config(config: Any) -> None:
    """Points a converted model's config at the plugin's class, or raises. Others are left as they are."""
    if not getattr(config.get_text_config(), "msa", None):
        return
    checked_settings(config)
    if config.model_type == M3_WITH_VISION:
        return
    config.architectures = [ARCHITECTURES[config.model_type]]
    if config.model_type == "qwen2":  # which is Llama with these biases
        config.qkv_bias = True
    if (rope := config.rope_parameters)["rope_type"] == "linear":  # vLLM multiplies by the factor again
        config.max_position_embeddings = int(config.max_position_embeddings / rope["factor"])
    # The builder of the index cache's metadata reads MiniMax-M3's config, whose keys vLLM has renamed.
    config.index_n_heads = config.num_key_value_heads
    config.sparse_attention_config = {"sparse_num_index_heads": config.num_key_value_heads}


def own_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> range:
    """Those of `heads` that a tensor-parallel rank needs, if each serves an equal run of the KV heads."""
    first, count = rank * kv_heads // ranks, max(kv_heads // ranks, 1)
    return range(first * heads // kv_heads, (first + count - 1) * heads // kv_heads + 1)


def key_of_each_group(kv_heads: int, key_heads: int) -> list[int]:
    """The index key head of each of a rank's equal groups of KV heads.

    vLLM's kernel for decoding takes only a power of two of them.
    """
    sharing = kv_heads // key_heads
    return [first // sharing for first in range(0, kv_heads, sharing & -sharing)]


def request_groups(lengths: list[int], new: list[int], most_tokens: int, most_new: int) -> Iterator[slice]:
    """Runs of requests that need no more memory together than the longest chunk of the longest prompt.

    Each has a copy of its index keys, also of a prefix that it shares, and queries from a block's start on.
    """
    first = tokens = rows = 0
    for number, (length, count) in enumerate(zip(lengths, new, strict=True)):
        own_rows = (length - count) % PAGE + count
        if number and (tokens + length > most_tokens or rows + own_rows > most_new + PAGE):
            yield slice(first, number)
            first, tokens, rows = number, 0, 0
        tokens, rows = tokens + length, rows + own_rows
    yield slice(first, len(lengths))


def rows_of(weight: Tensor, heads: range, dim: int) -> Tensor:
    """These heads' part of a projection's weight or bias."""
    return weight[heads.start * dim : heads.stop * dim]
