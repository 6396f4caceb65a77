"""The `Route` and `Tokens` of a sequence that one device holds whole."""

from collections.abc import Hashable
from functools import lru_cache

import torch
from torch import Tensor

from msa_dist.kernels.geometry import Documents, Placement, check_packing, current_queue
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.key_source import KeySource, LocalKeys
from msa_dist.parallel.peers import Arriving
from msa_dist.parallel.route import Route, work_of


class LocalRoute:
    head_degree = 1
    query_heads = slice(None)

    def __init__(self, queries: Placement, layer: LayerShape, indices: Tensor | None) -> None:
        self.keys: KeySource = LocalKeys(queries, layer.heads.kv)
        self.work = work_of(layer, queries, indices, self.keys)
        self.index_keys = queries

    def spread_queries(self, tensor: Tensor) -> Arriving:
        return Arriving(tensor)

    def collect_queries(self, tensor: Tensor) -> Tensor:
        return tensor

    spread_keys = collect_queries

    def gather_index_keys(self, index_k: Tensor) -> Arriving:
        return Arriving(index_k)

    def collect_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        return grad

    scatter_index_key_grads = collect_key_grads


class WholeSequence:
    """All tokens, in order, on one device."""

    distributed = False
    head_degree = 1

    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self.local_tokens = documents.tokens
        self._placements: dict[Hashable, Placement] = {}

    def placement(self, device: torch.device) -> Placement:
        key = current_queue(device)
        if key not in self._placements:
            self._placements[key] = self.documents.in_order(device)
        return self._placements[key]

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]:
        return index_k, self.placement(index_k.device)

    def route(self, layer: LayerShape, indices: Tensor | None, device: torch.device) -> Route:
        return LocalRoute(self.placement(device), layer, indices)


def whole_sequence(cu_seqlens: Tensor, block_size: int) -> WholeSequence:
    """The sequence of a packing. The latest are cached: their tables cost as much as short kernels."""
    bounds = check_packing(cu_seqlens, block_size)
    return _recent_sequence(tuple(bounds.tolist()), block_size, torch.is_inference_mode_enabled())


@lru_cache(maxsize=4)
def _recent_sequence(bounds: tuple[int, ...], block_size: int, inference_mode: bool) -> WholeSequence:
    return WholeSequence(Documents(bounds, block_size))
