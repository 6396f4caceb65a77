"""Trains towards the predictions of the model that the run began from, with dense attention."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.engines.model import build_model
from msa_dist.errors import UserError
from msa_dist.integrations.deepspeed.sharding import Shard
from msa_dist.models.conversion import conversion_of
from msa_dist.nn import fuse_layers
from msa_dist.nn.loss import Scoring, Teacher
from msa_dist.op.tracing import profiled
from msa_dist.recipe.keys import LoraRecipe, ModelRecipe, Recipe
from msa_dist.recipe.model_config import examine, is_pretrained, load_config, own_reach
from msa_dist.recipe.phases import Phase


def _original(model: ModelRecipe) -> ModelRecipe:
    """With its own config, unquantized, and without indexers. Dropout must be off, and it never acts here."""
    dropouts = {key: value for key, value in (model.config or {}).items() if "drop" in key}
    plain = replace(model, config=dropouts, rope=None, lora=LoraRecipe(), quantize=ModelRecipe.quantize)
    return replace(plain, index_share="D", index_heads=None, index_key_heads=None, index_dim=None)


def taught_phases(recipe: Recipe, phases: list[Phase]) -> list[Phase]:
    """A frozen backbone cannot learn, and beyond its own reach the original has nothing to teach."""
    if not recipe.train.distill:
        return []
    if not is_pretrained(recipe.model):
        raise UserError("train.distill needs an original to learn from: give a pretrained model.path")
    if recipe.model.config:
        try:
            examine(load_config(_original(recipe.model)))
        except UserError as error:
            raise UserError(f"leave train.distill out: its teacher has no model.config ({error})") from None
    reach = own_reach(recipe.model)
    taught = [x for x in phases if not x.frozen and x.span <= reach]
    if not taught:
        raise UserError(
            f"train.distill needs steps that train the backbone on at most the {reach:,} tokens that "
            "the original model reaches: add such a stage, or leave train.distill out"
        )
    return taught


class Distillation:
    """Every rank holds the whole original."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype, device: torch.device) -> None:
        original, self._share = _original(recipe.model), recipe.train.distill
        model = build_model(original, load_config(original), dtype, device=device, trains=False)
        self._model = model.requires_grad_(False).eval().to(device)
        if recipe.model.fuse:
            fuse_layers(model)
        head = conversion_of(model).anatomy.head
        assert head is not None  # `examine` has refused any other
        self._head, self._scoring = model.get_submodule(head.name), Scoring(head.scale, head.cap)
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)  # the divergence, and the labels

    @torch.no_grad()
    @profiled("teacher")
    def teacher(self, shard: Shard) -> Teacher:
        """Collective within a context-parallel group."""
        seen: list[Tensor] = []
        inputs: dict[str, Any] = {
            name: shard.inputs[name] for name in ("input_ids", "position_ids", "layout")
        }
        with self._head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
            self._model(**inputs, return_logits=False)
        return Teacher(self._head, seen[0].flatten(0, -2), self._scoring, self._share, self._sums)

    def finish_step(self) -> dict[str, float]:
        """Collective. The mean over the step's labelled tokens."""
        dist.all_reduce(self._sums)
        total, labels = self._sums.tolist()
        self._sums.zero_()
        return {"divergence": total / max(labels, 1)}
