"""Holds a selection against the dense attention that it stands in for."""

import torch
import torch.nn.functional as F
from torch import Tensor

SCORES_AT_ONCE = 2**26  # 256 MiB in float32
RECALLS = ("block_recall", "score_recall", "mass")


def sample_queries(length: int, reach: int, count: int) -> Tensor:
    """At most `count` positions from `reach` on, since an earlier query's selection leaves nothing out.

    They are drawn at random: even steps could fall on the same place in every block.
    """
    return reach + torch.randperm(max(length - reach, 0), generator=torch.Generator().manual_seed(0))[:count]


def block_masses(
    q: Tensor, positions: Tensor, k: Tensor, block_size: int, scale: float | None = None
) -> Tensor:
    """`[queries, blocks]`: the attention probability of each block's tokens, averaged over the heads.

    `q` is `[queries, heads, dim]` at `positions`, and `k` the document's `[tokens, dim]` of their KV head.
    A layer's sinks are left out, as in the index loss, so the masses add up to 1.
    """
    scale = scale or q.shape[2] ** -0.5
    k, key_positions = k.float(), torch.arange(len(k), device=k.device)
    at_once = max(1, SCORES_AT_ONCE // (len(k) * q.shape[1]))
    masses = []
    for some, their_positions in zip(q.split(at_once), positions.split(at_once), strict=True):
        scores = (some.float() * scale) @ k.T
        scores.masked_fill_(key_positions > their_positions[:, None, None], -torch.inf)
        by_token = F.pad(scores.softmax(-1).mean(1), (0, -len(k) % block_size))
        masses.append(by_token.unflatten(1, (-1, block_size)).sum(-1))
    return torch.cat(masses)


def recalls(masses: Tensor, indices: Tensor) -> Tensor:
    """`[queries, RECALLS]`: how the blocks `indices`, with no -1, compare with as many blocks of most mass.

    Block recall is the share of those top blocks that were selected, and score recall the same with each top
    block weighted by its mass. The last column is the mass of all selected blocks.
    """
    # Stable, so that among blocks whose mass has underflowed to zero the visible ones come first.
    top_mass, top = (x[:, : indices.shape[1]] for x in masses.sort(dim=1, descending=True, stable=True))
    taken = (top[:, :, None] == indices[:, None, :]).any(2)
    score_recall = (top_mass * taken).sum(1) / top_mass.sum(1)
    return torch.stack([taken.float().mean(1), score_recall, masses.gather(1, indices.long()).sum(1)], dim=1)
