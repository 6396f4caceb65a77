"""How many bytes one attention layer makes a rank send in a training step, and how long they take.

The counts are exact for `allgather` and `heads`. For `ring` and for a window they are the worst case, in
which every rank wants every block that it could. Times are a model: bytes over link speed, with no latency.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.geometry import DEFAULT_BLOCK_SIZE, ceil_div
from msa_dist.parallel.shards import CHUNKS_PER_RANK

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
    window: int | None = None


@dataclass(frozen=True)
class Network:
    """The bytes a second that one GPU can send: by default over NVLink 4 and one 400 Gb/s link."""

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

    def __mul__(self, times: float) -> "Traffic":
        return Traffic(self.inside_node * times, self.between_nodes * times)

    @property
    def total(self) -> float:
        return self.inside_node + self.between_nodes

    def seconds(self, network: Network) -> float:
        return self.inside_node / network.inside_node + self.between_nodes / network.between_nodes


def direct(piece: float, ranks: int, per_node: int) -> Traffic:
    """The traffic when a piece goes straight to each other rank."""
    per_node = min(per_node, ranks)
    return Traffic(piece * (per_node - 1), piece * (ranks - per_node))


def relayed(piece: float, ranks: int, per_node: int) -> Traffic:
    """The traffic when a piece crosses to each other node once, as in the ring and, nearly, in NCCL."""
    crossings = math.ceil(ranks / per_node) - 1
    return Traffic(piece * (ranks - 1 - crossings), piece * crossings)


class LayerTraffic(NamedTuple):
    """A layer's traffic, by the computation that it overlaps with."""

    waited_for: Traffic
    beside_attention: Traffic  # the keys of later heads or hops, and the gradients of earlier ones
    beside_mlp: Traffic  # what a recomputation with kept results starts early for the backward

    @property
    def total(self) -> Traffic:
        return sum(self, Traffic())


def layer_traffic(
    layer: LayerShape,
    tokens: int,
    degree: int,
    split: Split,
    node_size: int,
    *,
    recompute: bool = True,
    keeps_results: bool = False,
    fast_path: bool = True,
    moves_index_keys: bool = True,
) -> LayerTraffic:
    """The bytes that one rank sends for one attention layer, forward and backward.

    `recompute` runs the forward twice but selects once, unless the layer `keeps_results`. Without
    `fast_path`, every forward also computes the index loss, for which K and the index keys travel once more.
    Of the layers that share an indexer, only one `moves_index_keys` in the backward.
    """
    rows, size, heads = tokens / degree, layer.element_bytes, layer.heads
    forwards = 1 + (recompute and not keeps_results)
    loss_passes = forwards if layer.index_dim and not fast_path else 0
    kv_heads = math.lcm(heads.kv, split.head_degree)
    key_row = kv_heads * layer.head_dim

    # Across part of a group, the all-gather is point to point.
    gather = direct if split.head_degree > 1 else relayed
    key_ranks = degree // split.head_degree, split.key_peers_per_node(node_size)

    def traded(row_bytes: float) -> Traffic:
        return direct(rows * row_bytes / split.head_degree, split.head_degree, node_size)

    def passed(row_bytes: float) -> Traffic:
        if layer.window is not None:  # each chunk of a shard needs the blocks just before it
            halo = CHUNKS_PER_RANK * ceil_div(layer.window - 1, DEFAULT_BLOCK_SIZE) * DEFAULT_BLOCK_SIZE
            return direct(min(rows, halo / max(1, key_ranks[0] - 1)) * row_bytes, *key_ranks)
        return (relayed if split.strategy == "ring" else gather)(rows * row_bytes, *key_ranks)

    def index_keys(element_bytes: float) -> tuple[Traffic, Traffic]:
        """The trade and the gather of the heads that a rank works on."""
        if layer.index_key_heads == 1:
            return Traffic(), relayed(rows * layer.index_dim * element_bytes, degree, node_size)
        row_bytes = math.lcm(layer.index_key_heads, split.head_degree) * layer.index_dim * element_bytes
        return traded(row_bytes), gather(rows * row_bytes, *key_ranks)

    queries = 2 * heads.query * layer.head_dim * size
    index_queries = heads.index_heads * layer.index_dim * size
    waited = traded((forwards + 1) * queries + index_queries + heads.index_heads * layer.topk * _INDEX_BYTES)
    waited += traded(2 * key_row * ((forwards + keeps_results) * size + _GRAD_BYTES))
    # Selecting gathers every head of the index keys.
    waited += relayed(
        rows * layer.index_key_heads * layer.index_dim * size * (layer.topk > 0), degree, node_size
    )
    waited = sum(index_keys(loss_passes * size + moves_index_keys * _GRAD_BYTES), waited)
    beside_attention = traded(forwards * index_queries)

    # An all-gather waits for its first head, and for its last one's gradients.
    first = 0 if split.strategy == "ring" and layer.window is None else split.head_degree / kv_heads
    keys = passed(key_row * ((2 * forwards + loss_passes) * size + 2 * _GRAD_BYTES))
    for_backward = passed(2 * key_row * size)
    index_trade, index_gather = index_keys(moves_index_keys * size)
    waited += keys * first + index_trade
    beside_attention += (keys + for_backward) * (1 - first)
    early = for_backward * first + index_gather
    if keeps_results:
        return LayerTraffic(waited, beside_attention, early + traded(queries + index_queries))
    return LayerTraffic(waited + early, beside_attention, Traffic())


def possible_splits(heads: Heads, degree: int) -> list[Split]:
    """Every strategy and head degree that fits the heads, the simplest first."""
    head_degrees = [size for size in range(1, degree + 1) if math.gcd(degree, heads.index_heads) % size == 0]
    splits = [Split(name, size) for size in head_degrees if size < degree for name in ("allgather", "ring")]
    return [*splits, Split("heads", degree)] if degree in head_degrees else splits


def fastest_split(layer: LayerShape, tokens: int, degree: int, network: Network) -> Split:
    """The split with the shortest transfers. Ties go to `allgather`, which launches fewer kernels."""

    def seconds(split: Split) -> float:
        traffic = layer_traffic(layer, tokens, degree, split, network.node_size).total
        return round(traffic.seconds(network), 15)  # since equal bytes are summed in different orders

    return min(possible_splits(layer.heads, degree), key=seconds)
