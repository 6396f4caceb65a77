"""The op for new tokens against a cache. Autocast reaches only the queries, so the cache is not copied."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels import load_backend
from msa_dist.kernels import torch as blockwise
from msa_dist.kernels.backend import Backend, CachedTokens, Heads, Keys, SelectionRule, Work
from msa_dist.kernels.geometry import Documents, Placement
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


def _last_rows(x: Tensor, rows: int) -> Tensor:
    """Of `[tokens, heads, dim]`, after zeros if it has fewer."""
    return F.pad(x, (0, 0, 0, 0, rows - len(x), 0))


class PrefillStep:
    """As `DecodingStep`, on the training kernels, for a chunk of a prompt in rows padded only at the left.

    Each row is a document whose last blocks the queries hold, as a rank under context parallelism does.
    """

    def __init__(self, tokens: CachedTokens, lengths: list[int], backend: str) -> None:
        """`lengths` are the rows' real tokens, the new ones included."""
        device, new, size = tokens.positions.device, tokens.positions.shape[1], tokens.block_size
        self._kernels, self._rows = load_backend(backend, device), list[tuple[Placement, Placement]]()
        for length in lengths:
            documents, first = Documents([0, length], size), max(length - new, 0) // size * size
            queries = Placement(
                documents, (documents.block_start - first).clamp(min=-1), length - first, device
            )
            self._rows.append((queries, documents.in_order(device)))

    def _each_row(self, name: str, new: Tensor, *cached: Tensor) -> Iterator[tuple[Any, ...]]:
        """Its placements, its queries after zeros for the cached start of their first block, and its keys."""
        self._kernels.check(name, new := arguments.autocast(name, new))
        for row, (queries, keys) in enumerate(self._rows):
            whole_blocks = _last_rows(new[row], queries.rows)
            yield queries, keys, whole_blocks, *(x[row, -keys.rows :].to(new.dtype) for x in cached)

    def select(self, index_q: Tensor, index_k: Tensor, rule: SelectionRule) -> list[Tensor]:
        with_rows = list(self._each_row("index_q", index_q, index_k))
        with torch.autocast(index_q.device.type, enabled=False):
            return [self._kernels.select(q, queries, k, keys, rule) for queries, keys, q, k in with_rows]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, indices: list[Tensor] | None, softmax_scale: float | None
    ) -> Tensor:
        scale, outputs = arguments.resolve_scale("softmax_scale", softmax_scale, q.shape[-1]), []
        heads = Heads(q.shape[2], k.shape[2], k.shape[2] if indices is None else indices[0].shape[1])
        for row, (queries, keys, own_q, own_k, own_v) in enumerate(self._each_row("q", q, k, v)):
            work = Work(
                queries,
                heads,
                None if indices is None else indices[row],
                torch.zeros_like(keys.start),
                1,
                None,
                False,
            )
            stream = [Keys(own_k, own_v, keys.start_per_head(heads.kv), 0, range(heads.kv))]
            with torch.autocast(q.device.type, enabled=False):
                out = self._kernels.forward(self._kernels.plan(work), own_q, stream, scale)[0]
            outputs.append(_last_rows(out, q.shape[1]))
        return torch.stack(outputs)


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
