"""The op for new tokens against a cache. Autocast reaches only the queries, so the cache is not copied."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels import torch as blockwise
from msa_dist.kernels.backend import Backend, CachedTokens, SelectionRule
from msa_dist.op import arguments


def cached_selection(
    kernels: Backend, index_q: Tensor, index_k: Tensor, tokens: CachedTokens, rule: SelectionRule
) -> Tensor:
    index_q = arguments.autocast("index_q", index_q)
    kernels.check("index_q", index_q)
    return kernels.decode_select(index_q, index_k, tokens, rule)


def cached_attention(
    kernels: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    tokens: CachedTokens,
    softmax_scale: float | None,
) -> Tensor:
    q = arguments.autocast("q", q)
    kernels.check("q", q)
    scale = arguments.resolve_scale("softmax_scale", softmax_scale, q.shape[-1])
    if torch.is_grad_enabled():
        return _CachedAttention.apply(q, k, v, kernels, indices, tokens, scale)
    return kernels.decode_attend(q, k, v, indices, tokens, scale)


class _CachedAttention(torch.autograd.Function):
    """Decoding has no backward kernels, so its gradients are those of the pass in plain torch."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernels: Backend, *step: Any) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.step = step
        return kernels.decode_attend(q, k, v, *step)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = (x.detach().requires_grad_() for x in ctx.saved_tensors)
        with torch.enable_grad():
            out = blockwise.decode_attend(q, k, v, *ctx.step)
        return *torch.autograd.grad(out, (q, k, v), dout), None, None, None, None
