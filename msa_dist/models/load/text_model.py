"""The text tower of a multimodal model, as a causal language model that shares its modules."""

import copy
from typing import Any

import torch


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def text_config(config: Any) -> Any:
    """The config of the text tower, with the settings that the whole model keeps for it."""
    if not is_multimodal(config):
        return config
    text = config.get_text_config()
    if "text_config" not in config.sub_configs or config.text_config is not text:
        raise ValueError(
            f"{config.model_type} has no text_config, so its text model cannot be taken out: train it with "
            "transformers' Trainer and msa_dist.prepare_trainer"
        )
    text.tie_word_embeddings = any(getattr(x, "tie_word_embeddings", False) for x in (config, text))
    if hasattr(text, "router_aux_loss_coef"):  # some versions of transformers leave the switch out
        text.output_router_logits = getattr(text, "output_router_logits", False)
    return text


def with_text_config(whole: Any, text: Any) -> Any:
    whole = copy.deepcopy(whole)
    whole.text_config, whole.tie_word_embeddings = text, getattr(text, "tie_word_embeddings", False)
    return whole


def model_class(config: Any) -> Any:
    """The class with a language-model head. Raises if there is none."""
    import transformers

    if is_multimodal(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if config.base_config_key == "text_config" and type(config) in transformers.MODEL_MAPPING:
        from msa_dist.models.load.text_head import with_head

        return with_head(config.__class__)
    raise ValueError(
        f"transformers has no causal language model of type {config.model_type!r}, "
        "and no code from a model's folder is run"
    )


def text_model(whole: Any) -> Any:
    config = whole.config.text_config
    with torch.device("meta"):
        text = model_class(config)(config)
    backbones = (x for x in whole.modules() if type(x) is type(getattr(text, "model", None)))
    if (backbone := next(backbones, None)) is None or set(text._modules) != {"model", "lm_head"}:
        raise ValueError(f"{type(whole).__name__} does not hold the modules of a {type(text).__name__}")
    text.model, text.lm_head, text.config = backbone, whole.get_output_embeddings(), backbone.config
    return text.eval()


def whole_names(whole: Any, text: Any) -> dict[str, str]:
    """For each tensor of a `text_model`, its name in the whole model."""
    paths = {module: path for path, module in whole.named_modules()}
    parts = {name: name.partition(".") for name in text.state_dict()}
    return {name: f"{paths[getattr(text, child)]}.{rest}" for name, (child, _, rest) in parts.items()}


def check_text_model(whole: Any) -> None:
    """Raises unless the text model alone gives the whole model's logits on text."""
    from msa_dist.models.probe.replica import survives

    def alone(replica: Any) -> Any:
        text = text_model(replica)
        return lambda tokens: text(input_ids=tokens, use_cache=False).logits

    if not survives(whole, alone):
        raise ValueError(
            f"{whole.config.model_type} computes more on text than its text model does, so that cannot train "
            "alone: train it with transformers' Trainer and msa_dist.prepare_trainer"
        )
