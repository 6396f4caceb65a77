"""Reads the records of one data file."""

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

from msa_dist.errors import UserError

Record = tuple[str, dict[str, Any]]  # where it stands, for messages, and its fields

LONGEST = 2**30  # characters of a line, a text file or a JSON array, each of which is in memory whole
CONTENT_FIELDS = ("input_ids", "messages", "completion")  # each can stand in for the text
FOLDER = object()  # a text file's `folder`, which is not part of its content
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_JSON = (".jsonl", ".jsonlines", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".arrow", ".xlsx")
_ARCHIVES = (".tar", ".tgz", ".tbz2", ".txz", ".zip", ".7z", ".rar")
_BATCH_BYTES = 2**22


def without_compression(name: str) -> tuple[str, str | None]:
    suffix = Path(name).suffix
    compression = _COMPRESSIONS.get(suffix.lower())
    return name.removesuffix(suffix) if compression else name, compression


def file_kind(file: Path) -> tuple[str, str | None]:
    """All that the name says of how to read the file: its format's suffix, and its compression."""
    name, compression = without_compression(file.name)
    return Path(name).suffix.lower(), compression


def read_records(file: Path, raw: IO[bytes], text_key: str, *, as_format_1: bool = False) -> Iterator[Record]:
    """A record for each row of a JSON or Parquet file; any other file is one record of text.

    A run that began `as_format_1` goes on telling the two apart by the name alone.
    """
    kind, compression = file_kind(file)
    if kind in _TABLES:
        raise UserError(f"{file}: {kind} tables are not read; write it as JSONL or Parquet")
    if kind in _ARCHIVES and not as_format_1:
        raise UserError(f"{file} is an archive: unpack it, and name the folder")
    try:
        stream = fsspec.compression.compr[compression](raw, mode="rb")
        if compression in ("bz2", "xz", "zstd"):
            # Python takes damage at the start of a later stream for the file's end, and has no switch for it.
            stream._buffer.raw._trailing_error = ()
        if kind == ".parquet":
            yield from _parquet_rows(file, stream)
            return
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        lines = iter(lambda: _within_limit(file, text.readline(LONGEST + 1)), "")
        head = _first_two_lines(lines)
        if as_format_1:
            has_lines = kind in _JSON and kind != ".jsonlines"
        else:
            has_lines = kind in _JSON or _starts_with_record(head, text_key, kind)
        if kind in _JSON and has_lines and "".join(head).lstrip().startswith("["):
            yield from _json_array(file, _whole(file, head, text))
        elif has_lines:
            yield from _json_lines(file, itertools.chain(head, lines))
        else:
            yield from _unnamed_text(file, _whole(file, head, text), text_key, as_format_1)
        text.detach()  # or it would close the caller's file
    except UserError:
        raise
    except UnicodeDecodeError as error:
        other = "replace it if it is damaged" if compression else "if it is compressed, give it that suffix"
        raise UserError(f"{file} is not UTF-8 text ({error.reason}): save it as UTF-8, or {other}") from None
    except Exception as error:  # each codec has errors of its own
        raise UserError(f"{file} cannot be read: {error}") from None


def _within_limit(file: Path, text: str) -> str:
    if len(text) > LONGEST:
        raise UserError(f"{file} has over {LONGEST:,} characters in one piece: split it into lines of JSONL")
    if "\0" in text[:4]:
        raise UserError(f"{file} is not UTF-8 text (it starts with a zero byte): save it as UTF-8")
    return text


def _first_two_lines(lines: Iterator[str]) -> list[str]:
    """Of those that are not blank, with the blank ones before them."""
    head, wanted = [], 2
    for line in lines:
        head.append(line)
        if not (wanted := wanted - (not line.isspace())):
            break
    return head


def _whole(file: Path, head: list[str], rest: IO[str]) -> str:
    return _within_limit(file, "".join([*head, rest.read(LONGEST + 1)]))


def _has_content(value: Any, text_key: str) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint((text_key, *CONTENT_FIELDS))


def _starts_with_record(head: list[str], text_key: str, kind: str) -> bool:
    """Tools write JSONL as `part-00000`, or as `.txt`. Trained on as text, it would teach JSON's syntax."""
    lines = [line for line in head if not line.isspace()]
    if not lines or not re.match(r'\s*\{\s*"', lines[0]):
        return False
    if not kind.strip(".0123456789"):
        return True
    with contextlib.suppress(ValueError, RecursionError):
        if _has_content(json.loads(lines[0]), text_key):
            return True
        return len(lines) == 2 and isinstance(json.loads(lines[1]), dict)
    return False


def _is_array_of_records(text: str, text_key: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return bool(re.match(r"\s*\[\s*\{", text)) and any(
            _has_content(x, text_key) for x in json.loads(text)
        )
    return False


def _unnamed_text(file: Path, text: str, text_key: str, as_format_1: bool) -> Iterator[Record]:
    if not as_format_1:
        if text[257:262] == "ustar" and "\0" in text[:257]:
            raise UserError(f"{file} is an archive: unpack it, and name the folder")
        if _is_array_of_records(text, text_key):
            yield from _json_array(file, text)
            return
    yield str(file), {text_key: text, "folder": FOLDER}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated field's value becomes an error, which is raised only if that field is used."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        fields[key] = Repeated() if key in fields else value
    return fields


class Repeated:
    pass


def _parsed(text: str, file: Path, first_line: int, cure: str) -> Any:
    try:
        return json.loads(text.rstrip("\n"), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"{file}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{where}: {error.msg}; {cure}") from None


def _json_lines(file: Path, lines: Iterable[str]) -> Iterator[Record]:
    cure = "each line must be one JSON object, or the whole file one array of them"
    for number, line in enumerate(lines, start=1):
        # Files that were joined with `cat` keep their byte-order marks.
        if (line := line.removeprefix("\ufeff")).strip():
            yield _record(f"{file}, line {number}", _parsed(line, file, number, cure), cure)


def _json_array(file: Path, text: str) -> Iterator[Record]:
    cure = "the file must be one array of JSON objects, or have one object in each line"
    for number, value in enumerate(_parsed(text, file, 1, cure), start=1):
        yield _record(f"{file}, record {number}", value, cure)


def _record(where: str, value: Any, cure: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where} is a JSON {type(value).__name__}; {cure}")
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
    """Parquet gives every object of a column all the fields that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    has_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(_without_nulls, value)) if has_objects else value
