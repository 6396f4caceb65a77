"""Times whole optimizer steps of one recipe on one device: with MSA, and unconverted with cuDNN attention.

    python -m benchmarks.sparse_against_dense_training --config launch/recipes/million-one-gpu.yaml \
        --train.seq_len 131072 --train.steps 3 --memory.mlp_tiles 1 --output_dir runs/128k

Both sides have the same data, optimizer, DeepSpeed config and recomputation. The first step is not timed.
"""

import gc
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from msa_dist.engines.optimizer import build_optimizer
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train import initialize
from msa_dist.train.metrics import peak_memory_gib
from msa_dist.train.trainer import Trainer


def sparse_steps(recipe: Recipe) -> list[dict[str, Any]]:
    trainer = Trainer(recipe)
    trainer.run()
    trainer.engine.close()  # or its memory would count against the dense side
    return [json.loads(line) for line in Path(recipe.output_dir, "metrics.jsonl").read_text().splitlines()]


def dense_steps(recipe: Recipe) -> list[dict[str, Any]]:
    setup = Trainer(recipe)
    recipe = setup.recipe
    torch.manual_seed(recipe.seed)
    model = transformers.AutoModelForCausalLM.from_config(
        setup.config, dtype=setup.dtype, attn_implementation="sdpa"
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = build_optimizer(dict(model.named_parameters()), recipe)
    for group in optimizer.param_groups:
        group["lr"] = recipe.train.lr
    engine = initialize(model=model.train(), optimizer=optimizer, config=setup.deepspeed_config)[0]
    steps, position = [], 0
    peak_memory_gib(setup.device)
    with sdpa_kernel(
        SDPBackend.CUDNN_ATTENTION if setup.device.type == "cuda" else SDPBackend.FLASH_ATTENTION
    ):
        for _ in range(recipe.train.steps):
            started = time.perf_counter()
            sequences, position = setup.stream.take(position, 1, recipe.train.seq_len)
            input_ids = setup.stream.read(sequences)["input_ids"].to(setup.device)
            loss = engine(input_ids, labels=input_ids, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            steps.append({"loss": loss.item(), "step_s": time.perf_counter() - started})
            steps[-1]["peak_memory_gib"] = peak_memory_gib(setup.device)
    return steps


def main() -> None:
    same_work = ["--warmup.steps=0", "--train.batch_size=1", "--data.packing=concatenate"]
    no_extras = ["--checkpoint.every=0", "--eval.every=0"]
    # What the dense side has too.
    same_work += ["--memory.recompute=true", "--memory.budget_gib=0", "--memory.offload_activations=false"]
    same_work += ["--model.fuse=false", "--parallel.zero_stage=1"]
    recipe = parse_recipe([*sys.argv[1:], *same_work, *no_extras])
    seconds = {}
    for name, run in {"MSA": sparse_steps, "dense": dense_steps}.items():
        steps = run(recipe)
        seconds[name] = statistics.median(step["step_s"] for step in steps[1:])
        print(
            f"{name:5}  {seconds[name]:.3f} s a step  {recipe.train.seq_len / seconds[name]:,.0f} tokens/s  "
            f"{steps[-1]['peak_memory_gib']:.1f} GiB  loss {steps[0]['loss']:.3f} to {steps[-1]['loss']:.3f}",
            flush=True,
        )
        gc.collect()
    print(f"MSA is {seconds['dense'] / seconds['MSA']:.2f}x as fast at {recipe.train.seq_len:,} tokens")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
