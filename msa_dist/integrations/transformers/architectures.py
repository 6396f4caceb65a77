"""Which transformers models can be converted, and what MiniMax-M3's config already says about MSA."""

from typing import Any

from msa_dist.nn.config import MSAConfig

M3 = "minimax_m3_vl_text"
M3_WITH_VISION = "minimax_m3_vl"
# model_type: the backbone's class, then the causal language model's.
_CLASSES = (
    ("llama", "LlamaModel", "LlamaForCausalLM"),
    ("mistral", "MistralModel", "MistralForCausalLM"),
    ("qwen2", "Qwen2Model", "Qwen2ForCausalLM"),
    ("qwen3", "Qwen3Model", "Qwen3ForCausalLM"),
    (M3, "MiniMaxM3VLTextModel", "MiniMaxM3VLForCausalLM"),
)
_M3_NAMES = (
    ("topk", "index_topk_blocks"),
    ("block_size", "index_block_size"),
    ("local_blocks", "index_local_blocks"),
    ("index_heads", "index_n_heads"),
    ("index_dim", "index_head_dim"),
)


def check_config(config: Any) -> None:
    """Raises, naming the feature, if MSA would compute something else than this model does."""
    supported = [model_type for model_type, *_ in _CLASSES]
    if getattr(config, "kv_lora_rank", None):
        raise ValueError(
            f"{config.model_type} uses multi-head latent attention (MLA), which MSA does not support"
        )
    if config.model_type == M3_WITH_VISION:
        raise ValueError(
            "only the text model of minimax_m3_vl is supported: msa_dist.from_pretrained loads just that"
        )
    if config.model_type not in supported:
        raise ValueError(f"the architecture {config.model_type!r} is not supported; these are: {supported}")
    windowed = config.model_type == "mistral" and config.sliding_window is not None
    if windowed or "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise ValueError(
            f"the model has sliding window attention (sliding_window={config.sliding_window}), which MSA "
            "does not support; to convert it as a full-attention model, turn the window off in its config"
        )
    if config.attention_dropout:
        raise ValueError(
            f"attention_dropout is {config.attention_dropout}; MSA has no attention dropout: "
            "load the model with attention_dropout=0.0"
        )
    if not getattr(config, "is_causal", True):
        raise ValueError("the config has is_causal=False; MSA is causal")
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(
            f"rope_type {rope_type!r} is not supported: frequencies must not depend on the length, or on how "
            "it is packed and sharded. Use 'linear', 'llama3' or 'yarn' scaling"
        )


def check_model(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError("the model already has peft adapters: convert it first, then add them")
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    check_config(model.config)
    import transformers

    names = next(names for model_type, *names in _CLASSES if model_type == model.config.model_type)
    if not any(type(model).forward is getattr(transformers, name).forward for name in names):
        raise ValueError(
            f"{type(model).__name__} is not supported; the model must be a {' or a '.join(names)}"
        )
    check_weights(model)


def check_weights(model: Any) -> None:
    if getattr(model, "is_quantized", False):
        raise ValueError("the model is quantized; load it with floating-point weights to convert it")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError(
            "the model is spread over a device_map; load it on one device, or shard it with ZeRO-3"
        )


def checkpoint_settings(config: Any) -> dict[str, Any]:
    """The fields of `MSAConfig` that a model's config already fixes."""
    if stored := getattr(config, "msa", None):
        settings = MSAConfig.from_stored(stored)
        return {name: getattr(settings, name) for name in stored if name != "format_version"}
    if config.model_type == M3:
        return {"index_key_heads": 1} | {ours: getattr(config, theirs) for ours, theirs in _M3_NAMES}
    return {}


def own_pattern(config: Any) -> str:
    """MiniMax-M3 keeps its dense layers; any other model starts with an indexer in every layer."""
    if config.model_type == M3 and set(config.layer_types) != {"full_attention"}:
        return "".join("D" if kind == "full_attention" else "F" for kind in config.layer_types)
    return "F" * config.num_hidden_layers


def store_settings(config: Any, settings: MSAConfig) -> None:
    config.msa = settings.to_stored()
    if config.model_type == M3:
        for ours, theirs in _M3_NAMES:
            setattr(config, theirs, getattr(settings, ours))
        # Plain transformers runs S layers dense. Its config turns the older name into the version's own.
        kinds = ["minimax_m3_sparse" if role == "F" else "full_attention" for role in settings.pattern]
        config.layer_types = type(config)(num_hidden_layers=len(kinds), layer_types=kinds).layer_types
