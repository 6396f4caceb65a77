"""Adapts the models of TRL's trainers: the reference model, and the forward that TRL patches in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from msa_dist.models.conversion import conversion_of, find_conversion
from msa_dist.models.convert.convert import check_weights
from msa_dist.models.convert.install import install
from msa_dist.models.convert.optimize import fuse_layers
from msa_dist.models.load.pretrained import ROUTING_BIASES
from msa_dist.models.overrides import Change
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.replica import isolated, skeleton
from msa_dist.models.run.forward_pass import ForwardPass, current_step
from msa_dist.models.run.index_loss import with_index_loss
from msa_dist.models.run.interface import LOSS_KEYWORDS, PASS_KEYWORDS
from msa_dist.models.sharded import gathered, whole
from msa_dist.nn.indexer import Indexer
from msa_dist.parallel.layout import IGNORED_LABEL

_FIX = "make the trainer with a ref_model that msa_dist.convert or msa_dist.from_pretrained returned"


def match_attention(trainer: Any) -> None:
    """Gives a reference model the attention of the model that trains, so that the two start out equal.

    A reference that is converted already stays as it is. With peft, the model is its own reference.
    """
    wrapped: Any = getattr(trainer, "ref_model", None)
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

    reference = next(module for module in wrapped.modules() if isinstance(module, PreTrainedModel))
    check_weights(reference)
    trained, anatomy = conversion_of(trainer.model), isolated(lambda: Probe(reference)).anatomy
    backbone = reference.get_submodule(anatomy.backbone)
    same_width = backbone.config.hidden_size == trained.backbone.config.hidden_size
    if anatomy.layers != trained.anatomy.layers or not same_width:
        raise ValueError(
            f"the reference has other layers than the model, and cannot take its indexers: {_FIX}"
        )

    ours, theirs = (getattr(x.config, "rope_parameters", None) for x in (trained.backbone, backbone))
    if ours != theirs:
        raise ValueError(f"the model's RoPE is {ours}, but the reference's is {theirs}: {_FIX}")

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
    _unround_routing_biases(backbone, trained.backbone)
    if trained.fused:
        fuse_layers(reference)


def _unround_routing_biases(reference: nn.Module, trained: nn.Module) -> None:
    """transformers has loaded them in the weights' dtype, in which many tokens take other experts."""
    modules = dict(reference.named_modules())
    for path, exact in trained.named_buffers():
        owner, _, name = path.rpartition(".")
        if name in ROUTING_BIASES and owner in modules:
            rounded = getattr(modules[owner], name)
            with gathered([rounded]):
                held = whole(rounded)
                if torch.equal(held, exact.to(held)):
                    vars(modules[owner])[name] = exact.to(held.device, copy=True)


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


def keep_shards(wrapped: nn.Module) -> None:
    """Lets each rank of a context-parallel group run TRL's output layer on its own tokens only.

    TRL patches a model's forward to call the backbone and score the hidden states in chunks. Left alone it
    would get them gathered, and every rank would score the whole sequence: at a degree of 8, that nearly
    doubles an 8B model's arithmetic.
    """
    model = next(module for module in wrapped.modules() if isinstance(module, PreTrainedModel))
    conversion_of(model).wrap(model, Change.TRL_HEAD, _around_fused_head, (*LOSS_KEYWORDS, *PASS_KEYWORDS))


@torch._disable_dynamo(recursive=False)
def _around_fused_head(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head") or current_step.get() is None:
        return forward(*args, **kwargs)
    labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    shifts = targets is None
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if shifts else targets
    this, local_targets = ForwardPass(conversion_of(model), {}), targets.new_empty(0)

    def shard_targets() -> None:
        """TRL reads them after the backbone, which makes the layout."""
        own = this.shard(targets, IGNORED_LABEL)
        local_targets.resize_as_(own).copy_(own)

    def gathered(x: Tensor) -> Tensor:
        return this.unshard(x)[:, :-1] if shifts else this.unshard(x)

    this.keeps_shards, this.after_backbone = True, shard_targets
    with this.running():
        output = forward(*args, **kwargs, shift_labels=local_targets)
        # The loss of a shard would mislead, and both trainers make their own from `log_probs`.
        values = {name: gathered(x) if x.dim() > 1 else x for name, x in output.items() if name != "loss"}
        values["log_probs"] = with_index_loss(this, {"log_probs": values["log_probs"]})["log_probs"]
    return type(output)(**values)
