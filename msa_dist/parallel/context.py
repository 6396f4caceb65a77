"""A group of ranks that share one sequence, and the strategy by which they attend over it."""

import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE, Documents
from msa_dist.parallel import cost
from msa_dist.parallel.layout import Layout
from msa_dist.parallel.mesh import check_divides, require_process_group
from msa_dist.parallel.peers import Peers

STRATEGIES = ("allgather", "ring", "heads", "auto")


class ContextParallel:
    """A group of ranks that share one sequence. Making one needs no communication and no new group.

    Args:
        group: A process group, or a `DeviceMesh` that has one dimension or one named "cp". By default all
            ranks; without `torch.distributed`, this process alone.
        strategy: "allgather", "ring", "heads", or "auto", which picks for each layer the strategy and head
            degree whose transfers are modelled to be fastest.
        head_degree: Above 1, runs of this many ranks trade tokens for heads, and `allgather` or `ring`
            works across the runs. It must divide the degree and the index heads.
        node_size: How many consecutive ranks of the group share a node. By default found from torchrun's
            `LOCAL_WORLD_SIZE`. It shapes the ring and guides "auto"; any value gives the same result.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | DeviceMesh | Peers | None" = None,
        *,
        strategy: str = "allgather",
        head_degree: int = 1,
        node_size: int | None = None,
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy is {strategy!r}; it must be one of {STRATEGIES}")
        self.peers = _find_peers(group)
        self.degree, self.rank = self.peers.size, self.peers.rank
        self.strategy = strategy

        check_divides("head_degree", head_degree, self.degree, "the degree")
        if head_degree != 1 and (strategy == "auto" or (strategy == "heads" and head_degree != self.degree)):
            raise ValueError(
                f"head_degree is {head_degree}, but strategy {strategy!r} sets it; "
                "leave it out, or use 'allgather' or 'ring' for a hybrid"
            )
        self.head_degree = self.degree if strategy == "heads" else head_degree

        if node_size is None:
            node_size = _find_node_size(self.peers)
        self.node_size = min(node_size, self.degree) if isinstance(node_size, int) else node_size
        check_divides("node_size", self.node_size, self.degree, "the degree")

    @property
    def group(self) -> Any:
        """torch's process group, for the caller's own collectives. The library's go through `peers`."""
        return self.peers.group

    def __repr__(self) -> str:
        return (
            f"ContextParallel(degree={self.degree}, strategy={self.strategy!r}, "
            f"head_degree={self.head_degree}, node_size={self.node_size})"
        )

    def layout(
        self,
        cu_seqlens: Sequence[int] | Tensor,
        block_size: int | None = DEFAULT_BLOCK_SIZE,
        order: str = "balanced",
    ) -> Layout:
        """Deals a packed sequence to the ranks. Every rank passes the same; there is no communication.

        `order` is "balanced" (equal work for any mix of documents), "contiguous", or "zigzag"
        (ring-flash-attn's order, which pads every document to a multiple of `2 * degree * block_size`).
        """
        documents = Documents(cu_seqlens, DEFAULT_BLOCK_SIZE if block_size is None else block_size)
        return Layout(self, documents, order)

    def resolve(self, layer: cost.LayerShape, tokens: int) -> cost.Split:
        """The strategy and head degree that a layer runs with."""
        if self.strategy == "auto":
            return cost.fastest_split(layer, tokens, self.degree, cost.Network(self.node_size))
        return cost.Split(self.strategy, self.head_degree)


def _find_peers(group: "dist.ProcessGroup | DeviceMesh | Peers | None") -> Peers:
    if isinstance(group, Peers):
        return group
    if group is None:
        if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1":
            return Peers(None, 1, range(1), 0)
        require_process_group()
        return Peers.of(None)
    if isinstance(group, DeviceMesh):
        if group.ndim > 1 and "cp" not in (group.mesh_dim_names or ()):
            raise ValueError(f"group is a mesh of {group.ndim} dimensions; name one 'cp', or pass one")
        group = group.get_group("cp" if group.ndim > 1 else 0)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a DeviceMesh or a process group that has this rank")
    return Peers.of(group)


def _find_node_size(peers: Peers) -> int:
    """How many of the group's ranks share a node. A group spread unevenly counts as one node."""
    if peers.group is None or "LOCAL_WORLD_SIZE" not in os.environ:
        return peers.size
    nodes = [
        rank // int(os.environ["LOCAL_WORLD_SIZE"]) for rank in dist.get_process_group_ranks(peers.group)
    ]
    sizes = {len(list(ranks)) for _, ranks in groupby(nodes)}
    return sizes.pop() if len(sizes) == 1 else peers.size
