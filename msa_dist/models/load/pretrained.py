"""Loads a model that was saved after `convert`, or a MiniMax-M3 checkpoint."""

import contextlib
import copy
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from msa_dist.models.adapters import read_adapter, stored_model
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.conversion import find_conversion
from msa_dist.models.convert.convert import check_weights, convert, reconfigure, require_transformers
from msa_dist.models.load.placeholders import Skipped, hide_from_loading, leave_meta
from msa_dist.models.load.weight_files import adapter_file, has_model_weights, hub_options, weight_files
from msa_dist.models.m3 import M3, M3_WITH_VISION
from msa_dist.models.settings import check_architecture, checkpoint_settings
from msa_dist.models.sharded import full_shape
from msa_dist.nn.config import MSAConfig

ROUTING_BIASES = ("e_score_correction_bias", "expert_bias")  # names of the experts' load-balancing biases


def from_pretrained(name_or_folder: str | os.PathLike[str], *, backend: str = "auto", **options: Any) -> Any:
    """Loads what a converted model's `save_pretrained` wrote, or MiniMax-M3's text model, converted.

    A peft adapter's folder gives a `PeftModel` around its converted base, frozen unless `is_trainable=True`.
    Other `options` go to transformers' `from_pretrained`. Only safetensors are read, and no code.
    """
    require_transformers("from_pretrained")
    adapter = read_adapter(name_or_folder, options)
    if adapter is not None and not has_model_weights(name_or_folder, **hub_options(options)):
        return _load_adapter(name_or_folder, adapter, backend, options)
    return load_converted(name_or_folder, backend, options, None)


def load_converted(
    name_or_folder: str | os.PathLike[str], backend: str, options: dict[str, Any], skipped: Skipped | None
) -> Any:
    """Loads a checkpoint that has indexers, and converts it. The `skipped` weights become placeholders."""
    from transformers import AutoConfig

    config = options.get("config") or AutoConfig.from_pretrained(
        name_or_folder, trust_remote_code=False, **hub_options(options)
    )
    check_architecture(config)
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


def _load_adapter(
    folder: str | os.PathLike[str], adapter: dict[str, Any], backend: str, options: dict[str, Any]
) -> Any:
    """Loads the adapter's base, converts it as it was when the adapter was saved, and adds the adapter."""
    if importlib.util.find_spec("peft") is None:
        raise ImportError(f"{folder} holds an adapter, which needs peft: install msa-dist's 'lora' extra")
    from peft import PeftModel
    from safetensors import safe_open
    from transformers import AutoConfig

    def refuse(reason: str) -> NoReturn:
        raise ValueError(
            f"the adapter in {folder} {reason}. Load its base with transformers, call msa_dist.convert with "
            "the settings that it was trained with, and then peft.PeftModel.from_pretrained(model, folder)"
        )

    hub, is_trainable = hub_options(options), options.pop("is_trainable", False)
    with safe_open(adapter_file(folder, **hub), "pt") as file:
        weights = [(part.get_shape(), part.get_dtype()) for part in map(file.get_slice, file.keys())]
    if adapter.get("peft_type") in ("XLORA", "MULTITASK_PROMPT_TUNING"):
        refuse("makes peft read further files, which may be pickles")
    if not (base := adapter.get("base_model_name_or_path")):
        refuse("names no base model")
    options |= {"revision": adapter.get("revision") or "main", "subfolder": ""}  # now the base's
    try:
        base_config = AutoConfig.from_pretrained(base, trust_remote_code=False, **hub_options(options))
    except OSError as error:
        error.add_note(f"That is the base of {folder}. If it has moved, edit adapter_config.json there.")
        raise

    if (stored := stored_model(adapter)) is None:
        if not checkpoint_settings(base_config):
            refuse(f"stores no MSA settings, nor does its base {base}")
        model = load_converted(base, backend, options, None)
    else:
        config = AutoConfig.for_model(**stored["config"])
        vocabulary = config.get_text_config().vocab_size
        model = _load_base(base, base_config, config, stored["settings"], backend, options)
        if vocabulary != model.config.get_text_config().vocab_size:
            if not any(shape[:1] == [vocabulary] for shape, _ in weights):
                refuse(f"was saved with a vocabulary resized to {vocabulary}, but without the embeddings")
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return PeftModel.from_pretrained(
        model,
        os.fspath(folder),
        is_trainable=is_trainable,
        autocast_adapter_dtype=any(dtype == "F32" for _, dtype in weights),
        strict_adapter_check="error",
        **hub,
    )


def _load_base(
    base: str, base_config: Any, config: Any, stored: dict[str, Any], backend: str, options: dict[str, Any]
) -> Any:
    """Loads an adapter's base under the `config` and the MSA settings that are stored with the adapter."""
    config = copy.deepcopy(options.pop("config", config))
    # transformers applies such options only to a config that it reads itself.
    for name in [name for name in options if name != "dtype" and hasattr(config, name)]:
        setattr(config, name, options.pop(name))
    # These say which weights the base's files hold.
    text, base_text = config.get_text_config(), base_config.get_text_config()
    text.msa, text.vocab_size = getattr(base_text, "msa", None), base_text.vocab_size
    config.transformers_weights = getattr(base_config, "transformers_weights", None)
    if text.model_type == M3:
        text.layer_types = base_text.layer_types

    saved = MSAConfig.from_stored(stored)
    names = ("topk", "block_size", "index_loss_weight", "index_fp8")
    settings = {"index_share": saved.pattern, **{name: getattr(saved, name) for name in names}}
    if text.msa:
        return reconfigure(load_converted(base, backend, {**options, "config": config}, None), **settings)
    if (config.model_type, base_config.model_type) == (M3, M3_WITH_VISION):
        base_config.text_config, base_config.dtype = config, config.dtype
        model = m3_text_model(base, {**options, "config": base_config}, None)
    else:
        model = load_whole(_class_of(config), base, {**options, "config": config}, None)
    sizes = {name: getattr(saved, name) for name in ("index_heads", "index_key_heads", "index_dim")}
    return convert(model, backend=backend, **settings, **sizes)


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
    from msa_dist.models.probe.probe import Probe
    from msa_dist.models.probe.replica import isolated

    check_architecture(config)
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
    weight_files(name_or_folder, options.get("variant"), **hub_options(options))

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
    if (conversion := find_conversion(model)) is not None:
        conversion.new_indexers.forget()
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
    model.name_or_path = model.config.name_or_path = whole.name_or_path  # an adapter names its base by it
    return model.eval()
