"""A linear layer whose result a checkpointed layer can keep, in any precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from msa_dist.memory.kept import Computed, kept_result
from msa_dist.nn.nf4 import unpacked
from msa_dist.op.arguments import autocast
from msa_dist.op.tracing import untraced
from msa_dist.scope import setting
from msa_dist.torch_internals import in_dispatch_mode, is_opaque

Memo = dict[Any, Any]


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return isinstance(module, nn.Linear) and type(module).forward in (nn.Linear.forward, Nf4Linear.forward)


def base_linears(root: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """Its plain linear layers by name, without those of indexers and adapters."""
    for name, module in root.named_modules():
        is_added = any(part == "indexer" or part.startswith("lora_") for part in name.split("."))
        if is_plain_linear(module) and not is_added:
            yield name, module


class Matmuls:
    """A linear layer's three matmuls, which FP8 overrides. `x` and `grad` are `[tokens, features]`.

    The output and the input's gradient are added to `onto`, in place, if that is given. `memo` is shared by
    the layers that read one `x`. Only a `fused` layer takes part in either, since they change the rounding.
    """

    def __init__(self, fused: bool = False) -> None:
        self.fused = fused

    def output(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor | None, memo: Memo
    ) -> Tensor:
        if onto is None:
            return F.linear(x, weight, bias)
        return (onto if bias is None else onto.add_(bias)).addmm_(x, weight.T)

    def gradients(
        self, grad: Tensor, x: Tensor | None, weight: Tensor | None, onto: Tensor | None, memo: Memo
    ) -> tuple[Tensor | None, Tensor | None]:
        """The input's if there is a `weight`, and the weight's if there is an `x`."""
        d_x = None if weight is None else grad @ weight if onto is None else onto.addmm_(grad, weight)
        return d_x, None if x is None else grad.T @ x


class _SharedInput:
    def __init__(self, x: Tensor) -> None:
        self._x, self._version = x, x._version
        self.link: Tensor | None = None  # where the next layer sends its gradient
        self.forward_memo: Memo = {}
        self.backward_memo: Memo = {}

    def is_of(self, x: Tensor) -> bool:
        return x is self._x and x._version == self._version


_shared_input: ContextVar[_SharedInput | None] = ContextVar("msa_shared_input", default=None)


def sharing(x: Tensor) -> AbstractContextManager[Any]:
    """Inside, the linear layers that read `x` cast it once, and add up its gradient in their matmuls."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _shared(x) is not None:
        return nullcontext()
    return setting(_shared_input, _SharedInput(x))


def _shared(x: Tensor) -> _SharedInput | None:
    shared = _shared_input.get()
    return shared if shared is not None and shared.is_of(x) else None


class _Backward(torch.autograd.Function):
    """Has a linear layer's backward, and returns only shapes: the output's, for `Computed`, and the input's.

    The second is a link for the next layer that reads `x`. It brings that one's gradient, and the sum goes on
    to `source`, which is `x` or an earlier link.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        _bias, _onto, x, ctx.matmuls, ctx.memo, ctx.is_first = others
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(len(x), len(weight)), x.new_empty(()).expand(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, d_x: Tensor | None) -> tuple[Tensor | None, ...]:
        d_weight = d_bias = None
        if grad is not None:
            (x, weight), grad = ctx.saved_tensors, grad.contiguous()
            with torch.autocast(grad.device.type, enabled=False):
                weight = None if weight is None else unpacked(weight, grad.dtype)
                d_x, d_weight = ctx.matmuls.gradients(grad, x, weight, d_x, ctx.memo)
                d_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        if ctx.is_first:
            ctx.memo.clear()
        return d_x, d_weight, d_bias, grad if ctx.needs_input_grad[3] else None, None, None, None, None


@untraced
def linear(in_training: Matmuls, module: Any, input: Tensor, onto: Tensor | None = None) -> Tensor:
    """A forward for `nn.Linear`. It may overwrite `onto`, which it adds to the result."""
    if type(in_training) is Matmuls and is_opaque(module.weight):
        out = F.linear(input, module.weight, module.bias)
        return out if onto is None else (out + onto).to(out.dtype)
    matmuls, kept = in_training if module.training else Matmuls(in_training.fused), kept_result(module)
    rows, weight = autocast("x", input).reshape(-1, input.shape[-1]), autocast("weight", module.weight)
    bias = None if module.bias is None else autocast("bias", module.bias)
    onto = None if onto is None else onto.reshape(len(rows), len(weight)).to(rows.dtype)
    shared = _shared(input) if matmuls.fused else None
    link, memos = (
        (None, ({}, {})) if shared is None else (shared.link, (shared.forward_memo, shared.backward_memo))
    )
    source = link if link is not None and rows.requires_grad else rows
    place, next_link = _Backward.apply(
        source, weight, bias, onto, rows.detach(), matmuls, memos[1], link is None
    )
    if shared is not None and source.requires_grad and next_link.requires_grad:
        shared.link = next_link

    def output() -> list[Tensor]:
        # Selective checkpointing, which is such a mode, may hold `onto` for the recomputation.
        start = None if onto is None else onto.detach().clone() if in_dispatch_mode() else onto.detach()
        return [matmuls.output(rows, unpacked(weight, rows.dtype), bias, start, memos[0])]

    def compute() -> Tensor:
        return (output() if kept is None or not place.requires_grad else kept.get(output))[0]

    return Computed.apply(place, compute).view(*input.shape[:-1], len(weight))


class Nf4Linear(nn.Linear):
    """Its weight is packed, and is unpacked for each matmul."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(Matmuls(), self, input)
