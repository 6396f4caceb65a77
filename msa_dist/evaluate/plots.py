"""PNG files of an evaluation and of a run's metrics. No window is opened, and pyplot's state is not used."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from msa_dist.errors import UserError

Row = Mapping[str, Any]

_COLOURS = {"sparse": "tab:blue", "dense": "tab:gray", "window": "tab:orange"}
_BY_DEPTH = {"needles": "Share of hidden numbers found", "quotes": "A repeat's loss over its first"}
_MAPS_SHOWN = 4
_METRICS = {"loss": "eval_loss", "kl": "eval_kl", "grad_norm": None, "tokens_per_s": None}


def _panels(count: int, width: float = 4.0) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * count, 3.4), dpi=110, layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def plot_report(report: Row, maps: Mapping[int, Tensor], folder: Path) -> None:
    """Also removes an earlier evaluation's plots of what this one did not measure."""
    figures = {
        "perplexity": _perplexity(report),
        "positions": _positions(report["loss_by_position"]),
        "depths": _depths(report) if report.keys() & _BY_DEPTH else None,
        "layers": _layers(report["layers"]) if "layers" in report else None,
        "selection": _selection(maps, report["seq_len"]) if maps else None,
        "passkey": _passkey(report["passkey"]) if "passkey" in report else None,
        "tasks": _tasks(report["tasks"]) if "tasks" in report else None,
    }
    for name, figure in figures.items():
        if figure is None:
            (folder / f"{name}.png").unlink(missing_ok=True)
        else:
            figure.savefig(folder / f"{name}.png")


def _perplexity(report: Row) -> Figure:
    figure, (axes,) = _panels(1)
    for attention, perplexity in report["perplexity"].items():
        axes.plot(attention, perplexity, "o", color=_COLOURS[attention])
        axes.annotate(
            f"{perplexity:.3f}", (attention, perplexity), (6, 0), textcoords="offset points", va="center"
        )
    axes.margins(0.25)
    axes.set(title=f"Perplexity at {report['seq_len']:,} tokens")
    return figure


def _positions(losses: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    figure, (axes,) = _panels(1)
    for attention, points in losses.items():
        axes.plot(*zip(*points, strict=True), "o-", ms=3, color=_COLOURS[attention], label=attention)
    axes.set(title="Loss by position", xlabel="tokens before")
    axes.legend()
    return figure


def _depths(report: Row) -> Figure:
    names = [name for name in _BY_DEPTH if name in report]
    figure, panels = _panels(len(names), width=4.6)
    for axes, name in zip(panels, names, strict=True):
        for row in report[name]:
            style = {"sparse": "o-", "dense": "s--", "window": "x:"}[row["attention"]]
            label = "{length:,} tokens, {attention}".format(**row)
            axes.plot(*zip(*row["by_depth"], strict=True), style, ms=4, label=label)
        axes.set(title=_BY_DEPTH[name], xlabel="depth, from the prompt's start", xlim=(0, 1))
        axes.set_ylim(-0.05, max(1.05, axes.get_ylim()[1]))
        axes.legend(fontsize="small")
    return figure


def _layers(rows: Sequence[Row]) -> Figure:
    figure, panels = _panels(3)
    layers, own = [row["layer"] for row in rows], [row["role"] == "F" for row in rows]
    for axes, name in zip(panels, ("kl", "block_recall", "score_recall"), strict=True):
        axes.plot(
            layers, [row[name] for row in rows], "o-", markevery=own, ms=4, label="sparse (dots: F layers)"
        )
        if name != "kl":
            axes.plot(
                layers, [row[f"window_{name}"] for row in rows], color=_COLOURS["window"], label="window"
            )
        axes.set(title="KL" if name == "kl" else name.replace("_", " ").capitalize(), xlabel="layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels[-1].legend()
    return figure


def _selection(maps: Mapping[int, Tensor], length: int) -> Figure:
    layers = sorted(maps)[:: math.ceil(len(maps) / _MAPS_SHOWN)]
    figure, panels = _panels(len(layers), width=3.6)
    for axes, layer in zip(panels, layers, strict=True):
        # Each has its own scale: at a long context a cell holds many blocks, and few of them are selected.
        figure.colorbar(
            axes.imshow(maps[layer].numpy(), cmap="Blues", extent=(0, length, length, 0)), shrink=0.7
        )
        axes.set(title=f"Share selected, layer {layer}", xlabel="key")
    panels[0].set(ylabel="query")
    return figure


def _passkey(rows: Sequence[Row]) -> Figure:
    accuracy = {(row["attention"], row["depth"], row["length"]): row["accuracy"] for row in rows}
    attentions, depths, lengths = (list(dict.fromkeys(column)) for column in zip(*accuracy, strict=True))
    figure, panels = _panels(len(attentions))
    for axes, attention in zip(panels, attentions, strict=True):
        grid = [[accuracy[attention, depth, length] for length in lengths] for depth in depths]
        image = axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
        axes.set(title=f"Passkey, {attention}", xlabel="tokens", ylabel="depth")
    figure.colorbar(image, label="accuracy")
    return figure


def _tasks(rows: Sequence[Row]) -> Figure:
    tasks, lengths = (list(dict.fromkeys(row[key] for row in rows)) for key in ("task", "length"))
    figure, panels = _panels(len(tasks), width=3.2)
    for row in rows:
        attention, axes = row["attention"], panels[tasks.index(row["task"])]
        place = lengths.index(row["length"]) + 0.15 * (list(_COLOURS).index(attention) - 1)
        label = attention if row["length"] == lengths[0] else None
        axes.vlines(place, *row["interval"], color=_COLOURS[attention])
        axes.plot(place, row["accuracy"], "o", color=_COLOURS[attention], label=label)
    for axes, task in zip(panels, tasks, strict=True):
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set(title=task, xlabel="tokens", xlim=(-0.5, len(lengths) - 0.5), ylim=(-0.05, 1.05))
    panels[0].set(ylabel="accuracy, with its 95% interval")
    panels[-1].legend()
    return figure


def read_metrics(path: Path) -> list[Row]:
    """From a metrics.jsonl or the folder that holds one, without a last line that is still being written."""
    file = path / "metrics.jsonl" if path.is_dir() else path
    try:
        *lines, last = file.read_text(encoding="utf-8-sig").split("\n")
        rows = [json.loads(line) for line in [*lines, last if last.endswith("}") else ""] if line.strip()]
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read as a run's metrics: {error}") from None
    if not rows or not all(isinstance(row, dict) and "step" in row for row in rows):
        raise UserError(f"{file} holds no metrics: it needs a line for each step, as msa-dist train writes")
    return rows


def plot_metrics(rows: Sequence[Row], file: Path) -> None:
    figure, panels = _panels(len(_METRICS))
    switches = [
        row["step"] - 0.5 for before, row in pairwise(rows) if row.get("phase") != before.get("phase")
    ]
    for axes, (name, held_out) in zip(panels, _METRICS.items(), strict=True):
        for key, style, label in ((name, "-", "training"), (held_out, "o", "held out")):
            if points := [(row["step"], row[key]) for row in rows if key and row.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style, ms=4, label=label)
        for step in switches:
            axes.axvline(step, color="tab:gray", linestyle=":", label="next phase" * (step == switches[0]))
        axes.set(title=name, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(panels[0].lines) > 1:
        panels[0].legend()
    figure.savefig(file)
