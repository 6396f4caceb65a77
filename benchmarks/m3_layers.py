"""Trains three layers of MiniMax-M3 at its real width on one GPU, beside transformers' own M3.

    python -m benchmarks.m3_layers --output benchmarks/results/m3_layers.json

One layer is dense, and two are sparse with all 128 experts. Weights and tokens are random. Ours is the
trainer, with LoRA on attention and on every routed expert, and with the indexers training. transformers' has
peft's LoRA and gradient checkpointing, and doubles its length until memory runs out; ours then runs at the
longest of those too. Further arguments change our recipe.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.random_rank import RandomTrainer
from msa_dist.cluster.startup import choose_device
from msa_dist.nn import is_indexer_parameter
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.metrics import peak_memory_gib

# The config's defaults are the published model's sizes.
CONFIG = {
    "model_type": "minimax_m3_vl_text",
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
}
TINY = {"vocab_size": 512, "hidden_size": 64, "num_attention_heads": 8, "head_dim": 16, "index_head_dim": 16}
TINY |= {"intermediate_size": 32, "shared_intermediate_size": 32, "dense_intermediate_size": 64}
TINY |= {"num_local_experts": 8, "index_block_size": 16, "index_topk_blocks": 2}
TINY |= {"bos_token_id": 0, "eos_token_id": 1}
RANK, LINEAR = 16, ["q_proj", "k_proj", "v_proj", "o_proj"]
STEPS = 4  # the third is the first that spends the budget
RECIPE = [
    f"--model.lora.rank={RANK}",
    f"--model.lora.targets={[*LINEAR, 'experts']}",
    "--model.dtype=bfloat16",
]
RECIPE += [f"--train.steps={STEPS}", "--train.batch_size=1", "--warmup.steps=0", "--checkpoint.every=0"]
RECIPE += ["--data.packing=concatenate", "--memory.recompute=true", "--memory.budget_gib=auto"]
RECIPE += ["--memory.offload_activations=false", "--eval.every=0"]
TILE_TOKENS = 16_384


class WatchedTrainer(RandomTrainer):
    def _build_model(self) -> None:
        super()._build_model()
        self.first_weights = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in self.model.named_parameters()
            if "lora_" in name or is_indexer_parameter(name)
        }

    def moved(self) -> dict[str, float]:
        """The share of each kind's tensors that has changed, where each expert's counts as one."""
        changed: dict[str, list[bool]] = {"indexers": [], "linear adapters": [], "expert adapters": []}
        for name, first in self.first_weights.items():
            differs = self.model.get_parameter(name).detach().cpu() != first
            if first.dim() == 3:
                changed["expert adapters"] += differs.flatten(1).any(1).tolist()
            else:
                changed["linear adapters" if "lora_" in name else "indexers"].append(bool(differs.any()))
        return {kind: statistics.fmean(flags) for kind, flags in changed.items()}


def summary(tokens: int, steps: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "step_s": steps[-1]["step_s"],
        "tokens_per_s": tokens / steps[-1]["step_s"],
        "peak_gib": max(step["peak_memory_gib"] for step in steps),
        "steps": steps,
    }


def release(model: torch.nn.Module, device: torch.device) -> None:
    """Whatever still refers to the model, its weights must not count against the next one."""
    for weight in model.parameters():
        weight.data = weight.new_empty(0)
    gc.collect()
    torch.cuda.empty_cache()
    peak_memory_gib(device)


def ours(config: dict[str, Any], tokens: int, changes: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "tokens.jsonl"), Path(folder, "run")
        documents = torch.randint(transformers.AutoConfig.for_model(**config).vocab_size, (STEPS, tokens))
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents.tolist()))
        own = [f"--model.config={json.dumps(config)}", f"--train.seq_len={tokens}", f"--output_dir={run}"]
        own += [f"--data.path={data}", f"--data.cache_dir={folder}/cache"]
        own += [f"--memory.mlp_tiles={max(tokens // TILE_TOKENS, 1)}"]
        trainer = WatchedTrainer(parse_recipe([*RECIPE, *own, *changes]))
        trainer.run()
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    moved = trainer.moved()
    trainer.engine.close()
    network, device = trainer.model, trainer.device
    del trainer
    release(network, device)
    return {"moved": moved, **summary(tokens, steps)}


def their_steps(model: Any, optimizer: torch.optim.Optimizer, tokens: int) -> list[dict[str, Any]]:
    steps = []
    for _ in range(STEPS - 1):
        input_ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
        started = time.perf_counter()
        loss = model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "step_s": time.perf_counter() - started})
        steps[-1]["peak_memory_gib"] = peak_memory_gib(model.device)
    return steps


def theirs(config: dict[str, Any], lengths: list[int], *, adapt_experts: bool) -> Iterator[dict[str, Any]]:
    """A case for each length, up to the first that does not fit."""
    with (device := choose_device()):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    kernels = {
        "attention": model.config._attn_implementation,
        "experts": model.config._experts_implementation,
    }
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(
        r=RANK,
        target_modules=[f"self_attn.{name}" for name in LINEAR],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if adapt_experts else None,
    )
    model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    about = {**kernels, "adapter_weights": sum(weight.numel() for weight in trained)}
    for tokens in lengths:
        try:
            steps = their_steps(model, optimizer, tokens)
        except torch.OutOfMemoryError as error:
            yield {**about, "tokens": tokens, "out_of_memory": str(error)[:400]}
            break
        yield {**about, **summary(tokens, steps)}
    optimizer.zero_grad()
    optimizer.state.clear()
    release(model, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true", help="a narrow model and short sequences, for a CPU")
    options, changes = parser.parse_known_args()
    config = CONFIG | (TINY if options.tiny else {})
    lengths = [128, 256] if options.tiny else [2**power for power in range(12, 18)]
    cases: list[dict[str, Any]] = []
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = {package.__name__: package.__version__ for package in (torch, transformers, peft)}

    def record(name: str, case: dict[str, Any]) -> None:
        cases.append({"name": name, **case})
        print({key: value for key, value in cases[-1].items() if key != "steps"}, flush=True)
        results = {"gpu": gpu, **versions, "recipe_changes": changes, "cases": cases}
        options.output.write_text(json.dumps(results, indent=1) + "\n")

    torch.manual_seed(0)
    record("ours", ours(config, lengths[-1], changes))
    for name, adapt_experts in (("transformers", True), ("transformers, no adapters on experts", False)):
        for case in theirs(config, lengths, adapt_experts=adapt_experts):
            record(name, case)
    ran = {case["name"]: case["tokens"] for case in cases[1:] if "step_s" in case}
    for tokens in sorted(set(ran.values())):
        record("ours", ours(config, tokens, changes))
    torch.distributed.destroy_process_group()
    if not all(share for case in cases for share in case.get("moved", {}).values()):
        raise SystemExit("some kind of weights did not train")


if __name__ == "__main__":
    main()
