"""The GPUs that can be planned for, and every rate that a projected time rests on."""

from dataclasses import dataclass
from typing import NamedTuple

from msa_dist.parallel.cost import Network

GIB = 2**30

# The Triton kernels on one H100: a stage's arithmetic, as timing.py counts it, over its time. The sparse
# stages are summed over the benchmark's three shapes, with planning as part of selection; the dense ones
# are at 32,768 tokens and MiniMax-M3's heads.
SELECT_TFLOPS = 560
SPARSE_FORWARD_TFLOPS = 194
SPARSE_BACKWARD_TFLOPS = 259
DENSE_FORWARD_TFLOPS = 489
DENSE_BACKWARD_TFLOPS = 308
INDEX_LOSS_TFLOPS = 138
# Assumed, for the projections and MLPs together with the norms and activations between them.
LINEAR_TFLOPS = 550
# Assumed: a GPU's copy into fresh host memory, and a node's transfers to shared storage.
TO_HOST_BYTES_PER_S = 2e9
STORAGE_BYTES_PER_S = 1e9

# The rest is for CUDA's context, NCCL's buffers, the allocator's gaps and the error of the prediction.
USABLE_MEMORY = 0.85


class Gpu(NamedTuple):
    """From the datasheets of the SXM boards."""

    memory: float
    speed: float  # dense bf16 TFLOP/s over the H100's, by which all rates are scaled
    nvlink: float  # bytes a second in one direction


GPUS = {
    "H100": Gpu(79.6 * GIB, 1.0, 450e9),
    "H200": Gpu(140.4 * GIB, 1.0, 450e9),
    "B200": Gpu(179.0 * GIB, 2250 / 989, 900e9),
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
