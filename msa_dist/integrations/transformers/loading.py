"""Loads a model that was saved after `convert`, or a MiniMax-M3 checkpoint."""

import importlib.util
import os
from typing import Any

import torch

from msa_dist.integrations.transformers.architectures import M3, M3_WITH_VISION, check_config, check_weights
from msa_dist.integrations.transformers.conversion import convert, resolve_settings

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(name_or_folder: str | os.PathLike[str], *, backend: str = "auto", **options: Any) -> Any:
    """Loads what a converted model's `save_pretrained` wrote, or MiniMax-M3's text model, converted.

    `options` go to transformers' `from_pretrained`. Only safetensors are read, and no code from the folder.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("from_pretrained needs transformers: install msa-dist's 'models' extra")
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AutoConfig

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.get("config") or AutoConfig.from_pretrained(
        name_or_folder, trust_remote_code=False, **hub
    )
    if config.model_type == M3_WITH_VISION:
        check_config(config.text_config)
        return convert(_m3_text_model(name_or_folder, options), backend=backend)
    check_config(config)
    if not getattr(config, "msa", None) and config.model_type != M3:
        raise ValueError(
            f"{name_or_folder} holds a dense model with no indexers: "
            "load it with transformers, and call msa_dist.convert on it"
        )
    resolve_settings(config)
    backbone_class = MODEL_MAPPING[type(config)]
    headless = config.architectures == [backbone_class.__name__]
    model_class = backbone_class if headless else MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def construct(model: Any, config: Any) -> None:
        model_class.__init__(model, config)
        convert(model, backend=backend)

    # transformers builds the model and fills it in one call, so the indexers must come with the constructor.
    members = {"__init__": construct, "__module__": model_class.__module__}
    model = load_whole(type(model_class.__name__, (model_class,), members), name_or_folder, options)
    model.__class__ = model_class
    return model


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
