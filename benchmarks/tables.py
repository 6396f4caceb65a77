"""Rewrites the tables of docs/benchmarks.md from benchmarks/results/.

    python -m benchmarks.tables

In the page, each table follows a comment with its name: a function here, or a file in results/recorded/.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from msa_dist.evaluate.intervals import difference_interval

RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
SHAPES = {"8K": "M3, 8K", "32K": "M3, 32K", "A": "M3, 128K", "B": "Llama, 128K", "C": "quarter M3, 1M"}
TASKS = ("passkey", "multikey", "multivalue", "variables")

Rows = Iterator[Sequence[str]]  # the header first
TABLES: dict[str, Callable[[], Rows]] = {}


def table(function: Callable[[], Rows]) -> Callable[[], Rows]:
    TABLES[function.__name__] = function
    return function


def stored(name: str) -> Any:
    text = (RESULTS / name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def figure(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


@table
def slices() -> Rows:
    yield "four layers of", "setting", "ms", "times the floor", "peak GiB"
    for model, file in (("Llama 3.1 8B", "slice.json"), ("Qwen3-30B-A3B", "slice-30b.json")):
        for case in stored(file)["cases"]:
            times = figure(case["ms"], 0), figure(case["ms"] / case["floor_ms"], 2)
            yield model, f"`{case['setting']}`", *times, figure(case["peak_gib"])


@table
def m3() -> Rows:
    yield "implementation", "tokens", "seconds per step", "peak GiB"
    for case in sorted(stored("m3_layers.json")["cases"], key=lambda case: (case["name"], case["tokens"])):
        if case["name"] in ("ours", "transformers") and case["tokens"] >= 8192:
            time = figure(case["step_s"], 2) if "step_s" in case else "out of memory"
            name = case["name"].replace("ours", "msa_dist")
            yield name, f"{case['tokens']:,}", time, figure(case.get("peak_gib"))


@table
def hybrid() -> Rows:
    yield "implementation", "tokens", "seconds per step", "peak GiB"
    for case in stored("hybrid.json")["cases"]:
        if case["part"] != "ranks":
            name = f"msa_dist, `keep_gib={case.get('keep_gib', 0):g}`"
            name = name if case["part"] == "ours" else f"transformers, convolution by {case['convolution']}"
            yield name, f"{case['tokens']:,}", figure(case["ms"] / 1000, 2), figure(case["peak_gib"])


@table
def scans() -> Rows:
    whole, *shards = (case for case in stored("hybrid.json")["cases"] if case["part"] == "ranks")
    yield "degree", "slowest rank, ms", "sum of ranks / one GPU", "a rank's peak GiB"
    for cases in ([whole], shards):
        ms, peak = [case["ms"] for case in cases], max(case["peak_gib"] for case in cases)
        yield str(len(cases)), figure(max(ms)), figure(sum(ms) / whole["ms"], 2), figure(peak)


@table
def layer() -> Rows:
    report = stored("layer.json")
    yield (
        "shape",
        "ours",
        "ours, trained",
        "Flash-MSA",
        "cuDNN dense",
        "Flash-MSA / ours",
        "the same, trained",
    )
    for shape, label in SHAPES.items():
        contenders = ("auto/fp8", "auto/trained/fp8", "flash-msa", "cudnn")
        ms = [report.get(f"{shape}/{name}", {}).get("ms") for name in contenders]
        yield label, *map(figure, ms), *(figure(ours and ms[2] / ours) for ours in ms[:2])


@table
def modes() -> Rows:
    step, dense = stored("step.json"), stored("dense.json")
    ms = {name: run["ms"] for name, run in step.items() if "ms" in run}
    candidates, sharing = step["C/candidates"], step["C/sharing"]
    yield "mode", "shape", "ms", "compared with", "ms"
    for mode, shape, time, baseline, baseline_time in [
        ("the `triton` backend", "A", ms["A/triton"], "`cute`", ms["A/auto"]),
        ("returning `kl`", "A", ms["A/true-kl"], "the fast path", ms["A/auto"]),
        ("deterministic", "A", ms["A/deterministic"], "the default", ms["A/auto"]),
        ("reusing a selection", "C", sharing["shared_step_ms"], "selecting", ms["C/auto"]),
        ("selection alone, 128 candidates", "C", candidates["bf16_ms"], "exact", candidates["exact_ms"]),
        ("dense warm-up", "32K", ms["32K/warm-up"], "cuDNN", ms["32K/cudnn"]),
        ("dense, no indexer", "B", dense["B/dense"]["ms"], "cuDNN", dense["B/cudnn"]["ms"]),
        ("window of 4,096", "B", dense["B/window-4096"]["ms"], "dense", dense["B/dense"]["ms"]),
    ]:
        yield mode, SHAPES[shape], figure(time), baseline, figure(baseline_time)


@table
def decoding() -> Rows:
    columns = ("dense SDPA", "F layer", "S layer", "D layer")
    yield "cached tokens", *columns
    for tokens, ms in stored("decode.json")["ms"].items():
        yield f"{int(tokens):,}", *(figure(1000 * ms[column], 0) for column in columns)


@table
def generating() -> Rows:
    ms = {(x["attention"], x["cache"], x["tokens"]): x["ms"] for x in stored("generate.json")["cases"]}
    yield "attention", "cache", "ms at 32,768 tokens", "ms at 1,048,576 tokens"
    for case in product(("MSA", "dense"), ("dynamic", "static")):
        yield *case, *(figure(ms[*case, tokens], 2) for tokens in (2**15, 2**20))


@table
def serving() -> Rows:
    yield "model", "seconds to the first token", "tokens/s"
    for name, run in stored("serving.json").items():
        if isinstance(run, dict):
            yield name, figure(run["first_token_s"]), figure(run["tokens_per_s"], 0)


@table
def agreement() -> Rows:
    models = [stored(f"agreement-{x}.json")["same_token"] for x in ("smollm2", "smollm2-float16", "qwen3")]
    yield "same likeliest token", "SmolLM2, bf16", "SmolLM2, float16", "Qwen3, bf16"
    for label, compared, share in [
        ("vLLM and msa_dist, both selecting in that dtype", "bf16 selection", "all"),
        ("the same, on the decoded tokens alone", "bf16 selection", "decoded"),
        ("the same, if tied logits must break the same way", "bf16 selection", "without ties"),
        ("vLLM and msa_dist selecting in FP8, its default", "default selection", "all"),
        ("vLLM and dense attention", "dense", "all"),
        ("msa_dist's default and `triton` backends", "between our own backends", "all"),
    ]:
        yield label, *(f"{model[compared][share]:.1%}" for model in models)


@table
def ranks() -> Rows:
    yield "documents", "degree", "strategy", "slowest rank, ms", "sum of ranks / one GPU"
    for run in stored("ranks.json")["runs"]:
        overhead = sum(run["rank_ms"]) / sum(run["unsharded_ms"].values())
        case = run["packing"], str(run["degree"]), f"`{run['strategy']}`"
        yield *case, figure(max(run["rank_ms"])), figure(overhead, 2)


@table
def simulation() -> Rows:
    report = stored("simulated_rank.json")
    yield "attention's output", "ms with free transfers", "ms with simulated transfers"
    for case in ("kept", "recomputed"):
        yield case, *(figure(report[f"{case}, {links} links, ms"], 0) for links in ("free", "modelled"))


def trials(seeds: dict[str, Any], task: str) -> list[bool]:
    return [outcome == "1" for run in seeds.values() for outcome in run["outcomes"][task]]


def scores(seeds: dict[str, Any]) -> list[str]:
    perplexity = math.exp(fmean(run["loss"] for run in seeds.values()))
    return [figure(perplexity, 3), *(f"{fmean(trials(seeds, task)):.1%}" for task in TASKS)]


@table
def quality() -> Rows:
    runs = stored("quality.json")["runs"]
    dense, sparse = runs["dense+facts"], runs["sparse+facts+wide+rate"]
    intervals = (difference_interval(trials(sparse, task), trials(dense, task)) for task in TASKS)
    yield "attention", "perplexity", *(f"`{task}`" for task in TASKS)
    yield "dense", *scores(dense)
    yield "sparse, an indexer in every layer", *scores(sparse)
    yield "sparse minus dense, 95% interval", "", *(f"{100 * a:+.1f} to {100 * b:+.1f}" for a, b in intervals)
    yield "sparse, 8 searched indexers of 30", *scores(runs["quarter+facts+wide+rate"])


@table
def defaults() -> Rows:
    yield "run", "perplexity", "last `kl` / first", *(f"`{task}`" for task in TASKS)
    for name, label in [
        ("recipe", "`smollm2-32k.yaml`"),
        ("135m", "135M, default rates"),
        ("360m", "360M, default rates"),
    ]:
        run = stored(f"defaults-{name}.json")
        fall = fmean(run["kl"][-10:]) / run["kl"][0]
        accuracies = (f"{run['tasks'][task]:.0%}" for task in TASKS)
        yield label, figure(run["perplexity"], 3), figure(fall, 3), *accuracies


@table
def changes() -> Rows:
    runs = stored("leads.json")["runs"]
    yield "change", "perplexity", *(f"`{task}`" for task in TASKS)
    for label, name in {
        "none": "sparse+facts+rate",
        "no `data.facts`": "sparse+rate",
        "`indexer_lr` / 16": "sparse+facts",
        "top 32": "sparse+facts+wide+rate",
        "top 32 at inference only": "sparse+facts+rate+topk",
        "first three layers dense": "sparse+facts+rate+layers",
    }.items():
        yield label, *scores(runs[name])


@table
def conversion() -> Rows:
    results = stored("conversion_quality.json")["results"]

    def pooled(model: str, part: str, name: str) -> float:
        texts = results[model].values()
        return fmean([text[part][name] for text in texts], [text["sequences"] for text in texts])

    dense, window = (math.exp(pooled("full", "loss", name)) for name in ("dense", "window"))
    yield "attention", "perplexity", "gap closed", "score recall"
    for label, model, attention, recall in [
        ("dense", "full", "dense", None),
        ("sliding window", "full", "window", "window_score_recall"),
        ("sparse, untrained indexers", "untrained", "sparse", "score_recall"),
        ("sparse, after the warm-up", "full", "sparse", "score_recall"),
        ("the same, `FSSS` (8 indexers)", "every-fourth", "sparse", "score_recall"),
        ("the same, 7 searched indexers", "searched", "sparse", "score_recall"),
    ]:
        perplexity = math.exp(pooled(model, "loss", attention))
        closed = f"{(window - perplexity) / (window - dense):.0%}"
        yield label, figure(perplexity, 3), closed, figure(recall and pooled(model, "mean", recall), 3)


@table
def others() -> Rows:
    def held_out(metrics: str) -> str:
        losses = [step["eval_loss"] for step in stored(metrics) if "eval_loss" in step]
        return f"held-out loss from {losses[0]:.2f} to {losses[-1]:.2f}"

    fp8 = [f"{run['eval_loss']:.3f}" for run in stored("fp8.json")["runs"].values()]
    lookup = [f"{stored('retrieval.json')['variants'][name]['accuracy']:.1%}" for name in ("msa", "window")]
    ranks, million = stored("training-64k.jsonl"), stored("training-1m.jsonl")[-1]
    saves = stored("saves.json")["stall_s_by_step"].values()
    yield "part", "run", "result"
    yield (
        "`fp8`",
        "SmolLM2-135M, 200 steps of 8,192 tokens, H200",
        "held-out loss {} in bf16, {} in tensorwise FP8".format(*fp8),
    )
    yield (
        "`chat`",
        "`smollm2-chat.yaml` with `indexer_lr: 3e-4`, on Python docstrings as answers, H200",
        held_out("chat.jsonl"),
    )
    yield (
        "`retrieval`",
        "two layers from scratch look up 256 facts in 1,024 tokens",
        "{} right with MSA, {} with a sliding window".format(*lookup),
    )
    yield (
        "`training`",
        "`llama-64k.yaml`, two NCCL ranks on one GPU",
        f"loss from {ranks[0]['loss']:.2f} to {ranks[-1]['loss']:.2f} in {len(ranks)} steps",
    )
    yield "`training`", "`million-one-gpu.yaml` with `FSSS`", f"{million['tokens_per_s']:,.0f} tokens/s"
    yield (
        "`saves`",
        "8B with LoRA, local disk, H200",
        f"a save pauses training for {min(saves):.1f} to {max(saves):.1f} s",
    )


def rows_of(name: str) -> Iterable[Sequence[str]]:
    if name in TABLES:
        return TABLES[name]()
    recorded = stored(f"recorded/{name}.json")
    return recorded["columns"], *recorded["rows"]


def page() -> str:
    """The page's text with every table written anew."""

    def written(match: re.Match[str]) -> str:
        header, *rows = (f"| {' | '.join(row)} |\n" for row in rows_of(match[1]))
        return f"<!--{match[1]}-->\n\n{header}{'|---' * (header.count('|') - 1)}|\n{''.join(rows)}"

    return re.sub(r"<!--(\w+)-->\n(?:\n(?:\|.*\n)+)?", written, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
