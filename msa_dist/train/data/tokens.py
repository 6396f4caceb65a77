"""Tokenizes records once, into a memory-mapped table that later runs find in the cache."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers
from datasets.fingerprint import Hasher

from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.train.data.files import Record, read_records
from msa_dist.train.errors import UserError
from msa_dist.train.recipe import DataRecipe

_CACHE_VERSION = 1  # raise it when the same files would give other rows
_RECORDS_AT_ONCE = 64


def load_tokenizer(name: str) -> Any:
    """`name` is a hub name, a folder, or "bytes": 259 tokens, with nothing to download."""
    if name == "bytes":
        return transformers.ByT5Tokenizer(extra_ids=0)
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f'no tokenizer at {name}: set model.tokenizer to one, or to "bytes" ({error})'
        ) from None


def tokenize_files(files: list[Path], data: DataRecipe, tokenizer: Any, vocab_size: int) -> datasets.Dataset:
    """A row for each record: `input_ids`, `labels` or null, `length`, and the `key` that joins records."""
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    vocabulary = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    identity = [
        _CACHE_VERSION,
        stamps,
        data.text_key,
        data.join_by,
        vocabulary,
        tokenizer.eos_token_id,
        vocab_size,
    ]
    ids = datasets.List(datasets.Value("int32"))
    columns = {
        "input_ids": ids,
        "labels": ids,
        "length": datasets.Value("int64"),
        "key": datasets.Value("string"),
    }
    try:
        return datasets.Dataset.from_generator(
            _rows,
            gen_kwargs={"files": files, "data": data, "tokenizer": tokenizer, "vocab_size": vocab_size},
            features=datasets.Features(columns),
            fingerprint=Hasher.hash(repr(identity)),
            cache_dir=data.cache_dir,
            num_proc=data.workers if data.workers > 1 else None,
            writer_batch_size=_RECORDS_AT_ONCE,
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise


def _rows(files: list[Path], data: DataRecipe, tokenizer: Any, vocab_size: int) -> Iterator[dict[str, Any]]:
    records = (record for file in files for record in read_records(file, data.text_key))
    while batch := list(itertools.islice(records, _RECORDS_AT_ONCE)):
        texts = [_text(record, data.text_key) for record in batch]
        encoded = iter(_encode(tokenizer, [text for text in texts if text]))
        for record, text in zip(batch, texts, strict=True):
            ids, labels = (next(encoded), None) if text else _given_tokens(record)
            _check_vocabulary(record[0], ids, vocab_size)
            if labels is not None:
                _check_vocabulary(record[0], labels[labels != IGNORED_LABEL], vocab_size)
            key = _key(record, data.join_by) if len(ids) else None
            yield {"input_ids": ids, "labels": labels, "length": len(ids), "key": key}
    # The library refuses a table with no rows, in words of its own. Empty rows are never documents.
    yield {"input_ids": np.empty(0, np.int64), "labels": None, "length": 0, "key": None}


def _text(record: Record, text_key: str) -> str:
    """The text to tokenize: none if the record has tokens already, or is blank."""
    where, fields = record
    if fields.get("input_ids") is not None:
        return ""
    if text_key not in fields and "input_ids" not in fields:
        raise UserError(
            f"{where} has neither {text_key!r} nor 'input_ids', only {sorted(fields)}: "
            "mend the record, or name the field in data.text_key"
        )
    text = fields.get(text_key)
    if text is None:
        return ""
    if not isinstance(text, str):
        raise UserError(f"{where}: {text_key!r} must be a string, but is of type {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {text_key!r} has half a surrogate pair at character {error.start}"
        ) from None
    return "" if text.isspace() else text


def _encode(tokenizer: Any, texts: list[str]) -> list[np.ndarray]:
    """Each text's tokens, closed by the end-of-text token."""
    end = tokenizer.eos_token_id
    rows: list[Any]
    if isinstance(tokenizer, transformers.ByT5Tokenizer):  # its own loop takes a second a megabyte
        rows = [np.frombuffer(text.encode(), np.uint8).astype(np.int32) + tokenizer.offset for text in texts]
    else:
        rows = tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"] if texts else []
    return [np.asarray(row) if end is None or end in row[-1:] else np.append(row, end) for row in rows]


def _given_tokens(record: Record) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids and labels of a record that came tokenized, without its padding."""
    where, fields = record
    if fields.get("input_ids") is None:
        return np.empty(0, np.int64), None
    columns = {}
    for name in ("input_ids", "labels", "attention_mask"):
        if (values := fields.get(name)) is None:
            continue
        if not isinstance(values, list) or not set(map(type, values)) <= {int}:
            raise UserError(f"{where}: {name!r} must be a flat list of integers")
        if len(values) != len(fields["input_ids"]):
            raise UserError(f"{where} has {len(fields['input_ids'])} input_ids but {len(values)} {name}")
        columns[name] = np.array(values, dtype=np.int64)
    real = columns["attention_mask"] != 0 if "attention_mask" in columns else slice(None)
    return columns["input_ids"][real], columns["labels"][real] if "labels" in columns else None


def _check_vocabulary(where: str, ids: np.ndarray, vocab_size: int) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise UserError(
            f"{where} has token {outside[0]}, but the model's vocab_size is {vocab_size}: "
            "use the model's own tokenizer"
        )


def _key(record: Record, join_by: str | None) -> str | None:
    where, fields = record
    if join_by is None:
        return None
    if fields.get(join_by) is None:
        raise UserError(
            f"{where} has no {join_by!r}, which data.join_by names; its fields are {sorted(fields)}"
        )
    return str(fields[join_by])
