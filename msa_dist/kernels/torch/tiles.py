"""Cuts the work into tiles: some queries of one index head against a few blocks of one document."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from msa_dist.kernels.backend import Work, accumulator_dtype
from msa_dist.kernels.geometry import upload

# A tile's scores stay in a core's cache at these sizes.
_TILE_QUERIES = 512
_DENSE_TILE_KEYS = 256


class Tile:
    """Reads and writes its rows of query-side and key-side tensors, in float32 or wider."""

    def __init__(self, work: Work, head: int, rows: Tensor, blocks: Tensor, key_position: Tensor) -> None:
        """Each of the distinct query `rows` sees some key. `blocks` ascend, so only the last can be short."""
        self._head, self._index_heads, self._rows = head, work.heads.index_heads, rows
        self._blocks, self._block_size = blocks, work.queries.documents.block_size
        age = (work.queries.position[rows, None] - key_position)[:, None]
        self.unseen = age < 0 if work.window is None else (age < 0) | (age >= work.window)

    def _of_head(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (self._index_heads, -1))[:, self._head]

    def queries(self, tensor: Tensor) -> Tensor:
        return self._of_head(tensor).index_select(0, self._rows).to(accumulator_dtype(tensor.dtype))

    def set_queries(self, tensor: Tensor, values: Tensor) -> None:
        self._of_head(tensor).index_copy_(0, self._rows, values)

    def add_to_queries(self, tensor: Tensor, values: Tensor) -> None:
        self.set_queries(tensor, self.queries(tensor).add_(values))

    def _locate_keys(self, tensor: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """The tile's head of a buffer whose blocks begin at `start`, and its keys' rows there."""
        head = self._head // (self._index_heads // start.shape[1])
        rows = start[self._blocks, head, None] + torch.arange(self._block_size, device=start.device)
        return tensor[:, head], rows.flatten()[: self.unseen.shape[-1]]

    def keys(self, tensor: Tensor, start: Tensor) -> Tensor:
        source, rows = self._locate_keys(tensor, start)
        return source.index_select(0, rows).to(accumulator_dtype(tensor.dtype))

    def add_to_keys(self, tensor: Tensor, start: Tensor, weights: Tensor, queries: Tensor) -> None:
        target, rows = self._locate_keys(tensor, start)
        target.index_copy_(0, rows, target[rows].addmm_(weights.flatten(0, 1).T, queries.flatten(0, 1)))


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
                    yield Tile(self.work, head, some_rows, *keys)
