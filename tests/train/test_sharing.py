"""A stage's `indexers`: a run that searches for an IndexShare pattern and goes on with it."""

import json
import logging
import random
import shutil

import pytest
import torch

import msa_dist
from msa_dist.checkpoints.checkpoint import complete_checkpoints, newest_checkpoint
from msa_dist.checkpoints.export import export
from msa_dist.errors import UserError
from msa_dist.evaluate import many
from msa_dist.evaluate.runner import Runner
from msa_dist.evaluate.tasks import filler_text
from msa_dist.parallel import ContextParallel
from msa_dist.plan.checks import check_ranges
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.schedule import go_on_from
from msa_dist.train.trainer import Trainer
from tests.nn.models import M3, tiny_config
from tests.ranks import run_ranks
from tests.train.runs import assert_same_metrics, options, read_metrics, run_each

LENGTH = 2048
STAGES = [{"steps": 1}, {"steps": 2, "seq_len": LENGTH, "batch_size": 1, "indexers": 2}]
SEARCHING = {"stages": STAGES, "train.steps": 4, "model.index_share": "F", "data.packing": "concatenate"}
SEARCHING |= {"train.optimizer": "adamw", "train.lr": 1e-3, "train.indexer_lr": 1e-3}
SEARCHING |= {"model.block_size": 64, "checkpoint.every": 1, "checkpoint.keep": 4}


@pytest.fixture
def changes(tmp_path):
    words = random.Random(0).choices(["red ", "green ", "blue\n"], k=1500)
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "".join(words)}) + "\n")
    return SEARCHING | {"data.path": tmp_path / "text.jsonl"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "placing",
    [{"parallel.cp": 2, "parallel.zero_stage": 3}, {"parallel.cp": 1, "model.lora.rank": 2}],
    ids=["zero-3", "lora"],
)
def test_a_run_keeps_the_best_indexers_and_resumes_on_either_side(placing, changes, inputs, tmp_path):
    def launch(*names):
        run_ranks(2, run_each, [options(inputs, tmp_path / name, changes | placing) for name in names])

    launch("whole")
    for step in (2, 3):
        for later in complete_checkpoints(shutil.copytree(tmp_path / "whole", tmp_path / str(step)))[step:]:
            shutil.rmtree(later)
    export(tmp_path / "2", tmp_path / "before")
    launch("2", "3")
    for step in "23":
        assert_same_metrics(tmp_path / step, read_metrics(tmp_path / "whole"))
        assert newest_checkpoint(tmp_path / step).progress.step == 4

    later = [{"stages": [*STAGES, *STAGES[:1] * n], "train.steps": 4 + n} for n in (1, 2)]
    run_ranks(2, run_each, [options(inputs, tmp_path / "3", changes | placing | x) for x in later])
    assert newest_checkpoint(tmp_path / "3").progress.step == 6

    trainer = Trainer(parse_recipe(options(inputs, tmp_path / "unused", changes)))
    runner = Runner(msa_dist.from_pretrained(tmp_path / "before"), ContextParallel())
    texts = [filler_text(trainer.stream.corpus, LENGTH, [0, trial]) for trial in range(2)]
    needles, quotes = (
        [test(trainer.tokenizer, text, 8, random.Random(f"search {n}")) for n, text in enumerate(texts)]
        for test in (many.needles, many.quotes)
    )

    def loss(pattern):
        asked = [x.document for x in needles], map(many.only_repeats, quotes)
        retrieval = sum(runner.loss(prompts, index_share=pattern) for prompts in asked)
        return runner.loss([{"input_ids": x} for x in texts], index_share=pattern) + 0.1 * retrieval

    export(tmp_path / "whole", tmp_path / "after")
    after = msa_dist.from_pretrained(tmp_path / "after")
    assert after.model.msa.pattern == min(("FSF", "FFS"), key=loss)
    assert torch.isfinite(after(texts[0][None, :300]).logits).all()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"seq_len": 500}, "cannot search for its indexers: raise its seq_len"),
        ({"seq_len": 10_000}, "cannot search for its indexers: .* a sequence of text or more"),
        ({"indexers": 4}, "is to keep 4 indexers, but the model has only 3"),
    ],
)
def test_a_search_that_cannot_run_is_refused_at_the_start(wrong, message, changes, inputs, tmp_path):
    stages = {"stages": [STAGES[0], STAGES[1] | wrong]}
    with pytest.raises(UserError, match=f"stage 2 {message}"):
        Trainer(parse_recipe(options(inputs, tmp_path / "run", changes | stages)))


def test_a_search_reads_its_own_stages_text(changes, inputs, tmp_path):
    (tmp_path / "short.jsonl").write_text(json.dumps({"text": "a few words " * 20}) + "\n")
    stages = [STAGES[0], STAGES[1] | {"data": {"path": str(changes["data.path"])}}]
    changes |= {"data.path": tmp_path / "short.jsonl", "stages": stages}
    trainer = Trainer(parse_recipe(options(inputs, tmp_path / "run", changes)))
    assert (
        trainer.data.largest_corpus(trainer.recipe.stages[1]).tokens > LENGTH > trainer.stream.corpus.tokens
    )


def test_an_m3_that_will_share_indexers_is_not_called_servable(changes, tmp_path, caplog):
    tiny_config(M3, vocab_size=384).save_pretrained(tmp_path / "m3")
    model = (
        f"--model.path={tmp_path / 'm3' / 'config.json'}",
        "--model.tokenizer=bytes",
        "--model.block_size=128",
    )
    data = (
        f"--data.path={changes['data.path']}",
        "--data.packing=concatenate",
        f"--output_dir={tmp_path / 'run'}",
    )
    for indexers, words in ((None, "vLLM can serve"), (1, "S layers would run dense")):
        stages = json.dumps([STAGES[1] | {"indexers": indexers}])
        with caplog.at_level(logging.INFO, "msa_dist.train"):
            Trainer(parse_recipe([*model, *data, f"--stages={stages}"]))
        assert words in caplog.text


def test_neither_the_trainer_nor_the_planner_takes_a_search_in_a_pipeline(changes, inputs, tmp_path):
    recipe = parse_recipe(options(inputs, tmp_path, changes | {"parallel.pipeline": 2}))
    with pytest.raises(UserError, match=r"stage 2 searches .* does not work with parallel\.pipeline"):
        check_ranges(recipe)


@pytest.mark.parametrize(("step", "indexers"), [(3, 3), (3, None), (4, 1)])
def test_a_stage_that_has_begun_keeps_its_number_of_indexers(step, indexers, changes, inputs, tmp_path):
    def recipe(count):
        stages = {"stages": [STAGES[0], STAGES[1] | {"indexers": count}]}
        return parse_recipe(options(inputs, tmp_path, changes | stages))

    go_on_from(recipe(indexers), recipe(2).stored(), step=2)
    with pytest.raises(UserError, match="has changed or dropped that stage"):
        go_on_from(recipe(indexers), recipe(2).stored(), step)
