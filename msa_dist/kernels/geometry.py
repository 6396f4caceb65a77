"""Where blocks lie: in the packed sequence (`Documents`) and in one buffer's rows (`Placement`).

Blocks are numbered through the whole packed sequence. Every table is built on the host at block
granularity, so none costs a wait for the device.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

BLOCK_SIZES = (16, 32, 64, 128)
DEFAULT_BLOCK_SIZE = 128
Table = TypeVar("Table")


# Triton's own `cdiv` and `next_power_of_2` take microseconds on the host, which a short step feels.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def pays_for_rectangles(document_tokens: int, group: int, head_dim: int) -> bool:
    """Whether cuDNN saves a dense layer more than the host spends on each rectangle, about a millisecond."""
    return document_tokens * group * head_dim >= 1 << 24


def exclusive_cumsum(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def concatenated_ranges(starts: Tensor, counts: Tensor, total: int) -> Tensor:
    """`cat([arange(s, s + n) for s, n in zip(starts, counts)])`, where `total` is the sum of `counts`."""
    shifts = (starts - exclusive_cumsum(counts)).repeat_interleave(counts, output_size=total)
    return shifts + torch.arange(total, device=starts.device)


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copies a host table to the device as int32, without waiting for the work queued there."""
    table = table.to(torch.int32).contiguous()
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device)


@cache
def compute_capability(device: torch.device) -> tuple[int, int]:
    """A step asks fifteen times."""
    return torch.cuda.get_device_capability(device)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and compute_capability(device) >= (8, 9)


def current_queue(device: torch.device) -> Hashable:
    """What to keep a `Placement` under: its tables are ready, and safe to free, only on their own stream."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else device


def check_packing(cu_seqlens: Sequence[int] | Tensor, block_size: int) -> Tensor:
    if not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size is {block_size!r}; it must be one of {BLOCK_SIZES}")
    bounds = torch.as_tensor(cu_seqlens, device="cpu")
    if bounds.dim() != 1 or len(bounds) < 2:
        raise ValueError(f"cu_seqlens has shape {tuple(bounds.shape)}; it must be [documents + 1]")
    if bounds.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens holds {bounds.dtype}; it must hold int32 or int64")
    if bounds[0] != 0 or bounds[-1] <= 0 or (bounds.diff() < 0).any():
        raise ValueError(
            f"cu_seqlens is {bounds}; it must start at 0, never decrease and end at the number of tokens"
        )
    return bounds


class Documents:
    """A packed sequence, each document cut into blocks from its own first token."""

    def __init__(self, cu_seqlens: Sequence[int] | Tensor, block_size: int) -> None:
        bounds = check_packing(cu_seqlens, block_size)
        self.bounds = bounds.to(torch.int64, copy=True)
        self.block_size = block_size
        self.tokens = int(bounds[-1])

        self.lengths = self.bounds.diff()
        counts = (self.lengths + block_size - 1) // block_size
        self.blocks = int(counts.sum())
        self.block_document = torch.repeat_interleave(counts)
        self.block_place = concatenated_ranges(torch.zeros_like(counts), counts, self.blocks)
        self.block_start = self.bounds[self.block_document] + self.block_place * block_size
        self.block_length = (self.bounds[self.block_document + 1] - self.block_start).clamp(max=block_size)

    def last_reader(self, window: int | None) -> Tensor:
        """`[blocks]`: the last token that sees some of each block."""
        document_end = self.bounds[self.block_document + 1]
        reach = self.tokens if window is None else window - 1
        return (self.block_start + self.block_length + reach).minimum(document_end) - 1

    def block_of(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.block_start, tokens, right=True) - 1

    def same_packing(self, other: "Documents") -> bool:
        return torch.equal(self.bounds.unique_consecutive(), other.bounds.unique_consecutive())

    def in_order(self, device: torch.device) -> "Placement":
        """The placement in a buffer that holds the packed sequence as it is."""
        return Placement(self, self.block_start, self.tokens, device)


@dataclass(frozen=True, eq=False)
class Placement:
    """Some whole blocks of a packed sequence in the rows of a buffer. Rows of no block are padding."""

    documents: Documents
    start: Tensor  # host [blocks]: the block's first row, or -1 if it is not in this buffer
    rows: int
    device: torch.device
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def derived(self, make: Callable[..., Table], *arguments: Hashable) -> Table:
        """`make(self, *arguments)`, made once: every layer of a model asks for the same tables."""
        if (make, arguments) not in self._derived:
            self._derived[make, arguments] = make(self, *arguments)
        return self._derived[make, arguments]

    @cached_property
    def held(self) -> Tensor:
        """Host: the blocks in this buffer, ascending."""
        return (self.start >= 0).nonzero().flatten()

    @cached_property
    def tokens(self) -> int:
        return int(self.documents.block_length[self.held].sum())

    @cached_property
    def table(self) -> Tensor:
        """Device `[blocks, 3]`: each block's first row, its length and its place in its document."""
        documents = self.documents
        return upload(
            torch.stack([self.start, documents.block_length, documents.block_place], dim=1), self.device
        )

    @cached_property
    def held_on_device(self) -> Tensor:
        return upload(self.held, self.device)

    @cached_property
    def order(self) -> Tensor:
        """Device `[tokens]`: the rows that are not padding, in the order of the packed sequence."""
        start, length, _ = self.table[self.held_on_device].long().unbind(1)
        return concatenated_ranges(start, length, self.tokens)

    def readers(self, window: int | None) -> tuple[Tensor, Tensor]:
        """Host `[blocks]`: where the rows that see some of each block begin and end in `order`."""
        documents, is_held = self.documents, self.start >= 0
        first, last = exclusive_cumsum(documents.block_length * is_held), documents.last_reader(window)
        block = documents.block_of(last)
        return first, first[block] + (last + 1 - documents.block_start[block]) * is_held[block]

    def _per_row(self, per_held_block: Tensor) -> Tensor:
        length = self.table[self.held_on_device, 1]
        values = per_held_block.repeat_interleave(length, output_size=self.tokens)
        return values.new_full((self.rows,), -1).index_copy_(0, self.order, values)

    @cached_property
    def own_block(self) -> Tensor:
        """Device `[rows]`: the block that each row belongs to; -1 for padding."""
        return self._per_row(self.held_on_device)

    @cached_property
    def first_block(self) -> Tensor:
        """Device `[rows]`: the first block of each row's document; -1 for padding."""
        return self._per_row(self.held_on_device - self.table[self.held_on_device, 2])

    @cached_property
    def position(self) -> Tensor:
        """Device `[rows]`: each row's place in its document; 0 for padding."""
        offset = torch.arange(self.rows, device=self.device) - self.table[self.own_block, 0]
        position = (self.own_block - self.first_block) * self.documents.block_size + offset
        return position.masked_fill(self.own_block < 0, 0)

    def start_per_head(self, heads: int) -> Tensor:
        """Device `[blocks, heads]`: the `Keys.start` of a buffer that holds all heads of these blocks."""
        return self.derived(Placement._repeat_starts, heads)

    def _repeat_starts(self, heads: int) -> Tensor:
        return self.table[:, :1].repeat(1, heads)

    def selected_blocks(self, indices: Tensor) -> Tensor:
        """Renumbers a selection `[rows, heads, topk]` through the packed sequence; -1 stays -1."""
        return (indices + self.first_block[:, None, None]).masked_fill_(indices < 0, -1)
