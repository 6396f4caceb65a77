"""Index queries and keys whose selection has the statistics of a trained indexer's, at any length.

`MEASURED` is from SmolLM2-135M after sparse training at 32,768 tokens: top 16 of blocks of 128, the later
half of three source files, and the mean of 30 layers.
"""

import torch
from torch import Tensor

MEASURED = {"union of 8": 30.0, "union of 32": 45.7, "shared in 8": 0.87, "shared in 32": 0.79}
_TOPIC_TOKENS, _DRIFT_TOKENS = 4096, 32
_DRIFT, _JITTER = 0.87, 0.61
_CROWDING = 0.8  # fitted from 32,768 tokens to 1,048,576


def _wandering(noise: Tensor, tokens: int) -> Tensor:
    """Unit variance, and a correlation that falls to nothing over this many tokens."""
    sums = noise.cumsum(0)
    return (sums[tokens:] - sums[:-tokens]) / tokens**0.5


def trained_index(
    tokens: int, heads: int, dim: int, block_size: int, topk: int, device: str
) -> tuple[Tensor, Tensor]:
    """A block's keys lie around its topic. Queries have a lasting taste, a topic, a drift and a jitter."""

    def noise(rows: int, count: int = heads) -> Tensor:
        return torch.randn(rows, count, dim, device=device)

    # Among more blocks the best lie closer together, so that less noise changes as many of them.
    visible = torch.arange(tokens, device=device) / (block_size * topk)
    spacing = visible.clamp(min=4).log()[:, None, None] ** -_CROWDING
    lasting = (noise(1) + _wandering(noise(tokens + _TOPIC_TOKENS), _TOPIC_TOKENS)) / 2**0.5
    passing = _DRIFT * _wandering(noise(tokens + _DRIFT_TOKENS), _DRIFT_TOKENS) + _JITTER * noise(tokens)
    topics = noise(-(-tokens // block_size), 1).repeat_interleave(block_size, dim=0)[:tokens]
    return lasting + spacing * passing, topics + 0.25 * noise(tokens, 1)


def statistics(indices: Tensor) -> dict[str, float]:
    """Of runs of 8 and 32 queries in `[tokens, heads, topk]`: the blocks that any of them takes, and the
    share of their edges that goes to blocks which three eighths of them take."""
    found = {}
    for queries in (8, 32):
        runs = indices.unflatten(0, (-1, queries)).transpose(1, 2).flatten(2).sort().values.contiguous()
        takers = torch.searchsorted(runs, runs, right=True) - torch.searchsorted(runs, runs)
        found[f"union of {queries}"] = (1 / takers).sum(-1).mean().item()
        found[f"shared in {queries}"] = (takers >= 3 * queries // 8).float().mean().item()
    return found
