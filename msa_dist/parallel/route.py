"""Brings queries and keys together: on a grid of ranks, heads move along one axis, keys along the other."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads, Work
from msa_dist.kernels.geometry import Documents, Placement, check_packing
from msa_dist.parallel.allgather import AllGather
from msa_dist.parallel.cost import LayerShape, Split
from msa_dist.parallel.halo import Halo
from msa_dist.parallel.key_source import KeySource
from msa_dist.parallel.peers import ALONE, Arriving, Peers
from msa_dist.parallel.ring import Ring
from msa_dist.parallel.ring_plan import RingPlan
from msa_dist.parallel.shards import Shards


class Route:
    """The transfers of one selection. Made once; every layer that shares it reuses it.

    `spread_*` turn this rank's shard into the rows and heads that its backend works on, and `collect_*`
    turn results back. They do nothing unless the strategy splits heads. On one device nothing moves at all.
    """

    def __init__(
        self,
        peers: Peers,
        split: Split,
        node_size: int,
        shards: Shards,
        layer: LayerShape,
        indices: Tensor | None,
        device: torch.device,
    ) -> None:
        self._peers, self.head_degree = peers, split.head_degree
        self.index_keys = shards.gathered(device)  # where `gather_index_keys` puts them
        self._head_peers, self._key_peers = peers.split(split.head_degree)
        key_peers, merged = self._key_peers, shards.merged(split.head_degree)
        repeated = layer.heads._replace(kv=layer.heads.kv * self._copies(layer.heads.kv))
        heads = Heads(*(count // split.head_degree for count in repeated))
        first_head = self._head_peers.rank * heads.query
        self.query_heads = slice(first_head, first_head + heads.query)  # that this rank's backend works on
        queries = merged.local(key_peers.rank, device)
        indices = None if indices is None else self.spread_queries(indices).wait()

        if key_peers.size == 1:
            keys = KeySource(queries, heads.kv)
        elif layer.window is not None:
            keys = Halo(key_peers, merged, queries, heads.kv, layer.window)
        elif split.strategy == "ring":
            plan = RingPlan(key_peers, split.key_peers_per_node(node_size), merged, queries, heads, indices)
            keys = Ring(key_peers, plan, queries, heads.kv)
        else:
            keys = AllGather(key_peers, self.index_keys, heads.kv)
        self.keys = keys
        self.work = Work(
            queries, heads, indices, keys.block_part, keys.parts, layer.window, layer.index_dim > 0
        )

    def _copies(self, heads: int) -> int:
        """How often each key head is repeated, so that the ranks can take equal shares."""
        return math.lcm(heads, self._head_peers.size) // heads

    def _trade(self, pieces: Tensor) -> Arriving:
        pieces = pieces.contiguous()
        received = torch.empty_like(pieces)
        return Arriving(received, self._head_peers.all_to_all(received, pieces))

    def spread_queries(self, tensor: Tensor) -> Arriving:
        if self.head_degree == 1:
            return Arriving(tensor)
        received, transfer = self._trade(tensor.unflatten(1, (self.head_degree, -1)).transpose(0, 1))
        return Arriving(received.flatten(0, 1), transfer)

    def collect_queries(self, tensor: Tensor) -> Tensor:
        if self.head_degree == 1:
            return tensor
        return torch.cat(self._trade(tensor.unflatten(0, (self.head_degree, -1))).wait().unbind(), dim=1)

    def spread_keys(self, tensor: Tensor) -> Tensor:
        copies = self._copies(tensor.shape[1])
        return self.spread_queries(tensor if copies == 1 else tensor.repeat_interleave(copies, dim=1)).wait()

    def collect_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        """`heads` are those of the keys before `spread_keys`, which may have repeated them."""
        grad = self.collect_queries(grad)
        return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)

    def gather_index_keys(self, index_k: Tensor) -> Arriving:
        """The whole sequence's index keys, for the heads that this rank works on."""
        # All ranks need a lone head, and the whole group's collective moves it best. Rows end up the same.
        if index_k.shape[1] == 1:
            return self._peers.gathering(index_k)
        return self._key_peers.gathering(self.spread_keys(index_k))

    def scatter_index_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        """Sums the ranks' gradients of the gathered index keys into this rank's shard of `heads` heads."""
        if heads == 1:
            return self._peers.scattered_sum(grad)
        return self.collect_key_grads(self._key_peers.scattered_sum(grad), heads)


class Tokens:
    """The tokens of a packed sequence that this process holds: all of them, except in a `Layout`."""

    head_degree = 1

    def __init__(self, shards: Shards, peers: Peers = ALONE) -> None:
        self._shards, self._peers, self.documents = shards, peers, shards.documents
        self.local_tokens, self.distributed = shards.rows, peers.size > 1

    def placement(self, device: torch.device) -> Placement:
        return self._shards.local(self._peers.rank, device)

    def gather_index_keys(self, index_k: Tensor) -> tuple[Tensor, Placement]:
        return self._peers.gathered(index_k), self._shards.gathered(index_k.device)

    def route(self, layer: LayerShape, indices: Tensor | None, device: torch.device) -> Route:
        return Route(self._peers, Split("allgather", 1), 1, self._shards, layer, indices, device)


def whole_sequence(cu_seqlens: Tensor, block_size: int) -> Tokens:
    """All tokens of a packing. The latest are cached: their tables cost as much as short kernels."""
    bounds = check_packing(cu_seqlens, block_size)
    return _recent_sequence(tuple(bounds.tolist()), block_size, torch.is_inference_mode_enabled())


@lru_cache(maxsize=4)
def _recent_sequence(bounds: tuple[int, ...], block_size: int, inference_mode: bool) -> Tokens:
    documents = Documents(bounds, block_size)
    owner = torch.zeros_like(documents.block_start)
    return Tokens(Shards(documents, 1, owner, documents.block_start, documents.tokens))
