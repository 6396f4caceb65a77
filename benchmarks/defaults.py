"""Trains SmolLM2 at 32,768 tokens, with the chosen rates or with the tuned recipe, and measures it.

    python -m benchmarks.defaults RUN --train TEXT --held-out OTHER_TEXT --folder F --output RUN.json

Both texts are folders of Python files. Every run has 160 steps. Arguments after `--` change its recipe.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

from msa_dist.checkpoints.export import export
from msa_dist.cli import eval as eval_command
from msa_dist.cli.console import show_log
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer

LENGTH = ["--train.seq_len=32768", "--train.steps=160"]
LENGTH += ['--model.rope={"rope_type": "yarn", "factor": 4}', "--data.facts=0", "--data.quotes=0"]
PYTHON_FILES = '--data.include=["*.py"]'
RUNS = {
    "recipe": [f"--config={Path(__file__).parents[1]}/launch/recipes/smollm2-32k.yaml"],
    "135m": ["--model.path=HuggingFaceTB/SmolLM2-135M", *LENGTH],
    "360m": ["--model.path=HuggingFaceTB/SmolLM2-360M", *LENGTH],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=RUNS)
    for name in ("train", "held-out", "folder", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--trials", type=int, default=20, help="of each retrieval task")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, changes = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    run, model = options.folder / "run", options.folder / "export"

    show_log()
    recipe = [
        *RUNS[options.run],
        f"--data.path={options.train}",
        PYTHON_FILES,
        f"--output_dir={run}",
        *changes,
    ]
    trainer = Trainer(parse_recipe(recipe))
    trainer.run()
    trainer.engine.close()
    export(run, model)
    torch.cuda.empty_cache()
    measured = [str(model), f"--data.path={options.held_out}", f"--seq_len={trainer.phases[-1].seq_len}"]
    measured += [f"--sequences={options.sequences}", f"--tasks.trials={options.trials}", "--passkey.trials=0"]
    eval_command.main(
        [*measured, PYTHON_FILES, "--baselines=[]", "--plots=false", f"--output_dir={options.folder}"]
    )

    report = json.loads((options.folder / "eval.json").read_text())
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    results = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "perplexity": report["perplexity"]["sparse"],
        "recall": report["mean"]["score_recall"],
        "tasks": {row["task"]: row["accuracy"] for row in report.get("tasks", ())},
        **{name: report.get(name) for name in ("needles", "quotes")},
        "warmup_steps": trainer.recipe.warmup.steps,
        "kl": [round(step["kl"], 4) for step in steps],
    }
    options.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
