"""Index queries and keys as selection reads them: packed, and in FP8 scaled as `SelectionRule` describes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import FP8_EXPONENT, FP8_MAX_SHIFT
from msa_dist.kernels.geometry import Placement, ceil_div, upload
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import aligned, load_tile, rows_of, store_tile

_QUERY_ROWS = 32


@triton.jit
def fp8_scale(magnitude, exponent: tl.constexpr = FP8_EXPONENT, most: tl.constexpr = FP8_MAX_SHIFT):
    shift = exponent + 126 - (magnitude.to(tl.int32, bitcast=True) >> 23)
    return ((tl.minimum(tl.maximum(shift, -most), most) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["pairs"])
def _quantize_queries_kernel(
    source, target, pairs, heads: tl.constexpr, dim: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr
):
    pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = load_tile(source, pair // heads, pair % heads, pair < pairs, dim, DIM).to(tl.float32)
    tile *= fp8_scale(tl.max(tl.abs(tile), axis=1))[:, None]
    store_tile(target, pair // heads, pair % heads, pair < pairs, tile, dim, DIM)


@triton.jit
def _pack_keys_kernel(
    source,
    target,
    blocks,
    packed_start,
    inverse_scales,
    heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
):
    block, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    keys = tl.arange(0, BLOCK)
    live = keys < tl.load(blocks + 3 * block + 1)
    tile = load_tile(source, tl.load(blocks + 3 * block) + keys, head, live, dim, DIM)
    if inverse_scales is not None:
        tile = tile.to(tl.float32)
        scale = fp8_scale(tl.max(tl.abs(tile)))
        tile *= scale
        tl.store(inverse_scales + tl.program_id(0), 1 / scale)
    store_tile(target, tl.load(packed_start + block) + keys, head, live, tile, dim, DIM)


def quantize_queries(index_q: Tensor) -> Tensor:
    rows, heads, dim = index_q.shape
    quantized = index_q.new_empty(index_q.shape, dtype=torch.float8_e4m3fn)
    _quantize_queries_kernel[(ceil_div(rows * heads, _QUERY_ROWS),)](
        rows_of(index_q),
        rows_of(quantized),
        rows * heads,
        heads,
        dim,
        ROWS=_QUERY_ROWS,
        DIM=tuning.padded(dim),
    )
    return quantized


def _pack_keys(index_k: Tensor, keys: Placement, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the keys in packed order and, with `fp8`, `[blocks, heads]` factors that undo their scales."""
    documents, (_, heads, dim) = keys.documents, index_k.shape
    packed = index_k.new_empty((documents.tokens, heads, dim), dtype=torch.float8_e4m3fn if fp8 else None)
    inverse_scales = index_k.new_empty((documents.blocks, heads), dtype=torch.float32) if fp8 else None
    _pack_keys_kernel[(documents.blocks * heads,)](
        rows_of(index_k), rows_of(packed), keys.table, upload(documents.block_start, keys.device),
        inverse_scales, heads, dim, BLOCK=documents.block_size, DIM=tuning.padded(dim),
    )  # fmt: skip
    return packed, inverse_scales


class SelectionInputs(NamedTuple):
    index_q: Tensor
    index_k: Tensor  # in packed order, so that the inner loop walks it with no table in between
    block_scales: Tensor | None  # [blocks, key heads], in FP8

    @property
    def tile_width(self) -> int:
        """A matrix product takes at least 32 bytes of a row."""
        return max(tuning.padded(self.index_k.shape[2]), 32 // self.index_k.itemsize)


def prepare_inputs(index_q: Tensor, index_k: Tensor, keys: Placement, fp8: bool) -> SelectionInputs:
    block_scales = None
    if fp8:
        if tuning.architecture() < 89:
            raise ValueError("fp8=True needs a GPU of compute capability 8.9 or later; leave it False")
        index_q = quantize_queries(index_q)
    if fp8 or not torch.equal(keys.start, keys.documents.block_start):
        index_k, block_scales = _pack_keys(index_k, keys, fp8)
    return SelectionInputs(aligned(index_q), aligned(index_k), block_scales)
