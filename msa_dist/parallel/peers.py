"""All communication. Every transfer starts at once and runs beside the caller until `wait`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

Message = tuple[int, Tensor]  # a peer's rank, and a contiguous tensor


@dataclass
class Transfer:
    works: Sequence[Any]
    buffers: object  # held until `wait`, so that the allocator cannot hand them out while NCCL uses them
    finish: Callable[[], object] | None = None

    def wait(self) -> None:
        """Waits for the transfer. On a GPU this holds back the current stream, not the host."""
        for work in self.works:
            work.wait()
        if self.finish is not None:
            self.finish()
        self.works, self.buffers, self.finish = (), None, None


class Arriving(NamedTuple):
    """A tensor that a transfer may still be filling."""

    tensor: Tensor
    transfer: Transfer | None = None

    def wait(self) -> Tensor:
        if self.transfer is not None:
            self.transfer.wait()
        return self.tensor


@dataclass(frozen=True)
class Peers:
    """Some ranks of a process group, numbered from 0.

    A subset talks point to point inside the parent group. That needs no new group, which every rank of
    the job would have to help create.
    """

    group: Any  # None for a lone process
    group_size: int
    members: range  # ranks in `group`
    rank: int  # this process, as an index into `members`
    # A second group, of the consecutive ranks of `group` that are on this node.
    node: "Peers | None" = field(default=None, kw_only=True)

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Self:
        """All ranks of a group; of the default group for None."""
        group = dist.group.WORLD if group is None else group
        size = dist.get_world_size(group)
        return cls(group, size, range(size), dist.get_rank(group))

    @property
    def size(self) -> int:
        return len(self.members)

    def split(self, inner_size: int) -> tuple["Peers", "Peers"]:
        """Cuts the ranks into runs. Returns this rank's run, and the ranks at its place in every run."""
        outer, inner = divmod(self.rank, inner_size)
        run = self.members[outer * inner_size : (outer + 1) * inner_size]
        across = self.members[inner::inner_size]
        if self.node is not None and self.size == self.group_size and inner_size == self.node.size:
            return self.node, replace(self, members=across, rank=outer)  # which has its own collectives
        return replace(self, members=run, rank=inner), replace(self, members=across, rank=outer)

    @property
    def _native(self) -> bool:
        return self.size == self.group_size > 1

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        """Starts point-to-point messages. Those between two ranks match in order; empty ones are dropped.

        NCCL needs every rank in a group's first operation; the agreement check is always that one.
        """
        node = self.node
        batches: tuple[list[dist.P2POp], ...] = [], []
        for operation, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in messages:
                group, member = self.group, self.members[peer]
                if node is not None and member // node.size == self.members[self.rank] // node.size:
                    group, member = node.group, member % node.size
                if tensor.numel():
                    batches[group is self.group].append(
                        dist.P2POp(operation, tensor, group=group, group_peer=member)
                    )
        # Every rank starts its node's batch first, so the two groups cannot wait for each other in a circle.
        return Transfer(
            [work for batch in batches if batch for work in dist.batch_isend_irecv(batch)], batches
        )

    def all_to_all(self, received: Tensor, pieces: Tensor) -> Transfer:
        """Sends each rank its piece. Both tensors are `[size, ...]`."""
        if self._native:
            work = dist.all_to_all_single(received, pieces, group=self.group, async_op=True)
            return Transfer([work], (received, pieces))
        others = [peer for peer in range(self.size) if peer != self.rank]
        received[self.rank] = pieces[self.rank]
        return self.exchange([(to, pieces[to]) for to in others], [(by, received[by]) for by in others])

    def all_gather(self, whole: Tensor, local: Tensor) -> Transfer:
        """Concatenates the ranks' `local` into `whole`, of `[size * len(local), ...]`."""
        # As bytes, since not every backend takes every dtype.
        whole, local = whole.view(-1).view(torch.uint8), local.view(-1).view(torch.uint8)
        if not self._native:
            return self.all_to_all(whole.view(self.size, -1), local.expand(self.size, -1))
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
        return Transfer([gather(whole, local, group=self.group, async_op=True)], (whole, local))

    def reduce_scatter(self, local: Tensor, whole: Tensor) -> Transfer:
        """Sums the ranks' `whole`, of `[size * len(local), ...]`."""
        if not self._native:
            received = whole.new_empty(self.size, *local.shape)
            transfer = self.all_to_all(received, whole.view_as(received))
            return replace(transfer, finish=lambda: torch.sum(received, dim=0, out=local))
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return Transfer([scatter(local, whole, group=self.group, async_op=True)], (whole, local))

    def gathering(self, local: Tensor) -> Arriving:
        if self.group_size == 1:
            return Arriving(local)
        whole = local.new_empty(self.size * len(local), *local.shape[1:])
        return Arriving(whole, self.all_gather(whole, local.contiguous()))

    def gathered(self, local: Tensor) -> Tensor:
        return self.gathering(local).wait()

    def scattered_sum(self, whole: Tensor) -> Tensor:
        if self.group_size == 1:
            return whole
        local = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        self.reduce_scatter(local, whole.contiguous()).wait()
        return local

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.Stream() if "nccl" in dist.get_backend_config(self.group) else None

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Every rank's message, all of one length.

        On its own stream, so the host waits for the group's earlier transfers but not for queued kernels.
        """
        stream = self._side_stream
        local = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        whole = bytearray(self.size * len(message))
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            gathered = self.gathered(local if stream is None else local.to(stream.device))
            torch.frombuffer(whole, dtype=torch.uint8).copy_(gathered)
        return [bytes(whole[start : start + len(message)]) for start in range(0, len(whole), len(message))]


ALONE = Peers(None, 1, range(1), 0)


class _FromAllRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.gathered(x[None])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.scattered_sum(grad)[0], None


def from_all_ranks(x: Tensor, peers: Peers) -> Tensor:
    """Stacks the ranks' tensors. The backward sums their gradients, so every rank must use the result."""
    return _FromAllRanks.apply(x, peers)
