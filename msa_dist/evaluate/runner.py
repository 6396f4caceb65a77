"""Runs a converted model on one document at a time, shared among the ranks."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.errors import UserError
from msa_dist.models.conversion import conversion_of
from msa_dist.nn import MSAConfig
from msa_dist.op.selection import Selection
from msa_dist.parallel import ContextParallel
from msa_dist.parallel.layout import IGNORED_LABEL

Document = Mapping[str, Tensor]  # input_ids, and perhaps unshifted labels


def window_indices(positions: Tensor, index_heads: int, topk: int, block_size: int) -> Tensor:
    """`[tokens, index_heads, topk]`: block 0, which holds the attention sink, and the most recent blocks.

    This is the baseline that an indexer has to beat. A `topk` of 1 has room only for the token's own block.
    """
    recent = positions[:, None] // block_size - torch.arange(topk, device=positions.device)
    if topk > 1:
        recent[:, -1].clamp_(max=0)
    return recent.clamp_(min=-1).int()[:, None].expand(-1, index_heads, -1)


def labelled_places(document: Document) -> Tensor:
    """The positions whose next token has a label."""
    return (document["labels"].flatten()[1:] != IGNORED_LABEL).nonzero().flatten()


def summed(x: Tensor, ranks: ContextParallel) -> Tensor:
    """In place."""
    if ranks.degree > 1:
        dist.all_reduce(x, group=ranks.group)
    return x


class Runner:
    """Every rank of `cp` makes the same calls, and gets the same results."""

    def __init__(self, model: Any, cp: ContextParallel) -> None:
        self.model, self.cp = model.eval(), cp
        self.settings: MSAConfig = conversion_of(model).settings
        self.device: torch.device = model.device

    def inputs(self, document: Document, attention: str = "sparse") -> dict[str, Any]:
        """The model's keywords on this rank. `attention` is "sparse", "dense" or "window"."""
        settings = self.settings
        layout = self.cp.layout([0, document["input_ids"].numel()], settings.block_size)
        inputs = layout.shard_batch({name: x.to(self.device) for name, x in document.items()})
        if attention == "window":
            positions, heads = inputs["position_ids"][0], settings.index_heads or 1
            indices = window_indices(positions, heads, settings.topk, settings.block_size)
            inputs["selection"] = Selection.from_indices(indices, layout=layout)
        return inputs | {"dense": attention == "dense", "use_cache": False, "index_loss": False}

    @torch.no_grad()
    def logits(self, document: Document, attention: str, places: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's share of `places`, and the float32 logits there. Each must precede a label."""
        inputs = self.inputs(document, attention)
        labels, positions = inputs.pop("shift_labels"), inputs["position_ids"]
        del inputs["num_items_in_batch"]
        wanted = torch.isin(positions, places.to(self.device)) & (labels != IGNORED_LABEL)  # not padding
        rows = wanted[0].nonzero().flatten()
        return positions[0, rows].long(), self.model(**inputs, logits_to_keep=rows).logits[0].float()

    @torch.no_grad()
    def losses(self, documents: Iterable[Document], attention: str, parts: int, **keywords: Any) -> Tensor:
        """`[2, parts]`: the summed loss and the labels, in equal parts of the documents' lengths."""
        sums = torch.zeros(2, parts, dtype=torch.float64, device=self.device)
        for document in documents:
            inputs = self.inputs(document, attention) | keywords
            log_probs = self.model(**inputs, return_logits=False, return_log_probs=True).log_probs
            part = inputs["position_ids"][0].long() * parts // document["input_ids"].numel()
            sums.index_add_(
                1, part, torch.cat([-log_probs, inputs["shift_labels"] != IGNORED_LABEL]).double()
            )
        total, labelled = summed(sums, self.cp).sum(1).tolist()
        if not labelled:
            raise UserError("the sequences have no labelled token: check the data's labels")
        if not math.isfinite(total):
            raise UserError(f"the loss with {attention} attention is {total}: check the model's weights")
        return sums.cpu()

    def loss(self, documents: Iterable[Document], attention: str = "sparse", **keywords: Any) -> float:
        """The mean over all labelled tokens. `keywords` go to the model."""
        return torch.div(*self.losses(documents, attention, 1, **keywords)).item()
