"""The bytes that one rank sends in a step, and a projection of the step's time."""

from typing import NamedTuple

from msa_dist.kernels.neighbours import scored_share
from msa_dist.parallel.cost import LayerTraffic, Traffic, direct, layer_traffic
from msa_dist.plan import hardware
from msa_dist.plan.job import BF16, Job
from msa_dist.plan.zero import zero_traffic

# A forward pass is about a third of a step's arithmetic and traffic, recomputation aside.
FORWARD_SHARE = 1 / 3


class StepTime(NamedTuple):
    """Seconds."""

    computing: float
    waiting: float  # for the transfers that no kernel runs beside

    @property
    def total(self) -> float:
        return self.computing + self.waiting


def _layer_traffic(job: Job, number: int) -> LayerTraffic:
    role = job.model.layers[number].role
    return layer_traffic(
        job.attention(role),
        job.tokens,
        job.phase.cp,
        job.split,
        job.cluster.network.node_size,
        recompute=job.recipe.memory.recompute,
        keeps_results=job.keeps_attention(number),
        fast_path=not job.phase.frozen,
        moves_index_keys=role == "F",
    )


def attention_traffic(job: Job) -> Traffic:
    layers = (_layer_traffic(job, number).total for number in range(len(job.model.layers)))
    return sum(layers, Traffic()) * job.phase.micro_batches


def expert_traffic(job: Job) -> Traffic:
    """Tokens go to their experts and back in every pass, and the load is taken to be even."""
    ep, memory, rows = job.recipe.parallel.ep, job.recipe.memory, 0.0
    backward = 0 if job.phase.frozen else 1 + (memory.recompute or memory.mlp_tiles > 1)
    for number, layer in enumerate(job.model.layers):
        rows += 2 * layer.experts * job.local_tokens * (1 + job.counts_ahead + backward + job.passes(number))
    each = rows * job.phase.micro_batches * job.model.hidden * BF16 / ep
    return direct(each, ep, job.cluster.network.node_size)


def step_time(job: Job) -> StepTime:
    network, model = job.cluster.network, job.model
    to_seconds = job.local_tokens / 1e12 / job.cluster.gpu.speed  # from picoseconds a token
    computing = (
        2 * model.vocab * model.hidden * (1 + _weight_gradients(job)) / hardware.LINEAR_TFLOPS * to_seconds
    )
    waiting = 0.0
    for number, layer in enumerate(model.layers):
        attention = _attention(job, number) * to_seconds
        computing += attention + (_linear(job, number) + _selection(job, layer.role)) * to_seconds
        mlp_backward = (
            6 * model.hidden * layer.mlp_width * _weight_gradients(job) / _linear_rate(job) * to_seconds
        )
        for traffic, beside in zip(_layer_traffic(job, number), (0, attention, mlp_backward), strict=True):
            waiting += max(traffic.seconds(network) - beside, 0)
    computing, waiting = computing * job.phase.micro_batches, waiting * job.phase.micro_batches
    computing *= 1 + FORWARD_SHARE * job.counts_ahead
    waiting += expert_traffic(job).seconds(network)
    # Only stage 3 fetches weights ahead and sums gradients on a stream of its own.
    beside = computing * (job.recipe.parallel.zero_stage == 3)
    return StepTime(computing, waiting + max(zero_traffic(job).seconds(network) - beside, 0))


def _weight_gradients(job: Job) -> float:
    """The matrix products of a linear layer's backward: one for its input, and one if its weight trains."""
    return (not job.phase.frozen) + job.trained / job.model.weights


def _linear_rate(job: Job) -> float:
    model = job.recipe.model
    return hardware.LINEAR_TFLOPS * hardware.FUSED_SPEEDUP**model.fuse * hardware.FP8_SPEEDUP[model.fp8]


def _linear(job: Job, number: int) -> float:
    """Picoseconds a token."""
    layer, memory = job.model.layers[number], job.recipe.memory
    mlp, tiled = 3 * job.model.hidden * layer.mlp_width, memory.mlp_tiles > 1
    # Recomputation stops before the last projection, unless a norm needs its output.
    whole = job.model.closes_with_norm and not tiled
    again = (layer.active - mlp) * memory.recompute + (1 if whole else 2 / 3) * mlp * (
        memory.recompute or tiled
    )
    kept = sum(x.worth * x.size / BF16 for x in job.kept(number).on_device if not x.is_attention)
    passing = (layer.active - kept) * job.passes(number)
    return (
        2 * (layer.active * (1 + _weight_gradients(job)) + max(again - kept, 0) + passing) / _linear_rate(job)
    )


def _selection(job: Job, role: str) -> float:
    """Picoseconds a token."""
    shape = job.attention(role)
    scores = shape.heads.index_heads * shape.index_dim * job.phase.seq_len * (shape.topk > 0)
    share = scored_share(job.phase.seq_len, job.model.msa.block_size, job.model.msa.index_candidates)
    return scores * share / hardware.KERNEL_TFLOPS[job.kernels].select


def _attention(job: Job, number: int) -> float:
    """Picoseconds a token."""
    role, msa, rates = job.model.layers[number].role, job.model.msa, hardware.KERNEL_TFLOPS[job.kernels]
    shape, seen = job.attention(role), job.phase.seq_len / 2
    forward, backward = rates.dense_forward, rates.dense_backward
    if not job.is_dense(role):
        seen = min(seen, (msa.topk - 0.5) * msa.block_size)
        forward, backward = rates.sparse_forward, rates.sparse_backward
    product = 2 * shape.heads.query * shape.head_dim * seen
    forwards = 1 if job.keeps_attention(number) else 1 + job.recipe.memory.recompute + job.passes(number)
    return (
        2 * product * forwards / forward
        + product * (2 if job.phase.frozen else 5) / backward
        + 8 * shape.heads.index_heads * shape.index_dim * seen / rates.index_loss
    ) * hardware.RING_SLOWDOWN ** (job.has_ring and not job.is_dense(role))
