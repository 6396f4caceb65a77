"""The forward passes that `convert` gives a transformers model and its backbone."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from msa_dist.integrations.transformers.cache import Decode, Prefill, cached_tokens
from msa_dist.nn.call import LayerTrace, MSACall
from msa_dist.nn.config import IndexShare
from msa_dist.nn.loss import chunked_summed_loss, summed_loss
from msa_dist.nn.packing import Packing, padding_mask
from msa_dist.op.selection import Selection
from msa_dist.parallel import Layout
from msa_dist.parallel.layout import IGNORED_LABEL

# transformers renamed it within the versions that we support.
_CACHE = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"


@dataclass
class MSABackboneOutput(BaseModelOutputWithPast):
    kl: Tensor | None = None


@dataclass
class MSACausalLMOutput(CausalLMOutputWithPast):
    lm_loss: Tensor | None = None
    kl: Tensor | None = None


def _inputs(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    inputs, dims = (input_ids, 2) if inputs_embeds is None else (inputs_embeds, 3)
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    if inputs.dim() != dims or not inputs.numel():
        raise ValueError(f"the inputs have shape {tuple(inputs.shape)}; they must start with [batch, tokens]")
    return inputs


def _refuse_unsupported(config: Any, options: dict[str, Any], position_ids: Tensor | None) -> None:
    for name in ("output_attentions", "output_router_logits"):
        if options.get(name) or (options.get(name) is None and getattr(config, name, False)):
            raise ValueError(f"a converted model does not support {name}=True")
    if options.get("is_causal") is False:
        raise ValueError("MSA is causal; is_causal=False is not supported")
    if options.get("cu_seq_lens_q") is not None and position_ids is None:
        raise ValueError(
            "a converted model finds packed documents by position_ids: pass them with cu_seq_lens_q"
        )


def _as_asked(output: Any, config: Any, return_dict: bool | None) -> Any:
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def backbone_forward(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    *,
    cache: Any = None,
    output_hidden_states: bool | None = None,
    return_dict: bool | None = None,
    layout: Layout | None = None,
    dense: bool = False,
    kl_scale: float | Tensor | None = None,
    index_share: IndexShare | None = None,
    selection: Selection | None = None,
    observer: Callable[[LayerTrace], None] | None = None,
    index_loss: bool = True,
    packing: Packing | None = None,
    **options: Any,
) -> Any:
    """Runs the layers on the batch's real tokens. `MSACall` describes the keywords that it shares.

    `index_share` runs this call with another pattern, which may only leave indexers unused.
    """
    _refuse_unsupported(model.config, options, position_ids)
    inputs = _inputs(input_ids, inputs_embeds)
    config = model.msa if index_share is None else model.msa.with_index_share(index_share)
    cache = past_key_values if cache is None else cache
    # As in transformers, layers that will be recomputed cannot write to a cache.
    recomputed = model.training and model.gradient_checkpointing and torch.is_grad_enabled()
    generating = cache is not None or (bool(use_cache) and not recomputed)
    if generating and (layout is not None or recomputed):
        raise ValueError("a cache works neither with a layout nor with gradient checkpointing in training")

    call: MSACall | Prefill | Decode
    if past := cached_tokens(cache):
        if selection is not None or observer is not None:
            raise ValueError("selection and observer do not work on cached tokens: pass use_cache=False")
        shape = len(inputs), past + inputs.shape[1]
        real = (
            inputs.new_ones(shape).bool() if attention_mask is None else padding_mask(attention_mask, shape)
        )
        positions = (real.cumsum(1) - 1)[:, past:] if position_ids is None else position_ids
        hidden = model.embed_tokens(inputs) if inputs_embeds is None else inputs
        call = Decode(config, model.rotary_emb(hidden, positions), cache, real, dense)
        unpack: Callable[[Tensor], Tensor] = torch.nn.Identity()
    else:
        packing = packing or Packing.of(inputs, attention_mask, position_ids, layout)
        hidden = model.embed_tokens(packing.pack(inputs)) if inputs_embeds is None else packing.pack(inputs)
        call = MSACall(
            config,
            rope=model.rotary_emb(hidden, packing.positions),
            cu_seqlens=packing.cu_seqlens,
            layout=layout,
            dense=dense,
            kl_scale=kl_scale,
            selection=selection,
            observer=observer,
            index_loss=index_loss and (torch.is_grad_enabled() or not generating),
        )
        unpack = packing.unpack
        if generating and not packing.one_document_a_row:
            raise ValueError("a cache needs exactly one document in each row: pass use_cache=False")
        by_default = use_cache is None and model.config.use_cache and not model.training
        if generating or (by_default and packing.one_document_a_row):
            cache = DynamicCache() if cache is None else cache
            call = Prefill(call, cache, packing)

    if output_hidden_states is None:
        output_hidden_states = model.config.output_hidden_states
    if not isinstance(output_hidden_states, bool | None):
        raise ValueError(f"output_hidden_states is {output_hidden_states!r}; it must be True or False")
    hidden_states = []
    try:
        for layer in model.layers:
            if output_hidden_states:
                hidden_states.append(unpack(hidden))
            hidden = layer(hidden, msa_call=call)
    finally:
        kl = call.finish()
    hidden = unpack(model.norm(hidden))
    output = MSABackboneOutput(
        last_hidden_state=hidden,
        hidden_states=(*hidden_states, hidden) if output_hidden_states else None,
        kl=kl,
        **{_CACHE: cache},
    )
    return _as_asked(output, model.config, return_dict)


def causal_lm_forward(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    *,
    cache: Any = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: int | Tensor | None = None,
    return_logits: bool = True,
    return_dict: bool | None = None,
    layout: Layout | None = None,
    kl_scale: float | Tensor | None = None,
    **options: Any,
) -> Any:
    """transformers' call, with `lm_loss` and `kl` in the output; `backbone_forward` has more keywords.

    `lm_loss` is the summed token loss over `num_items_in_batch`, by default this batch's labelled tokens.
    `loss` adds the weighted index loss, unless `kl_scale` leaves that to the backward.
    """
    cache = past_key_values if cache is None else cache
    packing = targets = None
    if layout is not None and (
        labels is not None or (shift_labels is not None and num_items_in_batch is None)
    ):
        raise ValueError(
            "under a layout the loss needs shift_labels and num_items_in_batch in place of labels, since a "
            "shard can neither shift nor count them: call the model with **layout.shard_batch(batch)"
        )
    if labels is not None or shift_labels is not None:
        if cached_tokens(cache) or isinstance(logits_to_keep, Tensor) or logits_to_keep:
            raise ValueError("labels work neither with cached tokens nor with logits_to_keep")
        packing = Packing.of(_inputs(input_ids, inputs_embeds), attention_mask, position_ids, layout)
        targets = packing.targets(labels, shift_labels)
        use_cache = bool(use_cache)

    body = model.model(
        input_ids=input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        inputs_embeds=inputs_embeds,
        use_cache=use_cache,
        cache=cache,
        return_dict=True,
        layout=layout,
        kl_scale=kl_scale,
        packing=packing,
        **options,
    )
    hidden, logits, lm_loss, loss = body.last_hidden_state, None, None, None
    if return_logits:
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = model.lm_head(hidden[:, kept])
    if targets is not None:
        targets = targets.to(hidden.device)
        total = (
            chunked_summed_loss(model.lm_head, hidden, targets)
            if logits is None
            else summed_loss(logits, targets)
        )
        labelled = (targets != IGNORED_LABEL).sum()
        items = labelled if num_items_in_batch is None else num_items_in_batch
        items = items + (items == 0)  # with no label the loss is zero
        loss = lm_loss = total / items
        if kl_scale is None and body.kl is not None:
            # A trainer that counts the items of a whole step adds up its micro-batches' losses undivided.
            share = (
                1.0 if num_items_in_batch is None or layout is not None else labelled.to(total.dtype) / items
            )
            loss = lm_loss + model.model.msa.index_loss_weight * share * body.kl
    output = MSACausalLMOutput(
        loss=loss,
        logits=logits,
        hidden_states=body.hidden_states,
        lm_loss=lm_loss,
        kl=body.kl,
        **{_CACHE: getattr(body, _CACHE)},
    )
    return _as_asked(output, model.config, return_dict)
