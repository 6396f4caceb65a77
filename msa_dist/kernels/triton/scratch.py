"""The memory of the Triton and CuTe passes, which size their buffers here. The planner asks for it."""

from typing import NamedTuple

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.triton import tuning

_HALF, _FLOAT, _INDEX = 2, 4, 4
_STATISTICS = 16  # what the backward keeps of each row's softmax
# The keys, their sorted copy and order, and the sort's own second copy of both.
_SORTING = 36


def chunk_rows(rows: int, visible_blocks: int, block_size: int, group: int, topk: int) -> int:
    """Longer chunks make longer tasks; shorter ones need less scratch and keep their queries in cache."""
    chunks = -(-rows // max(1, tuning.chunk_edges(visible_blocks, group) // topk))
    return max(-(-rows // chunks), block_size)


def sparse_capacity(edges: int, largest_segment: int, edge_bytes: int, in_parts: bool) -> int:
    """The edges that scratch should hold."""
    budget = tuning.RING_SCRATCH_BYTES if in_parts else tuning.SCRATCH_BYTES
    return max(1, largest_segment, min(edges, budget // edge_bytes))


class Footprint(NamedTuple):
    """The bytes that one call needs besides its arguments, in bfloat16 and on one long document."""

    rows: int  # of queries
    heads: Heads
    head_dim: int
    index_dim: int  # 0 without an index loss
    document_tokens: int
    block_size: int
    topk: int  # 0 for dense attention
    in_parts: bool  # as a ring brings the keys

    @property
    def _edges(self) -> int:
        return self.rows * self.heads.index_heads * self.topk

    @property
    def plan(self) -> int:
        """Each edge's place and row."""
        return 2 * _INDEX * self._edges

    @property
    def planning(self) -> int:
        return _SORTING * self._edges

    def backward(self, makes_dq: bool) -> int:
        """With the dQ that it returns."""
        heads, teacher = self.heads, self.block_size * _HALF * (self.index_dim > 0)
        statistics = self.rows * _STATISTICS * (heads.query + heads.index_heads)
        dq, blocks = (
            self.rows * heads.query * self.head_dim * makes_dq,
            self.document_tokens // self.block_size,
        )
        if not self.topk:
            edges = self.rows * heads.index_heads * blocks // 2
            return statistics + dq * _FLOAT + min(edges * teacher, tuning.SCRATCH_BYTES)
        partial = heads.group * self.head_dim * _HALF
        chunk = min(chunk_rows(self.rows, blocks, self.block_size, heads.group, self.topk), self.rows)
        edge_bytes = max(partial, self.block_size * _HALF)
        capacity = sparse_capacity(self._edges, chunk * self.topk, edge_bytes, self.in_parts)
        # A ring that merges more than once keeps a float32 sum beside the result.
        dq *= _HALF + _FLOAT * (self.in_parts and capacity < self._edges)
        return statistics + dq + capacity * (partial * makes_dq + teacher + self.index_dim * _HALF)
