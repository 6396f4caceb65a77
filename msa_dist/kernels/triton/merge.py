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
    # Each 32 columns are a 4 x 4 grid of pairs, transposed, as a tensor core's threads hold them.
    interleaved: bool = False


class Totals(NamedTuple):
    """Where merged results go. All are contiguous, and may start uninitialised."""

    values: Tensor | None  # [rows, query heads, dim]
    lse: Tensor | None
    unfinished: Tensor | None = None  # float32 as `values`: rows whose edges span several merges wait here
    begun: bool = False  # rows whose `lse` is not -inf hold a result to go on from


@triton.jit(do_not_specialize=["begin", "end", "segments", "first_unit", "end_unit", "rows"])
def _merge_kernel(
    places,
    bounds,
    begin,
    end,
    segments,
    first_unit,
    end_unit,
    rows,
    partial_values,
    partial_lse,
    values,
    lse,
    unfinished,
    begun: tl.constexpr,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    topk: tl.constexpr,
    dim: tl.constexpr,
    interleaved: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
):
    pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)  # of a unit and a query head
    units = first_unit + (pairs // group).to(tl.int32)
    members = (pairs % group).to(tl.int32)
    live = units < end_unit
    targets = ((units % rows).to(tl.int64) * index_heads + units // rows) * group + members

    slots = tl.arange(0, SLOTS)[None, :]
    first_place, end_place = tl.load(bounds + 2 * begin + 1), tl.load(bounds + 2 * end + 1)
    place = tl.load(places + units[:, None] * topk + slots, live[:, None] & (slots < topk), other=2**31 - 1)
    present = (place >= first_place) & (place < end_place)  # [ROWS, SLOTS]
    sources = (place - first_place).to(tl.int64) * group + members[:, None]
    if unfinished is not None:
        # Merges come in the order of places, so a row's own tell whether it has begun and will go on.
        used = place < tl.load(bounds + 2 * segments + 1)
        when = tl.where(present, 1, tl.where(place < first_place, 1 << 8, tl.where(used, 1 << 16, 0)))
        counts = tl.sum(when, axis=1)
        live &= (counts & 255 > 0) | (counts == 0)
        resumes, continues = live & (counts >> 8 & 255 > 0), live & (counts >> 16 > 0)

    if partial_lse is not None:
        edge_lse = tl.load(partial_lse + sources, present, other=-float("inf"))
        peak = tl.max(edge_lse, axis=1)
        if begun:
            earlier_lse = tl.load(lse + targets, live, other=-float("inf")) * LOG2_E
            from_values = earlier_lse != -float("inf")
            live &= ~from_values | (tl.max(present.to(tl.int32), axis=1) > 0)
            if unfinished is not None:
                from_values &= ~resumes
        elif unfinished is not None:
            earlier_lse = tl.load(lse + targets, resumes, other=-float("inf")) * LOG2_E
        if begun or unfinished is not None:
            peak = tl.maximum(peak, earlier_lse)
        peak = tl.where(peak == -float("inf"), 0.0, peak)
        weights = tl.exp2(edge_lse - peak[:, None])
        total = tl.sum(weights, axis=1)
        if begun or unfinished is not None:
            earlier_weight = tl.exp2(earlier_lse - peak)
            total += earlier_weight
            # Several warps read each earlier log-sum-exp, and one overwrites it.
            tl.debug_barrier()
        tl.store(lse + targets, (peak + tl.log2(total)) * LN_2, live)

    if partial_values is not None:
        columns = tl.arange(0, DIM)
        mask = present[:, :, None]
        if dim != DIM:
            mask = mask & (columns < dim)[None, None, :]
        edge_values = tl.load(
            partial_values + sources[:, :, None] * dim + columns[None, None, :], mask, other=0.0
        )
        edge_values = edge_values.to(tl.float32)
        if partial_lse is not None:
            edge_values *= weights[:, :, None]
        merged = tl.sum(edge_values, axis=1)
        if interleaved:
            grid = tl.reshape(merged, [ROWS, DIM // 32, 4, 4, 2])
            merged = tl.reshape(tl.permute(grid, [0, 1, 3, 2, 4]), [ROWS, DIM])
        offsets = targets[:, None] * dim + columns[None, :]
        if unfinished is not None:
            earlier = tl.load(unfinished + offsets, tile_mask(resumes, dim, DIM), other=0.0)
            merged += earlier if partial_lse is None else earlier * earlier_weight[:, None]
        if begun:
            shared = tl.load(values + offsets, tile_mask(live & from_values, dim, DIM), other=0.0)
            merged += shared * earlier_weight[:, None]
        if partial_lse is not None:
            merged *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        if unfinished is not None:
            tl.store(unfinished + offsets, merged, tile_mask(continues, dim, DIM))
            live &= ~continues
        tl.store(values + offsets, merged, tile_mask(live, dim, DIM))


def merge_partials(plan: SparsePlan, step: Merge, partials: Partials, totals: Totals) -> None:
    index_heads, rows, topk = plan.places.shape
    group, dim = (1, 1) if partials.values is None else partials.values.shape[1:]
    slots, padded_dim = triton.next_power_of_2(topk), triton.next_power_of_2(dim)
    tiles = tuning.merge(slots, padded_dim)
    _merge_kernel[(triton.cdiv(len(step.units) * group, tiles.rows),)](
        plan.places, plan.tasks.bounds, step.begin, step.end, plan.segments,
        step.units.start, step.units.stop, rows,
        partials.values, partials.lse, *totals, group, index_heads, topk, dim, partials.interleaved,
        ROWS=tiles.rows, DIM=padded_dim, SLOTS=slots, num_warps=tiles.warps,
    )  # fmt: skip
