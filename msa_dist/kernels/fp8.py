"""Index queries and keys in e4m3, for selection only.

Each query has its own scale, which cannot change its ranking of blocks. Each block of keys has one, applied
to the block's best score. Neither depends on what else a rank holds, so every layout selects the same.
"""

import torch
from torch import Tensor

from msa_dist.kernels.geometry import Placement

# The largest magnitude lands in [128, 256), below e4m3's 448.
_TARGET_EXPONENT = 8


def _magnitudes(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, torch.inf, dim=-1).float()


def _scales(magnitudes: Tensor) -> Tensor:
    """Powers of two, so that scaling itself rounds nothing."""
    exponents = (_TARGET_EXPONENT - magnitudes.frexp().exponent).clamp(-100, 100)
    return ((exponents + 127) << 23).view(torch.float32)


def quantize_queries(index_q: Tensor) -> Tensor:
    return (index_q * _scales(_magnitudes(index_q))[..., None]).to(torch.float8_e4m3fn)


def quantize_keys(index_k: Tensor, keys: Placement) -> tuple[Tensor, Tensor]:
    """Returns the keys in packed order, and `[blocks, heads]` factors that undo their scales."""
    index_k, block = index_k[keys.order], keys.own_block[keys.order].long()
    magnitudes = _magnitudes(index_k)
    largest = magnitudes.new_zeros(keys.documents.blocks, index_k.shape[1])
    scales = _scales(largest.scatter_reduce_(0, block[:, None].expand_as(magnitudes), magnitudes, "amax"))
    return (index_k * scales[block, :, None]).to(torch.float8_e4m3fn), 1 / scales
