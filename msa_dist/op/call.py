"""From the op's arguments to a checked and planned call."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import SelectionRule, accumulator_dtype
from msa_dist.op import arguments
from msa_dist.op.autograd import KeptResult, PreparedCall
from msa_dist.op.index_keys import SharedKeys
from msa_dist.op.selected_blocks import Schedule, run_selection
from msa_dist.op.selection import Selection, blocks_of
from msa_dist.op.sinks import Sinks
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.layout import Layout


class InputTensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    index_q: Tensor | None
    index_k: Tensor | None


class Options(NamedTuple):
    """The keywords of `msa_attention`, and some that only a model's layers give."""

    topk: int | None
    block_size: int | None
    cu_seqlens: Sequence[int] | Tensor | None
    selection: Selection | None
    dense: bool
    layout: Layout | None
    kl_weight: float | Tensor | None
    kl_out: Tensor | None
    softmax_scale: float | None
    index_scale: float | None
    backend: str
    window: int | None
    sinks: Tensor | None
    kept: KeptResult | None = None
    shared_keys: SharedKeys | None = None
    served_layers: int = 1  # by this layer's indexer; the index loss is divided by it
    deferred_kl: Tensor | None = None  # as `kl_out`, but the weight comes as the gradient of a `kl` of zero


def prepare(inputs: InputTensors, options: Options) -> tuple[PreparedCall, InputTensors]:
    """Checks everything, then selects and plans. Returns the inputs as autocast has them."""
    blocks, window, sinks = blocks_of(options.selection), options.window, options.sinks
    selected, selected_heads = (None, None) if blocks is None else (blocks.tokens, blocks.index_heads)
    with arguments.agreement("msa_attention", options.layout, selected) as facts:
        q, _, _, index_q, index_k = inputs = autocast_inputs(inputs)
        tensors = {name: tensor for name, tensor in inputs._asdict().items() if tensor is not None}
        kernels = load_backend(options.backend, q.device)
        arguments.check_tensors(tensors, kernels)
        arguments.check_sinks(sinks, q)
        topk = check_mode(q, index_q, options)
        tokens = arguments.locate_tokens(
            "q", q.shape[:-2], options.cu_seqlens, options.block_size, options.layout, selected
        )
        heads = arguments.count_heads(tensors, selected_heads, tokens.head_degree)
        arguments.check_fast_path(options.kl_weight, options.kl_out, index_q)
        kl_out = options.kl_out if options.deferred_kl is None else options.deferred_kl
        index_key_heads, index_dim = (1, 0) if index_k is None else index_k.shape[-2:]
        scales = (
            arguments.resolve_scale("softmax_scale", options.softmax_scale, q.shape[-1]),
            arguments.resolve_scale("index_scale", options.index_scale, index_dim or q.shape[-1]),
        )
        if options.backend == "flash_msa":
            from msa_dist.kernels.flash_msa import limits

            degree = tokens.cp.degree if isinstance(tokens, Layout) else 1
            limits.check_features(window=window, sinks=sinks)
            limits.check_tensors(tensors, *scales)
            limits.check_work(tokens.documents, heads, topk, degree, tokens.head_degree)
            if blocks is not None:
                limits.check_selection(blocks.indices.flatten(0, -3), tokens.placement(q.device))
        given = tensors if sinks is None else tensors | {"sinks": sinks}
        facts |= arguments.describe(given) | {
            "topk": topk or "dense",
            "window": window,
            "selection": blocks and blocks.describe(),
            "softmax_scale, index_scale": scales,
            "kl_weight, kl_out given": (options.kl_weight is not None, kl_out is not None),
            "requires_grad": [
                name for name in given if torch.is_grad_enabled() and given[name].requires_grad
            ],
        }

    layer = LayerShape(heads, q.shape[-1], index_dim, index_key_heads, topk or 0, q.element_size(), window)
    with torch.autocast(q.device.type, enabled=False):
        if blocks is None and topk is not None:
            blocks = run_selection(
                kernels, tensors["index_q"], tensors["index_k"], tokens, SelectionRule(topk)
            )
        if blocks is None:
            schedule = Schedule(partial(tokens.route, layer, None, q.device), kernels)
        else:
            schedule = blocks.schedule(kernels, layer)
    call = PreparedCall(
        schedule,
        tokens.distributed,
        heads.kv,
        *scales,
        kl_terms=tokens.documents.tokens * heads.index_heads * options.served_layers,
        kl_weight=copy_weight(options.kl_weight, index_q),
        kl_out=kl_out,
        sinks=None if sinks is None else Sinks(sinks, schedule.route.query_heads),
        kept=options.kept,
        shared_keys=options.shared_keys,
    )
    return call, inputs


def autocast_inputs(inputs: InputTensors) -> InputTensors:
    q, k, v, index_q, index_k = inputs
    if (index_q is None) != (index_k is None):
        raise ValueError("one of index_q and index_k is None; pass both or neither")
    if index_q is not None and index_k is not None:
        index_q, index_k = arguments.autocast("index_q", index_q), arguments.autocast("index_k", index_k)
    return InputTensors(
        arguments.autocast("q", q), arguments.autocast("k", k), arguments.autocast("v", v), index_q, index_k
    )


def copy_weight(weight: float | Tensor | None, index_q: Tensor | None) -> Tensor | None:
    """A copy on the device, so that the backward uses the weight as it was at this call."""
    if weight is None or index_q is None:
        return None
    # A multiplication, since `torch.compile` would specialise on a float that fills a tensor.
    return index_q.new_ones((), dtype=accumulator_dtype(index_q.dtype)).mul_(weight)


def check_mode(q: Tensor, index_q: Tensor | None, options: Options) -> int | None:
    """Returns the `topk` in force, or None if no blocks are selected."""
    topk, selection, dense = options.topk, options.selection, options.dense
    arguments.check_flag("dense", dense)
    if options.window is not None and (index_q is not None or selection is not None):
        raise ValueError(
            "window is given together with an indexer or a selection, but a query sees either its window or "
            "selected blocks; pass None for index_q, index_k and selection, or leave window out"
        )
    if selection is None:
        dense = dense or options.window is not None
        if index_q is None and not dense:
            raise ValueError("index_q is None, so no blocks can be selected; pass a selection or dense=True")
        topk = arguments.DEFAULT_TOPK if topk is None else topk
        arguments.check_count("topk", topk, arguments.MAX_TOPK)
        return None if dense else topk
    blocks = blocks_of(selection)
    if blocks is None:
        raise TypeError(
            f"selection is a {type(selection).__name__}; it must come from select_blocks or from_indices"
        )
    if dense:
        raise ValueError("dense=True attends to every block, but a selection is given; pass one of the two")
    if blocks.indices.device != q.device:
        raise ValueError(
            f"selection is on {blocks.indices.device} and q on {q.device}; they must be the same"
        )
    arguments.check_same("topk", topk, blocks.topk, "selection")
    return blocks.topk
