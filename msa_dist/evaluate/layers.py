"""Watches a sparse forward pass: each layer's KL and recalls, and what its indexer selects."""

from typing import Any

import torch
from torch import Tensor

from msa_dist.evaluate.recall import RECALLS, block_masses, recalls, sample_queries
from msa_dist.evaluate.runner import summed, window_indices
from msa_dist.models.conversion import conversion_of
from msa_dist.nn import LayerTrace
from msa_dist.parallel import ContextParallel, Layout

MAP_CELLS = 128  # along each side of a selection map, at most


class LayerProbe:
    """An observer for a model's calls on one document each, with `index_loss=True`.

    It samples `queries` of each.
    """

    def __init__(self, model: Any, queries: int, device: torch.device) -> None:
        self._settings, self._queries = conversion_of(model).settings, queries
        self._scales = {x.number: x.scale for x in conversion_of(model).anatomy.layers}
        layers = len(self._settings.pattern)
        like: dict[str, Any] = {"dtype": torch.float64, "device": device}
        self._kl = torch.zeros(layers, 2, **like)  # summed over the tokens, and their number
        self._recalls = torch.zeros(layers, 2 * len(RECALLS) + 1, **like)  # own, the window's, their number
        self.maps: dict[int, Tensor] = {}  # of the first document, by F layer

    def __call__(self, trace: LayerTrace) -> None:
        layout, settings = trace.call.layout, self._settings
        if trace.selection is None:
            return
        assert layout is not None
        assert trace.kl is not None
        indices = trace.selection.indices
        positions = layout.positions.masked_fill(~layout.mask, -1).to(indices.device)
        self._kl[trace.layer, 0] += trace.kl * layout.total_tokens
        self._kl[trace.layer, 1] += layout.mask.sum().item()
        if settings.pattern[trace.layer] == "F" and trace.layer not in self.maps:
            self.maps[trace.layer] = self._map(indices, positions, layout)

        sampled = sample_queries(layout.total_tokens, settings.topk * settings.block_size, self._queries)
        rows = torch.isin(positions, sampled.to(indices.device)).nonzero().flatten()
        heads, kv_heads = indices.shape[1], trace.k.shape[1]
        q = trace.q[rows].unflatten(1, (heads, -1))
        window = window_indices(positions[rows], heads, settings.topk, settings.block_size)
        for head in range(heads):
            k = layout.unshard(trace.k[:, head * kv_heads // heads])
            masses = block_masses(
                q[:, head], positions[rows], k, settings.block_size, self._scales[trace.layer]
            )
            found = recalls(masses, indices[rows, head]), recalls(masses, window[:, head])
            self._recalls[trace.layer] += torch.cat([*found, masses.new_ones(len(rows), 1)], dim=1).sum(0)

    def _map(self, indices: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """`[cells, cells]`: for a range of queries, the share of a range of blocks that they selected."""
        block_size, device, length = self._settings.block_size, indices.device, layout.total_tokens
        blocks = -(-length // block_size)
        width = -(-blocks // MAP_CELLS)
        cells = -(-blocks // width)
        cell = (positions // (block_size * width) * cells)[:, None, None] + indices // width
        counts = cell[(indices >= 0) & (positions >= 0)[:, None, None]].bincount(minlength=cells * cells)
        queries = (torch.arange(length, device=device) // (block_size * width)).bincount()
        keys = (torch.arange(blocks, device=device) // width).bincount()
        possible = queries.outer(keys) * indices.shape[1]
        return (summed(counts, layout.cp).view(cells, cells) / possible).cpu()

    def results(self, ranks: ContextParallel) -> list[dict[str, Any]]:
        """A row for each sparse layer, with means over the documents seen. All `ranks` call it."""
        kl, sums = (summed(x.clone(), ranks).cpu() for x in (self._kl, self._recalls))
        means = torch.cat([kl[:, :1] / kl[:, 1:], sums[:, :-1] / sums[:, -1:]], dim=1).tolist()
        names = ("kl", *RECALLS, *(f"window_{name}" for name in RECALLS))
        return [
            {"layer": layer, "role": role, **dict(zip(names, means[layer], strict=True))}
            for layer, role in enumerate(self._settings.pattern)
            if role != "D"
        ]
