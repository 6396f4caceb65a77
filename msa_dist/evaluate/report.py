"""All that `msa-dist eval` measures: printed as it comes, and written to eval.json and PNG files."""

import importlib.util
import math
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from msa_dist.cluster.startup import launched_ranks
from msa_dist.errors import UserError
from msa_dist.evaluate import many
from msa_dist.evaluate.divergence import divergence
from msa_dist.evaluate.layers import LayerProbe
from msa_dist.evaluate.options import EvalOptions
from msa_dist.evaluate.recall import RECALLS
from msa_dist.evaluate.retrieval import compare, passkey_cases, task_cases
from msa_dist.evaluate.runner import Runner
from msa_dist.evaluate.setup import Setup, make_folder, require_at_least

_COLUMNS = ("kl", *RECALLS, "window_score_recall")
_ACCURACY = "{accuracy:>10.3f}  {interval[0]:.3f} to {interval[1]:.3f}{loss:>8.3f}"
_SCORES = "  accuracy    95% interval    loss  minus dense      95% interval"
_RETRIEVAL_TABLES = {  # the header, and the start of a row
    "passkey": ("passkey     length  depth", "{attention:>7}{length:>11,}{depth:>7.2f}"),
    "tasks": ("      task attention     length", "{task:>10}{attention:>10}{length:>11,}"),
}
_MANY_TABLES = {  # what scores a row, the rest of the header, and the rest of a row
    "needles": (many.score_needles, "  accuracy    95% interval    loss", _ACCURACY),
    "quotes": (
        many.score_quotes,
        "     ratio   first  repeat",
        "{ratio:>10.3f}{first_loss:>8.3f}{repeat_loss:>8.3f}",
    ),
}
_PARTS = 16  # of a sequence, for the loss by position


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
    retrieval = {
        "passkey": passkey_cases(setup, options.passkey, options.seed),
        "tasks": task_cases(setup, options.tasks, f"eval {options.seed}"),
    }
    asked = {
        test.__name__: many.prompts_by_length(
            setup, test, getattr(options, test.__name__), f"eval {options.seed}"
        )
        for test in (many.needles, many.quotes)
    }
    load_original = options.original and setup.original(options.original)
    if setup.leads:
        make_folder(folder)
    runner, attentions = setup.start(), ["sparse", *dict.fromkeys(options.baselines)]

    # The file is written after each part, so that a run that is cut short keeps its results.
    probe, file = LayerProbe(runner.model, options.queries, runner.device), folder / "eval.json"
    report = _perplexities(setup, runner, attentions, probe if options.queries else None)
    setup.write(file, report)
    if options.queries:
        report |= _layers(setup, probe.results(runner.cp))
        setup.write(file, report)
    if load_original:
        report["divergence"] = moved = divergence(runner, load_original(runner), setup.documents)
        setup.say(
            "\nFrom the original: KL {kl:.5f}, and the same likeliest token at {same_token:.1%}".format(
                **moved
            )
        )
        setup.write(file, report)
    for name, (score, header, line) in _MANY_TABLES.items():
        if asked[name]:
            setup.say(f"\n{name:>7}     length  questions{header}")
        for length, prompts in ((length, list(x)) for length, x in asked[name].items()):
            for attention in attentions:
                row = {"length": length, "attention": attention} | score(runner, prompts, attention)
                report.setdefault(name, []).append(row)
                setup.say(("{attention:>7}{length:>11,}{questions:>11}" + line).format(**row))
            setup.write(file, report)
    for name, (header, start) in _RETRIEVAL_TABLES.items():
        if retrieval[name]:
            setup.say(f"\n{header}{_SCORES}")
        for case in retrieval[name]:
            for row in compare(runner, case.prompts, attentions):
                report.setdefault(name, []).append(case.settings | row)
                setup.say(start.format(**case.settings, **row) + _scores(row))
            setup.write(file, report)
    if setup.leads and options.plots:
        from msa_dist.evaluate.plots import plot_report

        plot_report(setup.describe() | report, probe.maps, folder)
    setup.say(f"Wrote eval.json{' and the plots' if options.plots else ''} to {folder}")


def _perplexities(
    setup: Setup, runner: Runner, attentions: list[str], probe: LayerProbe | None
) -> dict[str, Any]:
    losses, by_position = {}, {}
    for attention in attentions:
        watched = {"observer": probe, "index_loss": True} if probe and attention == "sparse" else {}
        sums = runner.losses(setup.documents, attention, _PARTS, **watched)
        loss = losses[attention] = torch.div(*sums.sum(1)).item()
        parts = enumerate(sums.T.tolist())
        by_position[attention] = [
            [(n + 0.5) / _PARTS * setup.seq_len, x / count] for n, (x, count) in parts if count
        ]
        setup.say(f"{attention:>6}: perplexity {math.exp(loss):.4f}, loss {loss:.5f}")
    perplexity = {attention: math.exp(loss) for attention, loss in losses.items()}
    results: dict[str, Any] = {"loss": losses, "perplexity": perplexity, "loss_by_position": by_position}
    if {"dense", "window"} <= losses.keys() and (gap := perplexity["window"] - perplexity["dense"]) > 0:
        results["gap_closed"] = (perplexity["window"] - perplexity["sparse"]) / gap
        setup.say(f"Sparse closes {results['gap_closed']:.0%} of the gap between the window and dense")
    return results


def _layers(setup: Setup, layers: list[dict[str, Any]]) -> dict[str, Any]:
    mean = {name: fmean(row[name] for row in layers) for name in layers[0] if name not in ("layer", "role")}
    widths = {name: max(len(name), 6) + 2 for name in _COLUMNS}
    setup.say("\nlayer" + "".join(f"{name:>{width}}" for name, width in widths.items()))
    for title, row in [*((f"{row['layer']} {row['role']}", row) for row in layers), ("mean", mean)]:
        setup.say(f"{title:>5}" + "".join(f"{row[name]:>{width}.3f}" for name, width in widths.items()))
    return {"mean": mean, "layers": layers}


def _scores(row: dict[str, Any]) -> str:
    line = _ACCURACY
    if "minus_dense" in row:
        line += "{minus_dense:>+13.3f}  {minus_dense_interval[0]:+.3f} to {minus_dense_interval[1]:+.3f}"
    return line.format(**row)
