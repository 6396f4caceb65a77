import torch
from torch import Tensor

from msa_dist.kernels.backend import accumulator_dtype
from msa_dist.kernels.fp8 import quantize_keys, quantize_queries
from msa_dist.kernels.geometry import Placement


def select(
    index_q: Tensor,
    queries: Placement,
    index_k: Tensor,
    keys: Placement,
    topk: int,
    local_blocks: int,
    fp8: bool,
) -> Tensor:
    """Scores one block of queries at a time, so the products' shapes and bits are the same on any layout."""
    documents = queries.documents
    dtype = accumulator_dtype(index_q.dtype)
    heads, key_heads = index_q.shape[1], index_k.shape[1]
    if fp8:
        index_q, (packed_keys, block_scales) = quantize_queries(index_q), quantize_keys(index_k, keys)
        packed_keys = packed_keys.to(dtype) * block_scales[keys.own_block[keys.order], :, None]
    else:
        packed_keys = index_k[keys.order].to(dtype)
    packed_keys = packed_keys.transpose(0, 1).contiguous()

    slots = torch.arange(topk, dtype=torch.int32, device=index_q.device)
    own_place = (queries.own_block - queries.first_block).masked_fill(queries.own_block < 0, -1)
    # Right as it stands for every query that sees at most topk blocks.
    indices = torch.where(slots <= own_place[:, None], slots, -1)[:, None].repeat(1, heads, 1)

    choosing = queries.held[documents.block_place[queries.held] >= topk]
    columns = (queries.start, documents.block_length, documents.block_place, documents.block_start)
    for row, length, place, token in torch.stack(columns, dim=1)[choosing].tolist():
        candidates = place + 1 - local_blocks
        first_token = token - place * documents.block_size
        earlier = packed_keys[:, first_token : first_token + candidates * documents.block_size]
        tile = index_q[row : row + length].to(dtype).transpose(0, 1).reshape(key_heads, -1, index_q.shape[2])
        scores = (tile @ earlier.mT).view(heads, length, candidates, -1).amax(-1).transpose(0, 1)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., : topk - local_blocks]
        indices[row : row + length, :, : topk - local_blocks] = best.sort(dim=-1).values
        indices[row : row + length, :, topk - local_blocks :] = candidates + slots[:local_blocks]
    return indices
