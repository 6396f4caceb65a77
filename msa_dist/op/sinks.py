"""Attention sinks, around any backend's passes.

A sink only shrinks its head's output, by the share of the softmax that it leaves to the tokens. So the
kernels' probabilities, and with them the indexer's teacher, stay those among the tokens alone.
"""

import torch
from torch import Tensor

from msa_dist.kernels.backend import Upstream, accumulator_dtype


class Sinks:
    """`heads` are those that the backend works on."""

    def __init__(self, logits: Tensor, heads: slice) -> None:
        self._dtype, self._count, self._heads = logits.dtype, len(logits), heads
        # A copy, since ZeRO-3 and FSDP free a weight after the forward.
        self._logits = logits.detach()[heads].to(accumulator_dtype(logits.dtype), copy=True)

    def _tokens_share(self, lse: Tensor) -> Tensor:
        return (lse - self._logits).sigmoid_().masked_fill_(lse.isneginf(), 0)[..., None]

    def drain(self, out: Tensor, lse: Tensor) -> None:
        out.mul_(self._tokens_share(lse))

    def differentiate(self, upstream: Upstream, lse: Tensor) -> tuple[Upstream, Tensor]:
        """What gives the backend's backward the right dQ, dK and dV, and the gradient of all the sinks."""
        out, dout = upstream.out, upstream.dout
        terms = (out * dout).sum(-1, dtype=lse.dtype).mul_((self._logits - lse).sigmoid_())
        d_logits = lse.new_zeros(self._count)
        d_logits[self._heads] = -terms.masked_fill_(lse.isneginf(), 0).sum(0)
        shrunk = torch.mul(dout, self._tokens_share(lse), out=torch.empty_like(dout))
        return Upstream(out, shrunk), d_logits.to(self._dtype)
