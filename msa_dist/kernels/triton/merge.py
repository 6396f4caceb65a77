"""Combines the partial results of each query's edges, always in slot order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import LN_2, LOG2_E, deinterleaved, tile_mask
from msa_dist.kernels.triton.sparse_plan import Merge, SparsePlan

_AFTER_TILES = tuning.Tiles(16, 0, 4, 1)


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
    begun: bool = False  # rows whose `lse` is not -inf hold one more partial, and none is unfinished


@triton.jit
def _find_partials(places, live, members, slots, first_place, end_place, group, topk):
    """`[rows, slots]`: each edge's place, whether scratch holds it, and where."""
    place = tl.load(places[:, None] + slots, live[:, None] & (slots < topk), other=2**31 - 1)
    present = (place >= first_place) & (place < end_place)
    return place, present, (place - first_place).to(tl.int64) * group + members[:, None]


@triton.jit
def _sum_partials(values, present, sources, weights, dim: tl.constexpr, DIM: tl.constexpr):
    columns, mask = tl.arange(0, DIM)[None, None, :], present[:, :, None]
    if dim != DIM:
        mask = mask & (columns < dim)
    terms = tl.load(values + sources[:, :, None] * dim + columns, mask, other=0.0).to(tl.float32)
    if weights is not None:
        terms *= weights[:, :, None]
    return tl.sum(terms, axis=1)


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

    slots, places = tl.arange(0, SLOTS)[None, :], places + units * topk
    first_place, end_place = tl.load(bounds + 2 * begin + 1), tl.load(bounds + 2 * end + 1)
    place, present, sources = _find_partials(
        places, live, members, slots, first_place, end_place, group, topk
    )
    if unfinished is not None:
        # Merges come in the order of places, so a row's own tell whether it has begun and will go on.
        used = place < tl.load(bounds + 2 * segments + 1)
        when = tl.where(present, 1, tl.where(place < first_place, 1 << 8, tl.where(used, 1 << 16, 0)))
        counts = tl.sum(when, axis=1)
        live &= (counts & 255 > 0) | (counts == 0)
        resumes, continues = live & (counts >> 8 & 255 > 0), live & (counts >> 16 > 0)

    weights = None
    if partial_lse is not None:
        edge_lse = tl.load(partial_lse + sources, present, other=-float("inf"))
        peak = tl.max(edge_lse, axis=1)
        if begun:
            resumes = live
        if begun or unfinished is not None:
            earlier_lse = tl.load(lse + targets, resumes, other=-float("inf")) * LOG2_E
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
        offsets = targets[:, None] * dim + tl.arange(0, DIM)[None, :]
        if begun:
            merged = tl.load(values + offsets, tile_mask(earlier_lse != -float("inf"), dim, DIM), other=0.0)
            merged *= earlier_weight[:, None]
            # Shared tiles leave a row few edges, and registers for all slots would keep few rows in flight.
            for slot in range(tl.max(tl.where(present, slots + 1, 0))):
                one = tl.full([1, 1], slot, tl.int32)
                _, here, source = _find_partials(
                    places, live, members, one, first_place, end_place, group, topk
                )
                weight = tl.exp2(tl.load(partial_lse + source, here, other=-float("inf")) - peak[:, None])
                merged += _sum_partials(partial_values, here, source, weight, dim, DIM)
        else:
            merged = _sum_partials(partial_values, present, sources, weights, dim, DIM)
        if interleaved:
            merged = deinterleaved(merged)
        if unfinished is not None:
            earlier = tl.load(unfinished + offsets, tile_mask(resumes, dim, DIM), other=0.0)
            merged += earlier if partial_lse is None else earlier * earlier_weight[:, None]
        if partial_lse is not None:
            merged *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        if unfinished is not None:
            tl.store(unfinished + offsets, merged, tile_mask(continues, dim, DIM))
            live &= ~continues
        if begun:
            tl.debug_barrier()  # other warps may have yet to read the tile's result
        tl.store(values + offsets, merged, tile_mask(live, dim, DIM))


def merge_partials(plan: SparsePlan, step: Merge, partials: Partials, totals: Totals) -> None:
    index_heads, rows, topk = plan.places.shape
    group, dim = (1, 1) if partials.values is None else partials.values.shape[1:]
    slots, padded_dim = power_of_two(topk), power_of_two(dim)
    tiles = _AFTER_TILES if totals.begun else tuning.merge(slots, padded_dim)
    _merge_kernel[(ceil_div(len(step.units) * group, tiles.rows),)](
        plan.places, plan.tasks.bounds, step.begin, step.end, plan.segments,
        step.units.start, step.units.stop, rows,
        partials.values, partials.lse, *totals, group, index_heads, topk, dim, partials.interleaved,
        ROWS=tiles.rows, DIM=padded_dim, SLOTS=slots, num_warps=tiles.warps,
    )  # fmt: skip
