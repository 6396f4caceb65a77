"""Finds out what a model does between its output layer and its loss."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.models.anatomy import Head, logit_settings
from msa_dist.models.probe.replica import Replica
from msa_dist.models.run.losses import router_loss_weight

_FEW_TOKENS = 4
_TINY, _HUGE = 2.0**-20, 2.0**20


def trace_head(replica: Replica) -> Head | None:
    """Has the output layer return known values, and fits a scale and a cap to the logits that result."""
    sent: list[Tensor] = []

    def send(_: Any, __: Any, output: Tensor) -> Tensor:
        values = torch.linspace(-200, 200, output.numel(), dtype=torch.float64, device=output.device)
        values[0], values[1] = _TINY, _HUGE
        sent.append(values.view(output.shape))
        return sent[-1].clone()

    layer = replica.model.get_output_embeddings()
    name = next(name for name, module in replica.model.named_modules() if module is layer)
    with layer.register_forward_hook(send):
        logits = replica.result(replica.tokens[:, :_FEW_TOKENS]).double()
    if len(sent) != 1 or logits.shape != sent[0].shape or logits.shape[:2] != (1, _FEW_TOKENS):
        return None
    scale, largest = logits[0, 0, 0].item() / _TINY, logits[0, 0, 1].item()
    cap = None if math.isclose(largest, scale * _HUGE, rel_tol=1e-6) else largest
    head = Head(name, scale, cap, logit_settings(replica.model))
    fitted = scale * sent[0] if head.cap is None else head.cap * torch.tanh(scale * sent[0] / head.cap)
    return head if torch.allclose(fitted, logits, rtol=1e-5, atol=1e-5) else None


def has_plain_loss(replica: Replica) -> bool:
    tokens = replica.tokens[:, :_FEW_TOKENS]
    routed = hasattr(replica.model.config.get_text_config(), "output_router_logits")
    try:
        output = replica(tokens, labels=tokens, **({"output_router_logits": True} if routed else {}))
        plain = F.cross_entropy(output.logits[0, :-1].float(), tokens[0, 1:])
        if output.get("aux_loss") is not None:
            plain = plain + router_loss_weight(replica.model) * output.aux_loss
        return math.isclose(output.loss, plain, rel_tol=1e-5)
    except Exception:  # whatever the family does with labels, it will be left to do
        return False
