"""Takes tokens to their experts' ranks and back with AutoEP's dispatch.

AutoEP's own layer would also replace the router and rename the weights. Here the family's router still
chooses, and the weights keep their names, so a checkpoint is the same at every degree. Importing this file
imports DeepSpeed, which then picks its device.
"""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.module_inject import auto_ep_layer as auto_ep
from deepspeed.utils import groups
from torch import Tensor, nn

from msa_dist.models.sharded import expert_group_name


class Exchange(auto_ep.AutoEPMoELayer):
    """An empty module, by whose class DeepSpeed knows that a model has expert parallelism."""

    def __init__(self, experts: int, degree: int) -> None:
        nn.Module.__init__(self)
        self.num_experts, self.ep_size, self.ep_group_name = experts, degree, expert_group_name(degree)

    def set_deepspeed_parallelism(self, *_: Any, **__: Any) -> None:
        """Makes no groups: `register_expert_groups` has given DeepSpeed the mesh's."""


def through_experts(
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    experts: int,
    degree: int,
    compute: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Sends each token to its chosen experts, and returns the weighted sum of their results.

    `compute` gets the rows for this rank's experts, sorted by expert, and where each expert's rows end.
    """
    order, topk = chosen.flatten().argsort(stable=True), chosen.shape[1]
    rows, counts = hidden[order // topk], auto_ep.count_tokens_per_expert(chosen, experts)
    if degree > 1:
        group = groups._get_expert_parallel_group(expert_group_name(degree))
        plan = auto_ep.compute_split_plan(chosen, experts, degree, experts // degree, group, counts)
        rows = auto_ep._AllToAllV.apply(group, rows, plan.input_splits, plan.output_splits)
        counts = plan.local_counts_by_source
    rows, places, padded_counts, real_rows = auto_ep.permute_by_local_expert(rows, counts)
    rows = compute(rows, padded_counts.cumsum(0, dtype=torch.int32))
    rows = auto_ep.unpermute_by_local_expert(rows, places, real_rows)
    if degree > 1:
        rows = auto_ep._AllToAllV.apply(group, rows, plan.output_splits, plan.input_splits)
    return auto_ep.combine_from_routed(
        rows, weights, order, topk, "post", "weighted_sum", (1, *hidden.shape)
    )[0]
