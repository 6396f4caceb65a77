"""FP8 and MXFP4 bases are dequantized with their scales, or refused. M3's routers stay in float32."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.base import SequentialLlama4TextExperts

import msa_dist
from msa_dist.cli import main
from msa_dist.errors import UserError
from msa_dist.models.load.stored_weights import stored_weights
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import family_model
from tests.ranks import run_ranks
from tests.train.bases import (
    logits,
    plain_run,
    plainly_loaded,
    plainly_trained,
    rewrite,
    save,
    tensors,
    write_multimodal,
)
from tests.train.runs import options, run_each
from tests.train.test_export_published import OWN_SPARSITY, ROUTER, write_base
from tests.train.test_multimodal import EP, ZERO3, built, close, whole_model

FINE = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
WHOLE = 2**10
# The config, the rows and columns under one scale, its name's ending, and how it is stored.
FORMS = {
    "fine-grained": (FINE, (32, 32), "_scale_inv", lambda x: x),
    "per tensor": (FINE | {"weight_block_size": None}, (WHOLE, WHOLE), "_scale_inv", torch.squeeze),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, (WHOLE, WHOLE), "_scale", torch.squeeze),
    "modelopt in blocks": ({"quant_algo": "FP8_PB_WO"}, (32, 32), "_scale", lambda x: x[:, None, :, None]),
    "unnamed": (None, (WHOLE, WHOLE), "_scale", torch.flatten),
    "per row": ({"quant_method": "compressed-tensors"}, (1, WHOLE), "_scale", lambda x: x),
    "mxfp8": ({"quant_method": "mxfp8"}, (1, 32), "_scale_inv", lambda x: (x.log2() + 127).byte()),
}


def to_fp8(folder, form):
    """Quantizes the projections block by block. Returns the values that the files then stand for."""
    config, (high, wide), ending, stored_as = FORMS[form]
    weights, extra = tensors(folder), {}
    values = dict(weights)

    def of_matrix(matrix):
        blocks = [rows.split(wide, 1) for rows in matrix.split(high)]
        scales = torch.tensor([[x.abs().max() / 448 for x in row] for row in blocks])
        scales = scales.log2().ceil().exp2() if form == "mxfp8" else scales
        for row, own in zip(blocks, scales, strict=True):
            for block, scale in zip(row, own, strict=True):
                block /= scale
        codes = matrix.to(torch.float8_e4m3fn)
        matrix.copy_(codes)
        for row, own in zip(blocks, scales, strict=True):
            for block, scale in zip(row, own, strict=True):
                block *= scale
        return codes, stored_as(scales)

    for key, weight in values.items():
        if key.endswith(("_proj.weight", "fc1.weight")) and weight.dim() == 2:
            weights[key], extra[key + ending] = of_matrix(weight)
            extra[key.removesuffix("weight") + "input_scale"] = torch.ones(())
        elif key.endswith("_proj") and weight.dim() == 3:
            weights[key], extra[key + ending] = map(torch.stack, zip(*map(of_matrix, weight), strict=True))
    rewrite(folder, weights | extra, **({"quantization_config": config} if config else {}))
    return values


def llama(folder, **changes):
    return save(family_model("llama", vocab_size=261, num_hidden_layers=2, **changes), folder)


@pytest.mark.parametrize("form", FORMS)
def test_fp8_is_read_with_its_scales(form, tmp_path):
    values = to_fp8(llama(tmp_path), form)  # whose MLPs end in half a block
    found = {key: x[...] for key, x in stored_weights(tmp_path, torch.float32).items()}
    torch.testing.assert_close(found, values, rtol=0, atol=0)


def test_fp8_loads_as_transformers_dequantizes_it(tmp_path):
    to_fp8(llama(tmp_path, intermediate_size=96), "fine-grained")
    expected = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True), use_kernels=False
    )
    close(logits(model := built(tmp_path)), logits(expected))
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.slow
@pytest.mark.long
def test_llama4s_experts_are_stacked_again(tmp_path):
    weights = tensors(base := write_multimodal("llama4", tmp_path / "base"))
    for key in [key for key in weights if ".experts." in key]:
        block, _, name = key.removesuffix("_proj").rpartition(".")
        for number, expert in enumerate(weights.pop(key)):
            for part, matrix in zip(name.split("_"), expert.T.chunk(name.count("_") + 1), strict=True):
                weights[f"{block}.{number}.{part}_proj.weight"] = matrix.contiguous()
    rewrite(base, weights)
    values, expected = to_fp8(base, "per row"), family_model("llama4", True, text_config={"vocab_size": 261})
    for layer in expected.language_model.model.layers:  # as transformers runs these releases
        layer.feed_forward.experts = SequentialLlama4TextExperts(expected.config.text_config)
    expected.load_state_dict(values)
    close(logits(built(base)), logits(expected))

    run_ranks(1, run_each, [plain_run(base, tmp_path / "run")])
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    close(logits(whole_model(tmp_path / "export")), logits(plainly_trained(expected)))


def test_a_converted_model_in_fp8_loads_dequantized(tmp_path):
    model = msa_dist.convert(family_model("llama", num_hidden_layers=1))
    values = to_fp8(save(model, tmp_path), "modelopt")
    torch.testing.assert_close(msa_dist.from_pretrained(tmp_path).state_dict(), values, rtol=0, atol=0)


def test_convert_refuses_fp8_that_transformers_loaded_without_scales(tmp_path):
    to_fp8(llama(tmp_path), "unnamed")
    with pytest.raises(ValueError, match="q_proj holds FP8 values that were loaded without their scales"):
        msa_dist.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False))


Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({f"{Q}_scale": None}, None, "q_proj.weight in .* is in FP8, but has no scale"),
        ({f"{Q}_scale": torch.ones(3, 5)}, None, r"scales of shape \[3, 5\] do not fit"),
        ({f"{Q}_scale": torch.ones(4, 4)}, FINE, r"scales of shape \[4, 4\] do not fit"),
        ({Q: torch.ones(64, 64, dtype=torch.int8)}, None, "another kind of quantization"),
        ({f"{Q}_scale_2": torch.ones(())}, None, "weight_scale_2 in .* another kind of quantization"),
        ({}, {"quant_method": "awq"}, "quantized with awq"),
        ({}, {"quant_method": "bitsandbytes"}, "unquantized release, and set model.quantize"),
        ({}, {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotated"),
    ],
)
def test_what_cannot_be_dequantized_is_refused(changes, config, message, tmp_path):
    to_fp8(llama(tmp_path), "unnamed")
    weights = {key: x for key, x in (tensors(tmp_path) | changes).items() if x is not None}
    rewrite(tmp_path, weights, quantization_config=config)
    with pytest.raises(UserError, match=message):
        built(tmp_path)


def write_gpt_oss(folder):
    weights, values = tensors(save(family_model("gpt_oss", vocab_size=261, intermediate_size=32), folder)), {}
    for key, weight in list(weights.items()):
        if key.endswith("_proj"):
            experts, inputs, outputs = weights.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        values[key] = weight
    rewrite(folder, weights, quantization_config={"quant_method": "mxfp4"})
    return values


def test_mxfp4_is_what_transformers_decodes(tmp_path):
    values = write_gpt_oss(tmp_path)
    found = built(tmp_path).state_dict()
    torch.testing.assert_close({key: found[key] for key in values}, values, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", ZERO3 | EP),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("gpt_oss", ZERO3), ("qwen3_vl_moe", EP), ("qwen3_moe", {"parallel.pipeline": 2})]
        ),
    ],
    ids=str,
)
def test_a_resumed_run_exports_the_dequantized_model_as_transformers_trains_it(family, changes, tmp_path):
    base, export, load = tmp_path / "base", tmp_path / "export", plainly_loaded
    if family == "gpt_oss":
        values = write_gpt_oss(base)
    elif family == "qwen3_moe":
        values = to_fp8(save(family_model(family, vocab_size=261), base), "fine-grained")
    else:
        values, load = to_fp8(write_multimodal(family, base), "fine-grained"), whole_model
    line = plain_run(base, tmp_path / "run", changes)
    run_ranks(2, run_each, [[*line, "--train.steps=1"], line])
    main(["export", str(tmp_path / "run"), str(export)])

    assert "quantization_config" not in (export / "config.json").read_text()
    assert {key for key in tensors(export) if ".indexer." not in key} == values.keys()
    rewrite(base, values, quantization_config=None)
    expected, found = plainly_trained(load(base)), load(export)
    close(found.state_dict(), expected.state_dict())
    assert (logits(expected) - logits(load(base))).abs().max() > 0.01


def test_m3_routes_in_float32(tmp_path):
    model = msa_dist.convert(family_model("minimax_m3_vl_text").bfloat16())
    router, hidden = model.model.layers[-1].mlp.gate, torch.randn(500, 64).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        scores = router(hidden)[0]
    assert torch.equal(scores, F.linear(hidden.float(), router.weight.float()))
    scores.sum().backward()
    close(router.weight.grad, hidden.float().sum(0).expand(4, -1).bfloat16())


def routers_after(lines):
    found = []
    for line in lines:
        trainer = Trainer(parse_recipe(line))
        trainer.run()
        found.append(trainer.model.model.layers[1].mlp.gate.weight.clone())
    return found


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("stage", [1, 3])
def test_lora_keeps_m3s_routers_unrounded(stage, inputs, tmp_path):
    write_base(base := tmp_path / "base")
    changes = {
        "model.path": base,
        "model.dtype": "bfloat16",
        "model.lora.rank": 2,
        "parallel.zero_stage": stage,
    }
    line = options(inputs, tmp_path / "run", OWN_SPARSITY | changes)
    for new, resumed in run_ranks(2, routers_after, [[*line, "--train.steps=1"], line]):
        torch.testing.assert_close([new, resumed], [tensors(base)[ROUTER]] * 2, rtol=0, atol=0)


def test_an_older_checkpoints_quantization_config_is_not_exported(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("stored") / "v1/run", tmp_path / "run")
    for file in run.rglob("config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": FINE}))
    main(["export", str(run), str(tmp_path / "export")])
    assert "quantization_config" not in (tmp_path / "export/config.json").read_text()
