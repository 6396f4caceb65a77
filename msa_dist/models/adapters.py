"""Makes peft's adapters on a converted model train its indexers, and store and check its settings.

Only the peft objects around a converted model are changed. No other file knows how peft adds an adapter.
"""

import copy
import os
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from msa_dist.models.conversion import find_conversion
from msa_dist.models.load.weight_files import hub_options, read_json
from msa_dist.nn.config import MSAConfig

# The model's config is stored under this key of `auto_mapping`, the one free-form field that peft reads back
# from adapter_config.json. In memory the key also marks an adapter's config as final.
_KEY = "msa_dist"


def watch_peft() -> None:
    """From now on, hooks into each peft object at the moment that it takes a converted model as its child."""

    def on_child(parent: Any, name: str, child: Any) -> None:
        if name not in ("model", "base_model") or child is None or "peft" not in sys.modules:
            return
        from peft import AdaptionPromptModel, PeftMixedModel, PeftModel
        from peft.tuners.tuners_utils import BaseTuner

        if not isinstance(parent, BaseTuner | PeftModel | PeftMixedModel | AdaptionPromptModel):
            return
        if (conversion := find_conversion(child)) is None:
            return
        backbone = conversion.backbone
        if isinstance(parent, BaseTuner):
            parent.inject_adapter = partial(_inject_adapter, parent, backbone)
            parent.subtract_mutated_init = partial(_to_plain_lora, parent)
        if name == "base_model":
            parent.load_adapter = partial(_load_adapter, parent, backbone)
        if isinstance(parent, AdaptionPromptModel) or vars(parent).get("_is_prompt_learning"):
            parent.add_adapter = partial(_add_prompt, parent, child, backbone)

    nn.modules.module.register_module_module_registration_hook(on_child)


def load_whole_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' `load_adapter`, whose older versions leave an adapter's whole modules unread."""
    report = type(model).load_adapter(model, *args, **kwargs)
    if any(".indexer.modules_to_save." in name for name in getattr(report, "missing_keys", ())):
        raise ValueError(
            "transformers did not load the adapter's indexers: use peft.PeftModel.from_pretrained or "
            "msa_dist.from_pretrained"
        )
    return report


def leave_indexers(config: Any) -> Any:
    """Marks a peft config as final, for a caller that trains and saves the indexers itself. Returns it."""
    config.auto_mapping = {**(config.auto_mapping or {}), _KEY: None}
    return config


def read_adapter(name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any] | None:
    """The contents of the folder's adapter_config.json, if it has one."""
    return read_json(name_or_folder, "adapter_config.json", **hub_options(options))


def stored_model(adapter: dict[str, Any]) -> dict[str, Any] | None:
    """From an adapter's config, the `settings` and the `config` of the model that it was saved from."""
    return (adapter.get("auto_mapping") or {}).get(_KEY)


def _inject_adapter(
    tuner: Any, backbone: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    configs = tuner.peft_config
    try:
        configs[adapter_name] = _prepared(configs[adapter_name], model, backbone)
        _check_indexers_agree(tuner, model)
    except ValueError:
        del configs[adapter_name]
        raise
    type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    for name, module in model.named_modules():
        if name.endswith(".indexer") and hasattr(module, "modules_to_save"):
            module.check_set_adapter = partial(_first_with_indexer, module)


def _first_with_indexer(wrapper: Any, adapters: str | list[str]) -> str | None:
    """Which of several active adapters selects the blocks. peft itself would refuse more than one."""
    if isinstance(adapters, str):
        return adapters
    return next((name for name in adapters if name in wrapper.modules_to_save), None)


def _add_prompt(
    owner: Any, model: Any, backbone: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Adds an adapter of a method that learns prompts, which peft does without `inject_adapter`."""
    config = _prepared(peft_config, model, backbone)
    return type(owner).add_adapter(owner, adapter_name, config, *args, **kwargs)


def _to_plain_lora(tuner: Any, weights: dict[str, Any], *args: Any) -> dict[str, Any]:
    """Keeps the indexers, which peft drops when it saves PiSSA and its like as plain LoRA."""
    indexers = {name: weight for name, weight in weights.items() if ".indexer." in name}
    return indexers | type(tuner).subtract_mutated_init(tuner, weights, *args)


def _load_adapter(
    wrapper: Any, backbone: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Checks weights that go into an existing adapter, as on resuming: peft reads no config for those."""
    if adapter_name in wrapper.peft_config and (adapter := read_adapter(model_id, kwargs)):
        _check_settings(adapter, backbone)
        if _saves_indexers(vars(wrapper.peft_config[adapter_name])) and not _saves_indexers(adapter):
            raise ValueError(
                f"{model_id} holds no indexers, but the model's adapter {adapter_name!r} trains them: "
                "make the model with peft.PeftModel.from_pretrained(converted_model, that_folder, "
                "is_trainable=True), in place of a new peft config"
            )
    return type(wrapper).load_adapter(wrapper, model_id, adapter_name, *args, **kwargs)


def _prepared(config: Any, model: Any, backbone: Any) -> Any:
    """The adapter's config, made to save the model's settings and, if it is new, to train the indexers."""
    _check_settings(vars(config), backbone)
    # A config that peft read from a file describes stored weights, so its modules must stay as they are.
    is_new = not hasattr(config, "_peft_version_missing") and _KEY not in (config.auto_mapping or {})
    if is_new or "save_pretrained" in vars(config):  # it is the caller's, or another adapter's
        config = copy.copy(config)
    leave_indexers(config)
    config.save_pretrained = _SaveWithSettings(config, model, backbone)
    if is_new and "F" in backbone.msa.pattern:
        if not hasattr(config, "modules_to_save"):
            raise ValueError(
                f"{type(config).__name__} has no modules_to_save, so it cannot train the indexers: "
                "use a method that has, such as LoraConfig, which also takes trainable_token_indices"
            )
        others = [name for name in config.modules_to_save or () if name != "indexer"]
        config.modules_to_save = [*_outside_indexers(others, dict(model.named_modules())), "indexer"]
        if getattr(config, "target_parameters", None):
            config.target_parameters = _outside_indexers(
                config.target_parameters, dict(model.named_parameters())
            )
    return config


def _outside_indexers(suffixes: Iterable[str], names: Iterable[str]) -> list[str]:
    """Replaces each suffix that also matches a part of an indexer by the full names of its other matches."""
    kept = []
    for suffix in suffixes:
        matches = [name for name in names if name.endswith(f".{suffix}")]
        outside = [name for name in matches if ".indexer." not in name]
        kept += [suffix] if outside == matches else outside
    return kept


def _saves_indexers(adapter: dict[str, Any]) -> bool:
    return any(name.split(".")[-1] == "indexer" for name in adapter.get("modules_to_save") or ())


def _check_indexers_agree(tuner: Any, model: nn.Module) -> None:
    """Refuses whole indexers beside adapters inside them: peft would rename, and so lose, the weights."""
    whole = [name for name, config in tuner.peft_config.items() if _saves_indexers(vars(config))]
    indexers = [name for name, _ in model.named_modules() if name.endswith(".indexer")]
    inside = [f"{name}.{side}_proj" for name in indexers for side in "qk"]
    for name, config in tuner.peft_config.items():
        if whole and name not in whole and any(tuner._check_target_module_exists(config, x) for x in inside):
            raise ValueError(
                f"the adapter {whole[0]!r} has whole indexers, and {name!r} adapts their projections: "
                "load them onto separate models, or call merge_and_unload() before you add the second"
            )


def _check_settings(adapter: dict[str, Any], backbone: Any) -> None:
    """Refuses an adapter that was saved from a model which selects other blocks than this one."""
    if (stored := stored_model(adapter)) is None:
        return
    theirs, ours = MSAConfig.from_stored(stored["settings"]).to_stored(), backbone.msa.to_stored()
    differing = (name for name in theirs if name in ours and theirs[name] != ours[name])
    if names := [name for name in differing if name != "index_loss_weight"]:
        saved, found = (
            ", ".join(f"{name.replace('pattern', 'index_share')}={settings[name]!r}" for name in names)
            for settings in (theirs, ours)
        )
        raise ValueError(
            f"the adapter was saved with {saved}, but the model has {found}: load it with "
            "msa_dist.from_pretrained(adapter_folder), or convert the model with the adapter's settings. "
            "msa_dist.nn.reconfigure changes them afterwards"
        )


class _SaveWithSettings:
    """An adapter config's `save_pretrained`, which also stores the model's current settings and config."""

    def __init__(self, config: Any, model: Any, backbone: Any) -> None:
        self._parts = config, model, backbone

    def __call__(self, save_directory: str, auto_mapping_dict: Any = None, **kwargs: Any) -> None:
        config, model, backbone = self._parts
        model = model if hasattr(model, "config") else backbone
        described = model.config.to_diff_dict() | {
            "architectures": [type(model).__name__.removeprefix("FSDP")],
            "dtype": str(backbone.dtype).removeprefix("torch."),
        }
        stored = {"settings": backbone.msa.to_stored(), "config": described}
        mapping = {**(auto_mapping_dict or config.auto_mapping), _KEY: stored}
        type(config).save_pretrained(config, save_directory, auto_mapping_dict=mapping, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SaveWithSettings":
        # peft copies a config alone, and that must not copy the model.
        return _SaveWithSettings(*(memo.get(id(part), part) for part in self._parts))
