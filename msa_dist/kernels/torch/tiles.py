"""Cuts the work into tiles: some queries of one index head against a few blocks of one document."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from msa_dist.kernels.backend import Work
from msa_dist.kernels.geometry import upload

# A tile's scores stay in a core's cache at these sizes.
_TILE_QUERIES = 512
_DENSE_TILE_KEYS = 256


@dataclass(frozen=True)
class Tile:
    head: int
    rows: Tensor  # distinct query rows, each of which sees at least one key
    blocks: Tensor  # ascending, so only the last can be short
    key_position: Tensor

    def key_rows(self, start: Tensor, block_size: int) -> Tensor:
        """The tile's keys in a buffer whose blocks begin at `start[block]`."""
        rows = start[self.blocks, None] + torch.arange(block_size, device=start.device)
        return rows.flatten()[: len(self.key_position)]


class TilePlan:
    def __init__(self, work: Work) -> None:
        self.work = work
        documents = work.queries.documents
        self._place = documents.block_place.tolist()
        self._length = documents.block_length.tolist()
        # (part, head) -> [(blocks, the query rows that read them)]. Dense rows are views: linear memory.
        self._readers: dict[tuple[int, int], list[tuple[list[int], Tensor]]] = defaultdict(list)
        if work.indices is None:
            self._add_every_visible_block()
        else:
            self._add_selected_blocks(work.indices)

    def _add_selected_blocks(self, indices: Tensor) -> None:
        part = self.work.block_part.tolist()
        for head, selected in enumerate(self.work.queries.selected_blocks(indices).unbind(1)):
            sorted_blocks, edges = selected.flatten().sort(stable=True)
            blocks, counts = sorted_blocks.unique_consecutive(return_counts=True)
            for block, rows in zip(
                blocks.tolist(), (edges // indices.shape[2]).split(counts.tolist()), strict=True
            ):
                if block >= 0:
                    self._readers[part[block], head].append(([block], rows))

    def _add_every_visible_block(self) -> None:
        queries = self.work.queries
        documents = queries.documents
        first_reader, reader_end = (bound.tolist() for bound in queries.readers(self.work.window))
        source = list(zip(self.work.block_part.tolist(), documents.block_document.tolist(), strict=True))
        width = _DENSE_TILE_KEYS // documents.block_size
        for (part, _), run in groupby(
            sorted(range(documents.blocks), key=source.__getitem__), source.__getitem__
        ):
            blocks = list(run)
            for first in range(0, len(blocks), width):
                some = blocks[first : first + width]
                rows = queries.order[first_reader[some[0]] : reader_end[some[-1]]]
                for head in range(self.work.heads.index_heads if len(rows) else 0):
                    self._readers[part, head].append((some, rows))

    def tiles(self, part: int, heads: range) -> Iterator[Tile]:
        queries = self.work.queries
        size = queries.documents.block_size
        for head in heads:
            for blocks, rows in self._readers.get((part, head), ()):
                spans = [(self._place[block] * size, self._length[block]) for block in blocks]
                key_position = torch.cat(
                    [torch.arange(first, first + length, device="cpu") for first, length in spans]
                )
                keys = [upload(x, queries.device) for x in (torch.tensor(blocks, device="cpu"), key_position)]
                for some_rows in rows.split(_TILE_QUERIES):
                    yield Tile(head, some_rows, *keys)
