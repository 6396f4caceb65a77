"""Stands around a language model's forward: its loss over documents and shards, and the index loss."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.memory.checkpoint import setting
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.probe.head import router_loss_weight
from msa_dist.models.run import keywords as calls
from msa_dist.models.run.backbone import batch_inputs, text_positions
from msa_dist.models.run.cache import cached_tokens
from msa_dist.models.run.one_row import summed_over_ranks
from msa_dist.models.run.outputs import extended_output, tie
from msa_dist.nn import loss
from msa_dist.nn.linear import is_plain_linear
from msa_dist.nn.packing import Packing
from msa_dist.op.tracing import untraced
from msa_dist.parallel.layout import IGNORED_LABEL, Layout


@torch._disable_dynamo(recursive=False)
def around_model(model: Any, forward: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    run = _ModelRun(model, keywords)
    with run.in_progress():
        output = forward(**keywords)
    return run.finish(output)


class _HeadInput(nn.Module):
    """Stands in for the output layer: it keeps the input, and returns logits for no token."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        vars(self).update(head=head, hidden=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    @untraced
    def forward(self, hidden: Tensor) -> Tensor:
        vars(self)["hidden"] = hidden
        return hidden.new_empty(len(hidden), 0, getattr(self.head, "out_features", 1))


class _ModelRun:
    """Takes our keywords out of one call's, and makes the output from what the family's forward returns."""

    @untraced
    def __init__(self, model: Any, keywords: dict[str, Any]) -> None:
        self._model, backbone = model, model.get_submodule(model.msa_backbone_name)
        self._anatomy: Anatomy = backbone.msa_anatomy
        self._supervisor = calls.supervisor.get()
        self._return_dict = keywords.pop("return_dict", None)
        self._outer = calls.OuterCall(backbone, calls.take(keywords, calls.BACKBONE_KEYWORDS))
        given = calls.take(keywords, ("labels", *calls.LOSS_KEYWORDS))
        calls.refuse_unknown(keywords, self._anatomy.keywords)
        self._repeats = 1
        if self._supervisor is not None and "num_items_in_batch" in given:
            # Dividing the whole loss instead also covers the routers' term, which no count divides.
            self._repeats = self._supervisor.repeats
            given["num_items_in_batch"] = given["num_items_in_batch"] / self._repeats
        self._labels: Any = given.get("labels")
        self._shift_labels = given.get("shift_labels")
        self._items, self._log_probs = given.get("num_items_in_batch"), given.get("return_log_probs", False)
        self._labelled = self._labels is not None or self._shift_labels is not None
        self._layout: Layout | None = self._outer.options.get("layout")
        self._check_labels(keywords)
        if self._layout is not None and self._anatomy.nested and keywords.get("attention_mask") is None:
            # Without one, a multimodal model would take the jumps in a shard's positions for documents.
            inputs, self._outer.made_mask = batch_inputs(keywords), True
            keywords["attention_mask"] = inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
        keywords["return_dict"] = True
        if self._labelled:
            keywords["use_cache"] = bool(keywords.get("use_cache"))

        plain = self._anatomy.plain_loss and "_loss_function" not in vars(model)
        self._family_loss = self._labelled and not plain
        head = self._anatomy.head
        spared = self._supervisor is not None and not self._supervisor.wants_logits and self._labelled
        spared = spared and plain and head is not None and is_plain_linear(model.get_submodule(head.name))
        self._head_input = None
        if self._family_loss:
            keywords |= self._for_the_family(keywords, given)
        elif not given.get("return_logits", not spared):
            if head is None:
                raise ValueError(
                    f"{type(model).__name__} does more to its logits than scale or cap them, so its loss "
                    "cannot be taken in chunks: pass return_logits=True"
                )
            self._head_input = _HeadInput(model.get_submodule(head.name))
            self._outer.keeps_shards = True

    def _check_labels(self, keywords: dict[str, Any]) -> None:
        if self._log_probs and not self._labelled:
            raise ValueError("return_log_probs=True needs labels, the tokens whose probabilities are wanted")
        uncounted = self._shift_labels is not None and self._items is None
        if self._layout is not None and (self._labels is not None or uncounted):
            raise ValueError(
                "under a layout the loss needs shift_labels and num_items_in_batch in place of labels, since "
                "a shard can neither shift nor count them: call the model with **layout.shard_batch(batch)"
            )
        kept = keywords.get("logits_to_keep")
        if self._labelled and (cached_tokens(calls.cache_of(keywords)) or isinstance(kept, Tensor) or kept):
            raise ValueError("labels work neither with cached tokens nor with logits_to_keep")

    def _for_the_family(self, keywords: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """A loss that is not the usual one is left to the family, which knows no documents or shards."""
        found = [name for name in ("shift_labels", "return_log_probs") if given.get(name, False) is not False]
        found += ["return_logits=False"] * (not given.get("return_logits", True))
        if not found:
            positions = text_positions(keywords.get("position_ids"))
            packing = Packing.of(self._labels, keywords.get("attention_mask"), positions, None)
            found += ["packed documents"] * (not packing.one_document_a_row)
        if found:
            raise ValueError(
                f"{type(self._model).__name__} has a loss of its own, which does not work with {found[0]}: "
                "call it without labels, and compute the loss from its logits"
            )
        return {name: given[name] for name in ("labels", "num_items_in_batch") if name in given}

    @contextlib.contextmanager
    def in_progress(self) -> Iterator[None]:
        with setting(calls.outer_call, self._outer), contextlib.ExitStack() as undo:
            if self._head_input is not None and self._anatomy.head is not None:
                parent, _, name = self._anatomy.head.name.rpartition(".")
                modules = self._model.get_submodule(parent)._modules
                undo.callback(modules.__setitem__, name, modules[name])
                modules[name] = self._head_input
            yield

    @untraced
    def finish(self, output: Any) -> Any:
        values, outer = dict(output), self._outer
        if self._head_input is not None:
            del values["logits"]
        if self._layout is not None and values.get("aux_loss") is not None:
            values["aux_loss"] = values["aux_loss"] / self._layout.cp.degree  # a share, as the other losses
        share: float | Tensor = 1.0
        if self._family_loss:
            values["lm_loss"] = values["loss"]
            if self._items is not None:
                share = (self._labels != IGNORED_LABEL).sum() / self._items
        elif self._labelled:
            share = self._add_losses(values)
        if self._labelled and self._repeats > 1:
            values |= {name: values[name] / self._repeats for name in ("loss", "lm_loss")}

        kl = values["kl"] = outer.kl
        in_loss = self._labelled and self._supervisor is None and "kl_scale" not in outer.options
        if kl is not None and outer.kl_weight is not None:
            names = ["logits", "log_probs", "hidden_states", *(() if in_loss else ("loss", "lm_loss"))]
            weight = outer.kl_weight
            scaled = weight if self._supervisor is not None else lambda: share * weight()
            values |= tie({name: values[name] for name in names if name in values}, kl, scaled)
        if kl is not None and in_loss:
            values["loss"] = values["loss"] + outer.backbone.msa.index_loss_weight * share * values["kl"]
        return calls.as_asked(extended_output(type(output), values), self._model.config, self._return_dict)

    def _add_losses(self, values: dict[str, Any]) -> float | Tensor:
        """Returns this call's share of the labelled tokens that its loss is divided by."""
        packing, layout = self._outer.packing, self._outer.layout
        assert packing is not None
        targets = packing.targets(self._labels, self._shift_labels)
        assert targets is not None
        labelled = (targets != IGNORED_LABEL).sum()
        if layout is not None:
            targets = layout.shard(packing.pack(targets), dim=1, pad_value=IGNORED_LABEL)
        total, log_probs = self._score(values.get("logits"), targets)
        if layout is not None:
            total = summed_over_ranks(total, layout)
            log_probs = None if log_probs is None else packing.unpack(layout.unshard(log_probs, dim=1))
        items = labelled if self._items is None else self._items
        items = items + (items == 0)  # with no label the loss is zero
        values |= {"loss": total / items, "log_probs": log_probs}
        values["lm_loss"] = values["loss"]
        if values.get("aux_loss") is not None:
            values["loss"] = values["loss"] + router_loss_weight(self._model) * values["aux_loss"]
        # A trainer that counts the items of a whole step adds up its micro-batches' losses undivided.
        return 1.0 if self._items is None or self._layout is not None else labelled.to(total.dtype) / items

    def _score(self, logits: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """The summed loss and, if they are wanted, each token's log-probability."""
        if logits is not None:
            inputs: tuple[Any, ...] = logits, targets.to(logits.device)
            summed, each = loss.summed_loss, loss.log_probs
        else:
            assert self._head_input is not None
            assert self._anatomy.head is not None
            hidden, head = self._head_input.hidden, self._anatomy.head
            scoring = loss.Scoring(head.scale, head.cap, hasattr(self._outer.backbone, "msa_fused"))
            inputs = self._head_input.head, hidden, targets.to(hidden.device), scoring
            summed, each = loss.chunked_summed_loss, loss.chunked_log_probs  # type: ignore[assignment]
        if not self._log_probs:
            return summed(*inputs), None
        log_probs = each(*inputs)
        return -log_probs.sum(), log_probs
