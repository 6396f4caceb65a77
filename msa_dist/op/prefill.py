"""The op for chunks of prompts against a cache, on the training kernels."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import CachedTokens, Heads, Keys, SelectionRule, Work
from msa_dist.kernels.geometry import Documents, Placement, concatenated_ranges, exclusive_cumsum, upload
from msa_dist.op import arguments


class Chunks:
    """The last `new` tokens of some documents, packed. The keys may lie wherever a `Placement` says.

    The queries hold each document's last blocks, as a rank under context parallelism does. Zeros stand for
    the cached start of the first one.
    """

    def __init__(
        self, lengths: Sequence[int], new: Sequence[int], block_size: int, backend: str, device: torch.device
    ) -> None:
        self._kernels = load_backend(backend, device)
        self.documents = documents = Documents([0, *accumulate(lengths)], block_size)
        counts = torch.tensor(new, device="cpu")
        cached = documents.lengths - counts
        is_held = documents.block_place >= (cached // block_size)[documents.block_document]
        starts = exclusive_cumsum(documents.block_length * is_held).where(is_held, -1)
        ends = (cached % block_size + counts).cumsum(0)
        self._queries = Placement(documents, starts, int(ends[-1]), device)
        self._rows = upload(concatenated_ranges(ends - counts, counts, sum(new)), device).long()

    def _whole_blocks(self, name: str, new: Tensor) -> Tensor:
        self._kernels.check(name, new)
        if len(new) == self._queries.rows:
            return new
        return new.new_zeros(self._queries.rows, *new.shape[1:]).index_copy_(0, self._rows, new)

    def select(self, index_q: Tensor, index_k: Tensor, keys: Placement, rule: SelectionRule) -> Tensor:
        with torch.autocast(index_q.device.type, enabled=False):
            return self._kernels.select(
                self._whole_blocks("index_q", index_q), self._queries, index_k, keys, rule
            )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, keys: Placement, indices: Tensor | None, scale: float
    ) -> Tensor:
        """`indices` are what `select` returned, or None for all blocks."""
        heads = Heads(q.shape[1], k.shape[1], k.shape[1] if indices is None else indices.shape[1])
        work = Work(self._queries, heads, indices, torch.zeros_like(keys.start), 1, has_index_loss=False)
        stream = [Keys(k, v, keys.start_per_head(heads.kv), 0, range(heads.kv))]
        with torch.autocast(q.device.type, enabled=False):
            out, _ = self._kernels.forward(
                self._kernels.plan(work), self._whole_blocks("q", q), stream, scale
            )
        return out if len(out) == len(q) else out[self._rows]


class PrefillStep:
    """As `DecodingStep`, for a chunk of a prompt in rows that are padded only at the left."""

    def __init__(self, tokens: CachedTokens, lengths: list[int], backend: str) -> None:
        """`lengths` are the rows' real tokens, the new ones included."""
        device, new = tokens.positions.device, tokens.positions.shape[1]
        chunks = (Chunks([x], [min(new, x)], tokens.block_size, backend, device) for x in lengths)
        self._rows = [(chunk, chunk.documents.in_order(device)) for chunk in chunks]

    def _each_row(self, name: str, new: Tensor, *cached: Tensor) -> Iterator[tuple[Any, ...]]:
        """Its chunk, the placement of its keys, its real queries and its cached tensors."""
        new = arguments.autocast(name, new)
        for row, (chunk, keys) in enumerate(self._rows):
            yield chunk, keys, *(x[row, -keys.rows :].to(new.dtype) for x in (new, *cached))

    def select(self, index_q: Tensor, index_k: Tensor, rule: SelectionRule) -> list[Tensor]:
        rows = self._each_row("index_q", index_q, index_k)
        return [chunk.select(q, k, keys, rule) for chunk, keys, q, k in rows]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, indices: list[Tensor] | None, softmax_scale: float | None
    ) -> Tensor:
        scale = arguments.resolve_scale("softmax_scale", softmax_scale, q.shape[-1])
        outputs = (
            chunk.attend(*own, keys, None if indices is None else indices[row], scale)
            for row, (chunk, keys, *own) in enumerate(self._each_row("q", q, k, v))
        )
        return torch.stack([F.pad(out, (0, 0, 0, 0, q.shape[1] - len(out), 0)) for out in outputs])
