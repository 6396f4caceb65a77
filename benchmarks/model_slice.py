"""Times the forward and backward of four layers of Llama-3.1-8B, beside the floor that their products set.

    python -m benchmarks.model_slice --output benchmarks/results/slice.json

With `--settings plain` it also measures an older release that is first on PYTHONPATH.
"""

import argparse
import gc
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import msa_dist
import msa_dist.nn
from benchmarks.clocks import elapsed_ms

CONFIG = Path(__file__).parents[1] / "tests/plan/configs/llama-3.1-8b"
LAYERS, VOCABULARY = 4, 16_032  # an eighth of the model's, both
SHORT, LONG = 32_768, 131_072
# The budgets: at the short length on what a layer keeps, and at the long one on the peak.
KEPT_GIB_A_LAYER, PEAK_GIB = 1.6, 35.0
PRODUCT = 16_384, 4_096, 14_336
SETTINGS = {
    "plain": "nothing recomputed at the short length, and everything at the long one",
    "kept": "recomputation that keeps what the budget allows",
    "bf16": "kept, and fuse_layers",
    "fp8": "bf16, and use_fp8",
    "fp8-rowwise": "the same with a scale for each row",
    "compiled-layers": "the peer of fuse_layers: plain, with torch.compile around each layer",
}


def product_flops_per_ms() -> float:
    rows, inner, columns = PRODUCT
    x, weight = (torch.randn(n, inner, device="cuda", dtype=torch.bfloat16) for n in (rows, columns))
    return 2 * rows * inner * columns / elapsed_ms(lambda: x @ weight.T, seconds=2)


def random_model(**changes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(CONFIG, **changes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Slice:
    def __init__(self, tokens: int) -> None:
        self.model = random_model(num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
        msa_dist.convert(self.model, index_share="FSSS").train()
        self.input_ids = torch.randint(VOCABULARY, (1, tokens), device="cuda")

    def step(self) -> None:
        self.model(self.input_ids, labels=self.input_ids, kl_scale=1.0, return_logits=False).loss.backward()
        self.model.zero_grad()

    def memory(self) -> dict[str, float]:
        """What a layer keeps is a share of all that the layers leave behind, less their output."""
        self.step()
        torch.cuda.reset_peak_memory_stats()
        before, after = torch.cuda.memory_allocated(), []
        with self.model.model.norm.register_forward_pre_hook(
            lambda _, inputs: after.append(torch.cuda.memory_allocated() - inputs[0].nbytes)
        ):
            self.step()
        peak = torch.cuda.max_memory_allocated()
        return {"peak_gib": peak / 2**30, "kept_gib_a_layer": (after[0] - before) / 2**30 / LAYERS}

    def spend_budget(self) -> None:
        msa_dist.nn.recompute_layers(self.model)
        if self.input_ids.numel() == SHORT:
            spare = LAYERS * (KEPT_GIB_A_LAYER - self.memory()["kept_gib_a_layer"])
        else:
            msa_dist.nn.tile_mlp(self.model, 4)
            spare = PEAK_GIB - self.memory()["peak_gib"]
        msa_dist.nn.recompute_layers(self.model, keep_gib=max(spare, 0.0))

    def set_up(self, setting: str) -> None:
        if setting in ("bf16", "fp8", "fp8-rowwise"):
            msa_dist.nn.fuse_layers(self.model)
        if setting.startswith("fp8"):
            msa_dist.nn.use_fp8(self.model, "rowwise" if setting == "fp8-rowwise" else "tensorwise")
        if setting not in ("plain", "compiled-layers"):
            self.spend_budget()
        elif setting == "compiled-layers":
            self.compile_layers()
        elif self.input_ids.numel() == LONG:
            msa_dist.nn.recompute_layers(self.model)

    def compile_layers(self) -> None:
        """Inside the checkpoint: around attention's graph break, a checkpoint would run eagerly."""
        torch.compiler.reset()
        run = torch.compile(lambda layer, *args: layer(*args))
        around = partial(checkpoint, run, use_reentrant=False) if self.input_ids.numel() == LONG else run
        self.model.model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=around)
        before = counters["stats"]["unique_graphs"]
        self.step()
        if counters["stats"]["unique_graphs"] == before:
            raise RuntimeError("torch.compile made no graph of the layers")


def measure(tokens: int, setting: str) -> dict[str, float]:
    case = Slice(tokens)
    case.set_up(setting)
    memory = case.memory()
    ms = elapsed_ms(case.step, seconds=2)
    named, is_indexer = case.model.named_parameters(), msa_dist.nn.is_indexer_parameter
    weights = sum(x.numel() for name, x in named if "embed" not in name and not is_indexer(name))
    return {"ms": ms, **memory, "floor_ms": 6 * weights * tokens / product_flops_per_ms()}


def main() -> None:
    settings = "\n".join(f"{name}: {meaning}" for name, meaning in SETTINGS.items())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help=settings)
    options = parser.parse_args()
    cases: list[dict[str, Any]] = []
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cases": cases}
    for setting in options.settings:
        for tokens in (LONG, SHORT):  # the compiler tunes its kernels for the first length that it sees
            case = measure(tokens, setting)
            cases.append({"tokens": tokens, "setting": setting, **case})
            print(cases[-1], f"{case['ms'] / case['floor_ms']:.2f} times the floor", flush=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
