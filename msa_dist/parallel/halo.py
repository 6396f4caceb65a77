"""The keys of a windowed layer: an all-gather in which a rank gets only the blocks that its windows reach.

They go straight from their owner, under every strategy. Along a ring they would pass through ranks that do
not want them, and cost nearly as much as a dense layer's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_dist.kernels.geometry import Placement, upload
from msa_dist.parallel.allgather import AllGather
from msa_dist.parallel.peers import Arriving, Message, Peers, Transfer
from msa_dist.parallel.shards import Shards


def _wanted_blocks(shards: Shards, window: int) -> Tensor:
    """Bool `[ranks, blocks]`: other ranks' blocks that a rank reads. A short block has no such reader."""
    documents = shards.documents
    held = shards.owner == torch.arange(shards.degree, device="cpu")[:, None]
    held_so_far = held.cumsum(1)
    return (held_so_far[:, documents.block_of(documents.last_reader(window))] > held_so_far) & ~held


def _messages(rows: Tensor, counts: list[int]) -> list[Message]:
    return list(enumerate(rows.split(counts)))


class Halo(AllGather):
    """A `KeySource` for a window. A head's buffer has this rank's shard, then received blocks by owner."""

    def __init__(self, peers: Peers, shards: Shards, queries: Placement, kv_heads: int, window: int) -> None:
        wanted, size = _wanted_blocks(shards, window), shards.documents.block_size
        reader, sent = (wanted & (shards.owner == peers.rank)).nonzero().unbind(1)
        received = wanted[peers.rank].nonzero().flatten()
        owner, by_owner = shards.owner[received].sort(stable=True)
        self._sent, self._received = (
            (ranks.bincount(minlength=peers.size) * size).tolist() for ranks in (reader, owner)
        )
        offsets = torch.arange(size, device=queries.device)
        self._sent_rows = (upload(shards.start[sent], queries.device)[:, None] + offsets).flatten()
        self._own_rows = shards.rows

        start = queries.start.clone()
        start[received[by_owner]] = shards.rows + size * torch.arange(len(received), device="cpu")
        rows = shards.rows + size * len(received)
        super().__init__(peers, Placement(shards.documents, start, rows, queries.device), kv_heads)
        self.block_part = (start < 0).long()  # a part that never comes

    def _gather(self, kv: Sequence[Tensor], head: int, buffers: Tensor) -> Transfer:
        own, halo = buffers[head % 2].tensor_split([self._own_rows])
        torch.stack([tensor[:, head] for tensor in kv], dim=1, out=own)
        return self._peers.exchange(
            _messages(own.index_select(0, self._sent_rows), self._sent), _messages(halo, self._received)
        )

    def _scatter(self, whole: Tensor) -> Arriving:
        own, halo = whole.tensor_split([self._own_rows])
        returned = whole.new_empty(len(self._sent_rows), *whole.shape[1:])
        transfer = self._peers.exchange(_messages(halo, self._received), _messages(returned, self._sent))
        return Arriving(own, Transfer([transfer], None, lambda: own.index_add_(0, self._sent_rows, returned)))
