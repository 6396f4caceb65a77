"""Recomputes each task's probabilities, for attention's gradients and for the indexer's teacher."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Keys
from msa_dist.kernels.geometry import ceil_div, power_of_two
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import (
    LOG2_E,
    PROBABILITY_SCALE,
    Launch,
    Problem,
    Rows,
    add_tile,
    end_turn,
    last_visible_key,
    load_tile,
    read_block,
    read_task,
    rows_of,
    store_partial,
    wait_turn,
)
from msa_dist.kernels.triton.statistics import load_statistics
from msa_dist.kernels.triton.wide_heads import Scores, add_key_gradients, load_slice, sliced_product


class QuerySide(NamedTuple):
    """What a backward reads and writes for its queries. `dout` comes with one of `dq` and `partial_dq`."""

    statistics: Tensor
    dout: Rows | None = None
    dq: Rows | None = None  # added to atomically: float32, or `QuerySums.scaled` if the kernel `adds_scaled`
    partial_dq: Tensor | None = None  # [edges, group, dim], to be merged
    stored: Scores | None = None  # if heads are wide


@triton.jit(do_not_specialize=["begin", "end", "base", "first_key", "window"])
def _gradients_kernel(
    tasks,
    begin,
    end,
    base,
    turns,
    first_key,
    window,
    q,
    k,
    v,
    key_start,
    statistics,
    dout,
    dq,
    partial_dq,
    stored,
    dk,
    dv,
    grad_start,
    teacher,
    scale,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,  # of a slice, if heads are wide
):
    EDGES: tl.constexpr = ROWS // HEADS
    head_tiles: tl.constexpr = (group + HEADS - 1) // HEADS
    holds_sums: tl.constexpr = dout is not None and COLUMNS is None
    head, block, edge_rows, edges, place = read_task(tasks, begin, end, base)
    if edges == 0:
        return
    own_start, length, diagonal = read_block(tasks, block, edge_rows, edges)
    if window is not None:
        # A query at this position is the first that no longer sees the block's first key.
        horizon = tl.load(tasks.blocks + 3 * block + 2) * BLOCK + window
    kv_head = head // (index_heads // kv_heads)
    if KEYS == BLOCK:
        first_key = 0
    keys = first_key + tl.arange(0, KEYS)
    key_rows = tl.load(key_start + block * kv_heads + kv_head) + keys
    if COLUMNS is None:
        k_tile = load_tile(k, key_rows, kv_head, keys < length, dim)
    if holds_sums:
        v_tile = load_tile(v, key_rows, kv_head, keys < length, dim)
        dk_tile = tl.zeros(k_tile.shape, tl.float32)
        dv_tile = tl.zeros(k_tile.shape, tl.float32)
    if partial_dq is not None:
        partial_dq += place * group * dim
    if teacher is not None:
        teacher += place * head_tiles * BLOCK

    # The order of the five products is the one that spills the fewest registers.
    for tile in range(tl.cdiv(edges, EDGES) * head_tiles):
        first_edge = tile // head_tiles * EDGES
        edge = first_edge + tl.arange(0, ROWS) // HEADS
        member = tile % head_tiles * HEADS + tl.arange(0, ROWS) % HEADS
        live = edge < edges
        if group % HEADS != 0:
            live &= member < group
        rows = tl.load(edge_rows + edge, live, other=0)
        query_heads = head * group + member
        lse, delta, row, position = load_statistics(statistics, rows, query_heads, live, index_heads * group)

        # Scores are [KEYS, ROWS], so that they feed the dK and dV products straight from registers.
        if COLUMNS is None:
            q_tile = load_tile(q, rows, query_heads, live, dim)
            scores = tl.dot(k_tile, tl.trans(q_tile))
        else:
            scores = sliced_product(
                k, key_rows, kv_head, keys < length, q, rows, query_heads, live, dim, COLUMNS
            )
        if holds_sums:
            dout_tile = load_tile(dout, rows, query_heads, live, dim)
        if diagonal:
            visible = keys[:, None] <= last_visible_key(row, own_start, length)[None, :]
            scores = tl.where(visible, scores, -float("inf"))
        if window is not None:
            scores = tl.where(keys[:, None] > (position - horizon)[None, :], scores, -float("inf"))
        # A dead row gets probabilities of one, but its q, dout and delta are zero, so it adds no gradient.
        probabilities = tl.exp2(scores * (scale * LOG2_E) - lse[None, :])
        if group % HEADS != 0:
            probabilities = tl.where((member < group)[None, :], probabilities, 0.0)

        if holds_sums:
            dv_tile = tl.dot(probabilities.to(q_tile.dtype), dout_tile, dv_tile)
        if teacher is not None:
            summed = tl.sum(tl.reshape(probabilities, [KEYS, EDGES, HEADS]), axis=2)
            tile_edges = first_edge + tl.arange(0, EDGES)
            targets = (
                teacher + ((tile_edges * head_tiles + tile % head_tiles) * BLOCK)[None, :] + keys[:, None]
            )
            tl.store(targets, summed * (PROBABILITY_SCALE / group), (tile_edges < edges)[None, :])
        if holds_sums:
            d_probabilities = tl.dot(v_tile, tl.trans(dout_tile))
            d_scores = (probabilities * (d_probabilities - delta[None, :])).to(q_tile.dtype)
            dq_tile = tl.trans(tl.dot(tl.trans(k_tile), d_scores)) * scale
            dk_tile = tl.dot(d_scores, q_tile, dk_tile)
            if partial_dq is None:
                add_tile(dq, rows, query_heads, live, dq_tile, dim)
            else:
                store_partial(partial_dq, edge * group + member, live, dq_tile, first_key, dim, KEYS < BLOCK)
        elif dout is not None:
            pairs = edge * group + member
            offsets = ((place * group + pairs) * BLOCK)[None, :] + keys[:, None]
            tl.store(stored.probabilities + offsets, probabilities, live[None, :])
            d_probabilities = sliced_product(
                v, key_rows, kv_head, keys < length, dout, rows, query_heads, live, dim, COLUMNS
            )
            d_scores = (probabilities * (d_probabilities - delta[None, :])).to(q.data.dtype.element_ty)
            tl.store(stored.d_scores + offsets, d_scores, live[None, :])
            for column in range(0, dim, COLUMNS):
                k_slice = load_slice(k, key_rows, kv_head, keys < length, column, dim, COLUMNS)
                dq_slice = tl.dot(tl.trans(d_scores), k_slice) * scale
                if partial_dq is None:
                    add_tile(dq, rows, query_heads, live, dq_slice, dim, column)
                else:
                    store_partial(partial_dq, pairs, live, dq_slice, first_key, dim, KEYS < BLOCK, column)

    if holds_sums:
        grad_rows = tl.load(grad_start + block * kv_heads + kv_head) + keys
        wait_turn(turns, tasks, begin)
        add_tile(dk, grad_rows, kv_head, keys < length, dk_tile * scale, dim)
        add_tile(dv, grad_rows, kv_head, keys < length, dv_tile, dim)
        end_turn(turns)


def _heads_per_tile(tiles: tuning.Tiles, group: int) -> int:
    return min(tiles.rows, power_of_two(group))


def teacher_terms(block_size: int, dim: int, group: int) -> int:
    """The teacher of an edge is the sum of this many stored rows: one, unless its heads overflow a tile."""
    return ceil_div(group, _heads_per_tile(tuning.backward(block_size, dim), group))


def recompute(launch: Launch, problem: Problem, keys: Keys, side: QuerySide, teacher: Tensor | None) -> None:
    """Adds to the gradients if `side.dout` is given, and writes `[edges, terms, block]` if `teacher` is."""
    tiles = tuning.backward(problem.block_size, problem.dim)
    key_grads: tuple[Rows | Tensor | None, ...] = (None, None, None)
    if side.dout is not None:
        assert keys.grads is not None
        assert keys.grads.dk.stride(2) == keys.grads.dv.stride(2) == 1
        key_grads = rows_of(keys.grads.dk), rows_of(keys.grads.dv), keys.grads.start.contiguous()
    for first_key in range(0, problem.block_size, tiles.keys):
        _gradients_kernel[(launch.programs,)](
            launch.tasks, launch.begin, launch.end, launch.base, launch.new_turns(), first_key,
            problem.window, problem.q, rows_of(keys.k), rows_of(keys.v), keys.start.contiguous(),
            *side, *key_grads, teacher, problem.scale, *problem.sizes,
            BLOCK=problem.block_size, ROWS=tiles.rows, HEADS=_heads_per_tile(tiles, problem.heads.group),
            KEYS=tiles.keys, COLUMNS=tuning.slice_columns(problem.dim),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    if side.stored and side.dout and keys.grads:
        add_key_gradients(launch, problem, side.stored, side.dout, keys.grads)
