"""A stage's `indexers`: a run that searches for an IndexShare pattern and goes on with it."""

import json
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
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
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

    done = [STAGES[0], STAGES[1] | {"indexers": None}]
    later = [{"stages": [*done, *STAGES[:1] * n], "train.steps": 4 + n} for n in (1, 2)]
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
    ("wrong", "remedy"),
    [({"seq_len": 500}, "raise its seq_len"), ({"seq_len": 10_000}, "a sequence of text or more")],
)
def test_a_search_that_cannot_run_is_refused_at_the_start(wrong, remedy, changes, inputs, tmp_path):
    stages = {"stages": [STAGES[0], STAGES[1] | wrong]}
    with pytest.raises(UserError, match=f"stage 2 cannot search for its indexers: .*{remedy}"):
        Trainer(parse_recipe(options(inputs, tmp_path / "run", changes | stages)))
