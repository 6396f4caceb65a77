"""Prints the figures of `benchmarks.step` as tables, and draws their plot for docs/benchmarks.md.

python -m benchmarks.step_report benchmarks/results/step.json docs/images/step-time.png
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.step import BLOCK, DIM, SHAPES, SWEEP, TOPK, WIDE_DENSE, Shape

Report = dict[str, Any]
Row = tuple[str, ...]

CONTENDERS = {
    "auto": "msa_dist",
    "triton": "msa_dist, Triton alone",
    "flash-msa": "Flash-MSA",
    "cudnn": "cuDNN dense",
}
PEERS = ("flash-msa", "cudnn")
M3 = SHAPES["A"]
# The manual's names for the shapes.
LABELS = {"8K": "M3, 8K", "32K": "M3, 32K", "A": "M3, 128K", "B": "Llama, 128K", "C": "quarter M3, 1M"}


def print_table(header: Row, rows: Iterable[Row]) -> None:
    lines = (" | ".join(row) for row in (header, ("---",) * len(header), *rows))
    print(*(f"| {line} |" for line in lines), sep="\n", end="\n\n")


def step_rows(report: Report) -> Iterator[Row]:
    for name in SHAPES:
        for suffix, selection in (("", "random"), ("/trained", "trained")):
            runs = {each: report.get(f"{name}/{each}{suffix}") for each in CONTENDERS}
            if ours := runs["auto"]:
                cells = (f"{run['ms']:,.1f} ({run['peak_gib']:.1f})" if run else "" for run in runs.values())
                ratios = (f"{run['ms'] / ours['ms']:.1f}x" if run else "" for run in map(runs.get, PEERS))
                yield LABELS[name], selection, *cells, *ratios


def mode_rows(report: Report) -> Iterator[Row]:
    sharing, fp8 = report["C/sharing"], report["A/fp8"]
    ms = {name: run["ms"] for name, run in report.items() if "ms" in run}
    full, shared = ms["C/auto"], sharing["shared_step_ms"]
    less = full - sharing["select_ms"] - sharing["plan_ms"]
    kept = f"{fp8['blocks_kept']:.1%} of blocks kept"
    for mode, name, time, baseline, baseline_time in [
        ("returning `kl`", "A", ms["A/true-kl"], "the fast path", ms["A/auto"]),
        ("no shared tiles, trained", "A", ms["A/tasks-only/trained"], "with them", ms["A/auto/trained"]),
        ("candidates, trained", "C", ms["C/candidates/trained"], "the exact selection", ms["C/auto/trained"]),
        ("deterministic", "A", ms["A/deterministic"], "the default", ms["A/auto"]),
        ("dense warm-up", "32K", ms["32K/warm-up"], "cuDNN dense", ms.get("32K/cudnn")),
        ("deterministic warm-up", "32K", ms["32K/warm-up/deterministic"], "the warm-up", ms["32K/warm-up"]),
        (f"selection alone, in FP8; {kept}", "A", fp8["fp8_ms"], "in bf16", fp8["bf16_ms"]),
        ("a layer that reuses a selection", "C", shared, "a step minus its selection and planning", less),
        ("four layers that share one selection", "C", full + 3 * shared, "four that each select", 4 * full),
    ]:
        if baseline_time:
            ratio = f"{time / baseline_time:.2f}"
            yield mode, LABELS[name], f"{time:,.1f}", baseline, f"{baseline_time:,.1f}", ratio


def wide_rows(report: Report) -> Iterator[Row]:
    for name in ("auto", *WIDE_DENSE):
        if ms := report.get(f"gemma-8/{name}", {}).get("ms"):
            yield name, f"{ms:,.0f}", f"{ms / report['gemma-8/auto']['ms']:.1f}x"


def stage_flops(shape: Shape) -> dict[str, float]:
    """Of the matrix products that the definition needs."""
    product = 2 * DIM * shape.tokens * TOPK * BLOCK  # one head against its selected keys
    return {
        "select": DIM * shape.tokens**2 * shape.kv_heads,
        "forward": 2 * product * shape.heads,
        "backward": 5 * product * shape.heads + 4 * product * shape.kv_heads,
    }


def stage_rows(report: Report) -> Iterator[Row]:
    for name in "ABC":
        for stage, flops in stage_flops(SHAPES[name]).items():
            if f"{name}/kernels" not in report:
                continue
            kernels = report[f"{name}/kernels"][stage]
            time = sum(kernels.values())
            parts = ", ".join(f"{kernel} {ms:.1f}" for kernel, ms in kernels.items() if ms >= 0.05)
            yield LABELS[name], stage, f"{time:.1f}", f"{flops / time / 1e9:.0f}", parts


def plot(report: Report, image: Path) -> None:
    """At M3's heads. Its KV heads are independent, so a shape with one of the four counts four times."""
    shapes = {
        name: shape
        for name, shape in sorted((SHAPES | SWEEP).items(), key=lambda item: item[1].tokens)
        if shape.heads // shape.kv_heads == M3.heads // M3.kv_heads
    }
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    panel = figure.subplots()
    for contender, label in CONTENDERS.items():
        points = [
            (shape.tokens, report[f"{name}/{contender}"]["ms"] * M3.heads / shape.heads)
            for name, shape in shapes.items()
            if f"{name}/{contender}" in report
        ]
        if points:
            panel.loglog(*zip(*points, strict=True), "o-", label=label)
    lengths = [shape.tokens for shape in shapes.values()]
    panel.set_xticks(lengths, [f"{tokens // 1024:,}K" for tokens in lengths])
    panel.set_xticks([], minor=True)
    panel.set_xlabel("tokens (from 256K: one KV head of the four, times four)")
    panel.set(ylabel="milliseconds", title=f"One layer's step at MiniMax-M3's heads, {report['device']}")
    panel.grid(alpha=0.3)
    panel.legend()
    image.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(image, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    report = json.loads(options.figures.read_text())
    print(report["device"], report["versions"], report["ceilings"], end="\n\n")
    times = (f"{label}, ms (GiB)" for label in CONTENDERS.values())
    print_table(("shape", "selection", *times, *(f"over {CONTENDERS[p]}" for p in PEERS)), step_rows(report))
    print_table(("mode", "shape", "ms", "compared with", "ms", "ratio"), mode_rows(report))
    print_table(("8 heads of 512, 128K", "ms", "over msa_dist"), wide_rows(report))
    print_table(("shape", "stage", "ms", "TFLOP/s", "ms by kernel"), stage_rows(report))
    plot(report, options.image)


if __name__ == "__main__":
    main()
