"""Attention of each edge to its one block. `merge` combines a query's edges."""

import triton
import triton.language as tl

from msa_dist.kernels.backend import Keys
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import (
    LOG2_E,
    Launch,
    Problem,
    last_visible_key,
    load_tile,
    log2,
    read_block,
    read_task,
    rows_of,
    store_partial,
)
from msa_dist.kernels.triton.merge import Partials
from msa_dist.kernels.triton.wide_heads import load_slice, sliced_product


@triton.jit(do_not_specialize=["begin", "end", "base"])
def _partial_attention_kernel(
    tasks,
    begin,
    end,
    base,
    q,
    k,
    v,
    key_start,
    partial_out,
    partial_lse,
    scale,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,  # of a slice, if heads are wide
):
    head, block, edge_rows, edges, place = read_task(tasks, begin, end, base)
    if edges == 0:
        return
    own_start, length, diagonal = read_block(tasks, block, edge_rows, edges)
    kv_head = head // (index_heads // kv_heads)
    keys = tl.arange(0, BLOCK)
    key_rows = tl.load(key_start + block * kv_heads + kv_head) + keys
    if COLUMNS is None:
        k_tile = load_tile(k, key_rows, kv_head, keys < length, dim)
        if partial_out is not None:
            v_tile = load_tile(v, key_rows, kv_head, keys < length, dim)
    if partial_out is not None:
        partial_out += place * group * dim
    partial_lse += place * group
    scale *= LOG2_E

    for first in range(0, edges * group, ROWS):
        pairs = first + tl.arange(0, ROWS)  # of an edge and a query head
        live = pairs < edges * group
        rows = tl.load(edge_rows + pairs // group, live, other=0)
        heads = head * group + pairs % group
        if COLUMNS is None:
            scores = tl.dot(load_tile(q, rows, heads, live, dim), tl.trans(k_tile))  # [ROWS, BLOCK]
        else:
            scores = sliced_product(q, rows, heads, live, k, key_rows, kv_head, keys < length, dim, COLUMNS)
        if diagonal:
            visible = keys[None, :] <= last_visible_key(rows, own_start, length)[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        peak = tl.max(scores, axis=1) * scale
        weights = tl.exp2(scores * scale - peak[:, None])
        total = tl.sum(weights, axis=1)
        tl.store(partial_lse + pairs, peak + log2(total), live)
        if COLUMNS is not None:
            for column in range(0, dim, COLUMNS):
                v_slice = load_slice(v, key_rows, kv_head, keys < length, column, dim, COLUMNS)
                out = tl.dot(weights.to(v_slice.dtype), v_slice) * (1 / total)[:, None]
                store_partial(partial_out, pairs, live, out, 0, dim, False, column)
        elif partial_out is not None:
            out = tl.dot(weights.to(v_tile.dtype), v_tile) * (1 / total)[:, None]
            store_partial(partial_out, pairs, live, out, 0, dim, False)


def partial_attention(launch: Launch, problem: Problem, keys: Keys, partials: Partials) -> None:
    """Without `partials.values` it finds only the log-sum-exps."""
    tiles = tuning.forward(problem.block_size, problem.dim)
    k, v = rows_of(keys.k), None if partials.values is None else rows_of(keys.v)
    _partial_attention_kernel[(launch.programs,)](
        launch.tasks, launch.begin, launch.end, launch.base,
        problem.q, k, v, keys.start.contiguous(), partials.values, partials.lse, problem.scale,
        *problem.sizes, BLOCK=problem.block_size, ROWS=tiles.rows, COLUMNS=tuning.slice_columns(problem.dim),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
