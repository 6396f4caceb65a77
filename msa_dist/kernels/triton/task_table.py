"""The kernels that make a `SparsePlan`, around torch's sorts and its compaction."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Work
from msa_dist.kernels.geometry import ceil_div, upload
from msa_dist.kernels.triton.access import Tasks

_TILE = 1024


class Cuts(NamedTuple):
    chunk_rows: int
    chunks: int
    task_edges: int
    most_tasks: int


@triton.jit(do_not_specialize=["edges", "rows", "chunk_rows", "chunks", "blocks", "unused"])
def _edge_keys_kernel(
    indices,
    first_block,
    block_part,
    keys,
    edges,
    rows,
    chunk_rows,
    chunks,
    blocks,
    unused,
    heads: tl.constexpr,
    topk: tl.constexpr,
    TILE: tl.constexpr,
):
    edge = tl.program_id(0) * TILE + tl.arange(0, TILE)
    head, row = edge // topk // rows, edge // topk % rows
    selected = tl.load(indices + (row * heads + head) * topk + edge % topk, edge < edges, other=-1)
    block = selected + tl.load(first_block + row)
    if block_part is not None:
        head += tl.load(block_part + block, selected >= 0, other=0) * heads
    segment = (head * chunks + row // chunk_rows).to(keys.dtype.element_ty)
    tl.store(keys + edge, tl.where(selected >= 0, segment * blocks + block, unused), edge < edges)


@triton.jit(do_not_specialize=["edges", "rows", "unused", "first_leap"])
def _places_kernel(
    keys,
    order,
    places,
    edge_rows,
    starts_task,
    edges,
    rows,
    unused,
    first_leap,
    topk: tl.constexpr,
    task_edges: tl.constexpr,
    TILE: tl.constexpr,
):
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = place < edges
    edge = tl.load(order + place, live, other=0).to(tl.int32)
    tl.store(places + edge, place, live)
    tl.store(edge_rows + place, edge // topk % rows, live)

    # Cut from each run's end, so the short task comes first and seldom waits its turn behind a long one.
    key = tl.load(keys + place, live, other=0)
    left, in_full_tasks, leap = tl.where(key == unused, 0, edges - place), tl.zeros_like(place), first_leap
    while leap >= task_edges:
        last = in_full_tasks + leap - 1
        in_full_tasks += tl.where(tl.load(keys + place + last, last < left, other=-1) == key, leap, 0)
        leap //= 2
    ends_even = tl.load(keys + place + in_full_tasks, in_full_tasks < left, other=-1) != key
    starts_run = tl.load(keys + place - 1, live & (place > 0), other=-1) != key
    tl.store(starts_task + place, starts_run | (ends_even & (in_full_tasks > 0)), live)


@triton.jit
def _count_below(ascending, length, values):
    count, leap = tl.zeros(values.shape, tl.int32), 1 << 30
    while leap > 0:
        inside = leap <= length - count
        count += tl.where(inside & (tl.load(ascending + count + (leap - 1), inside) < values), leap, 0)
        leap //= 2
    return count


@triton.jit(do_not_specialize=["edges", "tasks", "segments", "chunks", "blocks"])
def _task_table_kernel(
    keys,
    edge_rows,
    firsts,
    table,
    turn,
    bounds,
    edges,
    tasks,
    segments,
    chunks,
    blocks,
    heads: tl.constexpr,
    TILE: tl.constexpr,
):
    """After the last task, `firsts` has the first unused edge, and then `edges`."""
    number = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = number < tasks
    first = tl.load(firsts + number, live, other=0)
    key = tl.load(keys + tl.minimum(first, edges - 1))
    segment, entry = key // blocks, table + 5 * number.to(tl.int64)
    count = tl.where(live & (segment < segments), tl.load(firsts + number + 1, live) - first, 0)
    tl.store(entry, segment // chunks % heads, live)
    tl.store(entry + 1, key % blocks, live)
    tl.store(entry + 2, first, live)
    tl.store(entry + 3, count, live)
    tl.store(entry + 4, first, live)
    # Neighbouring queries take the same blocks, so tasks near the same row find each other's queries in L2.
    middle_row = tl.load(edge_rows + first + count // 2, count > 0, other=0)
    tl.store(turn + number, (tl.where(count > 0, segment, segments).to(tl.int64) << 32) + middle_row, live)

    if tl.program_id(0) * TILE <= segments:
        first_edge = _count_below(keys, edges, number.to(tl.int64) * blocks)
        tl.store(bounds + 2 * number, _count_below(firsts, tasks + 1, first_edge), number <= segments)
        tl.store(bounds + 2 * number + 1, first_edge, number <= segments)


def make_tasks(work: Work, indices: Tensor, cuts: Cuts) -> tuple[Tasks, Tensor]:
    """Also returns `[heads, rows, topk]`: each edge's sorted place, with unused slots last."""
    (rows, heads, topk), edges, queries = indices.shape, indices.numel(), work.queries
    blocks, segments = queries.documents.blocks, work.parts * heads * cuts.chunks
    grid, unused = (ceil_div(edges, _TILE),), segments * blocks

    keys = indices.new_empty(edges, dtype=torch.int32 if unused < 2**31 else torch.int64)
    block_part = upload(work.block_part, indices.device) if work.parts > 1 else None
    _edge_keys_kernel[grid](
        indices.contiguous(), queries.first_block, block_part, keys,
        edges, rows, cuts.chunk_rows, cuts.chunks, blocks, unused, heads, topk, TILE=_TILE,
    )  # fmt: skip
    keys, order = keys.sort(stable=True)

    places, edge_rows = indices.new_empty(heads, rows, topk), indices.new_empty(edges)
    starts_task = indices.new_empty(edges, dtype=torch.bool)
    # A run of equal keys has at most one edge for each row of a chunk.
    first_leap = (cuts.task_edges << (cuts.chunk_rows // cuts.task_edges).bit_length()) // 2
    _places_kernel[grid](
        keys, order, places, edge_rows, starts_task, edges, rows, unused, first_leap, topk, cuts.task_edges,
        TILE=_TILE,
    )  # fmt: skip
    del order

    firsts = starts_task.nonzero_static(size=cuts.most_tasks + 1, fill_value=edges)
    table, bounds = indices.new_empty(cuts.most_tasks, 5), indices.new_empty(segments + 1, 2)
    turn = indices.new_empty(cuts.most_tasks, dtype=torch.int64)
    _task_table_kernel[(ceil_div(max(cuts.most_tasks, segments + 1), _TILE),)](
        keys, edge_rows, firsts, table, turn, bounds,
        edges, cuts.most_tasks, segments, cuts.chunks, blocks, heads, TILE=_TILE,
    )  # fmt: skip
    return Tasks(table.index_select(0, turn.argsort(stable=True)), edge_rows, bounds, queries.table), places
