"""Trains a two-layer model from scratch to look up facts that a sliding window cannot reach.

python -m benchmarks.retrieval --output benchmarks/results/retrieval.json

A sequence lists facts, each a value and then its key, and after a gap asks for every key's value. The first
layer has to move each value onto its key and the second has to fetch it, so with IndexShare the lookup is
done by the layer that has no indexer. Four variants train side by side from the same weights: a dense
warm-up on ever longer sequences, then a fixed number of steps at the full length with their own attention.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist import Selection
from msa_dist.evaluate.runner import window_indices
from msa_dist.nn import MSACall, MSAConfig, MSAttention, Rope

PATTERNS = {"dense": "DD", "msa": "FF", "index_share": "FS", "window": "FS"}
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, ROTATED = 128, 2, 1, 64, 16
VALUES = 64
FILLER = VALUES
# The warm-up starts at this length, and doubles it whenever the running accuracy passes `MASTERED`.
FIRST_LENGTH, MASTERED = 16, 0.95


def sample(rows: int, length: int, keys: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens `[rows, length]`, and the answers to the questions that fill the last quarter.

    Sixteenths of a row: one of filler, eight of facts, three of filler, four of questions.
    """
    draw = {"generator": generator, "device": generator.device}
    facts, start = length // 4, length // 16
    key = FILLER + 1 + torch.rand(rows, keys, **draw).argsort()[:, :facts]
    value = torch.randint(VALUES, (rows, facts), **draw)
    asked = torch.rand(rows, facts, **draw).argsort()
    tokens = key.new_full((rows, length), FILLER)
    tokens[:, start : start + 2 * facts] = torch.stack([value, key], dim=-1).flatten(1)
    tokens[:, -facts:] = key.gather(1, asked)
    return tokens, value.gather(1, asked)


class Model(nn.Module):
    """Attention layers alone, with no MLP."""

    def __init__(self, variant: str, options: argparse.Namespace) -> None:
        super().__init__()
        self.variant, self.keys = variant, options.length // 4
        self.config = MSAConfig(PATTERNS[variant], topk=options.topk, block_size=options.block_size)
        self.embedding = nn.Embedding(FILLER + 1 + self.keys, HIDDEN)
        self.head = nn.Linear(HIDDEN, VALUES)
        self.layers = nn.ModuleList()
        for layer in range(len(self.config.pattern)):
            torch.manual_seed(options.seed + 1 + layer)  # the same backbone whatever the indexers draw
            self.layers.append(
                MSAttention(self.config, layer, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, bias=True, qk_norm=True)
            )
        nn.init.normal_(self.embedding.weight, std=0.1, generator=torch.manual_seed(options.seed))
        self._calls: dict[tuple[torch.Size, bool], dict[str, Any]] = {}

    def _call_options(self, tokens: Tensor, dense: bool) -> dict[str, Any]:
        if (tokens.shape, dense) not in self._calls:
            rows, length = tokens.shape
            positions = torch.arange(length, device=tokens.device).expand(rows, -1)
            cu_seqlens = torch.arange(rows + 1) * length
            options = {"rope": Rope.at(positions, ROTATED, 100.0, torch.float32), "cu_seqlens": cu_seqlens}
            if self.variant == "window" and not dense:
                topk, block_size = self.config.topk, self.config.block_size
                indices = window_indices(positions.flatten(), KV_HEADS, topk, block_size)
                window = Selection.from_indices(indices, block_size=block_size, cu_seqlens=cu_seqlens)
                options |= {"selection": window, "index_loss": False}
            self._calls[tokens.shape, dense] = options
        return self._calls[tokens.shape, dense]

    def forward(self, tokens: Tensor, *, dense: bool = False) -> tuple[Tensor, Tensor | None]:
        """The logits at the questions, and the index loss."""
        call = MSACall(self.config, dense=dense, **self._call_options(tokens, dense))
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            hidden = self.embedding(tokens)
            for layer in self.layers:
                hidden = hidden + layer(F.rms_norm(hidden, (HIDDEN,)), call)
            logits = self.head(F.rms_norm(hidden[:, -(tokens.shape[1] // 4) :], (HIDDEN,)))
        return logits.float(), call.finish()


def accuracy(logits: Tensor, answers: Tensor) -> float:
    return (logits.argmax(-1) == answers).float().mean().item()


def train(variant: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    model = Model(variant, options).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, (0.9, 0.95), weight_decay=0.0, fused=True)
    generator = torch.Generator(options.device).manual_seed(options.seed)
    started, steps = time.time(), count(1)

    def run_batch(length: int, dense: bool) -> tuple[Tensor, Tensor, Tensor]:
        tokens, answers = sample(options.tokens // length, length, model.keys, generator)
        logits, kl = model(tokens, dense=dense)
        loss = F.cross_entropy(logits.flatten(0, 1), answers.flatten())
        return (loss if kl is None else loss + kl), logits, answers

    def learn(length: int, dense: bool, rate: float = 1.0) -> float:
        step = next(steps)
        optimizer.param_groups[0]["lr"] = options.lr * min(step / 20, rate)
        optimizer.zero_grad()
        loss, logits, answers = run_batch(length, dense)
        loss.backward()
        optimizer.step()
        right = accuracy(logits, answers)
        if step % options.log_every == 0:
            print(
                f"{variant} step {step}, {time.time() - started:.0f} s: {right:.3f} at {length}", flush=True
            )
        return right

    length, running, warmup_steps = FIRST_LENGTH, 0.0, 0
    while length <= options.length and warmup_steps < options.max_warmup_steps:
        running, warmup_steps = 0.8 * running + 0.2 * learn(length, dense=True), warmup_steps + 1
        if running > MASTERED:
            length, running = 2 * length, 0.0
    for step in range(options.steps):
        learn(options.length, dense=False, rate=1 - step / options.steps)

    generator.manual_seed(options.seed + 1)
    with torch.no_grad():
        tests = [accuracy(*run_batch(options.length, dense=False)[1:]) for _ in range(options.test_batches)]
    return {
        "accuracy": sum(tests) / len(tests),
        "questions": options.test_batches * options.tokens // 4,
        "warmup_steps": warmup_steps,
        "seconds": time.time() - started,
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "cpu",
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--variants", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    parser.add_argument("--length", type=int, default=1024, help="a power of two")
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--topk", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16384, help="in a step")
    parser.add_argument("--max-warmup-steps", type=int, default=1500)
    parser.add_argument("--steps", type=int, default=400, help="after the warm-up")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=100)
    parser.add_argument("--test-batches", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a JSON file")
    options = parser.parse_args()
    # In each layer the window reaches topk - 2 blocks behind a token's own.
    reach = 2 * (options.topk - 2) * options.block_size
    if options.length // 16 < options.block_size or 3 * options.length // 16 < reach:
        parser.error("the window would reach some facts: raise --length")
    return options


def main() -> None:
    options = parse_options()
    report = {"options": vars(options) | {"output": None}, "chance": 1 / VALUES, "variants": {}}
    with ProcessPoolExecutor(len(options.variants), get_context("spawn")) as pool:
        runs = {pool.submit(train, variant, options): variant for variant in options.variants}
        for run in as_completed(runs):
            report["variants"][runs[run]] = run.result()
            print(runs[run], run.result(), flush=True)
            if options.output:
                options.output.parent.mkdir(parents=True, exist_ok=True)
                options.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
