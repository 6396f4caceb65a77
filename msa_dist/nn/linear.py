"""A linear layer whose result a checkpointed layer can keep, in any precision."""

from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from msa_dist.memory.kept import Computed, kept_result
from msa_dist.nn.nf4 import unpacked
from msa_dist.op.arguments import autocast
from msa_dist.op.tracing import untraced


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return isinstance(module, nn.Linear) and type(module).forward in (nn.Linear.forward, Nf4Linear.forward)


class Matmuls:
    """A linear layer's three matmuls, which FP8 overrides. `x` and `grad` are `[tokens, features]`."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def gradients(self, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> list[Tensor | None]:
        """The input's if there is a `weight`, and the weight's if there is an `x`."""
        return [None if weight is None else grad @ weight, None if x is None else grad.T @ x]


class _Backward(torch.autograd.Function):
    """Has a linear layer's backward, and returns only the shape of its output, for `Computed`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matmuls: Matmuls) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.matmuls = matmuls
        return x.new_empty(()).expand(len(x), len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        with torch.autocast(grad.device.type, enabled=False):
            grads = ctx.matmuls.gradients(grad, x, None if weight is None else unpacked(weight, grad.dtype))
            return *grads, grad.sum(0) if ctx.needs_input_grad[2] else None, None


@untraced
def linear(in_training: Matmuls, module: Any, input: Tensor) -> Tensor:
    """A forward for `nn.Linear`."""
    matmuls, kept = in_training if module.training else Matmuls(), kept_result(module)
    rows, weight = autocast("x", input).reshape(-1, input.shape[-1]), autocast("weight", module.weight)
    bias = None if module.bias is None else autocast("bias", module.bias)
    place = _Backward.apply(rows, weight, bias, matmuls)

    def output() -> list[Tensor]:
        return [matmuls.output(rows, unpacked(weight, rows.dtype), bias)]

    def compute() -> Tensor:
        return (output() if kept is None or not place.requires_grad else kept.get(output))[0]

    return Computed.apply(place, compute).view(*input.shape[:-1], len(weight))


class Nf4Linear(nn.Linear):
    """Its weight is packed, and is unpacked for each matmul."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(Matmuls(), self, input)
