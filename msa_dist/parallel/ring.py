"""Passes packs of wanted blocks round a two-level ring, while the backend works on the last one.

A pack is `[pairs, block_size, 2, dim]`: K and V side by side. With one node, or one rank a node, this is a
plain ring. Otherwise every rank passes a pack to the next node while that node's packs circle inside it, so
all links between nodes are busy. Gradients are summed inside a node before they cross to their owner.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from msa_dist.kernels.backend import KeyGrads, Keys
from msa_dist.kernels.geometry import Placement
from msa_dist.parallel.key_source import KeySource, as_every_head
from msa_dist.parallel.peers import Arriving, Message, Peers, Transfer
from msa_dist.parallel.ring_plan import RingPlan


@dataclass
class _Batch:
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    on_arrival: list[Callable[[], object]] = field(default_factory=list)

    def finish(self) -> None:
        for action in self.on_arrival:
            action()


class _Timetable:
    """The transfers of the coming steps, one batch a step.

    All ranks book the same transfers for the same steps, so each send meets its receive in one batch.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._now = 0
        self._batches: dict[int, _Batch] = defaultdict(_Batch)

    def book(self, send: Message, receive: Message, delay: int = 0, steps: int = 1) -> None:
        """Schedules a transfer. NCCL runs batches in turn, so a slow one is spread over `steps`."""
        pieces = zip(send[1].tensor_split(steps), receive[1].tensor_split(steps), strict=True)
        for step, (sent, received) in enumerate(pieces, self._now + delay):
            self._batches[step].sends.append((send[0], sent))
            self._batches[step].receives.append((receive[0], received))

    def after(self, delay: int, action: Callable[[], object]) -> None:
        self._batches[self._now + delay].on_arrival.append(action)

    def start_step(self) -> Transfer:
        batch = self._batches.pop(self._now, _Batch())
        self._now += 1
        return Transfer([self._peers.exchange(batch.sends, batch.receives)], None, batch.finish)

    def drain(self) -> None:
        while self._batches:
            self.start_step().wait()


def _new_pack(like: Tensor, pairs: int) -> Tensor:
    return like.new_empty(pairs, *like.shape[1:])


def _add_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    # On a GPU `scatter_add_` is a third faster, but its deterministic form sorts every element.
    if torch.are_deterministic_algorithms_enabled():
        target.index_add_(0, rows, values)
    else:
        values = values.flatten(1)
        target.view(len(target), values.shape[1]).scatter_add_(0, rows[:, None].expand_as(values), values)


class Ring(KeySource):
    """Moves only the blocks that some query chose. It begins with this rank's own keys."""

    def __init__(self, peers: Peers, plan: RingPlan, queries: Placement, kv_heads: int) -> None:
        super().__init__(queries, kv_heads)
        self._peers, self._plan, self._block_size = peers, plan, queries.documents.block_size
        self.block_part, self.parts = plan.block_part, plan.parts

    def _rank(self, node_offset: int, lane_offset: int) -> int:
        outer, inner = self._plan.outer, self._plan.inner
        return outer.station(node_offset) * inner.size + inner.station(lane_offset)

    def stream(
        self, kv: Sequence[Tensor], grads: Sequence[Tensor] | None = None, first: Arriving | None = None
    ) -> Iterator[Keys]:
        outer, node_size = self._plan.outer, self._plan.inner.size
        (carried,), (read,) = outer.carried, outer.read
        timetable = _Timetable(self._peers)
        pack = self._pack(kv, outer.own_pack[0, : carried[outer.here][0]])
        for hop in range(outer.size):
            home, arriving = outer.station(-hop), pack
            if hop + 1 < outer.size:
                arriving = _new_pack(pack, carried[outer.station(-hop - 1)][hop + 1])
                send = self._rank(1, 0), pack[: carried[home][hop + 1]]
                timetable.book(send, (self._rank(-1, 0), arriving), steps=node_size)
            node_grads = (
                None if grads is None else grads[0].new_zeros(read[home][outer.here], *pack.shape[1:])
            )

            held = self._offer(hop * node_size, pack, node_grads) if hop else super().stream(kv, grads)
            yield from self._circle_node(timetable, hop, held, pack, node_grads)

            if grads is not None and node_grads is not None:
                self._return_to_owner(timetable, hop, node_grads, grads)
            pack = arriving
        timetable.drain()

    def _circle_node(
        self, timetable: _Timetable, outer_hop: int, first: Iterator[Keys], held: Tensor, grads: Tensor | None
    ) -> Iterator[Keys]:
        """Sends what this node wants of `held` round it, and sums the gradients that come back in `grads`."""
        inner, home = self._plan.inner, self._plan.outer.station(-outer_hop)
        carried, read = inner.carried[home], inner.read[home]
        pack = held
        if inner.size > 1:
            pack = held.index_select(0, self._plan.drawn_slots[home, : carried[inner.here][1]])
        for hop in range(inner.size):
            source, arriving = inner.station(-hop), pack
            if hop + 1 < inner.size:
                arriving = _new_pack(pack, carried[inner.station(-hop - 1)][hop + 1])
                timetable.book(
                    (self._rank(0, 1), pack[: carried[source][hop + 1]]), (self._rank(0, -1), arriving)
                )
            transfer = timetable.start_step()
            pack_grads = None
            if hop > 0 and grads is not None:
                pack_grads = _new_pack(grads, read[source][inner.here]).zero_()
            yield from first if hop == 0 else self._offer(outer_hop * inner.size + hop, pack, pack_grads)
            transfer.wait()

            if grads is not None and pack_grads is not None:
                reader = inner.station(hop)
                slots = self._plan.added_slots[home, reader, : read[inner.here][reader]]
                returned = _new_pack(grads, len(slots))
                timetable.book((self._rank(0, -hop), pack_grads), (self._rank(0, hop), returned))
                timetable.after(0, partial(_add_rows, grads, slots, returned))
            pack = arriving

    def _return_to_owner(
        self, timetable: _Timetable, hop: int, node_grads: Tensor, grads: Sequence[Tensor]
    ) -> None:
        outer, steps = self._plan.outer, self._plan.inner.size
        reader = outer.station(hop)
        pairs = outer.returned[0, reader, : outer.read[0][outer.here][reader]]
        returned = node_grads
        if hop > 0:
            returned = _new_pack(node_grads, len(pairs))
            # One step later, because the node's last gradients arrive in the next.
            timetable.book((self._rank(-hop, 0), node_grads), (self._rank(hop, 0), returned), 1, steps)
        timetable.after(steps if hop > 0 else 0, partial(self._add_pack, grads, pairs, returned))

    def _offer(self, part: int, pack: Tensor, grads: Tensor | None) -> Iterator[Keys]:
        plan = self._plan
        hop, inner_hop = divmod(part, plan.inner.size)
        if plan.inner.read[plan.outer.station(-hop)][plan.inner.station(-inner_hop)][plan.inner.here] == 0:
            return
        key_grads = None
        if grads is not None:
            key_grads = KeyGrads(*as_every_head(grads.flatten(0, 1), self._heads), plan.grad_start)
        k, v = as_every_head(pack.flatten(0, 1), self._heads)
        yield Keys(k, v, plan.start, part, range(self._heads), key_grads)

    def _locate(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The rows `[pairs, block_size]` and the head `[pairs, 1]` of some of this rank's pairs."""
        offsets = torch.arange(self._block_size, device=pairs.device)
        return self._plan.own_start[pairs // self._heads, None] + offsets, (pairs % self._heads)[:, None]

    def _pack(self, kv: Sequence[Tensor], pairs: Tensor) -> Tensor:
        rows, head = self._locate(pairs)
        return torch.stack([tensor[rows, head] for tensor in kv], dim=2)

    def _add_pack(self, grads: Sequence[Tensor], pairs: Tensor, pack: Tensor) -> None:
        rows, head = self._locate(pairs)
        for grad, values in zip(grads, pack.flatten(0, 1).unbind(1), strict=True):
            _add_rows(grad.view(-1, grad.shape[2]), (rows * self._heads + head).flatten(), values)
