"""Lets each rank of a context-parallel group run TRL's output layer on its own tokens only.

TRL patches a model's forward to call the backbone and score the hidden states in chunks. Left alone it would
get them gathered, and every rank would score the whole sequence: at a degree of 8, that nearly doubles an
8B model's arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from msa_dist.models.conversion import conversion_of
from msa_dist.models.overrides import Change
from msa_dist.models.run.forward_pass import ForwardPass, current_step
from msa_dist.models.run.index_loss import with_index_loss
from msa_dist.models.run.keywords import LOSS_KEYWORDS, PASS_KEYWORDS
from msa_dist.parallel.layout import IGNORED_LABEL


def keep_shards(wrapped: nn.Module) -> None:
    """For a model whose forward TRL has patched."""
    model = next(module for module in wrapped.modules() if isinstance(module, PreTrainedModel))
    conversion_of(model).wrap(model, Change.TRL_HEAD, _around_fused_head, (*LOSS_KEYWORDS, *PASS_KEYWORDS))


@torch._disable_dynamo(recursive=False)
def _around_fused_head(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head") or current_step.get() is None:
        return forward(*args, **kwargs)
    labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    shifts = targets is None
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if shifts else targets
    this, local_targets = ForwardPass(conversion_of(model), {}), targets.new_empty(0)

    def shard_targets() -> None:
        """TRL reads them after the backbone, which makes the layout."""
        own = this.shard(targets, IGNORED_LABEL)
        local_targets.resize_as_(own).copy_(own)

    def gathered(x: Tensor) -> Tensor:
        return this.unshard(x)[:, :-1] if shifts else this.unshard(x)

    this.keeps_shards, this.after_backbone = True, shard_targets
    with this.running():
        output = forward(*args, **kwargs, shift_labels=local_targets)
        # The loss of a shard would mislead, and both trainers make their own from `log_probs`.
        values = {name: gathered(x) if x.dim() > 1 else x for name, x in output.items() if name != "loss"}
        values["log_probs"] = with_index_loss(this, {"log_probs": values["log_probs"]})["log_probs"]
    return type(output)(**values)
