"""The language-model loss, from logits or without ever holding them all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.parallel.layout import IGNORED_LABEL

LOGITS_AT_ONCE = 2**28  # 1 GiB in float32
_HEADROOM = 64  # a chunk's summed gradient could overflow float16, and no loss scale reaches it


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.flatten(0, -2).to(accumulator_dtype(logits.dtype))
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED_LABEL, reduction="sum")


def _chunk_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, d_hidden: Tensor | None, d_weight: Tensor | None
) -> Tensor:
    """Returns the summed loss of some rows, writes their `d_hidden` and adds to `d_weight`."""
    labelled = targets != IGNORED_LABEL
    targets = targets * labelled
    logits = hidden @ weight.T
    log_probabilities = logits.log_softmax(-1, dtype=accumulator_dtype(hidden.dtype))
    log_likelihood = log_probabilities.gather(1, targets)
    if d_hidden is not None or d_weight is not None:
        d_logits = torch.exp(log_probabilities, out=logits)
        d_logits.scatter_(1, targets, log_likelihood.expm1().to(d_logits.dtype))
        if d_hidden is not None:
            d_hidden.copy_((d_logits @ weight).where(labelled, 0))
        if d_weight is not None:
            d_weight.add_(d_logits.T @ (hidden.where(labelled, 0) / _HEADROOM), alpha=_HEADROOM)
    return -log_likelihood.where(labelled, 0).sum()


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist; the backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, with_gradients: bool) -> Tensor:
        wide = accumulator_dtype(hidden.dtype)
        wanted = [with_gradients and needed for needed in ctx.needs_input_grad]
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
        loss = hidden.new_zeros((), dtype=wide)
        step = max(1, LOGITS_AT_ONCE // len(weight))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            d_rows = None if d_hidden is None else d_hidden[rows]
            loss += _chunk_loss(hidden[rows], weight, targets[rows, None], d_rows, d_weight)
        ctx.save_for_backward(d_hidden, d_weight)
        ctx.dtypes = hidden.dtype, weight.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (
            # With a dimension, `grad` keeps its precision in the product.
            None
            if unscaled is None
            else torch.mul(unscaled, grad[None], out=torch.empty_like(unscaled, dtype=dtype))
            for unscaled, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return *scaled, None, None


def chunked_summed_loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """`summed_loss(head(hidden), targets)` with a bounded number of logits in memory."""
    if not isinstance(head, nn.Linear) or head.bias is not None:
        raise ValueError(
            f"return_logits=False needs lm_head to be a plain Linear without bias, and it is a "
            f"{type(head).__name__}: keep adapters off lm_head, or pass return_logits=True"
        )

    def loss_of(hidden: Tensor) -> Tensor:
        return _ChunkedLoss.apply(
            hidden.flatten(0, -2), head.weight, targets.flatten(), torch.is_grad_enabled()
        )

    # ZeRO-3 and FSDP gather a weight around its module's call. One call for all chunks also keeps
    # ranks with different numbers of tokens in step.
    own_forward = vars(head).get("forward")
    vars(head)["forward"] = loss_of
    try:
        return head(hidden)
    finally:
        del vars(head)["forward"]
        if own_forward is not None:
            vars(head)["forward"] = own_forward
