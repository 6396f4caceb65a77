"""Holds the indexer's distribution against the teacher that `gradients` has just written."""

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import IndexLoss
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import (
    LN_2,
    LOG2_E,
    PROBABILITY_SCALE,
    Launch,
    add_tile,
    end_turn,
    last_visible_key,
    load_tile,
    log2,
    read_block,
    read_task,
    rows_of,
    store_partial,
    wait_turn,
)
from msa_dist.kernels.triton.statistics import load_statistics


@triton.jit(do_not_specialize=["begin", "end", "base", "first_key"])
def _index_loss_kernel(
    tasks,
    begin,
    end,
    base,
    turns,
    first_key,
    index_q,
    index_k,
    key_blocks,
    statistics,
    teacher,
    divergences,
    weight,
    d_index_q,
    d_index_k,
    partial_dq,
    scale,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    terms: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    head, block, edge_rows, edges, place = read_task(tasks, begin, end, base)
    if edges == 0:
        return
    own_start, length, diagonal = read_block(tasks, block, edge_rows, edges)
    key_head = head // (heads // key_heads)
    if KEYS == BLOCK:
        first_key = 0
    keys = first_key + tl.arange(0, KEYS)
    key_rows = tl.load(key_blocks + 3 * block) + keys
    k_tile = load_tile(index_k, key_rows, key_head, keys < length, dim)
    teacher += place * terms * BLOCK
    divergence = tl.zeros([KEYS], tl.float32)
    if weight is not None:
        grad_scale = tl.load(weight) * scale / PROBABILITY_SCALE
        dk_tile = tl.zeros(k_tile.shape, tl.float32)
    if partial_dq is not None:
        partial_dq += place * dim

    for first in range(0, edges, ROWS):
        edge = first + tl.arange(0, ROWS)
        live = edge < edges
        rows = tl.load(edge_rows + edge, live, other=0)
        q_tile = load_tile(index_q, rows, head, live, dim)
        lse, _delta, row, _position = load_statistics(statistics, rows, head, live, heads)
        scores = tl.dot(k_tile, tl.trans(q_tile))  # [KEYS, ROWS]
        if diagonal:
            visible = keys[:, None] <= last_visible_key(row, own_start, length)[None, :]
            scores = tl.where(visible, scores, -float("inf"))
        log_student = scores * (scale * LOG2_E) - lse[None, :]

        sources = teacher + (edge * terms * BLOCK)[None, :] + keys[:, None]
        target = tl.load(sources, live[None, :], other=0.0).to(tl.float32)
        for term in tl.static_range(1, terms):
            target += tl.load(sources + term * BLOCK, live[None, :], other=0.0)

        if divergences is not None:
            share = target * (1 / PROBABILITY_SCALE)
            divergence += tl.sum(tl.where(share == 0, 0.0, share * (log2(share) - log_student)), axis=1)
        if weight is not None:
            d_scores = (tl.exp2(log_student) * PROBABILITY_SCALE - target).to(q_tile.dtype)
            dk_tile = tl.dot(d_scores, q_tile, dk_tile)
            dq_tile = tl.trans(tl.dot(tl.trans(k_tile), d_scores)) * grad_scale
            if partial_dq is None:
                add_tile(d_index_q, rows, head, live, dq_tile, dim)
            else:
                store_partial(partial_dq, edge, live, dq_tile, first_key, dim, KEYS < BLOCK)

    if divergences is not None:
        tl.store(divergences + tl.program_id(0), tl.sum(divergence) * LN_2)
    if weight is not None:
        wait_turn(turns, tasks, begin)
        add_tile(d_index_k, key_rows, key_head, keys < length, dk_tile * grad_scale, dim)
        end_turn(turns)


def learn(
    launch: Launch, index: IndexLoss, statistics: Tensor, teacher: Tensor, partial_dq: Tensor | None
) -> None:
    """The index queries' gradient goes to `partial_dq`, `[edges, 1, dim]`, if that is given."""
    _, heads, dim = index.index_q.shape
    _, terms, block_size = teacher.shape
    tiles = tuning.index_loss(block_size, dim)
    grads = index.grads
    outputs = (
        (None,) * 3 if grads is None else (grads.weight, rows_of(grads.d_index_q), rows_of(grads.d_index_k))
    )
    for first_key in range(0, block_size, tiles.keys):
        divergences = None if index.divergence is None else statistics.new_zeros(launch.programs)
        _index_loss_kernel[(launch.programs,)](
            launch.tasks, launch.begin, launch.end, launch.base, launch.new_turns(), first_key,
            rows_of(index.index_q), rows_of(index.index_k), index.keys.table, statistics, teacher,
            divergences, *outputs, partial_dq, index.scale,
            heads, index.index_k.shape[1], terms, dim,
            BLOCK=block_size, ROWS=tiles.rows, KEYS=tiles.keys,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        if index.divergence is not None and divergences is not None:
            index.divergence.add_(divergences.sum())
