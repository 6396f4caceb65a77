"""Work lists for attending to every visible block. They follow from the packing, so the host makes them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Keys, Work
from msa_dist.kernels.geometry import concatenated_ranges, upload
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import Launch, Tasks
from msa_dist.kernels.triton.rectangles import Rectangle, cut_rectangles

# Tasks that are sorted into race-free launches together. More make fuller launches.
_ORDERED_BATCH_TASKS = 1 << 20


class Visits(NamedTuple):
    """For the forward, which keeps a block of queries and walks its keys."""

    blocks: Tensor  # the key blocks at hand, ascending
    table: Tensor  # [query blocks, 5]: first row, length, range of earlier `blocks`, whether its own follows


@dataclass(frozen=True)
class Part:
    """On the host. Query block `n` of those held attends to `blocks[first[n] : stop[n]]`."""

    blocks: Tensor  # ascending
    first: Tensor  # never decreases
    own: Tensor  # the first that is not earlier than the query block
    stop: Tensor
    rectangles: list[Rectangle]  # which have the blocks before `first`
    device: torch.device

    @cached_property
    def blocks_on_device(self) -> Tensor:
        return upload(self.blocks, self.device)


class DensePlan:
    """With `cuts_rectangles`, its visits and tasks are only what `Part.rectangles` leave."""

    def __init__(self, work: Work, cuts_rectangles: bool = False) -> None:
        self.work, self._cuts_rectangles = work, cuts_rectangles
        self._parts: dict[int | None, Part] = {}
        queries, held = work.queries, work.queries.held
        documents = queries.documents
        self._rows = queries.order.int()
        self._first_seen = torch.searchsorted(documents.last_reader(work.window), documents.block_start[held])
        # A block's readers are a range of `_rows`.
        self._first_reader, self._reader_end = queries.readers(work.window)
        self._held_bounds = torch.cat([self._first_reader[held], held.new_tensor([queries.tokens])])

        # A task is a piece of `_rows` against one block. A piece's tasks run together and share its cache.
        self._piece = max(1, min(tuning.TASK_ROWS // work.heads.group, int(documents.lengths.max())))
        self._pieces_per_block = int((self._reader_end - self._first_reader).max()) // self._piece + 2
        self._piece_start = torch.arange(0, queries.tokens, self._piece, device="cpu")
        piece_last = (self._piece_start + self._piece).clamp(max=queries.tokens) - 1
        self._piece_ends = [
            torch.searchsorted(self._held_bounds, row, right=True) - 1
            for row in (self._piece_start, piece_last)
        ]

    @cached_property
    def with_rectangles(self) -> "DensePlan | None":
        """None if the work has none."""
        narrowest = tuning.rectangle_sides(1)[2]
        if self.work.window is not None or self.work.queries.documents.lengths.max() <= narrowest:
            return None
        plan = DensePlan(self.work, cuts_rectangles=True)
        return plan if any(plan.part(number).rectangles for number in range(self.work.parts)) else None

    def part(self, number: int | None) -> Part:
        """None is every block."""
        if number not in self._parts:
            queries, block_part = self.work.queries, self.work.block_part
            blocks = (block_part >= 0 if number is None else block_part == number).nonzero().flatten()
            first = torch.searchsorted(blocks, self._first_seen)
            own = torch.searchsorted(blocks, queries.held)
            stop = torch.searchsorted(blocks, queries.held, right=True)
            rectangles, first = (
                cut_rectangles(self.work, first, own) if self._cuts_rectangles else ([], first)
            )
            self._parts[number] = Part(blocks, first, own, stop, rectangles, queries.device)
        return self._parts[number]

    def visits(self, number: int | None) -> Visits:
        queries, held, part = self.work.queries, self.work.queries.held, self.part(number)
        lengths, counts = queries.documents.block_length[held], part.stop - part.first
        table = torch.stack([queries.start[held], lengths, part.first, part.own, part.stop - part.own], 1)
        longest_first = counts.argsort(descending=True, stable=True)[: int((counts > 0).sum())]
        return Visits(part.blocks_on_device, upload(table[longest_first], queries.device))

    def _piece_blocks(self, part: Part) -> tuple[Tensor, Tensor]:
        """The first of the part's blocks that each piece reads, and how many."""
        first = part.first[self._piece_ends[0]]
        return first, part.stop[self._piece_ends[1]] - first

    def capacity(self, edge_bytes: int) -> int:
        """The edges that scratch should hold."""
        _, tasks = self._piece_blocks(self.part(None))
        if not len(tasks):
            return 1
        edges = int(tasks.sum()) * self._piece * self.work.heads.index_heads
        return max(self._piece, min(edges, tuning.SCRATCH_BYTES // edge_bytes, 2**30))

    def steps(self, stream: Iterable[Keys], capacity: int, ordered: bool) -> Iterator[tuple[Keys, Launch]]:
        """With `ordered`, no two tasks of a launch share queries or keys, so atomic sums cannot race."""
        pieces, room = len(self._piece_start), capacity // self._piece
        for keys in stream:
            heads, part = self.work.heads.served_by(keys.kv_heads), self.part(keys.part)
            first, counts = (column.repeat(len(heads)) for column in self._piece_blocks(part))
            bounds = [0, *counts.cumsum(0).tolist()]
            begin, batch = 0, max(room, _ORDERED_BATCH_TASKS * ordered, *counts.tolist())
            while bounds[begin] < bounds[-1]:
                end = bisect_right(bounds, bounds[begin] + batch) - 1
                entry = concatenated_ranges(first[begin:end], counts[begin:end], bounds[end] - bounds[begin])
                head_and_piece = begin + torch.repeat_interleave(counts[begin:end])
                head, piece = head_and_piece // pieces, head_and_piece % pieces
                tasks = torch.stack([heads.start + head, piece, entry], dim=1)
                waves = [len(tasks)]
                if ordered:
                    # A piece's blocks are consecutive, as are a block's pieces: take wrapped diagonals.
                    period = max(int(counts.max()), self._pieces_per_block * len(heads))
                    wave, order = ((piece * len(heads) + head + entry) % period).sort(stable=True)
                    tasks, waves = tasks[order], wave.unique_consecutive(return_counts=True)[1].tolist()
                sizes = [min(room, size - done) for size in waves for done in range(0, size, room)]
                yield from ((keys, launch) for launch in self._launches(part, tasks, sizes))
                begin = end

    def _launches(self, part: Part, tasks: Tensor, sizes: list[int]) -> Iterator[Launch]:
        queries, (head, piece, entry) = self.work.queries, tasks.unbind(1)
        block = part.blocks[entry]
        in_rectangles = torch.searchsorted(part.first, entry.contiguous(), right=True)
        end = self._reader_end[block].minimum(self._held_bounds[in_rectangles])
        first = self._first_reader[block].maximum(self._piece_start[piece])
        edges = (end.minimum(self._piece_start[piece] + self._piece) - first).clamp(min=0)
        counts = torch.tensor(sizes, device="cpu")
        place = concatenated_ranges(torch.zeros_like(counts), counts, len(tasks)) * self._piece
        table = upload(torch.stack([head, block, first, edges, place], dim=1), queries.device)
        bounds = torch.tensor([[bound, 0] for bound in accumulate(sizes, initial=0)], device="cpu")
        uploaded = Tasks(table, self._rows, upload(bounds, queries.device), queries.table)
        return (Launch(uploaded, size, number, number + 1, number) for number, size in enumerate(sizes))
