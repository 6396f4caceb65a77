"""LoRA on a base model whose chat tokens share one untrained row."""

import json

import pytest
import torch
import transformers

import msa_dist
from msa_dist.cli import main
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.chats import PLAIN, byte_tokenizer, turns
from tests.train.runs import ARCHITECTURE, options, read_metrics, run_each

LORA = {"model.tokenizer": None, "model.lora.rank": 2, "warmup.freeze_backbone": True, "checkpoint.every": 2}
SPREADS = {
    "plain": {"parallel.cp": 1},
    "zero3": {"parallel.zero_stage": 3},
    "pipeline": {"parallel.pipeline": 2},
}


def write_base(folder, *, tied=True, untrained=True):
    tokenizer = byte_tokenizer(PLAIN + "{# <|one|> <|two|> #}")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**ARCHITECTURE | {"tie_word_embeddings": tied})
    model = transformers.AutoModelForCausalLM.from_config(config)
    if untrained:
        model.lm_head.weight.data[256:] = model.model.embed_tokens.weight.data[256:] = 0.01
    model.save_pretrained(folder / "model")
    (folder / "data.jsonl").write_text(
        "\n".join(json.dumps({"messages": turns("a" * n, "b")}) for n in range(1, 9))
    )
    return model, tokenizer.convert_tokens_to_ids("<turn>")


@pytest.mark.parametrize("untrained", [False, True])
def test_they_train_only_if_the_model_has_not_learned_them(tmp_path, untrained):
    write_base(tmp_path, untrained=untrained)
    assert (
        Trainer(parse_recipe(options(tmp_path, tmp_path / "run", LORA))).recipe.model.train_special_tokens
        == untrained
    )


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_those_rows_train_and_no_other_on_any_ranks_and_after_resuming(tmp_path, tied):
    base, end = write_base(tmp_path, tied=tied)
    runs = [options(tmp_path, tmp_path / name, LORA | x | {"train.steps": 4}) for name, x in SPREADS.items()]
    runs.insert(1, options(tmp_path, tmp_path / "zero3", LORA | SPREADS["zero3"] | {"train.steps": 2}))
    run_ranks(2, run_each, runs)
    changes = {}
    for name in SPREADS:
        main(["export", str(tmp_path / name), str(tmp_path / f"{name}-export")])
        trained = msa_dist.from_pretrained(tmp_path / f"{name}-export")
        changes[name] = [
            trained.get_parameter(x) - base.get_parameter(x)
            for x in ("lm_head.weight", "model.embed_tokens.weight")
        ]
        assert all(change[end].any() and not change[:256].any() for change in changes[name])
        torch.testing.assert_close(changes[name], changes["plain"], rtol=1e-3, atol=1e-6)
        assert read_metrics(tmp_path / name, "loss") == pytest.approx(
            read_metrics(tmp_path / "plain", "loss"), rel=1e-5
        )
