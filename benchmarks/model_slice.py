"""Times the forward and backward of four layers of a real shape, beside the floor that their matmuls set.

    python -m benchmarks.model_slice --output benchmarks/results/slice.json

It uses public names only, so it also measures another version that is first on PYTHONPATH.
"""

import argparse
import gc
import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import msa_dist
import msa_dist.nn
from benchmarks.clocks import elapsed_ms

CONFIGS = Path(__file__).parents[1] / "tests/plan/configs"
MODELS = {"llama-3.1-8b": 1.0, "qwen3-30b-a3b": 0.5}  # with their share of `KEEP_GIB`
LAYERS, VOCABULARY = 4, 16_032  # an eighth of the model's, both
SHORT, LONG = 32_768, 131_072
# Of device memory, for the results that recomputation keeps.
KEEP_GIB = {SHORT: 4.0, LONG: 16.0}
PRODUCT = 16_384, 4_096, 14_336
SETTINGS = {
    "plain": "nothing recomputed at the short length, and everything at the long one",
    "bf16": "fused, and recomputed with 4 GiB kept; at the long length 16 GiB, and four MLP tiles",
    "fp8": "bf16, and use_fp8",
    "fp8-rowwise": "the same with a scale for each row",
    "compiled-layers": "the peer of fuse_layers: plain, with torch.compile around each layer",
}


def product_flops_per_ms() -> float:
    rows, inner, columns = PRODUCT
    x, weight = (torch.randn(n, inner, device="cuda", dtype=torch.bfloat16) for n in (rows, columns))
    return 2 * rows * inner * columns / elapsed_ms(lambda: x @ weight.T, seconds=2)


def random_model(name: str = "llama-3.1-8b", **changes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(CONFIGS / name, **changes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Slice:
    def __init__(self, tokens: int, index_share: str, name: str = "llama-3.1-8b") -> None:
        self.keep_gib = KEEP_GIB.get(tokens, 0.0) * MODELS[name]
        self.model = random_model(name, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
        msa_dist.convert(self.model, index_share=index_share).train()
        self.input_ids = torch.randint(VOCABULARY, (1, tokens), device="cuda")

    def step(self) -> None:
        self.model(self.input_ids, labels=self.input_ids, kl_scale=1.0, return_logits=False).loss.backward()
        self.model.zero_grad()

    def peak_gib(self) -> float:
        self.step()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated() / 2**30

    def set_up(self, setting: str) -> None:
        tokens = self.input_ids.numel()
        if setting == "compiled-layers":
            self.compile_layers()
        elif setting != "plain":
            msa_dist.nn.fuse_layers(self.model)
            if setting.startswith("fp8"):
                msa_dist.nn.use_fp8(self.model, "rowwise" if setting == "fp8-rowwise" else "tensorwise")
            if tokens == LONG:
                msa_dist.nn.tile_mlp(self.model, 4)
            msa_dist.nn.recompute_layers(self.model, keep_gib=self.keep_gib)
        elif tokens == LONG:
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


def measure(tokens: int, index_share: str, setting: str, model: str) -> dict[str, float]:
    case = Slice(tokens, index_share, model)
    case.set_up(setting)
    peak_gib = case.peak_gib()
    ms = elapsed_ms(case.step, seconds=4)
    named, is_indexer = case.model.named_parameters(), msa_dist.nn.is_indexer_parameter
    counted = [x for name, x in named if "embed" not in name and not is_indexer(name)]
    topk = getattr(case.model.config, "num_experts_per_tok", 0)
    weights = sum(x[:topk].numel() if x.dim() == 3 else x.numel() for x in counted)
    return {"ms": ms, "peak_gib": peak_gib, "floor_ms": 6 * weights * tokens / product_flops_per_ms()}


def main() -> None:
    settings = "\n".join(f"{name}: {meaning}" for name, meaning in SETTINGS.items())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help=settings)
    parser.add_argument("--model", choices=MODELS, default="llama-3.1-8b")
    parser.add_argument("--index-share", nargs="+", default=["F"])
    # The long one first: `compiled-layers` tunes its kernels for the first length that it sees.
    parser.add_argument("--tokens", nargs="+", type=int, choices=(LONG, SHORT), default=[LONG, SHORT])
    options = parser.parse_args()
    cases: list[dict[str, Any]] = []
    results = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "model": options.model,
        "cases": cases,
    }
    for setting, tokens, index_share in product(options.settings, options.tokens, options.index_share):
        case = measure(tokens, index_share, setting, options.model)
        cases.append({"tokens": tokens, "index_share": index_share, "setting": setting, **case})
        print(cases[-1], f"{case['ms'] / case['floor_ms']:.2f} times the floor", flush=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
