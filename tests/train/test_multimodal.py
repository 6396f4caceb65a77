"""Recipes take a multimodal checkpoint as it is published, and the export is the whole model again."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers

import msa_dist
from msa_dist.cli import main
from msa_dist.data.tokenizer import exportable, load_tokenizer
from msa_dist.engines.model import build_model
from msa_dist.errors import UserError
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import load_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train import bases
from tests.train.bases import BATCH, logits, plain_run, plainly_trained, tensors, write_multimodal
from tests.train.runs import read_metrics, run_each

whole_model = partial(bases.plainly_loaded, auto=transformers.AutoModelForImageTextToText)
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
FAMILIES = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "llama4", "qwen3_vl", "qwen3_vl_moe", "mistral3")
ZERO3, EP, STAGES = {"parallel.zero_stage": 3}, {"parallel.ep": 2}, {"parallel.pipeline": 2}
SHARDED = {"parallel.cp": 2, "warmup.cp": 2, "data.packing": "whole", "train.micro_batch_size": 2}
USUAL = [("qwen3_5_moe", ZERO3 | EP), ("qwen3_vl", STAGES)]
OTHERS = [
    *((family, {}) for family in (*FAMILIES, "llava", "qwen2_5_vl")),
    *((family, ZERO3) for family in ("qwen3_5", "gemma3", "gemma4", "llama4", "mistral3")),
    *(
        ("qwen3_vl_moe", EP),
        ("gemma3", STAGES),
        ("qwen3_5", STAGES),
        ("llama4", STAGES),
        ("gemma4_moe", EP),
        *((family, SHARDED) for family in ("qwen3_vl", "qwen3_5", "llama4", "gemma4")),
    ),
]


def built(folder, **keys):
    recipe = ModelRecipe(path=str(folder), **keys)
    return build_model(recipe, load_config(recipe), torch.float32)


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[] if x == "gemma3" else [pytest.mark.slow, pytest.mark.long]) for x in FAMILIES],
)
def test_the_text_model_gives_the_whole_models_logits(family, tmp_path):
    base = write_multimodal(family, tmp_path)
    close(logits(built(base)), logits(whole_model(base)))


def test_a_model_that_treats_text_otherwise_is_refused(tmp_path):
    base = write_multimodal("gemma3", tmp_path)
    with pytest.raises(UserError, match="gemma3 computes more on text than its text model"):
        built(base, config={"final_logit_softcapping": 1.0})  # which the whole model ignores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"), [*USUAL, *(pytest.param(*x, marks=pytest.mark.long) for x in OTHERS)], ids=str
)
def test_a_resumed_run_exports_what_transformers_trains(family, changes, tmp_path):
    base, export = write_multimodal(family, tmp_path / "base"), tmp_path / "export"
    line = plain_run(base, tmp_path / "run", changes)
    run_ranks(2 if changes else 1, run_each, [[*line, "--train.steps=1"], line])
    main(["export", str(tmp_path / "run"), str(export)])

    before, expected, found = whole_model(base), plainly_trained(whole_model(base)), whole_model(export)
    for name, weight in found.named_parameters():
        update = expected.get_parameter(name) - before.get_parameter(name)
        assert (weight - expected.get_parameter(name)).norm() <= 1e-3 * update.norm() + 1e-6, name
    assert (logits(expected) - logits(before)).abs().max() > 0.01
    close(logits(msa_dist.from_pretrained(export)), logits(found))
    with pytest.raises(ValueError, match="sparse attention"):
        logits(transformers.AutoModelForImageTextToText.from_pretrained(export))
    stored = {key: x.shape for key, x in tensors(export).items() if ".indexer." not in key}
    assert stored == {key: x.shape for key, x in tensors(base).items()}
    assert (export / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    assert transformers.AutoTokenizer.from_pretrained(export)("e\u0301")["input_ids"] == [104, 207, 132, 1]


@pytest.mark.slow
@pytest.mark.long
def test_a_config_with_the_text_keys_at_its_top_gets_the_new_rope_there_too(tmp_path):
    file = write_multimodal("qwen2_5_vl", base := tmp_path / "base") / "config.json"
    config = json.loads(file.read_text())
    text, axes = config.pop("text_config"), {"mrope_section": [2, 3, 3]}
    del text["rope_parameters"]
    file.write_text(json.dumps(text | config | {"rope_scaling": {"type": "mrope", **axes}}))
    rope = {"rope_type": "yarn", "factor": 2.0}
    run_ranks(1, run_each, [plain_run(base, tmp_path / "run", {"model.rope": rope})])
    main(["export", str(tmp_path / "run"), str(export := tmp_path / "export")])
    top = json.loads((export / "config.json").read_text())["rope_scaling"]
    assert top == top | rope | axes == whole_model(export).config.text_config.rope_parameters


def train_and_predict(arguments):
    trainer = Trainer(parse_recipe(arguments))
    trainer.run()
    return logits(trainer.model.eval()), logits(trainer.model, dense=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        *(pytest.param(x, marks=pytest.mark.long) for x in ("qwen3_5", "qwen3_vl", "llama4", "gemma4")),
    ],
)
def test_every_export_of_lora_with_a_longer_rope_is_the_trained_model(family, tmp_path):
    base, run = write_multimodal(family, tmp_path / "base"), str(tmp_path / "run")
    config = json.loads((base / "config.json").read_text())
    if family in ("gemma3", "qwen3_vl"):  # as they are published
        rope = config["text_config"].pop("rope_parameters")
        older = {"rope_type": "linear", "factor": 2.0} if family == "gemma3" else rope
        config["text_config"] |= {"rope_theta": 1e4, "rope_scaling": older}
        (base / "config.json").write_text(json.dumps(config))
    changes = {"model.lora.rank": 2, "model.topk": 2, "model.rope": {"rope_type": "linear", "factor": 4.0}}
    if family == "gemma4":  # whose own kind of RoPE takes a factor
        del changes["model.rope"]["rope_type"]
    [(sparse, dense)] = run_ranks(1, train_and_predict, plain_run(base, run, changes))
    assert (sparse - dense).abs().max() > 0.01

    for name, flags in {"whole": [], "dense": ["--dense"], "text": ["--text-only"]}.items():
        main(["export", run, str(tmp_path / name), *flags])
    close(logits(msa_dist.from_pretrained(tmp_path / "whole")), sparse)
    close(logits(msa_dist.from_pretrained(tmp_path / "text")), sparse)
    close(logits(built(tmp_path / "whole")), sparse)  # as `eval` and a further run load it
    close(logits(plain := whole_model(tmp_path / "dense")), dense)
    assert not hasattr(plain.config.text_config, "msa")
    assert tensors(tmp_path / "dense").keys() == tensors(base).keys()

    shutil.move(base, tmp_path / "moved")
    with pytest.raises(SystemExit, match=r"no such folder.*--base.*--text-only"):
        main(["export", run, str(tmp_path / "none")])


@pytest.mark.slow
@pytest.mark.long
def test_a_tower_without_a_head_of_its_own_has_its_router_loss(tmp_path):
    base = write_multimodal("qwen3_vl_moe", tmp_path / "base")
    changes = {"model.config": {"output_router_logits": True}, "train.micro_batch_size": 2}
    run_ranks(1, run_each, [plain_run(base, tmp_path / "run", changes)])
    expected = whole_model(base)(input_ids=BATCH, output_router_logits=True).aux_loss
    assert read_metrics(tmp_path / "run", "router_loss")[0] == pytest.approx(expected.item(), rel=1e-4)

    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    mask = torch.ones(2, 8, dtype=torch.long).triu()
    model = msa_dist.from_pretrained(tmp_path / "export")
    assert not model.config.text_config.output_router_logits
    assert model.generate(BATCH[:, :8], attention_mask=mask, min_new_tokens=3, max_new_tokens=3).shape == (
        2,
        11,
    )


@pytest.mark.slow
@pytest.mark.long
def test_plan_and_eval_take_it(tmp_path, capsys):
    base = write_multimodal("qwen3_vl", tmp_path / "base")
    main(["plan", f"--model.path={base}", "--train.seq_len=1024", "--nodes=1", "--gpus-per-node=1"])
    assert "qwen3_vl_text" in capsys.readouterr().out
    (tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": BATCH[0].tolist()}))
    data = [f"--data.path={tmp_path / 'data.jsonl'}", f"--data.cache_dir={tmp_path / 'cache'}"]
    sizes = ["--topk=2", "--block_size=16", "--seq_len=64", "--passkey.trials=0", "--plots=false"]
    main(["eval", str(base), *data, *sizes, "--device=cpu", f"--output_dir={tmp_path}"])
    expected = whole_model(base)(input_ids=BATCH[:1], labels=BATCH[:1]).loss.item()
    report = json.loads((tmp_path / "eval.json").read_text())
    assert report["loss"]["dense"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("template", [None, "for text"])
def test_the_processors_chat_template_outlasts_a_run(template, tmp_path):
    base, tokenizer = write_multimodal("gemma3", tmp_path / "base"), exportable(load_tokenizer("bytes"))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(base)
    (base / "chat_template.json").write_text(written := '{"chat_template": "for images"}')
    run_ranks(1, run_each, [plain_run(base, tmp_path / "run", {"model.tokenizer": None})])
    main(["export", str(tmp_path / "run"), str(export := tmp_path / "export")])
    assert (export / "chat_template.json").read_text() == written
    assert transformers.AutoTokenizer.from_pretrained(export).chat_template == (template or "for images")
