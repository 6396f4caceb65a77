"""Times the forward and backward of four layers of Llama-3.1-8B, beside the floor that their products set.

    python -m benchmarks.model_slice --output benchmarks/results/slice.json

It uses public names only, so it also measures an older release that is first on PYTHONPATH.
"""

import argparse
import gc
import json
from pathlib import Path

import torch
import transformers

import msa_dist
from benchmarks.clocks import elapsed_ms
from msa_dist.nn import is_indexer_parameter, recompute_layers

CONFIG = Path(__file__).parents[1] / "tests/plan/configs/llama-3.1-8b"
LAYERS, VOCABULARY = 4, 16_032  # an eighth of the model's, both
CASES = ((32_768, False), (131_072, True))  # tokens, and whether layers are recomputed
PRODUCT = 16_384, 4_096, 14_336


def product_flops_per_ms() -> float:
    rows, inner, columns = PRODUCT
    x, weight = (torch.randn(n, inner, device="cuda", dtype=torch.bfloat16) for n in (rows, columns))
    return 2 * rows * inner * columns / elapsed_ms(lambda: x @ weight.T, seconds=2)


def measure(tokens: int, recompute: bool) -> dict[str, float]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(CONFIG, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    msa_dist.convert(model, index_share="FSSS").train()
    if recompute:
        recompute_layers(model)
    input_ids = torch.randint(VOCABULARY, (1, tokens), device="cuda")

    def step() -> None:
        model(input_ids, labels=input_ids, kl_scale=1.0, return_logits=False).loss.backward()
        model.zero_grad()

    step()
    torch.cuda.reset_peak_memory_stats()
    ms = elapsed_ms(step, seconds=6)
    peak = torch.cuda.max_memory_allocated() / 2**30
    named = model.named_parameters()
    weights = sum(p.numel() for name, p in named if "embed" not in name and not is_indexer_parameter(name))
    return {"ms": ms, "peak_gib": peak, "floor_ms": 6 * weights * tokens / product_flops_per_ms()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    output, cases = parser.parse_args().output, []
    for tokens, recompute in CASES:
        cases.append({"tokens": tokens, "recompute": recompute, **measure(tokens, recompute)})
        print(cases[-1])
        gc.collect()
        torch.cuda.empty_cache()
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cases": cases}
    output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
