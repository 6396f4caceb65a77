"""Cuts most of dense attention into rectangles: runs of queries and of keys in which all see all.

A rank's queries against one part's keys form a staircase. Halving the queries again and again covers it with
few rectangles, and leaves our own kernels a strip along the diagonal. Their sides are powers of two, since
cuDNN compiles each shape anew.
"""

from typing import NamedTuple

from torch import Tensor

from msa_dist.kernels.backend import Work
from msa_dist.kernels.geometry import power_of_two
from msa_dist.kernels.triton import tuning


class Rectangle(NamedTuple):
    queries: slice  # of the queries' `order`; fewer than `height` if a document ends in a short block
    height: int
    keys: slice  # of the tokens of the part's blocks, each counted as full


class _Staircase:
    """In blocks. Query block `n` sees all of the key blocks from `first[n]` up to `own[n]`."""

    def __init__(self, work: Work, first: Tensor, own: Tensor) -> None:
        queries, self._size = work.queries, work.queries.documents.block_size
        self._starts = [*queries.readers(None)[0][queries.held].tolist(), queries.tokens]
        self.done, self._own = first.clone(), own.tolist()
        self.rectangles: list[Rectangle] = []
        sides = tuning.rectangle_sides(power_of_two(work.heads.query // work.heads.kv))
        self.lowest, self.highest, self._narrowest, self._widest = (
            max(1, side // self._size) for side in sides
        )

    def cover(self, end: int, height: int) -> None:
        """The `height` query blocks before `end`, which have the same keys done."""
        begin, size = end - height, self._size
        done = int(self.done[begin])
        while (left := self._own[begin] - done) >= self._narrowest:
            width = min(1 << left.bit_length() - 1, self._widest)
            queries = slice(self._starts[begin], self._starts[end])
            self.rectangles.append(
                Rectangle(queries, height * size, slice(done * size, (done + width) * size))
            )
            done += width
        self.done[begin:end] = done
        if height > self.lowest and self._own[end - self.lowest] - done >= self._narrowest:
            self.cover(end - height // 2, height // 2)
            self.cover(end, height // 2)


def cut_rectangles(work: Work, first: Tensor, own: Tensor) -> tuple[list[Rectangle], Tensor]:
    """`first` and `own` are as in `_Staircase`. Also returns `first` for what the rectangles leave."""
    stairs, queries = _Staircase(work, first, own), work.queries
    counts = queries.documents.block_document[queries.held].unique_consecutive(return_counts=True)[1]
    tall = counts >= stairs.lowest
    for left, end in zip(counts[tall].tolist(), counts.cumsum(0)[tall].tolist(), strict=True):
        # From the document's end, so that the queries left over are those with the fewest keys.
        while left >= stairs.lowest:
            height = min(1 << left.bit_length() - 1, stairs.highest)
            stairs.cover(end, height)
            left, end = left - height, end - height
    return stairs.rectangles, stairs.done
