"""Holds `vllm serve` against msa_dist on an export, or times it beside the dense model.

    python -m benchmarks.serving agreement EXPORT --output FILE [--dtype DTYPE] [EVAL] [-- VLLM OPTIONS]
    python -m benchmarks.serving speed --output FILE [-- VLLM OPTIONS]

`agreement` takes `msa-dist eval`'s options for the text, and runs the export with its stored settings. It
sends one batch of prompts that each hide a pass key, which the server must decode. `speed` has Qwen3-8B's
shape and random weights, whose selections share fewer blocks than trained ones.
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
KEY_HEADS = {"dense": 0, "one index key head": 1, "eight index key heads": 8}
TOKENS, NEW_TOKENS, ROUNDS = 131_072, 256, 3


def likeliest_of(ranked: dict[str, Any]) -> int:
    return int(min(ranked, key=lambda token: ranked[token]["rank"]))


@torch.no_grad()
def agreement(arguments: list[str], server_options: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    own, arguments = parser.parse_known_args(arguments)
    options = parse_options(EvalOptions, "eval", "", arguments)
    setup = Setup(options)
    (case,) = task_cases(setup, TaskOptions(["passkey"], trials=options.sequences), "serving")
    prompts, keys = [], []
    for prompt in case.prompts:
        (places,) = (prompt["labels"] != IGNORED_LABEL).nonzero().T
        prompts.append(prompt["input_ids"][: places[0]].tolist())
        keys.append(prompt["input_ids"][places].tolist())
    longest = f"--max-model-len={setup.seq_len + NEW_TOKENS}"
    with served(Path(options.model), longest, f"--dtype={own.dtype}", *server_options) as complete:
        choices = complete(prompts, max_tokens=NEW_TOKENS, prompt_logprobs=1)
    texts = [prompt + choice["token_ids"] for prompt, choice in zip(prompts, choices, strict=True)]
    theirs = [
        torch.tensor([likeliest_of(x) for x in choice["prompt_logprobs"][1:]] + choice["token_ids"])
        for choice in choices
    ]
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, own.dtype)
    model = msa_dist.from_pretrained(options.model, dtype=dtype).to(device)

    def logits(text: list[int], **keywords: Any) -> Tensor:
        return model(torch.tensor([text], device=model.device), use_cache=False, **keywords).logits[0, :-1]

    def same(tokens: list[Tensor], **keywords: Any) -> dict[str, float]:
        """The share of `tokens` that are our likeliest. In bf16, logits often tie."""
        tied, equal = [], []
        for text, others in zip(texts, tokens, strict=True):
            ours, others = logits(text, **keywords), others.to(model.device)
            tied.append((ours.gather(1, others[:, None])[:, 0] == ours.amax(1)).float())
            equal.append((ours.argmax(1) == others).float())
        shares = {"all": tied, "decoded": [x[-NEW_TOKENS:] for x in tied], "without ties": equal}
        return {name: torch.cat(rows).mean().item() for name, rows in shares.items()}

    found = {
        "ours": [
            logits(x + key)[-len(key) :].argmax(1).tolist() == key
            for x, key in zip(prompts, keys, strict=True)
        ],
        "vllm": [x["token_ids"][: len(key)] == key for x, key in zip(choices, keys, strict=True)],
    }
    shares = {"dense": same(theirs, dense=True), "default selection": same(theirs)}
    reconfigure(model, index_fp8=False)  # as the plugin selects
    shares["bf16 selection"], ours = same(theirs), [logits(text).argmax(1) for text in texts]
    backend = "triton" if device == "cuda" else "torch"
    model = msa_dist.from_pretrained(options.model, dtype=dtype, backend=backend).to(device)
    reconfigure(model, index_fp8=False)
    shares |= {"triton backend": same(theirs), "between our own backends": same(ours)}
    return {"dtype": own.dtype, "tokens": list(map(len, prompts)), "same_token": shares, "found": found}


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
    for name, key_heads in KEY_HEADS.items():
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
