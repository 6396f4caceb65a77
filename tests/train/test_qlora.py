"""QLoRA, in recipes and on a model that transformers loaded with bitsandbytes."""

import copy
import importlib.util

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import msa_dist
from msa_dist.cli import main
from msa_dist.engines.quantize import quantize
from msa_dist.errors import UserError
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.nn import fuse_layers, is_indexer_parameter, recompute_layers, tile_mlp, use_fp8
from msa_dist.nn.nf4 import import_bitsandbytes
from msa_dist.plan.job import Job
from msa_dist.plan.zero import zero_memory
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import family_model
from tests.plan.settling import CONFIGS, ONE_H100, settled, shape
from tests.ranks import run_ranks
from tests.train.bases import BATCH, logits, plain_run, rewrite, save, tensors, write_multimodal
from tests.train.runs import assert_same_metrics, read_metrics, run_each
from tests.train.test_multimodal import close, train_and_predict

if not importlib.util.find_spec("bitsandbytes"):
    pytest.skip("needs the qlora extra", allow_module_level=True)
bnb = import_bitsandbytes()
SPARSE = {"topk": 2, "block_size": 16}
QLORA = {"model.quantize": "nf4", "model.lora.rank": 2, "model.lora.targets": ["q_proj", "down_proj"]}
QLORA |= {"model.topk": 2, "train.steps": 3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = family_model(
        "qwen2", vocab_size=261, num_hidden_layers=2, layer_types=None, intermediate_size=128
    )
    return save(model, tmp_path_factory.mktemp("qlora") / "base")


def nf4_config(**options):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)


def in_4_bits(base, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(base, quantization_config=nf4_config(**options), device_map="cpu", use_kernels=False).train()


def dequantized_values(model):
    return {
        f"{name}.weight": bnb.dequantize_4bit(x.weight.data, x.weight.quant_state)
        for name, x in model.named_modules()
        if hasattr(x, "quant_state")
    }


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=1
    )
    return peft.get_peft_model(msa_dist.convert(model, **SPARSE), config)


def gradients(model, **inputs):
    model(**inputs or {"input_ids": BATCH, "labels": BATCH}).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def plain_twin(base, **options):
    plain = transformers.AutoModelForCausalLM.from_pretrained(base, use_kernels=False).train()
    plain.load_state_dict(dequantized_values(in_4_bits(base, **options)), strict=False)
    return with_lora(plain)


@pytest.mark.filterwarnings("error:.*hook or a patched forward")
def test_a_4_bit_model_trains_as_its_dequantized_twin(base):
    nested = {"bnb_4bit_use_double_quant": True}
    model, twin = with_lora(in_4_bits(base, **nested)), plain_twin(base, **nested)
    indexers = [
        {name: x for name, x in m.named_parameters() if is_indexer_parameter(name)} for m in (model, twin)
    ]
    torch.testing.assert_close(*indexers, rtol=0, atol=0)
    recompute_layers(model, keep_gib=1)
    tile_mlp(model, 2)
    assert "layers.0.mlp" in fuse_layers(model)
    close(gradients(model), gradients(twin))
    with pytest.raises(ValueError, match="FP8 does not work on bitsandbytes' layers"):
        use_fp8(model)


def sharded_gradients(base):
    model, cp = with_lora(in_4_bits(base)), msa_dist.ContextParallel()
    recompute_layers(model)
    layout = cp.layout([0, 64], block_size=16)
    found = gradients(model, **layout.shard_batch({"input_ids": BATCH[:1], "labels": BATCH[:1]}))
    for gradient in found.values():
        dist.all_reduce(gradient)
    return found


@pytest.mark.slow
@pytest.mark.long
def test_a_4_bit_model_shards(base):
    expected = gradients(plain_twin(base), input_ids=BATCH[:1], labels=BATCH[:1])
    close(run_ranks(2, sharded_gradients, base)[0], expected)


@pytest.mark.slow
def test_its_adapter_and_its_merged_model_load_again(base, tmp_path):
    model = with_lora(in_4_bits(base))
    expected, place = logits(model), {"device_map": "cpu", "use_kernels": False}
    model.save_pretrained(tmp_path / "adapter")
    close(logits(msa_dist.from_pretrained(tmp_path / "adapter", **place).train()), expected)
    unquantized = msa_dist.from_pretrained(tmp_path / "adapter", quantization_config=None, **place)
    assert not dequantized_values(unquantized)

    unquantized.merge_and_unload().save_pretrained(tmp_path / "floats")
    again = msa_dist.from_pretrained(tmp_path / "floats", quantization_config=nf4_config(), **place)
    assert len(dequantized_values(again)) == 14  # and none of an indexer

    merged = copy.deepcopy(model).merge_and_unload()  # which rounds to 4 bits again
    merged.save_pretrained(tmp_path / "merged")
    close(logits(msa_dist.from_pretrained(tmp_path / "merged", **place).train()), logits(merged))

    floats = msa_dist.convert(in_4_bits(base).dequantize(), **SPARSE)
    peft.PeftModel.from_pretrained(floats, tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path / "exact"
    )
    close(logits(msa_dist.from_pretrained(tmp_path / "exact", use_kernels=False)), expected)


def test_8_bits_are_refused(base):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu", use_kernels=False
    )
    with pytest.raises(ValueError, match="load_in_4bit=True"):
        msa_dist.convert(model)


SAVING = {"memory.recompute": True, "memory.mlp_tiles": 2, "memory.budget_gib": 100.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        SAVING | {"parallel.cp": 2, "warmup.cp": 2, "parallel.zero_stage": 2, "warmup.freeze_backbone": True},
        pytest.param({"parallel.pipeline": 2}, marks=pytest.mark.long),
        pytest.param({"parallel.zero_stage": 0}, marks=pytest.mark.long),
    ],
    ids=["sharded", "pipeline", "no-zero"],
)
def test_a_resumed_run_is_lora_on_what_bitsandbytes_dequantizes(base, changes, tmp_path):
    twin = save(transformers.AutoModelForCausalLM.from_pretrained(base, use_kernels=False), tmp_path / "base")
    rewrite(twin, tensors(base) | dequantized_values(in_4_bits(base)))
    line = plain_run(base, tmp_path / "run", QLORA | changes)
    plain = plain_run(twin, tmp_path / "plain", QLORA | changes | {"model.quantize": None})
    run_ranks(2, run_each, [[*line, "--train.steps=2"], line, plain])
    assert_same_metrics(tmp_path / "run", read_metrics(tmp_path / "plain"))
    for name in ("run", "plain"):
        main(["export", str(tmp_path / name), str(tmp_path / f"{name}-export")])
    close(tensors(tmp_path / "run-export"), tensors(tmp_path / "plain-export"))
    with pytest.raises(UserError, match=r"model\.quantize was nf4, now None"):
        Trainer(
            parse_recipe(
                [*line, "--model.quantize=null", "--parallel.cp=1", "--warmup.cp=1", "--parallel.pipeline=1"]
            )
        )


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "llama4"])
def test_a_multimodal_export_gives_the_trained_logits(family, tmp_path):
    line = plain_run(write_multimodal(family, tmp_path / "base"), tmp_path / "run", QLORA)
    [(sparse, _)] = run_ranks(1, train_and_predict, line)
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    close(logits(msa_dist.from_pretrained(tmp_path / "export")), sparse)


@pytest.mark.slow
@pytest.mark.long
def test_a_hybrid_in_4_bits_packs_and_shards(tmp_path):
    base = write_multimodal("qwen3_5", tmp_path / "base")
    packed = QLORA | {"data.packing": "whole", "train.seq_len": 128, "train.batch_size": 1}
    run_ranks(1, run_each, [plain_run(base, tmp_path / "apart", QLORA)])
    run_ranks(
        2, run_each, [plain_run(base, tmp_path / "run", packed | SAVING | {"parallel.cp": 2, "warmup.cp": 2})]
    )
    assert_same_metrics(tmp_path / "run", read_metrics(tmp_path / "apart"), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("fp8", [None, "rowwise"])
def test_it_runs_in_bfloat16_and_fp8(base, fp8, tmp_path):
    lines = [
        plain_run(
            base,
            tmp_path / "narrow",
            QLORA | {"model.dtype": "bfloat16", "model.fp8": fp8, "model.fuse": True},
        ),
        plain_run(base, tmp_path / "wide", QLORA),
    ]
    run_ranks(1, run_each, lines)
    narrow, wide = (read_metrics(tmp_path / name, "loss") for name in ("narrow", "wide"))
    assert narrow == pytest.approx(wide, rel=0.02)
    assert narrow[-1] < narrow[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model.lora.rank": 0}, "set model.lora.rank too"), ({"parallel.zero_stage": 3}, "ZeRO-3 cannot")],
)
def test_what_cannot_work_is_refused(base, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Trainer(parse_recipe(plain_run(base, tmp_path, QLORA | changes)))


def test_only_a_family_that_leaves_its_weights_to_its_layers_is_packed():
    model = weightless_model(
        transformers.AutoConfig.from_pretrained(CONFIGS / "qwen3-8b", num_hidden_layers=1)
    )
    quantize(model, None)
    assert model.model.layers[0].mlp.up_proj.weight.nbytes == 4096 * 12288 * 4.5 / 8
    with pytest.raises(ValueError, match="reads its linear layers' weights itself"):
        quantize(family_model("jamba", mamba_dt_rank=64), None)


@pytest.mark.slow
def test_plan_counts_the_packed_weights():
    path, resident = str(CONFIGS / "llama-3.1-8b"), []
    for kind in ("null", "nf4"):
        given = [
            f"--model.quantize={kind}",
            "--parallel.zero_stage=1",
            "--parallel.offload_optimizer=false",
        ]
        recipe, phases = settled(f"--model.path={path}", "--model.lora.rank=16", *given)
        resident.append(zero_memory(Job(recipe, phases[-1], shape(recipe.model), ONE_H100)).resident)
    linear = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert resident[0] - resident[1] == linear * (16 - 4.5) / 8
