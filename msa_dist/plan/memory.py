"""Predicts `torch.cuda.max_memory_allocated` over a step, by adding up what is alive at each of its peaks.

tests/plan/test_memory.py holds this against the real trainer, so change the two together.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from msa_dist.experts.spread import adapts_experts
from msa_dist.memory.budget import GIB, Result
from msa_dist.nn.loss import LOGITS_AT_ONCE
from msa_dist.plan import op_memory
from msa_dist.plan.job import BF16, FP32, Job, Layer
from msa_dist.plan.zero import ZeroMemory, zero_memory
from msa_dist.recipe.model_config import is_pretrained
from msa_dist.train.memory import (
    device_budget_gib,
    groups_cut,
    holds_mlp_results,
    inputs_on_host,
    selection_bytes,
    selections_on_host,
)

CUBLAS_WORKSPACES = 64 << 20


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


def peak_memory(job: Job) -> Memory:
    memory = max(_moments(job, zero_memory(job)), key=lambda memory: memory.peak)
    return memory._replace(moment=f"stage {job.stage}, in {memory.moment}") if job.stages > 1 else memory


def spend_budget(jobs: list[Job]) -> list[Job]:
    """As the trainer does: what a step that keeps nothing leaves, less what early transfers then take.

    All of a phase's stages keep as much as the fullest can.
    """
    if (budget := device_budget_gib(jobs[0].recipe, jobs[0].cluster.gpu.memory)) is None:
        return jobs

    def keeping(gib: float) -> list[Job]:
        return [replace(job, keep_gib=max(gib, 0) / jobs[0].in_flight) for job in jobs]

    def spare(jobs: list[Job]) -> float:
        return budget - max(peak_memory(job).peak for job in jobs) / GIB

    first = spare(jobs)
    return keeping(first + min(spare(keeping(first)), 0))


def _bytes(job: Job, results: Iterable[Result]) -> float:
    return job.local_tokens * sum(result.size for result in results)


def _waiting(job: Job, number: int) -> float:
    """What a layer holds on the device from its forward to its backward."""
    settings, layer, every = job.recipe.memory, job.model.layers[number], job.host.input_every
    if not settings.recompute:
        return job.local_tokens * (_attention_saves(job, layer) + _mlp_saves(job, layer))
    held = (number % every == 0) + holds_mlp_results(job.recipe, every, job.model.closes_with_norm)
    return job.hidden_bytes * held * (not settings.offload_activations) + _bytes(
        job, job.kept(number).on_device
    )


def _moments(job: Job, zero: ZeroMemory) -> Iterator[Memory]:
    host = zero.host + _on_host(job)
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
    model, numbers = job.model, range(len(job.model.layers))
    inputs = inputs_on_host(
        job.recipe, len(numbers), job.in_flight, job.host.input_every, model.closes_with_norm
    )
    kept = sum(_bytes(job, job.kept(x).on_host) for x in numbers)
    kept += selections_on_host(job.phase, model.msa, job.host.input_every) * selection_bytes(
        job.phase, model.msa
    )
    return inputs * job.hidden_bytes + job.in_flight * kept


def _receiving(job: Job) -> float:
    """DeepSpeed's buffer for what comes from another stage."""
    return job.hidden_bytes * (job.stages > 1)


def _passes(
    job: Job, zero: ZeroMemory, host: float, in_flight: int, *, accumulates: bool
) -> Iterator[Memory]:
    model, settings, tokens, hidden = job.model, job.recipe.memory, job.local_tokens, job.hidden_bytes
    waiting = [_waiting(job, number) for number in range(len(model.layers))]
    # The pipeline holds what a stage has received and what it has sent until their backward has ended.
    shared = _shared_by_layers(job) + hidden * ((job.stage > 0) + (not model.has_head))
    shared += (in_flight - 1) * (shared + sum(waiting)) + _receiving(job)
    state, all_train = zero.resident + zero.gathered, job.trained == model.weights

    if model.has_head:
        head = model.vocab * model.hidden * all_train
        # The head's input and, unless the backbone is frozen, its gradient and what the last norm saves.
        last = hidden if job.forward_only else 2 * hidden + tokens * model.hidden * _norm_saves(job)
        logits = min(tokens * model.vocab, LOGITS_AT_ONCE)
        # Beside logits and log-probabilities: first a float32 copy of the logits, then the weight's gradient.
        chunk = logits * (BF16 + FP32) + max(logits * FP32, head * BF16)
        earlier, kept = zero.gradients * accumulates, shared + sum(waiting)
        yield Memory(
            "the loss", state + earlier + zero.backward * accumulates, kept, last + chunk + head * FP32, host
        )
        summing = head * max(zero.reducing, FP32 + BF16)
        yield Memory("the loss", state + earlier + zero.backward, kept, last + hidden + summing, host)

    state, done = state + zero.backward, model.vocab * model.hidden * model.has_head
    for number, layer in reversed(list(enumerate(job.own_layers))):
        done += layer.weights
        gradients = zero.gradients * (1 if accumulates else done / job.own_weights)
        # The layer's gradient, unless it is the one that was received.
        working = hidden * (model.has_head or number < len(model.layers) - 1)
        if number > 0 and job.host.input_every == 1:  # what is being fetched for the next one
            working += hidden * settings.offload_activations + _bytes(job, job.kept(number - 1).on_host)
        working += _layer_peak(job, number) + zero.reducing * layer.largest * all_train
        moment = f"layer {model.first_layer + number}'s backward"
        yield Memory(moment, state + gradients, shared + sum(waiting[:number]), working, host)


def _index_width(job: Job) -> int:
    shape = job.model.attention
    return (shape.heads.index_heads + shape.index_key_heads) * shape.index_dim


def _shared_by_layers(job: Job) -> float:
    """What lives as long as the model call: selections, RoPE tables, and indices that S layers read."""
    msa = job.model.msa
    shared = groups_cut(msa, job.host.input_every) if job.recipe.memory.recompute else 0
    per_token = BF16 * (shared * _index_width(job) + 2 * job.model.attention.head_dim)
    return op_memory.selection_bytes(job, msa.pattern.count("F")) + job.local_tokens * per_token


def _norm_saves(job: Job) -> int:
    """Bytes a channel. Unless it is fused, MiniMax-M3's own norm saves two float32 copies."""
    return 2 * FP32 if job.model.is_m3 and not job.recipe.model.fuse else BF16


@functools.lru_cache
def _attention_saves(job: Job, layer: Layer) -> float:
    """Bytes a token, from the layer's input to the input of its output projection."""
    model, shape, trades = job.model, job.attention(layer.role), job.split.head_degree > 1
    queries = shape.heads.query * shape.head_dim
    normed, plain = (
        0,
        queries + 2 * op_memory.key_width(job) + trades * shape.heads.index_heads * shape.index_dim,
    )
    if layer.role == "F":
        normed, plain = _index_width(job), plain + _index_width(job)
    if job.forward_only:
        plain += model.hidden * (layer.role == "F")
    else:
        normed += model.hidden + model.qk_norm * (queries + shape.heads.kv * shape.head_dim)
        plain += model.hidden + queries * (1 + trades)
    return normed * _norm_saves(job) + plain * BF16 + shape.heads.query * FP32


def _inside_mlp(job: Job, layer: Layer) -> float:
    """Bytes a token that an untiled MLP saves. MiniMax-M3's clamped activation has twice the steps."""
    steps = 8 if job.model.is_m3 else 4 - (job.recipe.model.fuse and not layer.experts)
    return BF16 * (layer.mlp_width * steps + 2 * layer.experts * job.model.hidden)


def _mlp_saves(job: Job, layer: Layer) -> float:
    if job.forward_only:
        return 0
    inside = _inside_mlp(job, layer) if job.recipe.memory.mlp_tiles == 1 else 0
    return job.model.hidden * (_norm_saves(job) + BF16) + inside


def _layer_peak(job: Job, number: int) -> float:
    layer = job.model.layers[number]
    tokens, tiles, shape = job.local_tokens, job.recipe.memory.mlp_tiles, job.model.attention
    attention = _attention_saves(job, layer)
    # The backward adds two gradients to what the MLP saved; without one, its gate is gone before the product.
    passing = layer.mlp_width * BF16 * (-1 if job.forward_only else 2)
    if layer.experts and (job.recipe.parallel.ep > 1 or adapts_experts(job.recipe)):
        # Their results are weighted in float32, which has a product for the results and one for the weights.
        passing = max(passing, FP32 * layer.experts * job.model.hidden * (1 if job.forward_only else 2))
    mlp = (_inside_mlp(job, layer) + passing) / tiles
    mlp += job.model.hidden * (_norm_saves(job) + BF16 * (2 if tiles > 1 else 1))
    # By the op's backward, the output projection has let go of its copy of the traded heads.
    released = (
        shape.heads.query * shape.head_dim * BF16 * (job.split.head_degree > 1 and not job.forward_only)
    )
    # The gradients that S layers have summed for their indexer.
    pending = _index_width(job) * BF16 * ("S" in job.model.msa.pattern)
    op = max(op_memory.backward_bytes(job, layer.role, layer.window), op_memory.planning_bytes(job))
    beside_mlp = 0.0
    if tiles > 1:  # untiled, the kept products are those that the MLP would make anyway
        beside_mlp += _bytes(job, (x for x in job.kept(number).on_device if str(x.key).startswith("mlp.")))
    if job.phase.cp > 1 and "S" in job.model.msa.pattern:
        beside_mlp += op_memory.index_key_bytes(job, layer.role)
    if job.keeps_attention(number):
        # Its own tensors wait beside those that it sends and those that arrive.
        beside_mlp += op_memory.first_keys_bytes(job, layer.window) + 1.5 * op_memory.traded_bytes(
            job, layer.role
        )
    return tokens * (attention + pending) + max(tokens * mlp + beside_mlp, op - tokens * released)
