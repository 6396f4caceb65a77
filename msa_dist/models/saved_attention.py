"""Keeps transformers from running a saved model dense, by the `attn_implementation` in its config.json."""

from typing import Any, NoReturn

from msa_dist.models.m3 import M3

# transformers knows no such attention, and quotes the name when it refuses it.
NEEDS_MSA = "sparse attention, which needs msa_dist.from_pretrained"


def saved_implementation(config: Any, text_config: Any) -> str | dict[str, str] | None:
    """None for a model that transformers runs as we do. Of sparse layers, it has only MiniMax-M3's F."""
    if ("S" if text_config.model_type == M3 else "F") not in text_config.msa["pattern"]:
        return None
    return {"text_config": NEEDS_MSA} if "text_config" in config.sub_configs else NEEDS_MSA


def mark(config: Any, text_config: Any) -> None:
    """For `save_pretrained`."""
    vars(config).pop("attn_implementation", None)
    if implementation := saved_implementation(config, text_config):
        config.attn_implementation = implementation
        allow_building()


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "this model has sparse attention, but transformers loaded it without its indexers: load it with "
        "msa_dist.from_pretrained, or with attn_implementation='sdpa' to run it dense"
    )


def allow_building() -> None:
    """From now on transformers can build such a model, which runs only once it is converted."""
    from transformers import AttentionInterface

    AttentionInterface.register(NEEDS_MSA, _refuse)
