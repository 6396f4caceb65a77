"""Llama 4 and Gemma 4, against transformers' own model run one document at a time."""

import copy
import functools
import gc
import weakref
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama
from transformers.models.llama4 import modeling_llama4

from msa_dist import ContextParallel, convert
from msa_dist.models.conversion import conversion_of
from msa_dist.nn import is_indexer_parameter, recompute_layers, reconfigure, tile_mlp
from tests.nn.families import HEADS, family_model, family_tokens
from tests.nn.models import BLOCK, TOPK, assert_same_tensors, gradients, packed_positions, perturb_indexers
from tests.nn.sweep import assert_close
from tests.nn.test_windows import assert_same_results, generated_logits, logits_and_gradients
from tests.ranks import run_ranks

MODELS = {
    "llama4": ("llama4_text", {}),
    # As E2B and E4B: per-layer inputs, and layers of both kinds that borrow keys.
    "borrowing": ("gemma4_text", {"final_logit_softcapping": 30.0}),
    # As 26B-A4B and 31B: global layers with fewer and wider heads, whose keys are their values.
    "wide": (
        "gemma4_text",
        {
            "per_layer_config": {n: {"head_dim": 512, "num_key_value_heads": 1} for n in (1, 3)},
            "attention_k_eq_v": True,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    # Without its ReLU, whose kink a rounding may cross.
    "gemma3n": ("gemma3n_text", {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4}),
}
slow, long = pytest.mark.slow, [pytest.mark.slow, pytest.mark.long]
every_model = pytest.mark.parametrize(
    "name", ["llama4", "borrowing", pytest.param("wide", marks=slow), pytest.param("gemma3n", marks=long)]
)
LENGTHS = [107, 9, 70]
IDS = family_tokens(1, sum(LENGTHS))


@functools.cache
def _both(name):
    plain = family_model(MODELS[name][0], **MODELS[name][1]).train()
    return plain, perturb_indexers(convert(copy.deepcopy(plain), block_size=BLOCK))


def both(name, lora=False):
    """The unconverted model, and the converted one with every block selected."""
    models = copy.deepcopy(_both(name))
    return tuple(map(with_lora, models)) if lora else models


def with_lora(model):
    torch.manual_seed(0)
    targets = r".*(self_attn\.[qkvo]_proj|\.up_proj)"
    return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))


def one_at_a_time(plain):
    logits = [plain(ids[None], use_cache=False).logits[0] for ids in IDS[0].split(LENGTHS)]
    return logits_and_gradients(plain, torch.cat(logits))


@every_model
def test_packed_and_padded_documents(name):
    plain, model = both(name)
    expected = one_at_a_time(plain)
    assert conversion_of(model).settings.pattern == "DFDF"
    packed = model(IDS, position_ids=packed_positions(LENGTHS), index_loss=False).logits[0]
    assert_same_results(logits_and_gradients(model, packed), expected)

    real = torch.zeros(3, 120, dtype=torch.bool)
    real[0, 13:], real[1, :9], real[2, 4:74] = True, True, True
    ids = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, IDS)
    for use_cache in (False, True):  # only a cache keeps the padding in the layers
        padded = model(ids, attention_mask=real, use_cache=use_cache, index_loss=False).logits[real]
        assert_same_results(logits_and_gradients(model, padded), expected)


# strategy, order, `recompute_layers`, tiles, LoRA
CASES = [
    ("allgather", "balanced", None, 1, False),
    ("ring", "zigzag", {"keep_gib": 3e-4}, 2, False),
    ("auto", "contiguous", {"input_every": 3, "offload": True}, 3, True),
    ("heads", "balanced", {}, 1, True),
]


def cases_of(name, degree):
    return CASES if degree == 2 and name != "wide" else CASES[:3]  # `heads` must divide the index heads


def prepared(name, recomputation, tiles, lora):
    model = both(name, lora)[1]
    if recomputation is not None:
        recompute_layers(model, **recomputation)
    if tiles > 1:
        tile_mlp(model, tiles)
    return model


def summed(model):
    shares = gradients(model)
    for share in shares.values():
        dist.all_reduce(share)
    return shares


def on_ranks(names):
    """For each case, the results with every block, and then with a few and the index loss."""
    results, degree = {name: [] for name in names}, dist.get_world_size()
    for name in names:
        for strategy, order, *memory in cases_of(name, degree):
            model = prepared(name, *memory)
            layout = ContextParallel(strategy=strategy).layout([0, *accumulate(LENGTHS)], BLOCK, order)
            batch = layout.shard_batch({"input_ids": IDS})
            logits = layout.unshard(model(**batch, index_loss=False).logits[0])
            (logits.sin().sum() / degree).backward()
            dense = logits.detach(), summed(model)
            reconfigure(model, topk=TOPK)(**batch).loss.backward()
            results[name].append((dense, summed(model)))
    return results


@pytest.mark.parametrize(
    ("degree", "names"),
    [
        pytest.param(2, ["llama4", "borrowing"], marks=slow),
        pytest.param(2, ["wide"], marks=long),
        pytest.param(3, ["llama4", "borrowing", "wide"], marks=long),
    ],
)
def test_packed_documents_on_ranks(degree, names):
    for name, results in run_ranks(degree, on_ranks, names)[0].items():
        for (*_, lora), (dense, sparse) in zip(cases_of(name, degree), results, strict=True):
            plain, model = both(name, lora)
            assert_same_results(dense, one_at_a_time(plain))
            reconfigure(model, topk=TOPK)
            model(IDS, labels=IDS, position_ids=packed_positions(LENGTHS)).loss.backward()
            assert_same_tensors(sparse, gradients(model))


@every_model
def test_generation_from_padded_rows(name):
    plain, model = (each.eval() for each in both(name))
    ids, padding = IDS[:, :126].view(2, -1), 33  # both rows begin a chunk on the way
    mask = torch.arange(63) >= torch.tensor([[0], [padding]])
    alone = [generated_logits(plain, x, torch.ones_like(x)) for x in (ids[:1], ids[1:, padding:])]
    assert_close(generated_logits(model, ids, mask), torch.cat(alone, dim=1), "dense")
    reconfigure(model, topk=TOPK)
    cached, uncached = (generated_logits(model, ids, mask, use_cache=use) for use in (True, False))
    assert_close(cached, uncached, "sparse")


def uneven_chunks():
    model = convert(family_model("llama4_text", attention_chunk_size=24), block_size=BLOCK)
    layout = ContextParallel().layout([0, *accumulate(LENGTHS)], BLOCK)
    return model(**layout.shard_batch({"input_ids": IDS})).logits[0]


@slow
def test_chunks_that_end_inside_a_block_work_on_one_rank_only():
    expected = one_at_a_time(family_model("llama4_text", attention_chunk_size=24))[0]
    assert_close(uneven_chunks(), expected, "logits")
    with pytest.raises(AssertionError, match="choose a block_size that divides them"):
        run_ranks(2, uneven_chunks)


def far_factor(x):
    return 1 + (torch.arange(x.shape[-2]) // 100_000)[:, None]


def running_count(x):
    return torch.ones(x.shape[-2], 1).cumsum(0)


@pytest.mark.parametrize("factor", [far_factor, running_count])
def test_queries_that_depend_on_their_place_in_the_row_do_not_pack(factor, monkeypatch):
    own = modeling_llama.apply_rotary_pos_emb

    def sharpened(q, k, *tables):
        return own(q * factor(q), k, *tables)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", sharpened)
    assert "from their order" in conversion_of(convert(family_model("llama"))).anatomy.unpackable


def test_a_temperature_of_another_form_does_not_pack(monkeypatch):
    class Torch:
        log1p = torch.sqrt

        def __getattr__(self, name):
            return getattr(torch, name)

    model = family_model("llama4_text", floor_scale=8192)
    assert conversion_of(convert(copy.deepcopy(model))).anatomy.unpackable is None
    monkeypatch.setattr(modeling_llama4, "torch", Torch())
    assert "from their order" in conversion_of(convert(model)).anatomy.unpackable


@torch.no_grad()
def test_a_borrowers_indexer_has_only_queries_and_points_as_its_layer_does():
    model, traces = convert(both("borrowing")[0], block_size=BLOCK, index_heads=HEADS), []
    model(IDS, observer=traces.append)
    own = [x for x, _ in model.model.layers[3].named_parameters() if is_indexer_parameter(x)]
    assert own == ["self_attn.indexer.q_proj.weight", "self_attn.indexer.q_norm.weight"]
    assert torch.equal(traces[3].index_k, traces[1].index_k)
    for ours, theirs in ((traces[3].index_q, traces[3].q), (traces[3].index_k, traces[3].k)):
        assert torch.cosine_similarity(ours, theirs, dim=-1).min() > 0.9999
    with pytest.raises(ValueError, match="borrows its keys and index keys from layer 1"):
        reconfigure(model, index_share="DDDF")


@slow
@torch.no_grad()
def test_the_indexer_of_a_wide_head_keeps_every_channel_that_turns():
    model, traces = convert(both("wide")[0], block_size=BLOCK), []
    model(IDS, observer=traces.append)
    kept = torch.cat([torch.arange(64), torch.arange(256, 320), torch.arange(64, 192)])
    assert torch.cosine_similarity(traces[1].index_k, traces[1].k[..., kept], dim=-1).min() > 0.9999


def test_lent_keys_do_not_keep_a_recomputed_graph_alive():
    model, seen = prepared("borrowing", {}, 1, False), []
    model(IDS, labels=IDS, observer=lambda trace: seen.append(weakref.ref(trace.call)))
    gc.collect()
    assert seen[0]() is None


_GEMMA4_31B = {"num_hidden_layers": 12, "hidden_size": 5376, "num_attention_heads": 32}
_GEMMA4_31B |= {"num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
_GEMMA4_E2B = {"num_hidden_layers": 35, "num_kv_shared_layers": 20, "hidden_size": 1536}
_GEMMA4_E2B |= {"num_key_value_heads": 1, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}


@slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "sizes", "pattern", "index_shape"),
    [
        ("llama4_text", {"num_hidden_layers": 8}, "DDDF" * 2, (8, 128)),
        ("gemma4_text", _GEMMA4_31B | {"hidden_size_per_layer_input": 0}, "DDDDDF" * 2, (4, 256)),
        ("gemma4_text", _GEMMA4_E2B, "DDDDF" * 7, (1, 256)),
    ],
)
def test_the_published_sizes_shard(model_type, sizes, pattern, index_shape):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **sizes)
        )
    conversion = conversion_of(convert(model))
    settings = conversion.settings
    assert conversion.anatomy.unshardable is None
    assert (settings.pattern, (settings.index_heads, settings.index_dim)) == (pattern, index_shape)
