"""The op for new tokens against a cache. Autocast reaches only the queries, so the cache is not copied."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels import load_backend
from msa_dist.kernels import torch as blockwise
from msa_dist.kernels.backend import Backend, CachedTokens, SelectionRule
from msa_dist.op import arguments


class DecodingStep:
    def __init__(self, tokens: CachedTokens, backend: str) -> None:
        self._kernels, self._tokens = load_backend(backend, tokens.positions.device), tokens
        self._checked: set[tuple[torch.dtype, int]] = set()

    def select(self, index_q: Tensor, index_k: Tensor, rule: SelectionRule) -> Tensor:
        return self._kernels.decode_select(self._queries("index_q", index_q), index_k, self._tokens, rule)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Tensor | None,
        softmax_scale: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q, scale = self._queries("q", q), arguments.resolve_scale("softmax_scale", softmax_scale, q.shape[-1])
        if torch.is_grad_enabled():
            return _CachedAttention.apply(q, k, v, sinks, self._kernels, indices, self._tokens, scale)
        return self._kernels.decode_attend(q, k, v, indices, self._tokens, scale, sinks)

    def _queries(self, name: str, queries: Tensor) -> Tensor:
        queries = arguments.autocast(name, queries)
        kind = queries.dtype, queries.shape[-1]
        if kind not in self._checked:  # once for all layers, to spare the host's time
            self._kernels.check(name, queries)
            self._checked.add(kind)
        return queries


class _CachedAttention(torch.autograd.Function):
    """Decoding has no backward kernels, so its gradients are those of the pass in plain torch."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kernels: Backend, *step: Any
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        indices, tokens, scale = ctx.step = step
        return kernels.decode_attend(q, k, v, indices, tokens, scale, sinks)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *sinks = inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors if x is not None]
        with torch.enable_grad():
            out = blockwise.decode_attend(q, k, v, *ctx.step, *sinks)
        return *torch.autograd.grad(out, inputs, dout), *[None] * (len(ctx.needs_input_grad) - len(inputs))
