import torch
from torch import Tensor

from msa_dist.kernels.backend import FP8_EXPONENT, FP8_MAX_SHIFT, SelectionRule, accumulator_dtype
from msa_dist.kernels.geometry import Placement


def _round_to_fp8(tensor: Tensor, magnitudes: Tensor) -> Tensor:
    shifts = (FP8_EXPONENT - magnitudes.frexp().exponent).clamp(-FP8_MAX_SHIFT, FP8_MAX_SHIFT)
    scales = ((shifts + 127) << 23).view(torch.float32)[..., None]
    return (tensor * scales).to(torch.float8_e4m3fn).float() / scales


def fp8_inputs(index_q: Tensor, packed_keys: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = packed_keys.abs().amax(-1).float()
    blocks = block.long()[:, None].expand_as(magnitudes)
    largest = torch.zeros_like(magnitudes).scatter_reduce_(0, blocks, magnitudes, "amax").gather(0, blocks)
    return _round_to_fp8(index_q, index_q.abs().amax(-1).float()), _round_to_fp8(packed_keys, largest)


def select(
    index_q: Tensor, queries: Placement, index_k: Tensor, keys: Placement, rule: SelectionRule
) -> Tensor:
    """Scores one block of queries at a time, so the products' shapes and bits are the same on any layout."""
    documents, topk, local_blocks = queries.documents, rule.topk, rule.local_blocks
    dtype = accumulator_dtype(index_q.dtype)
    heads, key_heads = index_q.shape[1], index_k.shape[1]
    packed_keys = index_k[keys.order]
    if rule.fp8:
        index_q, packed_keys = fp8_inputs(index_q, packed_keys, keys.own_block[keys.order])
    packed_keys = packed_keys.to(dtype).transpose(0, 1).contiguous()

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
