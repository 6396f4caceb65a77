"""Dense attention's rectangles on cuDNN, whose kernels are the fastest dense ones on Hopper and Blackwell.

Each is copied out for one KV head, so that cuDNN meets few shapes and one layout.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Keys, Upstream
from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton.access import deinterleaved, load_tile, rows_of, store_tile
from msa_dist.kernels.triton.dense_plan import DensePlan
from msa_dist.kernels.triton.rectangles import Rectangle

_ROWS = 32
_MAX_DIM = 128  # of cuDNN's backward on every GPU


def takes(q: Tensor) -> bool:
    """Never in deterministic mode, nor after `torch.backends.cuda.enable_cudnn_sdp(False)`."""
    if not q.is_cuda or q.shape[2] > _MAX_DIM or torch.are_deterministic_algorithms_enabled():
        return False
    x = q.new_empty(1, 1, 128, q.shape[2])
    return torch.backends.cuda.can_use_cudnn_attention(
        torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, False, False)
    )


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """On `[1, heads, tokens, dim]`. torch's public function does not return the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)[:2]


def differentiate(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    no_seed = q.new_empty((), dtype=torch.int64)
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        dout, q, k, v, out, lse[..., None], no_seed, no_seed, None, None, None,
        q.shape[2], k.shape[2], 0.0, False, scale=scale,
    )  # fmt: skip


@triton.jit
def _locate(rows, count, heads: tl.constexpr, ROWS: tl.constexpr):
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    places = pairs // heads
    return places, pairs % heads, tl.load(rows + places, places < count, other=0), places < count


@triton.jit(do_not_specialize=["count", "height", "first_head"], do_not_specialize_on_alignment=["rows"])
def _take_kernel(
    whole, piece, rows, count, height, first_head, heads: tl.constexpr, dim: tl.constexpr, ROWS: tl.constexpr
):
    places, members, sources, live = _locate(rows, count, heads, ROWS)
    tile = load_tile(whole, sources, first_head + members, live, dim)
    store_tile(piece, places, members, places < height, tile, dim)


@triton.jit(do_not_specialize=["count", "height", "first_head"], do_not_specialize_on_alignment=["rows"])
def _add_kernel(
    whole,
    piece,
    lse,
    piece_lse,
    rows,
    count,
    height,
    first_head,
    all_heads: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    interleaved: tl.constexpr,
    ROWS: tl.constexpr,
):
    places, members, targets, live = _locate(rows, count, heads, ROWS)
    total = load_tile(whole, targets, first_head + members, live, dim)
    term = load_tile(piece, places, members, live, dim).to(tl.float32)
    if interleaved:
        term = deinterleaved(term)  # which is its own inverse
    if lse is None:
        total += term
    else:
        lse += targets.to(tl.int64) * all_heads + first_head + members
        old = tl.load(lse, live, other=0.0)
        new = tl.load(piece_lse + members * height + places, live, other=0.0)
        peak = tl.maximum(old, new)
        old_weight, new_weight = tl.exp(old - peak), tl.exp(new - peak)
        both = old_weight + new_weight
        total = total * (old_weight / both)[:, None] + term * (new_weight / both)[:, None]
        tl.debug_barrier()  # several warps read each log-sum-exp, and one overwrites it
        tl.store(lse, peak + tl.log(both), live)
    store_tile(whole, targets, first_head + members, live, total, dim)


class _Side:
    """Some rows and heads of `[rows, heads, dim]` tensors, which cuDNN sees as `[1, heads, height, dim]`."""

    def __init__(self, rows: Tensor, height: int, heads: slice) -> None:
        self._rows, self._height, self._heads = rows, height, heads
        self._count = heads.stop - heads.start
        self._place = rows, len(rows), height, heads.start

    def take(self, whole: Tensor) -> Tensor:
        """Rows past the last are zero."""
        dim = whole.shape[2]
        piece = whole.new_empty(self._height, self._count, dim)
        _take_kernel[(ceil_div(self._height * self._count, _ROWS),)](
            rows_of(whole), rows_of(piece), *self._place, self._count, dim, ROWS=_ROWS
        )
        return piece[None].transpose(1, 2)

    def take_lse(self, lse: Tensor) -> Tensor:
        taken = lse[:, self._heads].index_select(0, self._rows).T
        return F.pad(taken, (0, self._height - len(self._rows))).contiguous()[None]

    def add(
        self,
        whole: Tensor,
        piece: Tensor,
        lses: tuple[Tensor, Tensor] | None = None,
        interleaved: bool = False,
    ) -> None:
        """With the two log-sum-exps it merges outputs, as an online softmax does."""
        dim = whole.shape[2]
        _add_kernel[(ceil_div(len(self._rows) * self._count, _ROWS),)](
            rows_of(whole), rows_of(piece[0].transpose(0, 1)), *(lses or (None, None)), *self._place,
            whole.shape[1], self._count, dim, interleaved, ROWS=_ROWS,
        )  # fmt: skip


def _key_side(start: Tensor, blocks: Tensor, size: int, rectangle: Rectangle, head: int) -> _Side:
    some = blocks[rectangle.keys.start // size : rectangle.keys.stop // size]
    rows = (start[some, head][:, None] + torch.arange(size, device=start.device)).flatten()
    return _Side(rows, len(rows), slice(head, head + 1))


def _sides(plan: DensePlan, keys: Keys, *starts: Tensor) -> Iterator[list[_Side]]:
    """For each rectangle and KV head: its queries, then its keys in each of these buffers."""
    queries, heads, part = plan.work.queries, plan.work.heads, plan.part(keys.part)
    group, size = heads.query // heads.kv, queries.documents.block_size
    for rectangle in part.rectangles:
        for head in keys.kv_heads:
            rows = queries.order[rectangle.queries]
            yield [
                _Side(rows, rectangle.height, slice(head * group, (head + 1) * group)),
                *(_key_side(start, part.blocks_on_device, size, rectangle, head) for start in starts),
            ]


def forward(plan: DensePlan, q: Tensor, scale: float, out: Tensor, lse: Tensor, keys: Keys) -> None:
    """Goes on from `out`, in float32, and `lse`."""
    for rows, columns in _sides(plan, keys, keys.start):
        piece, piece_lse = attend(rows.take(q), columns.take(keys.k), columns.take(keys.v), scale)
        rows.add(out, piece, (lse, piece_lse.contiguous()))


def backward(
    plan: DensePlan,
    q: Tensor,
    lse: Tensor,
    scale: float,
    upstream: Upstream,
    dq: Tensor,
    interleaved: bool,
    keys: Keys,
) -> None:
    """Adds to `dq`, in float32, and to the keys' gradients."""
    assert keys.grads is not None
    for rows, columns, targets in _sides(plan, keys, keys.start, keys.grads.start):
        terms = differentiate(
            rows.take(upstream.dout), rows.take(q), columns.take(keys.k), columns.take(keys.v),
            rows.take(upstream.out), rows.take_lse(lse), scale,
        )  # fmt: skip
        rows.add(dq, terms[0], interleaved=interleaved)
        targets.add(keys.grads.dk, terms[1])
        targets.add(keys.grads.dv, terms[2])
