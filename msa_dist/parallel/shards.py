"""Deals the blocks of a packed sequence to ranks: on the host, in integers, so every rank gets the same."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from msa_dist.kernels.geometry import (
    Documents,
    Placement,
    concatenated_ranges,
    current_queue,
    exclusive_cumsum,
)

# More chunks balance better; longer ones keep a short document, and its keys, on few ranks.
CHUNKS_PER_RANK = 32
# Attending to a block costs about as much as scoring this many, at MiniMax-M3's heads and top 16.
_ATTENTION_COST = 340
_TOPK = 16
_DENSE_TOLERANCE = 100  # ranks' dense work may differ by one part in this many


@dataclass(frozen=True, eq=False)
class Shards:
    """Each block's rank, and its place in that rank's shard."""

    documents: Documents
    degree: int
    owner: Tensor  # [blocks]
    start: Tensor  # [blocks]: the block's first row in its owner's shard
    rows: int  # of every shard, with padding
    _placements: dict[Hashable, Placement] = field(default_factory=dict, init=False)
    _merged: dict[int, "Shards"] = field(default_factory=dict, init=False)

    def local(self, rank: int, device: torch.device) -> Placement:
        key = rank, current_queue(device)
        if key not in self._placements:
            start = self.start.masked_fill(self.owner != rank, -1)
            self._placements[key] = Placement(self.documents, start, self.rows, device)
        return self._placements[key]

    def gathered(self, device: torch.device) -> Placement:
        """The placement in all shards, concatenated in rank order."""
        if self.degree == 1:
            return self.local(0, device)
        key = None, current_queue(device)
        if key not in self._placements:
            start = self.owner * self.rows + self.start
            self._placements[key] = Placement(self.documents, start, self.degree * self.rows, device)
        return self._placements[key]

    def merged(self, ranks: int) -> "Shards":
        """The shards that result from concatenating each run of `ranks` shards."""
        if ranks > 1 and ranks not in self._merged:
            owner, start = self.owner // ranks, self.owner % ranks * self.rows + self.start
            self._merged[ranks] = Shards(
                self.documents, self.degree // ranks, owner, start, self.rows * ranks
            )
        return self._merged.get(ranks, self)

    def sum_before(self, per_block: Tensor) -> Tensor:
        return _sum_before(per_block, self.owner, self.degree)


def cut_documents(cu_seqlens: Sequence[int] | Tensor, length: int) -> Tensor:
    """The `cu_seqlens` of the documents' pieces, each cut off after `length` tokens."""
    bounds = torch.as_tensor(cu_seqlens, device="cpu").long()
    counts = (bounds.diff() + length - 1) // length
    places = concatenated_ranges(torch.zeros_like(counts), counts, int(counts.sum()))
    return torch.cat([bounds[:-1].repeat_interleave(counts) + places * length, bounds[-1:]])


def _totals(values: Tensor, group: Tensor, groups: int) -> Tensor:
    return values.new_zeros(groups).index_add_(0, group, values)


def _sum_before(per_block: Tensor, owner: Tensor, degree: int) -> Tensor:
    """For each block, the sum over the earlier blocks of its owner."""
    by_owner = owner.argsort(stable=True)
    before = torch.empty_like(per_block).index_copy_(0, by_owner, exclusive_cumsum(per_block[by_owner]))
    return before - exclusive_cumsum(_totals(per_block, owner, degree))[owner]


def _back_to_back(documents: Documents, degree: int, owner: Tensor) -> Shards:
    length = documents.block_length
    rows = int(_totals(length, owner, degree).max())
    return Shards(documents, degree, owner, _sum_before(length, owner, degree), rows)


def _cut(documents: Documents, pieces: int) -> Tensor:
    """Each block's piece, when the sequence is cut at the block edges nearest to equal lengths."""
    return (documents.block_start + documents.block_length // 2) * pieces // documents.tokens


def contiguous(documents: Documents, degree: int) -> Shards:
    return _back_to_back(documents, degree, _cut(documents, degree))


def balanced(documents: Documents, degree: int) -> Shards:
    """Gives every rank one chunk from each band of cost, so the balance holds for other models' costs too."""
    length, place = documents.block_length, documents.block_place
    chunks = degree * min(CHUNKS_PER_RANK, -(-documents.blocks // degree))
    chunk = _cut(documents, chunks)
    cost = length * (_ATTENTION_COST * (place + 1).clamp(max=_TOPK) + place)
    cost_per_token = _totals(cost, chunk, chunks) // _totals(length, chunk, chunks).clamp(min=1)

    chunk_owner, load = torch.empty_like(cost_per_token), cost.new_zeros(degree)
    for band in cost_per_token.argsort(descending=True, stable=True).view(-1, degree):
        least_loaded_first = load.argsort(stable=True)
        chunk_owner[band] = least_loaded_first
        load[least_loaded_first] += cost_per_token[band]
    owner = _even_out(chunk_owner[chunk], length, degree)
    return _back_to_back(documents, degree, _even_out_dense_work(owner, documents, degree))


def _even_out(owner: Tensor, length: Tensor, degree: int) -> Tensor:
    """Moves blocks until the shards' lengths are within a block of each other, to keep padding small."""
    tokens, lengths = _totals(length, owner, degree).tolist(), length.tolist()
    counts = owner.bincount(minlength=degree).tolist()
    held = [blocks.tolist() for blocks in owner.argsort(stable=True).split(counts)]
    while True:
        fullest, emptiest = tokens.index(max(tokens)), tokens.index(min(tokens))
        block = held[fullest].pop()
        if tokens[fullest] - tokens[emptiest] <= lengths[block]:
            return owner
        held[emptiest].append(block)
        owner[block] = emptiest
        tokens[fullest] -= lengths[block]
        tokens[emptiest] += lengths[block]


def _even_out_dense_work(owner: Tensor, documents: Documents, degree: int) -> Tensor:
    """Swaps blocks that cost a sparse layer's attention the same, until a dense layer's work is even too."""
    length, place, size = documents.block_length, documents.block_place, documents.block_size
    work = length * (2 * size * place + length)
    loads = _totals(work, owner, degree)
    swappable = ((length == size) & (place >= _TOPK - 1)).nonzero().flatten()
    swappable = swappable[work[swappable].argsort(stable=True)]
    while True:
        busiest, idlest = int(loads.argmax()), int(loads.argmin())
        gap = int(loads[busiest] - loads[idlest])
        given, taken = (swappable[owner[swappable] == rank] for rank in (busiest, idlest))
        if gap * _DENSE_TOLERANCE <= loads[idlest] or not len(given) or not len(taken):
            return owner
        taken = taken[torch.searchsorted(work[taken], work[given] - gap // 2).clamp(max=len(taken) - 1)]
        moved, best = (int(x) for x in (work[given] - work[taken]).max(0))
        if moved <= 0 or 2 * moved > gap:
            return owner
        owner[given[best]], owner[taken[best]] = idlest, busiest
        loads[busiest] -= moved
        loads[idlest] += moved


def zigzag_bounds(documents: Documents, degree: int) -> Tensor:
    """Where each document begins in a zigzag shard, then the shard's length."""
    unit = 2 * degree * documents.block_size
    local_lengths = (documents.lengths + unit - 1) // unit * 2 * documents.block_size
    return torch.nn.functional.pad(local_lengths.cumsum(0), (1, 0))


def zigzag(documents: Documents, degree: int) -> Shards:
    """Pads each document and cuts it into `2 * degree` chunks. A rank takes one from either end."""
    bounds = zigzag_bounds(documents, degree)
    chunk_rows = (bounds.diff() // 2)[documents.block_document]
    position = documents.block_place * documents.block_size
    chunk = position // chunk_rows
    start = bounds[documents.block_document] + chunk // degree * chunk_rows + position % chunk_rows
    return Shards(documents, degree, torch.minimum(chunk, 2 * degree - 1 - chunk), start, int(bounds[-1]))


ORDERS = {"balanced": balanced, "contiguous": contiguous, "zigzag": zigzag}
