"""The op's forward and backward, written once for every backend and strategy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import IndexGrads, IndexLoss, Upstream, accumulator_dtype
from msa_dist.op.selected_blocks import Schedule
from msa_dist.op.tracing import untraced


@dataclass(frozen=True)
class PreparedCall:
    """The arguments that get no gradient."""

    schedule: Schedule
    distributed: bool
    kv_heads: int
    softmax_scale: float
    index_scale: float
    kl_terms: int  # real tokens of the whole sequence x index heads
    kl_weight: Tensor | None
    kl_out: Tensor | None


def _accumulator(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=accumulator_dtype(like.dtype))


def _index_loss(
    call: PreparedCall, index_q: Tensor, index_k: Tensor, value: bool, weight: Tensor | None
) -> IndexLoss:
    all_keys, keys = call.schedule.route.gather_index_keys(index_k)
    grads = None
    if weight is not None:
        grads = IndexGrads(weight / call.kl_terms, _accumulator(index_q), _accumulator(all_keys))
    divergence = index_q.new_zeros((), dtype=torch.float64) if value else None
    return IndexLoss(index_q, all_keys, keys, call.index_scale, divergence, grads)


def _mean_divergence(call: PreparedCall, index: IndexLoss) -> Tensor:
    assert index.divergence is not None
    return (index.divergence / call.kl_terms).to(accumulator_dtype(index.index_q.dtype))


def as_rows(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Both passes take `[tokens, heads, dim]`."""
    return [None if tensor is None else tensor.flatten(0, -3) for tensor in tensors]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PreparedCall, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(inputs[0].device.type, enabled=False):
            spread, out, lse, kl = forward_pass(call, *inputs)
        ctx.call = call
        ctx.set_materialize_grads(False)
        trains_attention = any(ctx.needs_input_grad[1:4])
        ctx.save_for_backward(*spread, out if trains_attention else None, lse)
        out = call.schedule.route.collect_queries(out)
        if not trains_attention and call.kl_weight is None:
            # Spares a frozen backbone's later layers a backward that would end here.
            ctx.mark_non_differentiable(out)
        return out, kl

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dkl: Tensor | None) -> tuple[Tensor | None, ...]:
        # Unpacking may recompute a checkpointed forward, which sets autocast for itself.
        saved = ctx.saved_tensors
        with torch.autocast(saved[0].device.type, enabled=False):
            return None, *backward_pass(ctx.call, saved, any(ctx.needs_input_grad[4:]), dout, dkl)


def forward_pass(
    call: PreparedCall, q: Tensor, k: Tensor, v: Tensor, index_q: Tensor | None, index_k: Tensor | None
) -> tuple[tuple[Tensor | None, ...], Tensor, Tensor, Tensor | None]:
    """Returns the inputs, the output and the log-sum-exp as the backend holds them, and the index loss."""
    backend, route, plan = call.schedule
    q, k, v = route.spread_queries(q), route.spread_keys(k), route.spread_keys(v)
    out, lse = backend.forward(plan, q, route.keys.stream((k, v)), call.softmax_scale)
    kl = None
    if index_q is not None and index_k is not None:
        index_q = route.spread_queries(index_q)
        if call.kl_weight is None:
            index = _index_loss(call, index_q, index_k, value=True, weight=None)
            backend.backward(plan, q, lse, route.keys.stream((k,)), call.softmax_scale, None, index)
            kl = _mean_divergence(call, index)
    return (q, k, v, index_q, index_k), out, lse, kl


def backward_pass(
    call: PreparedCall, saved: Sequence[Any], trains_indexer: bool, dout: Tensor | None, dkl: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Returns the five gradients. Without a saved output, those of q, k and v are not wanted."""
    q, k, v, index_q, index_k, out, lse = saved
    backend, route, plan = call.schedule

    # A rank whose own loss leaves an output unused must still join the others' collectives.
    upstream = key_grads = None
    if out is not None and (dout is not None or call.distributed):
        upstream = Upstream(out, torch.zeros_like(out) if dout is None else route.spread_queries(dout))
        key_grads = _accumulator(k), _accumulator(v)
    weight = dkl if call.kl_weight is None else call.kl_weight
    if weight is None and call.distributed:
        weight = lse.new_zeros(())
    if not trains_indexer:
        weight = None
    index = None
    if weight is not None or call.kl_out is not None:
        index = _index_loss(call, index_q, index_k, value=call.kl_out is not None, weight=weight)

    dq = dk = dv = d_index_q = d_index_k = None
    if upstream is not None or index is not None:
        stream = route.keys.stream((k,) if upstream is None else (k, v), key_grads)
        dq = backend.backward(plan, q, lse, stream, call.softmax_scale, upstream, index)
    if dq is not None and key_grads is not None:
        dq = route.collect_queries(dq)
        dk, dv = (route.collect_key_grads(grad, call.kv_heads).to(k.dtype) for grad in key_grads)
    if index is not None and index.grads is not None:
        d_index_q = route.collect_queries(index.grads.d_index_q.to(index_q.dtype))
        d_index_k = route.scatter_index_key_grads(index.grads.d_index_k, index_k.shape[1]).to(index_k.dtype)
    if index is not None and call.kl_out is not None:
        # Through `.data`: layers share one kl_out, and a checkpoint that saved it would object to the change.
        call.kl_out.data.add_(_mean_divergence(call, index))
    return dq, dk, dv, d_index_q, d_index_k
