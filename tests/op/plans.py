"""A sparse plan's order by its definition."""

import torch


def edge_segments(work, indices, cuts):
    """`[rows, heads, topk]`: each edge's segment, or the number of segments for an unused slot."""
    rows, heads, _ = indices.shape
    part = work.block_part[work.queries.selected_blocks(indices).cpu().clamp(min=0)]
    chunk = torch.arange(rows)[:, None, None] // cuts.chunk_rows
    segments = (part * heads + torch.arange(heads)[:, None]) * cuts.chunks + chunk
    return segments.masked_fill(indices.cpu() < 0, work.parts * heads * cuts.chunks)


def edge_bounds(work, indices, cuts):
    """The edges before each segment, and then all."""
    segments = work.parts * indices.shape[1] * cuts.chunks
    counts = edge_segments(work, indices, cuts).flatten().bincount(minlength=segments + 1)
    return [0, *counts[:-1].cumsum(0).tolist()]
