"""The `Route` of a sharded sequence: on a grid of ranks, heads move along one axis, keys along the other."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads
from msa_dist.parallel.allgather import AllGather
from msa_dist.parallel.cost import LayerShape, Split
from msa_dist.parallel.halo import Halo
from msa_dist.parallel.key_source import KeySource, LocalKeys
from msa_dist.parallel.peers import Arriving, Peers
from msa_dist.parallel.ring import Ring
from msa_dist.parallel.route import work_of
from msa_dist.parallel.shards import Shards


class ShardedRoute:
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
        self.index_keys = shards.gathered(device)
        self._head_peers, self._key_peers = peers.split(split.head_degree)
        key_peers, merged = self._key_peers, shards.merged(split.head_degree)
        repeated = layer.heads._replace(kv=layer.heads.kv * self._copies(layer.heads.kv))
        heads = Heads(*(count // split.head_degree for count in repeated))
        first_head = self._head_peers.rank * heads.query
        self.query_heads = slice(first_head, first_head + heads.query)
        queries = merged.local(key_peers.rank, device)
        indices = None if indices is None else self.spread_queries(indices).wait()

        self.keys: KeySource
        if key_peers.size == 1:
            self.keys = LocalKeys(queries, heads.kv)
        elif layer.window is not None:
            self.keys = Halo(key_peers, merged, queries, heads.kv, layer.window)
        elif split.strategy == "ring":
            self.keys = Ring(key_peers, split.key_peers_per_node(node_size), merged, queries, heads, indices)
        else:
            self.keys = AllGather(key_peers, self.index_keys, heads.kv)
        self.work = work_of(replace(layer, heads=heads), queries, indices, self.keys)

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
        grad = self.collect_queries(grad)
        return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)

    def gather_index_keys(self, index_k: Tensor) -> Arriving:
        # All ranks need a lone head, and the whole group's collective moves it best. Rows end up the same.
        if index_k.shape[1] == 1:
            return self._peers.gathering(index_k)
        return self._key_peers.gathering(self.spread_keys(index_k))

    def scatter_index_key_grads(self, grad: Tensor, heads: int) -> Tensor:
        if heads == 1:
            return self._peers.scattered_sum(grad)
        return self.collect_key_grads(self._key_peers.scattered_sum(grad), heads)
