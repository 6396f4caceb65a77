"""MiniMax Sparse Attention as a differentiable function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_dist import arguments
from msa_dist.autograd import Attention, Call
from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import Heads, accumulator_dtype
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.layout import Layout
from msa_dist.selection import Schedule, Selection, run_selection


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
            `index_k` and with a `selection` or `dense`, leaves out the index loss.
        index_k: One head, or a number that divides the index heads.
        topk: Blocks a query attends to, its own among them: 1 to 64. By default the selection's, else 16.
        block_size: 16, 32, 64 or 128. By default the selection's or layout's, else 128.
        cu_seqlens: Where packed documents begin, then the total. On a GPU, reading it waits for the device.
        selection: Skips selecting, as an IndexShare layer does. It brings its own packing and layout.
        dense: Attends to every visible token, to warm the indexer up.
        layout: The inputs and `out` are this rank's shards, and `kl` is its share of the whole.
        kl_weight: The fast path. `out`'s backward also delivers the gradient of `kl_weight * kl`, and `kl` is
            None. Scaling the loss afterwards does not reach this gradient, so the weight must hold any scale.
        kl_out: With `kl_weight`, the backward adds the unweighted `kl` to this one-element float32 tensor.
        softmax_scale, index_scale: By default the inverse square root of the head size.
        backend: "triton" (the default on a GPU) or "torch" (the default elsewhere).

    Returns:
        `out`, shaped as `q`, and `kl`: the mean over tokens and index heads of KL(attention || indexer) on
        the attended tokens. Its gradient reaches `index_q` and `index_k` only.
    """
    selected = selection._tokens if isinstance(selection, Selection) else None
    with arguments.agreement("msa_attention", layout, selected) as facts:
        if (index_q is None) != (index_k is None):
            raise ValueError("one of index_q and index_k is None; pass both or neither")
        tensors = {"q": q, "k": k, "v": v}
        if index_q is not None and index_k is not None:
            tensors |= {"index_q": index_q, "index_k": index_k}
        tensors = {name: arguments.autocast(name, tensor) for name, tensor in tensors.items()}
        q, index_q, index_k = tensors["q"], tensors.get("index_q"), tensors.get("index_k")

        kernels = load_backend(backend, q.device)
        arguments.check_tensors(tensors, kernels)
        topk = _check_mode(q, index_q, topk, selection, dense)
        tokens = arguments.locate_tokens("q", q.shape[:-2], cu_seqlens, block_size, layout, selected)
        heads = _count_heads(tensors, selection, tokens.head_degree)
        arguments.check_fast_path(kl_weight, kl_out, index_q)
        softmax_scale = arguments.resolve_scale("softmax_scale", softmax_scale, q.shape[-1])
        index_scale = arguments.resolve_scale(
            "index_scale", index_scale, (q if index_q is None else index_q).shape[-1]
        )
        facts |= arguments.describe(tensors) | {
            "topk": "dense" if dense else topk,
            # Planning a selection is collective, so all ranks must reuse theirs or none.
            "selection": selection and f"{selection.index_heads} heads, {len(selection._schedules)} plans",
            "softmax_scale, index_scale": (softmax_scale, index_scale),
            "kl_weight, kl_out given": (kl_weight is not None, kl_out is not None),
            "requires_grad": [
                name for name in tensors if torch.is_grad_enabled() and tensors[name].requires_grad
            ],
        }

    index_key_heads, index_dim = (1, 0) if index_k is None else index_k.shape[-2:]
    layer = LayerShape(heads, q.shape[-1], index_dim, index_key_heads, 0 if dense else topk, q.element_size())

    with torch.autocast(q.device.type, enabled=False):
        if selection is None and not dense:
            selection = run_selection(
                kernels, tensors["index_q"], tensors["index_k"], tokens, topk, local_blocks=1
            )
        if selection is None:
            schedule = Schedule.build(kernels, tokens, layer, None, q.device)
        else:
            schedule = selection._schedule(kernels, layer)
        kl_terms = tokens.documents.tokens * heads.selecting
        weight = None if kl_weight is None else _on_device(kl_weight, tensors["index_q"])
        call = Call(
            schedule, tokens.distributed, heads.kv, softmax_scale, index_scale, kl_terms, weight, kl_out
        )
        inputs = (q, tensors["k"], tensors["v"], index_q, index_k)
        out, kl = Attention.apply(
            call, *(None if tensor is None else tensor.flatten(0, -3) for tensor in inputs)
        )
    return out.view(q.shape), kl


def _check_mode(
    q: Tensor, index_q: Tensor | None, topk: int | None, selection: Selection | None, dense: bool
) -> int:
    """Returns the `topk` in force."""
    if not isinstance(dense, bool):
        raise TypeError(f"dense is {dense!r}; it must be True or False")
    if selection is None:
        if index_q is None and not dense:
            raise ValueError("index_q is None, so no blocks can be selected; pass a selection or dense=True")
        topk = arguments.DEFAULT_TOPK if topk is None else topk
        arguments.check_topk(topk)
        return topk
    if not isinstance(selection, Selection):
        raise TypeError(
            f"selection is a {type(selection).__name__}; it must come from select_blocks or from_indices"
        )
    if dense:
        raise ValueError("dense=True attends to every block, but a selection is given; pass one of the two")
    if selection._indices.device != q.device:
        raise ValueError(
            f"selection is on {selection._indices.device} and q on {q.device}; they must be the same"
        )
    arguments.check_same("topk", topk, selection.topk, "selection")
    return selection.topk


def _count_heads(tensors: dict[str, Tensor], selection: Selection | None, head_degree: int) -> Heads:
    selecting, source = None if selection is None else selection.index_heads, "selection"
    if "index_q" in tensors:
        arguments.check_queries_and_keys("index_q", tensors["index_q"], "index_k", tensors["index_k"])
        index_heads = tensors["index_q"].shape[-2]
        if selecting not in (None, index_heads):
            raise ValueError(
                f"index_q has {index_heads} heads and the selection {selecting}; they must be the same"
            )
        selecting, source = index_heads, "index_q"
    return arguments.count_heads(tensors["q"], tensors["k"], tensors["v"], selecting, source, head_degree)


def _on_device(weight: float | Tensor, like: Tensor) -> Tensor:
    """A copy, so that the backward uses the weight as it was at this call."""
    return like.new_empty((), dtype=accumulator_dtype(like.dtype)).fill_(weight)
