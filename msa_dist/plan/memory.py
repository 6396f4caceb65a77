"""Predicts `torch.cuda.max_memory_allocated` over a step, by adding up what is alive at each of its peaks.

tests/plan/test_memory.py holds this against the real trainer, so change the two together.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msa_dist.nn.loss import LOGITS_AT_ONCE
from msa_dist.plan import op_memory
from msa_dist.plan.job import BF16, FP32, Job, Layer
from msa_dist.plan.zero import ZeroMemory, zero_memory
from msa_dist.train.model_config import is_pretrained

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
    return max(_moments(job, zero_memory(job)), key=lambda memory: memory.peak)


def _moments(job: Job, zero: ZeroMemory) -> Iterator[Memory]:
    model, settings, tokens = job.model, job.recipe.memory, job.local_tokens
    hidden = tokens * model.hidden * BF16
    host = zero.host + hidden * len(model.layers) * settings.offload_activations
    yield Memory("the update", zero.resident + zero.update, 0, 0, host)
    if not is_pretrained(job.recipe.model):
        yield Memory("start-up, since random weights reach the GPU whole", BF16 * model.weights, 0, 0, host)

    saved = [tokens * (_attention_saves(job, layer) + _mlp_saves(job, layer)) for layer in model.layers]
    waiting = [hidden * (not settings.offload_activations)] * len(saved) if settings.recompute else saved
    shared = _shared_by_layers(job)
    # Gradients of earlier micro-batches are there from the start.
    accumulates = job.phase.micro_batches > 1
    state = zero.resident + zero.gathered
    head = model.vocab * model.hidden * (job.trained == model.weights)

    # The head's input and, unless the backbone is frozen, its gradient and what the last norm saves.
    last = hidden if job.phase.frozen else 2 * hidden + tokens * model.hidden * _norm_saves(job)
    logits = min(tokens * model.vocab, LOGITS_AT_ONCE)
    # Beside logits and log-probabilities: first a float32 copy of the logits, then the weight's gradient.
    chunk = logits * (BF16 + FP32) + max(logits * FP32, head * BF16)
    earlier = (zero.backward + zero.gradients) * accumulates
    kept = shared + sum(waiting)
    yield Memory("the loss", state + earlier, kept, last + chunk + head * FP32, host)
    state += zero.backward
    summing = head * max(zero.reducing, FP32 + BF16)
    yield Memory("the loss", state + zero.gradients * accumulates, kept, last + hidden + summing, host)

    done = model.vocab * model.hidden
    for number, layer in reversed(list(enumerate(model.layers))):
        done += layer.weights
        gradients = zero.gradients * (1 if accumulates else done / model.weights)
        # The layer's gradient, and the input that is being fetched for the next one.
        working = hidden * (1 + (settings.offload_activations and number > 0))
        working += _layer_peak(job, layer) + zero.reducing * layer.largest * (head > 0)
        kept = shared + sum(waiting[:number])
        yield Memory(f"layer {number}'s backward", state + gradients, kept, working, host)


def _index_width(job: Job) -> int:
    shape = job.model.attention
    return (shape.heads.index_heads + shape.index_key_heads) * shape.index_dim


def _shared_by_layers(job: Job) -> float:
    """What lives as long as the model call: selections, RoPE tables, and indices that S layers read."""
    msa = job.model.msa
    indexers = [layer for layer, role in enumerate(msa.pattern) if role == "F"]
    shared = sum(len(msa.served_by(layer)) > 1 for layer in indexers) if job.recipe.memory.recompute else 0
    per_token = BF16 * (shared * _index_width(job) + 2 * job.model.attention.head_dim)
    return len(indexers) * op_memory.selection_bytes(job) + job.local_tokens * per_token


def _norm_saves(job: Job) -> int:
    """Bytes a channel. MiniMax-M3 keeps its own norm, which saves two float32 copies."""
    return 2 * FP32 if job.model.is_m3 else BF16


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
    if job.phase.frozen:
        plain += model.hidden * (layer.role == "F")
    else:
        normed += model.hidden + model.qk_norm * (queries + shape.heads.kv * shape.head_dim)
        plain += model.hidden + queries * (1 + trades)
    return normed * _norm_saves(job) + plain * BF16 + shape.heads.query * FP32


def _inside_mlp(job: Job, layer: Layer) -> float:
    """Bytes a token that an untiled MLP saves. MiniMax-M3's clamped activation has twice the steps."""
    return BF16 * (layer.mlp_width * (8 if job.model.is_m3 else 4) + 2 * layer.experts * job.model.hidden)


def _mlp_saves(job: Job, layer: Layer) -> float:
    if job.phase.frozen:
        return 0
    inside = _inside_mlp(job, layer) if job.recipe.memory.mlp_tiles == 1 else 0
    return job.model.hidden * (_norm_saves(job) + BF16) + inside


def _layer_peak(job: Job, layer: Layer) -> float:
    tokens, tiles, shape = job.local_tokens, job.recipe.memory.mlp_tiles, job.model.attention
    attention = _attention_saves(job, layer)
    # The backward adds two gradients to what the MLP saved; without one, its gate is gone before the product.
    mlp = (_inside_mlp(job, layer) + layer.mlp_width * BF16 * (-1 if job.phase.frozen else 2)) / tiles
    mlp += job.model.hidden * (_norm_saves(job) + BF16 * (2 if tiles > 1 else 1))
    # By the op's backward, the output projection has let go of its copy of the traded heads.
    released = (
        shape.heads.query * shape.head_dim * BF16 * (job.split.head_degree > 1 and not job.phase.frozen)
    )
    # The gradients that S layers have summed for their indexer.
    pending = _index_width(job) * BF16 * ("S" in job.model.msa.pattern)
    op = max(op_memory.backward_bytes(job, layer.role), op_memory.planning_bytes(job))
    return tokens * (attention + pending) + max(tokens * mlp, op - tokens * released)
