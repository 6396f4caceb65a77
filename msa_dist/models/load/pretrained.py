"""Loads a model that was saved after `convert`, or a MiniMax-M3 checkpoint."""

import contextlib
import copy
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from msa_dist.models import transformers_internals as internals
from msa_dist.models.adapters import read_adapter, stored_model
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.conversion import find_conversion
from msa_dist.models.convert.convert import check_weights, convert, reconfigure, require_transformers
from msa_dist.models.load.placeholders import Skipped, hide_from_loading, leave_meta
from msa_dist.models.load.stored_weights import drop_quantization, quantization_of, stored_weights
from msa_dist.models.load.text_model import (
    check_text_model,
    is_multimodal,
    model_class,
    text_model,
    whole_names,
    with_text_config,
)
from msa_dist.models.load.weight_files import adapter_file, has_model_weights, hub_options, weight_files
from msa_dist.models.m3 import M3, M3_WITH_VISION
from msa_dist.models.quantized import sparing_indexers
from msa_dist.models.saved_attention import allow_building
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
    return _load_converted(name_or_folder, backend, options)


def _load_converted(name_or_folder: str | os.PathLike[str], backend: str, options: dict[str, Any]) -> Any:
    """Loads a checkpoint that has indexers, and converts it."""
    config = _config(name_or_folder, options)
    check_architecture(config)
    if not checkpoint_settings(config):
        raise ValueError(
            f"{name_or_folder} holds a dense model with no indexers: "
            "load it with transformers, and call msa_dist.convert on it"
        )

    def prepare(model: Any) -> None:
        convert(model.eval(), backend=backend)

    if config.model_type == M3_WITH_VISION and not getattr(config.text_config, "msa", None):
        return load_text_model(name_or_folder, options, prepare=prepare)
    return load_whole(_class_of(config), name_or_folder, options, prepare=prepare)


def _config(name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return options.get("config") or AutoConfig.from_pretrained(
        name_or_folder, trust_remote_code=False, **hub_options(options)
    )


def _with_config(options: dict[str, Any], config: Any) -> dict[str, Any]:
    """The options with a copy of the config. transformers applies options only to one that it reads."""
    config, rest = copy.deepcopy(options.get("config", config)), {}
    for name, value in options.items():
        if name not in ("dtype", "quantization_config") and hasattr(config, name):
            setattr(config, name, value)
        else:
            rest[name] = value
    return rest | {"config": config}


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
        model = _load_converted(base, backend, options)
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
    options = _with_config(options, config)
    config = options["config"]
    # These say which weights the base's files hold.
    text, base_text = config.get_text_config(), base_config.get_text_config()
    text.msa, text.vocab_size = getattr(base_text, "msa", None), base_text.vocab_size
    config.transformers_weights = getattr(base_config, "transformers_weights", None)
    trained_with = vars(config).pop("quantization_config", None)
    if stored_with := getattr(base_config, "quantization_config", None):
        config.quantization_config = stored_with
    if (trained_with or {}).get("quant_method") == "bitsandbytes" and trained_with != stored_with:
        from transformers import BitsAndBytesConfig

        options.setdefault("quantization_config", BitsAndBytesConfig.from_dict(trained_with))
    if text.model_type == M3:
        text.layer_types = base_text.layer_types

    saved = MSAConfig.from_stored(stored)
    names = ("topk", "block_size", "local_blocks", "index_loss_weight", "index_fp8")
    settings = {"index_share": saved.pattern, **{name: getattr(saved, name) for name in names}}
    if text.msa:
        return reconfigure(_load_converted(base, backend, options), **settings)
    if is_multimodal(base_config) and not is_multimodal(config):
        options["config"] = with_text_config(base_config, config)
        options["config"].dtype = config.dtype
        model = load_text_model(base, options)
    else:
        model = load_whole(_class_of(config), base, options)
    sizes = {name: getattr(saved, name) for name in ("index_heads", "index_key_heads", "index_dim")}
    return convert(model, backend=backend, **settings, **sizes)


def _class_of(config: Any) -> Any:
    """The class of the model that was saved: a bare backbone, a language model, or a multimodal one."""
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named if getattr(named, "config_class", None) is type(config) else model_class(config)


def weightless_model(config: Any) -> Any:
    """The language model that this config describes, on the meta device and set to train."""
    with torch.device("meta"):
        return internals.from_config(model_class(config), copy.deepcopy(config))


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
    own_class: Any,
    name_or_folder: str | os.PathLike[str],
    options: dict[str, Any],
    skipped: Skipped | None = None,
    prepare: Callable[[Any], object] = lambda model: None,
) -> Any:
    """Loads a model from safetensors, dequantizing FP8 and MXFP4, and raises if a weight is missing.

    `prepare` changes the model before its weights are read. The `skipped` weights become placeholders.
    """
    place = {"variant": options.get("variant"), **hub_options(options)}
    weight_files(name_or_folder, **place)
    members: dict[str, Any] = {"__module__": own_class.__module__}
    config = _config(name_or_folder, options)
    quantization = quantization_of(config.to_dict())
    if quantization.get("quant_method") != "bitsandbytes":  # which stays quantized
        if quantization:
            options = _with_config(options, config)
            drop_quantization(options["config"])
        members |= internals.loading_from(own_class, partial(stored_weights, name_or_folder, **place))

    def construct(model: Any, config: Any) -> None:
        own_class.__init__(model, config)
        widen_routing_biases(model)
        prepare(model)
        if quantization or options.get("quantization_config"):
            loading.enter_context(sparing_indexers(model))
        if skipped:
            loading.enter_context(hide_from_loading(model, skipped))

    # transformers builds the model and fills it in one call, so changes must come with the constructor.
    members["__init__"] = construct
    allow_building()
    with contextlib.ExitStack() as loading:
        model, report = type(own_class.__name__, (own_class,), members).from_pretrained(  # type: ignore[attr-defined]
            name_or_folder, **{**options, "use_safetensors": True, "output_loading_info": True}
        )
    model.__class__ = own_class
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


def load_text_model(
    name_or_folder: str | os.PathLike[str],
    options: dict[str, Any],
    skipped: Skipped | None = None,
    prepare: Callable[[Any], object] = lambda model: None,
) -> Any:
    """As `load_whole`, for the text model of a multimodal checkpoint, whose names only the whole knows."""
    model: Any = None
    names: dict[str, str] = {}

    def prepare_text(whole: Any) -> None:
        nonlocal model
        check_text_model(whole)
        prepare(model := text_model(whole))
        names.update({theirs: name for name, theirs in whole_names(whole, model).items()})

    def unread(name: str) -> bool:
        assert skipped is not None
        return name not in names or skipped(names[name])

    own_class = _class_of(_config(name_or_folder, options))
    whole = load_whole(own_class, name_or_folder, options, skipped and unread, prepare_text)
    model.generation_config = whole.generation_config
    vars(model).update({name: x for name, x in vars(whole).items() if name in internals.QUANTIZATION_NOTES})
    model.name_or_path = model.config.name_or_path = whole.name_or_path  # an adapter names its base by it
    return model.eval()
