"""Finds data files and reads their records."""

import gzip
import json
import logging
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from msa_dist.train.errors import UserError

log = logging.getLogger(__name__)

Record = tuple[str, dict[str, Any]]  # where it stands, for messages, and its fields


def standard_library_files() -> list[Path]:
    """The running Python's own source, without its tests, some of which are malformed on purpose."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    packages = [folder for folder in root.iterdir() if folder.name not in left_out]
    files = [*root.glob("*.py"), *(file for folder in packages for file in folder.rglob("*.py"))]
    return sorted(file for file in files if left_out.isdisjoint(file.relative_to(root).parts))


def find_files(paths: str | Sequence[str], include: Sequence[str]) -> list[Path]:
    files = []
    for name in [paths] if isinstance(paths, str) else paths:
        path = Path(name).expanduser().absolute()
        if path.is_file():
            files.append(path)
        elif path.is_dir():
            files += _folder_files(path, include)
        else:
            raise UserError(f"{name}: no such file or folder")
    return files


def _folder_files(folder: Path, include: Sequence[str]) -> list[Path]:
    visible = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    files = [
        file for file in visible if any(Path(str(file).lower()).match(pattern.lower()) for pattern in include)
    ]
    if not files:
        raise UserError(f"{folder} has no file like {', '.join(include)}: name yours in data.include")
    if others := sorted(set(visible) - set(files)):
        log.warning("%s: data.include leaves out %d file(s), such as %s", folder, len(others), others[0].name)
    return files


def read_records(file: Path, text_key: str) -> Iterator[Record]:
    """A record for each row of a JSONL or Parquet file; any other file is one record of text."""
    compressed = file.suffix == ".gz"
    kind = Path(file.stem if compressed else file.name).suffix.lower()
    if kind in (".csv", ".tsv", ".arrow"):
        raise UserError(f"{file}: {kind} tables are not read; write it as JSONL or Parquet")
    try:
        if kind == ".parquet":
            yield from _parquet_rows(file)
            return
        with (gzip.open if compressed else open)(file, "rt", encoding="utf-8-sig") as stream:
            if kind in (".jsonl", ".ndjson", ".json"):
                yield from _json_lines(file, stream)
            else:
                yield str(file), {text_key: stream.read(), "folder": str(file.parent)}
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    except (OSError, EOFError, pyarrow.ArrowException) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _json_lines(file: Path, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        where = f"{file}, line {number}"
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where}, column {error.colno}: {error.msg}; each line must be one JSON object"
            ) from None
        if not isinstance(fields, dict):
            raise UserError(f"{where} is a JSON {type(fields).__name__}; each line must be one JSON object")
        yield where, fields


def _parquet_rows(file: Path) -> Iterator[Record]:
    batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=16)
    for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        yield f"{file}, row {number}", fields
