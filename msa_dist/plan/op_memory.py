"""The bytes that the op takes on one rank, besides the tensors that it is given."""

import functools
import math

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.cute_coverage import shares_tiles
from msa_dist.kernels.triton.scratch import Footprint
from msa_dist.parallel.shards import CHUNKS_PER_RANK
from msa_dist.plan.job import BF16, FP32, Job
from msa_dist.train import memory


@functools.lru_cache
def _footprint(job: Job, role: str = "F") -> Footprint:
    """Of the backend, which works on the rows and heads that a trade of heads leaves it."""
    shape, msa, degree = job.attention(role), job.model.msa, job.split.head_degree
    heads = shape.heads.query, key_width(job) // shape.head_dim, shape.heads.index_heads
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


def _key_ranks(job: Job) -> int:
    return job.phase.cp // job.split.head_degree


def key_width(job: Job) -> int:
    """Of K, once its heads are repeated for ranks that split them."""
    return math.lcm(job.model.attention.heads.kv, job.split.head_degree) * job.model.attention.head_dim


def selection_bytes(job: Job, selections: int) -> float:
    """The indices, their copy after a trade of heads, and their plans."""
    if job.phase.dense:
        return 0
    plans = selections if job.host.input_every == 1 else min(selections, 1)
    away = memory.selections_on_host(job.phase, job.model.msa, job.host.input_every)
    indices = (selections - max(away - 1, 0)) * memory.selection_bytes(job.phase, job.model.msa)
    return indices * (1 + (job.split.head_degree > 1)) + plans * _footprint(job).plan


def planning_bytes(job: Job) -> float:
    return _footprint(job).planning


def _gather_buffers(job: Job) -> int:
    return min(2, key_width(job) // job.model.attention.head_dim // job.split.head_degree)


def _gathered_tokens(job: Job, window: int | None) -> float:
    """A windowed layer has its own, and gets at most a window before each chunk of them."""
    if window is None:
        return job.tokens
    return min(job.tokens, job.tokens / _key_ranks(job) + CHUNKS_PER_RANK * window)


def _other_ranks_keys(job: Job, window: int | None) -> float:
    """The buffers in which K and V arrive and their gradients leave."""
    ranks, head_dim = _key_ranks(job), job.model.attention.head_dim
    if ranks == 1:
        return 0
    if job.has_ring and window is None:
        per_node = job.split.key_peers_per_node(job.cluster.network.node_size)
        packs, gradient_packs = (4, 6) if 1 < per_node < ranks else (3, 4)
        return 2 * job.local_tokens * key_width(job) * (packs * BF16 + gradient_packs * FP32)
    buffers = _gather_buffers(job)
    # Part of a group has no reduce-scatter, so it receives all pieces before it sums them.
    received = FP32 * (job.split.head_degree > 1 or window is not None)
    return 2 * _gathered_tokens(job, window) * head_dim * (buffers * (BF16 + FP32) + received + FP32 / ranks)


@functools.lru_cache
def backward_bytes(job: Job, role: str, window: int | None) -> float:
    shape, head_degree = job.attention(role), job.split.head_degree
    per_token = FP32 * shape.heads.index_heads * shape.index_dim
    if not job.forward_only:
        dout = BF16 * (1 + (head_degree > 1))
        per_token += shape.heads.query * shape.head_dim * dout + 2 * key_width(job) * FP32
    in_backend = _footprint(job, role).backward(makes_dq=not job.forward_only)
    return (
        job.local_tokens * per_token
        + index_key_bytes(job, role)
        + in_backend
        + _other_ranks_keys(job, window)
    )


def index_key_bytes(job: Job, role: str) -> float:
    """The gathered keys, and the sum of their gradients."""
    shape, head_degree = job.attention(role), job.split.head_degree
    heads = math.lcm(shape.index_key_heads, head_degree) // head_degree if shape.index_key_heads > 1 else 1
    return job.tokens * heads * shape.index_dim * (BF16 + FP32)


def traded_bytes(job: Job, role: str) -> float:
    """One more copy of the op's inputs and output, if it trades heads."""
    shape = job.attention(role)
    width = (
        2 * shape.heads.query * shape.head_dim
        + shape.heads.index_heads * shape.index_dim
        + 2 * key_width(job)
    )
    return job.local_tokens * width * BF16 * (job.split.head_degree > 1)


def first_keys_bytes(job: Job, window: int | None) -> float:
    """The buffers of an all-gather that has started."""
    head_dim = job.model.attention.head_dim
    gathers = _key_ranks(job) > 1 and (window is not None or not job.has_ring)
    return 2 * _gathered_tokens(job, window) * head_dim * _gather_buffers(job) * BF16 * gathers
