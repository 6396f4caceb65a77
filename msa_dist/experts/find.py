"""Finds a model's routed experts and their routers, and whether its auxiliary loss is the usual one."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.load.pretrained import ROUTING_BIASES
from msa_dist.models.sharded import full_shape
from msa_dist.nn.experts import unusual_feature


def routed_experts(model: nn.Module) -> dict[str, Any]:
    """The expert modules by name. transformers gives these attributes to all experts that it stacks."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    }


def experts_per_token(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0


def count_experts(model: nn.Module) -> int:
    """The experts of a layer. Raises unless they are plain gated MLPs, which can be spread or adapted."""
    found = routed_experts(model).values()
    if not found:
        raise ValueError("the model has no stacked, routed experts")
    for module in found:
        if feature := unusual_feature(module):
            raise ValueError(
                f"the model's experts have {feature}, which only transformers' own code computes"
            )
    counts = {(full_shape(module.down_proj)[0], module.num_experts) for module in found}
    if len(counts) > 1 or len(set(min(counts))) > 1:
        raise ValueError("the model's layers differ in their experts, or have some without weights")
    return min(counts)[0]


def routing_biases(module: nn.Module) -> list[Tensor]:
    return [x for name, x in module.named_buffers() if name.rpartition(".")[2] in ROUTING_BIASES]


def router_of(model: Any, block: nn.Module) -> nn.Module | None:
    """A block's router, if its `router_logits` follow from the block's input alone."""
    recorder = (getattr(model, "_can_record_outputs", None) or {}).get("router_logits")
    kind = getattr(recorder, "target_class", None)
    if kind is None or issubclass(kind, nn.Linear) or recorder.index != 0:  # type: ignore[union-attr]
        return None
    router = next((child for child in block.children() if isinstance(child, kind)), None)
    if router is None or len(inspect.signature(router.forward).parameters) > 1:
        return None
    return None if getattr(block, "jitter_noise", 0) else router


def expert_blocks(module: nn.Module) -> list[tuple[Any, Any]]:
    """Pairs of a block and its routed experts."""
    found = routed_experts(module)
    return [(module.get_submodule(name.rpartition(".")[0]), experts) for name, experts in found.items()]


def switch_loss(choices: Tensor, probabilities: Tensor, topk: int) -> Tensor:
    """Switch Transformer's balancing loss, from each expert's choices and softmax, summed over tokens."""
    return len(choices) * (choices * probabilities).sum() / (choices.sum() / topk).clamp(min=1) ** 2


def has_switch_loss(model: Any) -> bool:
    """Whether the family's auxiliary loss is `switch_loss`, on the logits of routers that can be found."""
    own = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    blocks = expert_blocks(model)
    if own is None or not blocks or not hasattr(model, "num_experts_per_tok"):
        return False
    noise = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0), device="cpu")
    logits = noise + torch.arange(4.0)
    probabilities = logits.flatten(0, 1).softmax(-1)
    ours = switch_loss(probabilities.topk(2).indices.flatten().bincount(minlength=4), probabilities.sum(0), 2)
    has_routers = all(router_of(model, block) is not None for block, _ in blocks)
    return has_routers and torch.allclose(own(tuple(logits), 4, 2), ours)
