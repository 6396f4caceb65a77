"""How the decoding kernels read a cache, and share it out over the GPU.

A step takes about as long on the host as on the GPU. So tile shapes and buffers are kept, and the
kernels avoid global constants, which Triton compares at every launch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import CachedTokens
from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton.access import tile_mask

# About two for each multiprocessor of an H100, so that all run at once. It must be a power of two.
PROGRAMS = 256
_BUFFER_BYTES = 96 << 10


def share_out(steps: int, units: int, most: int = PROGRAMS) -> tuple[int, int]:
    """Into how many splits each unit's loop is cut, and the steps in one."""
    each = ceil_div(steps, min(most, max(1, PROGRAMS // units)))
    return ceil_div(steps, each), each


def stages(step_bytes: int, through_table: bool) -> int:
    buffers = max(1, min(3, _BUFFER_BYTES // step_bytes))
    return 2 * buffers - 1 if through_table else buffers  # a load through a table gets half the stages


def scratch(tokens: CachedTokens, name: str, size: int, dtype: torch.dtype) -> Tensor:
    """Made once a step, as zeros."""
    if (name, size) not in tokens.scratch:
        tokens.scratch[name, size] = tokens.positions.new_zeros(size, dtype=dtype)
    return tokens.scratch[name, size]


def cache_arguments(cache: Tensor) -> tuple[Tensor, int, int, int, int]:
    """The tensor, its strides of batch, token and head, and the unit that those count.

    Strides follow the length, so kernels must not specialize on them. The unit shows their alignment instead.
    """
    cache = cache if cache.stride(3) == 1 else cache.contiguous()
    batch, token, head, _ = cache.stride()
    unit = math.gcd(batch, token, head, cache.shape[3], 16)
    return cache, batch // unit, token // unit, head // unit, unit


@triton.jit
def head_of(cache, row, batch_stride, head, head_stride, UNIT: tl.constexpr):
    return cache + (row.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride) * UNIT


@triton.jit
def load_cached(head, slots, token_stride, live, UNIT: tl.constexpr, dim: tl.constexpr, DIM: tl.constexpr):
    first = head + slots.to(tl.int64) * token_stride * UNIT
    return tl.load(first[:, None] + tl.arange(0, DIM)[None, :], tile_mask(live, dim, DIM), other=0.0)


@triton.jit
def find_slots(slots, row, length, positions, live):
    if slots is not None:
        positions = tl.load(slots + row.to(tl.int64) * length + positions, live, other=0)
    return positions
