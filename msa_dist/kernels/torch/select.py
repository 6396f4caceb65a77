import torch
from torch import Tensor

from msa_dist.kernels.backend import FP8_EXPONENT, FP8_MAX_SHIFT, SelectionRule, accumulator_dtype
from msa_dist.kernels.geometry import Placement
from msa_dist.kernels.neighbours import MAX_BLOCKS, NEIGHBOURS, is_scouted, scouts


def _round_to_fp8(tensor: Tensor, magnitudes: Tensor) -> Tensor:
    shifts = (FP8_EXPONENT - magnitudes.frexp().exponent).clamp(-FP8_MAX_SHIFT, FP8_MAX_SHIFT)
    scales = ((shifts + 127) << 23).view(torch.float32)[..., None]
    return (tensor * scales).to(torch.float8_e4m3fn).float() / scales


def _fp8_queries(index_q: Tensor) -> Tensor:
    return _round_to_fp8(index_q, index_q.abs().amax(-1).float())


def fp8_inputs(index_q: Tensor, packed_keys: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = packed_keys.abs().amax(-1).float()
    blocks = block.long()[:, None].expand_as(magnitudes)
    largest = torch.zeros_like(magnitudes).scatter_reduce_(0, blocks, magnitudes, "amax").gather(0, blocks)
    return _fp8_queries(index_q), _round_to_fp8(packed_keys, largest)


def _block_scores(index_q: Tensor, keys: Tensor, block_size: int) -> Tensor:
    """`[queries, heads, blocks]`, from keys `[key heads, tokens, dim]`."""
    queries, heads, dim = index_q.shape
    tile = index_q.to(keys.dtype).transpose(0, 1).reshape(len(keys), -1, dim)
    return (tile @ keys.mT).view(heads, queries, -1, block_size).amax(-1).transpose(0, 1)


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort(dim=-1).values


def _candidates(index_q: Tensor, keys: Tensor, block_size: int, rule: SelectionRule) -> Tensor:
    """`[queries, heads, candidates]` for one block of queries, ascending."""
    ahead = scouts(index_q, block_size)
    scores = _block_scores(_fp8_queries(ahead) if rule.fp8 else ahead, keys, block_size)
    upper_halves = (scores.float().view(torch.int32) & -MAX_BLOCKS).view(torch.float32)
    return _best(upper_halves, rule.candidates).repeat_interleave(NEIGHBOURS, dim=0)[: len(index_q)]


def select(
    index_q: Tensor, queries: Placement, index_k: Tensor, keys: Placement, rule: SelectionRule
) -> Tensor:
    """Scores one block of queries at a time, so the products' shapes and bits are the same on any layout."""
    documents, topk, local_blocks = queries.documents, rule.topk, rule.local_blocks
    size, scored, packed_keys = documents.block_size, index_q, index_k[keys.order]
    if rule.fp8:
        scored, packed_keys = fp8_inputs(index_q, packed_keys, keys.own_block[keys.order])
    packed_keys = packed_keys.to(accumulator_dtype(index_q.dtype)).transpose(0, 1).contiguous()

    slots = torch.arange(topk, dtype=torch.int32, device=index_q.device)
    own_place = (queries.own_block - queries.first_block).masked_fill(queries.own_block < 0, -1)
    # Right as it stands for every query that sees at most topk blocks.
    indices = torch.where(slots <= own_place[:, None], slots, -1)[:, None].repeat(1, index_q.shape[1], 1)

    choosing = queries.held[documents.block_place[queries.held] >= topk]
    columns = (queries.start, documents.block_length, documents.block_place, documents.block_start)
    table = torch.stack([*columns, is_scouted(documents, rule)], dim=1)
    for row, length, place, token, scouted in table[choosing].tolist():
        rows, first_token = slice(row, row + length), token - place * size
        first_local = place + 1 - local_blocks
        earlier = packed_keys[:, first_token : first_token + first_local * size]
        scores = _block_scores(scored[rows], earlier, size)
        if scouted:
            candidates = _candidates(index_q[rows], earlier, size, rule)
            best = candidates.gather(-1, _best(scores.gather(-1, candidates), topk - local_blocks))
        else:
            best = _best(scores, topk - local_blocks)
        indices[rows, :, : topk - local_blocks] = best
        indices[rows, :, topk - local_blocks :] = first_local + slots[:local_blocks]
    return indices
