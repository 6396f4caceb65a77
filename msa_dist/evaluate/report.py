"""All that `msa-dist eval` measures: printed as it comes, and written to eval.json and PNG files."""

import importlib.util
import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from msa_dist.cluster.startup import launched_ranks
from msa_dist.errors import UserError
from msa_dist.evaluate.layers import LayerProbe
from msa_dist.evaluate.options import EvalOptions, TaskOptions
from msa_dist.evaluate.prompts import TaskPrompts
from msa_dist.evaluate.recall import RECALLS
from msa_dist.evaluate.retrieval import compare, passkey_test
from msa_dist.evaluate.runner import Runner
from msa_dist.evaluate.setup import Setup, make_folder, require_at_least

_COLUMNS = ("kl", *RECALLS, "window_score_recall")
_SCORES = "  accuracy    95% interval    loss  minus dense      95% interval"
_SHORTEST_PROMPT = 128  # has room for the pass key and the question, even in bytes


def evaluate(options: EvalOptions) -> None:
    """Every rank calls this."""
    if (options.plots or options.metrics) and importlib.util.find_spec("matplotlib") is None:
        raise UserError("plots need matplotlib: install msa-dist's 'train' extra, or pass --plots false")
    folder = Path(options.output_dir).expanduser()
    if options.metrics and launched_ranks()[0] == 0:
        from msa_dist.evaluate.plots import plot_metrics, read_metrics

        plot_metrics(read_metrics(Path(options.metrics).expanduser()), make_folder(folder) / "metrics.png")
        print(f"Wrote {folder / 'metrics.png'}")
    if options.metrics and options.model is None:
        return

    require_at_least(0, queries=options.queries, **{"passkey.trials": options.passkey.trials})
    setup = Setup(options)
    lengths = _passkey_lengths(setup, options)
    prompts = TaskPrompts(setup, options.tasks, f"eval {options.seed}")
    if setup.leads:
        make_folder(folder)
    runner, report = setup.start(), setup.describe()

    def record(results: dict[str, Any]) -> None:
        report.update(results)
        if setup.leads:
            (folder / "eval.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

    attentions = ["sparse", *dict.fromkeys(options.baselines)]
    probe = LayerProbe(runner, options.queries)
    watched = {"observer": probe, "index_loss": True} if options.queries else {}
    record(_perplexities(setup, runner, attentions, watched))
    if options.queries:
        record(_layers(setup, probe))
    if lengths:
        record(_passkey(setup, runner, options, lengths, attentions))
    if prompts.cases:
        for results in _tasks(setup, runner, prompts, attentions):
            record(results)
    if setup.leads and options.plots:
        from msa_dist.evaluate.plots import plot_report

        plot_report(report, probe.maps, folder)
    setup.say(f"Wrote eval.json{' and the plots' if options.plots else ''} to {folder}")


def _passkey_lengths(setup: Setup, options: EvalOptions) -> list[int]:
    passkey = options.passkey
    if not passkey.trials:
        return []
    if not passkey.depths or not all(0 <= depth <= 1 for depth in passkey.depths):
        raise UserError(f"passkey.depths is {passkey.depths}; it must hold numbers from 0 to 1")
    usual = [max(length, _SHORTEST_PROMPT) for length in (setup.seq_len // 2, setup.seq_len)]
    lengths = sorted(set(passkey.lengths or usual))
    TaskPrompts(setup, TaskOptions(["passkey"], lengths, 1), "eval 0", "passkey")  # checks the lengths
    return lengths


def _perplexities(
    setup: Setup, runner: Runner, attentions: list[str], watched: dict[str, Any]
) -> dict[str, Any]:
    losses = {}
    for attention in attentions:
        losses[attention] = runner.loss(
            setup.documents, attention, **(watched if attention == "sparse" else {})
        )
        setup.say(
            f"{attention:>6}: perplexity {math.exp(losses[attention]):.4f}, loss {losses[attention]:.5f}"
        )
    perplexity = {attention: math.exp(loss) for attention, loss in losses.items()}
    results: dict[str, Any] = {"loss": losses, "perplexity": perplexity}
    if {"dense", "window"} <= losses.keys() and (gap := perplexity["window"] - perplexity["dense"]) > 0:
        results["gap_closed"] = (perplexity["window"] - perplexity["sparse"]) / gap
        setup.say(f"Sparse closes {results['gap_closed']:.0%} of the gap between the window and dense")
    return results


def _layers(setup: Setup, probe: LayerProbe) -> dict[str, Any]:
    layers = probe.results()
    mean = {name: fmean(row[name] for row in layers) for name in layers[0] if name not in ("layer", "role")}
    widths = {name: max(len(name), 6) + 2 for name in _COLUMNS}
    setup.say("\nlayer" + "".join(f"{name:>{width}}" for name, width in widths.items()))
    for title, row in [*((f"{row['layer']} {row['role']}", row) for row in layers), ("mean", mean)]:
        setup.say(f"{title:>5}" + "".join(f"{row[name]:>{width}.3f}" for name, width in widths.items()))
    return {"mean": mean, "layers": layers}


def _passkey(
    setup: Setup, runner: Runner, options: EvalOptions, lengths: list[int], attentions: list[str]
) -> dict[str, Any]:
    setup.say(f"\npasskey     length  depth{_SCORES}")
    rows = []
    for row in passkey_test(
        runner,
        setup.tokenizer,
        setup.filler,
        lengths=lengths,
        depths=sorted(set(options.passkey.depths)),
        trials=options.passkey.trials,
        attentions=attentions,
        seed=options.seed,
    ):
        setup.say("{attention:>7}{length:>11,}{depth:>7.2f}".format(**row) + _scores(row))
        rows.append(row)
    return {"passkey": rows}


def _tasks(
    setup: Setup, runner: Runner, prompts: TaskPrompts, attentions: list[str]
) -> Iterator[dict[str, Any]]:
    """Yields all rows so far after each case, so that a run that is cut short keeps them."""
    setup.say(f"\n      task attention     length{_SCORES}")
    rows = []
    for task, length in prompts.cases:
        for row in compare(runner, prompts.of(task, length), attentions):
            setup.say(f"{task:>10}{row['attention']:>10}{length:>11,}{_scores(row)}")
            rows.append({"task": task, "length": length} | row)
        yield {"tasks": rows}


def _scores(row: dict[str, Any]) -> str:
    line = "{accuracy:>10.3f}  {interval[0]:.3f} to {interval[1]:.3f}{loss:>8.3f}"
    if "minus_dense" in row:
        line += "{minus_dense:>+13.3f}  {minus_dense_interval[0]:+.3f} to {minus_dense_interval[1]:+.3f}"
    return line.format(**row)
