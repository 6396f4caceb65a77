"""A run's recalls, KLs and retrieval probe, against the plain definitions and on any spread of ranks."""

import math

import pytest
import torch
import transformers

from msa_dist import convert
from msa_dist.data import load_tokenizer
from msa_dist.evaluate.recall import sample_queries
from msa_dist.evaluate.tasks import filler_text
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train import health
from msa_dist.train.metrics import Reporter
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.runs import SPARSITY, options, read_metrics, run_each

TOKENS = 256
UNCHANGED = {"train.lr": 0, "train.indexer_lr": 0, "train.steps": 1, "warmup.steps": 0, "checkpoint.every": 0}
UNCHANGED |= {"train.seq_len": TOKENS, "train.batch_size": 2, "eval.every": 1, "eval.sequences": 1}
SPREADS = {
    "ring-zero3": {"parallel.strategy": "ring", "parallel.zero_stage": 3},
    "two-groups-zero3": {"parallel.cp": 1, "parallel.zero_stage": 3, "memory.recompute": True},
    "pipeline": {"parallel.pipeline": 2},
    "warm-up": {"warmup.steps": 1, "warmup.freeze_backbone": True, "warmup.seq_len": TOKENS},
}


def by_definition(inputs, folder):
    corpus = Trainer(parse_recipe(options(inputs, folder, UNCHANGED))).held_out.corpus
    prompt = health._prompt(filler_text(corpus, TOKENS, [0]), load_tokenizer("bytes"), 261)
    model, traces = (
        convert(transformers.AutoModelForCausalLM.from_pretrained(inputs / "model"), **SPARSITY),
        [],
    )
    with torch.no_grad():
        output = model(prompt["input_ids"][None], labels=prompt["labels"][None], observer=traces.append)
    expected, queries = {"retrieval_loss": output.loss.item()}, sample_queries(TOKENS, 32, health._QUERIES)
    for trace in traces:
        scores = torch.einsum("qhd,kd->qhk", trace.q, trace.k[:, 0]) / 4
        scores = scores.masked_fill(torch.ones(TOKENS, TOKENS).triu(1).bool()[:, None], -math.inf)
        masses = scores.softmax(-1).view(TOKENS, 2, 2, -1, 16).sum(-1).mean(2)[queries]
        selected = torch.zeros_like(masses).scatter(2, trace.selection.indices[queries].long(), 1)
        best = masses.topk(2)
        recall = (best.values * selected.gather(2, best.indices)).sum(-1) / best.values.sum(-1)
        expected |= {f"recall/{trace.layer}": recall.mean().item(), f"kl/{trace.layer}": trace.kl.item()}
    return expected


@pytest.mark.slow
def test_every_spread_reports_what_the_definitions_give(inputs, tmp_path):
    run_ranks(2, run_each, [options(inputs, tmp_path / name, UNCHANGED | x) for name, x in SPREADS.items()])
    expected = by_definition(inputs, tmp_path / "plain")
    assert len(expected) == 7
    for name in SPREADS:
        (found,) = read_metrics(tmp_path / name)
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4), name
        assert found["retrieval"] == 0


def test_a_number_is_found_if_all_its_tokens_together_are_likelier_than_not():
    labels = torch.tensor([-100, 5, 5, -100, -100, 5, 5, -100, 5])
    chances = torch.tensor([0.01, 0.9, 0.6, 0.01, 0.01, 0.7, 0.7, 0.01, 0.51])
    assert health._of_answers(chances.log(), labels)["retrieval"] == pytest.approx(2 / 3)


def test_the_progress_line_has_time_memory_and_the_time_left(inputs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("deepspeed.comm.get_rank", lambda: 0)
    changes = {"train.steps": 12, "warmup.steps": 2, "warmup.freeze_backbone": True}
    reporter = Reporter(tmp_path, 0, Trainer(parse_recipe(options(inputs, tmp_path, changes))).phases, {})
    for step, seconds in enumerate([50.0, 2.0, 70.0, 7.0], start=1):
        reporter.report({"step": step, "phase": "any", "step_s": seconds, "peak_memory_gib": 1.5})
    reporter.close()
    lines = capsys.readouterr().out.splitlines()
    assert lines[-3].endswith("2.00 s  1.5 GiB  01:00 left")
    assert lines[-1].endswith("7.00 s  1.5 GiB  00:56 left")
