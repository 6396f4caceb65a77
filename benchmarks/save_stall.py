"""Trains LoRA on Llama-3.1-8B's shape with random weights, and times how long each save holds training up.

    python -m benchmarks.save_stall --output benchmarks/results/saves.json

It needs 50 GB in the temporary folder. Further arguments change the recipe.
"""

import argparse
import json
import logging
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.model_slice import random_model
from msa_dist.checkpoints.checkpoint import complete_checkpoints
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer

RECIPE = (
    "--model.tokenizer=bytes --model.index_share=FSSS --model.lora.rank=16 --data.packing=concatenate "
    "--train.seq_len=131072 --train.batch_size=1 --train.steps=8 --warmup.steps=0 --checkpoint.every=2 "
    "--memory.recompute=true --memory.mlp_tiles=8 --memory.offload_activations=true "
    "--memory.budget_gib=0 --model.fuse=false --data.path=python:stdlib --eval.every=0"
)


class TimedTrainer(Trainer):
    stalls: dict[int, float]

    def _save(self) -> None:
        started = time.perf_counter()
        super()._save()
        self.stalls[self.progress.step] = time.perf_counter() - started


def save_random_base(folder: Path) -> None:
    if not folder.exists():
        random_model().save_pretrained(folder, max_shard_size="5GB")
        torch.cuda.empty_cache()


def measure(folder: Path, changes: list[str]) -> dict[str, object]:
    save_random_base(folder / "base")
    places = [f"--model.path={folder / 'base'}", f"--output_dir={folder / 'run'}"]
    trainer = TimedTrainer(parse_recipe([*RECIPE.split(), *places, *changes]))
    trainer.stalls = {}
    trainer.run()
    steps = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    newest = complete_checkpoints(folder / "run")[-1]
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "steps": [
            {key: step[key] for key in ("step", "loss", "step_s", "peak_memory_gib")} for step in steps
        ],
        "stall_s_by_step": trainer.stalls,
        "file_gib": {file.name: file.stat().st_size / 2**30 for file in newest.glob("*.safetensors")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--folder", type=Path, help="keeps the base and the run, and resumes that")
    options, changes = parser.parse_known_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("msa_dist.train").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(options.folder or Path(scratch), changes)
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
