"""Runs the trainer on one GPU, each run in a process of its own, and collects its last step's figures.

    python -m benchmarks.trainer_runs --output benchmarks/results/runs.json RUN ...

The 8B runs train LoRA on Llama-3.1-8B's shape with random weights, and need 17 GB in the temporary folder.
Arguments after `--` change every run's recipe.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.save_stall import RECIPE, save_random_base

ROOT = Path(__file__).parents[1]
RECIPES = ROOT / "launch/recipes"
PLAIN = [*RECIPE.split(), "--train.steps=2"]
# The third step is the first that spends the budget.
FAST = [*PLAIN, "--train.steps=4", "--model.fuse=true", "--memory.budget_gib=auto"]
FAST += ["--memory.host_gib=70", "--memory.mlp_tiles=4"]
ONE_DOCUMENT = ["--model.tokenizer=bytes", "--data.path=python:stdlib", "--data.packing=concatenate"]
# Nothing about memory or speed is set.
PLANNED = [*ONE_DOCUMENT, "--model.lora.rank=16", "--warmup.steps=0", "--eval.every=0"]
LONGEST = [*ONE_DOCUMENT, "--warmup.steps=0", "--train.steps=2", "--eval.every=0"]
SMOLLM2 = [f"--config={RECIPES}/smollm2-convert.yaml", "--model.block_size=128", "--model.fuse=true"]
SMOLLM2 += ["--train.steps=200", "--train.seq_len=8192", "--train.batch_size=1", "--warmup.steps=10"]
SMOLLM2 += ["--eval.every=200", "--eval.fraction=0.05", "--eval.sequences=16"]
RUNS = {
    "8b-bf16": FAST,
    "8b-fp8": [*FAST, "--model.fp8=tensorwise"],
    "8b-cudnn": [*FAST, "--train.steps=2", "--model.index_share=D"],
    "8b-by-hand": [*FAST, "--model.index_share=F"],
    "8b-planned": [*PLANNED, "--train.seq_len=131072", "--train.steps=4"],
    "8b-planned-512k": [*PLANNED, "--train.seq_len=524288", "--train.steps=2"],
    "8b-512k": [f"--config={RECIPES}/llama-8b-512k-one-h100.yaml", *LONGEST],
    "8b-1m": [f"--config={RECIPES}/llama-8b-1m-one-h200.yaml", *LONGEST],
    "smollm2-bf16": SMOLLM2,
    "smollm2-fp8": [*SMOLLM2, "--model.fp8=tensorwise"],
}


def arguments(name: str, folder: Path) -> list[str]:
    base = [f"--model.path={folder / 'base'}"] if name.startswith("8b") else []
    return ["train", *RUNS[name], "--checkpoint.every=0", f"--output_dir={folder / name}", *base]


def figures(run_folder: Path, host_gib: float) -> dict[str, Any]:
    steps = [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]
    return {
        **{key: steps[-1].get(key) for key in ("step_s", "tokens_per_s", "mfu", "loss", "eval_loss")},
        "all_steps_s": [step["step_s"] for step in steps[:8]],
        "all_peaks_gib": [step["peak_memory_gib"] for step in steps[:8]],
        "peak_gib": max(step["peak_memory_gib"] for step in steps),
        "host_gib": host_gib,
    }


def run(name: str, folder: Path, changes: list[str]) -> dict[str, Any]:
    if name.startswith("8b"):
        save_random_base(folder / "base")
    program = "benchmarks.cudnn_rank" if name.endswith("cudnn") else "msa_dist"
    command = [sys.executable, "-m", program, *arguments(name, folder), *changes]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=ROOT).pid, 0)
    if status:
        return {"failed_with": os.waitstatus_to_exitcode(status)}
    return figures(folder / name, usage.ru_maxrss / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--folder", type=Path, help="keeps the 8B base and the runs, for plan_memory")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, changes = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    runs: dict[str, dict[str, Any]] = {}
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "runs": runs}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.runs:
            runs[name] = run(name, (options.folder or Path(scratch)).resolve(), changes)
            print(name, runs[name], flush=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    if failed := [name for name in runs if "failed_with" in runs[name]]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
