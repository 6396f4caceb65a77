"""The bytes that the op takes on one rank with the Triton backend, besides the tensors that it is given."""

import math

from msa_dist.kernels.triton import tuning
from msa_dist.plan.job import BF16, FP32, Job

_INDEX = 4
_STATISTICS = 16  # what the backward keeps of each row's softmax
# The keys, their sorted copy and order, and the sort's own second copy of both.
_SORTING = 36


def _edges(job: Job) -> float:
    """An edge is one block that one index head of one token selected."""
    return job.local_tokens * job.model.attention.heads.index_heads * job.model.msa.topk


def _key_ranks(job: Job) -> int:
    return job.phase.cp // job.split.head_degree


def key_width(job: Job) -> int:
    """Of K, once its heads are repeated for ranks that split them."""
    return math.lcm(job.model.attention.heads.kv, job.split.head_degree) * job.model.attention.head_dim


def selection_bytes(job: Job, selections: int) -> float:
    """The indices, their copy after a trade of heads, and each plan's place and row of each edge."""
    plans = selections if job.host.input_every == 1 else min(selections, 1)
    return (
        0
        if job.phase.dense
        else _edges(job) * _INDEX * (selections * (1 + (job.split.head_degree > 1)) + 2 * plans)
    )


def planning_bytes(job: Job) -> float:
    return 0 if job.phase.dense else _edges(job) * _SORTING


def _capacity(job: Job, role: str) -> float:
    """The edges that scratch holds, as in `SparsePlan.capacity`."""
    shape, msa = job.attention(role), job.model.msa
    chunk = min(
        tuning.chunk_edges(job.phase.seq_len // msa.block_size, shape.heads.group),
        job.local_tokens * job.split.head_degree * msa.topk,
    )
    budget = tuning.RING_SCRATCH_BYTES if job.has_ring else tuning.SCRATCH_BYTES
    edge_bytes = max(shape.heads.group * shape.head_dim, msa.block_size) * BF16
    return max(chunk, min(_edges(job), budget / edge_bytes))


def _scratch(job: Job, role: str) -> float:
    """The backward's partial query gradients and teacher rows."""
    shape, msa = job.attention(role), job.model.msa
    teacher = msa.block_size * BF16 * (role != "D")
    if job.is_dense(role):
        edges = _edges(job) / msa.topk * job.phase.seq_len / msa.block_size / 2
        return min(edges * teacher, tuning.SCRATCH_BYTES)
    partial = shape.heads.group * shape.head_dim * BF16
    return _capacity(job, role) * (partial + teacher + shape.index_dim * BF16)


def _query_gradient(job: Job, role: str) -> int:
    """The bytes of one element. A ring that merges more than once keeps a float32 sum beside the result."""
    if job.is_dense(role):
        return FP32
    return BF16 + FP32 * (job.has_ring and _capacity(job, role) < _edges(job))


def _gather_buffers(job: Job) -> int:
    return min(2, key_width(job) // job.model.attention.head_dim // job.split.head_degree)


def _other_ranks_keys(job: Job) -> float:
    """The buffers in which K and V arrive and their gradients leave."""
    ranks, head_dim = _key_ranks(job), job.model.attention.head_dim
    if ranks == 1:
        return 0
    if job.has_ring:
        per_node = job.split.key_peers_per_node(job.cluster.network.node_size)
        packs, gradient_packs = (4, 6) if 1 < per_node < ranks else (3, 4)
        return 2 * job.local_tokens * key_width(job) * (packs * BF16 + gradient_packs * FP32)
    buffers = _gather_buffers(job)
    # Part of a group has no reduce-scatter, so it receives all pieces before it sums them.
    received = FP32 * (job.split.head_degree > 1)
    return 2 * job.tokens * head_dim * (buffers * (BF16 + FP32) + received + FP32 / ranks)


def backward_bytes(job: Job, role: str) -> float:
    shape, head_degree = job.attention(role), job.split.head_degree
    heads = shape.heads
    per_token = _STATISTICS * (heads.query + heads.index_heads) + FP32 * heads.index_heads * shape.index_dim
    if not job.phase.frozen:
        dq = _query_gradient(job, role)
        dout = BF16 * (1 + (head_degree > 1))
        per_token += heads.query * shape.head_dim * (dq + dout) + 2 * key_width(job) * FP32
    return (
        job.local_tokens * per_token
        + index_key_bytes(job, role)
        + _scratch(job, role)
        + _other_ranks_keys(job)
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


def first_keys_bytes(job: Job) -> float:
    """The buffers of an all-gather that has started."""
    head_dim = job.model.attention.head_dim
    buffers = _gather_buffers(job)
    return 2 * job.tokens * head_dim * buffers * BF16 * (_key_ranks(job) > 1 and not job.has_ring)
