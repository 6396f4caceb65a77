"""Runs the trainer on one GPU, each run in a process of its own, and collects its steps' figures.

    python -m benchmarks.trainer_runs --output benchmarks/results/runs.json RUN ...

The 8B and 30B runs train LoRA on Llama-3.1-8B's and Qwen3-30B-A3B's shapes with random weights, and leave
memory and speed to the trainer. Arguments after `--` change every run's recipe.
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
from transformers import AutoConfig

from benchmarks.model_slice import CONFIGS

ROOT = Path(__file__).parents[1]
RECIPES = ROOT / "launch/recipes"
LORA = ["--model.path=null", "--model.tokenizer=bytes", "--model.lora.rank=16", "--data.path=python:stdlib"]
LORA += ["--data.packing=concatenate", "--warmup.steps=0", "--eval.every=0"]
SMOLLM2 = [f"--config={RECIPES}/smollm2-convert.yaml", "--model.block_size=128"]
SMOLLM2 += ["--train.steps=200", "--train.seq_len=8192", "--train.batch_size=1", "--warmup.steps=10"]
SMOLLM2 += ["--eval.every=200", "--eval.fraction=0.05", "--eval.sequences=16"]


def lora(model: str, steps: int, variants: list[str], *recipe: str) -> list[str]:
    """`steps` as the trainer runs them, and then one for each of `variants`."""
    config = AutoConfig.from_pretrained(CONFIGS / model).to_diff_dict()
    own = f"--model.config={json.dumps(config)}", f"--train.steps={steps + len(variants)}"
    return ["benchmarks.random_rank", "--then", *variants, "--", *recipe, *LORA, *own]


LLAMA, QWEN = "llama-3.1-8b", "qwen3-30b-a3b"
MILLION = f"--config={RECIPES}/llama-8b-1m-one-h200.yaml"
RUNS = {
    # The third step is the first that spends spare memory, and the first in FP8 compiles its kernels.
    "8b": lora(LLAMA, 4, ["dense", "fp8", "fp8"], "--train.seq_len=131072"),
    "30b": lora(QWEN, 4, ["dense", "fp8", "fp8"], "--train.seq_len=131072"),
    "8b-1m": lora(LLAMA, 2, [], MILLION),
    "8b-1m-fp8": lora(LLAMA, 2, [], MILLION, "--model.fp8=tensorwise"),
    "smollm2-32k": ["msa_dist", "train", f"--config={RECIPES}/smollm2-32k.yaml"],
    "smollm2-bf16": ["msa_dist", "train", *SMOLLM2],
    "smollm2-fp8": ["msa_dist", "train", *SMOLLM2, "--model.fp8=tensorwise"],
}


def figures(name: str, run_folder: Path) -> dict[str, Any]:
    steps = [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]
    variants = [word for word in RUNS[name] if word in ("dense", "fp8")]
    by_variant = dict(zip(["own", *variants], steps[-1 - len(variants) :], strict=True))
    keys = "step_s", "tokens_per_s", "peak_memory_gib", "loss", "eval_loss"
    last = {variant: {key: step.get(key) for key in keys} for variant, step in by_variant.items()}
    return {**last.pop("own"), **last, "all_steps_s": [round(step["step_s"], 3) for step in steps[-8:]]}


def run(name: str, folder: Path, changes: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", *RUNS[name], "--checkpoint.every=0", f"--output_dir={folder / name}"]
    _, status, usage = os.wait4(subprocess.Popen([*command, *changes], cwd=ROOT).pid, 0)
    if status:
        return {"failed_with": os.waitstatus_to_exitcode(status)}
    return figures(name, folder / name) | {"host_gib": usage.ru_maxrss / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--folder", type=Path, help="keeps the runs, for plan_memory")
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
