"""Plots a projection of one layer's scaling to 64 GPUs, from rank_balance.py's times and a network model.

python -m benchmarks.projected_scaling benchmarks/results/ranks.json docs/images/projected-scaling.png
"""

import argparse
import json
from pathlib import Path
from statistics import linear_regression, mean
from typing import Any

from matplotlib.figure import Figure

from msa_dist.kernels.backend import Heads
from msa_dist.parallel.cost import LayerShape, Network, Split, layer_traffic

DEGREES = (8, 16, 32, 64)
NETWORK = Network()


def compute_ms(runs: list[dict[str, Any]], degree: int) -> float:
    """The slowest rank, fitted as a share of the work plus a fixed cost for each rank."""
    share, fixed = linear_regression(
        [1 / run["degree"] for run in runs], [max(run["rank_ms"]) for run in runs]
    )
    return share / degree + fixed


def transfer_ms(report: dict[str, Any], strategy: str, degree: int) -> float:
    layer = LayerShape(Heads(*report["heads"]), report["dim"], index_dim=report["dim"], topk=report["topk"])
    split = Split(strategy, head_degree=1)
    traffic = layer_traffic(layer, report["tokens"], degree, split, NETWORK.node_size, recompute=False)
    return 1000 * traffic.total.seconds(NETWORK)


def print_measurements(runs: list[dict[str, Any]]) -> None:
    print("| packing | degree | strategy | slowest rank, ms | over the mean | total over unsharded |")
    print("|---" * 6 + "|")
    for run in runs:
        times = run["rank_ms"]
        imbalance, overhead = max(times) / mean(times), sum(times) / sum(run["unsharded_ms"].values())
        case = f"{run['packing']} | {run['degree']} | `{run['strategy']}`"
        print(f"| {case} | {max(times):.1f} | {imbalance:.3f} | {overhead:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    report = json.loads(options.times.read_text())
    print_measurements(report["runs"])

    packings = list(dict.fromkeys(run["packing"] for run in report["runs"]))
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = figure.subplots(1, len(packings), sharey=True, squeeze=False)[0]
    for panel, packing in zip(panels, packings, strict=True):
        panel.plot(DEGREES, DEGREES, ":", color="grey", label="linear")
        for strategy in dict.fromkeys(run["strategy"] for run in report["runs"]):
            runs = [run for run in report["runs"] if (run["packing"], run["strategy"]) == (packing, strategy)]
            whole = sum(runs[0]["unsharded_ms"].values())
            times = [(compute_ms(runs, degree), transfer_ms(report, strategy, degree)) for degree in DEGREES]
            exposed, hidden = ([whole / combine(pair) for pair in times] for combine in (sum, max))
            (line,) = panel.plot(DEGREES, exposed, "o-", label=f"{strategy}, no overlap")
            label = f"{strategy}, up to full overlap"
            panel.fill_between(DEGREES, exposed, hidden, color=line.get_color(), alpha=0.15, label=label)
        panel.set(title=packing, xlabel="GPUs (context-parallel degree)", xticks=DEGREES)
    panels[0].set(ylabel="projected speed-up over one GPU", ylim=(0, None))
    panels[0].legend()
    figure.suptitle(
        f"Projection, not a measurement: one MSA layer's step at {report['tokens']:,} tokens\n"
        f"Ranks timed in turn on one {report['device']}. Modelled network: {NETWORK.node_size} GPUs a node, "
        f"{NETWORK.inside_node / 1e9:.0f} GB/s inside, {NETWORK.between_nodes / 1e9:.0f} GB/s a GPU between",
        fontsize=10,
    )
    options.image.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.image, dpi=130)


if __name__ == "__main__":
    main()
