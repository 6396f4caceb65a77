"""The language-model loss and per-token log-probabilities, from logits or without ever holding them all."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.kernels.layers import runs_kernels
from msa_dist.op.tracing import profiled
from msa_dist.parallel.layout import IGNORED_LABEL

LOGITS_AT_ONCE = 2**28  # 1 GiB in float32
_TILE = 128  # rows of a matmul's
_HEADROOM = 64  # a hidden state times a scaled loss's gradient could overflow float16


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


class Scoring(NamedTuple):
    """The logits are `cap * tanh(scale * linear(hidden) / cap)`, or without a cap only scaled."""

    scale: float = 1.0
    cap: float | None = None


class Teacher:
    """Another model's predictions of the same tokens, as its head and that one's input `[tokens, width]`.

    The loss keeps its value. Its gradient becomes that of `(1 - share) * loss + share * KL(teacher, model)`,
    and `sums` gains that divergence and the number of labels. No dataclass, which FSDP would copy and cast.
    """

    def __init__(self, head: nn.Linear, hidden: Tensor, scoring: Scoring, share: float, sums: Tensor) -> None:
        self._head, self._hidden, self._scoring, self._share, self._sums = head, hidden, scoring, share, sums

    def score(
        self, rows: slice, labelled: Tensor, logits: Tensor, targets: Tensor, *settings: Any
    ) -> tuple[Tensor, Tensor | None]:
        """As `_score_in_place`."""
        theirs = F.linear(self._hidden[rows], self._head.weight, self._head.bias)
        theirs, _ = _log_probabilities(theirs, *self._scoring, with_slope=False)
        ours, slope = _log_probabilities(logits, *settings)
        log_likelihood, wanted = ours.gather(1, targets), theirs.exp()
        divergence = theirs.sub_(ours).mul_(wanted).sum(1, keepdim=True).where(labelled, 0).sum()
        self._sums += torch.stack([divergence, labelled.sum()])
        d_scores = ours.exp_().sub_(wanted, alpha=self._share)
        d_scores.scatter_add_(1, targets, torch.full_like(log_likelihood, self._share - 1))
        return log_likelihood, logits.copy_(d_scores if slope is None else d_scores.mul_(slope))


def _log_probabilities(
    logits: Tensor, scale: float, cap: float | None, with_slope: bool
) -> tuple[Tensor, Tensor | None]:
    """Overwrites the logits. The slope is that of the cap, if there is one."""
    slope = None
    if cap is not None:
        logits.mul_(scale / cap).tanh_()
        slope = logits.square().neg_().add_(1) if with_slope else None
        logits.mul_(cap)
    elif scale != 1:
        logits.mul_(scale)
    return logits.log_softmax(-1, dtype=accumulator_dtype(logits.dtype)), slope


def _score_in_place(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The targets' log-probabilities, and the gradient of minus those by the scaled logits."""
    log_probabilities, slope = _log_probabilities(logits, scale, cap, with_gradient)
    log_likelihood = log_probabilities.gather(1, targets)
    if not with_gradient:
        return log_likelihood, None
    d_logits = torch.exp(log_probabilities, out=logits)
    d_logits.scatter_(1, targets, log_likelihood.expm1().to(d_logits.dtype))
    return log_likelihood, d_logits if slope is None else d_logits.mul_(slope)


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """Without rounding the product first."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right.to(left.dtype), total.dtype, alpha=factor, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), alpha=factor)


class _Scorer(NamedTuple):
    hidden: Tensor  # [tokens, hidden_size]
    weight: Tensor
    bias: Tensor | None
    targets: Tensor  # [tokens]
    scoring: Scoring
    teacher: Teacher | None = None

    def empty_grads(self, wanted: tuple[bool, ...]) -> _Grads:
        wide = accumulator_dtype(self.hidden.dtype)
        return _Grads(
            torch.empty_like(self.hidden) if wanted[0] else None,
            torch.zeros_like(self.weight, dtype=wide) if wanted[1] else None,
            torch.zeros_like(self.bias, dtype=wide) if wanted[2] and self.bias is not None else None,
        )

    def chunks(self, grads: _Grads | None, token_weights: Tensor | None = None) -> Iterator[Tensor]:
        """Yields each chunk's log-probabilities, and fills `grads` for minus their weighted sum."""
        step = max(1, LOGITS_AT_ONCE // (len(self.weight) * (1 if self.teacher is None else 3)))
        step = step // _TILE * _TILE or step
        for start in range(0, len(self.hidden), step):
            yield self._chunk(slice(start, start + step), grads, token_weights)

    def _chunk(self, rows: slice, grads: _Grads | None, token_weights: Tensor | None) -> Tensor:
        hidden, labelled = self.hidden[rows], self.targets[rows, None] != IGNORED_LABEL
        targets = self.targets[rows, None] * labelled
        logits, (scale, cap) = F.linear(hidden, self.weight, self.bias), self.scoring
        settings = scale, cap, grads is not None and any(grad is not None for grad in grads)
        if self.teacher is not None:
            log_likelihood, d_logits = self.teacher.score(rows, labelled, logits, targets, *settings)
        elif runs_kernels(logits):
            from msa_dist.kernels.layers.loss import score

            log_likelihood, d_logits = score(logits, targets, *settings)
        else:
            log_likelihood, d_logits = _score_in_place(logits, targets, *settings)
        if grads is not None and d_logits is not None:
            factor = scale if token_weights is None else scale * token_weights[rows, None]
            self._add_grads(grads, rows, d_logits, labelled, factor)
        return log_likelihood.where(labelled, 0)[:, 0]

    def _add_grads(
        self, grads: _Grads, rows: slice, d_logits: Tensor, labelled: Tensor, factor: float | Tensor
    ) -> None:
        if grads.hidden is not None:
            torch.mul((d_logits @ self.weight).where(labelled, 0), factor, out=grads.hidden[rows])
        if grads.weight is not None:
            hidden = self.hidden[rows].where(labelled, 0)
            if isinstance(factor, Tensor):
                _add_product(grads.weight, d_logits.T, hidden.mul_(factor / _HEADROOM), _HEADROOM)
            else:
                _add_product(grads.weight, d_logits.T, hidden, factor)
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
        scorer, device = _Scorer(*inputs), inputs[0].device.type
        ctx.save_for_backward(*scorer[:4])
        ctx.scoring = scorer.scoring
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        return torch.cat(list(scorer.chunks(None)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scorer = _Scorer._make((*ctx.saved_tensors, ctx.scoring, None))
        grads = scorer.empty_grads(ctx.needs_input_grad)
        with torch.autocast(*ctx.autocast):
            list(scorer.chunks(grads, -grad))
        return *grads, None, None


@profiled("loss")
def chunked_summed_loss(
    head: nn.Linear, hidden: Tensor, targets: Tensor, scoring: Scoring, teacher: Teacher | None = None
) -> Tensor:
    """`summed_loss` of the head's scaled and capped logits, with a bounded number of them in memory."""
    inputs = hidden.flatten(0, -2), head.weight, head.bias, targets.flatten()
    return _ChunkedLoss.apply(*inputs, scoring, teacher, torch.is_grad_enabled())


@profiled("loss")
def chunked_log_probs(head: nn.Linear, hidden: Tensor, targets: Tensor, scoring: Scoring) -> Tensor:
    """`log_probs`, likewise."""
    inputs = hidden.flatten(0, -2), head.weight, head.bias, targets.flatten()
    return _ChunkedLogProbs.apply(*inputs, scoring).view_as(targets)
