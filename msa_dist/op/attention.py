"""MiniMax Sparse Attention as a differentiable function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE
from msa_dist.op.arguments import MAX_INDEX_DIM, Window, resolve_window
from msa_dist.op.autograd import Attention, as_rows
from msa_dist.op.call import InputTensors, Options, prepare
from msa_dist.op.custom_ops import traced_attention
from msa_dist.op.selection import Selection, blocks_of
from msa_dist.op.self_check import Sizes, check_once, is_untested
from msa_dist.op.tracing import untraced
from msa_dist.parallel.layout import Layout


def msa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor | None,
    index_k: Tensor | None,
    *,
    topk: int | None = None,
    block_size: int | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    selection: Selection | None = None,
    dense: bool = False,
    window: Window | None = None,
    sinks: Tensor | None = None,
    layout: Layout | None = None,
    kl_weight: float | Tensor | None = None,
    kl_out: Tensor | None = None,
    softmax_scale: float | None = None,
    index_scale: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Causal grouped-query attention over the key blocks that an indexer selects, and the indexer's loss.

    Tensors are `[batch, tokens, heads, dim]`, or `[tokens, heads, dim]` with optional `cu_seqlens`.

    Args:
        q, k, v: The KV heads divide the query heads.
        index_q: Its heads are a multiple of the KV heads and divide the query heads. None, together with
            `index_k` and with a `selection`, `dense` or `window`, leaves out the index loss.
        index_k: One head, or a number that divides the index heads.
        topk: Blocks a query attends to, its own among them: 1 to 64. By default the selection's, else 16.
        block_size: 16, 32, 64 or 128. By default the selection's or layout's, else 128.
        cu_seqlens: Where packed documents begin, then the total. On a GPU, reading it waits for the device.
        selection: Skips selecting, as an IndexShare layer does. It brings its own packing and layout.
        dense: Attends to every visible token, to warm the indexer up.
        window: A query sees this many tokens, its own among them; or flash-attn's `window_size` pair.
            It takes the place of an indexer or a selection.
        sinks: `[query heads]`: one more logit in each head's softmax, whose value is zero, as in gpt-oss.
        layout: The inputs and `out` are this rank's shards, and `kl` is its share of the whole.
        kl_weight: The fast path. `out`'s backward also delivers the gradient of `kl_weight * kl`, and `kl` is
            None. Scaling the loss afterwards does not reach this gradient, so the weight must hold any scale.
        kl_out: With `kl_weight`, the backward adds the unweighted `kl` to this one-element float32 tensor.
        softmax_scale, index_scale: By default the inverse square root of the head size.
        backend: "auto" for the device's fastest kernels, or "cute", "triton", "torch" or "flash_msa".

    Returns:
        `out`, shaped as `q`, and `kl`: the mean over tokens and index heads of KL(attention || indexer) on
        the attended tokens. Its gradient reaches `index_q` and `index_k` only.
    """
    inputs = InputTensors(q, k, v, index_q, index_k)
    options = Options(
        topk, block_size, cu_seqlens, selection, dense, layout,
        kl_weight, kl_out, softmax_scale, index_scale, backend, resolve_window(window), sinks,
    )  # fmt: skip
    blocks = blocks_of(selection)
    sharded = layout is not None or (blocks is not None and blocks.sharded)
    if torch.compiler.is_compiling() and not sharded:
        return traced_attention(inputs, options)
    return attend(inputs, options)


def _sizes(inputs: InputTensors, options: Options) -> Sizes:
    q, index_q = inputs.q, inputs.k[..., :MAX_INDEX_DIM] if inputs.index_q is None else inputs.index_q
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    return Sizes(q.shape[-2] // index_q.shape[-2], q.shape[-1], index_q.shape[-1], block_size)


@untraced
def attend(inputs: InputTensors, options: Options) -> tuple[Tensor, Tensor | None]:
    call, inputs = prepare(inputs, options)
    if is_untested(inputs.q.device, options.backend):
        backend = (
            "auto" if options.backend == "flash_msa" else options.backend
        )  # it takes no packed documents
        check_once(msa_attention, inputs.q.device, backend, _sizes(inputs, options))
    out, kl = Attention.apply(call, *as_rows(inputs), options.sinks)
    return out.view(inputs.q.shape), kl
