"""A simulation: one context-parallel rank of the 8B model at a million tokens, played on one GPU.

    python -m benchmarks.simulated_rank --output benchmarks/results/simulated_rank.json

Each transfer occupies a stream of its own for as long as the planner's link model says, and delivers this
rank's own data in place of the others'. The step is timed with those links, and with links that take no time.
ZeRO's transfers, latency, and the share of the GPU that NCCL's kernels take are left out.
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.clocks import elapsed_ms
from benchmarks.model_slice import random_model
from msa_dist import ContextParallel, convert
from msa_dist.nn import fuse_layers, recompute_layers
from msa_dist.parallel.cost import Network, Traffic, relayed
from msa_dist.parallel.peers import Message, Peers, Transfer

LAYERS, VOCABULARY = 32, 128_256
BLOCK_SIZE, TOPK = 128, 16
_CYCLES = 20_000_000


class Link:
    """As NCCL does, it starts a transfer after the kernels queued so far, and runs the transfers in turn."""

    def __init__(self) -> None:
        self.network, self.stream = Network(), torch.cuda.Stream()
        self.cycles_per_s = 1000 * _CYCLES / elapsed_ms(lambda: torch.cuda._sleep(_CYCLES))
        self.selections = torch.empty(0)  # what the ranks that trade heads with this one selected

    def send(self, traffic: Traffic, deliver: Callable[[], object], buffers: object) -> Transfer:
        deliver()  # beside the kernels and not on the link, so that it costs both sides the same
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(int(traffic.seconds(self.network) * self.cycles_per_s))
        return Transfer([self.stream.record_event()], buffers)


@dataclass(frozen=True)
class SimulatedPeers(Peers):
    link: Link

    def _direct(self, sends: Sequence[tuple[int, int]]) -> Traffic:
        node = [member // self.link.network.node_size for member in self.members]
        inside = sum(size for peer, size in sends if node[peer] == node[self.rank] and peer != self.rank)
        return Traffic(inside, sum(size for peer, size in sends if node[peer] != node[self.rank]))

    def _collective(self, piece: Tensor) -> Traffic:
        if self._native:
            return relayed(piece.nbytes, self.size, self.link.network.node_size)
        return self._direct([(peer, piece.nbytes) for peer in range(self.size)])

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        raise NotImplementedError("the ring's transfers depend on the other ranks' selections")

    def all_to_all(self, received: Tensor, pieces: Tensor) -> Transfer:
        arriving = self.link.selections if pieces.dtype == torch.int32 else pieces
        traffic = self._direct([(peer, piece.nbytes) for peer, piece in enumerate(pieces)])
        return self.link.send(traffic, lambda: received.copy_(arriving), (received, pieces))

    def all_gather(self, whole: Tensor, local: Tensor) -> Transfer:
        pieces = whole.view(self.size, -1)
        return self.link.send(
            self._collective(local), lambda: pieces.copy_(local.view(1, -1)), (whole, local)
        )

    def reduce_scatter(self, local: Tensor, whole: Tensor) -> Transfer:
        return self.link.send(
            self._collective(local), lambda: local.copy_(whole[: len(local)]), (whole, local)
        )

    def gather_bytes(self, message: bytes) -> list[bytes]:
        self.link.stream.synchronize()
        return [message] * self.size


def diffuse_selection(positions: Tensor) -> Tensor:
    """`[..., 1, TOPK]`: each token's own block, and one from each of equal parts of the earlier ones."""
    own, slot = (positions // BLOCK_SIZE)[..., None, None], torch.arange(TOPK)
    first, end = (own * (slot + step) // (TOPK - 1) for step in (0, 1))
    spread = (first + (torch.rand(first.shape) * (end - first)).long()).minimum(own)
    return spread.where(own >= TOPK, slot.where(slot <= own, -1)).int()


def measure(options: argparse.Namespace) -> dict[str, float]:
    link, degree, tokens = Link(), options.cp, options.tokens
    peers = SimulatedPeers(None, degree, range(degree), 0, link)
    layouts = [
        ContextParallel(replace(peers, rank=rank), head_degree=options.head_degree).layout(
            [0, tokens], BLOCK_SIZE
        )
        for rank in range(options.head_degree)
    ]
    part = options.layers / LAYERS
    model = random_model(num_hidden_layers=options.layers, vocab_size=int(VOCABULARY * part))
    convert(model, index_share="FSSS").train()
    link.selections = diffuse_selection(torch.stack([x.positions for x in layouts])).to(model.device)
    fuse_layers(model)
    batch = layouts[0].shard_batch(
        {"input_ids": torch.randint(model.config.vocab_size, (tokens,), device=model.device)}
    )

    def step() -> None:
        model(**batch, kl_scale=1.0, return_logits=False).loss.backward()
        model.zero_grad()

    times = {}
    for name, keep_gib in {"kept": options.keep_gib * part, "recomputed": 0.0}.items():
        recompute_layers(model, keep_gib=keep_gib)
        step()
        for links, network in {"free": Network(8, math.inf, math.inf), "modelled": Network()}.items():
            link.network = network
            times[f"{name}, {links} links, ms"] = elapsed_ms(step)
        times[f"{name}, share of the free speed"] = (
            times[f"{name}, free links, ms"] / times[f"{name}, modelled links, ms"]
        )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=1 << 20)
    parser.add_argument("--cp", type=int, default=16, help="as in launch/recipes/llama-8b-1m-h100.yaml")
    parser.add_argument("--head-degree", type=int, default=8)
    parser.add_argument("--layers", type=int, default=LAYERS, help="the head and --keep-gib shrink with it")
    parser.add_argument("--keep-gib", type=float, default=17.0, help="enough for attention at the defaults")
    options = parser.parse_args()
    settings = {name: value for name, value in vars(options).items() if name != "output"}
    results = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        **settings,
        **measure(options),
    }
    print(results)
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
