"""Finds a model's routed experts: modules that take each token's choice of experts and their weights."""

from typing import Any

from torch import nn

from msa_dist.models.sharded import full_shape

PROJECTIONS = ("gate_up_proj", "down_proj")
_UNSUPPORTED = {"has_bias": "biases", "is_transposed": "transposed weights", "has_post_expert_norm": "a norm"}


def routed_experts(model: nn.Module) -> dict[str, Any]:
    """The expert modules by name. transformers gives these attributes to all experts that it stacks."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    }


def count_experts(model: nn.Module) -> int:
    """The experts of a layer. Raises unless they are plain gated MLPs, which can be spread or adapted."""
    found = routed_experts(model).values()
    if not found:
        raise ValueError("the model has no stacked, routed experts")
    for module in found:
        extras = [feature for flag, feature in _UNSUPPORTED.items() if getattr(module, flag, False)]
        weights = {name for name, _ in module.named_parameters() if not name.startswith("lora_")}
        if extras or weights != set(PROJECTIONS):
            raise ValueError(
                f"the model's experts have {extras[0] if extras else 'other weights than a gated MLP'}, "
                "which only transformers' own code computes"
            )
    counts = {(full_shape(module.down_proj)[0], module.num_experts) for module in found}
    if len(counts) > 1 or len(set(min(counts))) > 1:
        raise ValueError("the model's layers differ in their experts, or have some without weights")
    return min(counts)[0]
