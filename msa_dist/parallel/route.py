"""What the op asks of a strategy."""

from typing import Protocol

import torch
from torch import Tensor

from msa_dist.kernels.backend import Work
from msa_dist.kernels.geometry import Documents, Placement
from msa_dist.parallel.cost import LayerShape
from msa_dist.parallel.key_source import KeySource
from msa_dist.parallel.peers import Arriving


def work_of(layer: LayerShape, queries: Placement, indices: Tensor | None, keys: KeySource) -> Work:
    return Work(queries, layer.heads, indices, keys.block_part, keys.parts, layer.window, layer.index_dim > 0)


class Route(Protocol):
    """Brings queries and keys together for one selection. Made once; every layer that shares it reuses it.

    `spread_*` turn this rank's shard into the rows and heads that its backend works on, and `collect_*`
    turn results back. They do nothing unless the strategy splits heads.
    """

    work: Work
    keys: KeySource
    head_degree: int
    query_heads: slice  # that this rank's backend works on
    index_keys: Placement  # of those that `gather_index_keys` brings

    def spread_queries(self, tensor: Tensor) -> Arriving: ...

    def collect_queries(self, tensor: Tensor) -> Tensor: ...

    def spread_keys(self, tensor: Tensor) -> Tensor: ...

    def collect_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        """`heads` are those of the keys before `spread_keys`, which may have repeated them."""

    def gather_index_keys(self, index_k: Tensor) -> Arriving:
        """The whole sequence's index keys, for the heads that this rank works on."""

    def scatter_index_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        """Sums the ranks' gradients of the gathered index keys into this rank's shard of `heads` heads."""


class Tokens(Protocol):
    """Which tokens of a packed sequence this process holds."""

    documents: Documents
    local_tokens: int
    distributed: bool
    head_degree: int

    def placement(self, device: torch.device) -> Placement: ...

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]: ...

    def route(self, layer: LayerShape, indices: Tensor | None, device: torch.device) -> Route: ...
