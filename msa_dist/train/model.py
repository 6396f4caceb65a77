"""From a recipe's `model` section to a converted transformers model."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from msa_dist.integrations.transformers.anatomy import Anatomy
from msa_dist.integrations.transformers.conversion import converted_backbone
from msa_dist.integrations.transformers.loading import check_config, load_whole
from msa_dist.integrations.transformers.m3 import M3_WITH_VISION
from msa_dist.integrations.transformers.probe import check_settings
from msa_dist.integrations.transformers.rotary import rope_types
from msa_dist.integrations.transformers.settings import checkpoint_settings, resolve_settings
from msa_dist.nn import (
    MSAConfig,
    convert,
    from_pretrained,
    is_indexer_parameter,
    recompute_layers,
    reconfigure,
    tile_mlp,
)
from msa_dist.train.errors import UserError
from msa_dist.train.recipe import LoraRecipe, MemoryRecipe, ModelRecipe

log = logging.getLogger(__name__)

# Configs accept these without having an attribute of the name.
_OPTIONAL_CONFIG_KEYS = ("head_dim", "rope_theta", "partial_rotary_factor")


def is_pretrained(model: ModelRecipe) -> bool:
    return model.path is not None and not Path(model.path).is_file()


def tokenizer_name(model: ModelRecipe) -> str:
    return model.tokenizer or (str(model.path) if is_pretrained(model) else "bytes")


def weight_dtype(model: ModelRecipe, device: torch.device) -> torch.dtype:
    low_precision = model.dtype == "bfloat16" or (model.dtype == "auto" and device.type == "cuda")
    return torch.bfloat16 if low_precision else torch.float32


@contextlib.contextmanager
def _blame(key: str) -> Iterator[None]:
    """Configs validate themselves with exceptions of many unrelated kinds."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{key}: {error}") from error


def load_config(model: ModelRecipe) -> Any:
    """The transformers config, with the recipe's changes. No weights are read."""
    changes = dict(model.config or {})
    model_type = changes.pop("model_type", None)
    if (model.path is None) == (model_type is None):
        raise UserError(
            "name exactly one model, by model.path or by a model.config with a model_type "
            "(--model.config null or --model.path null drops the one in a recipe)"
        )
    with _blame("model.config" if model.path is None else f"model.path {model.path}"):
        if model.path is None:
            known = transformers.AutoConfig.for_model(model_type)
            config = transformers.AutoConfig.for_model(model_type, **changes)
            unknown = [key for key in changes if not hasattr(known, key) and key not in _OPTIONAL_CONFIG_KEYS]
        else:
            config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
            config = config.text_config if config.model_type == M3_WITH_VISION else config
            unknown = [key for key in changes if not hasattr(config, key)]
            config.update(changes)
    if unknown:
        raise UserError(f"model.config: a {config.model_type} config has no {', '.join(unknown)}")
    if config.get_text_config() is not config:
        raise UserError(
            f"model: {config.model_type} is multimodal, and recipes train text models: save its text model "
            "apart, or train it with transformers' Trainer and msa_dist.prepare_trainer"
        )
    if model.rope:
        with _blame("model.rope"):
            _scale_rope(config, model.rope)
    with _blame("model"):
        check_settings(config)
    return config


def examine(config: Any) -> Anatomy:
    with _blame("model"):
        anatomy = check_config(config)
    if anatomy.head is None or not anatomy.plain_loss:
        raise UserError(
            f"model: {config.model_type} has logits or a loss of its own kind, which cannot be taken in "
            "chunks: train it with transformers' Trainer and msa_dist.prepare_trainer"
        )
    return anatomy


def _scale_rope(config: Any, rope: dict[str, Any]) -> None:
    before = getattr(config, "rope_parameters", None) or {}
    if "rope_type" not in before:
        raise ValueError(
            f"{config.model_type} has no RoPE, or one for each kind of layer: set its keys in model.config"
        )
    original = {**before, **rope}.get("original_max_position_embeddings", config.max_position_embeddings)
    kind = rope.get("rope_type", before["rope_type"])
    if kind == "default" and "factor" in rope:
        raise ValueError("a factor needs a rope_type: linear, yarn or llama3")
    if kind != before["rope_type"]:
        before = {key: before[key] for key in ("rope_theta", "partial_rotary_factor") if key in before}
    stretched = {"original_max_position_embeddings": original} if kind in ("yarn", "llama3") else {}
    config.rope_parameters = {**before, **stretched, **rope}
    if "factor" in rope:
        config.max_position_embeddings = int(original * rope["factor"])
    config.validate_rope()


def fit_length(model: ModelRecipe, config: Any, seq_len: int) -> None:
    """Records in the config the length that the model is about to train at."""
    if seq_len <= (getattr(config, "max_position_embeddings", None) or seq_len):
        return
    if not (kinds := rope_types(config)):
        return
    if is_pretrained(model):
        log.warning(
            "Sequences have %d tokens, but the model's RoPE is set for %d: consider model.rope",
            *(seq_len, config.max_position_embeddings),
        )
    if kinds == {"default"}:  # the scaled kinds compute with it
        config.max_position_embeddings = seq_len


def _shapes(model: ModelRecipe) -> dict[str, Any]:
    return {name: getattr(model, name) for name in ("index_heads", "index_key_heads", "index_dim")}


def _changeable(model: ModelRecipe) -> dict[str, Any]:
    """The settings in which a recipe may differ from an already converted model."""
    return {
        name: getattr(model, name)
        for name in ("topk", "block_size", "index_share", "index_loss_weight", "index_fp8")
    }


def msa_settings(model: ModelRecipe, config: Any, anatomy: Anatomy | None = None) -> MSAConfig:
    """The settings that `build_model` will give the model, checked."""
    changes = {name: value for name, value in _changeable(model).items() if value is not None}
    index_share = changes.pop("index_share", None)
    anatomy = anatomy or examine(config)
    with _blame("model"):
        settings = replace(resolve_settings(config, anatomy, **_shapes(model)), **changes)
        settings = settings if index_share is None else settings.with_index_share(index_share)
        anatomy.check_pattern(settings.pattern)
    return settings


def build_model(
    model: ModelRecipe, config: Any, dtype: torch.dtype, *, zero3: dict[str, Any] | None = None
) -> Any:
    """The converted model, on the CPU. Seed torch first: whatever is not pretrained is drawn at random.

    Given `zero3`, a DeepSpeed config, pretrained weights are partitioned as they load. Random ones never
    are, so that they do not depend on the ZeRO stage or the world size.
    """
    converted = bool(checkpoint_settings(config))
    if not is_pretrained(model):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        # Loading under zero.Init draws random numbers, which must not change those drawn afterwards.
        with _partitioned_loading(zero3), torch.random.fork_rng(devices=[]):
            try:
                network = _load_weights(str(model.path), config, dtype)
            except (OSError, ValueError) as error:
                raise UserError(f"model.path: {error}") from error
    convert(network, backend=model.backend, **_shapes(model), **({} if converted else _changeable(model)))
    return reconfigure(network, **_changeable(model))


def _load_weights(path: str, config: Any, dtype: torch.dtype) -> Any:
    if not checkpoint_settings(config):
        return load_whole(transformers.AutoModelForCausalLM, path, {"config": config, "dtype": dtype})
    stored = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if stored.model_type == M3_WITH_VISION:
        stored.text_config, config = config, stored
    return from_pretrained(path, config=config, dtype=dtype)


@contextlib.contextmanager
def _partitioned_loading(zero3: dict[str, Any] | None) -> Iterator[None]:
    """transformers builds models under `zero.Init` for as long as such an object lives."""
    switch = transformers.integrations.HfDeepSpeedConfig(zero3) if zero3 else None
    yield
    del switch


def add_lora(network: Any, lora: LoraRecipe) -> Any:
    """Changes `network` in place, and returns peft's wrapper around it, which can merge the adapters."""
    import peft

    linear = [
        name
        for name, module in converted_backbone(network).named_modules(prefix=network.msa_backbone_name)
        if isinstance(module, torch.nn.Linear) and not is_indexer_parameter(f"{name}.weight")
    ]
    kinds = {name.rpartition(".")[2] for name in linear}
    if not lora.targets or not kinds.issuperset(lora.targets):
        raise UserError(f"model.lora.targets is {lora.targets}; choose from {sorted(kinds)}")
    targets = [name for name in linear if name.rpartition(".")[2] in lora.targets]
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    return peft.get_peft_model(network, config, autocast_adapter_dtype=False)


def save_memory(network: Any, memory: MemoryRecipe) -> None:
    if memory.mlp_tiles > 1:
        with _blame("memory.mlp_tiles"):
            tile_mlp(network, memory.mlp_tiles)
    if memory.recompute:
        recompute_layers(network, offload=memory.offload_activations)
