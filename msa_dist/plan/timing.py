"""The bytes that one rank sends in a step, and a projection of the step's time."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Self

from msa_dist.kernels.neighbours import scored_share
from msa_dist.parallel.cost import LayerTraffic, Traffic, direct, layer_traffic
from msa_dist.plan import hardware
from msa_dist.plan.flops import attended_pairs
from msa_dist.plan.job import Job
from msa_dist.plan.shape import BF16, FP32, Layer
from msa_dist.plan.zero import zero_traffic

# A forward pass is about a third of a step's arithmetic and traffic, recomputation aside.
FORWARD_SHARE = 1 / 3


class StepTime(NamedTuple):
    """Seconds, on the slowest pipeline stage."""

    computing: float
    waiting: float  # for the transfers that no kernel runs beside
    idle: float  # while the pipeline fills and drains

    @property
    def total(self) -> float:
        return sum(self)


class StepTraffic(NamedTuple):
    """What one rank sends in a step."""

    attention: Traffic
    experts: Traffic
    pipeline: Traffic
    zero: Traffic

    @classmethod
    def of(cls, job: Job) -> Self:
        layers = (_layer_traffic(job, number).total for number in range(len(job.model.layers)))
        attention = sum(layers, Traffic()) * job.phase.micro_batches
        pipeline = _pipeline_traffic(job) + _tied_traffic(job)
        return cls(attention, _expert_traffic(job), pipeline, zero_traffic(job))

    @property
    def total(self) -> Traffic:
        return sum(self, Traffic())


def _layer_traffic(job: Job, number: int) -> LayerTraffic:
    layer, nothing = job.model.layers[number], LayerTraffic(Traffic(), Traffic(), Traffic())
    sent = _attention_traffic(job, layer, job.keeps_attention(number)) if layer.attends else nothing
    if layer.scan is None:
        return sent
    # The tokens go to contiguous shards and back, and the ranks gather what each does to the state.
    passes = (
        1
        + job.counts_ahead
        + job.runs_for_next(number)
        + (not job.forward_only) * (1 + job.phase.memory.recompute)
    )
    each = 2 * job.hidden_bytes / job.phase.cp + FP32 * layer.scan.passed_on
    scan = direct(passes * each, job.phase.cp, job.cluster.network.node_size)
    return sent._replace(waited_for=sent.waited_for + scan)


@lru_cache
def _attention_traffic(job: Job, layer: Layer, keeps_results: bool) -> LayerTraffic:
    shape, node_size = job.attention(layer.role, layer.window), job.cluster.network.node_size
    sent = partial(layer_traffic, shape, job.tokens, job.phase.cp, job.split, node_size)
    sent = partial(sent, fast_path=not job.forward_only, moves_index_keys=layer.role == "F")
    step = sent(recompute=job.phase.memory.recompute, keeps_results=keeps_results)
    if not job.counts_ahead:
        return step
    forward = sent(recompute=True).total + sent(recompute=False).total * -1
    return step._replace(waited_for=step.waited_for + forward)


def _expert_traffic(job: Job) -> Traffic:
    """Tokens go to their experts and back in every pass, and the load is taken to be even."""
    ep, memory, rows = job.recipe.parallel.ep, job.phase.memory, 0.0
    # A recomputation ends before the way back.
    backward = 0 if job.forward_only else 1 + (memory.recompute or memory.mlp_tiles > 1) / 2
    passes = 1 + job.counts_ahead + backward
    for number, layer in enumerate(job.model.layers):
        rows += 2 * layer.experts * job.local_tokens * (passes + job.runs_for_next(number))
    each = rows * job.phase.micro_batches * job.model.hidden * BF16 / ep
    return direct(each, ep, job.cluster.network.node_size)


def _pipeline_traffic(job: Job) -> Traffic:
    """Hidden states go to the next pipeline stage, and their gradients to the one before."""
    hidden, own = job.hidden_bytes * job.phase.micro_batches, job.pipeline_stage
    onward = _to_pipeline_stage(job, own + 1, hidden * (1 + job.counts_ahead) * (not job.model.has_head))
    return onward + _to_pipeline_stage(job, own - 1, hidden * (own > 0))


def _tied_traffic(job: Job) -> Traffic:
    """The first and the last pipeline stage add up the whole gradient of a weight that they share."""
    last = job.recipe.parallel.pipeline - 1
    trains = job.model.family.config.tie_word_embeddings and job.model.trains_tables and not job.phase.frozen
    if not last or not trains or job.pipeline_stage not in (0, last):
        return Traffic()
    return _to_pipeline_stage(job, last - job.pipeline_stage, job.model.embedding * FP32)


def _to_pipeline_stage(job: Job, other: int, size: float) -> Traffic:
    """The bytes cross nodes, unless both pipeline stages are in one."""
    (first, last), node_size = sorted((job.pipeline_stage, other)), job.cluster.network.node_size
    together = first * job.ranks // node_size == ((last + 1) * job.ranks - 1) // node_size
    return Traffic(size, 0) if together else Traffic(0, size)


def step_time(jobs: Sequence[Job]) -> StepTime:
    """The slowest of the pipeline stages sets the pace, and waits for a micro-batch to pass the rest."""
    passes = [_passes_time(job) for job in jobs]
    computing, waiting = slowest = max(passes, key=sum)
    idle = (sum(map(sum, passes)) - sum(slowest)) / jobs[0].phase.micro_batches
    summing = max((zero_traffic(job) + _tied_traffic(job)).seconds(job.cluster.network) for job in jobs)
    # Only ZeRO-3 fetches weights ahead and sums gradients on a stream of its own.
    beside = computing * (jobs[0].recipe.parallel.zero_stage == 3)
    return StepTime(computing, waiting + max(summing - beside, 0), idle)


def _passes_time(job: Job) -> tuple[float, float]:
    """What a rank computes and waits for in a step's forward and backward passes."""
    network, model = job.cluster.network, job.model
    to_seconds = job.local_tokens / 1e12 / job.cluster.gpu.speed  # from picoseconds a token
    head, gradients = model.embedding * model.has_head, _backward_matmuls(job)
    computing = 2 * head * (1 + gradients) / hardware.LINEAR_TFLOPS * to_seconds
    waiting = 0.0
    for number, layer in enumerate(model.layers):
        attention = _attention(job, number) * to_seconds if layer.attends else 0
        others = _linear(job, number) + _selection(job, layer.role) + _scan(job, number)
        computing += (seconds := attention + others * to_seconds)
        mlp_backward = 6 * model.hidden * layer.mlp_width * gradients / _linear_rate(job) * to_seconds
        for traffic, beside in zip(_layer_traffic(job, number), (0, attention, mlp_backward), strict=True):
            waiting += max(traffic.seconds(network) - beside, 0)
        # What goes to the host leaves beside the layer's forward, and returns beside its longer backward.
        waiting += max(_offloaded(job, number) / job.cluster.host_link - FORWARD_SHARE * seconds, 0)
    computing, waiting = computing * job.phase.micro_batches, waiting * job.phase.micro_batches
    computing *= 1 + FORWARD_SHARE * job.counts_ahead
    # DeepSpeed's sends and receives both block, and a rank receives about as much as it sends.
    return computing, waiting + (_expert_traffic(job) + _pipeline_traffic(job) * 2).seconds(network)


def _offloaded(job: Job, number: int) -> float:
    results = job.local_tokens * sum(result.size for result in job.kept[number].on_host)
    return results + job.hidden_bytes * job.phase.memory.offload_activations


def _backward_matmuls(job: Job) -> float:
    """A linear layer's backward has one matmul for its input, and one if its weight trains."""
    return (not job.forward_only) + job.trained / job.model.weights


def _linear_rate(job: Job) -> float:
    model = job.recipe.model
    return hardware.LINEAR_TFLOPS * hardware.FUSED_SPEEDUP**model.fuse * hardware.FP8_SPEEDUP[model.fp8]


def _linear(job: Job, number: int) -> float:
    """Picoseconds a token."""
    layer, memory = job.model.layers[number], job.phase.memory
    mlp, tiled = 3 * job.model.hidden * layer.mlp_width, memory.mlp_tiles > 1
    # Recomputation stops before the last projection, unless a norm needs its output.
    of_mlp = 1 if job.model.closes_with_norm and not tiled else 2 / 3
    again = (layer.active - mlp) * memory.recompute + of_mlp * mlp * (memory.recompute or tiled)
    kept = sum(x.worth * x.size / BF16 for x in job.kept[number].on_device if not x.is_attention)
    recomputed = max(again - kept, 0) + (layer.active - kept) * job.runs_for_next(number)
    return 2 * (layer.active * (1 + _backward_matmuls(job)) + recomputed) / _linear_rate(job)


def _scan(job: Job, number: int) -> float:
    """Picoseconds a token."""
    if (scan := job.model.layers[number].scan) is None:
        return 0
    again = job.phase.memory.recompute + job.runs_for_next(number)
    return scan.picoseconds * (FORWARD_SHARE if job.forward_only else 1 + FORWARD_SHARE * again)


def _selection(job: Job, role: str) -> float:
    """Picoseconds a token."""
    shape = job.attention(role)
    scores = shape.heads.index_heads * shape.index_dim * job.phase.seq_len * (shape.topk > 0)
    share = scored_share(job.phase.seq_len, job.model.msa.block_size, job.model.msa.index_candidates)
    speedup = 1 if job.model.msa.index_fp8 is False else hardware.FP8_SELECTION_SPEEDUP
    return scores * share / (hardware.KERNEL_TFLOPS[job.kernels].select * speedup)


def _attention(job: Job, number: int) -> float:
    """Picoseconds a token."""
    layer, msa, rates = job.model.layers[number], job.model.msa, hardware.KERNEL_TFLOPS[job.kernels]
    shape = job.attention(layer.role)
    seen = attended_pairs(job.phase.seq_len, layer.window) / job.phase.seq_len
    forward, backward = rates.dense_forward, rates.dense_backward
    if job.runs_on_cudnn(layer):
        forward = backward = hardware.CUDNN_TFLOPS
    elif not job.is_dense(layer.role):
        seen = min(seen, (msa.topk - 0.5) * msa.block_size)
        forward, backward = rates.sparse_forward, rates.sparse_backward
    matmul = 2 * shape.heads.query * shape.head_dim * seen
    again = 0 if job.keeps_attention(number) else job.phase.memory.recompute + job.runs_for_next(number)
    return (
        2 * matmul * (1 + again) / forward
        + matmul * (2 if job.forward_only else 5) / backward
        + 8 * shape.heads.index_heads * shape.index_dim * seen / rates.index_loss
    ) * hardware.RING_SLOWDOWN ** (job.has_ring and not job.is_dense(layer.role))
