"""The bytes that the op takes on one rank, besides the tensors that it is given."""

import functools
import math
from typing import NamedTuple

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.cute_coverage import shares_tiles
from msa_dist.kernels.triton.scratch import Footprint
from msa_dist.parallel.shards import CHUNKS_PER_RANK
from msa_dist.plan import host
from msa_dist.plan.job import Job
from msa_dist.plan.shape import BF16, FP32


class OpMemory(NamedTuple):
    """Bytes in one layer."""

    peak: float  # while it plans, or in its backward
    index_keys: float  # gathered, with the sum of their gradients
    fetched_early: float  # for the backward, by a recomputation that finds the op's results kept


@functools.lru_cache
def _footprint(job: Job, role: str = "F") -> Footprint:
    """The backend's buffers. It works on the rows and heads that a trade of heads leaves it."""
    shape, msa, degree = job.attention(role), job.model.msa, job.split.head_degree
    heads = shape.heads.query, job.kv_heads, shape.heads.index_heads
    return Footprint(
        rows=round(job.local_tokens * degree),
        heads=Heads(*(count // degree for count in heads)),
        head_dim=shape.head_dim,
        index_dim=shape.index_dim,
        document_tokens=job.phase.seq_len,
        block_size=msa.block_size,
        topk=0 if job.is_dense(role) else msa.topk,
        in_parts=job.has_ring,
        may_sum_dq=job.kernels == "cute" and not job.recipe.train.deterministic,
        shares_tiles=job.kernels == "cute" and shares_tiles(shape.heads.group, msa.block_size, job.has_ring),
        on_cudnn=role == "D" and any(map(job.runs_on_cudnn, job.model.layers)),
    )


def selections_on_device(job: Job) -> float:
    """The indices, their copy after a trade of heads, and their plans."""
    if job.phase.dense:
        return 0
    selections = job.model.msa.pattern.count("F")
    plans = selections if job.host.input_every == 1 else min(selections, 1)
    away = host.selections_on_host(job.phase, job.model.msa, job.host.input_every)
    indices = (selections - max(away - 1, 0)) * host.selection_bytes(job.phase, job.model.msa)
    return indices * (1 + (job.split.head_degree > 1)) + plans * _footprint(job).plan


def _key_buffers(job: Job, window: int | None) -> tuple[float, float]:
    """The buffers in which K and V arrive and their gradients leave, and those that can fill early."""
    head_degree, head_dim = job.split.head_degree, job.model.attention.head_dim
    if (ranks := job.phase.cp // head_degree) == 1:
        return 0, 0
    if job.has_ring and window is None:
        per_node = job.split.key_peers_per_node(job.cluster.network.node_size)
        packs, gradient_packs = (4, 6) if 1 < per_node < ranks else (3, 4)
        return 2 * job.local_tokens * job.kv_heads * head_dim * (packs * BF16 + gradient_packs * FP32), 0
    # A windowed layer has its own tokens, and gets at most a window before each chunk of them.
    tokens = job.tokens if window is None else min(job.tokens, job.tokens / ranks + CHUNKS_PER_RANK * window)
    one_head, buffers = 2 * tokens * head_dim, min(2, job.kv_heads // head_degree)
    # Part of a group has no reduce-scatter, so it receives all pieces before it sums them.
    received = FP32 * (head_degree > 1 or window is not None)
    return one_head * (buffers * (BF16 + FP32) + received + FP32 / ranks), one_head * buffers * BF16


@functools.lru_cache
def op_memory(job: Job, role: str, window: int | None) -> OpMemory:
    shape, head_degree = job.attention(role), job.split.head_degree
    queries, keys = shape.heads.query * shape.head_dim, job.kv_heads * shape.head_dim
    index_queries, trades = shape.heads.index_heads * shape.index_dim, head_degree > 1
    heads = math.lcm(shape.index_key_heads, head_degree) // head_degree if shape.index_key_heads > 1 else 1
    index_keys = job.tokens * heads * shape.index_dim * (BF16 + FP32)
    key_buffers, first_keys = _key_buffers(job, window)

    gradients = (FP32 if job.is_dense(role) or job.has_ring else BF16) * index_queries
    if not job.forward_only:
        gradients += queries * BF16 * (1 + trades) + 2 * keys * FP32
    in_backend = _footprint(job, role).backward(makes_dq=not job.forward_only)
    backward = job.local_tokens * gradients + index_keys + in_backend + key_buffers
    # In a trade of heads, the op's own inputs and output wait beside those it sends and those that arrive.
    traded = 1.5 * job.local_tokens * (2 * queries + index_queries + 2 * keys) * BF16 * trades
    return OpMemory(max(backward, _footprint(job).planning), index_keys, first_keys + traded)
