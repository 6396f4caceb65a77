"""Turns a selection inside out: from each query's blocks to each block's queries.

Edges are sorted by (part, index head, chunk of queries, block). A *segment* is one (part, head, chunk).
Each edge's partial result takes its sorted place in a scratch buffer, which holds a run of segments until
they are merged. A segment's tasks run in the order of their middle queries.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels.backend import Keys, Work
from msa_dist.kernels.geometry import Placement
from msa_dist.kernels.triton import scratch, tuning
from msa_dist.kernels.triton.access import Launch
from msa_dist.kernels.triton.task_table import Cuts, make_tasks


class Merge(NamedTuple):
    """Scratch holds segments `begin` to `end`, whose edges all belong to `units`: head x rows + row."""

    begin: int
    end: int
    units: range


def _visible_blocks(queries: Placement, chunk_rows: int, chunks: int) -> Tensor:
    """Host: a bound on the number of blocks that each chunk's queries can select."""
    held, documents = queries.held, queries.documents
    first_row = queries.start[held]
    chunk = torch.cat([first_row, first_row + documents.block_length[held] - 1]) // chunk_rows
    own, first = held.repeat(2), (held - documents.block_place[held]).repeat(2)
    lowest = torch.full((chunks,), documents.blocks, device="cpu").scatter_reduce_(0, chunk, first, "amin")
    highest = torch.full((chunks,), -1, device="cpu").scatter_reduce_(0, chunk, own, "amax")
    return (highest - lowest + 1).clamp(min=0)


def _segment_bounds(
    queries: Placement, heads: int, topk: int, chunk_rows: int, task_edges: int
) -> list[list[int]]:
    """What the host can know without waiting for the device: bounds on the tasks and edges before each."""
    edges = (queries.rows - torch.arange(0, queries.rows, chunk_rows, device="cpu")).clamp(
        max=chunk_rows
    ) * topk
    runs = _visible_blocks(queries, chunk_rows, len(edges)).minimum(edges)
    sizes = torch.stack([runs + edges // task_edges, edges]).repeat(1, heads)
    return torch.nn.functional.pad(sizes.cumsum(1), (1, 0)).tolist()


class SparsePlan:
    def __init__(self, work: Work, indices: Tensor) -> None:
        rows, heads, topk = indices.shape
        if indices.numel() >= 2**31:
            raise ValueError(
                f"{rows} tokens x {heads} index heads x topk {topk} on one device pass the limit of 2^31; "
                "raise the context-parallel degree"
            )
        self.work = work
        documents = work.queries.documents
        visible = int(documents.block_place.max()) + 1
        self._chunk_rows = scratch.chunk_rows(rows, visible, documents.block_size, work.heads.group, topk)
        self._chunks = -(-rows // self._chunk_rows)
        self.segments = work.parts * heads * self._chunks
        task_edges = max(1, tuning.TASK_ROWS // work.heads.group)
        bounds = work.queries.derived(_segment_bounds, heads, topk, self._chunk_rows, task_edges)

        cuts = Cuts(self._chunk_rows, self._chunks, task_edges, most_tasks=bounds[0][-1])
        with torch.cuda.device_of(indices):
            self.tasks, self.places = make_tasks(work, indices, cuts)
        if work.parts > 1:
            # How edges fall into parts has no useful bound. The exchange has already waited for the device.
            bounds = self.tasks.bounds.T.tolist()
        self._task_bounds, self._edge_bounds = bounds

    @property
    def edges(self) -> int:
        return self._edge_bounds[-1]

    def capacity(self, edge_bytes: int) -> int:
        """The edges that scratch should hold."""
        largest_segment = max(end - begin for begin, end in pairwise(self._edge_bounds))
        return scratch.sparse_capacity(self.edges, largest_segment, edge_bytes, self.work.parts > 1)

    @cached_property
    def _previous_tasks(self) -> Tensor:
        blocks, order = self.tasks.table[:, 1].sort(stable=True)
        previous = torch.where((blocks == blocks.roll(1)) & (order > order.roll(1)), order.roll(1), -1)
        return torch.empty_like(blocks).index_copy_(0, order, previous.int())

    def launch(self, begin: int, end: int, base: int, ordered: bool = False) -> Launch:
        programs = self._task_bounds[end] - self._task_bounds[begin]
        return Launch(self.tasks, programs, begin, end, base, self._previous_tasks if ordered else None)

    def merge(self, begin: int, end: int) -> Merge:
        rows, heads = self.work.queries.rows, self.work.heads.index_heads
        per_part = heads * self._chunks
        if begin // per_part != (end - 1) // per_part:
            return Merge(begin, end, range(heads * rows))
        first_head, first_chunk = divmod(begin % per_part, self._chunks)
        last_head, last_chunk = divmod((end - 1) % per_part, self._chunks)
        last_row = min(rows, (last_chunk + 1) * self._chunk_rows)
        return Merge(
            begin, end, range(first_head * rows + first_chunk * self._chunk_rows, last_head * rows + last_row)
        )

    def steps(
        self, stream: Iterable[Keys], capacity: int, ordered: bool = False
    ) -> Iterator[tuple[Keys, Launch] | Merge]:
        """Launches the tasks of each `Keys` as it arrives, and merges only when scratch is full.

        With `ordered`, sums over tasks are the same from run to run.
        """
        base = end = 0
        for keys in stream:
            heads = self.work.heads.served_by(keys.kv_heads)
            begin, stop = (
                (keys.part * self.work.heads.index_heads + head) * self._chunks
                for head in (heads.start, heads.stop)
            )
            in_order = begin >= end and self._edge_bounds[begin] == self._edge_bounds[end]
            assert in_order, "keys that some query selected were skipped or came out of order"
            while begin < stop:
                if self._edge_bounds[begin + 1] - self._edge_bounds[base] > capacity:
                    yield self.merge(base, end)
                    base = begin
                end = min(stop, bisect_right(self._edge_bounds, self._edge_bounds[base] + capacity) - 1)
                yield keys, self.launch(begin, end, base, ordered)
                begin = end
        assert self._edge_bounds[end] == self.edges, "keys that some query selected never came"
        yield self.merge(base, end)
