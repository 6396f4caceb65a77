"""The GPUs that can be planned for, and every rate that a projected time rests on."""

from dataclasses import dataclass
from typing import NamedTuple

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
# Assumed: a GPU's copy into fresh host memory, and a node's transfers to shared storage.
TO_HOST_BYTES_PER_S = 2e9
STORAGE_BYTES_PER_S = 1e9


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


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    nodes: int
    network: Network
    storage: float = STORAGE_BYTES_PER_S  # of one node

    @property
    def world_size(self) -> int:
        return self.nodes * self.network.node_size

    @property
    def usable_memory(self) -> float:
        return USABLE_MEMORY * self.gpu.memory
