"""Holds `vllm serve` against msa_dist on an export, or times it beside the dense model.

    python -m benchmarks.serving agreement EXPORT --output FILE [EVAL OPTIONS] [-- VLLM OPTIONS]
    python -m benchmarks.serving speed --output FILE [-- VLLM OPTIONS]

`agreement` sends one batch of prompts that each hide a pass key. `speed` has Qwen3-8B's shape and random
weights, whose selections share fewer blocks than trained ones.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3Config

import msa_dist
from benchmarks.vllm_server import served
from msa_dist.evaluate.options import EvalOptions, TaskOptions, parse_options
from msa_dist.evaluate.retrieval import task_cases
from msa_dist.evaluate.setup import Setup
from msa_dist.nn import MSAConfig, reconfigure
from msa_dist.parallel.layout import IGNORED_LABEL

QWEN3_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288, "head_dim": 128}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "architectures": ["Qwen3ForCausalLM"]}
TOKENS, NEW_TOKENS, ROUNDS = 131_072, 256, 3


@torch.no_grad()
def agreement(arguments: list[str], server_options: list[str]) -> dict[str, Any]:
    options = parse_options(EvalOptions, "eval", "", arguments)
    setup = Setup(options)
    (case,) = task_cases(setup, TaskOptions(["passkey"], trials=options.sequences), "serving")
    prompts = list(case.prompts)
    ids, labels = (torch.stack([x[name].flatten() for x in prompts]) for name in ("input_ids", "labels"))
    with served(Path(options.model), f"--max-model-len={ids.shape[1] + 1}", *server_options) as complete:
        choices = complete(ids.tolist(), max_tokens=1, prompt_logprobs=1)
    ranked = (choice["prompt_logprobs"][1:] for choice in choices)
    theirs = torch.tensor([[int(min(x, key=lambda token: x[token]["rank"])) for x in row] for row in ranked])
    model = setup.start().model

    def likeliest(tokens: Tensor, **keywords: Any) -> tuple[Tensor, float]:
        """Ours, and the share of `tokens` that are as likely. In bf16, logits often tie."""
        ours, same = [], []
        for prompt, others in zip(ids.to(model.device), tokens.to(model.device), strict=True):
            logits = model(prompt[None], use_cache=False, **keywords).logits[0, :-1]
            best = logits.max(1)
            ours.append(best.indices)
            same.append(logits.gather(1, others[:, None])[:, 0] == best.values)
            del logits
        return torch.stack(ours).cpu(), torch.stack(same).float().mean().item()

    def found(tokens: Tensor) -> list[bool]:
        return ((tokens == labels[:, 1:]) | (labels[:, 1:] == IGNORED_LABEL)).all(1).tolist()

    same = {"dense": likeliest(theirs, dense=True)[1], "default selection": likeliest(theirs)[1]}
    reconfigure(model, index_fp8=False)  # as vLLM selects
    ours, same["bf16 selection"] = likeliest(theirs)
    same["bf16 selection, without ties"] = (ours == theirs).float().mean().item()
    device, backend = model.device, "triton" if model.device.type == "cuda" else "torch"
    model = msa_dist.from_pretrained(options.model, dtype=model.dtype, backend=backend).to(device)
    reconfigure(model, index_fp8=False)
    same["between our own backends"] = likeliest(ours)[1]
    return {
        "tokens": list(ids.shape),
        "same_token": same,
        "found": {"ours": found(ours), "vllm": found(theirs)},
    }


def timed(complete: Callable[..., Any]) -> dict[str, float]:
    """Sends a new prompt three times. The last two find it in the prefix cache, and differ in decoding."""
    prompt, marks = torch.randint(100_000, (TOKENS,)).tolist(), [time.perf_counter()]
    for new_tokens in (1, 1, NEW_TOKENS + 1):
        complete([prompt], max_tokens=new_tokens)
        marks.append(time.perf_counter())
    first, cached, decoded = (end - start for start, end in pairwise(marks))
    return {"first_token_s": first, "tokens_per_s": NEW_TOKENS / (decoded - cached)}


def speed(arguments: list[str], server_options: list[str]) -> dict[str, Any]:
    results = {}
    for name, key_heads in (("dense", 0), ("one index key head", 1), ("eight index key heads", 8)):
        config = Qwen3Config(**QWEN3_8B, max_position_embeddings=TOKENS + NEW_TOKENS + 1, dtype="bfloat16")
        if key_heads:
            config.msa = MSAConfig("F" * config.num_hidden_layers, index_key_heads=key_heads).to_stored()
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            options = "--load-format=dummy", "--skip-tokenizer-init", *server_options
            with served(Path(folder), *options) as complete:
                timed(complete)  # tunes the kernels
                rounds = [timed(complete) for _ in range(ROUNDS)]
        results[name] = {key: statistics.median(x[key] for x in rounds) for key in rounds[0]}
        print(name, results[name], flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["agreement", "speed"])
    parser.add_argument("--output", type=Path, required=True)
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, arguments = parser.parse_known_args(sys.argv[1:end])
    results = {"agreement": agreement, "speed": speed}[options.part](arguments, sys.argv[end + 1 :])
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    results = {"device": device, **{name: version(name) for name in ("vllm", "torch")}, **results}
    print(results)
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
