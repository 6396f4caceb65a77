"""What DeepSpeed holds and sends for one rank, in bf16 with float32 gradients as the trainer sets it up."""

from typing import NamedTuple

import torch

from msa_dist.parallel.cost import Traffic, relayed
from msa_dist.plan.job import BF16, FP32, Job
from msa_dist.train.engines.deepspeed_config import deepspeed_config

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
    stage, bucket = settings["stage"], settings["reduce_bucket_size"]
    offloaded = job.recipe.parallel.offload_optimizer
    model, ranks, trained = job.model, job.cluster.world_size, job.trained
    owned = trained / ranks if stage else trained
    weights = BF16 * model.weights / (ranks if stage == 3 else 1)
    optimizer = FP32 * owned * (3 if job.recipe.train.optimizer == "adamw" else 1)
    host = optimizer + FP32 * owned if offloaded else 0
    resident = weights + (0 if offloaded else optimizer)
    largest = min(trained, max(model.vocab * model.hidden, *(layer.largest for layer in model.layers)))
    reducing = BF16 + FP32
    norm = 2 * FP32 * min(largest, owned)  # taken in float64, one tensor at a time

    if stage < 2 and not offloaded:
        # Stage 1 keeps float32 gradients of the whole model, and copies them all to sum them.
        resident += FP32 * trained * stage
        return ZeroMemory(host, resident, 0, 0, BF16 * trained, 0, (BF16 + FP32) * trained)
    if stage == 1:
        update = FP32 * (trained + bucket) + max(FP32 * (owned + largest), norm)
        return ZeroMemory(host, resident, 0, FP32 * bucket, FP32 * trained, 0, update)
    if stage == 2:
        backward = FP32 * owned + BF16 * bucket
        return ZeroMemory(host, resident, 0, backward, 0, reducing, backward + max(reducing * largest, norm))

    resident += FP32 * (bucket + (0 if offloaded else owned))
    gathered = BF16 * min(model.weights, max(_MOST_GATHERED, *(layer.weights for layer in model.layers)))
    update = 0 if offloaded else FP32 * min(owned, _MOST_UPDATED)
    return ZeroMemory(host, resident, gathered, 0, 0, reducing, max(update, reducing * largest))


def zero_traffic(job: Job) -> Traffic:
    """In a step. An all-reduce sends twice as much as a reduce-scatter or an all-gather."""
    stage, ranks = job.recipe.parallel.zero_stage, job.cluster.world_size
    gradients, micro_batches = FP32 * job.trained, job.phase.micro_batches
    if stage == 3:
        # Weights that will soon be needed again stay gathered from the forward to the backward.
        again = max(0, job.model.weights - _MOST_GATHERED)
        whole = micro_batches * (BF16 * (job.model.weights + again) + gradients)
    else:
        whole = 2 * gradients * (micro_batches if stage == 2 else 1) + BF16 * job.trained * (stage > 0)
    return relayed(whole / ranks, ranks, job.cluster.network.node_size)
