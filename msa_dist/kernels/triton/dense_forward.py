"""Attention to every visible block: a tile of queries walks its keys with an online softmax."""

import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.backend import Keys
from msa_dist.kernels.geometry import ceil_div
from msa_dist.kernels.triton import tuning
from msa_dist.kernels.triton.access import LN_2, LOG2_E, Problem, load_tile, rows_of, store_tile
from msa_dist.kernels.triton.dense_plan import Visits


@triton.jit
def _attend(scores, v, key_rows, kv_head, live, scale, peak, total, out, dim: tl.constexpr):
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    rescale = tl.exp2(peak - new_peak)
    if v is not None:
        v_tile = load_tile(v, key_rows, kv_head, live, dim)
        out = tl.dot(weights.to(v_tile.dtype), v_tile, out * rescale[:, None])
    return new_peak, total * rescale + tl.sum(weights, axis=1), out


@triton.jit
def _key_rows(key_start, tile, kv_heads: tl.constexpr, key_tiles: tl.constexpr, KEYS: tl.constexpr):
    return tl.load(key_start + tile // key_tiles * kv_heads) + tile % key_tiles * KEYS + tl.arange(0, KEYS)


@triton.jit(do_not_specialize=["first_head", "window"])
def _dense_attention_kernel(
    visits,
    first_head,
    window,
    q,
    k,
    v,
    key_start,
    out,
    lse,
    scale,
    group: tl.constexpr,
    index_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    accumulate: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    tiles: tl.constexpr = (BLOCK * group + ROWS - 1) // ROWS
    key_tiles: tl.constexpr = BLOCK // KEYS
    entry = visits + 5 * (tl.program_id(0) // tiles)
    first_pair = tl.program_id(0) % tiles * ROWS
    length = tl.load(entry + 1)
    if first_pair >= length * group:
        return
    head = first_head + tl.program_id(1)
    kv_head = head // (index_heads // kv_heads)
    pairs = first_pair + tl.arange(0, ROWS)  # of a token and a query head
    live = pairs < length * group
    rows = tl.load(entry) + pairs // group
    query_heads = head * group + pairs % group
    q_tile = load_tile(q, rows, query_heads, live, dim)
    lse += rows.to(tl.int64) * (index_heads * group) + query_heads
    scale *= LOG2_E

    # Finite under a window, which can hide all of a row's first tile.
    peak = tl.full([ROWS], -float("inf") if window is None else -1e30, tl.float32)
    total = tl.full([ROWS], 1.0, tl.float32)
    out_tile = tl.zeros(q_tile.shape, tl.float32)
    if accumulate:
        peak = tl.load(lse, live, other=0.0) * LOG2_E
        out_tile = load_tile(out, rows, query_heads, live, dim)

    keys = tl.arange(0, KEYS)
    every_key = tl.full([KEYS], True, tl.int1)
    own = tl.load(entry + 3)
    first_tile, own_tile = tl.load(entry + 2) * key_tiles, own * key_tiles
    first_token, last_token = first_pair // group, tl.minimum(length - 1, (first_pair + ROWS - 1) // group)
    if window is not None:
        # The blocks at hand are consecutive within a window, so keys count back from the own block's first.
        oldest = pairs // group - window + 1
        fading = tl.maximum(first_tile, own_tile - tl.cdiv(tl.maximum(window - 1 - first_token, 0), KEYS))
        first_tile = tl.maximum(first_tile, own_tile - tl.maximum(window - 1 - last_token, 0) // KEYS)
        for old_tile in tl.range(fading, first_tile, num_stages=1):
            old_rows = _key_rows(key_start + kv_head, old_tile, kv_heads, key_tiles, KEYS)
            old_scores = tl.dot(q_tile, tl.trans(load_tile(k, old_rows, kv_head, every_key, dim)))
            seen = ((old_tile - own_tile) * KEYS + keys)[None, :] >= oldest[:, None]
            old_scores = tl.where(seen, old_scores, -float("inf"))
            peak, total, out_tile = _attend(
                old_scores, v, old_rows, kv_head, every_key, scale, peak, total, out_tile, dim
            )

    for tile in range(first_tile, own_tile):
        key_rows = _key_rows(key_start + kv_head, tile, kv_heads, key_tiles, KEYS)
        scores = tl.dot(q_tile, tl.trans(load_tile(k, key_rows, kv_head, every_key, dim)))
        peak, total, out_tile = _attend(
            scores, v, key_rows, kv_head, every_key, scale, peak, total, out_tile, dim
        )

    own_keys = tl.load(entry + 4) * (last_token + 1)
    for first_key in tl.range(0, own_keys, KEYS, num_stages=1):
        offsets = first_key + keys
        own_rows = tl.load(key_start + own * kv_heads + kv_head) + offsets
        own_scores = tl.dot(q_tile, tl.trans(load_tile(k, own_rows, kv_head, offsets < length, dim)))
        visible = offsets[None, :] <= (pairs // group)[:, None]
        if window is not None:
            visible &= offsets[None, :] >= oldest[:, None]
        own_scores = tl.where(visible, own_scores, -float("inf"))
        peak, total, out_tile = _attend(
            own_scores, v, own_rows, kv_head, offsets < length, scale, peak, total, out_tile, dim
        )

    tl.store(lse, (peak + tl.log2(total)) * LN_2, live)
    if v is not None:
        store_tile(out, rows, query_heads, live, out_tile * (1 / total)[:, None], dim)


def dense_attention(
    visits: Visits, problem: Problem, keys: Keys, out: Tensor | None, lse: Tensor, accumulate: bool
) -> None:
    """With `accumulate` it continues from `out` and `lse`. Without `out` it finds only the log-sum-exp."""
    pairs, served = problem.block_size * problem.heads.group, problem.heads.served_by(keys.kv_heads)
    tiles = tuning.dense_forward(problem.block_size, problem.dim, pairs)
    v, out_rows = (None, None) if out is None else (rows_of(keys.v), rows_of(out))
    _dense_attention_kernel[(len(visits.table) * ceil_div(pairs, tiles.rows), len(served))](
        visits.table, served.start, problem.window, problem.q, rows_of(keys.k), v,
        keys.start[visits.blocks].contiguous(), out_rows, lse, problem.scale, *problem.sizes, accumulate,
        BLOCK=problem.block_size, ROWS=tiles.rows, KEYS=tiles.keys,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
