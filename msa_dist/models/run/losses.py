"""The language-model loss of one call, over its documents and shards."""

from typing import Any

import torch
from torch import Tensor, nn

from msa_dist.models.run.forward_pass import ForwardPass
from msa_dist.models.run.one_row import summed_over_ranks
from msa_dist.nn import loss
from msa_dist.parallel.layout import IGNORED_LABEL


def router_loss_weight(model: Any) -> float:
    from_config = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    return getattr(model, "router_aux_loss_coef", from_config)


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

    def score_in_chunks(self, head: nn.Linear, scoring: loss.Scoring, hidden: Tensor) -> Tensor:
        """Returns logits for no token. They lead to the scores, so that the backward reaches the hooks by
        which ZeRO-3 and FSDP gather the head."""
        if self._scores is not None:
            raise ValueError(
                "a hook or patch calls the head once more after the backbone: pass return_logits=True"
            )
        score = loss.chunked_log_probs if self._wants_log_probs else loss.chunked_summed_loss
        self._scores = score(head, hidden, self._targets().to(hidden.device), scoring)
        return hidden.new_empty(len(hidden), 0, head.out_features) + self._scores.sum().to(hidden.dtype)

    def add_to(self, model: nn.Module, values: dict[str, Any]) -> float | Tensor:
        """Adds `loss`, `lm_loss` and `log_probs`. Returns this call's share of the labels counted."""
        this, logits = self._pass, values["logits"]
        if self._scores is None:
            score = loss.log_probs if self._wants_log_probs else loss.summed_loss
            scores = score(logits, self._targets().to(logits.device))
        else:
            scores = self._scores + logits.sum()
        total = -scores.sum() if self._wants_log_probs else scores
        log_probs = this.unshard(scores) if self._wants_log_probs else None
        if this.own_layout is not None and this.keeps_shards:
            total = summed_over_ranks(total, this.own_layout)
        stated = self._given.get("num_items_in_batch")
        items = self._count if stated is None else stated
        items = items + (items == 0)  # with no label the loss is zero
        values |= dict.fromkeys(("loss", "lm_loss"), total / items) | {"log_probs": log_probs}
        if values.get("aux_loss") is not None:
            values["loss"] = values["loss"] + router_loss_weight(model) * values["aux_loss"]
        # A trainer that counts the items of a whole step adds up its micro-batches' losses undivided.
        return 1.0 if stated is None or "layout" in this.options else self._count.to(torch.float32) / items
