"""Trains a two-layer model from scratch to look up facts that a sliding window cannot reach.

python -m benchmarks.retrieval --output benchmarks/results/retrieval.json

A sequence lists facts, each a value and then its key, and after a gap asks for every key's value. The first
layer has to move each value onto its key and the second has to fetch it, so with IndexShare the lookup is
done by the layer that has no indexer. Four variants train side by side on the same batches.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist import Selection
from msa_dist.evaluate.window import window_indices
from msa_dist.nn import MSACall, MSAConfig, MSAttention, Rope

PATTERNS = {"dense": "DD", "msa": "FF", "index_share": "FS", "window": "FS"}
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, ROTATED = 128, 2, 1, 64, 16
VALUES = 64
FILLER = VALUES
# Dense warm-up on short sequences, then sparse training: (share of the run at its end, length, dense).
# A length of None is the full one.
CURRICULUM = ((0.25, 16, True), (0.35, 64, True), (0.45, 256, True), (0.5, None, True), (1.0, None, False))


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
        self._calls: dict[torch.Size, dict[str, Any]] = {}

    def _call_options(self, tokens: Tensor) -> dict[str, Any]:
        if tokens.shape not in self._calls:
            rows, length = tokens.shape
            positions = torch.arange(length, device=tokens.device).expand(rows, -1)
            cu_seqlens = torch.arange(rows + 1) * length
            options = {"rope": Rope.at(positions, ROTATED, 100.0, torch.float32), "cu_seqlens": cu_seqlens}
            if self.variant == "window":
                topk, block_size = self.config.topk, self.config.block_size
                indices = window_indices(positions.flatten(), KV_HEADS, topk, block_size)
                window = Selection.from_indices(indices, block_size=block_size, cu_seqlens=cu_seqlens)
                options |= {"selection": window, "index_loss": False}
            self._calls[tokens.shape] = options
        return self._calls[tokens.shape]

    def forward(self, tokens: Tensor, *, dense: bool = False) -> tuple[Tensor, Tensor | None]:
        """The logits at the questions, and the index loss. The window is never dense."""
        call = MSACall(self.config, dense=dense and self.variant != "window", **self._call_options(tokens))
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            hidden = self.embedding(tokens)
            for layer in self.layers:
                hidden = hidden + layer(F.rms_norm(hidden, (HIDDEN,)), call)
            logits = self.head(F.rms_norm(hidden[:, -(tokens.shape[1] // 4) :], (HIDDEN,)))
        return logits.float(), call.finish()


def accuracy(logits: Tensor, answers: Tensor) -> float:
    return (logits.argmax(-1) == answers).float().mean().item()


def train(variant: str, options: argparse.Namespace, deadline: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    model = Model(variant, options).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, (0.9, 0.95), weight_decay=0.0, fused=True)
    generator = torch.Generator(options.device)

    def run_batch(length: int, dense: bool) -> tuple[Tensor, Tensor, Tensor]:
        tokens, answers = sample(options.tokens // length, length, model.keys, generator)
        logits, kl = model(tokens, dense=dense)
        loss = F.cross_entropy(logits.flatten(0, 1), answers.flatten())
        return (loss if kl is None else loss + kl), logits, answers

    # Compiles the kernels, so that the time left can be shared out.
    for _, length, dense in CURRICULUM:
        run_batch(length or options.length, dense)[0].backward()
    generator.manual_seed(options.seed)
    started, log, steps, sparse_steps = time.time(), [], 0, 0
    seconds = max(deadline - started, 1.0)
    while (done := max(steps / options.steps, (time.time() - started) / seconds)) < 1:
        length, dense = next(stage[1:] for stage in CURRICULUM if done < stage[0])
        length = length or options.length
        dense = variant == "dense" or (dense and variant != "window")
        optimizer.param_groups[0]["lr"] = options.lr * min((steps + 1) / 10, 1, 4 * (1 - done))
        optimizer.zero_grad()
        loss, logits, answers = run_batch(length, dense)
        loss.backward()
        optimizer.step()
        steps, sparse_steps = steps + 1, sparse_steps + (not dense)
        if steps % options.log_every == 0:
            log.append(
                {"step": steps, "length": length, "dense": dense, "accuracy": accuracy(logits, answers)}
            )
            print(f"{variant} {time.time() - started:.0f} s {log[-1]}", flush=True)

    generator.manual_seed(options.seed + 1)
    with torch.no_grad():
        tests = [accuracy(*run_batch(options.length, dense=False)[1:]) for _ in range(options.test_batches)]
    return {
        "accuracy": sum(tests) / len(tests),
        "questions": options.test_batches * options.tokens // 4,
        "steps": steps,
        "sparse_steps": sparse_steps,
        "seconds": time.time() - started,
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "cpu",
        "log": log,
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--variants", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    parser.add_argument("--length", type=int, default=1024, help="a power of two")
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--topk", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16384, help="in a step")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seconds", type=float, default=80, help="the curriculum speeds up to end by then")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=40)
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
    deadline = time.time() + options.seconds
    report = {"options": vars(options) | {"output": None}, "chance": 1 / VALUES, "variants": {}}
    with ProcessPoolExecutor(len(options.variants), get_context("spawn")) as pool:
        runs = {pool.submit(train, variant, options, deadline): variant for variant in options.variants}
        for run in as_completed(runs):
            result = report["variants"][runs[run]] = run.result()
            print(runs[run], {name: value for name, value in result.items() if name != "log"}, flush=True)
            if options.output:
                options.output.parent.mkdir(parents=True, exist_ok=True)
                options.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
