"""Stands around a language model's forward: makes the pass, and adds the losses to the output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.anatomy import logit_settings, router_loss_weight
from msa_dist.models.conversion import conversion_of
from msa_dist.models.overrides import Change, is_patched, is_wrapped
from msa_dist.models.run.attention import MaskRequest
from msa_dist.models.run.cache import cached_tokens
from msa_dist.models.run.forward_pass import ForwardPass, current_pass, summed_over_ranks
from msa_dist.models.run.index_loss import with_index_loss
from msa_dist.models.run.interface import (
    LOSS_KEYWORDS,
    PASS_KEYWORDS,
    as_asked,
    batch_inputs,
    by_name,
    cache_of,
    extended_output,
    refuse_unknown,
    take,
    text_positions,
)
from msa_dist.models.transformers_internals import loss_choice
from msa_dist.nn.linear import is_plain_linear
from msa_dist.nn.loss import Scoring, chunked_log_probs, chunked_summed_loss, log_probs, summed_loss
from msa_dist.nn.packing import Packing
from msa_dist.nn.user_code import Definition, is_hooked
from msa_dist.op.tracing import untraced
from msa_dist.parallel.layout import IGNORED_LABEL


@torch._disable_dynamo(recursive=False)
def around_model(
    probed: Definition | None, model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`probed` is None if `forward` is the user's patch or subclass, of which no probe sees everything."""
    keywords = by_name(model, args, kwargs)
    return_dict, given = keywords.pop("return_dict", None), take(keywords, ("labels", *LOSS_KEYWORDS))
    this = ForwardPass(conversion_of(model), take(keywords, PASS_KEYWORDS))
    with this.running():
        loss = _begin(this, model, keywords, given, probed)
        output = forward(**keywords, return_dict=True)
        return as_asked(_finish(this, model, output, given, loss), model.config, return_dict)


@untraced
def around_head(head: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """The chunked loss runs inside the head's one call, around which ZeRO-3 and FSDP gather its weight."""
    this = current_pass.get()
    if this is None or this.chunked_head is None or this.chunked_head[0] is not head or not this.has_ended:
        return forward(*args, **kwargs)
    return this.chunked_head[1](*args, *kwargs.values())


class NextTokenLoss:
    """Takes its scores from the logits, or, inside the head's call, in chunks from the hidden state."""

    def __init__(self, this: ForwardPass, given: dict[str, Any]) -> None:
        self._pass, self._given = this, given
        self._wants_log_probs = given.get("return_log_probs", False)
        self._scores: Tensor | None = None  # the summed loss, or each token's log-probability

    def _targets(self) -> Tensor:
        """For the tokens that the head sees."""
        this, batch = self._pass, self._pass.caller_packing
        assert batch is not None
        targets = batch.targets(self._given.get("labels"), self._given.get("shift_labels"))
        assert targets is not None
        self._count = (targets != IGNORED_LABEL).sum()
        return this.shard(targets, IGNORED_LABEL)

    def score_in_chunks(self, head: nn.Linear, scoring: Scoring, hidden: Tensor) -> Tensor:
        """Returns logits for no token. They lead to the scores, so that the backward reaches the hooks by
        which ZeRO-3 and FSDP gather the head."""
        if self._scores is not None:
            raise ValueError(
                "a hook or patch calls the head once more after the backbone: pass return_logits=True"
            )
        summed = partial(chunked_summed_loss, teacher=self._given.get("msa_teacher"))
        score: Callable[..., Tensor] = chunked_log_probs if self._wants_log_probs else summed
        self._scores = score(head, hidden, self._targets().to(hidden.device), scoring)
        return hidden.new_empty(len(hidden), 0, head.out_features) + self._scores.sum().to(hidden.dtype)

    def add_to(self, model: nn.Module, values: dict[str, Any]) -> float | Tensor:
        """Adds `loss`, `lm_loss` and `log_probs`. Returns this call's share of the labels counted."""
        this, logits = self._pass, values["logits"]
        if self._scores is None:
            score = log_probs if self._wants_log_probs else summed_loss
            scores = score(logits, self._targets().to(logits.device))
        else:
            scores = self._scores + logits.sum()
        total = -scores.sum() if self._wants_log_probs else scores
        of_tokens = this.unshard(scores) if self._wants_log_probs else None
        if this.own_layout is not None and this.keeps_shards:
            total = summed_over_ranks(total, this.own_layout)
        stated = self._given.get("num_items_in_batch")
        items = self._count if stated is None else stated
        items = items + (items == 0)  # with no label the loss is zero
        values |= dict.fromkeys(("loss", "lm_loss"), total / items) | {"log_probs": of_tokens}
        if values.get("aux_loss") is not None:
            values["loss"] = values["loss"] + router_loss_weight(model) * values["aux_loss"]
        # A trainer that counts the items of a whole step adds up its micro-batches' losses undivided.
        return 1.0 if stated is None or "layout" in this.options else self._count.to(torch.float32) / items


@untraced
def _begin(
    this: ForwardPass, model: Any, keywords: dict[str, Any], given: dict[str, Any], probed: Definition | None
) -> NextTokenLoss | None:
    """Rewrites `keywords` for the family's forward. Returns the loss, unless that is none or the family's."""
    anatomy, step = this.conversion.anatomy, this.step
    if probed is not None:
        refuse_unknown(keywords, anatomy.keywords)
    if isinstance(mask := keywords.get("attention_mask"), MaskRequest) and mask.is_plain:
        keywords["attention_mask"] = mask.padding  # `generate` has asked ahead, for a static cache
    labelled = "labels" in given or "shift_labels" in given
    _check_labels(this, keywords, given, labelled)
    if step is not None and "num_items_in_batch" in given:
        # `_finish` divides the whole loss instead, which also covers the routers' term.
        given["num_items_in_batch"] = given["num_items_in_batch"] / step.label_repeats
    if "layout" in this.options and anatomy.nested and keywords.get("attention_mask") is None:
        # Without one, a multimodal model would take the jumps in a shard's positions for documents.
        inputs, this.made_mask = batch_inputs(keywords), True
        keywords["attention_mask"] = inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
    if labelled:
        keywords["use_cache"] = bool(keywords.get("use_cache"))

    as_probed = probed is not None and probed.has_same_code(model)
    if labelled and not (
        as_probed and anatomy.plain_loss and loss_choice(model) == (None, anatomy.loss_type)
    ):
        _leave_loss_to_the_model(model, keywords, given)
        return None
    loss = NextTokenLoss(this, given) if labelled else None
    spares_logits = step is not None and not step.wants_logits and labelled and "return_logits" not in given
    spares_logits = spares_logits and not is_hooked(model, inputs=False)
    if spares_logits or not given.get("return_logits", True):
        if (obstacle := _why_not_in_chunks(this, model, as_probed)) is None:
            _score_in_chunks(this, model, loss)
        elif not spares_logits:
            raise ValueError(f"the loss cannot be taken in chunks, since {obstacle}: pass return_logits=True")
    return loss


def _check_labels(this: ForwardPass, keywords: dict[str, Any], given: dict[str, Any], labelled: bool) -> None:
    if given.get("return_log_probs") and not labelled:
        raise ValueError("return_log_probs=True needs labels, the tokens whose probabilities are wanted")
    if "msa_teacher" in given and (given.get("return_logits", True) or given.get("return_log_probs")):
        raise ValueError("a teacher needs return_logits=False, and no return_log_probs")
    uncounted = "shift_labels" in given and "num_items_in_batch" not in given
    if "layout" in this.options and ("labels" in given or uncounted):
        raise ValueError(
            "under a layout the loss needs shift_labels and num_items_in_batch in place of labels, since "
            "a shard can neither shift nor count them: call the model with **layout.shard_batch(batch)"
        )
    kept = keywords.get("logits_to_keep")
    if labelled and (cached_tokens(cache_of(keywords)) or isinstance(kept, Tensor) or kept):
        raise ValueError("labels work neither with cached tokens nor with logits_to_keep")


def _leave_loss_to_the_model(model: Any, keywords: dict[str, Any], given: dict[str, Any]) -> None:
    """A loss that is not the usual one knows no documents or shards."""
    found = [name for name in ("shift_labels", "return_log_probs") if given.get(name, False) is not False]
    found += ["return_logits=False"] * (not given.get("return_logits", True))
    if not found:
        packing = Packing.of(given["labels"], keywords.get("attention_mask"), text_positions(keywords), None)
        found += ["packed documents"] * (not packing.one_document_a_row)
    if found:
        raise ValueError(
            f"{type(model).__name__} has a loss of its own or a patched forward, which does not work with "
            f"{found[0]}: call it without labels, and compute the loss from its logits"
        )
    keywords |= {name: given[name] for name in ("labels", "num_items_in_batch") if name in given}


def _why_not_in_chunks(this: ForwardPass, model: Any, as_probed: bool) -> str | None:
    head = this.conversion.anatomy.head
    if head is None or not as_probed:
        return f"{type(model).__name__} does more to its logits than scale or cap them"
    if logit_settings(model) != head.settings:
        return "the logits' scale or cap was changed after convert"
    module = model.get_submodule(head.name)
    if not is_plain_linear(module):
        return f"{head.name} is a {type(module).__name__}, as with an adapter on it, and not a plain Linear"
    if is_patched(module) or is_hooked(module, inputs=False):
        return f"{head.name} has a hook or a patched forward, which needs the logits"
    if not is_wrapped(module, Change.CHUNKED_HEAD):
        return f"{head.name} was replaced by another kind of module after convert"
    return None


def _score_in_chunks(this: ForwardPass, model: Any, loss: NextTokenLoss | None) -> None:
    head = this.conversion.anatomy.head
    assert head is not None
    module, scoring = model.get_submodule(head.name), Scoring(head.scale, head.cap)

    def no_logits(hidden: Tensor) -> Tensor:
        return hidden.new_empty(len(hidden), 0, module.out_features)

    this.keeps_shards = True
    this.chunked_head = module, no_logits if loss is None else partial(loss.score_in_chunks, module, scoring)


@untraced
def _finish(
    this: ForwardPass, model: Any, output: Any, given: dict[str, Any], loss: NextTokenLoss | None
) -> Any:
    values, layout = dict(output), this.options.get("layout")
    if layout is not None and values.get("aux_loss") is not None:
        values["aux_loss"] = values["aux_loss"] / layout.cp.degree  # a share, as the other losses
    share: float | Tensor = 1.0
    if loss is not None:
        share = loss.add_to(model, values)
    elif "labels" in given:
        values["lm_loss"] = values["loss"]
        if "num_items_in_batch" in given:
            share = (given["labels"] != IGNORED_LABEL).sum() / given["num_items_in_batch"]
    if this.chunked_head is not None:
        del values["logits"]
    if this.step is not None and "num_items_in_batch" in given and "lm_loss" in values:
        values |= {name: values[name] / this.step.label_repeats for name in ("loss", "lm_loss")}
    return extended_output(type(output), with_index_loss(this, values, share))
