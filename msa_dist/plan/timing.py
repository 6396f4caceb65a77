"""The bytes that one rank sends in a step, and a projection of the time that it computes."""

from msa_dist.parallel.cost import Traffic, layer_traffic
from msa_dist.plan import hardware
from msa_dist.plan.job import Job, Layer


def attention_traffic(job: Job) -> Traffic:
    total = Traffic()
    for role in "FSD":
        parts = layer_traffic(
            job.attention(role),
            job.tokens,
            job.phase.cp,
            job.split,
            job.cluster.network.node_size,
            recompute=job.recipe.memory.recompute,
            fast_path=not job.phase.frozen,
        )
        layer, runs = (
            sum(parts.values(), Traffic()),
            job.model.msa.pattern.count(role) * job.phase.micro_batches,
        )
        total += Traffic(layer.inside_node * runs, layer.between_nodes * runs)
    return total


def compute_seconds(job: Job) -> float:
    head = 2 * job.model.vocab * job.model.hidden * (1 + _weight_gradients(job)) / hardware.LINEAR_TFLOPS
    per_token = head + sum(_linear(job, layer) + _attention(job, layer.role) for layer in job.model.layers)
    return per_token / 1e12 * job.local_tokens * job.phase.micro_batches / job.cluster.gpu.speed


def _weight_gradients(job: Job) -> float:
    """The matrix products of a linear layer's backward: one for its input, and one if its weight trains."""
    return (not job.phase.frozen) + job.trained / job.model.weights


def _linear(job: Job, layer: Layer) -> float:
    """Picoseconds a token."""
    memory, mlp = job.recipe.memory, 3 * job.model.hidden * layer.mlp_width
    # Recomputation stops before the last projection, whose output no gradient needs. Tiles are recomputed
    # once more by themselves.
    again = (layer.active - mlp) * memory.recompute + 2 / 3 * mlp * (memory.recompute or memory.mlp_tiles > 1)
    if memory.recompute and memory.mlp_tiles > 1:
        again += mlp * (1 - 1 / memory.mlp_tiles)
    return 2 * (layer.active * (1 + _weight_gradients(job)) + again) / hardware.LINEAR_TFLOPS


def _attention(job: Job, role: str) -> float:
    """Picoseconds a token."""
    shape, msa = job.attention(role), job.model.msa
    seen = visible = job.phase.seq_len / 2
    forward, backward = hardware.DENSE_FORWARD_TFLOPS, hardware.DENSE_BACKWARD_TFLOPS
    if not job.is_dense(role):
        seen = min(visible, (msa.topk - 0.5) * msa.block_size)
        forward, backward = hardware.SPARSE_FORWARD_TFLOPS, hardware.SPARSE_BACKWARD_TFLOPS
    product = 2 * shape.heads.query * shape.head_dim * seen
    index_product = 2 * shape.heads.index_heads * shape.index_dim
    return (
        2 * product * (1 + job.recipe.memory.recompute) / forward
        + product * (2 if job.phase.frozen else 5) / backward
        + 4 * index_product * seen / hardware.INDEX_LOSS_TFLOPS
        + index_product * visible * (shape.topk > 0) / hardware.SELECT_TFLOPS
    )
