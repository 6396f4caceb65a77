"""Loads a model that was saved after `convert`."""

import os
from typing import Any

from msa_dist.nn.architectures import M3, check_config
from msa_dist.nn.conversion import convert, resolve_settings

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(name_or_folder: str | os.PathLike[str], *, backend: str = "auto", **options: Any) -> Any:
    """Loads what a converted model's `save_pretrained` wrote, or a MiniMax-M3 text model, converted.

    `options` go to transformers' `from_pretrained`. Only safetensors are read, and no code from the folder.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AutoConfig

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.get("config") or AutoConfig.from_pretrained(
        name_or_folder, trust_remote_code=False, **hub
    )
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
    loader = type(
        model_class.__name__, (model_class,), {"__init__": construct, "__module__": model_class.__module__}
    )
    model, report = loader.from_pretrained(  # type: ignore[attr-defined]
        name_or_folder, **{**options, "use_safetensors": True, "output_loading_info": True}
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name_or_folder} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    model.__class__ = model_class
    return model
