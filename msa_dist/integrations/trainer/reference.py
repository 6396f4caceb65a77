"""Gives a reference model the attention of the model that trains, so that the two start out equal."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from msa_dist.models.conversion import conversion_of, find_conversion
from msa_dist.models.convert.convert import check_weights
from msa_dist.models.convert.install import install
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.replica import isolated, skeleton
from msa_dist.models.sharded import gathered, whole
from msa_dist.nn.indexer import Indexer

_FIX = "make the trainer with a ref_model that msa_dist.convert or msa_dist.from_pretrained returned"


def match_attention(trainer: Any) -> None:
    """A reference that is converted already stays as it is. With peft, the model is its own reference."""
    wrapped = getattr(trainer, "ref_model", None)
    dense = wrapped is not None and find_conversion(wrapped) is None
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        # Under FSDP, TRL loads a reference just for that, and has let go of it.
        dropped = wrapped is None and trainer.is_fsdp_enabled and not hasattr(trainer.model, "peft_config")
        if dense or dropped:
            raise ValueError(f"precompute_ref_log_probs=True has already run a dense reference: {_FIX}")
    if not dense:
        return
    if getattr(trainer.args, "sync_ref_model", False):
        raise ValueError(f"sync_ref_model=True needs a reference with indexers of its own: {_FIX}")

    reference = next(module for module in wrapped.modules() if isinstance(module, PreTrainedModel))  # type: ignore[union-attr]
    check_weights(reference)
    trained, anatomy = conversion_of(trainer.model), isolated(lambda: Probe(reference)).anatomy
    backbone = reference.get_submodule(anatomy.backbone)
    if anatomy.layers != trained.anatomy.layers or _width(backbone) != _width(trained.backbone):
        raise ValueError(
            f"the reference has other layers than the model, and cannot take its indexers: {_FIX}"
        )

    # TRL's own forward stands around the model already, and must keep getting the labels.
    install(reference, replace(anatomy, has_head=False))
    policy = getattr(getattr(trainer.accelerator.state, "fsdp_plugin", None), "mixed_precision_policy", None)
    dtype = getattr(policy, "param_dtype", None) or backbone.dtype
    for layer in anatomy.layers:
        attention, indexer = backbone.get_submodule(layer.name), trained.module(layer.name).indexer
        # DeepSpeed or FSDP has taken the reference's modules already, so the copy stays out of their sight.
        attention._modules.pop("indexer", None)
        copy = None if indexer is None else _frozen_copy(indexer, trainer.args.device, dtype)
        vars(attention)["indexer"] = copy
    backbone.msa = trained.settings


def _width(backbone: Any) -> int:
    return backbone.config.hidden_size


def _frozen_copy(indexer: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Whole on every rank, and without peft's wrapper."""
    original = next(module for module in indexer.modules() if isinstance(module, Indexer))
    copy = skeleton(original).eval()
    with gathered(original.parameters()):
        for module in copy.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                values = whole(weight).to(device, dtype, copy=True)
                module._parameters[name] = nn.Parameter(values, requires_grad=False)
    return copy
