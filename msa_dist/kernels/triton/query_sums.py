"""dQ without partials: tasks add to it atomically, in float16 and in the buffer that is returned.

Atomics in float32 would move twice the bytes, and in bfloat16 each would round too coarsely. float16 is
eight times as fine as bfloat16 but has little range, so each row is summed under its own power of two.
That comes from a bound on any sum of the row's terms: the probabilities add up to one, and `out` is a mean
of values, so

    |sum of P (dout . v - dout . out) k|  <=  2 |dout|_1 max|v| max|k|

with the maxima taken over the row's selected blocks. Nothing can overflow, and what underflows is less than
2^-38 of the bound for each edge. The index queries' gradient has the same bound without `dout` and `v`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Heads, Keys, Work
from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import deinterleaved, load_tile, rows_of, tile_mask

_ROWS = 32
_BOUND_EXPONENT = tl.constexpr(15)


@triton.jit(do_not_specialize=["first_head"])
def _magnitudes_kernel(
    k,
    v,
    key_start,
    blocks,
    magnitudes,
    first_head,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
):
    block, head, keys = tl.program_id(0), first_head + tl.program_id(1), tl.arange(0, BLOCK)
    rows, live = tl.load(key_start + block * kv_heads + head) + keys, keys < tl.load(blocks + 3 * block + 1)
    magnitudes += 2 * (block * kv_heads + head)
    tl.store(magnitudes, tl.max(tl.abs(load_tile(k, rows, head, live, dim))))
    tl.store(magnitudes + 1, 0.5 if v is None else tl.max(tl.abs(load_tile(v, rows, head, live, dim))))


@triton.jit
def _exponent(magnitude):
    """Of a power of two above it. Bounds multiply by adding these, which no range limits."""
    return (magnitude.to(tl.int32, bitcast=True) >> 23 & 255) - 126


@triton.jit(do_not_specialize=["rows", "first_head"])
def _factors_kernel(
    indices,
    first_block,
    magnitudes,
    statistics,
    rows,
    first_head,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    topk: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
):
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], first_head + tl.program_id(1)
    unit, live = row.to(tl.int64) * index_heads + head, row < rows
    slots, members = tl.arange(0, SLOTS)[None, :], tl.arange(0, GROUP)[None, :]
    selected = tl.load(indices + unit * topk + slots, live & (slots < topk), other=-1)
    block = tl.load(first_block + row, live, other=0) + selected
    magnitudes += 2 * (block * kv_heads + head // (index_heads // kv_heads))
    of_keys = tl.max(_exponent(tl.load(magnitudes, selected >= 0, other=0.0)), axis=1)
    of_values = tl.max(_exponent(tl.load(magnitudes + 1, selected >= 0, other=0.0)), axis=1)

    field, live = statistics + 4 * (unit * group + members) + 3, live & (members < group)
    bound = 1 + _exponent(tl.load(field, live, other=0.0)) + (of_keys + of_values)[:, None]
    shift = tl.minimum(tl.maximum(_BOUND_EXPONENT - bound, -126), 126)
    tl.debug_barrier()  # several warps may read a field that one overwrites
    tl.store(field, ((shift + 127) << 23).to(tl.float32, bitcast=True), live)


@triton.jit(do_not_specialize=["pairs"])
def _unscale_kernel(
    sums,
    dq,
    statistics,
    scale,
    weight,
    pairs,
    dim: tl.constexpr,
    interleaved: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
):
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    offsets, mask = pair[:, None] * dim + tl.arange(0, DIM)[None, :], tile_mask(pair < pairs, dim, DIM)
    if weight is not None:
        scale *= tl.load(weight)
    inverse = 1 / tl.load(statistics + 4 * pair + 3, pair < pairs, other=1.0)
    tile = (tl.load(sums + offsets, mask, other=0.0).to(tl.float32) * scale) * inverse[:, None]
    tl.debug_barrier()  # `dq` is the same memory
    tl.store(dq + offsets, deinterleaved(tile) if interleaved else tile, mask)


class QuerySums:
    """Sums in `dq`, zeros of 16 bits. Replaces each row's size in the `statistics` with its factor."""

    def __init__(self, work: Work, heads: Heads, dq: Tensor, statistics: Tensor) -> None:
        assert work.indices is not None
        self._work, self._indices, self._statistics = work, work.indices.contiguous(), statistics
        self._magnitudes = statistics.new_empty(work.queries.documents.blocks, heads.kv, 2)
        self._heads, self._dq = heads, dq
        self.scaled = self._dq.view(torch.float16)

    def choose_factors(self, keys: Keys, with_values: bool = True) -> None:
        """For the heads that read these keys, which must be all their blocks."""
        heads, queries, (rows, _, topk) = self._heads, self._work.queries, self._indices.shape
        served, dim = heads.served_by(keys.kv_heads), keys.k.shape[2]
        _magnitudes_kernel[len(self._magnitudes), len(keys.kv_heads)](
            rows_of(keys.k), rows_of(keys.v) if with_values else None, keys.start.contiguous(), queries.table,
            self._magnitudes, keys.kv_heads.start, heads.kv, dim, BLOCK=queries.documents.block_size,
        )  # fmt: skip
        _factors_kernel[ceil_div(rows, _ROWS), len(served)](
            self._indices, queries.first_block, self._magnitudes, self._statistics, rows, served.start,
            heads.group, heads.index_heads, heads.kv, topk,
            ROWS=_ROWS, SLOTS=power_of_two(topk), GROUP=power_of_two(heads.group),
        )  # fmt: skip

    def finish(self, scale: float, interleaved: bool, weight: Tensor | None = None) -> Tensor:
        rows, heads, dim = self._dq.shape
        _unscale_kernel[(ceil_div(rows * heads, _ROWS),)](
            self.scaled, self._dq, self._statistics, scale, weight, rows * heads, dim, interleaved,
            ROWS=_ROWS, DIM=tuning.padded(dim),
        )  # fmt: skip
        return self._dq
