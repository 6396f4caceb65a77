"""A linear layer's matmuls in FP8, with torchao's scaling recipes.

torchao's own `Float8Linear` is one autograd function. Here its three matmuls are compiled apart, so that a
frozen weight costs no gradient and a recomputation can leave the first out.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8 import Float8LinearConfig, GemmInputRole, LinearMMConfig, ScaledMMConfig
from torchao.float8.float8_training_tensor import hp_tensor_and_scale_to_float8
from torchao.float8.float8_utils import amax_to_scale

from msa_dist.nn.compiled import run_compiled
from msa_dist.nn.linear import Matmuls

ALIGNMENT = 16  # of the sizes that the tensor cores take
_RECIPES = {name: Float8LinearConfig.from_recipe_name(name) for name in ("tensorwise", "rowwise")}


def _row_major(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.T


def _cast(x: Tensor, role: GemmInputRole, summed_axis: int, scaling: str) -> Tensor:
    recipe = _RECIPES[scaling]
    cast = getattr(recipe, f"cast_config_{role.value}")
    matmuls = recipe.gemm_config_output, recipe.gemm_config_grad_input, recipe.gemm_config_grad_weight
    # The CPU rounds the operands in the same way, and multiplies them in float32.
    settings = [ScaledMMConfig(x.device.type == "cpu", matmul.use_fast_accum) for matmul in matmuls]
    axis = summed_axis if scaling == "rowwise" else None
    # Row by row, since the compiler's one reduction over a varying number of rows is several times slower.
    largest = x.abs().amax(axis, keepdim=True) if axis is not None else _row_major(x).abs().amax(-1).amax()
    scale = amax_to_scale(largest, cast.target_dtype, recipe.round_scales_to_power_of_2)
    return hp_tensor_and_scale_to_float8(x, scale, cast.target_dtype, LinearMMConfig(*settings), role, axis)


def _output(x: Tensor, weight: Tensor, scaling: str) -> Tensor:
    left, right = (
        _cast(x, GemmInputRole.INPUT, -1, scaling),
        _cast(weight.T, GemmInputRole.WEIGHT, 0, scaling),
    )
    return torch.mm(left, right)


def _input_gradient(grad: Tensor, weight: Tensor, scaling: str) -> Tensor:
    left = _cast(grad, GemmInputRole.GRAD_OUTPUT, -1, scaling)
    return torch.mm(left, _cast(weight.T, GemmInputRole.WEIGHT, -1, scaling).t())


def _weight_gradient(grad: Tensor, x: Tensor, scaling: str) -> Tensor:
    """Both are `[tokens / ALIGNMENT, ALIGNMENT, features]`, so the compiler knows that it is aligned."""
    left = _cast(grad.flatten(0, 1), GemmInputRole.GRAD_OUTPUT, 0, scaling)
    return torch.mm(left.t(), _cast(x.flatten(0, 1), GemmInputRole.INPUT, 0, scaling))


def _aligned(rows: Tensor) -> Tensor:
    missing = -len(rows) % ALIGNMENT
    return (F.pad(rows, (0, 0, 0, missing)) if missing else rows).unflatten(0, (-1, ALIGNMENT))


@functools.cache  # it stands before every matmul
def check_device(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError(
            f"FP8 needs compute capability 8.9, which a {torch.cuda.get_device_name(device)} lacks"
        )


class Fp8Matmuls(Matmuls):
    def __init__(self, scaling: str) -> None:
        self.scaling = scaling

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        check_device(x.device)
        if not len(x):  # an empty tile has no largest value to scale by
            return F.linear(x, weight, bias)
        out = run_compiled(_output, (x,), weight, self.scaling)
        return out if bias is None else out.add_(bias)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return run_compiled(_input_gradient, (grad,), weight, self.scaling) if len(grad) else grad @ weight

    def weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        if not len(grad):
            return grad.T @ x
        return run_compiled(_weight_gradient, (_aligned(grad), _aligned(x)), self.scaling)
