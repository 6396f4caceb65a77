"""A causal language model for a text tower that has none in transformers, as Qwen3-VL's."""

import functools
from typing import Any

import transformers
from torch import nn


@functools.cache
def with_head(config_class: Any) -> Any:
    """The tower under the forward of a plain family, which adds the head and the losses."""
    backbone = transformers.MODEL_MAPPING[config_class]
    is_routed = hasattr(config_class(), "router_aux_loss_coef")
    plain = transformers.MixtralForCausalLM if is_routed else transformers.LlamaForCausalLM

    def construct(model: Any, config: Any) -> None:
        transformers.PreTrainedModel.__init__(model, config)
        model.model, model.vocab_size = backbone(config), config.vocab_size
        model.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for name in ("router_aux_loss_coef", "num_experts", "num_experts_per_tok") if is_routed else ():
            setattr(model, name, getattr(config, name))
        model.post_init()

    members = {"__init__": construct, "__module__": plain.__module__, "config_class": config_class}
    members["_can_record_outputs"] = backbone._can_record_outputs
    return type(backbone.__name__.removesuffix("Model") + "ForCausalLM", (plain,), members)
