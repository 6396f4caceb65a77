"""Times a whole decoding step through `generate`, beside dense transformers with each of its caches.

    python -m benchmarks.generate --output benchmarks/results/generate.json

The model is four layers of Llama-3.1-8B's shape, with random weights and one index key head. The cache holds
random values, since dense attention would take minutes over the prompt.
"""

import argparse
import gc
import json
import statistics
import time
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache, StaticCache

import msa_dist
from benchmarks.model_slice import LAYERS, random_model

STEPS, UNTIMED = 40, 8  # the first ones compile and record


def filled(model: Any, kind: str, tokens: int) -> Any:
    """A cache of `tokens`, with the shapes that the model gives it."""
    cache = DynamicCache(config=model.config)
    if kind == "static":
        cache = StaticCache(model.config, max_cache_len=tokens + STEPS + 1)
    model(torch.zeros(1, 1, dtype=torch.long, device=model.device), past_key_values=cache)
    for layer in cache.layers:
        if kind == "static":
            layer.keys.normal_(), layer.values.normal_(), layer.cumulative_length.fill_(tokens)
        else:
            layer.keys, layer.values = (
                x.repeat(1, 1, tokens, 1).normal_() for x in (layer.keys, layer.values)
            )
    return cache


@torch.no_grad()
def step_ms(model: Any, kind: str, tokens: int) -> float:
    marks = []

    def mark(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append(time.perf_counter())
        return scores

    prompt = torch.randint(model.config.vocab_size, (1, tokens + 1), device=model.device)
    options = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompt), "logits_processor": [mark]}
    model.generate(prompt, past_key_values=filled(model, kind, tokens), **options)
    return 1000 * statistics.fmean(end - start for start, end in pairwise(marks[UNTIMED:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32_768, 1_048_576])
    options = parser.parse_args()
    sizes = {"num_hidden_layers": LAYERS, "max_position_embeddings": 2 * max(options.tokens)}
    models = {
        "MSA": msa_dist.convert(random_model(**sizes), index_key_heads=1),
        "dense": random_model(**sizes),
    }
    cases: list[dict[str, Any]] = []
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cases": cases}
    for name, tokens, kind in product(models, options.tokens, ("dynamic", "static")):
        ms = step_ms(models[name].eval(), kind, tokens)
        cases.append({"attention": name, "tokens": tokens, "cache": kind, "ms": ms})
        print(cases[-1], flush=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        gc.collect()


if __name__ == "__main__":
    main()
