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

from msa_dist.memory.checkpoint import setting
from msa_dist.models.conversion import converted_backbone
from msa_dist.models.run import keywords as calls
from msa_dist.models.run.outputs import tie
from msa_dist.parallel.layout import IGNORED_LABEL

_SWITCH = "fused_lm_head"


def keep_shards(model: nn.Module) -> None:
    """Does nothing to a model that TRL has not patched."""
    for module in model.modules():
        patch = getattr(vars(module).get("forward"), "__code__", None)
        patch = getattr(getattr(module, "_original_forward", None), "__code__", patch)  # under autocast
        if patch is not None and _SWITCH in patch.co_varnames:
            module.forward = calls.WrappedForward(module, _around_fused_head, ())


@torch._disable_dynamo(recursive=False)
def _around_fused_head(model: Any, forward: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    if not keywords.get(_SWITCH) or calls.supervisor.get() is None:
        return forward(**keywords)
    labels, targets = keywords.pop("labels", None), keywords.pop("shift_labels", None)
    shifts = targets is None
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if shifts else targets
    outer = calls.OuterCall(converted_backbone(model), {}, keeps_shards=True)
    local_targets = targets.new_empty(0)

    def shard_targets(*_: Any) -> None:
        """TRL reads them after the backbone, which makes the layout."""
        assert outer.packing is not None
        assert outer.layout is not None
        own = outer.layout.shard(outer.packing.pack(targets), dim=1, pad_value=IGNORED_LABEL)
        local_targets.resize_as_(own).copy_(own)

    def gathered(x: Tensor) -> Tensor:
        assert outer.packing is not None
        assert outer.layout is not None
        whole = outer.packing.unpack(outer.layout.unshard(x, dim=1))
        return whole[:, :-1] if shifts else whole

    with setting(calls.outer_call, outer), outer.backbone.register_forward_hook(shard_targets):
        output = forward(**keywords, shift_labels=local_targets)
    # The loss of a shard would mislead, and both trainers make their own from `log_probs`.
    values = {name: gathered(x) if x.dim() > 1 else x for name, x in output.items() if name != "loss"}
    if outer.kl is not None and outer.kl_weight is not None:
        values["log_probs"] = tie({"log_probs": values["log_probs"]}, outer.kl, outer.kl_weight)["log_probs"]
    return type(output)(**values)
