"""Predicts `torch.cuda.max_memory_allocated` over a step, by adding up what is alive at each of its peaks.

tests/plan/test_memory.py holds this against the real trainer, so change the two together.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from msa_dist.experts.spread import adapts_experts
from msa_dist.memory.budget import GIB, Result
from msa_dist.models.m3 import M3
from msa_dist.nn.loss import LOGITS_AT_ONCE
from msa_dist.plan.hardware import Cluster
from msa_dist.plan.host import (
    device_budget_gib,
    groups_cut,
    holds_mlp_results,
    inputs_on_host,
    selection_bytes,
    selections_on_host,
)
from msa_dist.plan.job import Job
from msa_dist.plan.op_memory import OpMemory, op_memory, selections_on_device
from msa_dist.plan.shape import BF16, FP32, Layer
from msa_dist.plan.zero import ZeroMemory, zero_memory
from msa_dist.recipe.model_config import is_pretrained

CUBLAS_WORKSPACES = 64 << 20
# A channel: the input, what its norm saves, its gradient, and each layer's term of that, which is as large.
_PER_LAYER_INPUT_BYTES = 3 * BF16 + 2 * FP32


class Memory(NamedTuple):
    """Bytes on one rank at the fullest moment."""

    moment: str
    state: float  # weights, gradients and optimizer
    kept: float  # activations and selections that wait for the backward
    working: float
    host: float

    @property
    def peak(self) -> float:
        return self.state + self.kept + self.working + CUBLAS_WORKSPACES

    def fits(self, cluster: Cluster) -> bool:
        return self.peak <= cluster.usable_memory and self.host <= cluster.host_memory


def needed_memory(jobs: list[Job]) -> Memory:
    """That of the fullest of a phase's pipeline stages."""
    return max(map(peak_memory, jobs), key=lambda memory: memory.peak)


def peak_memory(job: Job) -> Memory:
    memory = max(_moments(job, zero_memory(job)), key=lambda memory: memory.peak)
    where = f"stage {job.pipeline_stage}, in " if job.pipelined else ""
    return memory._replace(moment=where + memory.moment)


def spend_budget(jobs: list[Job], needed: Memory) -> list[Job]:
    """A phase's pipeline stages, each keeping as much as the fullest can.

    As in the trainer, that is what a step that keeps nothing leaves, less what early transfers then take.
    """
    budget = device_budget_gib(jobs[0].phase, jobs[0].cluster.gpu.memory)
    if budget is None or (spare := budget - needed.peak / GIB) <= 0:
        return jobs

    def keeping(gib: float) -> list[Job]:
        return [replace(job, keep_gib=max(gib, 0) / jobs[0].in_flight) for job in jobs]

    excess = needed_memory(kept := keeping(spare)).peak / GIB - budget
    return keeping(spare - excess) if excess > 0 else kept


def _bytes(job: Job, results: Iterable[Result]) -> float:
    return job.local_tokens * sum(result.size for result in results)


def _waiting(job: Job, number: int) -> float:
    """What a layer holds on the device from its forward to its backward."""
    settings, layer, every = job.phase.memory, job.model.layers[number], job.host.input_every
    if not settings.recompute:
        return job.local_tokens * (_mixer_saves(job, layer) + _mlp_saves(job, layer))
    held = (number % every == 0) + holds_mlp_results(job.phase, every, job.model.closes_with_norm)
    kept = _bytes(job, job.kept[number].on_device)
    return kept if settings.offload_activations else kept + job.hidden_bytes * held


def _moments(job: Job, zero: ZeroMemory) -> Iterator[Memory]:
    host = zero.host + _on_host(job)
    if job.recipe.train.distill and not job.phase.frozen:  # the whole original, and its last hidden state
        zero = zero._replace(resident=zero.resident + BF16 * job.whole.weights + job.hidden_bytes)
    yield Memory("the update", zero.resident + zero.update, 0, _receiving(job), host)
    if not is_pretrained(job.recipe.model):
        yield Memory("start-up, since random weights reach the GPU whole", BF16 * job.own_weights, 0, 0, host)

    # Later backward passes find the gradients of earlier ones, but perhaps fewer micro-batches in flight.
    later = min(job.in_flight, job.phase.micro_batches - 1)
    if later:
        yield from _passes(job, zero, host, later, accumulates=True)
    if later < job.in_flight:
        yield from _passes(job, zero, host, job.in_flight, accumulates=False)


def _on_host(job: Job) -> float:
    model, every = job.model, job.host.input_every
    inputs = inputs_on_host(job.phase, len(model.layers), job.in_flight, every, model.closes_with_norm)
    kept = selections_on_host(job.phase, model.msa, every) * selection_bytes(job.phase, model.msa)
    kept += sum(_bytes(job, layer.on_host) for layer in job.kept)
    return inputs * job.hidden_bytes + job.in_flight * kept


def _receiving(job: Job) -> float:
    """DeepSpeed's buffer for what comes from another pipeline stage."""
    return job.hidden_bytes * job.pipelined


def _passes(
    job: Job, zero: ZeroMemory, host: float, in_flight: int, *, accumulates: bool
) -> Iterator[Memory]:
    model, settings, tokens, hidden = job.model, job.phase.memory, job.local_tokens, job.hidden_bytes
    waiting = [_waiting(job, number) for number in range(len(model.layers))]
    # The pipeline holds what a stage has received and what it has sent until their backward has ended.
    shared = _shared_by_layers(job) + hidden * ((job.pipeline_stage > 0) + (not model.has_head))
    shared += (in_flight - 1) * (shared + sum(waiting)) + _receiving(job)
    state = zero.resident + zero.gathered

    if model.has_head:
        head = model.embedding * (model.trains_tables and not job.phase.frozen)
        # The head's input and, unless the backbone is frozen, its gradient and what the last norm saves.
        last = hidden if job.forward_only else 2 * hidden + tokens * model.hidden * _norm_saves(job)
        chunk = min(tokens * model.vocab, LOGITS_AT_ONCE) * (BF16 + FP32 * bool(job.recipe.train.distill))
        earlier, kept = zero.gradients * accumulates, shared + sum(waiting)
        yield Memory(
            "the loss", state + earlier + zero.backward * accumulates, kept, last + chunk + head * FP32, host
        )
        summing = head * max(zero.reducing, FP32 + BF16)
        yield Memory("the loss", state + earlier + zero.backward, kept, last + hidden + summing, host)

    state, done = state + zero.backward, model.embedding * model.has_head
    for number, layer in reversed(list(enumerate(job.own_layers))):
        done += layer.weights
        gradients = zero.gradients * (1 if accumulates else done / job.own_weights)
        # The layer's gradient, unless it is the one that was received.
        working = hidden * (model.has_head or number < len(model.layers) - 1)
        if number > 0 and job.host.input_every == 1:  # what is being fetched for the next one
            working += hidden * settings.offload_activations + _bytes(job, job.kept[number - 1].on_host)
        working += _layer_peak(job, number) + zero.reducing * layer.largest * job.trains_all
        if zero.gathered and model.first_layer + number == 0:  # ZeRO-3 fetches the embedding ahead
            working += max(BF16 * (layer.weights + model.embedding) - zero.gathered, 0)
        moment = f"layer {model.first_layer + number}'s backward"
        yield Memory(moment, state + gradients, shared + sum(waiting[:number]), working, host)


def _index_width(job: Job) -> int:
    shape = job.model.attention
    return (shape.heads.index_heads + shape.index_key_heads) * shape.index_dim


def _shared_by_layers(job: Job) -> float:
    """What lives as long as the model call: selections, RoPE tables, and indices that S layers read."""
    msa = job.model.msa
    shared = groups_cut(msa, job.host.input_every) if job.phase.memory.recompute else 0
    per_token = BF16 * (shared * _index_width(job) + 2 * job.model.attention.head_dim)
    per_token += BF16 * job.model.lent * 2  # with their gradients
    per_token += job.model.per_layer_inputs * (BF16 if job.forward_only else _PER_LAYER_INPUT_BYTES)
    return selections_on_device(job) + job.local_tokens * per_token


def _norm_saves(job: Job) -> int:
    """Bytes a channel. Unless it is fused, MiniMax-M3's own norm saves two float32 copies."""
    return 2 * FP32 if job.model.name == M3 and not job.recipe.model.fuse else BF16


@functools.lru_cache
def _mixer_saves(job: Job, layer: Layer) -> float:
    """Bytes a token."""
    saves = _attention_saves(job, layer) if layer.attends else 0
    if layer.scan is not None and not job.forward_only:
        saves += job.model.hidden * (_norm_saves(job) + BF16) + BF16 * layer.scan.saved(job.recipe.model.fuse)
    return saves


def _attention_saves(job: Job, layer: Layer) -> float:
    """Bytes a token, from the layer's input to the input of its output projection."""
    model, shape, trades = job.model, job.attention(layer.role), job.split.head_degree > 1
    queries = shape.heads.query * shape.head_dim
    normed, plain = 0, queries + 2 * job.kv_heads * shape.head_dim
    plain += trades * shape.heads.index_heads * shape.index_dim
    if layer.role == "F":
        normed, plain = _index_width(job), plain + _index_width(job)
    if job.forward_only:
        plain += model.hidden * (layer.role == "F")
    else:
        normed += model.hidden + model.qk_norm * (queries + shape.heads.kv * shape.head_dim)
        plain += model.hidden + queries * (1 + trades)
    return normed * _norm_saves(job) + plain * BF16 + shape.heads.query * FP32


def _runs_our_experts(job: Job) -> bool:
    """Those of `nn/experts.py`, which save none of their results."""
    return job.recipe.model.fuse or job.recipe.parallel.ep > 1 or adapts_experts(job.recipe)


def _inside_mlp(job: Job, layer: Layer) -> float:
    """Bytes a token that an untiled MLP saves. MiniMax-M3's clamped activation has twice the steps."""
    is_ours = layer.experts > 0 and _runs_our_experts(job)
    steps = 3 if job.recipe.model.fuse else (8 if job.model.name == M3 else 4) + is_ours
    return BF16 * (layer.mlp_width * steps + (2 - is_ours) * layer.experts * job.model.hidden)


def _mlp_saves(job: Job, layer: Layer) -> float:
    if job.forward_only or not layer.mlp_width:
        return 0
    inside = _inside_mlp(job, layer) if job.phase.memory.mlp_tiles == 1 else 0
    return job.model.hidden * (_norm_saves(job) + BF16) + inside


def _layer_peak(job: Job, number: int) -> float:
    layer = job.model.layers[number]
    tokens, tiles, shape = job.local_tokens, job.phase.memory.mlp_tiles, job.model.attention
    attention = _mixer_saves(job, layer)
    # The backward adds two gradients to what the MLP saved; without one, its gate is freed early.
    passing = layer.mlp_width * BF16 * (-1 if job.forward_only else 2)
    if layer.experts and _runs_our_experts(job):
        # The results or their gradients; between ranks, also as they arrive and are sorted; and an adapter's.
        copies = 1 + 3 * (job.recipe.parallel.ep > 1) + adapts_experts(job.recipe)
        passing = max(passing, BF16 * layer.experts * job.model.hidden * copies)
    mlp = (_inside_mlp(job, layer) + passing) / tiles
    mlp += job.model.hidden * (_norm_saves(job) + BF16 * (2 if tiles > 1 else 1))
    # By the op's backward, the output projection has let go of its copy of the traded heads.
    trades = job.split.head_degree > 1 and not job.forward_only
    released = shape.heads.query * shape.head_dim * BF16 * trades
    # The gradients that S layers have summed for their indexer.
    pending = _index_width(job) * BF16 * ("S" in job.model.msa.pattern)
    op, beside_mlp = op_memory(job, layer.role, layer.window) if layer.attends else OpMemory(0, 0, 0), 0.0
    mixing = op.peak - tokens * released
    if (scan := layer.scan) is not None:
        mixing = max(
            mixing, tokens * BF16 * (scan.saved(job.recipe.model.fuse) if job.forward_only else scan.working)
        )
    if tiles > 1:  # untiled, the kept matmuls are those that the MLP would make anyway
        beside_mlp += _bytes(job, (x for x in job.kept[number].on_device if str(x.key).startswith("mlp.")))
    if job.phase.cp > 1 and "S" in job.model.msa.pattern:
        beside_mlp += op.index_keys
    if job.keeps_attention(number):
        beside_mlp += op.fetched_early
    return tokens * (attention + pending) + max(tokens * mlp + beside_mlp, mixing)
