"""Says which settings to change when the device runs out of memory."""

import torch

from msa_dist.errors import UserError
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import Phase


class OutOfMemory(UserError, torch.OutOfMemoryError):
    pass


def explained(cause: Exception, recipe: Recipe, world_size: int, phase: Phase | None) -> OutOfMemory:
    """Names the three cheapest settings that would still save memory. `phase` is None outside the steps."""
    parallel, when = recipe.parallel, "while the model and the optimizer were set up"
    free = parallel.pipeline == 1
    cures = {
        "raise parallel.zero_stage": free and parallel.zero_stage < 3 and world_size > 1,
        "set parallel.offload_optimizer": free and not (parallel.offload_optimizer or recipe.model.lora.rank),
    }
    if phase is not None:
        memory, when = phase.memory, f"in the {phase.name} phase"
        cures = {
            "lower memory.budget_gib": bool(memory.budget_gib),
            f"set {phase.key('micro_batch_size')} to 1": phase.micro_batch_size > 1,
            "set memory.recompute": not memory.recompute,
            "set memory.mlp_tiles to 8": memory.mlp_tiles < 8,
            "set memory.offload_activations": not memory.offload_activations,
            f"raise {phase.key('cp')}": phase.groups > 1,
            **cures,
            f"lower {phase.key('seq_len')}": True,
        }
    advice = [*(cure for cure, applies in cures.items() if applies), "use more GPUs"][:3]
    return OutOfMemory(
        f"the device ran out of memory {when}: {'; if that is not enough, '.join(advice)}. "
        f"`msa-dist plan` shows what fits.\n{cause}"
    )
