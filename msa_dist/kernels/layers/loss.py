"""The targets' log-probabilities, with the cross-entropy's gradient written over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msa_dist.kernels.layers import launch

_COLUMNS = 4096


@triton.jit
def _scored(logit, scale, CAP: tl.constexpr):
    score = logit.to(tl.float32) * scale
    if CAP is not None:
        x = score / CAP
        # The series, where the other form would cancel.
        near_zero = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        score = CAP * tl.where(tl.abs(x) < 0.2, near_zero, 2 * tl.sigmoid(2 * x) - 1)
    return score


@triton.jit
def _score_kernel(
    logits, targets, out, scale,
    WIDTH: tl.constexpr, CAP: tl.constexpr, WITH_GRADIENT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    # A label beyond the vocabulary gets NaN, and reads nothing.
    own = _scored(tl.load(logits + target, (target >= 0) & (target < WIDTH), float("nan")), scale, CAP)
    largest, others = tl.maximum(own, -3e38), 0.0
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        score = _scored(tl.load(logits + column, column < WIDTH), scale, CAP)
        score = tl.where((column < WIDTH) & (column != target), score, float("-inf"))
        larger = tl.maximum(largest, tl.max(score))
        others, largest = others * tl.exp(largest - larger) + tl.sum(tl.exp(score - larger)), larger
    total = others + tl.exp(own - largest)
    tl.store(out + row, own - largest - tl.log(total))
    if WITH_GRADIENT:
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            score = _scored(tl.load(logits + column, column < WIDTH), scale, CAP)
            grad = tl.where(column == target, -others, tl.exp(score - largest)) / total
            if CAP is not None:
                grad *= 1 - (score / CAP) * (score / CAP)
            tl.store(logits + column, grad, column < WIDTH)


def score(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    out = logits.new_empty(targets.shape, dtype=torch.float32)
    constants = logits.shape[1], cap, with_gradient, _COLUMNS
    launch(_score_kernel, (len(logits),), logits, targets, out, float(scale), *constants, num_warps=8)
    return out, logits if with_gradient else None
