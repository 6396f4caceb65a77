"""`fuse_layers` and FP8, against the family's own code and torchao's own layer."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from msa_dist import convert
from msa_dist.models.overrides import fast_function_of
from msa_dist.nn import fuse_layers, recompute_layers, tile_mlp, use_fp8
from msa_dist.nn.linear import Matmuls, linear, sharing
from tests.nn.families import family_model, family_tokens
from tests.nn.models import M3, assert_same_tensors, gradients, packed_positions, perturb
from tests.nn.test_experts import Operators

SCALINGS = ["tensorwise", "rowwise"]


def sparse(family="llama", **overrides):
    return convert(family_model(family, **overrides), topk=2, block_size=16, index_share="FS").train()


def step(model, lengths=(41, 23), batch=1, **keywords):
    ids = family_tokens(batch, sum(lengths)).to(model.device)
    positions = packed_positions(lengths).expand(batch, -1).to(model.device)
    output = model(input_ids=ids, labels=ids, position_ids=positions, **keywords)
    output.loss.backward()
    return gradients(model) | {"loss": output.loss.detach()}


def in_fp8(module):
    return isinstance(module, torch.nn.Linear) and fast_function_of(module) is not None


def in_first_layer(names):
    return {name.removeprefix("layers.0.") for name in names if name.startswith("layers.0.")}


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("llama", {"mlp_bias": True}, {"mlp"}),
        ("phi3", {"partial_rotary_factor": 0.5}, {"mlp"}),
        ("gemma", {}, {"mlp", "input_layernorm", "post_attention_layernorm"}),
        ("llama", {"hidden_act": "gelu"}, {"mlp"}),
        ("llama", {"hidden_act": "relu"}, set()),
        ("seed_oss", {"residual_dropout": 0.1}, set()),
        ("qwen2_moe", {}, {"mlp.experts", "mlp.shared_expert"}),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, {"mlp.experts"}),
        ("qwen3_moe", {"hidden_act": "relu"}, set()),
        ("qwen3_moe", {"moe_intermediate_size": 12}, set()),
        ("cohere", {}, {"mlp"}),
    ],
)
def test_only_what_the_kernels_compute_is_fused(family, overrides, expected, monkeypatch):
    monkeypatch.setattr("msa_dist.models.convert.optimize._WORTH_FUSING", 0)
    model = sparse(family, **overrides)
    torch.manual_seed(0)
    before = step(model, batch=2)
    assert in_first_layer(fuse_layers(model)) == expected
    torch.manual_seed(0)
    assert_same_tensors(step(model, batch=2), before)


def test_an_adapters_dropout_is_fused_around_and_a_hook_or_a_patch_is_left():
    model = sparse()
    layers = model.model.layers
    layers[0].mlp.act_fn.register_forward_hook(lambda _, __, output: 2 * output)
    layers[1].mlp.forward = lambda x: layers[1].mlp.down_proj(layers[1].mlp.up_proj(x))
    config = peft.LoraConfig(target_modules=["up_proj", "down_proj"], lora_dropout=0.3)
    model = perturb(peft.get_peft_model(model, config), seed=1)
    torch.manual_seed(0)
    before = step(model)
    assert [name for name in fuse_layers(model) if name.endswith("mlp")] == ["layers.2.mlp", "layers.3.mlp"]
    torch.manual_seed(0)
    assert_same_tensors(step(model), before)


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_fused_adapters_follow_what_peft_does_to_them_later(variant):
    def config(**settings):
        return peft.LoraConfig(target_modules=["q_proj", "o_proj"], lora_alpha=24, **settings)

    plain = peft.get_peft_model(sparse("qwen2", hidden_size=256).double(), config(lora_dropout=0.3))
    plain.add_adapter("other", config(r=4))
    ours = copy.deepcopy(perturb(plain, seed=1))
    assert sum(name.endswith("_proj") for name in fuse_layers(ours)) == 8

    def results(model):
        torch.manual_seed(0)
        yield step(model)
        model.add_adapter("later", config(init_lora_weights=False, **variant))
        model.base_model.set_adapter(["default", "other", "later"])
        yield step(model)
        with model.disable_adapter():
            yield {"logits": model(family_tokens(1, 40)).logits}
        model.base_model.set_adapter("other")
        model.merge_adapter()
        yield {"logits": model(family_tokens(1, 40)).logits}

    for found, expected in zip(list(results(ours)), list(results(plain)), strict=True):
        assert_same_tensors(found, expected, tolerance=1e-6)


def test_a_recomputed_tile_ends_before_the_last_matmul_under_an_adapter():
    model = peft.get_peft_model(sparse(), peft.LoraConfig(target_modules="all-linear"))
    fuse_layers(model)
    mlp = model.base_model.model.model.layers[0].mlp
    out = checkpoint(mlp, torch.randn(1, 9, 64, requires_grad=True), use_reentrant=False)
    with Operators() as seen:
        out.sum().backward()
    # The gate and up projections again, and four of the inputs' gradients onto another one.
    assert seen.counts[torch.ops.aten.addmm_.default] == 2 + 4


@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (1,), (2,), (0, 2)], ids=str)
def test_layers_that_share_an_input_give_it_the_sum_of_their_gradients(used):
    layers = [torch.nn.Linear(8, width).double() for width in (3, 8, 5)]
    leaf = torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True)

    def gradients_with(forward):
        with sharing(x := 2 * leaf):
            outputs = [forward(layer, x) for layer in layers]
        loss = sum(outputs[number].square().sum() for number in used)
        torch.autograd.grad(loss, layers[used[-1]].weight, retain_graph=True)  # leaves nothing behind
        return torch.autograd.grad(loss, [leaf, *(layers[number].weight for number in used)])

    torch.testing.assert_close(
        gradients_with(partial(linear, Matmuls(fused=True))), gradients_with(torch.nn.Linear.forward)
    )


def test_an_input_that_was_changed_in_place_is_not_shared():
    layer, leaf = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8, requires_grad=True)
    with sharing(x := leaf.clone()):
        (
            linear(Matmuls(fused=True), layer, x) + linear(Matmuls(fused=True), layer, x.mul_(3))
        ).sum().backward()
    torch.testing.assert_close(leaf.grad, 4 * layer.weight.sum(0).expand(4, 8))


def selectively(model):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})


def peek_without_gradients(model):
    def peek(module, arguments, _):
        with torch.no_grad():
            module.base_layer(arguments[0])

    model.get_decoder().layers[1].self_attn.q_proj.register_forward_hook(peek)


def hook_the_indexers_norms(model):
    for name, norm in model.named_modules():
        if name.endswith("q_norm") and "indexer" in name:
            norm.register_forward_hook(
                lambda module, x, _: F.rms_norm(x[0], x[0].shape[-1:], module.weight, module.eps)
            )
        elif name.endswith("k_norm") and "indexer" in name:
            norm.forward = lambda x, forward=norm.forward: forward(x)


@pytest.mark.parametrize("change", [selectively, peek_without_gradients, hook_the_indexers_norms])
def test_what_changes_no_gradient_changes_none_of_a_fused_model(change, monkeypatch):
    monkeypatch.setattr("msa_dist.models.convert.optimize._WORTH_FUSING", 0)
    model = perturb(
        peft.get_peft_model(sparse(), peft.LoraConfig(target_modules=["q_proj", "up_proj"])), seed=1
    )
    expected = step(model)
    fuse_layers(model)
    change(model)
    assert_same_tensors(step(model), expected)


def test_weights_that_torchao_has_quantized_keep_their_own_matmul():
    model = perturb(peft.get_peft_model(sparse(), peft.LoraConfig(target_modules=["up_proj"])), seed=1).eval()
    fused = copy.deepcopy(model)
    fuse_layers(fused)
    for each in (model, fused):
        quantize_(each, Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))
    with torch.no_grad():
        torch.testing.assert_close(*(x(family_tokens(1, 40)).logits for x in (fused, model)))


def test_m3_gets_its_norms_and_its_clamped_experts():
    model = convert(family_model(M3)).train()
    before = step(model)
    names = fuse_layers(model)
    assert "layers.0.input_layernorm" in names
    assert {"layers.0.mlp.experts", "layers.0.mlp.shared_experts"} <= set(names)
    assert_same_tensors(step(model), before)


@pytest.mark.gpu
def test_a_new_length_packing_or_phase_compiles_no_kernel_of_a_layer(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        "triton.knobs.runtime.jit_post_compile_hook", lambda fn, **_: compiled.append(fn.module)
    )
    model = sparse(hidden_size=96).to("cuda", torch.bfloat16)
    fuse_layers(model)
    use_fp8(model)
    tile_mlp(model, 2)
    first = step(model, kl_scale=1.0, return_logits=False)
    assert any(".layers." in name for name in compiled)
    compiled.clear()
    recompute_layers(model, keep_gib=1e-4)
    assert_same_tensors(step(model, kl_scale=1.0, return_logits=False), first, tolerance=2e-2)
    step(model, (100,), dense=True, return_logits=False)
    step(model, (3, 40, 35), batch=3)
    assert not any(".layers." in name for name in compiled)


def with_torchao(model, scaling):
    recipe = Float8LinearConfig.from_recipe_name(scaling)
    object.__setattr__(recipe, "emulate", model.device.type == "cpu")
    apart = ("indexer", "lm_head", "lora_")
    return convert_to_float8_training(
        model, config=recipe, module_filter_fn=lambda _, name: not any(word in name for word in apart)
    )


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("lora", [False, True], ids=["all-weights", "lora"])
def test_fp8_is_torchaos_own_layer(scaling, lora):
    ours = sparse("qwen2")
    if lora:
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], modules_to_save=["indexer"])
        ours = perturb(peft.get_peft_model(ours, config), seed=1)
    theirs, unrounded = with_torchao(copy.deepcopy(ours), scaling), step(ours, (40, 21))
    use_fp8(ours, scaling)
    expected = step(theirs, (40, 21))
    assert expected["loss"] != unrounded["loss"]
    assert_same_tensors(step(ours, (40, 21)), expected, tolerance=1e-5)
    recompute_layers(ours, keep_gib=1e-4)
    assert_same_tensors(step(ours, (40, 21)), expected, tolerance=1e-5)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_errs_as_little_as_torchaos_own_layer(device, scaling):
    model = sparse("qwen2").to(device, torch.bfloat16)
    exact, theirs = copy.deepcopy(model).double(), with_torchao(copy.deepcopy(model), scaling)
    use_fp8(model, scaling)
    x, upstream = torch.randn(2, 1, 208, 64, device=device).bfloat16()

    def run(model):
        layer = model.model.layers[0].self_attn.q_proj
        leaves = x.to(model.dtype, copy=True).requires_grad_(), layer.weight, layer.bias
        out = layer(leaves[0])
        return out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    for ours, own, true in zip(run(model), run(theirs), run(exact), strict=True):
        assert (ours - true).norm() <= 1.1 * (own - true).norm()


def test_fp8_leaves_indexers_routers_and_the_head_alone():
    model = sparse("qwen2_moe")
    names = set(model.state_dict())
    use_fp8(model)
    tile_mlp(model, 8)
    taken = {name for name, module in model.named_modules() if in_fp8(module)}
    assert {name.split(".")[3] for name in taken} == {"self_attn", "mlp"}
    assert all(name.endswith("_proj") and "indexer" not in name for name in taken)
    assert set(model.state_dict()) == names


def test_fused_fp8_tiles_take_fewer_tokens_than_tiles():
    model = sparse()
    fuse_layers(model)
    use_fp8(model, "rowwise")
    whole = step(model, (3,))["loss"]
    tile_mlp(model, 8)
    torch.testing.assert_close(step(model, (3,))["loss"], whole)


def test_evaluation_shows_the_weights_without_fp8():
    model, ids = sparse().eval(), family_tokens(1, 40)
    expected = model(ids).logits
    use_fp8(model)
    assert torch.equal(model(ids).logits, expected)
    assert not torch.equal(model.train()(ids).logits, expected)


def test_fp8_refuses_what_it_cannot_multiply():
    with pytest.raises(ValueError, match="tensorwise"):
        use_fp8(sparse(), "blockwise")
    model = sparse(intermediate_size=40)
    with pytest.raises(ValueError, match="gate_proj is 64 × 40"):
        use_fp8(model)
    assert not any(in_fp8(module) for module in model.modules())
