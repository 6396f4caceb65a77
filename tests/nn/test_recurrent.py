"""Hybrid models, against transformers' own model run one document at a time."""

import copy
import functools
import inspect
import sys
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.lfm2 import modeling_lfm2

from msa_dist import ContextParallel, convert
from msa_dist.models.conversion import conversion_of
from msa_dist.nn import fuse_layers, recompute_layers, tile_mlp
from tests.nn.families import family_model, family_tokens
from tests.nn.models import BLOCK, gradients, packed_positions
from tests.nn.test_windows import assert_same_results, logits_and_gradients
from tests.ranks import run_ranks

MODELS = {
    "qwen3_5_text": {},
    "lfm2": {"conv_bias": True},
    "nemotron_h": {"n_groups": 2, "time_step_limit": (0.3, 1.2)},
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "granitemoehybrid": {"mamba_proj_bias": True},
    "olmo_hybrid": {},
    "falcon_h1": {"ssm_in_multiplier": 0.5, "ssm_multipliers": [0.5, 0.7, 1.1, 1.3, 0.9]},
}
NAMES = list(MODELS)
slow, long = pytest.mark.slow, [pytest.mark.slow, pytest.mark.long]
# At degree 3, the first document reaches over the middle shard.
LENGTHS = [135, 2, 1, 40]
IDS = family_tokens(1, sum(LENGTHS))


@functools.cache
def _both(name):
    plain = family_model(name, **MODELS[name]).train()
    with torch.no_grad():
        for path, weight in plain.named_parameters():
            if path.endswith("A_log"):  # so that some heads' states last through a shard
                weight.copy_(torch.linspace(-6, 0, len(weight)))
    return plain, convert(copy.deepcopy(plain), block_size=BLOCK)


def both(name, lora=False):
    """The unconverted model, and the converted one with every block selected."""
    models = copy.deepcopy(_both(name))
    return tuple(map(with_lora, models)) if lora else models


def with_lora(model):
    torch.manual_seed(0)
    targets = r".*\.(in_proj\w*|(self_attn|mixer|linear_attn)\.[qv]_proj)"
    return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))


def one_at_a_time(plain):
    logits = [plain(ids[None], use_cache=False).logits[0] for ids in IDS[0].split(LENGTHS)]
    return logits_and_gradients(plain, torch.cat(logits))


def packed(model, **inputs):
    inputs = {"input_ids": IDS, "position_ids": packed_positions(LENGTHS)} | inputs
    return model(**inputs, index_loss=False).logits


@pytest.mark.parametrize("name", [*NAMES[:3], *(pytest.param(name, marks=slow) for name in NAMES[3:])])
def test_packed_and_padded_documents(name):
    plain, model = both(name)
    expected = one_at_a_time(plain)
    assert_same_results(logits_and_gradients(model, packed(model)[0]), expected)

    real = torch.zeros(2, 150, dtype=torch.bool)
    real[0, 13:], real[1, 3:44] = True, True
    ids, positions = (
        torch.zeros_like(real).long().masked_scatter(real, x) for x in (IDS, packed_positions(LENGTHS))
    )
    logits = packed(model, input_ids=ids, position_ids=positions, attention_mask=real)[real]
    assert_same_results(logits_and_gradients(model, logits), expected)


# strategy, order, `recompute_layers`, tiles, LoRA
CASES = [
    ("allgather", "balanced", None, 1, False),
    ("ring", "zigzag", {"keep_gib": 3e-4}, 2, False),
    ("auto", "contiguous", {"input_every": 3, "offload": True}, 3, True),
    ("heads", "balanced", {}, 1, True),
]


def cases_of(degree):
    return CASES if degree == 2 else CASES[:3]  # `heads` must divide the index heads


def on_ranks(names):
    results, degree = {name: [] for name in names}, dist.get_world_size()
    for name in names:
        for strategy, order, recomputation, tiles, lora in cases_of(degree):
            model = both(name, lora)[1]
            if recomputation is not None:
                recompute_layers(model, **recomputation)
                fuse_layers(model)
            if tiles > 1:
                tile_mlp(model, tiles)
            layout = ContextParallel(strategy=strategy).layout([0, *accumulate(LENGTHS)], BLOCK, order)
            logits = layout.unshard(
                model(**layout.shard_batch({"input_ids": IDS}), index_loss=False).logits[0]
            )
            (logits.sin().sum() / degree).backward()
            shares = gradients(model)
            for share in shares.values():
                dist.all_reduce(share)
            results[name].append((logits.detach(), shares))
    return results


@pytest.mark.parametrize(
    ("degree", "names"),
    [
        pytest.param(3, NAMES[:3], marks=slow, id="3-some"),
        pytest.param(3, NAMES[3:], marks=long, id="3-others"),
        pytest.param(2, NAMES, marks=long, id="2-all"),
    ],
)
def test_packed_documents_on_ranks(degree, names):
    for name, results in run_ranks(degree, on_ranks, names)[0].items():
        expected = {lora: one_at_a_time(both(name, lora)[0]) for lora in (False, True)}
        for (*_, lora), result in zip(cases_of(degree), results, strict=True):
            assert_same_results(result, expected[lora])


@slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_the_gated_norm_is_compiled(name):
    plain, model = both(name)
    first = conversion_of(model).anatomy.recurrences[0].name
    assert f"{first}.norm" in fuse_layers(model)
    norms = [each.model.get_submodule(f"{first}.norm") for each in (model, plain)]
    x, gate, grad = torch.randn(3, 7, len(norms[0].weight), requires_grad=True)
    ours, theirs = (
        (y := norm(x, gate), torch.autograd.grad(y, (x, gate, norm.weight), grad)) for norm in norms
    )
    torch.testing.assert_close(ours, theirs)


def test_padding_inside_a_document_counts_as_in_the_family_or_is_refused():
    (plain, model), real = both("qwen3_5_text"), torch.ones_like(IDS, dtype=torch.bool)
    real[0, 20:25] = False
    found, expected = (
        each(IDS, attention_mask=real, use_cache=False).logits[real] for each in (model, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="pad at the left or the right"):
        packed(model, attention_mask=real)


def patch_forward(module, patches):
    module.forward = functools.partial(type(module).forward, module)


def wrap_forward(module, patches):
    module.forward = functools.partial(module.forward)


def change_setting(module, patches):
    module.activation = "relu"


def replace_function(module, patches):
    patches.setattr(sys.modules[type(module).__module__], "causal_conv1d_fn", lambda x, *_, **__: x)


@pytest.mark.parametrize("change", [patch_forward, wrap_forward, change_setting, replace_function])
def test_a_changed_recurrence_runs_its_own_way_or_is_refused(change, monkeypatch):
    plain, model = both("qwen3_5_text")
    for each in (plain, model):
        change(each.model.layers[0].linear_attn, monkeypatch)
    found, expected = (each(IDS, use_cache=False).logits for each in (model, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(
        (ValueError, RuntimeError), match=r"layers\.0\.linear_attn (has a forward|was replaced)"
    ):
        packed(model)


def test_hooks_on_a_recurrence_and_its_children_are_honoured():
    plain, model = both("qwen3_5_text")
    for each in (plain, model):
        module = each.model.layers[0].linear_attn
        for part in (module, module.in_proj_qkv, module.norm):
            part.register_forward_hook(lambda _, __, y: y.tanh())
    assert_same_results(logits_and_gradients(model, packed(model)[0]), one_at_a_time(plain))


def clamped(forward, module, hidden_states, *args, **kwargs):
    return forward(module, hidden_states.clamp(-8, 8), *args, **kwargs)


def with_a_running_sum(forward, module, x):
    return forward(module, x.cumsum(1))


@pytest.mark.parametrize(
    ("kind", "change"), [(modeling_lfm2.Lfm2ShortConv, clamped), (modeling_lfm2.Lfm2MLP, with_a_running_sum)]
)
def test_a_family_that_computes_something_more_is_not_packed(kind, change, monkeypatch):
    monkeypatch.setattr(kind, "forward", functools.partialmethod(functools.partial(change, kind.forward)))
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        packed(convert(family_model("lfm2"), block_size=BLOCK))


# The configs' defaults are the sizes of published models.
REAL = {
    "qwen3_5_text": {"num_hidden_layers": 4},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "chunk_size": 32},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
REAL_LENGTHS = [1500, 3, 545]


def real_model(name, dtype):
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(name, vocab_size=128, **REAL[name])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for path, weight in model.named_parameters():
        if path.endswith("A_log"):
            weight.data.copy_(torch.linspace(-9, 1, len(weight)))
    return model.to(dtype).train()


def real_results(model, logits, degree=1):
    """The logits, and the gradients of the embedding and the first layer, which all others pass through."""
    (logits.float().sin().sum() / degree).backward()
    found = {name: x.float() for name, x in gradients(model).items() if "embed" in name or ".0." in name}
    for share in found.values() if degree > 1 else ():
        dist.all_reduce(share)
    return {name: x.detach().float().cpu() for name, x in {"logits": logits, **found}.items()}


def in_plain_torch(name):
    """Where fla-core is installed, transformers would otherwise use the kernels that are under test."""
    file = sys.modules[transformers.MODEL_MAPPING[type(transformers.AutoConfig.for_model(name))].__module__]
    functions = {"causal_conv1d_fn", "torch_chunk_gated_delta_rule"} & vars(file).keys()
    return mock.patch.multiple(file, **{key: inspect.unwrap(vars(file)[key]) for key in functions})


def real_step(name):
    layout = ContextParallel().layout([0, *accumulate(REAL_LENGTHS)])
    with in_plain_torch(name):
        model = convert(real_model(name, torch.bfloat16))
        fuse_layers(model)
        recompute_layers(model)
        batch = layout.shard_batch({"input_ids": family_tokens(sum(REAL_LENGTHS)).cuda()})
        return real_results(
            model, layout.unshard(model(**batch, index_loss=False).logits[0]), layout.cp.degree
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL)
def test_real_shapes_on_the_kernels_alone_and_on_nccl_ranks(name):
    """Against float32, the error is at most twice that of transformers' own model in bfloat16."""
    pytest.importorskip("fla")

    def theirs(dtype):
        model, documents = (
            real_model(name, dtype),
            family_tokens(sum(REAL_LENGTHS)).cuda().split(REAL_LENGTHS),
        )
        with in_plain_torch(name):
            return real_results(
                model, torch.cat([model(x[None], use_cache=False).logits[0] for x in documents])
            )

    exact, plain = theirs(torch.float32), theirs(torch.bfloat16)
    for found in (real_step(name), run_ranks(2, real_step, name, backend="nccl")[0]):
        ratios = {key: ((found[key] - x).norm() / (plain[key] - x).norm()).item() for key, x in exact.items()}
        assert max(ratios.values()) <= 2, ratios
