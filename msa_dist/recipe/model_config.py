"""From a recipe's `model` section to a transformers config and MSA settings. No weights are loaded."""

import contextlib
import difflib
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from msa_dist.errors import UserError
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.load.pretrained import check_config, weightless_model
from msa_dist.models.load.stored_weights import drop_quantization
from msa_dist.models.load.text_model import is_multimodal, model_class, text_config
from msa_dist.models.rotary import rope_types
from msa_dist.models.settings import check_architecture, checkpoint_settings, resolve_settings
from msa_dist.nn import MSAConfig
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.paths import could_be_on_the_hub
from msa_dist.recipe.rope_scaling import (
    UNSCALED,
    fits_any_length,
    has_unknown_reach,
    replace_rope,
    scale_rope,
    state_yarns_reach,
)

log = logging.getLogger(__name__)

# Configs accept these without having an attribute of the name.
_OPTIONAL_CONFIG_KEYS = ("head_dim", *UNSCALED)
_ROPE_KEYS = ("rope_parameters", "rope_scaling", *UNSCALED)


def is_pretrained(model: ModelRecipe) -> bool:
    return model.path is not None and not Path(model.path).is_file()


def has_towers(model: ModelRecipe) -> bool:
    """Whether the base is a multimodal checkpoint, of which a run trains the text model."""
    return is_pretrained(model) and is_multimodal(read_config(str(model.path), model.revision))


def tokenizer_is_known(model: ModelRecipe, *, has_text: bool) -> bool:
    """Whether the run's tokenizer is known. Any may have made the token ids that a new model trains on."""
    return has_text or model.tokenizer is not None or is_pretrained(model)


def tokenizer_name(model: ModelRecipe) -> str:
    return model.tokenizer or (str(model.path) if is_pretrained(model) else "bytes")


@contextlib.contextmanager
def blamed_on(key: str) -> Iterator[None]:
    """Turns any exception into a UserError about `key`: configs raise many unrelated kinds."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{key}: {error}") from error


def load_config(model: ModelRecipe) -> Any:
    """The transformers config of the text model, dequantized and with the recipe's changes."""
    changes = dict(model.config or {})
    model_type = changes.pop("model_type", None)
    if (model.path is None) == (model_type is None):
        raise UserError(
            "name exactly one model, by model.path or by a model.config with a model_type "
            "(--model.config null or --model.path null drops the one in a recipe)"
        )
    with blamed_on("model.config" if model.path is None else f"model.path {model.path}"):
        if model.path is None:
            known = transformers.AutoConfig.for_model(model_type)
            config = transformers.AutoConfig.for_model(model_type, **changes)
            unknown = [key for key in changes if not hasattr(known, key) and key not in _OPTIONAL_CONFIG_KEYS]
            config = text_config(config)
        else:
            config = read_config(model.path, model.revision)
            drop_quantization(config)
            config = text_config(config)
            state_yarns_reach(config)
            with blamed_on("model.config"):
                _change_rope(config, changes)
            unknown = [key for key in changes if not hasattr(config, key)]
            config.update(changes)
    if unknown:
        close = difflib.get_close_matches(unknown[0], sorted(config.to_dict().keys() - set(unknown)), n=1)
        hint = f". Did you mean {close[0]}?" if close else ""
        raise UserError(f"model.config: a {config.model_type} config has no {', '.join(unknown)}{hint}")
    if model.rope:
        with blamed_on("model.rope"):
            scale_rope(config, model.rope)
    with blamed_on("model"):
        check_architecture(config)
        return without_remote_code(config)


def read_config(path: str, revision: str | None = None) -> Any:
    """The config of a folder, a file or a hub model, as it is stored. No code of the model's is run."""
    if not could_be_on_the_hub(path) and not Path(path).exists():
        raise ValueError("no such file or folder")
    return transformers.AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False)


def _change_rope(config: Any, changes: dict[str, Any]) -> None:
    """Applies and removes RoPE's keys in `changes`. As plain attributes they'd drop the base or be lost."""
    if "rope_parameters" in changes or changes.get("rope_scaling", {}) is None:
        replace_rope(config, changes.pop("rope_parameters", None))
    merged = dict(changes.pop("rope_scaling", None) or {})
    merged |= {key: changes.pop(key) for key in UNSCALED if key in changes}
    if merged:
        scale_rope(config, merged)


def split_rope(model: ModelRecipe) -> tuple[ModelRecipe, dict[str, Any]]:
    """The recipe without its changes to the model's own RoPE, and those changes."""
    config = dict(model.config or {})
    changes = {key: config.pop(key) for key in _ROPE_KEYS if key in config and model.path is not None}
    return replace(model, config=config, rope=None), changes | ({"rope": model.rope} if model.rope else {})


def own_reach(model: ModelRecipe) -> float:
    """The tokens that the model reaches before the run."""
    plain = split_rope(model)[0]
    (plain.config or {}).pop("max_position_embeddings", None)
    return getattr(load_config(plain), "max_position_embeddings", None) or math.inf


def examine(config: Any) -> Anatomy:
    with blamed_on("model"):
        anatomy = check_config(config)
    if anatomy.head is None or not anatomy.plain_loss:
        raise UserError(
            f"model: {config.model_type} has logits or a loss of its own kind, which cannot be taken in "
            "chunks: train it with transformers' Trainer and msa_dist.prepare_trainer"
        )
    return anatomy


def without_remote_code(config: Any) -> Any:
    """Removes the config's links to a folder's own code, which is neither run nor exported."""
    model_class(config)
    vars(config).pop("auto_map", None)
    return config


def head_and_embeddings(config: Any) -> dict[str, str]:
    """The names of the weights that the config ties, each with the name of the one that it is tied to."""
    return weightless_model(config).get_expanded_tied_weights_keys(all_submodels=True)


def learns_positions(config: Any) -> bool:
    """Whether the model has learned position embeddings. Some families' tables have two rows to spare."""
    model = weightless_model(config)
    tables = {module for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(model.get_input_embeddings())
    return any(0 <= table.num_embeddings - config.max_position_embeddings <= 2 for table in tables)


def fit_length(
    model: ModelRecipe, config: Any, seq_len: int, *, rebased: bool = False, warns: bool = True
) -> None:
    """Records in the config the length that the model is about to train at.

    Args:
        rebased: Whether a stage's RoPE `has_unknown_reach`, so that no length is known to pass it.
    """
    if seq_len <= (getattr(config, "max_position_embeddings", None) or seq_len):
        return
    if not (kinds := rope_types(config)):
        if learns_positions(config):
            raise UserError(
                f"sequences span {seq_len} positions, but {config.model_type} has embeddings for only "
                f"{config.max_position_embeddings} positions: lower seq_len or reach"
            )
        return
    if fits_any_length(config):
        config.max_position_embeddings = seq_len
        return
    is_free = kinds <= {"default", "linear", "llama3"}  # the other kinds may compute with the length
    rebased = is_free and (rebased or has_unknown_reach(model.rope))
    if is_pretrained(model) and not rebased and warns:
        log.warning(
            "Sequences span %d positions, but the model's RoPE is set for %d: consider model.rope, or a new "
            "stage if the run has begun",
            *(seq_len, config.max_position_embeddings),
        )
    if is_free:
        config.max_position_embeddings = seq_len


def index_shapes(model: ModelRecipe) -> dict[str, Any]:
    return {name: getattr(model, name) for name in ("index_heads", "index_key_heads", "index_dim")}


def changeable_settings(model: ModelRecipe) -> dict[str, Any]:
    """The settings in which a recipe may differ from an already converted model."""
    of_index = "index_share", "index_loss_weight", "index_fp8", "index_candidates"
    return {name: getattr(model, name) for name in ("topk", "block_size", "local_blocks", *of_index)}


def msa_settings(model: ModelRecipe, config: Any, anatomy: Anatomy | None = None) -> MSAConfig:
    """The settings that `build_model` will give the model, checked."""
    changes = {name: value for name, value in changeable_settings(model).items() if value is not None}
    index_share = changes.pop("index_share", None)
    anatomy = anatomy or examine(config)
    with blamed_on("model"):
        first_changes = {} if checkpoint_settings(config) else changes
        settings = resolve_settings(config, anatomy, **index_shapes(model), **first_changes).changed(
            **changes
        )
        settings = settings if index_share is None else settings.with_index_share(index_share)
        anatomy.check_pattern(settings.pattern)
    return settings
