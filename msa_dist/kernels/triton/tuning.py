"""Tile shapes. They follow from head sizes and the GPU alone, so no length causes a compilation.

The built-in ones were measured on an H100 at head size 128. Elsewhere they are what fits in shared memory.
Those that `msa-dist tune` has stored take their place.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from msa_dist.kernels.geometry import power_of_two
from msa_dist.kernels.tile_store import Table, Tiles, TileStore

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
# The columns of a wide head that the sparse forward and the backward take at once.
SLICE_COLUMNS = 64


class Space(NamedTuple):
    """Where a search starts, and the values that it may give each field of the tiles."""

    start: Tiles
    choices: dict[str, tuple[int, ...]]


class Trial(NamedTuple):
    tiles: Table  # in place of the stored ones
    generic: bool  # in place of the H100's own tiles, those of other GPUs with as much shared memory
    asked: dict[str, Space]  # filled by the launches


trial: Trial | None = None  # set only in the process in which `msa-dist tune` runs the kernels


def chunk_edges(visible_blocks: int, group: int) -> int:
    edge_bytes = group * 256  # at the usual head size
    # Chunks for fewer than 128 blocks would be too many for the host.
    wanted = min(CHUNK_ROWS_PER_BLOCK // group * max(visible_blocks, 128), SCRATCH_BYTES // 2 // edge_bytes)
    return min(max(wanted, CHUNK_EDGES_PER_BLOCK * visible_blocks), MAX_CHUNK_BYTES // edge_bytes)


def rectangle_sides(group: int) -> tuple[int, int, int, int]:
    """The fewest and most queries, then keys, that cuDNN takes at once, for one KV head of `group` heads.

    The smallest has a tile for each multiprocessor. The largest needs about 3.5 GiB in the backward.
    """
    return max(1024, 16384 // group), (1 << 20) // group, 4096, max(4096, (1 << 21) // group)


def padded(size: int) -> int:
    """Triton's tiles are powers of two, and its matrix products at least 16 wide."""
    return max(16, power_of_two(size))


def is_wide(dim: int) -> bool:
    """Whether attention goes the way of `wide_heads`."""
    return dim > 256


def slice_columns(dim: int) -> int | None:
    return SLICE_COLUMNS if is_wide(dim) else None


def architecture() -> int:
    return 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def _tier(dim: int) -> int:
    """0 where the measured tiles fit in shared memory, and 1 where there is half the room."""
    return int(dim > 128 or divmod(architecture(), 10) not in LARGE_SHARED_MEMORY)


def _as_measured(dim: int) -> bool:
    return architecture() == 90 and dim <= 128 and not (trial and trial.generic)


def store() -> TileStore:
    """That of the current GPU."""
    return _store(torch.cuda.current_device() if _has_gpu() else None)


@functools.cache
def _has_gpu() -> bool:
    return not INTERPRETED and torch.cuda.is_available()


@functools.cache
def _store(device: int | None) -> TileStore:
    return TileStore("CPU" if device is None else torch.cuda.get_device_name(device), triton.__version__)


def _tunable(
    **choices: tuple[int, ...] | Callable[[Tiles], tuple[int, ...]],
) -> Callable[[Callable[..., Tiles]], Callable[..., Tiles]]:
    """Lets `msa-dist tune` try these values, or those that a function gives for the built-in tiles.

    Tiles are stored under the function's name and arguments, apart from `rows`, which only caps theirs.
    """

    def decorate(built_in: Callable[..., Tiles]) -> Callable[..., Tiles]:
        @functools.cache
        def locate(*args: int, **kwargs: int) -> tuple[str, dict[str, int]]:
            sizes = inspect.signature(built_in).bind(*args, **kwargs).arguments
            most = {"rows": padded(sizes.pop("rows", 1 << 30)), "keys": sizes.get("block_size", 1 << 30)}
            return " ".join([built_in.__name__, *(f"{name}={size}" for name, size in sizes.items())]), most

        @functools.wraps(built_in)
        def chosen(*args: int, **kwargs: int) -> Tiles:
            entry, most = locate(*args, **kwargs)
            tiles = (trial or store()).tiles.get(entry) or built_in(*args, **kwargs)
            if tiles.rows > most["rows"]:
                tiles = tiles._replace(rows=most["rows"])
            if trial and entry not in trial.asked:
                trial.asked[entry] = Space(tiles, {})
                for field, values in choices.items():
                    values = values(built_in(*args, **kwargs)) if callable(values) else values
                    trial.asked[entry].choices[field] = tuple(x for x in values if x <= most.get(field, x))
            return tiles

        return chosen

    return decorate


@_tunable(rows=(64, 128, 256), warps=(4, 8), stages=(1, 2, 3, 4))
def select(block_size: int, dim: int, rows: int) -> Tiles:
    tier = _tier(dim)
    tile_rows = min(128 >> tier, padded(rows))
    return Tiles(tile_rows, block_size, 8 if tile_rows == block_size == 128 else 4, 2 if tier == 0 else 1)


@_tunable(rows=(32, 64, 128), warps=(4, 8), stages=(1, 2, 3, 4, 5))
def forward(block_size: int, dim: int) -> Tiles:
    if is_wide(dim):
        return Tiles(128, block_size, 8, 4)
    tier = _tier(dim)
    return Tiles(64 >> tier, block_size, 4, 3 if tier == 0 else 1)


@_tunable(rows=(64, 128, 256), keys=(32, 64, 128), warps=(4, 8), stages=(2, 3, 4, 5))
def dense_forward(block_size: int, dim: int, rows: int) -> Tiles:
    if is_wide(dim):  # whole, with the output in the registers of eight warps
        return Tiles(min(64 if architecture() == 90 else 32, padded(rows)), min(block_size, 32), 8, 3)
    tier = _tier(dim)
    tile_rows = min(128 >> tier, padded(rows))
    warps = 8 if tile_rows == 128 else 4
    if _as_measured(dim):
        # A load through a table gets half the stages, so five make three buffers.
        return Tiles(tile_rows, block_size, warps, 5)
    return Tiles(tile_rows, min(block_size, 64), warps, 3 if tier == 0 else 2)


def _backward_rows(built_in: Tiles) -> tuple[int, ...]:
    """Fewer rows can split an edge's teacher into more terms, which would slow Hopper's CuTe kernels too."""
    return tuple(rows for rows in (32, 64, 128) if rows >= built_in.rows or architecture() != 90)


@_tunable(rows=_backward_rows, keys=(64, 128), warps=(4, 8), stages=(1, 2, 3, 4, 5))
def backward(block_size: int, dim: int) -> Tiles:
    if is_wide(dim):
        return Tiles(128, block_size, 8, 4)
    tier = _tier(dim)
    keys = min(block_size, 128 >> tier)
    warps = 8 if keys * dim > 64 * 128 else 4
    stages = 1 if architecture() == 80 and dim > 128 else 2  # two would pass an A100's 163 KiB
    return Tiles(64 >> tier, keys, warps, 5 if _as_measured(dim) else stages)


@_tunable(rows=(32, 64, 128), stages=(3, 5, 7))
def key_gradient(block_size: int, dim: int) -> Tiles:
    return Tiles(64, block_size, 8, 5)


@_tunable(rows=(16, 32, 64, 128), keys=(64, 128), warps=(4, 8), stages=(1, 2, 3, 5))
def index_loss(block_size: int, dim: int) -> Tiles:
    warps = 8 if architecture() >= 100 else 4  # four spill registers there
    return Tiles(32, min(block_size, 128 >> _tier(dim)), warps, 3)


def _merge_rows(built_in: Tiles) -> tuple[int, ...]:
    return tuple(rows for shift in range(4) if (rows := 2 * built_in.rows >> shift))


@_tunable(rows=_merge_rows, warps=(2, 4, 8))
def merge(slots: int, dim: int) -> Tiles:
    return Tiles(max(1, min(64, 16384 // (slots * dim))), 0, 4 if slots * dim <= 16384 else 8, 1)
