"""Tiny transformers models, and the definition of a converted one in terms of the unconverted model."""

import copy
from itertools import accumulate

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from msa_dist import convert
from msa_dist.reference import reference_attention, reference_select

VOCABULARY = 97
BLOCK = 16
TOPK = 2
M3 = "minimax_m3_vl_text"
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 32,
    "factor": 4.0,
    "attention_factor": 1.0,
    "short_factor": [1.0, 1.0, 1.5, 2.0],
    "long_factor": [1.0, 2.0, 3.0, 4.0],
}
EXTRAS = {
    "mistral": {"sliding_window": None},
    M3: {
        "dense_intermediate_size": 48,
        "shared_intermediate_size": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "mlp_layer_types": ["dense", "sparse", "dense", "dense"],
        "layer_types": ["full_attention"] + ["minimax_m3_sparse"] * 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        "index_n_heads": 2,
        "index_head_dim": 8,
        "index_block_size": BLOCK,
        "index_topk_blocks": TOPK,
    },
}


def tiny_config(model_type="llama", **overrides):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    return AutoConfig.for_model(model_type, **copy.deepcopy(sizes | EXTRAS.get(model_type, {}) | overrides))


def perturb(module, seed):
    """Moves norm weights and biases off their neutral values, and indexers off their layer's weights."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return module


def perturb_indexers(model):
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            perturb(module, seed=2)
    return model


def dense_model(model_type="llama", **overrides):
    torch.manual_seed(0)
    return perturb(AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides)), seed=1)


_CONVERTED = {}


def sparse_model(model_type="llama", **settings):
    """A copy of one that was probed once."""
    if (key := repr((model_type, settings))) not in _CONVERTED:
        converted = convert(dense_model(model_type), topk=TOPK, block_size=BLOCK, **settings)
        _CONVERTED[key] = perturb(converted, seed=2)
    torch.manual_seed(0)
    return copy.deepcopy(_CONVERTED[key])


def tokens(*shape, seed=0):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def packed_positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Relative to each tensor's own largest entry, so that small indexer gradients count as much as any."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        error = (actual[name] - tensor).abs().max()
        assert error <= tolerance * tensor.abs().max(), f"{name}: off by {error} of {tensor.abs().max()}"


def by_definition(model, input_ids, lengths, *, dense=False):
    """Logits, losses and gradients for one packed row, from plain transformers and the reference op."""
    settings = model.config.msa
    weights = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    plain = dense_model(model.config.model_type)
    packing = {"block_size": BLOCK, "cu_seqlens": [0, *accumulate(lengths)]}
    indexers = []

    def run_indexer(attention, _, inputs):
        if settings["pattern"][attention.layer_idx] != "F":
            return
        prefix, sides = f"model.layers.{attention.layer_idx}.self_attn.indexer", []
        for side in "qk":
            projection = weights[f"{prefix}.{side}_proj.weight"], weights.get(f"{prefix}.{side}_proj.bias")
            x = F.linear(inputs["hidden_states"].detach(), *projection).unflatten(
                -1, (-1, settings["index_dim"])
            )
            x = x / (x.square().mean(-1, keepdim=True) + model.config.rms_norm_eps).sqrt()
            sides.append(x * weights[f"{prefix}.{side}_norm.weight"])
        index = [x[0] for x in apply_rotary_pos_emb(*sides, *inputs["position_embeddings"], unsqueeze_dim=2)]
        indexers.append((index, reference_select(*index, topk=settings["topk"], **packing), []))

    def attend(attention, q, k, v, *_, **__):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        if settings["pattern"][attention.layer_idx] == "D":
            return reference_attention(q, k, v, k, k, dense=True, **packing)[0][None], None
        index, indices, losses = indexers[-1]
        out, kl = reference_attention(
            q, k, v, *index, indices=None if dense else indices, dense=dense, **packing
        )
        losses.append(kl)
        return out[None], None

    AttentionInterface.register("by_definition", attend)
    plain.config._attn_implementation = "by_definition"
    for layer in plain.model.layers:
        layer.self_attn.register_forward_pre_hook(run_indexer, with_kwargs=True)
    positions = packed_positions(lengths)
    output = torch.func.functional_call(
        plain,
        {name: weight for name, weight in weights.items() if "indexer" not in name},
        input_ids,
        {
            "position_ids": positions,
            "labels": input_ids.masked_fill(positions == 0, -100),
            "use_cache": False,
        },
    )
    kl = sum(torch.stack(losses).mean() for *_, losses in indexers)
    (output.loss + settings["index_loss_weight"] * kl).backward()
    values = {"logits": output.logits, "loss": output.loss, "lm_loss": output.loss, "kl": kl}
    return values, {name: weight.grad for name, weight in weights.items()}
