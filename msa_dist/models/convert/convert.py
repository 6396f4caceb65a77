"""The changes that `convert` makes to a model, once the probe has accepted it."""

from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from msa_dist.models import m3
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.convert.indexers import new_indexer
from msa_dist.models.layers import fused as fusion
from msa_dist.models.layers.rotary import make_exact
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.replica import isolated, own_configs
from msa_dist.models.run import attention as interface
from msa_dist.models.run import keywords as calls
from msa_dist.models.run.backbone import around_backbone
from msa_dist.models.run.causal_lm import around_model
from msa_dist.models.settings import store_settings
from msa_dist.nn.config import MSAConfig


def take_over(model: Any, anatomy: Anatomy) -> None:
    own_configs(model)
    # transformers' Trainer takes every other output for a prediction.
    ignored = [*getattr(model.config, "keys_to_ignore_at_inference", ()), "cache", "past_key_values"]
    model.config.keys_to_ignore_at_inference = list(dict.fromkeys([*ignored, "lm_loss", "kl"]))

    backbone = model.get_submodule(anatomy.backbone)
    loaded_with = backbone.config._attn_implementation
    if loaded_with == interface.IMPLEMENTATION:  # built from a converted model's config
        loaded_with = "sdpa" if backbone._supports_sdpa else "eager"
    for name in anatomy.native:
        interface.leave_native(backbone.get_submodule(name), loaded_with)
    for layer in anatomy.layers:
        attention = backbone.get_submodule(layer.name)
        interface.take_over(attention, layer)
        if backbone.config.model_type == m3.M3:
            m3.adopt_indexer(attention)
        else:
            attention.indexer = None
        if layer.plain_rope:
            fusion.fuse_rope(attention)
    for name in anatomy.plain_norms:
        fusion.fuse_norm(backbone.get_submodule(name))
    make_exact(backbone)
    _keep_indexers_whole(model, anatomy)

    backbone.config._attn_implementation_internal = interface.IMPLEMENTATION
    backbone.msa_anatomy = anatomy
    backbone.forward = calls.WrappedForward(backbone, around_backbone, calls.BACKBONE_KEYWORDS)
    if anatomy.has_head:
        model.msa_backbone_name = anatomy.backbone
        keywords = (*calls.LOSS_KEYWORDS, *calls.BACKBONE_KEYWORDS)
        model.forward = calls.WrappedForward(model, around_model, keywords)


def _keep_indexers_whole(model: Any, anatomy: Anatomy) -> None:
    """Some families fuse every `q_proj` and `k_proj` when they save. Those keep the modules' names."""
    prefix = ".".join(filter(None, (anatomy.backbone, anatomy.layers[0].name, "indexer")))

    def survive() -> bool:
        weights = {f"{prefix}.{side}_proj.weight": torch.rand(8, 8) for side in "qk"}
        try:
            saved = revert_weight_conversion(model, dict(weights)).values()
        except Exception:  # the fusion lacks its other parts
            return False
        return all(any(torch.equal(weight, other) for other in saved) for weight in weights.values())

    if not isolated(survive):
        model._weight_conversions = []


def apply_settings(backbone: Any, settings: MSAConfig, probe: Probe | None = None) -> None:
    """Adds and removes indexers to match the pattern."""
    backbone.msa_anatomy.check_pattern(settings.pattern)
    for layer in backbone.msa_anatomy.layers:
        attention = backbone.get_submodule(layer.name)
        if settings.pattern[layer.number] != "F":
            attention.indexer = None
        elif attention.indexer is None:
            probe = probe or isolated(lambda: Probe(backbone))
            attention.indexer = new_indexer(probe, backbone, layer, settings).train(attention.training)
    backbone.msa = settings
    store_settings(backbone.config, settings)
