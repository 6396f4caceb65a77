"""Sets what recomputed layers keep in a phase."""

import logging
import os
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.cluster.startup import ranks_on_this_node
from msa_dist.memory.budget import GIB
from msa_dist.models.conversion import conversion_of
from msa_dist.models.convert.optimize import set_tiles, stop_saving_memory
from msa_dist.nn import recompute_layers
from msa_dist.plan.hardware import host_memory
from msa_dist.plan.host import HostUse, device_budget_gib, in_flight, local_tokens
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import Phase

log = logging.getLogger(__name__)

# The first has start-up's peak, and lacks the optimizer's state.
_MEASURED_STEP = 2


class MemoryBudget:
    """Sets a phase's recomputation and tiles.

    It measures a step that keeps nothing on the device, and spends the rest.

    All ranks make one together. What is kept changes no result, so a resumed run may decide otherwise.
    """

    def __init__(self, model: Any, recipe: Recipe, phase: Phase, host: HostUse, device: torch.device) -> None:
        self._model, self._recipe, self._phase, self._host, self._device = model, recipe, phase, host, device
        self._steps, self._keep_gib = 0, 0.0
        on_host = host_memory() / ranks_on_this_node()
        total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else on_host
        # Ranks must keep the same, and nodes with the same GPUs can report different totals.
        least = torch.tensor(total, dtype=torch.float64, device=device)
        if phase.memory.budget_gib == "auto":
            dist.all_reduce(least, op=dist.ReduceOp.MIN)
        self._budget_gib = device_budget_gib(phase, least.item())
        if host.inputs_gib > on_host / GIB:
            log.warning(
                "The layers' inputs take %.0f GiB of a rank's %.0f of host memory: set memory.host_gib",
                *(host.inputs_gib, on_host / GIB),
            )
        if host.input_every > 1:
            log.info(
                "The host holds the input of one layer in %d; the others run once more", host.input_every
            )
        stop_saving_memory(model)
        if phase.memory.mlp_tiles > 1:
            set_tiles(conversion_of(model), phase.memory.mlp_tiles)
        self._apply()

    def _apply(self) -> None:
        if self._phase.memory.recompute:
            recompute_layers(
                self._model,
                offload=self._phase.memory.offload_activations,
                input_every=self._host.input_every,
                keep_gib=self._keep_gib / in_flight(self._recipe, self._phase),
                keep_host_gib=self._host.attention_gib,
            )

    def note_step(self, peak_gib: float, tokens: int) -> None:
        """Collective. Adjusts to a step, given any rank's highest peak and this rank's longest shard."""
        self._steps += 1
        if self._budget_gib is None or self._steps < _MEASURED_STEP:
            return
        if self._steps == _MEASURED_STEP:
            spare = self._budget_gib - self._peak_at_full_length(peak_gib, tokens)
        elif self._keep_gib and peak_gib > self._budget_gib:  # transfers that start early need room too
            spare = self._keep_gib - (peak_gib - self._budget_gib)
        else:
            return
        self._keep_gib = max(spare, 0.0)
        log.info(
            "The step peaked at %.1f of %.1f GiB; recomputation now keeps up to %.1f GiB of results",
            *(peak_gib, self._budget_gib, self._keep_gib),
        )
        self._apply()

    def _peak_at_full_length(self, peak_gib: float, tokens: int) -> float:
        resident = torch.cuda.memory_allocated(self._device) / GIB if self._device.type == "cuda" else 0.0
        most = torch.tensor([resident, tokens], device=self._device)
        dist.all_reduce(most, op=dist.ReduceOp.MAX)
        resident, longest = most.tolist()
        return resident + (peak_gib - resident) * max(local_tokens(self._phase) / longest, 1)


def limit_fragmentation(phases: list[Phase], device: torch.device) -> None:
    """Turns on expandable segments, since huge tensors leave gaps in the allocator's fixed ones."""
    fills_memory = any(x.memory.budget_gib is not None or x.memory.host_gib is not None for x in phases)
    chosen = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if device.type == "cuda" and fills_memory and not chosen:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
