"""Selection and attention for new tokens against a cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.kernels.backend import CachedTokens, SelectionRule, accumulator_dtype
from msa_dist.kernels.torch.select import fp8_inputs

_NUMBERS_AT_ONCE = 2**26


def _read(cache: Tensor, positions: Tensor, tokens: CachedTokens) -> Tensor:
    """`[batch, n, heads, keys, dim]` at the positions `[batch, n, heads, keys]`."""
    rows = torch.arange(len(cache), device=cache.device)[:, None, None, None]
    heads = torch.arange(positions.shape[2], device=cache.device) // (positions.shape[2] // cache.shape[2])
    return cache[rows, positions if tokens.slots is None else tokens.slots[rows, positions], heads[:, None]]


@torch.no_grad()
def decode_select(index_q: Tensor, index_k: Tensor, tokens: CachedTokens, rule: SelectionRule) -> Tensor:
    (batch, length, key_heads, _), size = index_k.shape, tokens.block_size
    blocks = torch.arange(length // size, device=index_q.device)  # only complete ones compete
    held = len(blocks) * size
    if tokens.slots is not None:
        index_k = index_k[torch.arange(batch, device=index_k.device)[:, None], tokens.slots]
    keys = index_k[:, :held].to(index_q.dtype)
    if rule.fp8:
        block = torch.arange(batch * held, device=keys.device) // size
        index_q, rounded = fp8_inputs(index_q, keys.flatten(0, 1), block)
        keys = rounded.view(keys.shape)
    dtype = accumulator_dtype(index_q.dtype)
    grouped, keys = index_q.unflatten(2, (key_heads, -1)).to(dtype), keys.to(dtype)

    ages = torch.arange(rule.local_blocks, device=keys.device)
    indices = []
    for run, some in tokens.in_runs(_NUMBERS_AT_ONCE // (batch * index_q.shape[2] * length)):
        with torch.autocast(keys.device.type, enabled=False):
            scores = torch.einsum("bqgrd,bkgd->bqgrk", grouped[:, run], keys).flatten(2, 3)
        own = some.positions[:, :, None, None] // size
        last = own - rule.local_blocks
        scores = scores.unflatten(-1, (len(blocks), size)).amax(-1).masked_fill(blocks > last, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., : rule.topk - rule.local_blocks]
        chosen = torch.cat([best.masked_fill(best > last, -1), (own - ages).expand(*best.shape[:3], -1)], -1)
        chosen = chosen.masked_fill(chosen < 0, length).sort(dim=-1).values
        indices.append(chosen.masked_fill(chosen == length, -1).int())
    return F.pad(torch.cat(indices, dim=1), (0, rule.topk - indices[0].shape[-1]), value=-1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """`q` is `[batch, groups, tokens * heads in a group, dim]`."""
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale)
    if sinks is None:
        return out
    dtype, sinks = accumulator_dtype(q.dtype), sinks.reshape(q.shape[1], -1)
    with torch.autocast(q.device.type, enabled=False):
        lse = (scale * q.to(dtype) @ k.to(dtype).mT).masked_fill(~visible, -torch.inf).logsumexp(-1)
    left_to_tokens = (lse - sinks.tile(q.shape[2] // sinks.shape[1])).sigmoid()
    return (out * left_to_tokens[..., None]).to(out.dtype)


def _attend_to_all(
    q: Tensor, k: Tensor, v: Tensor, tokens: CachedTokens, scale: float, sinks: Tensor | None
) -> Tensor:
    # Padding sees one key, since some of SDPA's kernels give NaN for a query that sees none.
    visible = torch.arange(k.shape[1], device=q.device) <= tokens.positions[:, None, :, None].clamp(min=0)
    if tokens.slots is not None:
        visible = visible.scatter(-1, tokens.slots[:, None, None].long().expand_as(visible), visible)
    # A group's heads go as further queries, since with a mask `enable_gqa` can copy the cache for each head.
    group = q.shape[2] // k.shape[2]
    grouped = q.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
    k, v = (x.transpose(1, 2).to(q.dtype) for x in (k, v))
    out = _attend(grouped, k, v, visible.repeat_interleave(group, dim=2), scale, sinks)
    return out.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)


def _attend_to_blocks(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, tokens: CachedTokens, scale: float, sinks: Tensor | None
) -> Tensor:
    size, own = tokens.block_size, tokens.positions[:, :, None, None]
    positions = (indices[..., None] * size + torch.arange(size, device=q.device)).flatten(3)
    visible = (positions >= 0) & (positions <= own)
    positions = positions.where(visible, own.clamp(min=0))
    visible |= own < 0  # as above
    k, v = (_read(x, positions, tokens).to(q.dtype).flatten(0, 1) for x in (k, v))
    grouped = q.unflatten(2, (indices.shape[2], -1)).flatten(0, 1)
    out = _attend(grouped, k, v, visible.flatten(0, 1)[:, :, None], scale, sinks)
    return out.reshape(q.shape)


def decode_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    tokens: CachedTokens,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    batch, _, heads, dim = q.shape
    if indices is None:
        numbers = batch * heads * k.shape[1]
    else:
        numbers = indices[:, 0].numel() * tokens.block_size * dim
    outputs = [
        _attend_to_all(q[:, run], k, v, some, scale, sinks)
        if indices is None
        else _attend_to_blocks(q[:, run], k, v, indices[:, run], some, scale, sinks)
        for run, some in tokens.in_runs(_NUMBERS_AT_ONCE // numbers)
    ]
    return torch.cat(outputs, dim=1).masked_fill(tokens.positions[:, :, None, None] < 0, 0)
