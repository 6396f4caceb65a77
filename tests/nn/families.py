"""A tiny model of any family, made by shrinking its default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.nn.models import VOCABULARY

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
LAYERS, HEADS, HEAD_DIM = 4, 4, 16
HIDDEN = HEADS * HEAD_DIM
LONGEST = 1024
WINDOW, CHUNK = 24, 32
MOST_WEIGHTS = 30_000_000

_NAMES_OF_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (
        HIDDEN,
        "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
        "out_hidden_size projector_hidden_size",
    ),
    (
        48,
        "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
        "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size",
    ),
    (
        16,
        "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size "
        "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
        "hidden_size_per_layer_input mamba_chunk_size chunk_size index_block_size",
    ),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (
        HEADS,
        "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
        "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    ),
    (
        HEAD_DIM,
        "head_dim global_head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim "
        "index_head_dim mamba_d_head mamba_head_dim",
    ),
    (
        8,
        "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state "
        "ssm_state_size state_size",
    ),
    (2, "linear_num_key_heads num_experts_per_tok moe_topk moe_k index_n_heads"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (LONGEST, "max_position_embeddings n_positions max_target_positions"),
    (WINDOW, "sliding_window attention_window_size"),
    (CHUNK, "attention_chunk_size"),
    (5, "floor_scale"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
]
SIZES = {name: size for size, names in _NAMES_OF_SIZES for name in names.split()}
SIZES["num_key_value_heads"] = HEADS // 2

# What the rules above cannot derive. None of it turns off a feature of the family's attention.
_BOTH_KINDS = {"layer_types": ["conv", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
# Two layers that make keys, and two that borrow them.
_GEMMA4 = {"num_kv_shared_layers": 2, "per_layer_config": {n: {"head_dim": 2 * HEAD_DIM} for n in (1, 3)}}
PARTICULAR = {
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "qwen2_5_vl": {"text_config": _MROPE},
    "qwen3_vl": {"text_config": _MROPE, "vision_config": {"deepstack_visual_indexes": [1, 2]}},
    "qwen3_vl_moe": {"text_config": _MROPE, "vision_config": {"deepstack_visual_indexes": [1, 2]}},
    "gemma3": {"mm_tokens_per_image": 4, "vision_config": {"image_size": 64}},
    "llava": {"vision_config": {"image_size": 56}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": HIDDEN, "moe_top_k": 2},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _BOTH_KINDS,
    "lfm2_moe": _BOTH_KINDS,
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 8]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """The keywords of a tiny config of the same class."""
    stored = config.to_dict()
    layers = stored.get("num_hidden_layers")
    tiny = {}
    for name, value in stored.items():
        if isinstance(nested := vars(config).get(name), transformers.PreTrainedConfig):
            tiny[name] = {"model_type": nested.model_type, **_shrunk(nested)}
        elif name in SIZES and (type(value) is int or (value is None and name == "head_dim")):
            tiny[name] = value if value == 0 else SIZES[name]
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            kinds = list({repr(kind): kind for kind in value}.values())
            tiny[name] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            tiny[name] = 0 if name.startswith(("pad", "bos", "eos")) else VOCABULARY - 1 - len(tiny) % 7
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            tiny[name] = 0.0
        elif name == "is_decoder":
            tiny[name] = True
    if stored.get("num_key_value_heads") == stored.get("num_attention_heads"):
        tiny.pop("num_key_value_heads", None)
        tiny |= {"num_key_value_heads": HEADS} if "num_key_value_heads" in stored else {}
    return tiny


def _merged(settings, changes):
    inner = (key for key in changes if key.endswith("_config") and key != "per_layer_config")
    nested = {key: _merged(settings.get(key) or {}, changes[key]) for key in inner}
    return settings | changes | nested


def family_config(model_type, **overrides):
    settings = _shrunk(transformers.AutoConfig.for_model(model_type))
    settings = _merged(_merged(settings, PARTICULAR.get(model_type, {})), overrides)
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def family_model(model_type, multimodal=False, **overrides):
    """With eager attention, the one form that every family has, and weights that give large scores."""
    model_class = getattr(transformers, (MULTIMODAL if multimodal else CAUSAL)[model_type])
    config = family_config(model_type, **overrides)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        weights = model_class(copy.deepcopy(config)).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"the shrunk config still has {weights:,} weights")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter)
            if re.search(r"\b(q_proj|query|q_norm|q_layernorm)\.weight", name):
                parameter *= 3
            if model_type.startswith("gemma4") and name.endswith("self_attn.q_norm.weight"):
                parameter /= len(parameter) ** 0.5  # its scores have no other scale
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):  # which a checkpoint sets
                buffer.uniform_(0.5, 1.0)
    return model


def family_tokens(*shape):
    """None is a special token, which would stand for padding or an image."""
    return torch.randint(12, 80, shape, generator=torch.Generator().manual_seed(0))
