"""The op's forward and backward, written once for every backend and strategy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from msa_dist.kernels.backend import IndexGrads, IndexLoss, Upstream, accumulator_dtype
from msa_dist.op.index_keys import GatheredKeys, SharedKeys
from msa_dist.op.selected_blocks import Schedule
from msa_dist.op.sinks import Sinks
from msa_dist.op.tracing import profiled, untraced
from msa_dist.parallel.peers import Arriving


class KeptResult(Protocol):
    """How a checkpointed layer lets the op skip its forward when the layer is recomputed."""

    transfers: Any

    @property
    def precedes_backward(self) -> bool: ...

    def get(self, compute: Callable[[], Sequence[Tensor | None]]) -> Sequence[Any]: ...


@dataclass(frozen=True)
class PreparedCall:
    """The arguments that get no gradient."""

    schedule: Schedule
    distributed: bool
    kv_heads: int
    softmax_scale: float
    index_scale: float
    kl_terms: int  # real tokens of the whole sequence x index heads x layers that share the indexer
    kl_weight: Tensor | None
    kl_out: Tensor | None  # with either of these two, the index loss is left to the backward
    sinks: Sinks | None
    kept: KeptResult | None = None
    shared_keys: SharedKeys | None = None


def _accumulator(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=accumulator_dtype(like.dtype))


def _index_loss(
    call: PreparedCall, index_q: Tensor, keys: GatheredKeys, value: bool, weight: Tensor | None
) -> IndexLoss:
    grads = None
    if weight is not None:
        dtype = call.schedule.backend.index_grad_dtype(call.schedule.plan(), index_q.dtype)
        grads = IndexGrads(
            weight / call.kl_terms, index_q.new_zeros(index_q.shape, dtype=dtype), keys.accumulator()
        )
    divergence = index_q.new_zeros((), dtype=torch.float64) if value else None
    placement = call.schedule.route.index_keys
    return IndexLoss(index_q, keys.keys.wait(), placement, call.index_scale, divergence, grads)


def _index_keys(call: PreparedCall, index_k: Tensor) -> GatheredKeys:
    """Gathers the index keys for the backward, unless a layer that shares them already has."""
    gather = GatheredKeys if call.shared_keys is None else call.shared_keys.gathered
    return gather(call.schedule.route, index_k)


def _mean_divergence(call: PreparedCall, index: IndexLoss) -> Tensor:
    assert index.divergence is not None
    return (index.divergence / call.kl_terms).to(accumulator_dtype(index.index_q.dtype))


def trained_parts(needs_grad: Sequence[bool]) -> tuple[bool, bool]:
    """Whether attention and the indexer train, by the needs of q, k, v, index_q, index_k and the sinks."""
    return any(needs_grad[:3]) or needs_grad[5], any(needs_grad[3:5])


def as_rows(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Both passes take `[tokens, heads, dim]`."""
    return [None if tensor is None else tensor.flatten(0, -3) for tensor in tensors]


class Attention(torch.autograd.Function):
    """Saves its tensors as the backend holds them. With a kept result it saves them as the caller holds
    them, so that a recomputation waits for no transfer."""

    @staticmethod
    def forward(ctx: Any, call: PreparedCall, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        route, kept, inputs = call.schedule.route, call.kept, tensors[:5]  # `call` has a copy of the sinks
        trains_attention, trains_indexer = trained_parts(ctx.needs_input_grad[1:])

        def results() -> tuple[Tensor, Tensor, Tensor | None]:
            _, out, lse, kl = forward_pass(call, *inputs)
            return route.collect_queries(out), lse, kl

        with torch.autocast(inputs[0].device.type, enabled=False):
            if kept is None:
                spread, out, lse, kl = forward_pass(call, *inputs)
                saved = (*spread, out if trains_attention else None, lse)
                out = route.collect_queries(out)
            else:
                out, lse, kl = kept.get(results)
                saved = (*inputs, out if trains_attention else None, lse)
                if kept.precedes_backward and call.distributed and any(ctx.needs_input_grad):
                    kept.transfers = _Fetch(call, saved, trains_indexer)
        if call.kl_out is not None and call.kl_weight is None:
            kl = torch.zeros_like(call.kl_out)  # only there to receive the weight, as its gradient
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        if not trains_attention and call.kl_weight is None:
            # Spares a frozen backbone's later layers a backward that would end here.
            ctx.mark_non_differentiable(out)
        return out, kl

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dkl: Tensor | None) -> tuple[Tensor | None, ...]:
        # Unpacking may recompute a checkpointed forward, which sets autocast for itself.
        saved, call, fetch = ctx.saved_tensors, ctx.call, None
        _, trains_indexer = trained_parts(ctx.needs_input_grad[1:])
        if call.kept is not None and call.distributed:
            # There is none if a checkpoint inside the layer has recomputed the op.
            fetch, call.kept.transfers = call.kept.transfers or _Fetch(call, saved, trains_indexer), None
            saved = fetch.saved()
        with torch.autocast(saved[0].device.type, enabled=False):
            return None, *backward_pass(call, saved, trains_indexer, dout, dkl, fetch)


class _Fetch:
    """Starts the transfers that the backward begins with. They run beside the rest of the layer's
    recomputation, and beside the backward of its MLP."""

    def __init__(self, call: PreparedCall, saved: Sequence[Any], trains_indexer: bool) -> None:
        self._arriving: list[Arriving] = []
        tensors: list[Any] = [None if x is None else x.detach() for x in saved]
        (q, k, v, index_q, index_k, out, lse), route = tensors, call.schedule.route
        # All that is waited for comes first, since the group's transfers run in turn.
        k, v = route.spread_keys(k), None if out is None else route.spread_keys(v)
        self.index_keys = None
        if trains_indexer or call.kl_out is not None:
            self.index_keys = _index_keys(call, index_k)
            self._arriving.append(self.index_keys.keys)
        self.first_keys = route.keys.start((k,) if v is None else (k, v))
        q, index_q, out = (None if x is None else route.spread_queries(x) for x in (q, index_q, out))
        self._saved = q, k, v, index_q, index_k, out, lse
        self._arriving += filter(None, (self.first_keys, q, index_q, out))

    def saved(self) -> list[Tensor | None]:
        """As the backend holds them."""
        return [x.wait() if isinstance(x, Arriving) else x for x in self._saved]

    def __del__(self) -> None:
        # A backward may end above the op, and the buffers must outlive the transfers.
        for arriving in self._arriving:
            arriving.wait()


def forward_pass(
    call: PreparedCall, q: Tensor, k: Tensor, v: Tensor, index_q: Tensor | None, index_k: Tensor | None
) -> tuple[tuple[Tensor | None, ...], Tensor, Tensor, Tensor | None]:
    """Returns the inputs, the output and the log-sum-exp as the backend holds them, and the index loss."""
    backend, route, plan = call.schedule.backend, call.schedule.route, call.schedule.plan()
    with profiled("attention"):
        q, k, v = route.spread_queries(q).wait(), route.spread_keys(k), route.spread_keys(v)
        first_keys = route.keys.start((k, v))
        # Behind the keys, so that it travels while the kernels run.
        arriving = None if index_q is None else route.spread_queries(index_q)
        out, lse = backend.forward(plan, q, route.keys.stream((k, v), None, first_keys), call.softmax_scale)
        del first_keys
        if call.sinks is not None:
            call.sinks.drain(out, lse)
    index_q, kl = arriving and arriving.wait(), None
    if index_q is not None and index_k is not None and call.kl_weight is None and call.kl_out is None:
        with profiled("index loss"):
            index = _index_loss(call, index_q, GatheredKeys(route, index_k), value=True, weight=None)
            backend.backward(plan, q, lse, route.keys.stream((k,)), call.softmax_scale, None, index)
            kl = _mean_divergence(call, index)
    return (q, k, v, index_q, index_k), out, lse, kl


@profiled("attention backward")
def backward_pass(
    call: PreparedCall,
    saved: Sequence[Any],
    trains_indexer: bool,
    dout: Tensor | None,
    dkl: Tensor | None,
    fetch: _Fetch | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns six gradients. Without a saved output, those of q, k, v and the sinks are not wanted."""
    q, k, v, index_q, index_k, out, lse = saved
    backend, route, plan = call.schedule.backend, call.schedule.route, call.schedule.plan()

    # A rank whose own loss leaves an output unused must still join the others' collectives.
    upstream = key_grads = d_sinks = None
    if out is not None and (dout is not None or call.distributed):
        upstream = Upstream(out, torch.zeros_like(out) if dout is None else route.spread_queries(dout).wait())
        if call.sinks is not None:
            upstream, d_sinks = call.sinks.differentiate(upstream, lse)
        key_grads = [_accumulator(k), _accumulator(v)]
    weight = dkl if call.kl_weight is None else call.kl_weight
    if weight is None and call.distributed:
        weight = lse.new_zeros(())
    if not trains_indexer:
        weight = None
    index = None
    index_keys, first_keys = (None, None) if fetch is None else (fetch.index_keys, fetch.first_keys)
    if weight is not None or call.kl_out is not None:
        if index_keys is None or call.shared_keys is not None:  # which has those of this very backward
            index_keys = _index_keys(call, index_k)
        index = _index_loss(call, index_q, index_keys, value=call.kl_out is not None, weight=weight)

    dq = dk = dv = d_index_q = d_index_k = None
    if upstream is not None or index is not None:
        stream = route.keys.stream((k,) if upstream is None else (k, v), key_grads, first_keys)
        dq = backend.backward(plan, q, lse, stream, call.softmax_scale, upstream, index)
    if index is not None and call.kl_out is not None:
        # Through `.data`: layers share one kl_out, and a checkpoint that saved it would object to the change.
        call.kl_out.data.add_(_mean_divergence(call, index))
    # The float32 sums of dK and dV are freed as they are cast, or this would be the step's peak.
    if dq is not None and key_grads is not None:
        dq = route.collect_queries(dq)
        dk, dv = (route.collect_key_grads(key_grads.pop(0), call.kv_heads).to(k.dtype) for _ in "kv")
    if index is not None and index.grads is not None:
        d_index_q = route.collect_queries(index.grads.d_index_q.to(index_q.dtype))
    if index_keys is not None and call.shared_keys is None:
        own = index_keys.own_gradient()
        d_index_k = None if own is None else own.to(index_k.dtype)
    return dq, dk, dv, d_index_q, d_index_k, d_sinks
