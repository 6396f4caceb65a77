"""Reads the records of one data file.

A file is Parquet or JSON if its name says so, and JSON too if it starts with a record. Any other is one text.
"""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec.compression
import pyarrow.parquet

from msa_dist.data import conversation
from msa_dist.errors import UserError

Record = tuple[str, dict[str, Any]]  # where it stands, for messages, and its fields

LONGEST = 2**30  # characters of a line, a text file or a JSON array, each of which is in memory whole
CONTENT_FIELDS = ("input_ids", *conversation.CONTENT_FIELDS)  # each can stand in for the text
FOLDER = object()  # a text file's `folder`, which is not part of its content
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_JSON = (".jsonl", ".jsonlines", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".arrow", ".xlsx")
_ARCHIVES = (".tar", ".tgz", ".tbz2", ".txz", ".zip", ".7z", ".rar")
_UNPACK = "is an archive: unpack it, and name the folder"
_JSON_CURE = "each line must be one JSON object, or the whole file one array of them"
_BATCH_BYTES = 2**22


def without_compression(name: str) -> tuple[str, str | None]:
    suffix = Path(name).suffix
    compression = _COMPRESSIONS.get(suffix.lower())
    return name.removesuffix(suffix) if compression else name, compression


def file_kind(file: Path) -> tuple[str, str | None]:
    """All that the name says of how to read the file: its format's suffix, and its compression."""
    name, compression = without_compression(file.name)
    return Path(name).suffix.lower(), compression


def read_records(file: Path, raw: IO[bytes], text_key: str) -> Iterator[Record]:
    """Yields the records of `file`, whose bytes `raw` reads."""
    kind, compression = file_kind(file)
    if kind in _TABLES:
        raise UserError(f"{file}: {kind} tables are not read; write it as JSONL or Parquet")
    if kind in _ARCHIVES:
        raise UserError(f"{file} {_UNPACK}")
    try:
        stream = fsspec.compression.compr[compression](raw, mode="rb")
        if compression in ("bz2", "xz", "zstd"):
            # Python takes damage at the start of a later stream for the file's end, and has no switch for it.
            stream._buffer.raw._trailing_error = ()
        if kind == ".parquet":
            yield from _parquet_rows(file, stream)
            return
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        yield from _text_records(file, text, text_key)
        text.detach()  # or it would close the caller's file
    except UserError:
        raise
    except UnicodeDecodeError as error:
        other = "replace it if it is damaged" if compression else "if it is compressed, give it that suffix"
        raise UserError(f"{file} is not UTF-8 text ({error.reason}): save it as UTF-8, or {other}") from None
    except Exception as error:  # each codec has errors of its own
        raise UserError(f"{file} cannot be read: {error}") from None


def _text_records(file: Path, stream: IO[str], text_key: str) -> Iterator[Record]:
    def is_json(start: str) -> bool:
        """The rule. Tools also write JSON as `part-00000` or `.txt`, which as text would teach its syntax."""
        return file_kind(file)[0] in _JSON or _has_record(start, text_key)

    lines, head = iter(lambda: _within_limit(file, stream.readline(LONGEST + 1)), ""), []
    for line in lines:
        head.append(line)
        if not line.isspace():
            break
    start = "".join(head)
    is_array = start.lstrip().startswith("[")
    if not is_array and is_json(start):
        yield from _json_lines(file, itertools.chain(head, lines))
        return
    text = _within_limit(file, start + stream.read(LONGEST + 1))
    if is_array and is_json(text):
        for number, value in enumerate(_parsed(text, file), start=1):
            yield _record(f"{file}, record {number}", value)
    else:
        _check_is_plain(file, text, text_key)
        yield str(file), {text_key: text, "folder": FOLDER}


def _within_limit(file: Path, text: str) -> str:
    if len(text) > LONGEST:
        raise UserError(f"{file} has over {LONGEST:,} characters in one piece: split it into lines of JSONL")
    if "\0" in text[:4]:
        raise UserError(f"{file} is not UTF-8 text (it starts with a zero byte): save it as UTF-8")
    return text


def _json_or_none(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _has_record(text: str, text_key: str) -> bool:
    """Whether this is JSON of an object with a field to train on, or of an array with such an object."""
    value, fields = _json_or_none(text), {text_key, *CONTENT_FIELDS}
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and fields & item.keys() for item in items)


def _check_is_plain(file: Path, text: str, text_key: str) -> None:
    """Refuses what the rule takes for one text, but nobody means as one."""
    if text[257:262] == "ustar" and "\0" in text[:257]:
        raise UserError(f"{file} {_UNPACK}")
    if start := re.match(r'\s*(\{[^\S\n]*".*)\s*(.*)', text):
        has_no_suffix = not file_kind(file)[0].strip(".0123456789")
        if has_no_suffix or all(isinstance(_json_or_none(line), dict) for line in start.groups()):
            raise UserError(
                f"{file} looks like JSONL, but its first line is no JSON object with {text_key!r}: "
                "mend that line, or name its text's field in data.text_key"
            )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        fields[key] = Repeated() if key in fields else value
    return fields


class Repeated:
    """The value of a field that a JSON object has twice. It is an error only if that field is used."""


def _parsed(text: str, file: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip("\n"), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"{file}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{where}: {error.msg}; {_JSON_CURE}") from None


def _json_lines(file: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        # Files that were joined with `cat` keep their byte-order marks.
        if (line := line.removeprefix("\ufeff")).strip():
            yield _record(f"{file}, line {number}", _parsed(line, file, number))


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where} is a JSON {type(value).__name__}; {_JSON_CURE}")
    return where, value


def _parquet_rows(file: Path, stream: IO[bytes]) -> Iterator[Record]:
    table, numbers = pyarrow.parquet.ParquetFile(stream, buffer_size=_BATCH_BYTES), itertools.count(1)
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 256)
        for batch in table.iter_batches(batch_size=rows, row_groups=[number], use_threads=False):
            for fields in batch.to_pylist():
                yield f"{file}, row {next(numbers)}", {key: _without_nulls(x) for key, x in fields.items()}


def _without_nulls(value: Any) -> Any:
    """Drops null fields: Parquet gives every object of a column all the fields that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    has_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(_without_nulls, value)) if has_objects else value
