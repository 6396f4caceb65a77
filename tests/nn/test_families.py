"""Families of transformers models that the package names nowhere."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

from msa_dist import ContextParallel, convert
from msa_dist.models.conversion import conversion_of
from msa_dist.nn import is_indexer_parameter, recompute_layers, tile_mlp
from msa_dist.reference import reference_attention
from tests.nn import sweep
from tests.nn.families import HEADS, family_model, family_tokens
from tests.nn.models import BLOCK, TOPK, assert_same_tensors, gradients, perturb_indexers
from tests.ranks import run_ranks

NAMED = [
    "qwen3_moe",
    "mixtral",
    "glm4_moe",
    "phi3",
    "gemma3_text",
    "qwen3_next",
    "olmo2",
    "smollm3",
    "granite",
]
MULTIMODAL = ["qwen2_5_vl", "qwen3_vl", "llava", "gemma3"]
# These take the paths of others, and CI holds them against the reference below.
ALIKE = {"mixtral", "glm4_moe", "smollm3", "granite", "qwen2_5_vl", "llava"}
# One for each way in which the probe decides.
OTHERS = {
    "gpt2": "shards",  # learned positions, fused Conv1D
    "cohere": "shards",  # interleaved RoPE, scaled logits
    "lfm2": "shards",  # convolutions
    "jamba": "converts",  # a recurrence of another kind
    "gemma2": "soft-capping",
    "gpt_oss": "shards",  # windows and sinks
    "llama4_text": "shards",  # chunked attention
    "deepseek_v3": "MLA",
    "mamba": "attention interface",
}
IDS = family_tokens(1, 90)


def dense(family, **overrides):
    return family_model(family, multimodal=family in MULTIMODAL, **overrides)


def swept(family):
    types = ([], [family]) if family in MULTIMODAL else ([family], [])
    return run_ranks(2, sweep.examine_all, *types)[0][family]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[pytest.mark.long] * (x in ALIKE)) for x in NAMED + MULTIMODAL]
)
def test_a_named_family_passes_the_sweep(family):
    """It equals the original, saves, loads and generates, and on two ranks it is equal."""
    found = swept(family)
    assert found.get("shards"), found


@pytest.mark.slow
@pytest.mark.parametrize(("family", "outcome"), OTHERS.items())
def test_a_sample_of_the_others(family, outcome):
    found = swept(family)
    if outcome in ("shards", "converts"):
        assert found.get("shards") == (outcome == "shards"), found
    else:
        assert outcome in found.get("refused", ""), found


def with_reference_attention(plain, model, traces, losses):
    """Has the unconverted model call the reference op wherever the converted one is sparse."""
    anatomy = conversion_of(model).anatomy
    numbers = {plain.get_submodule(f"{anatomy.backbone}.{x.name}"): x.number for x in anatomy.layers}
    by_layer = {trace.layer: trace for trace in traces}

    def attend(module, q, k, v, *_, scaling, sliding_window=None, s_aux=None, **__):
        trace = by_layer[numbers[module]]
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        sparsity = {"topk": TOPK, "block_size": BLOCK, "softmax_scale": scaling}
        if sliding_window is not None:
            return reference_attention(q, k, v, k, k, window=sliding_window, sinks=s_aux, **sparsity)[0][
                None
            ], None
        out, kl = reference_attention(q, k, v, trace.index_q, trace.index_k, sinks=s_aux, **sparsity)
        losses.append(kl)
        return out[None], None

    transformers.AttentionInterface.register("reference", attend)
    for module in numbers:
        module.config = copy.copy(module.config)
        module.config._attn_implementation_internal = "reference"
    return plain


@pytest.mark.parametrize("family", [*NAMED, *MULTIMODAL, "gpt_oss", "gemma4_text"])
def test_the_sparse_result_is_the_references(family):
    plain = dense(family).train()
    model = perturb_indexers(convert(copy.deepcopy(plain), topk=TOPK, block_size=BLOCK))
    dense_logits, traces, losses = plain(input_ids=IDS).logits, [], []
    model(input_ids=IDS, observer=traces.append)
    expected = with_reference_attention(plain, model, traces, losses)(input_ids=IDS, labels=IDS)
    (expected.loss + sum(losses)).backward()
    of_indexers = gradients(model)
    assert all(is_indexer_parameter(name) and grad.any() for name, grad in of_indexers.items())

    recompute_layers(model)
    output = model(input_ids=IDS, labels=IDS)
    output.loss.backward()
    assert (output.logits - dense_logits).abs().max() > 1e-2
    sweep.assert_close(output.logits, expected.logits, "logits")
    sweep.assert_close(output.kl, sum(losses), "kl")
    found = gradients(model)
    sweep.assert_same_gradients(found, gradients(plain))
    assert_same_tensors({name: x for name, x in found.items() if is_indexer_parameter(name)}, of_indexers)


def angles(q, k):
    return torch.cosine_similarity(q[:, None], k.repeat_interleave(HEADS // k.shape[1], dim=1), dim=-1)


@pytest.mark.parametrize(
    "family", [*NAMED, "qwen2_5_vl", "gpt_oss", "gpt2", "cohere", "gpt_neox", "stablelm"]
)
@torch.no_grad()
def test_a_new_indexer_points_as_its_layer_does(family):
    """With a head for each query head, only the sizes of its vectors may differ from the attention's."""
    model, traces = convert(dense(family), block_size=BLOCK, index_heads=HEADS), []
    model(input_ids=IDS, observer=traces.append)
    for trace in (trace for trace in traces if trace.index_q is not None):
        assert (angles(trace.index_q, trace.index_k) - angles(trace.q, trace.k)).abs().max() < 1e-4
        sizes = [q.norm(dim=-1).mean() * k.norm(dim=-1).mean() for q, k in (trace[4:6], trace[1:3])]
        scale = getattr(model.config, "attention_multiplier", None)
        scale = scale or getattr(model.config, "query_pre_attn_scalar", trace.q.shape[-1]) ** -0.5
        assert sizes[0] * trace.q.shape[-1] ** -0.5 == pytest.approx(sizes[1].item() * scale, rel=0.4)


@pytest.mark.parametrize("family", ["phi3", "glm4_moe", "gemma3_text", "cohere", "qwen2_5_vl", "gpt_oss"])
@torch.no_grad()
def test_a_million_positions_later_the_logits_are_the_same(family):
    model = convert(dense(family), topk=TOPK, block_size=BLOCK)
    positions = torch.arange(IDS.shape[1])[None]
    near, far = (model(input_ids=IDS, position_ids=positions + start).logits for start in (0, 2**20))
    sweep.assert_close(far, near, "logits")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("granite", {"logits_scaling": 8.0}), ("gemma3_text", {"final_logit_softcapping": 2.0}), ("phi", {})],
    ids=["scale", "cap", "bias"],
)
def test_log_probabilities_without_logits(family, overrides):
    plain, labels = dense(family, **overrides), IDS.masked_fill(IDS < 30, -100)
    model, weights = convert(copy.deepcopy(plain), block_size=BLOCK), IDS[:, 1:].sin()
    logits = plain(IDS).logits[:, :-1].transpose(1, 2)
    expected = -torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
    output = model(IDS, labels=labels, return_logits=False, return_log_probs=True, index_loss=False)
    assert output.logits is None
    sweep.assert_close(output.log_probs[:, :-1], expected, "log-probabilities")
    for log_probs in (expected, output.log_probs[:, :-1]):
        (log_probs * weights).sum().backward()
    sweep.assert_same_gradients(gradients(model), gradients(plain))


ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def routed_on_ranks(family):
    model = convert(dense(family, **ROUTED), block_size=BLOCK)
    layout = ContextParallel().layout([0, IDS.shape[1]], BLOCK)
    model(**layout.shard_batch({"input_ids": IDS}), return_logits=False).loss.backward()
    shares = gradients(model)
    for share in shares.values():
        dist.all_reduce(share)
    return shares


@pytest.mark.slow
def test_the_routers_loss_is_the_familys():
    plain = dense("mixtral", **ROUTED)
    model = convert(copy.deepcopy(plain), block_size=BLOCK)
    padded = {"input_ids": IDS.view(2, -1), "attention_mask": (torch.arange(90) < 70).view(2, -1).long()}
    padded["labels"] = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
    expected, output = plain(**padded), model(**padded, index_loss=False)
    for name in ("loss", "aux_loss"):
        sweep.assert_close(output[name], expected[name], name)
    plain(IDS, labels=IDS).loss.backward()
    sweep.assert_same_gradients(run_ranks(2, routed_on_ranks, "mixtral")[0], gradients(plain))


def with_an_image(family, config):
    """A prompt whose tokens 5 and on stand for one image."""
    vision, generator = config.vision_config, torch.Generator().manual_seed(0)
    if family.startswith("qwen"):
        patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        inputs = {"pixel_values": torch.randn(24, patch, generator=generator)}
        inputs["image_grid_thw"], count = torch.tensor([[1, 4, 6]]), 6
    else:
        inputs = {"pixel_values": torch.randn(1, 3, *[vision.image_size] * 2, generator=generator)}
        count = getattr(config, "mm_tokens_per_image", (vision.image_size // vision.patch_size) ** 2)
    ids = IDS.clone()
    ids[:, 5 : 5 + count] = config.image_token_id
    marks = {"qwen": "mm_token_type_ids", "gemm": "token_type_ids"}.get(family[:4])
    inputs |= {} if marks is None else {marks: (ids == config.image_token_id).int()}
    return inputs | {"input_ids": ids, "labels": ids.masked_fill(ids == config.image_token_id, -100)}


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "qwen3_vl"])
def test_a_multimodal_model_trains_on_images(family):
    plain = dense(family)
    model, inputs = convert(copy.deepcopy(plain), block_size=BLOCK), with_an_image(family, plain.config)
    expected, output = plain(**inputs), model(**inputs)
    sweep.assert_close(output.logits, expected.logits, "logits")
    expected.loss.backward()
    output.loss.backward()
    found = gradients(model)
    sweep.assert_same_gradients(found, gradients(plain))
    assert all(found[name].any() for name in model.state_dict() if is_indexer_parameter(name))


def test_an_image_whose_tokens_see_each_other_is_refused():
    model = convert(dense("gemma3"), block_size=BLOCK)
    with pytest.raises(ValueError, match="bidirectional"):
        model(**with_an_image("gemma3", model.config))


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_tiles_change_nothing(family):
    model = convert(dense(family), topk=TOPK, block_size=BLOCK)
    model(IDS, labels=IDS).loss.backward()
    expected = gradients(model)
    tile_mlp(model, 3)
    model(IDS, labels=IDS).loss.backward()
    sweep.assert_same_gradients(gradients(model), expected)


def test_a_layer_without_an_mlp_module_cannot_be_tiled():
    with pytest.raises(ValueError, match="cannot run in tiles"):
        tile_mlp(convert(dense("opt"), block_size=BLOCK))


def test_a_causal_family_with_only_eager_attention_may_leave_is_causal_false():
    original = family_model("bigbird_pegasus").eval()
    assert not original.model.decoder.layers[0].self_attn.is_causal
    sweep.check_equals_the_original(convert(copy.deepcopy(original), block_size=BLOCK), original)
