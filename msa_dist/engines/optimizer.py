"""Which weights train, and the optimizer over them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from msa_dist.cluster.ranks import from_every_rank
from msa_dist.cluster.startup import choose_device
from msa_dist.engines.token_rows import trains_rows
from msa_dist.models.sharded import full_shape, is_expert, mark_as_expert
from msa_dist.nn import is_indexer_parameter
from msa_dist.recipe.keys import Recipe


class _Kind(NamedTuple):
    indexer: bool
    decays: bool
    expert: bool
    qk: bool = False  # queries and keys stand apart only in a run with `train.qk_lr`


def makes_queries_or_keys(name: str) -> bool:
    """Whether a weight of this name is attention's own projection, or an adapter of it."""
    return not is_indexer_parameter(name) and not {"q_proj", "k_proj"}.isdisjoint(name.split("."))


def _placeholder(like: torch.Tensor, kind: _Kind, recipe: Recipe) -> Any:
    """Fills a group that would be empty. It gets no gradient, and is not saved."""
    device = choose_device(recipe.parallel.device)
    parameter = torch.nn.Parameter(torch.zeros(1, dtype=like.dtype, device=device))
    if kind.expert:
        mark_as_expert(parameter, recipe.parallel.ep)
    return parameter


def set_trainable(model: torch.nn.Module, *, frozen: bool, lora: bool) -> None:
    for name, parameter in model.named_parameters():
        trains_later = "lora_" in name or not lora or trains_rows(parameter)
        parameter.requires_grad_(is_indexer_parameter(name) or (trains_later and not frozen))


def build_optimizer(parameters: Mapping[str, torch.nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    """Collective. The optimizer, with rates of 0. A group says if it holds `indexer` or `qk` weights."""
    train, parallel, members = recipe.train, recipe.parallel, defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            decays = len(full_shape(parameter)) > 1
            qk = train.qk_lr is not None and makes_queries_or_keys(name)
            members[_Kind(is_indexer_parameter(name), decays, is_expert(parameter), qk)].append(parameter)
    # DeepSpeed adds up the pipeline stages' norms by group, and below ZeRO-3 insists on a group of experts.
    kinds = set().union(*from_every_rank(set(members))) if parallel.pipeline > 1 else set(members)
    if parallel.ep > 1 and parallel.zero_stage < 3:
        kinds.add(_Kind(indexer=False, decays=True, expert=True))
    groups = []
    for kind in sorted(kinds):
        held: list[Any] = members[kind] or [_placeholder(next(iter(parameters.values())), kind, recipe)]
        group = {"params": held, "indexer": kind.indexer, "qk": kind.qk}
        group["weight_decay"] = train.weight_decay * kind.decays
        groups.append(group | ({"moe": True, "name": held[0].group_name} if kind.expert else {}))
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, betas=train.betas, fused=True)
