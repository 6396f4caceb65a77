"""A linear layer's matmuls in FP8, with torchao's "tensorwise" and "rowwise" recipes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.kernels.geometry import has_fp8
from msa_dist.kernels.layers import runs_kernels
from msa_dist.nn.linear import Matmuls, Memo

_PRECISE, _WIDE = torch.float8_e4m3fn, torch.float8_e5m2


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not has_fp8(device):
        raise ValueError(
            f"FP8 needs compute capability 8.9, which a {torch.cuda.get_device_name(device)} lacks"
        )


def rounding_definition(x: Tensor, dtype: torch.dtype, rowwise: bool) -> Tensor:
    """In float32, what a scale and FP8 leave of `x`."""
    limit, largest = torch.finfo(dtype).max, x.abs().amax(-1, keepdim=True) if rowwise else x.abs().amax()
    scale = (limit / largest.double().clamp(min=1e-12)).float()
    scale = scale.log2().floor().exp2() if rowwise else scale
    return (x.float() * scale).clamp(-limit, limit).to(dtype).float() / scale


def _product(left: Any, right: Any, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """`left @ right.T`."""
    if isinstance(left, Tensor):
        with torch.autocast(left.device.type, enabled=False):
            return (left @ right.T).to(dtype)
    operands = left.values, right.values.T, left.scales, right.scales.T
    return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=fast)


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x.add_(other)


class Fp8Matmuls(Matmuls):
    def __init__(self, scaling: str) -> None:
        super().__init__(fused=True)
        self.rowwise = scaling == "rowwise"

    def _rounded(
        self, x: Tensor, dtype: torch.dtype, plain: bool = False, transposed: bool = False
    ) -> list[Any]:
        if runs_kernels(x):
            from msa_dist.kernels.layers import fp8

            return fp8.rounded(x.contiguous(), dtype, self.rowwise, plain, transposed)
        return [rounding_definition(y, dtype, self.rowwise) for y in [x] * plain + [x.T] * transposed]

    def _operand(self, x: Tensor, memo: Memo, **layout: bool) -> Any:
        if self.rowwise not in memo:
            memo[self.rowwise] = self._rounded(x, _PRECISE, **layout)[0]
        return memo[self.rowwise]

    def output(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor | None, memo: Memo
    ) -> Tensor:
        check_device(x.device)
        if not len(x):  # an empty tile has no largest value to scale by
            return F.linear(x, weight, bias)
        left, right = self._operand(x, memo, plain=True), self._operand(weight, {}, plain=True)
        out = _product(left, right, x.dtype, fast=True)
        return _plus(out if onto is None else onto.add_(out), bias)

    def gradients(
        self, grad: Tensor, x: Tensor | None, weight: Tensor | None, onto: Tensor | None, memo: Memo
    ) -> tuple[Tensor | None, Tensor | None]:
        if not len(grad) or (x is None and weight is None):
            return super().gradients(grad, x, weight, onto, memo)
        grads = self._rounded(grad, _PRECISE if self.rowwise else _WIDE, weight is not None, x is not None)
        d_x = d_weight = None
        if weight is not None:
            d_x = _plus(_product(grads.pop(0), self._operand(weight, {}, transposed=True), grad.dtype), onto)
        if x is not None:
            d_weight = _product(grads[0], self._operand(x, memo, transposed=True), grad.dtype)
        return d_x, d_weight
