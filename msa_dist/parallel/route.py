"""What the op asks of a strategy, and the answer on one device."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads, KeyGrads, Keys, Work
from msa_dist.kernels.geometry import Documents, Placement


class Route(Protocol):
    """Brings queries and keys together for one selection. Made once; every layer that shares it reuses it.

    `spread_*` turn this rank's shard into the rows and heads that its backend works on, and `collect_*`
    turn results back. They do nothing unless the strategy splits heads.
    """

    work: Work

    def spread_queries(self, tensor: Tensor) -> Tensor: ...

    def collect_queries(self, tensor: Tensor) -> Tensor: ...

    def spread_keys(self, tensor: Tensor) -> Tensor: ...

    def collect_key_grads(self, grad: Tensor) -> Tensor: ...

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]:
        """The whole sequence's index keys, for the heads that this rank works on."""

    def scatter_index_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        """Sums the ranks' gradients of the gathered index keys into this rank's shard of `heads` heads."""

    def stream(self, k: Tensor, v: Tensor, grads: tuple[Tensor, Tensor] | None = None) -> Iterator[Keys]:
        """Yields every block that `work` reads. Once exhausted, it has added all ranks' dK and dV to `grads`."""


class Tokens(Protocol):
    """Which tokens of a packed sequence this process holds."""

    documents: Documents
    local_tokens: int
    distributed: bool

    def placement(self, device: torch.device) -> Placement: ...

    def agree(self, call: Mapping[str, object]) -> None:
        """Raises on every rank unless all describe the same call."""

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]: ...

    def route(self, heads: Heads, indices: Tensor | None, device: torch.device) -> Route: ...


class LocalRoute:
    def __init__(self, queries: Placement, heads: Heads, indices: Tensor | None) -> None:
        self.work = Work(queries, heads, indices, torch.zeros_like(queries.start), parts=1)
        self._start = queries.start_per_head(heads.kv)

    def spread_queries(self, tensor: Tensor) -> Tensor:
        return tensor

    collect_queries = spread_keys = collect_key_grads = spread_queries

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]:
        return index_k, self.work.queries

    def scatter_index_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        return grad

    def stream(self, k: Tensor, v: Tensor, grads: tuple[Tensor, Tensor] | None = None) -> Iterator[Keys]:
        key_grads = None if grads is None else KeyGrads(*grads, self._start)
        yield Keys(k, v, self._start, part=0, kv_heads=range(k.shape[1]), grads=key_grads)


class WholeSequence:
    """All tokens, in order, on one device."""

    distributed = False

    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self.local_tokens = documents.tokens
        self._placements: dict[torch.device, Placement] = {}

    def placement(self, device: torch.device) -> Placement:
        if device not in self._placements:
            self._placements[device] = self.documents.in_order(device)
        return self._placements[device]

    def agree(self, call: Mapping[str, object]) -> None:
        pass

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]:
        return index_k, self.placement(index_k.device)

    def route(self, heads: Heads, indices: Tensor | None, device: torch.device) -> Route:
        return LocalRoute(self.placement(device), heads, indices)
