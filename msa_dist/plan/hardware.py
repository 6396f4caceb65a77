"""The GPUs that can be planned for, and every rate that a projected time rests on."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from msa_dist.cluster.ranks import from_every_rank
from msa_dist.cluster.startup import launched_ranks, ranks_on_this_node
from msa_dist.memory.budget import GIB
from msa_dist.parallel.cost import Network
from msa_dist.recipe.keys import USABLE_MEMORY


class Rates(NamedTuple):
    """TFLOP/s on one H100: a kernel's arithmetic, as timing.py counts it, over its time.

    The sparse kernels are summed over the benchmark's three shapes, with planning as part of selection. The
    dense ones are at 32,768 tokens and MiniMax-M3's heads.
    """

    select: float
    sparse_forward: float
    sparse_backward: float
    dense_forward: float
    dense_backward: float
    index_loss: float


KERNEL_TFLOPS = {"triton": Rates(560, 194, 259, 489, 308, 138), "cute": Rates(747, 243, 361, 489, 386, 217)}
FP8_SELECTION_SPEEDUP = 1.8
# Over the forward and the backward together, at 131,072 tokens and MiniMax-M3's heads.
CUDNN_TFLOPS = 538
CUDNN_HEAD_DIM = 128  # the largest
# The ring launches kernels for every hop and adds up the gradients that return.
RING_SLOWDOWN = 1.3
# Assumed, for the projections and MLPs together with the norms and activations between them.
LINEAR_TFLOPS = 550
# Fitted to LoRA steps of Llama 8B on an H200; rowwise is scaled from a trial of torchao's own layers.
FUSED_SPEEDUP = 1.05
FP8_SPEEDUP = {None: 1.0, "tensorwise": 1.43, "rowwise": 1.35}
# A token's forward and backward, for each convolved channel and for each value of a delta rule's state.
# Only their sum is held against a measurement, at Qwen3.5's shape.
CONVOLUTION_PICOSECONDS, SCAN_PICOSECONDS = 9.0, 0.45
# Assumed: a GPU's copy into fresh host memory, and a node's transfers to shared storage.
TO_HOST_BYTES_PER_S = 2e9
STORAGE_BYTES_PER_S = 1e9
# Assumed: copies into pinned host memory, of one GPU and of all a node's together.
_HOST_LINK, _HOST_LINKS = 25e9, 100e9
HOST_GIB_FOR_A_GPU = 256
# The rest is for the processes, the data, and the copy from which a checkpoint is written.
HOST_SHARES = 0.7, 0.8  # as a rule, and as the last resort


class Gpu(NamedTuple):
    """A GPU's figures, from the datasheets of the SXM boards."""

    memory: float
    speed: float  # dense bf16 TFLOP/s over the H100's, by which all rates are scaled
    nvlink: float  # bytes a second in one direction
    runs_cute: bool


GPUS = {
    "H100": Gpu(79.6 * GIB, 1.0, 450e9, True),
    "H200": Gpu(140.4 * GIB, 1.0, 450e9, True),
    "B200": Gpu(179.0 * GIB, 2250 / 989, 900e9, False),
}
_OTHER_GPU = 0.3, 25e9, False  # about an A100 on PCIe


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    nodes: int
    network: Network
    storage: float = STORAGE_BYTES_PER_S  # of one node
    host_memory: float = HOST_GIB_FOR_A_GPU * GIB  # a rank's share of its node's

    @property
    def world_size(self) -> int:
        return self.nodes * self.network.node_size

    @property
    def usable_memory(self) -> float:
        return USABLE_MEMORY * self.gpu.memory

    @property
    def host_link(self) -> float:
        return min(_HOST_LINK, _HOST_LINKS / self.network.node_size)


def found_cluster(device: torch.device) -> Cluster:
    """Collective. The ranks' devices, each taken to be as small as the smallest. A CPU counts as a GPU."""
    host = host_memory() / ranks_on_this_node()
    gpu = Gpu(host, *_OTHER_GPU)
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        gpu = next((GPUS[name] for name in GPUS if name in found.name), gpu)._replace(
            memory=found.total_memory
        )
    gpus, hosts, node_sizes = zip(*from_every_rank((gpu, host, ranks_on_this_node())), strict=True)
    gpu, world_size = min(gpus), launched_ranks()[1]
    network = Network(math.gcd(world_size, *node_sizes), gpu.nvlink)
    return Cluster(gpu, world_size // network.node_size, network, host_memory=min(hosts))


def host_memory() -> int:
    """This node's bytes, or fewer where a container or Slurm limits the job."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text(encoding="utf-8").strip().rpartition("::/")[2])
        files = (Path("/sys/fs/cgroup", group, "memory.max") for group in (own, *own.parents))
        limits += [int(text) for x in files if x.exists() and (text := x.read_bytes().strip()).isdigit()]
    return min(limits)
