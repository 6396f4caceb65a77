import importlib.machinery
import logging
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

import msa_dist
from msa_dist.cli import main
from msa_dist.engines.model import build_model
from msa_dist.errors import UserError
from msa_dist.recipe.model_config import load_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import family_model
from tests.ranks import run_ranks
from tests.train.runs import SPARSITY, options, read_metrics, run_each, whole_batch

TOKENS = torch.arange(90)[None] % 27 + 3
M3 = {
    "model_type": "minimax_m3_vl_text",
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 16,
    "dense_intermediate_size": 32,
    "shared_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_block_size": 16,
    "index_topk_blocks": 2,
    "layer_types": ["full_attention", "minimax_m3_sparse"],
    "bos_token_id": None,
    "eos_token_id": 1,
}


def train_and_predict(arguments):
    trainer = Trainer(parse_recipe(arguments))
    trainer.run()
    partitioned = all(weight.ds_tensor.numel() < weight.ds_numel for weight in trainer.model.parameters())
    with torch.no_grad():
        return trainer.engine.deepspeed(TOKENS).logits, partitioned


def assert_dense_export(run, folder):
    """Plain transformers finds nothing of MSA in it, and gives the sparse export's dense logits."""
    sparse = exported(run, folder / "sparse")
    main(["export", str(run), str(folder / "dense"), "--dense"])
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "dense", output_loading_info=True
    )
    assert not any(report.values())
    assert not re.search("msa|index|lm_loss", (folder / "dense/config.json").read_text())
    assert not any("index" in key for key in safetensors.torch.load_file(folder / "dense/model.safetensors"))
    logits = plain(TOKENS).logits
    torch.testing.assert_close(logits, sparse(TOKENS, dense=True).logits, rtol=1e-5, atol=1e-5)
    assert not torch.allclose(logits, sparse(TOKENS).logits, atol=1e-3)


def exported(run, destination, *more):
    main(["export", str(run), str(destination), *more])
    return msa_dist.from_pretrained(destination)


@pytest.fixture(scope="module")
def zero3_run(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero3")
    changes = {
        "parallel.zero_stage": 3,
        "eval.every": 2,
        "eval.fraction": 0.1,
        "log.tensorboard": True,
        "log.peak_tflops": 2,
    }
    arguments = options(inputs, folder, changes | {"model.rope": {"rope_type": "yarn", "factor": 4.0}})
    (logits, partitioned), _ = run_ranks(2, train_and_predict, arguments)
    assert partitioned
    return folder, arguments, logits


def test_pretrained_weights_go_through_zero3_and_load_again(zero3_run, tmp_path):
    folder, _, logits = zero3_run
    model = exported(folder, tmp_path / "export")
    torch.testing.assert_close(model(TOKENS).logits, logits, rtol=1e-5, atol=1e-5)
    assert model.config.rope_parameters["original_max_position_embeddings"] == 2048
    assert model.config.max_position_embeddings == 4 * 2048
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export")("a")["input_ids"] == [100, 1]
    assert exported(folder, tmp_path / "small", "--dtype", "bfloat16").dtype == torch.bfloat16


def test_a_dense_export_keeps_the_runs_rope(zero3_run, tmp_path):
    assert_dense_export(zero3_run[0], tmp_path)
    with pytest.raises(SystemExit, match="no vision tower"):
        main(["export", str(zero3_run[0]), str(tmp_path / "both"), "--dense", "--published"])


def test_a_linear_rope_is_exported_with_the_length_that_vllm_multiplies(inputs, tmp_path):
    changes = {"model.rope": {"rope_type": "linear", "factor": 4.0}, "train.steps": 1}
    run_ranks(1, run_each, [options(inputs, tmp_path / "run", changes)])
    main(["export", str(tmp_path / "run"), str(tmp_path / "dense"), "--dense"])
    config = transformers.AutoConfig.from_pretrained(tmp_path / "dense")
    assert (config.max_position_embeddings, config.max_sequence_length) == (4 * 2048, 2048)


def test_a_run_says_at_its_start_whether_vllm_will_serve_it(inputs, tmp_path, caplog):
    servable = {"model.block_size": 128, "model.index_heads": None}
    for changes, words in (({}, "since model.block_size is 16"), (servable, "vLLM can serve")):
        caplog.clear()
        with caplog.at_level(logging.INFO, "msa_dist.train"):
            Trainer(parse_recipe(options(inputs, tmp_path, changes)))
        assert words in caplog.text


@pytest.mark.parametrize("stored", [pytest.param("v1", marks=pytest.mark.slow), "v2"])
def test_a_dense_export_of_a_released_checkpoint_has_its_adapters_merged(stored, tmp_path):
    assert_dense_export(Path(__file__).with_name("stored") / stored / "run", tmp_path)


@pytest.mark.slow
@pytest.mark.long
def test_dense_exports_of_families_that_rename_fuse_or_have_windows(inputs, tmp_path):
    families = ("mixtral", "gpt_neox", "gpt_oss", "gemma3_text", "phi3")
    for family in families:
        family_model(family, vocab_size=261).save_pretrained(tmp_path / family)
    changes = {"model.index_share": None, "model.index_heads": None, "train.steps": 1, "train.batch_size": 1}
    runs = [options(inputs, tmp_path / x / "run", changes | {"model.path": tmp_path / x}) for x in families]
    run_ranks(1, run_each, runs)
    for family in families:
        assert_dense_export(tmp_path / family / "run", tmp_path / family)


def test_held_out_loss_is_that_of_the_export(zero3_run, tmp_path):
    folder, arguments, _ = zero3_run
    trainer = Trainer(parse_recipe(arguments))
    assert set(trainer.held_out.corpus.starts).isdisjoint(trainer.stream.corpus.starts)
    batch = whole_batch(trainer.held_out, trainer.held_out.sample(8, 64))
    lines = read_metrics(folder)
    assert ["eval_loss" in line for line in lines] == [False, True, True]
    assert lines[-1]["eval_loss"] == pytest.approx(
        exported(folder, tmp_path)(**batch).lm_loss.item(), rel=1e-5
    )


def test_metrics_reach_tensorboard(zero3_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = zero3_run[0]
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for key in ("loss", "peak_memory_gib", "mfu"):
        assert [event.step for event in events.Scalars(f"train/{key}")] == [1, 2, 3]
        assert [event.value for event in events.Scalars(f"train/{key}")] == pytest.approx(
            read_metrics(folder, key)
        )


def test_export_overwrites_nothing_and_needs_a_checkpoint(zero3_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="is in use"):
        main(["export", str(zero3_run[0]), str(tmp_path)])
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        main(["export", str(tmp_path), str(tmp_path / "new")])


def test_an_export_trains_on_with_fewer_indexers(inputs, zero3_run, tmp_path):
    first = exported(zero3_run[0], tmp_path / "first")
    changes = {
        "model.path": tmp_path / "first",
        "model.index_share": "FSS",
        "model.topk": 3,
        "model.index_fp8": True,
        "parallel.zero_stage": 3,
    }
    standing_still = {"train.lr": 0, "train.indexer_lr": 0, "train.steps": 1}
    (logits, _), _ = run_ranks(
        2, train_and_predict, options(inputs, tmp_path / "run", changes | standing_still)
    )
    msa_dist.nn.reconfigure(first, index_share="FSS", topk=3, index_fp8=True)
    torch.testing.assert_close(logits, first(TOKENS).logits, rtol=1e-5, atol=1e-5)


def test_lora_trains_with_the_indexers_and_is_merged(inputs, tmp_path):
    lora = {"model.lora.rank": 2, "model.lora.targets": ["q_proj", "down_proj"], "parallel.zero_stage": 3}
    (logits, _), _ = run_ranks(2, train_and_predict, options(inputs, tmp_path / "run", lora))
    model = exported(tmp_path / "run", tmp_path / "export")
    torch.testing.assert_close(model(TOKENS).logits, logits, rtol=1e-4, atol=1e-4)
    before = msa_dist.convert(transformers.AutoModelForCausalLM.from_pretrained(inputs / "model"), **SPARSITY)
    for name, weight in before.named_parameters():
        trains = "indexer" in name or "q_proj" in name or "down_proj" in name
        assert torch.equal(weight, model.get_parameter(name)) != trains, name


@pytest.mark.slow
def test_a_trained_m3_loads_in_plain_transformers(inputs, tmp_path):
    own_sparsity = {f"model.{key}": None for key in SPARSITY}
    changes = own_sparsity | {"model.path": None, "model.config": M3, "parallel.zero_stage": 3}
    (logits, _), _ = run_ranks(2, train_and_predict, options(inputs, tmp_path / "run", changes))
    torch.testing.assert_close(exported(tmp_path / "run", tmp_path / "export")(TOKENS).logits, logits)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(plain(TOKENS).logits, logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(SystemExit, match="--dense is not for MiniMax-M3"):
        main(["export", str(tmp_path / "run"), str(tmp_path / "dense"), "--dense"])


@pytest.mark.slow
def test_the_text_model_of_a_multimodal_m3_trains(inputs, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MiniMaxM3VLConfig(text_config=M3, vision_config=vision, projector_hidden_size=16)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "m3")
    changes = {f"model.{key}": None for key in SPARSITY} | {"model.path": tmp_path / "m3"}
    standing_still = {"train.lr": 0, "train.indexer_lr": 0, "train.steps": 1, "parallel.zero_stage": 3}
    run_ranks(2, train_and_predict, options(inputs, tmp_path / "run", changes | standing_still))
    expected = msa_dist.from_pretrained(tmp_path / "m3")(TOKENS).logits
    torch.testing.assert_close(exported(tmp_path / "run", tmp_path / "export")(TOKENS).logits, expected)


def log_to_a_stand_in_for_wandb(arguments):
    wandb = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None))
    with mock.patch.dict(sys.modules, wandb=wandb):
        Trainer(parse_recipe(arguments)).run()
    losses = [(call.kwargs["step"], call.args[0].get("train/loss")) for call in wandb.log.call_args_list]
    return wandb.init.call_args.kwargs["project"], [pair for pair in losses if pair[1]]


def test_metrics_reach_wandb(inputs, tmp_path):
    arguments = options(
        inputs, tmp_path, {"log.wandb": "long", "train.steps": 2, "train.deterministic": True}
    )
    [(project, losses)] = run_ranks(1, log_to_a_stand_in_for_wandb, arguments)
    assert (project, losses) == ("long", list(enumerate(read_metrics(tmp_path, "loss"), start=1)))


@pytest.mark.slow
@pytest.mark.long
def test_smollm2_goes_through_zero3_with_its_own_tokenizer(inputs, tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    changes = {
        "model.path": "HuggingFaceTB/SmolLM2-135M",
        "model.tokenizer": None,
        "model.index_heads": None,
        "data.path": tmp_path / "text.txt",
        "parallel.zero_stage": 3,
        "train.batch_size": 1,
        "train.steps": 2,
        "train.lr": 1e-3,
        "train.indexer_lr": 1e-3,
    }
    (logits, partitioned), _ = run_ranks(2, train_and_predict, options(inputs, tmp_path / "run", changes))
    assert partitioned
    assert read_metrics(tmp_path / "run", "loss")[0] < 2  # random weights would give about 11
    model = exported(tmp_path / "run", tmp_path / "export")
    torch.testing.assert_close(model(TOKENS).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"num_hidden_layers": 4}, "lacks 9 of the model's weights"), ({"vocab_size": 999}, "other shapes")],
)
def test_a_config_that_the_weights_do_not_fit_is_refused(inputs, tmp_path, changes, reason):
    recipe = parse_recipe(options(inputs, tmp_path, {"model.config": changes}))
    with pytest.raises(UserError, match=reason):
        build_model(recipe.model, load_config(recipe.model), torch.float32)
