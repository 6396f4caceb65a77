"""The boundary between the op and a set of kernels.

A backend sees some queries and a stream of key blocks. One device sends one `Keys` with everything,
the all-gather one per KV head, the ring one per hop; the backend cannot tell them apart. They come in the
order of their parts, then heads, and only a part after the first may be left out. A backend must have
queued all its work on a `Keys` before it asks for the next, because the sender then moves the buffers on.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from msa_dist.kernels.geometry import Placement

# FP8 scales put the largest magnitude just below 2^FP8_EXPONENT; e4m3 reaches 448.
FP8_EXPONENT = 8
FP8_MAX_SHIFT = 100


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Heads(NamedTuple):
    query: int
    kv: int
    index_heads: int  # groups of query heads that share a selection

    @property
    def group(self) -> int:
        return self.query // self.index_heads

    def served_by(self, kv_heads: range) -> range:
        """The index heads that read these KV heads."""
        ratio = self.index_heads // self.kv
        return range(kv_heads.start * ratio, kv_heads.stop * ratio)


class SelectionRule(NamedTuple):
    """A query takes its `local_blocks` most recent blocks, then the best earlier ones, `topk` in all.

    With `fp8`, each query and each block of keys is scaled by its own power of two and rounded to e4m3.
    Neither scale depends on what else a rank holds, so every layout selects the same.
    With `candidates`, it chooses only among that many blocks, as `neighbours.py` describes.
    """

    topk: int
    local_blocks: int = 1
    fp8: bool = False
    candidates: int = 0


@dataclass(frozen=True)
class Work:
    """Which queries attend to which blocks, and how the blocks will arrive."""

    queries: Placement
    heads: Heads
    indices: Tensor | None  # int32 [rows, heads.index_heads, topk]; None takes every visible block
    block_part: Tensor  # host [blocks]: the `Keys.part` that brings each block
    parts: int
    window: int | None = None  # tokens that a query sees; only without `indices` or index loss, in one part
    has_index_loss: bool = True  # False promises that no backward of dense work asks for one


@dataclass(frozen=True)
class KeyGrads:
    """Where a backend adds the gradients of a `Keys`, in float32 or wider."""

    dk: Tensor
    dv: Tensor
    start: Tensor  # as `Keys.start`, for these buffers


@dataclass(frozen=True)
class Keys:
    """The blocks of one part, for some KV heads."""

    k: Tensor  # [rows, kv heads, dim]; a buffer of single-head rows has head stride 0
    v: Tensor
    start: Tensor  # int32 [blocks, kv heads]: each block's first row; read only where a query needs it
    part: int
    kv_heads: range
    grads: KeyGrads | None = None


@dataclass(frozen=True)
class Upstream:
    out: Tensor
    dout: Tensor


@dataclass(frozen=True)
class IndexGrads:
    weight: Tensor  # 0-d: the gradient of one row's and head's divergence
    d_index_q: Tensor  # in the dtype of `Backend.index_grad_dtype`, or wider
    d_index_k: Tensor


@dataclass(frozen=True)
class IndexLoss:
    """The index loss's inputs, and the zeroed accumulators that a backend adds its results to."""

    index_q: Tensor  # [rows, heads.index_heads, index dim]
    index_k: Tensor  # of the whole sequence
    keys: Placement  # of `index_k`
    scale: float
    divergence: Tensor | None  # 0-d float64: the sum over rows and heads
    grads: IndexGrads | None


def _real_first(real: Tensor) -> Tensor:
    return (~real).byte().argsort(dim=1, stable=True).int().contiguous()


class CachedTokens(NamedTuple):
    """The rows of a decoding step's cache, new tokens included. Positions and blocks count real tokens."""

    block_size: int
    positions: Tensor  # int32 [batch, new tokens]: -1 for padding
    slots: Tensor | None  # int32 [batch, tokens]: each position's place, then the padding's; None if unpadded
    scratch: dict[Any, Tensor]  # a backend's buffers, which the step's layers use in turn

    @classmethod
    def of(cls, real: Tensor, new: int, block_size: int) -> Self:
        """`real` is boolean `[batch, tokens]`. Looking for padding waits for the device."""
        positions = (real.cumsum(1, dtype=torch.int32)[:, -new:] - 1).where(real[:, -new:], -1)
        return cls(block_size, positions, None if real.all() else _real_first(real), {})

    @classmethod
    def at(cls, places: Tensor, real: Tensor | None, block_size: int) -> Self:
        """For real new tokens at `places`, `[batch, new tokens]`, in a longer cache. It does not wait."""
        if real is None:
            return cls(block_size, places.int(), None, {})
        return cls(block_size, real.cumsum(1, dtype=torch.int32).gather(1, places) - 1, _real_first(real), {})

    def in_runs(self, length: int) -> Iterator[tuple[slice, Self]]:
        """A few of the new tokens at a time, which bounds a pass's memory."""
        length = max(1, length)
        for first in range(0, self.positions.shape[1], length):
            run = slice(first, first + length)
            yield run, self._replace(positions=self.positions[:, run])


class Backend(Protocol):
    """Padding rows, and rows that selected nothing, give zeros and a log-sum-exp of -inf."""

    def check(self, name: str, tensor: Tensor) -> None:
        """Raises if this backend cannot compute on the tensor's device or dtype."""

    def select(
        self, index_q: Tensor, queries: Placement, index_k: Tensor, keys: Placement, rule: SelectionRule
    ) -> Tensor:
        """Returns int32 `[rows, index heads, topk]`. `index_k` covers the whole sequence."""

    def plan(self, work: Work) -> Any:
        """Schedules the work once, for every forward and backward that shares the selection."""

    def index_grad_dtype(self, plan: Any, dtype: torch.dtype) -> torch.dtype:
        """The narrowest in which it can sum the gradient of index queries of this `dtype`."""

    def forward(self, plan: Any, q: Tensor, stream: Iterable[Keys], scale: float) -> tuple[Tensor, Tensor]:
        """Returns the output, and the natural log-sum-exp `[rows, query heads]` over all parts."""

    def backward(
        self,
        plan: Any,
        q: Tensor,
        lse: Tensor,
        stream: Iterable[Keys],
        scale: float,
        upstream: Upstream | None,
        index: IndexLoss | None,
    ) -> Tensor | None:
        """Recomputes the probabilities once for two uses.

        With `upstream` it returns dQ and adds to each `Keys.grads`; with `index` it adds to that.
        """

    def decode_select(
        self, index_q: Tensor, index_k: Tensor, tokens: CachedTokens, rule: SelectionRule
    ) -> Tensor:
        """As `select`, for the new tokens: int32 `[batch, new tokens, index heads, topk]`.

        Both decoding passes take `[batch, tokens, heads, dim]`. They read the cache with the strides that
        it has, and cast what they read to the queries' dtype.
        """

    def decode_attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Tensor | None,
        tokens: CachedTokens,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The new tokens' attention to the blocks that `decode_select` returned, or with None to all."""
