"""Where a rank lies among the pipeline stages and the data-, context- and expert-parallel groups.

All of the library's process groups are made and destroyed here.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from itertools import groupby
from typing import Self
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from msa_dist.parallel.peers import Peers

# This rank's groups, by their purpose and the division of all ranks. Equal ranks with another purpose get
# another group, since NCCL runs the transfers of one group in turn.
_groups: WeakValueDictionary[tuple[str, tuple[range, ...]], dist.ProcessGroup] = WeakValueDictionary()


class Mesh:
    """One rank's coordinates. Making a mesh needs no communication.

    A pipeline stage is a run of consecutive ranks. Within it, each run of `cp` ranks shares a sequence and
    each run of `ep` ranks shares the experts. The two divisions are independent.

    The methods that return a group are collective over all ranks. Meshes that divide the ranks alike get the
    same group.
    """

    def __init__(
        self, world_size: int, rank: int = 0, pipeline_stages: int = 1, cp: int = 1, ep: int = 1
    ) -> None:
        check_divides("the number of pipeline stages", pipeline_stages, world_size)
        self.world_size, self.rank = world_size, rank
        self.pipeline_stages, self.cp, self.ep = pipeline_stages, cp, ep
        self.pipeline_stage_size = size = world_size // pipeline_stages
        self.pipeline_stage, self.rank_in_pipeline_stage = divmod(rank, size)
        among = "the world size" if pipeline_stages == 1 else "the ranks of a pipeline stage"
        check_divides("cp", cp, size, among)
        check_divides("ep", ep, size, among)
        # A stage's context-parallel groups work on different sequences.
        self.data_size, self.data_rank = size // cp, self.rank_in_pipeline_stage // cp
        # Each of the `ep` shares of a layer's experts has this many replicas in a stage.
        self.expert_replicas = size // ep
        self.expert_replica, self.expert_rank = divmod(self.rank_in_pipeline_stage, ep)

    @classmethod
    def current(cls, *, pipeline_stages: int = 1, cp: int = 1, ep: int = 1) -> Self:
        """The mesh of this process, among the ranks that `torch.distributed` has started."""
        require_process_group()
        return cls(dist.get_world_size(), dist.get_rank(), pipeline_stages, cp, ep)

    def own_experts(self, experts: int) -> range:
        each = experts // self.ep
        return range(self.expert_rank * each, (self.expert_rank + 1) * each)

    def cp_group(self, timeout_s: float | None = None) -> dist.ProcessGroup:
        return self._group("cp", self._runs(self.cp), timeout_s)

    def cp_peers(self, timeout_s: float | None = None) -> Peers:
        """The context-parallel group. If it spans nodes, transfers inside a node get a group of their own.

        NCCL gives all of a group's point-to-point transfers as few channels as its slowest link has.
        """
        peers, node_size = Peers.of(self.cp_group(timeout_s)), ranks_a_node(Peers.of(None))
        if not 1 < node_size < self.cp or self.cp % node_size:
            return peers
        node = self._group("cp inside a node", self._runs(node_size), timeout_s)
        # NCCL needs every rank in a group's first operation.
        dist.all_reduce(torch.zeros(1, device=communication_device()), group=node)
        return replace(peers, node=Peers.of(node))

    def expert_group(self, timeout_s: float | None = None) -> dist.ProcessGroup:
        return self._group("experts", self._runs(self.ep), timeout_s)

    def expert_replica_group(self, timeout_s: float | None = None) -> dist.ProcessGroup:
        runs = self._runs(self.pipeline_stage_size)
        replicas = tuple(run[share :: self.ep] for run in runs for share in range(self.ep))
        return self._group("expert replicas", replicas, timeout_s)

    def _runs(self, size: int) -> tuple[range, ...]:
        return tuple(range(first, first + size) for first in range(0, self.world_size, size))

    def _group(self, purpose: str, division: tuple[range, ...], timeout_s: float | None) -> dist.ProcessGroup:
        timeout = None if timeout_s is None else timedelta(seconds=timeout_s)
        group = _groups.get((purpose, division))
        if group is None or not _is_alive(group):
            group = dist.new_subgroups_by_enumeration([list(ranks) for ranks in division], timeout)[0]
            _groups[purpose, division] = group
        elif timeout is not None:
            group.set_timeout(timeout)
        return group


def ranks_a_node(peers: Peers) -> int:
    """How many of these ranks share a node, as torchrun has it. An uneven group counts as one node."""
    if peers.group is None or "LOCAL_WORLD_SIZE" not in os.environ:
        return peers.size
    nodes = (
        rank // int(os.environ["LOCAL_WORLD_SIZE"]) for rank in dist.get_process_group_ranks(peers.group)
    )
    sizes = {len(list(ranks)) for _, ranks in groupby(nodes)}
    return sizes.pop() if len(sizes) == 1 else peers.size


def _is_alive(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:  # it was destroyed, alone or with the default group
        return False
    return True


def destroy_groups(groups: Iterable[dist.ProcessGroup]) -> None:
    """Frees groups that nothing will use again. Under NCCL each holds about 0.5 GiB of the GPU.

    Collective over all ranks, each with its own groups in the same order.
    """
    device = communication_device()
    if device.type == "cuda":
        torch.cuda.synchronize()
    # No rank may close a connection before every other has finished its transfers.
    dist.all_reduce(arrived := torch.ones((), device=device))
    arrived.item()
    for group in groups:
        dist.destroy_process_group(group)


def communication_device() -> torch.device:
    """The device of the tensors that the default group takes."""
    uses_nccl = torch.cuda.is_available() and "nccl" in dist.get_backend_config()
    return torch.device("cuda", torch.cuda.current_device()) if uses_nccl else torch.device("cpu")


def context_parallel_mesh(cp: int, device_type: str | None = None) -> DeviceMesh:
    """All ranks as a `DeviceMesh` with dimensions ("dp", "cp"). Every rank must call it.

    Consecutive ranks form a CP group, so that it lies on as few nodes as possible.
    """
    shape = Mesh.current(cp=cp).data_size, cp
    return init_device_mesh(device_type or communication_device().type, shape, mesh_dim_names=("dp", "cp"))


def check_divides(name: str, value: int, total: int, total_name: str = "the world size") -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    if value < 1 or total % value:
        raise ValueError(f"{name} is {value}; it must divide {total_name}, {total}")


def require_process_group() -> None:
    if not dist.is_initialized():
        raise RuntimeError("torch.distributed is not initialized; call init_process_group first")
