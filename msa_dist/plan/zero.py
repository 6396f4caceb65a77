"""What DeepSpeed holds and sends for one rank, in bf16 with float32 gradients as the trainer sets it up."""

from typing import NamedTuple

import torch

from msa_dist.engines.deepspeed_config import deepspeed_config
from msa_dist.nn.nf4 import BYTES_A_WEIGHT
from msa_dist.parallel.cost import Traffic, relayed
from msa_dist.plan.job import Job
from msa_dist.plan.shape import BF16, FP32

# DeepSpeed's defaults for stage3_max_live_parameters and sub_group_size.
_MOST_GATHERED = _MOST_UPDATED = 1e9


class ZeroMemory(NamedTuple):
    """Bytes. Each of the last five comes on top of `resident`."""

    host: float
    resident: float
    gathered: float  # whole weights during the passes
    backward: float  # all through the backward pass
    gradients: float  # which pile up in the course of it
    reducing: float  # for each weight of a gradient that is being summed over the ranks
    update: float  # the most after the backward pass, when no activation is held


def zero_memory(job: Job) -> ZeroMemory:
    settings = deepspeed_config(job.recipe, torch.bfloat16)["zero_optimization"]
    zero_stage, bucket = settings["stage"], settings["reduce_bucket_size"]
    offloaded = job.recipe.parallel.offload_optimizer
    model, ranks = job.model, job.ranks
    trained = job.trained - job.trained_routed + job.trained_routed // job.recipe.parallel.ep
    owned = job.trained / ranks if zero_stage else trained
    weights = BF16 * (model.weights / ranks if zero_stage == 3 else job.own_weights)
    if job.recipe.model.quantize:
        weights -= (BF16 - BYTES_A_WEIGHT) * sum(layer.quantizable for layer in model.layers)
    optimizer = job.optimizer_bytes * owned
    host = optimizer + FP32 * owned if offloaded else 0
    resident = weights + (0 if offloaded else optimizer)
    largest = min(trained, max(model.embedding, *(layer.largest for layer in job.own_layers)))
    reducing = BF16 + FP32
    norm = 2 * FP32 * min(largest, owned)  # taken in float64, one tensor at a time

    if zero_stage < 2 and not offloaded:
        # ZeRO-1 keeps float32 gradients of the whole model, and copies them all to sum them.
        resident += FP32 * trained * zero_stage
        return ZeroMemory(host, resident, 0, 0, BF16 * trained, 0, (BF16 + FP32) * trained)
    if zero_stage == 1:
        update = FP32 * (trained + bucket) + max(FP32 * (owned + largest), norm)
        return ZeroMemory(host, resident, 0, FP32 * bucket, FP32 * trained, 0, update)
    if zero_stage == 2:
        backward = FP32 * owned + BF16 * bucket
        return ZeroMemory(host, resident, 0, backward, 0, reducing, backward + max(reducing * largest, norm))

    resident += FP32 * (bucket + (0 if offloaded else owned))
    gathered = BF16 * min(job.own_weights, max(_MOST_GATHERED, *(layer.weights for layer in job.own_layers)))
    update = 0 if offloaded else FP32 * min(owned, _MOST_UPDATED)
    return ZeroMemory(host, resident, gathered, 0, 0, reducing, max(update, reducing * largest))


def zero_traffic(job: Job) -> Traffic:
    """In a step. A rank's experts travel only among the ranks that hold the same ones."""
    ranks, per_node, ep = job.ranks, job.cluster.network.node_size, job.recipe.parallel.ep
    routed, trained_routed = sum(layer.routed for layer in job.model.layers), job.trained_routed
    common = _bytes_among_holders(job, job.model.weights - routed, job.trained - trained_routed)
    experts = _bytes_among_holders(job, routed / ep, trained_routed / ep)
    holders, in_node = ranks // ep, max(1, per_node // ep)
    return relayed(common / ranks, ranks, per_node) + relayed(experts / holders, holders, in_node)


def _bytes_among_holders(job: Job, weights: float, trained: float) -> float:
    """An all-reduce sends twice as much as a reduce-scatter or an all-gather."""
    zero_stage, micro_batches = job.recipe.parallel.zero_stage, job.phase.micro_batches
    if zero_stage == 3:
        # Weights that will soon be needed again stay gathered from the forward to the backward.
        again = max(0, 1 - _MOST_GATHERED / job.own_weights)
        return micro_batches * (BF16 * weights * (1 + again + job.counts_ahead) + FP32 * trained)
    return trained * (2 * FP32 * (micro_batches if zero_stage == 2 else 1) + BF16 * (zero_stage > 0))
