"""Counts the bytes that the ring hands to the transport, beside the least that a ring could send.

torchrun --nproc-per-node 8 -m benchmarks.ring_bytes
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist import ContextParallel, Layout, Selection, msa_attention, select_blocks
from msa_dist.parallel.peers import Message, Peers, Transfer

HEADS, DIM = 4, 16
# Shares of the sequence at which the unequal documents end. None is the edge of one of 8 shards.
DOCUMENT_ENDS = (0.03, 0.34, 0.36, 0.45, 0.46, 0.70, 0.79, 0.795, 0.93, 1.0)


@dataclass(frozen=True)
class CountingPeers(Peers):
    """Sends everything point to point, and logs each batch as `(sends, receives)` of `(rank, bytes)`."""

    log: list[tuple[list[tuple[int, int]], ...]] = field(default_factory=list)
    _native = False

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        self.log.append(
            tuple([(self.members[peer], x.nbytes) for peer, x in side] for side in (sends, receives))
        )
        return super().exchange(sends, receives)

    def take_total(self) -> int:
        """The bytes that all ranks have sent since the last call."""
        total = torch.tensor(sum(size for sends, _ in self.log for _, size in sends))
        self.log.clear()
        dist.all_reduce(total, group=self.group)
        return int(total)


def least_token_hops(indices: Tensor, rank_of: Tensor, cu_seqlens: Sequence[int], block_size: int) -> int:
    """In a ring, a block of one head must at least go as far as the last rank that reads it.

    `indices` and `rank_of` cover the whole sequence, with one index head for each KV head.
    """
    degree, hops = int(rank_of.max()) + 1, 0
    for start, end in pairwise(cu_seqlens):
        for block, first in enumerate(range(start, end, block_size)):
            reads = (indices[first:end] == block).any(dim=2)
            distance = (rank_of[first:end] - rank_of[first]) % degree
            hops += int((reads * distance[:, None]).amax(dim=0).sum()) * min(block_size, end - first)
    return hops


def index_inputs(tokens: int, concentrated: bool, block_size: int) -> tuple[Tensor, Tensor]:
    """Random vectors select diffusely. When concentrated, all take block 0, and runs of 8 blocks agree."""
    generator = torch.Generator().manual_seed(0)
    index_q, index_k = (torch.randn(tokens, heads, DIM, generator=generator) for heads in (HEADS, 1))
    if concentrated:
        run = 8 * block_size
        index_q = index_q[torch.arange(tokens) // run * run] + 0.05 * index_q
        index_q[..., 0], index_k[..., 0] = 1, 0
        index_k[0, :, 0] = 100
    return index_q, index_k


def count(layout: Layout, indices: Tensor) -> dict[str, int]:
    """Bytes of all ranks in bf16. The sent ones include the exchanged bitmaps and the agreement check."""
    peers, degree = layout.cp.peers, layout.cp.degree
    assert isinstance(peers, CountingPeers)
    rank_of = layout.unshard(torch.full((layout.local_tokens,), layout.cp.rank))
    selection = Selection.from_indices(layout.shard(indices), layout=layout)
    q, k, v = torch.randn(3, layout.local_tokens, HEADS, DIM, dtype=torch.bfloat16, requires_grad=True)
    peers.take_total()
    out, _ = msa_attention(q, k, v, None, None, selection=selection)
    forward = peers.take_total()
    out.sum().backward()
    token_bytes = 2 * DIM * k.element_size()
    least = least_token_hops(indices, rank_of, layout.documents.bounds.tolist(), layout.block_size)
    return {
        "forward": forward,
        "backward": peers.take_total(),
        "least": least * token_bytes,
        "everything": (degree - 1) * layout.total_tokens * HEADS * token_bytes,
    }


def measure(tokens: int, block_size: int, topk: int, orders: Sequence[str]) -> dict[str, dict[str, int]]:
    peers = CountingPeers.of(None)
    cp = ContextParallel(peers, strategy="ring", node_size=peers.size)
    unequal = [0, *(int(share * tokens) for share in DOCUMENT_ENDS)]
    cases = {
        "unequal documents, diffuse": (unequal, False),
        "one document, diffuse": ([0, tokens], False),
        "one document, concentrated": ([0, tokens], True),
    }
    results = {}
    for name, (cu_seqlens, concentrated) in cases.items():
        layout = cp.layout(cu_seqlens, block_size)
        index_q, index_k = map(layout.shard, index_inputs(tokens, concentrated, block_size))
        indices = layout.unshard(select_blocks(index_q, index_k, topk=topk, layout=layout).indices)
        for order in orders:
            results[f"{name} | {order}"] = count(cp.layout(cu_seqlens, block_size, order), indices)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--topk", type=int, default=16)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    results = measure(options.tokens, options.block_size, options.topk, ("contiguous", "balanced"))
    if dist.get_rank() == 0:
        print("| case | order | forward, MiB | least | everything | sent / least | with backward |")
        print("|---" * 7 + "|")
        for name, row in results.items():
            sizes = " | ".join(f"{row[column] / 2**20:.2f}" for column in ("forward", "least", "everything"))
            # A ring's backward sends K and V again, and their gradients at twice the width.
            step = (row["forward"] + row["backward"]) / (4 * row["least"])
            print(f"| {name} | {sizes} | {row['forward'] / row['least']:.4f} | {step:.4f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
