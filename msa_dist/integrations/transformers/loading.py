"""Loads a model that was saved after `convert`, or a MiniMax-M3 checkpoint."""

import copy
import os
from typing import Any

import torch

from msa_dist.integrations.transformers.anatomy import Anatomy
from msa_dist.integrations.transformers.conversion import check_weights, convert, require_transformers
from msa_dist.integrations.transformers.m3 import M3_WITH_VISION
from msa_dist.integrations.transformers.settings import checkpoint_settings

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(name_or_folder: str | os.PathLike[str], *, backend: str = "auto", **options: Any) -> Any:
    """Loads what a converted model's `save_pretrained` wrote, or MiniMax-M3's text model, converted.

    `options` go to transformers' `from_pretrained`. Only safetensors are read, and no code from the folder.
    """
    require_transformers("from_pretrained")
    from transformers import AutoConfig

    from msa_dist.integrations.transformers.probe import check_settings

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.get("config") or AutoConfig.from_pretrained(
        name_or_folder, trust_remote_code=False, **hub
    )
    check_settings(config)
    if config.model_type == M3_WITH_VISION and not getattr(config.text_config, "msa", None):
        return convert(_m3_text_model(name_or_folder, options), backend=backend)
    if not checkpoint_settings(config):
        raise ValueError(
            f"{name_or_folder} holds a dense model with no indexers: "
            "load it with transformers, and call msa_dist.convert on it"
        )
    model_class = _class_of(config)

    def construct(model: Any, config: Any) -> None:
        model_class.__init__(model, config)
        convert(model.eval(), backend=backend)

    # transformers builds the model and fills it in one call, so the indexers must come with the constructor.
    members = {"__init__": construct, "__module__": model_class.__module__}
    model = load_whole(type(model_class.__name__, (model_class,), members), name_or_folder, options)
    model.__class__ = model_class
    return model


def _class_of(config: Any) -> Any:
    """That which was saved: a bare backbone, a language model, or a multimodal one."""
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(named, "config_class", None) is type(config):
        return named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has no causal language model of type {config.model_type!r}")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def weightless_model(config: Any) -> Any:
    """The causal language model that this config describes, on the meta device and set to train."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)


def check_config(config: Any) -> Anatomy:
    """Raises if that model does not convert."""
    from msa_dist.integrations.transformers.probe import Probe, check_settings
    from msa_dist.integrations.transformers.twin import isolated

    check_settings(config)
    return isolated(lambda: Probe(weightless_model(config)).anatomy)


def load_whole(model_class: Any, name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """transformers only warns of a missing weight, and fills it with random numbers."""
    model, report = model_class.from_pretrained(
        name_or_folder, **{**options, "use_safetensors": True, "output_loading_info": True}
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name_or_folder} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    check_weights(model)
    return model


def _m3_text_model(name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """Only the multimodal class knows the names in a multimodal checkpoint, so that one reads it."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MiniMaxM3VLConfig, MiniMaxM3VLForCausalLM

    whole = load_whole(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[MiniMaxM3VLConfig], name_or_folder, options)
    with torch.device("meta"):
        model = MiniMaxM3VLForCausalLM(whole.model.language_model.config)
    model.model, model.lm_head = whole.model.language_model, whole.lm_head
    model.generation_config = whole.generation_config
    return model.eval()
