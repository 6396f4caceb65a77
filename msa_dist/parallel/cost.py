"""How many bytes one attention layer makes a rank send in a training step, and how long they take.

The counts are exact for `allgather` and `heads`. For `ring` they are the worst case, in which every rank
wants every block. Times are a model: bytes over link speed, with no latency and no overlap with compute.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msa_dist.kernels.backend import Heads

_GRAD_BYTES = 4  # gradients of keys are summed in float32
_INDEX_BYTES = 4


@dataclass(frozen=True)
class LayerShape:
    heads: Heads
    head_dim: int
    index_dim: int = 0  # 0 if the layer has no index loss
    index_key_heads: int = 1
    topk: int = 0  # 0 if the layer selects nothing itself: it is dense, or shares a selection
    element_bytes: int = 2


@dataclass(frozen=True)
class Network:
    """Speeds are the bytes a second that one GPU can send: by default NVLink 4 and one 400 Gb/s link each."""

    node_size: int = 8
    inside_node: float = 450e9
    between_nodes: float = 50e9


class Split(NamedTuple):
    strategy: str  # "allgather", "ring" or "heads"
    head_degree: int

    def key_peers_per_node(self, node_size: int) -> int:
        """How many of the ranks that pass keys to each other share a node."""
        return node_size // self.head_degree if node_size % self.head_degree == 0 else 1


@dataclass(frozen=True)
class Traffic:
    """Bytes that one rank sends."""

    inside_node: float = 0
    between_nodes: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.inside_node + other.inside_node, self.between_nodes + other.between_nodes)

    @property
    def total(self) -> float:
        return self.inside_node + self.between_nodes

    def seconds(self, network: Network) -> float:
        return self.inside_node / network.inside_node + self.between_nodes / network.between_nodes


def _direct(piece: float, ranks: int, per_node: int) -> Traffic:
    """A piece goes straight to each other rank."""
    per_node = min(per_node, ranks)
    return Traffic(piece * (per_node - 1), piece * (ranks - per_node))


def relayed(piece: float, ranks: int, per_node: int) -> Traffic:
    """A piece crosses to each other node once: the two-level ring and, nearly, NCCL's collectives."""
    crossings = math.ceil(ranks / per_node) - 1
    return Traffic(piece * (ranks - 1 - crossings), piece * crossings)


def layer_traffic(
    layer: LayerShape,
    tokens: int,
    degree: int,
    split: Split,
    node_size: int,
    *,
    recompute: bool = True,
    fast_path: bool = True,
) -> dict[str, Traffic]:
    """Returns the traffic of "queries" (the trade of heads), "keys" and "index keys", with their gradients.

    `recompute` runs the forward twice but selects once. Without `fast_path`, every forward also computes
    the index loss, for which K and the index keys travel once more.
    """
    rows, size, heads = tokens / degree, layer.element_bytes, layer.heads
    forwards = 1 + recompute
    loss_passes = forwards if layer.index_dim and not fast_path else 0
    key_row = math.lcm(heads.kv, split.head_degree) * layer.head_dim

    query_side = 2 * heads.query * layer.head_dim + heads.index_heads * layer.index_dim  # q, out and index_q
    traded = (forwards + 1) * query_side * size + 2 * key_row * (forwards * size + _GRAD_BYTES)
    traded += heads.index_heads * layer.topk * _INDEX_BYTES
    keys = key_row * (2 * (forwards + 1) * size + loss_passes * size + 2 * _GRAD_BYTES)

    # Across part of a group, the all-gather is point to point.
    gather = _direct if split.head_degree > 1 else relayed
    key_ranks = degree // split.head_degree, split.key_peers_per_node(node_size)
    head_ranks = split.head_degree, node_size

    # Selecting gathers every head of the index keys. The index loss gathers those that a rank works on.
    index_row = layer.index_key_heads * layer.index_dim
    index_keys = relayed(rows * index_row * size * (layer.topk > 0), degree, node_size)
    for_loss = rows * layer.index_dim * ((loss_passes + 1) * size + _GRAD_BYTES)
    if layer.index_key_heads == 1:
        index_keys += relayed(for_loss, degree, node_size)
    else:
        for_loss *= math.lcm(layer.index_key_heads, split.head_degree)
        index_keys += _direct(for_loss / split.head_degree, *head_ranks) + gather(for_loss, *key_ranks)
    return {
        "queries": _direct(rows * traded / split.head_degree, *head_ranks),
        "keys": (relayed if split.strategy == "ring" else gather)(rows * keys, *key_ranks),
        "index keys": index_keys,
    }


def possible_splits(heads: Heads, degree: int) -> list[Split]:
    """From the simplest on."""
    head_degrees = [
        size for size in range(1, degree + 1) if degree % size == 0 and heads.index_heads % size == 0
    ]
    splits = [Split(name, size) for size in head_degrees if size < degree for name in ("allgather", "ring")]
    return [*splits, Split("heads", degree)] if degree in head_degrees else splits


def fastest_split(layer: LayerShape, tokens: int, degree: int, network: Network) -> Split:
    """Ties go to the simpler: `allgather` launches fewer kernels than `ring`, and plans nothing."""

    def seconds(split: Split) -> float:
        traffic = layer_traffic(layer, tokens, degree, split, network.node_size)
        return sum(traffic.values(), Traffic()).seconds(network)

    return min(possible_splits(layer.heads, degree), key=seconds)
