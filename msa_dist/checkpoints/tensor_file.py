"""Safetensors files that are written as a stream, and read in ranges whose checksums are checked.

The header's metadata has a checksum for each MiB of each tensor. Whoever keeps the file's `Seal`, its size
and the header's checksum, can therefore trust any range after reading little more than that range.
"""

import contextlib
import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

BLOCK = 2**20
_DIGITS = 16  # of a checksum
_PINNED_BYTES = 64 * BLOCK
_LONGEST_HEADER = 10**8  # as in the safetensors library
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    "F8_E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Damaged(Exception):
    """A file is not what was written."""


class Seal(NamedTuple):
    size: int
    checksum: str


class Entry(NamedTuple):
    """A tensor that is yet to be written. `value` is called once, when its turn has come."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    value: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def write_tensors(path: Path, entries: Sequence[Entry], *, checksums: bool = True) -> Seal:
    """Writes a new safetensors file, a tensor at a time, and returns when it has reached the storage."""
    tensors: dict[str, Any] = {}
    size = 0
    for entry in sorted(entries, key=lambda entry: -entry.dtype.itemsize):  # which aligns them all
        place = [size, size := size + entry.nbytes]
        tensors[entry.key] = {"dtype": _NAMES[entry.dtype], "shape": entry.shape, "data_offsets": place}
    sums = {entry.key: "0" * _DIGITS * math.ceil(entry.nbytes / BLOCK) for entry in entries if checksums}

    def header() -> bytes:
        described = {"__metadata__": {"format": "pt", **sums}, **tensors}
        text = json.dumps(described, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    start, blocks = len(header()), _HostBlocks()
    with path.open("xb") as file:
        for entry in entries:
            file.seek(start + tensors[entry.key]["data_offsets"][0])
            found = []
            for block in blocks.of(entry):
                file.write(block)
                if checksums:
                    found.append(checksum(block))
            if checksums:
                sums[entry.key] = "".join(found)
        file.seek(0)
        file.write(header())
        file.flush()
        os.fsync(file.fileno())
    return Seal(start + size, checksum(header()))


class _HostBlocks:
    """Brings a GPU's tensors over through a small pinned buffer, on a stream that no training step uses."""

    def __init__(self) -> None:
        self._pinned: tuple[Tensor, torch.cuda.Stream] | None = None

    def of(self, entry: Entry) -> Iterator[memoryview]:
        value = entry.value().detach()
        assert (value.dtype, value.nbytes) == (entry.dtype, entry.nbytes), entry.key
        for chunk in value.contiguous().view(-1).view(torch.uint8).split(_PINNED_BYTES):
            data = (self._fetch(chunk) if chunk.is_cuda else chunk).numpy().data
            yield from (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))

    def _fetch(self, chunk: Tensor) -> Tensor:
        with torch.cuda.device(chunk.device):
            if self._pinned is None:
                buffer = torch.empty(_PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
                self._pinned = buffer, torch.cuda.Stream()
            buffer, stream = self._pinned
            with torch.cuda.stream(stream):
                return buffer[: len(chunk)].copy_(chunk)


class TensorFile:
    """An open safetensors file, readable even if deleted. Without a `seal` no checksum is checked."""

    def __init__(self, path: Path, seal: Seal | None = None) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        if seal is not None and size != seal.size:
            raise Damaged(f"{path.name} has {size:,} bytes, and was saved with {seal.size:,}")
        start = 8 + int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        if start > min(size, _LONGEST_HEADER):
            raise Damaged(f"{path.name} is not a safetensors file")
        header = os.pread(self._descriptor, start, 0)
        if seal is not None and checksum(header) != seal.checksum:
            raise Damaged(f"the header of {path.name} does not match its checksum")
        try:
            described = json.loads(header[8:])
            metadata = described.pop("__metadata__", None)
            self._sums: dict[str, str] | None = None if seal is None else metadata
            self.tensors: dict[str, Stored] = {}
            for key, tensor in described.items():
                begin, end = tensor["data_offsets"]
                self.tensors[key] = Stored(
                    DTYPES[tensor["dtype"]], tuple(tensor["shape"]), start + begin, end - begin
                )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"the header of {path.name} cannot be read ({error!r})") from None
        if any(stored.offset + stored.nbytes > size for stored in self.tensors.values()):
            raise Damaged(f"{path.name} is cut short")

    def blocks(self, key: str, first: int = 0, stop: int | None = None) -> Iterator[bytearray]:
        """Reads and checks the blocks that hold a tensor's bytes from `first` to `stop`."""
        stored = self.tensors[key]
        for start in range(first - first % BLOCK, stored.nbytes if stop is None else stop, BLOCK):
            block = bytearray(min(BLOCK, stored.nbytes - start))
            if os.preadv(self._descriptor, [block], stored.offset + start) != len(block):
                raise Damaged(f"{self.path.name} is cut short")
            digits = slice(start // BLOCK * _DIGITS, (start // BLOCK + 1) * _DIGITS)
            if self._sums is not None and checksum(memoryview(block)) != self._sums[key][digits]:
                raise Damaged(f"{key} in {self.path.name} does not match its checksum")
            yield block

    def read_into(self, target: Tensor, key: str, start: int) -> None:
        """Fills a flat `target` of any dtype with the flattened tensor's elements from `start` on."""
        dtype = self.tensors[key].dtype
        skipped, filled = start % (BLOCK // dtype.itemsize), 0
        for block in self.blocks(key, start * dtype.itemsize, (start + len(target)) * dtype.itemsize):
            values = torch.frombuffer(block, dtype=dtype)[skipped:][: len(target) - filled]
            target[filled : filled + len(values)] = values
            skipped, filled = 0, filled + len(values)

    def verify(self) -> None:
        """Reads every byte from the storage, and not from this machine's memory of what it wrote."""
        self._drop_page_cache()
        for key in self.tensors:
            for _ in self.blocks(key):
                pass
        self._drop_page_cache()

    def _drop_page_cache(self) -> None:
        with contextlib.suppress(OSError):  # it is only advice, which not every file system takes
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
