"""Loads a model that was saved after `convert`, or a MiniMax-M3 checkpoint."""

import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any

import torch

from msa_dist.models.anatomy import Anatomy
from msa_dist.models.conversion import check_weights, convert, require_transformers
from msa_dist.models.load.placeholders import Skipped, hide_from_loading, leave_meta
from msa_dist.models.load.weight_files import weight_files
from msa_dist.models.m3 import M3_WITH_VISION
from msa_dist.models.settings import checkpoint_settings
from msa_dist.models.sharded import full_shape

ROUTING_BIASES = ("e_score_correction_bias", "expert_bias")  # names of the experts' load-balancing biases
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(name_or_folder: str | os.PathLike[str], *, backend: str = "auto", **options: Any) -> Any:
    """Loads what a converted model's `save_pretrained` wrote, or MiniMax-M3's text model, converted.

    `options` go to transformers' `from_pretrained`. Only safetensors are read, and no code from the folder.
    """
    require_transformers("from_pretrained")
    return load_converted(name_or_folder, backend, options, None)


def load_converted(
    name_or_folder: str | os.PathLike[str], backend: str, options: dict[str, Any], skipped: Skipped | None
) -> Any:
    """Loads a checkpoint that has indexers, and converts it. The `skipped` weights become placeholders."""
    from transformers import AutoConfig

    from msa_dist.models.probe.probe import check_settings

    config = options.get("config") or AutoConfig.from_pretrained(
        name_or_folder, trust_remote_code=False, **_hub_options(options)
    )
    check_settings(config)
    if config.model_type == M3_WITH_VISION and not getattr(config.text_config, "msa", None):
        return convert(m3_text_model(name_or_folder, options, skipped), backend=backend)
    if not checkpoint_settings(config):
        raise ValueError(
            f"{name_or_folder} holds a dense model with no indexers: "
            "load it with transformers, and call msa_dist.convert on it"
        )
    return load_whole(
        _class_of(config),
        name_or_folder,
        options,
        skipped,
        lambda model: convert(model.eval(), backend=backend),
    )


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def _class_of(config: Any) -> Any:
    """The class of the model that was saved: a bare backbone, a language model, or a multimodal one."""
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
    """Probes the model that this config describes, without weights. Raises if it does not convert."""
    from msa_dist.models.probe.probe import Probe, check_settings
    from msa_dist.models.probe.replica import isolated

    check_settings(config)
    return isolated(lambda: Probe(weightless_model(config)).anatomy)


def widen_routing_biases(model: torch.nn.Module) -> None:
    """Makes the routing biases float32 buffers.

    bf16 would round away the small differences that choose an expert, and DeepSpeed casts all parameters.
    """
    for module in model.modules():
        for name in ROUTING_BIASES:
            if (bias := module._parameters.get(name)) is not None and not bias.requires_grad:
                del module._parameters[name]
                module._buffers[name] = bias.new_zeros(full_shape(bias))  # as a new model has it
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = buffer.float()


def load_whole(
    model_class: Any,
    name_or_folder: str | os.PathLike[str],
    options: dict[str, Any],
    skipped: Skipped | None,
    prepare: Callable[[Any], object] = lambda model: None,
) -> Any:
    """Loads a model from safetensors, and raises if a weight is missing.

    `prepare` changes the model before its weights are read. The `skipped` weights become placeholders.
    """
    weight_files(name_or_folder, options.get("variant"), **_hub_options(options))

    def construct(model: Any, config: Any) -> None:
        model_class.__init__(model, config)
        widen_routing_biases(model)
        prepare(model)
        if skipped:
            loading.enter_context(hide_from_loading(model, skipped))

    # transformers builds the model and fills it in one call, so changes must come with the constructor.
    members = {"__init__": construct, "__module__": model_class.__module__}
    with contextlib.ExitStack() as loading:
        model, report = type(model_class.__name__, (model_class,), members).from_pretrained(  # type: ignore[attr-defined]
            name_or_folder, **{**options, "use_safetensors": True, "output_loading_info": True}
        )
    model.__class__ = model_class
    if skipped:
        leave_meta(model, skipped)
    # transformers only warns of a missing weight, and fills it with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name_or_folder} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    check_weights(model)
    return model


def m3_text_model(
    name_or_folder: str | os.PathLike[str], options: dict[str, Any], skipped: Skipped | None
) -> Any:
    """Loads the text model of a multimodal MiniMax-M3 checkpoint, whose names only the whole model knows."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MiniMaxM3VLConfig, MiniMaxM3VLForCausalLM

    def unread(name: str) -> bool:
        assert skipped is not None
        is_text = name.startswith(("model.language_model.", "lm_head."))
        return not is_text or skipped(name.replace("language_model.", ""))

    whole = load_whole(
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[MiniMaxM3VLConfig], name_or_folder, options, skipped and unread
    )
    with torch.device("meta"):
        model = MiniMaxM3VLForCausalLM(whole.model.language_model.config)
    model.model, model.lm_head = whole.model.language_model, whole.lm_head
    model.generation_config = whole.generation_config
    return model.eval()
