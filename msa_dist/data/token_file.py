"""One data file's tokens, as the cache keeps them.

body        int32: each record's ids, then its labels if it has any
checksums   one for each 16 KiB of the body
records     a row of `RECORD` for each
footer      the body's length, the number of records, the largest token, the number of empty records,
            and a checksum of the last two parts
"""

import array
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash

from msa_dist.errors import UserError
from msa_dist.parallel.layout import IGNORED_LABEL

BY_FOLDER = 1  # a key that stands for the folder in which the file is found
_FLAGS = [("from_text", "?"), ("has_labels", "?"), ("first_is_labelled", "?")]
RECORD = np.dtype([("length", "<u4"), *_FLAGS, ("labelled", "<u4"), ("key", "<u8"), ("digest", "<u8")])
_ROW, _FOOTER = struct.Struct("<I???IQQ"), struct.Struct("<QQQQ")
_BLOCK = 2**14


class Tokens(NamedTuple):
    """A tokenized record. `labels` is None where they equal the ids."""

    ids: np.ndarray
    labels: np.ndarray | None
    key: int
    from_text: bool


class Body(NamedTuple):
    """The body of a token file, which is opened for each read."""

    path: Path
    nbytes: int

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads and verifies a range of its numbers."""
        first, last = 4 * start // _BLOCK, -(-4 * stop // _BLOCK)
        begin, end = first * _BLOCK, min(last * _BLOCK, self.nbytes)
        try:
            with self.path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), end - begin, begin)
                sums = os.pread(file.fileno(), 8 * (last - first), self.nbytes + 8 * first)
        except FileNotFoundError:
            raise UserError(
                f"{self.path} was removed from the token cache: run the same command again"
            ) from None
        if _checksums(data) != sums or not sums:
            self.path.unlink(missing_ok=True)
            raise UserError(
                f"{self.path} in the token cache was damaged: run the same command to make it anew"
            )
        return np.frombuffer(data, "<i4")[start - begin // 4 :][: stop - start]


class Table(NamedTuple):
    body: Body
    records: np.ndarray
    largest: int  # of the tokens and labels
    empty: int  # the records that had nothing to train on


def join_key(value: str) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def _checksums(data: bytes | memoryview) -> bytes:
    blocks = (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
    return array.array("Q", map(xxhash.xxh3_64_intdigest, blocks)).tobytes()


def write_tokens(file: IO[bytes], records: Iterable[Tokens | None]) -> None:
    sums, table, unsummed, largest, empty = bytearray(), bytearray(), bytearray(), 0, 0
    for record in records:
        if record is None:
            empty += 1
            continue
        ids = np.ascontiguousarray(record.ids, "<i4")
        labels = ids if record.labels is None else np.ascontiguousarray(record.labels, "<i4")
        digest = xxhash.xxh3_64(ids.data)
        digest.update(labels.data)
        labelled = labels != IGNORED_LABEL
        flags = record.from_text, labels is not ids, labelled[0]
        table += _ROW.pack(len(ids), *flags, labelled.sum(), record.key, digest.intdigest())
        largest = max(largest, int(ids.max()), int(labels.max()))
        for column in (ids,) if labels is ids else (ids, labels):
            file.write(column.data)
            unsummed += column.data
        in_whole_blocks = len(unsummed) // _BLOCK * _BLOCK
        sums += _checksums(memoryview(unsummed)[:in_whole_blocks])
        unsummed = unsummed[in_whole_blocks:]
    table += _FOOTER.pack(file.tell(), len(table) // _ROW.size, largest, empty)
    file.write(sums + _checksums(bytes(unsummed)) + table + xxhash.xxh3_64_digest(table))


def read_table(path: Path) -> Table:
    """Reads a token file's table of records. Raises ValueError if that is damaged."""
    with path.open("rb") as file:
        if (size := file.seek(0, os.SEEK_END)) < _FOOTER.size + 8:
            raise ValueError(path)
        file.seek(-_FOOTER.size - 8, os.SEEK_END)
        body, count, largest, empty = _FOOTER.unpack(file.read(_FOOTER.size))
        start = body + -(-body // _BLOCK) * 8
        if start + count * _ROW.size + _FOOTER.size + 8 != size:
            raise ValueError(path)
        file.seek(start)
        rest = file.read()
    if xxhash.xxh3_64_digest(rest[:-8]) != rest[-8:]:
        raise ValueError(path)
    return Table(Body(path, body), np.frombuffer(rest, RECORD, count), largest, empty)
