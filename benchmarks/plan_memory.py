"""Prints the planner's peak memory and step time beside those of finished runs.

python -m benchmarks.plan_memory runs/million-one-gpu runs/llama-64k:2

A run is a trainer's output_dir, followed by its number of ranks if that is not its parallel.cp, or 1.
Exits with an error if a prediction of memory is more than 15% off.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

from msa_dist.parallel.cost import Network
from msa_dist.plan.hardware import GIB, GPUS, Cluster
from msa_dist.plan.search import best_plan
from msa_dist.plan.shape import ModelShape
from msa_dist.recipe.parsing import parse_recipe

TOLERANCE = 0.15


def compare(run: str, gpu: str) -> float:
    """Prints the run's row, and returns the relative error in memory."""
    name, _, count = run.rpartition(":")
    folder, ranks = (Path(name), int(count)) if name and count.isdigit() else (Path(run), None)
    recipe = parse_recipe(["--config", str(folder / "recipe.yaml")])
    ranks = ranks or recipe.parallel.cp or 1
    node_size = min(ranks, Network.node_size)
    cluster = Cluster(GPUS[gpu], ranks // node_size, Network(node_size, GPUS[gpu].nvlink))
    plan = best_plan(recipe, ModelShape.of(recipe.model), cluster)

    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    predicted, measured = plan.peak / GIB, max(step["peak_memory_gib"] for step in steps)
    seconds = [step["step_s"] for step in steps if step["phase"] == plan.job.phase.name]
    error = predicted / measured - 1
    # A phase's first step also compiles the kernels.
    print(
        f"| {folder.name} | {recipe.train.seq_len:,} | {ranks} | {predicted:.2f} | {measured:.2f} "
        f"| {error:+.1%} | {plan.step.total:.2f} | {median(seconds[1:] or seconds):.2f} |"
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="FOLDER[:RANKS]")
    parser.add_argument("--gpu", choices=GPUS, default="H100")
    options = parser.parse_args()
    print("| run | tokens | ranks | predicted GiB | measured GiB | error | projected s | measured s |")
    print("|---|---|---|---|---|---|---|---|")
    errors = [compare(run, options.gpu) for run in options.runs]
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"a prediction of memory is more than {TOLERANCE:.0%} off")


if __name__ == "__main__":
    main()
