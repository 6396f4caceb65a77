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
    last_visible_key,
    load_tile,
    read_block,
    read_task,
    rows_of,
)


@triton.jit(do_not_specialize=["begin", "end", "base"])
def _index_loss_kernel(
    tasks,
    begin,
    end,
    base,
    index_q,
    index_k,
    key_blocks,
    student_lse,
    teacher,
    divergence,
    weight,
    d_index_q,
    d_index_k,
    scale,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    terms: tl.constexpr,
    dim: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
):
    head, block, edge_rows, edges, place = read_task(tasks, begin, end, base)
    if edges == 0:
        return
    own_start, length, diagonal = read_block(tasks, block, edge_rows, edges)
    key_head = head // (heads // key_heads)
    keys = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    key_rows = tl.load(key_blocks + 3 * block) + keys
    k_tile = load_tile(index_k, key_rows, key_head, keys < length, dim, DIM)
    teacher += place * terms * BLOCK
    if weight is not None:
        grad_scale = tl.load(weight) * scale / PROBABILITY_SCALE
        dk_tile = tl.zeros([KEYS, DIM], tl.float32)

    for first in range(0, edges, ROWS):
        edge = first + tl.arange(0, ROWS)
        live = edge < edges
        rows = tl.load(edge_rows + edge, live, other=0)
        statistics = rows.to(tl.int64) * heads + head
        q_tile = load_tile(index_q, rows, head, live, dim, DIM)
        scores = tl.dot(q_tile, tl.trans(k_tile))  # [ROWS, KEYS]
        if diagonal:
            visible = keys[None, :] <= last_visible_key(rows, own_start, length)[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        row_lse = tl.load(student_lse + statistics, live, other=0.0) * LOG2_E
        log_student = scores * (scale * LOG2_E) - row_lse[:, None]

        sources = teacher + (edge * terms * BLOCK)[:, None] + keys[None, :]
        target = tl.load(sources, live[:, None], other=0.0).to(tl.float32)
        for term in tl.static_range(1, terms):
            target += tl.load(sources + term * BLOCK, live[:, None], other=0.0)

        if divergence is not None:
            share = target * (1 / PROBABILITY_SCALE)
            terms_of_sum = tl.where(share == 0, 0.0, share * (tl.log2(share) - log_student))
            tl.atomic_add(divergence + statistics, tl.sum(terms_of_sum, axis=1) * LN_2, live, sem="relaxed")
        if weight is not None:
            d_scores = (tl.exp2(log_student) * PROBABILITY_SCALE - target).to(q_tile.dtype)
            add_tile(d_index_q, rows, head, live, tl.dot(d_scores, k_tile) * grad_scale, dim, DIM)
            dk_tile = tl.dot(tl.trans(d_scores), q_tile, dk_tile)

    if weight is not None:
        add_tile(d_index_k, key_rows, key_head, keys < length, dk_tile * grad_scale, dim, DIM)


def learn(launch: Launch, index: IndexLoss, student_lse: Tensor, teacher: Tensor) -> None:
    _, heads, dim = index.index_q.shape
    _, terms, block_size = teacher.shape
    tiles = tuning.index_loss(block_size, dim)
    grads = index.grads
    outputs = (
        (None,) * 3 if grads is None else (grads.weight, rows_of(grads.d_index_q), rows_of(grads.d_index_k))
    )
    _index_loss_kernel[(launch.programs, block_size // tiles.keys)](
        launch.tasks, launch.begin, launch.end, launch.base,
        rows_of(index.index_q), rows_of(index.index_k), index.keys.table, student_lse, teacher,
        index.divergence, *outputs, index.scale,
        heads, index.index_k.shape[1], terms, dim,
        BLOCK=block_size, ROWS=tiles.rows, KEYS=tiles.keys, DIM=tuning.padded(dim),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
