"""The changes that `convert` makes to a model, in their order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from msa_dist.models import transformers_internals as internals
from msa_dist.models.adapters import load_whole_adapter, watch_peft
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.conversion import Conversion, find_conversion, keeping_overrides
from msa_dist.models.convert import indexers
from msa_dist.models.fast_forwards import rms_norm, use_standard_attention
from msa_dist.models.m3 import float32_router, routers
from msa_dist.models.overrides import Change, is_patched
from msa_dist.models.probe.probe import Probe
from msa_dist.models.probe.replica import isolated, own_configs
from msa_dist.models.rotary import make_exact
from msa_dist.models.run.attention import IMPLEMENTATION, check_implementation
from msa_dist.models.run.backbone import around_backbone
from msa_dist.models.run.causal_lm import around_head, around_model
from msa_dist.models.run.checkpointing import checkpoint_layer
from msa_dist.models.run.images import around_tower
from msa_dist.models.run.interface import CACHE_NAMES, LOSS_KEYWORDS, PASS_KEYWORDS
from msa_dist.models.run.replay import ReplayedDecoding, wants_replay
from msa_dist.models.saved_attention import NEEDS_MSA
from msa_dist.models.settings import resolve_settings
from msa_dist.nn.config import IndexShare
from msa_dist.nn.user_code import Definition

watch_peft()  # on import, so that it also sees a model that was unpickled


def convert_model(model: Any, backend: str, index_share: IndexShare | None, given: dict[str, Any]) -> None:
    """Checks everything before it changes anything. A converted model only has its settings checked."""
    conversion, probe = find_conversion(model.base_model), None
    if conversion is None:
        probe = isolated(lambda: Probe(model))
        anatomy, backbone = probe.anatomy, model.get_submodule(probe.anatomy.backbone)
    else:
        anatomy, backbone = conversion.anatomy, conversion.backbone
    anatomy.check_backend(backend)
    settings = replace(resolve_settings(backbone.config, anatomy, index_share, **given), backend=backend)
    if conversion is None:
        check_implementation(backbone.config)
        had_indexers = bool(getattr(backbone.config, "msa", None)) and internals.was_loaded(model)
        indexers.check_new(backbone, anatomy, settings, had_indexers)
        conversion = install(model, anatomy)
    indexers.apply_settings(conversion, settings, probe)


def install(model: Any, anatomy: Anatomy) -> Conversion:
    """All but the indexers and the settings."""
    own_configs(model)
    conversion = Conversion(model.get_submodule(anatomy.backbone), anatomy, model.config)
    _install_mixers(conversion)
    _install_fast_forwards(conversion)
    make_exact(conversion)
    conversion.wrap(conversion.backbone, Change.BACKBONE, around_backbone, PASS_KEYWORDS)
    for tower in anatomy.towers:
        conversion.wrap(model.get_submodule(tower), Change.VISION_TOWER, around_tower)
    if anatomy.has_head:
        _install_losses(conversion, model)
    _outlast_transformers_switches(conversion, model)
    _keep_indexers_whole(model, anatomy)
    return conversion


def _install_mixers(conversion: Conversion) -> None:
    backbone = conversion.backbone
    loaded_with = internals.attention_of(backbone.config)
    if loaded_with in (IMPLEMENTATION, NEEDS_MSA):  # built from a converted model's config
        loaded_with = internals.default_attention(backbone)
    for mixer in conversion.anatomy.mixers:
        module = conversion.module(mixer.name)
        if (wrapper := mixer.prepare(module, loaded_with)) is not None:
            conversion.wrap(module, Change.MIXER, wrapper)
    internals.set_attention(backbone.config, IMPLEMENTATION)


def _install_fast_forwards(conversion: Conversion) -> None:
    for norm in map(conversion.module, conversion.anatomy.plain_norms):
        conversion.use_fast_forward(norm, rms_norm)
    for attention in (conversion.module(x.name) for x in conversion.anatomy.layers if x.is_standard):
        use_standard_attention(conversion, attention)
    for router in routers(conversion.backbone):
        conversion.use_fast_forward(router, float32_router)


def _install_losses(conversion: Conversion, model: Any) -> None:
    is_users = is_patched(model) or conversion.is_users_class(model)
    wrapper = partial(around_model, None if is_users else Definition(model))
    conversion.wrap(model, Change.LANGUAGE_MODEL, wrapper, (*LOSS_KEYWORDS, *PASS_KEYWORDS))
    if conversion.anatomy.head is not None:
        conversion.wrap(model.get_submodule(conversion.anatomy.head.name), Change.CHUNKED_HEAD, around_head)


def _outlast_transformers_switches(conversion: Conversion, model: Any) -> None:
    """Hub kernels replace forwards at each `train()`, and `Trainer` replaces the checkpoint function."""
    # `Trainer` also takes every output that is not named here for a prediction.
    ignored = [*getattr(model.config, "keys_to_ignore_at_inference", ()), *CACHE_NAMES, "lm_loss", "kl"]
    model.config.keys_to_ignore_at_inference = list(dict.fromkeys(ignored))
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and find_conversion(module) is conversion:
            vars(module)[internals.SETS_KERNELS] = partial(keeping_overrides, module, internals.SETS_KERNELS)
            vars(module)["get_compiled_call"] = partial(ReplayedDecoding, module)
            vars(module)[internals.WANTS_COMPILING] = partial(wants_replay, module)
            vars(module)["load_adapter"] = partial(load_whole_adapter, module)
            vars(module)[internals.SETS_CHECKPOINTING] = partial(_set_checkpointing, conversion, module)
    _wrap_checkpoint_functions(conversion)


def _set_checkpointing(conversion: Conversion, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    getattr(type(model), internals.SETS_CHECKPOINTING)(model, *args, **kwargs)
    _wrap_checkpoint_functions(conversion)


def _wrap_checkpoint_functions(conversion: Conversion) -> None:
    for layer in conversion.layers:
        for attributes in map(vars, layer.modules()):  # the layer may stand in a wrapper
            chosen: Callable[..., Any] | None = attributes.get(internals.CHECKPOINT_FUNCTION)
            if chosen is not None:
                attributes[internals.CHECKPOINT_FUNCTION] = partial(checkpoint_layer, layer, chosen)
                break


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
        internals.save_under_own_names(model)
