"""Stands around a backbone's forward: starts the pass's attention, and ends it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from msa_dist.models.conversion import Conversion, conversion_of
from msa_dist.models.overrides import Change, is_wrapped
from msa_dist.models.run import batch
from msa_dist.models.run.attention import IMPLEMENTATION, check_implementation
from msa_dist.models.run.forward_pass import KEYWORD, ForwardPass, current_pass
from msa_dist.models.run.index_loss import with_index_loss
from msa_dist.models.run.interface import (
    PASS_KEYWORDS,
    as_asked,
    by_name,
    extended_output,
    refuse_unknown,
    take,
)
from msa_dist.models.transformers_internals import set_attention
from msa_dist.op.tracing import untraced
from msa_dist.torch_internals import in_torch_context_parallel


@torch._disable_dynamo(recursive=False)
def around_backbone(backbone: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    keywords, this, is_own = _find_pass(backbone, args, kwargs)
    return_dict = keywords.pop("return_dict", None)
    with this.running() if is_own else nullcontext():
        row = _begin(this, keywords)
        try:
            output = forward(**keywords, **{KEYWORD: this}, return_dict=True)
        finally:
            this.finish()
        output = _end(this, output, row)
        # In another's pass, the model's wrapper makes the output.
        return _finish(this, output, return_dict) if is_own else output


@untraced
def _find_pass(backbone: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], ForwardPass, bool]:
    """The call's keywords, its pass, and whether that was made here."""
    conversion, keywords, outer = conversion_of(backbone), by_name(backbone, args, kwargs), current_pass.get()
    options = take(keywords, PASS_KEYWORDS)
    if outer is None or outer.conversion is not conversion:
        refuse_unknown(keywords, conversion.anatomy.keywords)
    elif outer.has_begun:  # the user's code calls the backbone once more
        options |= outer.options
    else:
        outer.options = options | outer.options
        return keywords, outer, False
    return keywords, ForwardPass(conversion, options), True


@untraced
def _begin(this: ForwardPass, keywords: dict[str, Any]) -> batch.OneRow | None:
    conversion, this.has_begun = this.conversion, True
    _refuse_unsupported(conversion, keywords)
    conversion.new_indexers.check()
    check_implementation(conversion.backbone.config)
    set_attention(conversion.backbone.config, IMPLEMENTATION)  # whatever `set_attn_implementation` has set
    this.user_code = conversion.find_user_code()
    row = batch.start(this, keywords)
    this.passed_down = tuple(keywords)
    return row


@untraced
def _end(this: ForwardPass, output: Any, row: batch.OneRow | None) -> Any:
    _refuse_bypassed_mixers(this)
    this.has_ended = True
    values, layout = dict(output), this.options.get("layout")
    if row is not None:
        sharded = this.keeps_shards and this.own_layout is not None
        values = row.restore(values, keep=["last_hidden_state"] if sharded else [])
    elif layout is not None and values.get("router_logits"):
        # The routers' loss is no sum over tokens, so every rank needs them all.
        values["router_logits"] = tuple(layout.unshard(x.flatten(0, -2)) for x in values["router_logits"])
    if this.after_backbone is not None:
        this.after_backbone()
    return type(output)(**values)


@untraced
def _finish(this: ForwardPass, output: Any, return_dict: bool | None) -> Any:
    values, config = with_index_loss(this, output), this.conversion.backbone.config
    if not this.conversion.anatomy.nested:
        return as_asked(extended_output(type(output), values), config, return_dict)
    del values["kl"]  # the multimodal model around it builds its own output from these keys
    return as_asked(type(output)(**values), config, return_dict)


def _refuse_unsupported(conversion: Conversion, keywords: dict[str, Any]) -> None:
    if in_torch_context_parallel():
        raise RuntimeError(
            "torch's context_parallel, which accelerate's cp_size turns on, would let each rank attend to "
            "its own shard only: use msa_dist.prepare_trainer(trainer, cp=N), or msa_dist.ContextParallel"
        )

    def asked(name: str) -> bool:
        given = keywords.get(name)
        return bool(getattr(conversion.backbone.config, name, False) if given is None else given)

    if asked("output_attentions"):
        raise ValueError("a converted model does not support output_attentions=True")
    if asked("output_router_logits") and conversion.tiled:
        raise ValueError(
            "output_router_logits=True does not work with tile_mlp, which calls each router often"
        )
    if keywords.get("is_causal") is False:
        raise ValueError("MSA is causal; is_causal=False is not supported")
    for name in ("cu_seq_lens_q", "seq_idx"):
        if keywords.get(name) is not None and keywords.get("position_ids") is None:
            raise ValueError(
                f"a converted model finds packed documents by position_ids: pass them with {name}"
            )


def _refuse_bypassed_mixers(this: ForwardPass) -> None:
    """A layer may be skipped, but none may attend, or scan several documents, in a way of its own."""
    conversion, anatomy = this.conversion, this.conversion.anatomy
    is_packed = this.packing is not None and not this.packing.one_document_a_row
    unseen = [layer for layer in anatomy.layers if layer.number not in this.attended]
    for layer in (*unseen, *(anatomy.recurrences if is_packed else ())):
        if (module := conversion.module(layer.name)) is None:
            continue
        if not is_wrapped(module, Change.MIXER) or (layer.attends and module in this.user_code):
            raise RuntimeError(
                f"{layer.name} was replaced or patched, and no longer reaches MSA: let a patched forward "
                "pass its keywords on to the forward that was there, and replace modules before convert"
            )
