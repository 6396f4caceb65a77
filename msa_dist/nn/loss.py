"""The language-model loss and per-token log-probabilities, from logits or without ever holding them all."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.nn.linear import is_plain_linear
from msa_dist.op.tracing import stage
from msa_dist.parallel.layout import IGNORED_LABEL

LOGITS_AT_ONCE = 2**28  # 1 GiB in float32
_HEADROOM = 64  # a chunk's summed gradient could overflow float16, and no loss scale reaches it


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    logits = logits.flatten(0, -2).to(accumulator_dtype(logits.dtype))
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED_LABEL, reduction=reduction)


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return _cross_entropy(logits, targets, "sum")


def log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Shaped as `targets`, and zero where those are ignored."""
    return -_cross_entropy(logits, targets, "none").view_as(targets)


class _Grads(NamedTuple):
    """Of the loss. Each is None unless it is wanted."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class _Scorer(NamedTuple):
    """The logits are `cap * tanh(scale * linear(hidden) / cap)`, or without a cap only scaled."""

    hidden: Tensor  # [tokens, hidden_size]
    weight: Tensor
    bias: Tensor | None
    targets: Tensor  # [tokens]
    scale: float
    cap: float | None

    def empty_grads(self, wanted: tuple[bool, ...]) -> _Grads:
        wide = accumulator_dtype(self.hidden.dtype)
        return _Grads(
            torch.empty_like(self.hidden) if wanted[0] else None,
            torch.zeros_like(self.weight, dtype=wide) if wanted[1] else None,
            torch.zeros_like(self.bias, dtype=wide) if wanted[2] and self.bias is not None else None,
        )

    def chunks(self, grads: _Grads | None, token_weights: Tensor | None = None) -> Iterator[Tensor]:
        """Yields each chunk's log-probabilities, and fills `grads` for minus their weighted sum."""
        step = max(1, LOGITS_AT_ONCE // len(self.weight))
        for start in range(0, len(self.hidden), step):
            yield self._chunk(slice(start, start + step), grads, token_weights)

    def _chunk(self, rows: slice, grads: _Grads | None, token_weights: Tensor | None) -> Tensor:
        hidden, labelled = self.hidden[rows], self.targets[rows, None] != IGNORED_LABEL
        targets = self.targets[rows, None] * labelled
        logits, slope = F.linear(hidden, self.weight, self.bias), None
        if self.cap is not None:
            logits.mul_(self.scale / self.cap).tanh_()
            slope = None if grads is None else logits.square().neg_().add_(1)
            logits.mul_(self.cap)
        elif self.scale != 1:
            logits.mul_(self.scale)
        log_probabilities = logits.log_softmax(-1, dtype=accumulator_dtype(hidden.dtype))
        log_likelihood = log_probabilities.gather(1, targets)
        if grads is not None and any(grad is not None for grad in grads):
            d_logits = torch.exp(log_probabilities, out=logits)
            d_logits.scatter_(1, targets, log_likelihood.expm1().to(d_logits.dtype))
            if slope is not None:
                d_logits.mul_(slope)
            factor = self.scale if token_weights is None else self.scale * token_weights[rows, None]
            self._add_grads(grads, rows, d_logits, labelled, factor)
        return log_likelihood.where(labelled, 0)[:, 0]

    def _add_grads(
        self, grads: _Grads, rows: slice, d_logits: Tensor, labelled: Tensor, factor: float | Tensor
    ) -> None:
        if grads.hidden is not None:
            torch.mul((d_logits @ self.weight).where(labelled, 0), factor, out=grads.hidden[rows])
        if grads.weight is not None:
            weighted = self.hidden[rows].where(labelled, 0).mul_(factor / _HEADROOM)
            grads.weight.add_(d_logits.T @ weighted, alpha=_HEADROOM)
        if grads.bias is not None:
            weights = (labelled * factor).to(grads.bias.dtype)
            grads.bias.add_((d_logits.where(labelled, 0) * weights).sum(0))


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist; the backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *parts, with_gradients = inputs
        scorer = _Scorer(*parts)
        grads = scorer.empty_grads(tuple(with_gradients and needed for needed in ctx.needs_input_grad))
        loss = -torch.stack([chunk.sum() for chunk in scorer.chunks(grads)]).sum()
        ctx.save_for_backward(*grads)
        ctx.dtypes = scorer.hidden.dtype, scorer.weight.dtype, scorer.weight.dtype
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
        return *scaled, None, None, None, None


class _ChunkedLogProbs(torch.autograd.Function):
    """Each token's gradient is known only in the backward, which therefore makes the logits again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        scorer, device = _Scorer(*inputs[:-1]), inputs[0].device.type
        ctx.save_for_backward(*scorer[:4])
        ctx.shaping = scorer[4:]
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        return torch.cat(list(scorer.chunks(None)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scorer = _Scorer(*ctx.saved_tensors, *ctx.shaping)
        grads = scorer.empty_grads(ctx.needs_input_grad)
        with torch.autocast(*ctx.autocast):
            list(scorer.chunks(grads, -grad))
        return *grads, None, None, None, None


@stage("loss")
def _in_chunks(
    function: Callable[..., Tensor], head: Any, hidden: Tensor, targets: Tensor, *shaping: Any
) -> Tensor:
    if not is_plain_linear(head):
        raise ValueError(
            f"return_logits=False needs lm_head to be a plain Linear, and it is a "
            f"{type(head).__name__}: keep adapters off lm_head, or pass return_logits=True"
        )

    def score(hidden: Tensor) -> Tensor:
        inputs = hidden.flatten(0, -2), head.weight, head.bias, targets.flatten()
        return function(*inputs, *shaping, torch.is_grad_enabled())

    # ZeRO-3 and FSDP gather a weight around its module's call. One call for all chunks also keeps
    # ranks with different numbers of tokens in step.
    own_forward = vars(head).get("forward")
    vars(head)["forward"] = score
    try:
        return head(hidden)
    finally:
        del vars(head)["forward"]
        if own_forward is not None:
            vars(head)["forward"] = own_forward


def chunked_summed_loss(
    head: nn.Module, hidden: Tensor, targets: Tensor, scale: float = 1.0, cap: float | None = None
) -> Tensor:
    """`summed_loss` of the head's scaled and capped logits, with a bounded number of them in memory."""
    return _in_chunks(_ChunkedLoss.apply, head, hidden, targets, scale, cap)


def chunked_log_probs(
    head: nn.Module, hidden: Tensor, targets: Tensor, scale: float = 1.0, cap: float | None = None
) -> Tensor:
    """`log_probs`, likewise."""
    return _in_chunks(_ChunkedLogProbs.apply, head, hidden, targets, scale, cap).view_as(targets)
