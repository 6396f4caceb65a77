"""Launches `smollm2-32k.yaml` twice, and times the second launch's first step and its steps at 32,768 tokens.

    python -m benchmarks.launch --output benchmarks/results/launch.json [--trees . OTHER_CHECKOUT]

Each tree runs its own code and recipe. Both times are the host's, so nothing else may run beside it.
Further arguments change the recipe.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STAGE = {"steps": 16, "seq_len": 32_768, "batch_size": 1, "rope": {"rope_theta": 1e6}}
SHORT = ["--warmup.steps=1", "--eval.every=0", "--checkpoint.every=0"]
IMPORTS = "import torch, deepspeed, datasets, cutlass.cute, transformers.models.llama.modeling_llama"


def imports_s() -> float:
    """What any trainer on these libraries needs before it begins."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"{IMPORTS}; torch.zeros(1).cuda()"], check=True)
    return time.perf_counter() - started


def launch(tree: Path, steps: int, changes: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        recipe = ["--config=launch/recipes/smollm2-32k.yaml", *SHORT, f"--output_dir={folder}"]
        recipe += [f"--stages={json.dumps([STAGE | {'steps': steps}])}", *changes]
        command, started = [sys.executable, "-u", "-m", "msa_dist", "train", *recipe], time.perf_counter()
        with subprocess.Popen(command, cwd=tree, stdout=subprocess.PIPE, text=True) as run:
            ends = [time.perf_counter() - started for line in run.stdout if line.startswith("step ")]
        if run.returncode:
            raise SystemExit(f"the run in {tree} failed")
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    later = [json.loads(line)["step_s"] for line in lines[len(lines) // 2 :]]
    return {"first_step_ends_s": ends[0], "step_s": statistics.median(later)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--trees", type=Path, nargs="+", default=[Path(__file__).parents[1]])
    options, changes = parser.parse_known_args()
    results: dict[str, object] = {"imports_s": min(imports_s() for _ in range(2))}
    for tree in options.trees:
        launch(tree, 1, changes)  # fills the caches of tokens and kernels
        results[tree.resolve().name] = launch(tree, STAGE["steps"], changes)
        print(results, flush=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
