"""Times each context-parallel rank's step in turn on one GPU, beside the same work unsharded.

    python -m benchmarks.rank_balance --output benchmarks/results/ranks.json

A step is selecting, planning, forward and backward with `kl_weight`, at MiniMax-M3's heads in bf16, through
the public op. Only the transport is a stand-in: it fills what a rank would receive with standard normal
values, as the inputs are, and the time for that is left out. Times are sums of kernels' own times, so gaps
in which the GPU waits for the host do not count. With `--dense` the layer has no indexer.
"""

import argparse
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from benchmarks.clocks import KernelClock
from msa_dist import ContextParallel, Selection, msa_attention, select_blocks
from msa_dist.kernels.backend import Heads
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.peers import Message, Peers, Transfer

HEADS = Heads(query=64, kv=4, index_heads=4)
NODE_SIZE = 8
PHASES = ("select", "forward", "backward")  # planning is part of the forward


def long_tailed(tokens: int, seed: int = 0) -> list[int]:
    """`cu_seqlens` of log-normal lengths, with a median of 1/256 of the sequence and none above half."""
    rng, lengths = random.Random(seed), [0]
    while (left := tokens - sum(lengths)) > 0:
        lengths.append(min(1 + int(rng.lognormvariate(0, 2) * tokens / 256), tokens // 2, left))
    return list(accumulate(lengths))


@dataclass(frozen=True)
class StandInPeers(Peers):
    """Plays the other ranks. The ring's bitmaps are their real ones, once every rank has had a turn."""

    noise: Tensor
    bitmaps: dict[int, Tensor]
    clock: KernelClock

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        label = self.clock.label
        self.clock.switch("transport")
        for _, buffer in receives:
            buffer.view(-1).copy_(self.noise[: buffer.numel()])
        self.clock.switch(label)
        return Transfer((), (sends, receives))

    def all_gather(self, whole: Tensor, local: Tensor) -> Transfer:
        if local.dtype != torch.uint8:
            return self.exchange([], [(0, whole)])
        self.bitmaps[self.rank] = local
        torch.cat([self.bitmaps.get(rank, local) for rank in range(self.size)], out=whole)
        return Transfer((), None)

    def reduce_scatter(self, local: Tensor, whole: Tensor) -> Transfer:
        return self.exchange([], [(0, local)])

    def gather_bytes(self, message: bytes) -> list[bytes]:
        return [message] * self.size


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device("cuda")
        self.clock = KernelClock()
        self.noise = self.normal(2 * HEADS.kv * options.tokens * options.dim)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def inputs(self, rows: int, heads: Heads) -> list[Tensor]:
        """q, k, v, index_q, index_k, and the output's gradient."""
        counts = heads.query, heads.kv, heads.kv, heads.index_heads, 1, heads.query
        return [self.normal(rows, count, self.options.dim) for count in counts]

    def select(self, tensors: list[Tensor], **where: Any) -> Selection | None:
        return None if self.options.dense else select_blocks(*tensors[3:5], topk=self.options.topk, **where)

    def step(self, tensors: list[Tensor], turn: int, **where: Any) -> None:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:5]]
        self.clock.switch((turn, "select"))
        selection = self.select(inputs, **where)
        self.clock.switch((turn, "forward"))
        if selection is None:
            out, _ = msa_attention(*inputs[:3], None, None, dense=True, **where)
        else:
            out, _ = msa_attention(*inputs, selection=selection, kl_weight=1.0)
        self.clock.switch((turn, "backward"))
        torch.autograd.grad(out, inputs, tensors[5], allow_unused=selection is None)

    def turns(self, tensors: list[Tensor], wheres: list[dict[str, Any]]) -> list[dict[str, float]]:
        self.step(tensors, 0, **wheres[0])  # warms the GPU up
        # In a new order each round, or a rank would meet the same phase of the clock's swing every time.
        rounds, rng = self.options.rounds, random.Random(0)
        order = [turn for _ in range(rounds) for turn in rng.sample(range(len(wheres)), len(wheres))]
        with self.clock.measure() as times:
            for turn in order:
                self.step(tensors, turn, **wheres[turn])
        return [
            {phase: sum(times[turn, phase].values()) / rounds for phase in PHASES}
            for turn in range(len(wheres))
        ]

    def unsharded(self, cu_seqlens: list[int]) -> dict[str, float]:
        tensors = self.inputs(cu_seqlens[-1], Heads(*(count // HEADS.kv for count in HEADS)))
        runs = self.turns(
            tensors, [{"cu_seqlens": cu_seqlens, "block_size": self.options.block_size}] * HEADS.kv
        )
        return {phase: sum(run[phase] for run in runs) for phase in PHASES}

    def sharded(self, cu_seqlens: list[int], degree: int, strategy: str) -> list[dict[str, float]]:
        bitmaps: dict[int, Tensor] = {}
        layouts = []
        for rank in range(degree):
            peers = StandInPeers(None, degree, range(degree), rank, self.noise, bitmaps, self.clock)
            cp = ContextParallel(peers, strategy=strategy, node_size=NODE_SIZE)
            layouts.append(cp.layout(cu_seqlens, self.options.block_size))
        tensors = self.inputs(layouts[0].local_tokens, HEADS)
        if strategy == "ring":  # a first turn, in which each rank leaves its bitmap
            for layout in layouts:
                selection = self.select(tensors, layout=layout)
                layout.route(
                    LayerShape(HEADS, self.options.dim), selection and selection.indices, self.device
                )
        return self.turns(tensors, [{"layout": layout} for layout in layouts])


def show(phases: dict[str, float]) -> str:
    return f"{sum(phases.values()):.0f} ms ({', '.join(f'{name} {ms:.0f}' for name, ms in phases.items())})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=1 << 20)
    parser.add_argument("--degrees", type=int, nargs="+", default=[8, 32])
    parser.add_argument(
        "--strategies", nargs="+", default=["allgather", "ring"], choices=["allgather", "ring"]
    )
    parser.add_argument("--rounds", type=int, default=3, help="at its power limit a GPU's clock swings")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--topk", type=int, default=16)
    parser.add_argument("--dense", action="store_true")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    bench = Bench(options)

    runs: list[dict[str, Any]] = []
    report = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        **{
            name: getattr(options, name)
            for name in ("tokens", "rounds", "dim", "block_size", "topk", "dense")
        },
        "heads": HEADS,
        "runs": runs,
    }
    packings = {"one document": [0, options.tokens], "long-tailed mix": long_tailed(options.tokens)}
    for packing, cu_seqlens in packings.items():
        whole = bench.unsharded(cu_seqlens)
        print(f"{packing} ({len(cu_seqlens) - 1}), unsharded: {show(whole)}", flush=True)
        for degree in options.degrees:
            for strategy in options.strategies:
                ranks = bench.sharded(cu_seqlens, degree, strategy)
                times = [sum(rank.values()) for rank in ranks]
                total = {phase: sum(rank[phase] for rank in ranks) for phase in PHASES}
                overhead, imbalance = sum(times) / sum(whole.values()), max(times) / mean(times)
                print(f"  CP {degree} {strategy}: total {show(total)} = {overhead:.3f}x unsharded")
                print(f"    slowest rank {max(times):.1f} ms = {imbalance:.3f}x the mean", flush=True)
                names = {"packing": packing, "degree": degree, "strategy": strategy}
                runs.append(names | {"unsharded_ms": whole, "total_ms": total, "rank_ms": times})
                options.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
