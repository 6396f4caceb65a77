"""The baseline that an indexer has to beat: as many blocks, chosen by position alone."""

import torch
from torch import Tensor


def window_indices(positions: Tensor, index_heads: int, topk: int, block_size: int) -> Tensor:
    """`[tokens, index_heads, topk]`: block 0, which holds the attention sink, and the most recent blocks.

    With a `topk` of 1 there is room only for the token's own block.
    """
    recent = positions[:, None] // block_size - torch.arange(topk, device=positions.device)
    if topk > 1:
        recent[:, -1].clamp_(max=0)
    return recent.clamp_(min=-1).int()[:, None].expand(-1, index_heads, -1)
