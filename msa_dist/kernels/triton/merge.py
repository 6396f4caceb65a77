"""Combines the partial results of each query's edges, always in slot order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import LN_2, LOG2_E, tile_mask
from msa_dist.kernels.triton.sparse_plan import Merge, SparsePlan


class Partials(NamedTuple):
    """One result for each edge in scratch."""

    values: Tensor | None  # [edges, group, dim]
    lse: Tensor | None  # [edges, group], in base 2. Without it, merging is a plain sum.
    # Each 32 columns are a 4 x 4 grid of pairs, transposed: the order in which a tensor core's threads hold them.
    interleaved: bool = False


@triton.jit(do_not_specialize=["begin", "end", "first_unit", "end_unit", "rows"])
def _merge_kernel(
    places,
    bounds,
    begin,
    end,
    first_unit,
    end_unit,
    rows,
    partial_out,
    partial_lse,
    out,
    lse,
    group: tl.constexpr,
    selecting: tl.constexpr,
    topk: tl.constexpr,
    dim: tl.constexpr,
    accumulate: tl.constexpr,
    interleaved: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
):
    pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)  # of a unit and a query head
    units = first_unit + (pairs // group).to(tl.int32)
    members = (pairs % group).to(tl.int32)
    live = units < end_unit
    targets = ((units % rows).to(tl.int64) * selecting + units // rows) * group + members

    slots = tl.arange(0, SLOTS)[None, :]
    first_place = tl.load(bounds + 2 * begin + 1)
    place = tl.load(places + units[:, None] * topk + slots, live[:, None] & (slots < topk), other=-1)
    present = (place >= first_place) & (place < tl.load(bounds + 2 * end + 1))  # [ROWS, SLOTS]
    sources = (place - first_place).to(tl.int64) * group + members[:, None]
    if accumulate:
        live = tl.max(present.to(tl.int32), axis=1) > 0

    if partial_lse is not None:
        edge_lse = tl.load(partial_lse + sources, present, other=-float("inf"))
        peak = tl.max(edge_lse, axis=1)
        if accumulate:
            earlier_lse = tl.load(lse + targets, live, other=-float("inf")) * LOG2_E
            peak = tl.maximum(peak, earlier_lse)
        peak = tl.where(peak == -float("inf"), 0.0, peak)
        weights = tl.exp2(edge_lse - peak[:, None])
        total = tl.sum(weights, axis=1)
        if accumulate:
            earlier_weight = tl.exp2(earlier_lse - peak)
            total += earlier_weight

    if partial_out is not None:
        columns = tl.arange(0, DIM)
        mask = present[:, :, None]
        if dim != DIM:
            mask = mask & (columns < dim)[None, None, :]
        edge_out = tl.load(partial_out + sources[:, :, None] * dim + columns[None, None, :], mask, other=0.0)
        out_targets, out_mask = out + targets[:, None] * dim + columns[None, :], tile_mask(live, dim, DIM)
        edge_out = edge_out.to(tl.float32)
        if partial_lse is not None:
            edge_out *= weights[:, :, None]
        merged = tl.sum(edge_out, axis=1)
        if interleaved:
            grid = tl.reshape(merged, [ROWS, DIM // 32, 4, 4, 2])
            merged = tl.reshape(tl.permute(grid, [0, 1, 3, 2, 4]), [ROWS, DIM])
        if partial_lse is None:
            if accumulate:
                merged += tl.load(out_targets, out_mask)
        else:
            if accumulate:
                merged += tl.load(out_targets, out_mask) * earlier_weight[:, None]
            merged *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        tl.store(out_targets, merged, out_mask)

    if partial_lse is not None:
        if accumulate:
            # Several warps read each earlier log-sum-exp, and one overwrites it.
            tl.debug_barrier()
        tl.store(lse + targets, (peak + tl.log2(total)) * LN_2, live)


def merge_partials(
    plan: SparsePlan,
    step: Merge,
    partials: Partials,
    out: Tensor | None,
    lse: Tensor | None,
    accumulate: bool,
) -> None:
    """`out` and `lse` are contiguous.

    With `accumulate` it includes what they hold already, and touches only rows that have an edge in scratch.
    """
    selecting, rows, topk = plan.places.shape
    group, dim = (1, 1) if partials.values is None else partials.values.shape[1:]
    slots, padded_dim = triton.next_power_of_2(topk), triton.next_power_of_2(dim)
    tiles = tuning.merge(slots, padded_dim)
    _merge_kernel[(triton.cdiv(len(step.units) * group, tiles.rows),)](
        plan.places, plan.tasks.bounds, step.begin, step.end, step.units.start, step.units.stop, rows,
        partials.values, partials.lse, out, lse,
        group, selecting, topk, dim, accumulate, partials.interleaved,
        ROWS=tiles.rows, DIM=padded_dim, SLOTS=slots, num_warps=tiles.warps,
    )  # fmt: skip
