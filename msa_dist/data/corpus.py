"""Documents over the cache's tokenized records. Only lengths are in memory; tokens are read on demand."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from msa_dist.data.cache import TokenCache, cache_folder
from msa_dist.data.files import find_files, standard_library_files
from msa_dist.data.token_file import BY_FOLDER, TokenFile, join_key
from msa_dist.data.tokens import check_vocabulary
from msa_dist.data.workers import tokenize_files
from msa_dist.errors import UserError
from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.recipe.keys import DataRecipe


class RecordTable:
    """The records of all files in one table."""

    def __init__(self, sources: list[Path], files: list[TokenFile]) -> None:
        self._files = files
        tables = [file.take_records() for file in files]
        self._first_rows = np.cumsum([0, *map(len, tables)])
        self.records = np.concatenate(tables)
        for source, (first, stop) in zip(sources, itertools.pairwise(self._first_rows), strict=True):
            keys = self.records["key"][first:stop]
            keys[keys == BY_FOLDER] = join_key(str(source.parent))
        sizes = self.records["length"].astype(np.int64) << self.records["has_labels"]
        self._offsets = np.concatenate([[0], sizes.cumsum()])

    def read(self, row: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens `start` to `stop` of a record, and their labels."""
        number = self._first_rows.searchsorted(row, side="right") - 1
        file, length = self._files[number], int(self.records["length"][row])
        offset = int(self._offsets[row] - self._offsets[self._first_rows[number]])
        start, stop = offset + start, offset + min(stop, length)
        ids = file.read(start, stop)
        return ids, file.read(start + length, stop + length) if self.records["has_labels"][row] else ids


def _is_masked(records: np.ndarray) -> np.ndarray:
    return records["labelled"] + ~records["first_is_labelled"] < records["length"]


@dataclass(frozen=True)
class Corpus:
    """Tokenized documents. Each is a range of the tape: all records end to end, joined ones side by side."""

    files: list[Path]
    inputs: str  # a digest of the files' content, the tokenizer and the reading settings
    table: RecordTable
    rows: np.ndarray  # the table's rows in the order of the tape
    row_edges: np.ndarray  # where each of them starts on the tape, and where the last ends
    starts: np.ndarray  # of the documents, on the tape
    lengths: np.ndarray
    masked: np.ndarray  # which documents have a token with no label, other than a record's first

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def subset(self, documents: np.ndarray) -> "Corpus":
        starts, lengths, masked = self.starts[documents], self.lengths[documents], self.masked[documents]
        return replace(self, starts=starts, lengths=lengths, masked=masked)

    def read(self, document: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens `start` to `stop` of a document, and their labels, not shifted."""
        start, stop = self.starts[document] + start, self.starts[document] + stop
        first = int(self.row_edges.searchsorted(start, side="right")) - 1
        ids, labels = [], []
        for place in range(first, int(self.row_edges.searchsorted(stop))):
            edge = int(self.row_edges[place])
            own_ids, own_labels = self.table.read(
                self.rows[place], int(max(start - edge, 0)), int(stop - edge)
            )
            ids.append(own_ids)
            labels.append(own_labels)
        return np.concatenate(ids, dtype=np.int64), np.concatenate(labels, dtype=np.int64)

    def _column(self, name: str) -> np.ndarray:
        """A column of the records that these documents are made of, in the order of the tape."""
        inside = np.zeros(len(self.row_edges), np.int8)
        inside[self.row_edges.searchsorted(self.starts)] += 1
        inside[self.row_edges.searchsorted(self.starts + self.lengths)] -= 1
        return self.table.records[name][self.rows[inside.cumsum(dtype=np.int8)[:-1] > 0]]

    def _sums(self, per_record: np.ndarray) -> np.ndarray:
        """The sum over each document's records. Unsigned numbers wrap around."""
        totals = np.concatenate([per_record.dtype.type([0]), per_record[self.rows].cumsum()])
        first, stop = self.row_edges.searchsorted([self.starts, self.starts + self.lengths])
        return totals[stop] - totals[first]

    def masked_records_over(self, length: int) -> int:
        records = self.table.records
        return int(self._sums((_is_masked(records) & (records["length"] > length)).astype(np.int64)).sum())

    def fingerprints(self) -> np.ndarray:
        """A number for each document, equal for documents of the same records."""
        return self._sums(self.table.records["digest"])

    def record_edges(self, document: int, start: int, length: int) -> np.ndarray:
        """Where records begin in a range of a document, counted from `start`, with 0 and `length`."""
        start += self.starts[document]
        first, stop = self.row_edges.searchsorted([start + 1, start + length])
        return np.concatenate([[0], self.row_edges[first:stop] - start, [length]])

    def closing_token(self) -> int | None:
        """The last labelled token of the first conversation or completion, if there is any."""
        records = self.table.records
        rows = np.flatnonzero(records["from_text"] & records["has_labels"] & (records["labelled"] > 0))
        if not len(rows):
            return None
        labels = self.table.read(rows[0], 0, int(records["length"][rows[0]]))[1]
        return int(labels[labels != IGNORED_LABEL][-1])

    def digest(self) -> str:
        """A digest of the documents' tokens and labels, whatever files they came from."""
        digest = xxhash.xxh3_64(self._column("digest").tobytes())
        digest.update(self.lengths.astype("<i8").tobytes())
        return digest.hexdigest()

    def has_text(self) -> bool:
        """Whether the tokenizer made any of the tokens."""
        return bool(self._column("from_text").any())

    def targets(self) -> int:
        """The number of labelled tokens that have an earlier one in their document."""
        firsts = self.rows[self.row_edges.searchsorted(self.starts)]
        return int(self._column("labelled").sum() - self.table.records["first_is_labelled"][firsts].sum())

    def describe(self) -> str:
        least, median, upper, most = np.percentile(self.lengths, [0, 50, 90, 100], method="lower")
        return (
            f"{len(self):,} documents, {self.tokens:,} tokens; "
            f"lengths: shortest {least:,}, median {median:,}, 90% up to {upper:,}, longest {most:,}"
        )


def load_corpus(data: DataRecipe, tokenizer: Any, vocab_size: int) -> Corpus:
    """Tokenizes the files, or finds them in the cache. Ranks that call it at once share the work."""
    if data.sources:
        raise UserError("data.sources names several corpora, and this reads one: give data.path")
    source = data.path or "the standard library"
    if data.path is None:
        files = standard_library_files()
    elif not (files := find_files(data.path, data.include, cache_folder(data))):
        raise UserError("data.path names no file")
    cache = TokenCache(data, tokenizer, vocab_size)
    tokenized = tokenize_files(files, cache, data.workers)
    for file, tokens in zip(files, tokenized, strict=True):
        check_vocabulary(str(file), np.array([tokens.largest]), vocab_size)
    table = RecordTable(files, tokenized)
    record_lengths = table.records["length"].astype(np.int64)
    if not len(record_lengths):
        raise UserError(f"{source} has no text: every record is empty")
    rows = firsts = np.arange(len(record_lengths))
    if data.join_by is not None:
        _, first_rows, groups = np.unique(table.records["key"], return_index=True, return_inverse=True)
        keys = first_rows[groups]  # documents stand in the order of their first records
        rows = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[rows], prepend=-1))
    row_edges = np.concatenate([[0], record_lengths[rows].cumsum()])
    starts = row_edges[firsts]
    lengths = np.diff(starts, append=row_edges[-1])
    masked = np.logical_or.reduceat(_is_masked(table.records)[rows], firsts)
    corpus = Corpus(files, cache.inputs_digest(files), table, rows, row_edges, starts, lengths, masked)
    wanted = (lengths >= data.min_tokens) & (lengths <= (data.max_tokens or np.inf))
    if not wanted.any():
        raise UserError(
            f"data.min_tokens and data.max_tokens leave nothing of {source} ({corpus.describe()})"
        )
    corpus = corpus.subset(wanted)
    if not corpus.targets() and not (data.packing == "concatenate" and table.records["labelled"].any()):
        raise UserError(
            f"{source} has nothing to learn: no document has a label other than -100 after its first token"
        )
    return corpus
