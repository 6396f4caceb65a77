"""Runs a step's chunks of prompts on our training kernels, which read vLLM's pages in place.

vLLM's own kernel reads a block anew for each query. That suits MiniMax-M3's 16 heads to a KV head, not 4.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from msa_dist.integrations.vllm.servable import PAGE, request_groups
from msa_dist.kernels.backend import SelectionRule
from msa_dist.kernels.geometry import Placement
from msa_dist.op.prefill import Chunks


def as_rows(cache: Tensor) -> tuple[Tensor, int]:
    """A `[pages, PAGE, heads, dim]` cache as `[rows, heads, dim]`, and the rows from one page to the next."""
    step, rest = divmod(cache.stride(0), cache.stride(1))
    if rest:
        raise ValueError("msa_dist cannot read this KV cache layout: leave VLLM_KV_CACHE_LAYOUT out")
    return cache.as_strided(((len(cache) - 1) * step + PAGE, *cache.shape[2:]), cache.stride()[1:]), step


class Prompts:
    """What the layers of one step share: the requests in groups, their pages, and the last selection."""

    def __init__(self, bounds: list[int], lengths: list[int], limits: tuple[int, int], device: Any) -> None:
        """`bounds` are those of the requests' new tokens, and `limits` as `request_groups` takes them."""
        new = [end - start for start, end in pairwise(bounds)]
        # Triton's, since vLLM pins CuTe DSL to releases of its own choice.
        self._groups = [
            (
                own,
                slice(bounds[own.start], bounds[own.stop]),
                Chunks(lengths[own], new[own], PAGE, "triton", device),
            )
            for own in request_groups(lengths, new, *limits)
        ]
        self._placements: dict[tuple[int, int], list[Placement]] = {}
        self._indices: list[Tensor] = []

    def _placed(self, table: Tensor, cache: Tensor) -> Iterator[tuple[slice, Chunks, Tensor, Placement]]:
        """Each group's tokens and chunks, the cache's rows, and where the group's blocks lie in them."""
        rows, step = as_rows(cache)
        if (key := (table.data_ptr(), step)) not in self._placements:
            starts, self._placements[key] = table.cpu().long() * step, []
            for own, _, chunks in self._groups:
                blocks = chunks.documents
                start = starts[own][blocks.block_document, blocks.block_place]
                self._placements[key].append(Placement(blocks, start, len(rows), rows.device))
        for (_, tokens, chunks), keys in zip(self._groups, self._placements[key], strict=True):
            yield tokens, chunks, rows, keys

    def select(self, index_q: Tensor, cache: Tensor, table: Tensor, rule: SelectionRule) -> None:
        """`table` has each request's pages."""
        self._indices = [
            chunks.select(index_q[tokens], index_k, keys, rule)
            for tokens, chunks, index_k, keys in self._placed(table, cache)
        ]

    def attend(self, q: Tensor, cache: Tensor, table: Tensor, scale: float, out: Tensor) -> None:
        for (tokens, chunks, rows, keys), indices in zip(
            self._placed(table, cache), self._indices, strict=True
        ):
            k, v = torch.chunk(rows, 2, 2)
            out[tokens] = chunks.attend(q[tokens], k, v, keys, indices, scale)
