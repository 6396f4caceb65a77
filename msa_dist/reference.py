"""The plain definition of MSA: one document at a time, every score in memory, autograd for gradients.

It shares no code with the op, so that tests can hold the op against it. Tensors are
`[tokens, heads, dim]`, and the arithmetic is done in their own dtype.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def _documents(cu_seqlens: Sequence[int] | Tensor | None, tokens: int) -> list[slice]:
    bounds = [0, tokens] if cu_seqlens is None else [int(bound) for bound in cu_seqlens]
    return [slice(start, end) for start, end in pairwise(bounds) if end > start]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    return torch.einsum("ihd,jhd->ihj", queries, keys)


def reference_select(
    index_q: Tensor,
    index_k: Tensor,
    *,
    topk: int,
    block_size: int,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    local_blocks: int = 1,
) -> Tensor:
    """Returns int32 `[tokens, index_heads, topk]`: blocks of the document, ascending, then -1."""
    dtype = torch.promote_types(index_q.dtype, torch.float32)
    indices = torch.full((*index_q.shape[:2], topk), -1, dtype=torch.int32, device=index_q.device)
    for document in _documents(cu_seqlens, len(index_q)):
        scores = _scores(index_q[document].to(dtype), index_k[document].to(dtype))
        scores = torch.stack([block.amax(-1) for block in scores.split(block_size, dim=-1)], dim=-1)
        own = torch.arange(len(scores), device=scores.device)[:, None, None] // block_size
        blocks = torch.arange(scores.shape[-1], device=scores.device)
        scores = scores.masked_fill(blocks > own - local_blocks, torch.inf).masked_fill(
            blocks > own, -torch.inf
        )
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :topk].sort(dim=-1).values
        indices[document, :, : best.shape[-1]] = best.masked_fill(best > own, -1).int()
    return indices


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    *,
    topk: int = 16,
    block_size: int = 128,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    indices: Tensor | None = None,
    dense: bool = False,
    softmax_scale: float | None = None,
    index_scale: float | None = None,
    mean: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and the index loss: with `mean=False`, its term for each token and index head."""
    if indices is None and not dense:
        indices = reference_select(index_q, index_k, topk=topk, block_size=block_size, cu_seqlens=cu_seqlens)
    index_heads = index_q.shape[1]
    group = q.shape[1] // index_heads
    outputs, losses = [], []
    for document in _documents(cu_seqlens, len(q)):
        positions = torch.arange(document.stop - document.start, device=q.device)
        visible = (positions[None, :] <= positions[:, None])[:, None, :].expand(-1, index_heads, -1)
        if indices is not None:
            visible = visible & (indices[document, :, :, None] == positions // block_size).any(dim=2)

        scores = _scores(q[document], k[document]) * (softmax_scale or q.shape[-1] ** -0.5)
        probabilities = scores.masked_fill(~visible.repeat_interleave(group, dim=1), -torch.inf).softmax(-1)
        values = v[document].repeat_interleave(q.shape[1] // v.shape[1], dim=1)
        outputs.append(torch.einsum("ihj,jhd->ihd", probabilities, values))

        teacher = probabilities.detach().unflatten(1, (index_heads, group)).mean(dim=2)
        scores = _scores(index_q[document], index_k[document]) * (index_scale or index_q.shape[-1] ** -0.5)
        log_student = scores.masked_fill(~visible, -torch.inf).log_softmax(-1).masked_fill(~visible, 0)
        losses.append((torch.xlogy(teacher, teacher) - teacher * log_student).sum(-1))
    terms = torch.cat(losses).to(torch.promote_types(q.dtype, torch.float32))
    return torch.cat(outputs), terms.mean() if mean else terms
