"""The memory of the Triton and CuTe passes, which size their buffers here. The planner asks for it."""

from typing import NamedTuple

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.triton import tuning

_HALF, _FLOAT, _INDEX = 2, 4, 4
_STATISTICS = 16  # what the backward keeps of each row's softmax
# The keys, their sorted copy and order, and the sort's own second copy of both.
_SORTING = 36
# The partials that must be spared to pay for reading one key and value more.
_PARTIALS_FOR_A_KEY = 4


def chunk_rows(rows: int, visible_blocks: int, block_size: int, group: int, topk: int) -> int:
    """Longer chunks make longer tasks; shorter ones need less scratch and keep their queries in cache."""
    chunks = ceil_div(rows, max(1, tuning.chunk_edges(visible_blocks, group) // topk))
    return max(ceil_div(rows, chunks), block_size)


def sparse_capacity(edges: int, largest_segment: int, edge_bytes: int, in_parts: bool) -> int:
    """The edges that scratch should hold."""
    budget = tuning.RING_SCRATCH_BYTES if in_parts else tuning.SCRATCH_BYTES
    return max(1, largest_segment, min(edges, budget // edge_bytes))


def sums_pay(edges: int, heads: Heads, tokens: int, in_parts: bool) -> bool:
    """Whether dQ is summed atomically. Its scales need all keys at hand, and a pass over them."""
    return not in_parts and edges * heads.group >= _PARTIALS_FOR_A_KEY * tokens * heads.kv


def backward_width(attention: int, teacher: int, sparse: bool) -> int:
    """The size of an edge that the backward's scratch is measured in. Where attention stores neither a
    partial dQ nor scores, the index loss's partial counts, and is taken to be as wide as the teacher."""
    return max(attention, teacher) if attention or not sparse else 2 * teacher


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
    may_sum_dq: bool = False  # the CuTe kernels do, outside deterministic mode
    shares_tiles: bool = False
    on_cudnn: bool = False

    @property
    def _edges(self) -> int:
        return self.rows * self.heads.index_heads * self.topk

    @property
    def plan(self) -> float:
        """Each edge's place and row. Shared tiles add their lists, and a second plan for the other edges."""
        return (2 + 2.5 * self.shares_tiles) * _INDEX * self._edges

    @property
    def planning(self) -> int:
        return _SORTING * self._edges

    @property
    def _rectangle(self) -> int:
        """The largest one's copies, its gradients, and cuDNN's float32 sums of those for each head."""
        group = self.heads.query // self.heads.kv
        _, highest, _, widest = tuning.rectangle_sides(power_of_two(group))
        rows, keys = min(self.rows // 2, highest), min(self.document_tokens // 2, widest)
        return self.on_cudnn * group * self.head_dim * (rows * (4 * _HALF + _FLOAT) + keys * 2 * _FLOAT)

    def backward(self, makes_dq: bool) -> int:
        """With the dQ that it returns."""
        heads, teacher = self.heads, self.block_size * _HALF * (self.index_dim > 0)
        statistics = self.rows * _STATISTICS * (heads.query + heads.index_heads)
        dq = self.rows * heads.query * self.head_dim * makes_dq
        blocks = self.document_tokens // self.block_size
        scores = 2 * heads.group * self.block_size * _HALF * (makes_dq and tuning.is_wide(self.head_dim))
        if not self.topk:
            edges = min(
                self.rows * heads.index_heads * blocks // 2, tuning.SCRATCH_BYTES // max(scores, teacher, 1)
            )
            return statistics + dq * _FLOAT + edges * (scores + teacher) + self._rectangle * makes_dq
        sums_dq = self.may_sum_dq and sums_pay(self._edges, heads, self.document_tokens, self.in_parts)
        partial = heads.group * self.head_dim * _HALF * (not sums_dq)
        chunk = min(chunk_rows(self.rows, blocks, self.block_size, heads.group, self.topk), self.rows)
        edge_bytes = backward_width(partial, self.block_size * _HALF, sparse=True)
        capacity = sparse_capacity(self._edges, chunk * self.topk, edge_bytes, self.in_parts)
        # A ring that merges more than once keeps a float32 sum beside the result.
        dq *= _HALF + _FLOAT * (self.in_parts and capacity < self._edges)
        return statistics + dq + capacity * (partial * makes_dq + scores + teacher + self.index_dim * _HALF)
