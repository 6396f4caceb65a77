"""Tile shapes. They follow from head sizes and the GPU alone, so no length causes a compilation.

They were measured on an H100 at head size 128. Elsewhere they are what fits in shared memory.
"""

from typing import NamedTuple

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# The compute capabilities with at least as much shared memory as an A100.
LARGE_SHARED_MEMORY = ((8, 0), (9, 0), (10, 0), (10, 3))
# Query rows (edges x heads) in one task: enough to pay for loading its keys and adding its dK and dV.
TASK_ROWS = 4096
# Partial results wait in this many bytes, or in those of one chunk of queries if that is more, to be merged.
SCRATCH_BYTES = 3 << 29
# A chunk of queries brings this many rows to each block that it can see, as far as half of scratch allows,
# and in any case this many edges.
CHUNK_ROWS_PER_BLOCK = 3072
CHUNK_EDGES_PER_BLOCK = 128
MAX_CHUNK_BYTES = 7 << 29
# A ring's buffer holds several hops, because each further merge of a row passes it through float32 memory.
RING_SCRATCH_BYTES = 9 << 30


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def chunk_edges(visible_blocks: int, group: int) -> int:
    edge_bytes = group * 256  # at the usual head size
    # Chunks for fewer than 128 blocks would be too many for the host.
    wanted = min(CHUNK_ROWS_PER_BLOCK // group * max(visible_blocks, 128), SCRATCH_BYTES // 2 // edge_bytes)
    return min(max(wanted, CHUNK_EDGES_PER_BLOCK * visible_blocks), MAX_CHUNK_BYTES // edge_bytes)


def padded(size: int) -> int:
    """Triton's tiles are powers of two, and its matrix products at least 16 wide."""
    return max(16, triton.next_power_of_2(size))


def architecture() -> int:
    return 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def _tier(dim: int) -> int:
    """0 where the measured tiles fit in shared memory, and 1 where there is half the room."""
    return int(dim > 128 or divmod(architecture(), 10) not in LARGE_SHARED_MEMORY)


def _as_measured(dim: int) -> bool:
    return architecture() == 90 and dim <= 128


def select(block_size: int, dim: int, rows: int) -> Tiles:
    tier = _tier(dim)
    tile_rows = min(128 >> tier, padded(rows))
    return Tiles(tile_rows, block_size, 8 if tile_rows == block_size == 128 else 4, 2 if tier == 0 else 1)


def forward(block_size: int, dim: int) -> Tiles:
    tier = _tier(dim)
    return Tiles(64 >> tier, block_size, 4, 3 if tier == 0 else 1)


def dense_forward(block_size: int, dim: int, rows: int) -> Tiles:
    tier = _tier(dim)
    tile_rows = min(128 >> tier, padded(rows))
    warps = 8 if tile_rows == 128 else 4
    if _as_measured(dim):
        # A load through a table gets half the stages, so five make three buffers.
        return Tiles(tile_rows, block_size, warps, 5)
    return Tiles(tile_rows, min(block_size, 64), warps, 3 if tier == 0 else 2)


def backward(block_size: int, dim: int) -> Tiles:
    tier = _tier(dim)
    keys = min(block_size, 128 >> tier)
    warps = 8 if keys * dim > 64 * 128 else 4
    stages = 1 if architecture() == 80 and dim > 128 else 2  # two would pass an A100's 163 KiB
    return Tiles(64 >> tier, keys, warps, 5 if _as_measured(dim) else stages)


def index_loss(block_size: int, dim: int) -> Tiles:
    return Tiles(32, min(block_size, 128 >> _tier(dim)), 4, 3)


def merge(slots: int, dim: int) -> Tiles:
    return Tiles(max(1, min(64, 16384 // (slots * dim))), 0, 4, 1)
