"""Work lists for attending to every visible block. They follow from the packing, so the host makes them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Keys, Work
from msa_dist.kernels.geometry import concatenated_ranges, exclusive_cumsum, upload
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import Launch, Tasks

# Tasks that are sorted into race-free launches together. More make fuller launches.
_ORDERED_BATCH_TASKS = 1 << 20


class Visits(NamedTuple):
    """For the forward, which keeps a block of queries and walks its keys."""

    blocks: Tensor  # the key blocks at hand, ascending
    table: Tensor  # [query blocks, 5]: first row, length, range of earlier `blocks`, whether its own follows


class DensePlan:
    def __init__(self, work: Work) -> None:
        self.work = work
        queries = work.queries
        documents = queries.documents
        self._rows = queries.order.int()
        self._first_block = torch.arange(documents.blocks, device="cpu") - documents.block_place
        # A block's readers are a range of `_rows`: from its own tokens to the end of its document.
        held_length = documents.block_length * (queries.start >= 0)
        last_block = torch.searchsorted(documents.block_document, documents.block_document, right=True) - 1
        self._held_end = held_length.cumsum(0)
        self._first_reader = exclusive_cumsum(held_length)
        self._reader_end = self._held_end[last_block]

        # A task is a piece of `_rows` against one block. A piece's tasks run together and share its cache.
        self._piece = max(1, min(tuning.TASK_ROWS // work.heads.group, int(documents.lengths.max())))
        self._pieces_per_document = int(documents.lengths.max()) // self._piece + 2
        self._piece_start = torch.arange(0, queries.tokens, self._piece, device="cpu")
        piece_last = (self._piece_start + self._piece).clamp(max=queries.tokens) - 1
        self._piece_first_block = self._first_block[
            torch.searchsorted(self._held_end, self._piece_start, right=True)
        ]
        self._piece_last_block = torch.searchsorted(self._held_end, piece_last, right=True)

    def _blocks(self, part: int | None) -> Tensor:
        if part is None:
            return torch.arange(len(self.work.block_part), device="cpu")
        return (self.work.block_part == part).nonzero().flatten()

    def visits(self, part: int | None) -> Visits:
        """`part` None is every block."""
        queries, blocks = self.work.queries, self._blocks(part)
        held = queries.held
        first = torch.searchsorted(blocks, self._first_block[held])
        own = torch.searchsorted(blocks, held)
        stop = torch.searchsorted(blocks, held, right=True)
        table = torch.stack(
            [queries.start[held], queries.documents.block_length[held], first, own, stop - own], 1
        )
        longest_first = (stop - first).argsort(descending=True, stable=True)[: int((stop > first).sum())]
        return Visits(upload(blocks, queries.device), upload(table[longest_first], queries.device))

    def capacity(self, edge_bytes: int) -> int:
        """The edges that scratch should hold."""
        tasks = self._piece_last_block - self._piece_first_block + 1
        if not len(tasks):
            return 1
        edges = int(tasks.sum()) * self._piece * self.work.heads.index_heads
        return max(int(tasks.max()) * self._piece, min(edges, tuning.SCRATCH_BYTES // edge_bytes, 2**30))

    def steps(self, stream: Iterable[Keys], capacity: int, ordered: bool) -> Iterator[tuple[Keys, Launch]]:
        """With `ordered`, no two tasks of a launch share queries or keys, so atomic sums cannot race."""
        pieces, room = len(self._piece_start), capacity // self._piece
        batch = max(room, _ORDERED_BATCH_TASKS) if ordered else room
        for keys in stream:
            heads, blocks = self.work.heads.served_by(keys.kv_heads), self._blocks(keys.part)
            first = torch.searchsorted(blocks, self._piece_first_block).repeat(len(heads))
            counts = torch.searchsorted(blocks, self._piece_last_block, right=True).repeat(len(heads)) - first
            bounds = [0, *counts.cumsum(0).tolist()]
            begin = 0
            while bounds[begin] < bounds[-1]:
                end = bisect_right(bounds, bounds[begin] + batch) - 1
                entry = concatenated_ranges(first[begin:end], counts[begin:end], bounds[end] - bounds[begin])
                head_and_piece = begin + torch.repeat_interleave(counts[begin:end])
                head, piece = head_and_piece // pieces, head_and_piece % pieces
                tasks = torch.stack([heads.start + head, piece, blocks[entry]], dim=1)
                sizes = [len(tasks)]
                if ordered:
                    # A piece's blocks are consecutive, as are a block's pieces: take wrapped diagonals.
                    period = max(int(counts.max()), self._pieces_per_document * len(heads))
                    wave, order = ((piece * len(heads) + head + entry) % period).sort(stable=True)
                    tasks, waves = tasks[order], wave.unique_consecutive(return_counts=True)[1].tolist()
                    sizes = [min(room, size - done) for size in waves for done in range(0, size, room)]
                yield from ((keys, launch) for launch in self._launches(tasks, sizes))
                begin = end

    def _launches(self, tasks: Tensor, sizes: list[int]) -> Iterator[Launch]:
        queries, (head, piece, block) = self.work.queries, tasks.unbind(1)
        first = self._first_reader[block].maximum(self._piece_start[piece])
        edges = (self._reader_end[block].minimum(self._piece_start[piece] + self._piece) - first).clamp(min=0)
        counts = torch.tensor(sizes, device="cpu")
        place = concatenated_ranges(torch.zeros_like(counts), counts, len(tasks)) * self._piece
        table = upload(torch.stack([head, block, first, edges, place], dim=1), queries.device)
        bounds = upload(
            torch.tensor([[bound, 0] for bound in accumulate(sizes, initial=0)], device="cpu"), queries.device
        )
        uploaded = Tasks(table, self._rows, bounds, queries.table)
        return (Launch(uploaded, size, number, number + 1, number) for number, size in enumerate(sizes))
