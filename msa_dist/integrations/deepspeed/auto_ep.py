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


def on_experts_ranks(
    compute: Callable[[Tensor, Tensor, Tensor], Tensor],
    rows: Tensor,
    weights: Tensor,
    ends: Tensor,
    degree: int,
) -> Tensor:
    """`compute(rows, weights, ends)` for rows sorted by expert, with each on the rank that has its expert."""
    group, experts = groups._get_expert_parallel_group(expert_group_name(degree)), len(ends)
    counts = ends.diff(prepend=ends.new_zeros(1))
    # Given the counts, it reads only how many choices there are.
    plan = auto_ep.compute_split_plan(weights, experts, degree, experts // degree, group, counts)

    def sent(x: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        arrived = auto_ep._AllToAllV.apply(group, x, plan.input_splits, plan.output_splits)
        return auto_ep.permute_by_local_expert(arrived, plan.local_counts_by_source)

    (rows, places, padded_counts, real_rows), weights = sent(rows), sent(weights)[0]
    rows = compute(rows, weights, padded_counts.cumsum(0, dtype=torch.int32))
    rows = auto_ep.unpermute_by_local_expert(rows, places, real_rows)
    return auto_ep._AllToAllV.apply(group, rows, plan.output_splits, plan.input_splits)
