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


def _block_scores(queries: Tensor, keys: Tensor, block_size: int) -> Tensor:
    return torch.stack([block.amax(-1) for block in _scores(queries, keys).split(block_size, dim=-1)], dim=-1)


def _scouts(queries: Tensor, block_size: int, run: int = 8) -> Tensor:
    """For each token, the mean of the `run` queries in its block that end at the first of its own run."""
    firsts = (token - token % run for token in range(len(queries)))
    spans = (queries[max(first - run + 1, first - first % block_size) : first + 1] for first in firsts)
    return torch.stack([span.double().mean(0) for span in spans]).to(queries.dtype)


def reference_select(
    index_q: Tensor,
    index_k: Tensor,
    *,
    topk: int,
    block_size: int,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    local_blocks: int = 1,
    candidates: int = 0,
) -> Tensor:
    """Returns int32 `[tokens, index_heads, topk]`: blocks of the document, ascending, then -1."""
    dtype = torch.promote_types(index_q.dtype, torch.float32)
    indices = torch.full((*index_q.shape[:2], topk), -1, dtype=torch.int32, device=index_q.device)
    for document in _documents(cu_seqlens, len(index_q)):
        keys = index_k[document].to(dtype)
        scores = _block_scores(index_q[document].to(dtype), keys, block_size)
        own = torch.arange(len(scores), device=scores.device)[:, None, None] // block_size
        blocks = torch.arange(scores.shape[-1], device=scores.device)
        if candidates:
            ahead = _block_scores(_scouts(index_q[document], block_size).to(dtype), keys, block_size)
            ahead = (ahead.float().view(torch.int32) >> 16 << 16).view(torch.float32)  # bfloat16's digits
            ahead = ahead.masked_fill(blocks > own - local_blocks, -torch.inf)
            ranks = ahead.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
            scores = scores.masked_fill(ranks >= candidates, -torch.inf)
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
    window: int | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    index_scale: float | None = None,
    mean: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and the index loss: with `mean=False`, its term for each token and index head."""
    if indices is None and not dense and window is None:
        indices = reference_select(index_q, index_k, topk=topk, block_size=block_size, cu_seqlens=cu_seqlens)
    index_heads = index_q.shape[1]
    group = q.shape[1] // index_heads
    outputs, losses = [], []
    for document in _documents(cu_seqlens, len(q)):
        positions = torch.arange(document.stop - document.start, device=q.device)
        visible = (positions[None, :] <= positions[:, None])[:, None, :].expand(-1, index_heads, -1)
        if window is not None:
            visible = visible & (positions[None, :] > positions[:, None] - window)[:, None, :]
        if indices is not None:
            visible = visible & (indices[document, :, :, None] == positions // block_size).any(dim=2)

        scores = _scores(q[document], k[document]) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = scores.masked_fill(~visible.repeat_interleave(group, dim=1), -torch.inf)
        weights = probabilities = scores.softmax(-1)
        if sinks is not None:
            extra = sinks.to(scores.dtype)[:, None].expand(len(scores), -1, 1)
            weights = torch.cat([scores, extra], dim=-1).softmax(-1)[..., :-1]
        values = v[document].repeat_interleave(q.shape[1] // v.shape[1], dim=1)
        outputs.append(torch.einsum("ihj,jhd->ihd", weights, values))

        teacher = probabilities.detach().unflatten(1, (index_heads, group)).mean(dim=2)
        scores = _scores(index_q[document], index_k[document]) * (index_scale or index_q.shape[-1] ** -0.5)
        log_student = scores.masked_fill(~visible, -torch.inf).log_softmax(-1).masked_fill(~visible, 0)
        losses.append((torch.xlogy(teacher, teacher) - teacher * log_student).sum(-1))
    terms = torch.cat(losses).to(torch.promote_types(q.dtype, torch.float32))
    return torch.cat(outputs), terms.mean() if mean else terms
