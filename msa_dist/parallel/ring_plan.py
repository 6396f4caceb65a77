"""What each hop of the ring carries. Every rank derives it from the same exchanged bitmaps.

The unit is a pair: one block of one KV head. A rank's pairs are numbered from 0, padded to one count. The
ring has two levels. Between nodes, a pair moves along the ranks in its owner's lane (the same place in
each node). Inside a node, it moves on from the rank of that lane.
"""

import torch
from torch import Tensor

from msa_dist.kernels.backend import Heads
from msa_dist.kernels.geometry import Placement, upload
from msa_dist.parallel.peers import Peers
from msa_dist.parallel.shards import Shards


class Level:
    """One ring of `size` stations, seen from the station `here`, over some independent rounds.

    `wanted` is bool `[reader, round, source, pair]`. A source's pack is sorted by how far each pair must go,
    so every hop forwards a prefix of what it got. Gradients go straight back, for the pairs read, ascending.
    """

    def __init__(self, wanted: Tensor, here: int) -> None:
        self.size, self.here = len(wanted), here
        stations = torch.arange(self.size, dtype=torch.int16, device=wanted.device)
        distance = (stations[:, None] - stations) % self.size
        reach = torch.where(wanted, distance[:, None, :, None], -1).amax(0)
        order = reach.argsort(descending=True, stable=True)
        self.own_pack = order[:, here]  # [round, slot]: the pairs of the pack that starts here
        self.slot = order.argsort()  # [round, source, pair]
        self.grad_slot = wanted[here].cumsum(-1) - 1
        # [round, reader, gradient slot]: this station's pairs that each reader returns
        self.returned = wanted[:, :, here].transpose(0, 1).byte().argsort(descending=True, stable=True)
        carried = (reach[:, :, None] >= stations[:, None]).sum(-1)
        # Lists: carried[round][source][hop] pairs arrive with that hop; read[round][source][reader] are used.
        self.carried, self.read = torch.stack([carried, wanted.sum(-1).permute(1, 2, 0)]).tolist()

    def station(self, offset: int) -> int:
        return (self.here + offset) % self.size


def _visible_blocks(queries: Placement) -> Tensor:
    """Host bool `[blocks]`: those that some query of this rank can see."""
    documents = queries.documents
    last_held = torch.full_like(documents.lengths, -1)
    last_held.scatter_reduce_(0, documents.block_document[queries.held], queries.held, "amax")
    return torch.arange(documents.blocks, device="cpu") <= last_held[documents.block_document]


def _selected_pairs(queries: Placement, heads: Heads, indices: Tensor) -> Tensor:
    """Bool `[blocks, kv heads]`."""
    # Column 0 takes the unused slots.
    column = queries.selected_blocks(indices).unflatten(1, (heads.kv, -1)).transpose(0, 1).flatten(1) + 1
    wanted = indices.new_zeros(heads.kv, queries.documents.blocks + 1, dtype=torch.bool)
    return wanted.scatter_(1, column.long(), True)[:, 1:].T


def _gather_bits(peers: Peers, bits: Tensor) -> Tensor:
    weights = 1 << torch.arange(8, dtype=torch.uint8, device=bits.device)
    packed = (bits.view(-1, 8) * weights).sum(1, dtype=torch.uint8)
    return (peers.gathered(packed)[:, None] & weights).bool()


class RingPlan:
    """The tables of both levels. Making them waits for the device, since sizes depend on the selection."""

    def __init__(
        self,
        peers: Peers,
        node_size: int,
        shards: Shards,
        queries: Placement,
        heads: Heads,
        indices: Tensor | None,
    ) -> None:
        device, block_size = queries.device, shards.documents.block_size
        nodes, (node, lane) = peers.size // node_size, divmod(peers.rank, node_size)
        hop, inner_hop = (node - shards.owner // node_size) % nodes, (lane - shards.owner) % node_size
        self.block_part, self.parts = hop * node_size + inner_hop, peers.size
        if indices is None:
            visible = _visible_blocks(queries)
            needed = upload(visible, device).bool()[:, None]
            # A dense tile may span a part's blocks, so those not sent go to a part that never comes.
            self.block_part, self.parts = self.block_part.masked_fill(~visible, self.parts), self.parts + 1
        else:
            needed = _selected_pairs(queries, heads, indices)

        ordinal = shards.sum_before(torch.ones_like(shards.owner))
        most = (int(ordinal.max()) // 8 + 1) * 8  # whole bytes
        numbered = upload(shards.owner * most + ordinal, device).long()
        bitmap = torch.zeros(peers.size, most, heads.kv, dtype=torch.bool, device=device)
        bitmap.flatten(0, 1)[numbered] = needed
        # So only full blocks travel: a short one ends its document, and no other rank's query can see it.
        bitmap[peers.rank] = False
        wanted = _gather_bits(peers, bitmap).view(nodes, node_size, nodes, node_size, -1)

        self.outer = outer = Level(wanted[:, :, None, :, lane].any(1), node)
        self.inner = inner = Level(wanted[node], lane)
        # The inner level has a round per home node. It draws from the outer pack and adds to its gradients.
        self.drawn_slots = outer.slot[0].gather(1, inner.own_pack)
        self.added_slots = outer.grad_slot[0, :, None].expand(-1, node_size, -1).gather(2, inner.returned)

        def start_table(inner_slot: Tensor, outer_slot: Tensor) -> Tensor:
            slot = inner_slot.select_scatter(outer_slot[0], 1, lane)
            return (slot.view(-1, heads.kv)[numbered] * block_size).int()

        # One table serves all steps, since a block comes in one only.
        self.start = start_table(inner.slot.contiguous(), outer.slot)
        self.grad_start = start_table(inner.grad_slot.contiguous(), outer.grad_slot)
        self.own_start = upload(queries.start[queries.held], device)
