"""The op as `torch.library` operators, which `torch.compile` puts into a graph whole.

They take plain tensors. Each checks and plans with the eager op's own code when it runs, so no length or
packing enters the graph. A selection's ticket leads them to the plans that it has already.
"""

from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.op import arguments
from msa_dist.op.autograd import PreparedCall, as_rows, backward_pass, forward_pass, trained_parts
from msa_dist.op.call import InputTensors, Options, autocast_inputs, check_mode, copy_weight, prepare
from msa_dist.op.selected_blocks import Blocking, SelectedBlocks
from msa_dist.op.selection import Selection, blocks_of, select_blocks
from msa_dist.op.tracing import OPERATOR_TAGS, as_graph_value

_TRAINABLE, _TENSORS = 6, 12


class _Operands(NamedTuple):
    """The operators' arguments: the trainable tensors, then the other tensors, then the settings."""

    q: Tensor
    k: Tensor
    v: Tensor
    index_q: Tensor | None
    index_k: Tensor | None
    sinks: Tensor | None
    kl_weight: Tensor | None
    kl_out: Tensor | None
    cu_seqlens: Tensor | None
    indices: Tensor | None  # None is dense
    selected_cu_seqlens: Tensor | None
    ticket: Tensor | None
    block_size: int | None
    softmax_scale: float | None
    index_scale: float | None
    backend: str
    window: int | None

    def prepare(self) -> PreparedCall:
        selection = None
        if self.indices is not None and self.block_size is not None:
            blocking = Blocking(self.selected_cu_seqlens, self.block_size)
            selection = Selection(SelectedBlocks(self.indices, blocking, self.ticket))
        options = Options(
            None, self.block_size, self.cu_seqlens, selection, selection is None, None,
            self.kl_weight, self.kl_out, self.softmax_scale, self.index_scale, self.backend,
            self.window, self.sinks,
        )  # fmt: skip
        return prepare(InputTensors(*self[:5]), options)[0]


_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int | None: "int?", float | None: "float?", str: "str"}
_SCHEMA = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in get_type_hints(_Operands).items())


def traced_attention(inputs: InputTensors, options: Options) -> tuple[Tensor, Tensor | None]:
    q, k, v, index_q, index_k = autocast_inputs(inputs)
    selection, block_size = options.selection, options.block_size
    topk = check_mode(q, index_q, options)
    arguments.check_sinks(options.sinks, q)
    arguments.check_fast_path(options.kl_weight, options.kl_out, index_q)
    cu_seqlens = as_graph_value(options.cu_seqlens)
    if selection is None and topk is not None and index_q is not None and index_k is not None:
        selection = select_blocks(
            index_q, index_k, topk=topk, block_size=block_size, cu_seqlens=cu_seqlens, backend=options.backend
        )
    indices = selected_cu_seqlens = ticket = None
    if (blocks := blocks_of(selection)) is not None:
        arguments.check_same("block_size", block_size, blocks.blocking.block_size, "selection")
        indices, ticket, (selected_cu_seqlens, block_size) = blocks.indices, blocks.ticket, blocks.blocking
    out, _, kl = _attention(
        q, k, v, index_q, index_k, options.sinks, copy_weight(options.kl_weight, index_q), options.kl_out,
        cu_seqlens, indices, selected_cu_seqlens, ticket,
        block_size, options.softmax_scale, options.index_scale, options.backend, options.window,
    )  # fmt: skip
    return out, kl


@torch.library.custom_op(
    "msa_dist::attention",
    mutates_args=(),
    tags=OPERATOR_TAGS,
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor?)",
)
def _attention(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    operands = _Operands(*args)
    with torch.autocast(operands.q.device.type, enabled=False):
        _, out, lse, kl = forward_pass(operands.prepare(), *as_rows(operands[:5]))
    return out.contiguous().view(operands.q.shape), lse.contiguous().view(operands.q.shape[:-1]), kl


@_attention.register_fake
def _(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    operands = _Operands(*args)
    q, index_q, kl = operands.q, operands.index_q, None
    # A graph cannot declare that its backward changes a tensor which it made or shares, so the backward adds
    # to kl_out unseen. After a change in place, the compiler would hand it a copy.
    has_backward = any(x is not None and x.requires_grad for x in args[:_TRAINABLE])
    if has_backward and operands.kl_out is not None and operands.kl_out._version:
        raise ValueError("kl_out is changed in place under torch.compile; zero it outside, or make a new one")
    if index_q is not None and operands.kl_weight is None:
        kl = index_q.new_empty((), dtype=accumulator_dtype(index_q.dtype))
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=accumulator_dtype(q.dtype)), kl


@torch.library.custom_op(
    "msa_dist::attention_backward",
    mutates_args=(),
    tags=OPERATOR_TAGS,
    schema=f"(Tensor? out, Tensor lse, Tensor? dout, Tensor? dkl, bool trains_indexer, {_SCHEMA}) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
)
def _attention_backward(
    out: Tensor | None, lse: Tensor, dout: Tensor | None, dkl: Tensor | None, trains_indexer: bool, *args: Any
) -> tuple[Tensor | None, ...]:
    operands = _Operands(*args)
    *saved, dout = as_rows((*operands[:5], out, dout))
    with torch.autocast(lse.device.type, enabled=False):
        grads = backward_pass(operands.prepare(), (*saved, lse.flatten(0, -2)), trains_indexer, dout, dkl)
    pairs = zip(grads, args[:_TRAINABLE], strict=True)
    return tuple(None if grad is None else grad.contiguous().view(x.shape) for grad, x in pairs)


@_attention_backward.register_fake
def _(
    out: Tensor | None, lse: Tensor, dout: Tensor | None, dkl: Tensor | None, trains_indexer: bool, *args: Any
) -> tuple[Tensor | None, ...]:
    main = out is not None and dout is not None
    index = trains_indexer and (dkl is not None or _Operands(*args).kl_weight is not None)
    pairs = zip(args[:_TRAINABLE], (main, main, main, index, index, main), strict=True)
    return tuple(x.new_empty(x.shape) if wanted and x is not None else None for x, wanted in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor | None]) -> None:
    out, lse, _ = output
    trains_attention, _ = trained_parts(ctx.needs_input_grad)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out if trains_attention else None, lse, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    frozen = not trains_attention and _Operands(*inputs).kl_weight is None
    ctx.mark_non_differentiable(lse, *([out] if frozen else []))


def _differentiate(ctx: Any, dout: Tensor | None, _: None, dkl: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    trains_indexer = trained_parts(ctx.needs_input_grad)[1]
    grads = _attention_backward(out, lse, dout, dkl, trains_indexer, *tensors, *ctx.settings)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_attention.register_autograd(_differentiate, setup_context=_save)
