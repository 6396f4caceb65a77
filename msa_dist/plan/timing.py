"""The bytes that one rank sends in a step, and a projection of the step's time."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Self

from msa_dist.kernels.neighbours import scored_share
from msa_dist.parallel.cost import LayerTraffic, Traffic, direct, layer_traffic
from msa_dist.plan import hardware
from msa_dist.plan.job import BF16, FP32, Job, Layer
from msa_dist.plan.zero import zero_traffic
from msa_dist.train.flops import attended_pairs

# A forward pass is about a third of a step's arithmetic and traffic, recomputation aside.
FORWARD_SHARE = 1 / 3


class StepTime(NamedTuple):
    """Seconds, on the slowest stage."""

    computing: float
    waiting: float  # for the transfers that no kernel runs beside
    idle: float  # while the pipeline fills and drains

    @property
    def total(self) -> float:
        return sum(self)


class StepTraffic(NamedTuple):
    attention: Traffic
    experts: Traffic
    stages: Traffic
    zero: Traffic

    @classmethod
    def of(cls, job: Job) -> Self:
        stages = _pipeline_traffic(job) + _tied_traffic(job)
        return cls(_attention_traffic(job), _expert_traffic(job), stages, zero_traffic(job))

    @property
    def total(self) -> Traffic:
        return sum(self, Traffic())


def _layer_traffic(job: Job, number: int) -> LayerTraffic:
    return _traffic_of(job, job.model.layers[number], job.keeps_attention(number))


@lru_cache
def _traffic_of(job: Job, layer: Layer, keeps_results: bool) -> LayerTraffic:
    sent = partial(
        layer_traffic,
        *(
            job.attention(layer.role, layer.window),
            job.tokens,
            job.phase.cp,
            job.split,
            job.cluster.network.node_size,
        ),
        fast_path=not job.forward_only,
        moves_index_keys=layer.role == "F",
    )
    step = sent(recompute=job.recipe.memory.recompute, keeps_results=keeps_results)
    if not job.counts_ahead:
        return step
    forward = sent(recompute=True).total + sent(recompute=False).total * -1
    return step._replace(waited_for=step.waited_for + forward)


def _attention_traffic(job: Job) -> Traffic:
    layers = (_layer_traffic(job, number).total for number in range(len(job.model.layers)))
    return sum(layers, Traffic()) * job.phase.micro_batches


def _expert_traffic(job: Job) -> Traffic:
    """Tokens go to their experts and back in every pass, and the load is taken to be even."""
    ep, memory, rows = job.recipe.parallel.ep, job.recipe.memory, 0.0
    backward = 0 if job.forward_only else 1 + (memory.recompute or memory.mlp_tiles > 1)
    for number, layer in enumerate(job.model.layers):
        rows += 2 * layer.experts * job.local_tokens * (1 + job.counts_ahead + backward + job.passes(number))
    each = rows * job.phase.micro_batches * job.model.hidden * BF16 / ep
    return direct(each, ep, job.cluster.network.node_size)


def _pipeline_traffic(job: Job) -> Traffic:
    """Hidden states go to the next stage, and their gradients to the one before."""
    last, traffic = job.stages - 1, Traffic()
    hidden = job.hidden_bytes * job.phase.micro_batches
    if job.stage < last:
        traffic += _to_stage(job, job.stage + 1, hidden * (1 + job.counts_ahead))
    if job.stage > 0:
        traffic += _to_stage(job, job.stage - 1, hidden)
    return traffic


def _tied_traffic(job: Job) -> Traffic:
    """The first and the last stage add up the whole gradient of a weight that they share."""
    last, model = job.stages - 1, job.model
    trains = model.family.config.tie_word_embeddings and job.trained == model.weights
    if not last or not trains or job.stage not in (0, last):
        return Traffic()
    return _to_stage(job, last - job.stage, model.vocab * model.hidden * FP32)


def _to_stage(job: Job, other: int, size: float) -> Traffic:
    """Across nodes, unless both stages are in one."""
    first, last = min(job.stage, other) * job.ranks, (max(job.stage, other) + 1) * job.ranks - 1
    node_size = job.cluster.network.node_size
    return Traffic(size, 0) if first // node_size == last // node_size else Traffic(0, size)


def step_time(jobs: Sequence[Job]) -> StepTime:
    """Of a phase's stages. The slowest sets the pace, and waits for one micro-batch to pass the others."""
    passes = [_passes_time(job) for job in jobs]
    computing, waiting = slowest = max(passes, key=sum)
    idle = (sum(map(sum, passes)) - sum(slowest)) / jobs[0].phase.micro_batches
    summing = max((zero_traffic(job) + _tied_traffic(job)).seconds(job.cluster.network) for job in jobs)
    # Only stage 3 fetches weights ahead and sums gradients on a stream of its own.
    beside = computing * (jobs[0].recipe.parallel.zero_stage == 3)
    return StepTime(computing, waiting + max(summing - beside, 0), idle)


def _passes_time(job: Job) -> tuple[float, float]:
    """What a stage computes and waits for in a step's forward and backward passes."""
    network, model = job.cluster.network, job.model
    to_seconds = job.local_tokens / 1e12 / job.cluster.gpu.speed  # from picoseconds a token
    head = model.vocab * model.hidden * model.has_head
    computing = 2 * head * (1 + _weight_gradients(job)) / hardware.LINEAR_TFLOPS * to_seconds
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
    # DeepSpeed's sends and receives both block, and a stage receives about as much as it sends.
    return computing, waiting + (_expert_traffic(job) + _pipeline_traffic(job) * 2).seconds(network)


def _weight_gradients(job: Job) -> float:
    """The matrix products of a linear layer's backward: one for its input, and one if its weight trains."""
    return (not job.forward_only) + job.trained / job.model.weights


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
    layer, msa, rates = job.model.layers[number], job.model.msa, hardware.KERNEL_TFLOPS[job.kernels]
    shape, seen = (
        job.attention(layer.role),
        attended_pairs(job.phase.seq_len, layer.window) / job.phase.seq_len,
    )
    forward, backward = rates.dense_forward, rates.dense_backward
    if job.runs_on_cudnn(layer):
        forward = backward = hardware.CUDNN_TFLOPS
    elif not job.is_dense(layer.role):
        seen = min(seen, (msa.topk - 0.5) * msa.block_size)
        forward, backward = rates.sparse_forward, rates.sparse_backward
    product = 2 * shape.heads.query * shape.head_dim * seen
    forwards = 1 if job.keeps_attention(number) else 1 + job.recipe.memory.recompute + job.passes(number)
    return (
        2 * product * forwards / forward
        + product * (2 if job.forward_only else 5) / backward
        + 8 * shape.heads.index_heads * shape.index_dim * seen / rates.index_loss
    ) * hardware.RING_SLOWDOWN ** (job.has_ring and not job.is_dense(layer.role))
