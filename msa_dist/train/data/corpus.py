"""Documents over the cache's tokenized records. Only lengths are in memory; tokens are read on demand."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from msa_dist.train.data.cache import TokenCache, cache_folder
from msa_dist.train.data.files import find_files, standard_library_files
from msa_dist.train.data.token_file import BY_FOLDER, TokenFile, join_key
from msa_dist.train.data.tokens import check_vocabulary
from msa_dist.train.data.workers import tokenize_files
from msa_dist.train.errors import UserError
from msa_dist.train.recipe import DataRecipe


class RecordTable:
    """The records of all files, numbered through."""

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
        number = self._first_rows.searchsorted(row, side="right") - 1
        file, length = self._files[number], int(self.records["length"][row])
        offset = int(self._offsets[row] - self._offsets[self._first_rows[number]])
        start, stop = offset + start, offset + min(stop, length)
        ids = file.read(start, stop)
        return ids, file.read(start + length, stop + length) if self.records["has_labels"][row] else ids


@dataclass(frozen=True)
class Corpus:
    """A document is a run of the tape: all the records end to end, those with one key side by side."""

    table: RecordTable
    rows: np.ndarray  # the table's rows in the order of the tape
    row_edges: np.ndarray  # where each of them starts on the tape, and where the last ends
    starts: np.ndarray  # of the documents, on the tape
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def subset(self, documents: np.ndarray) -> "Corpus":
        return replace(self, starts=self.starts[documents], lengths=self.lengths[documents])

    def split(self, fraction: float, seed: int) -> tuple["Corpus", "Corpus"]:
        """The documents to train on, and a random share of at least one to hold out."""
        order = np.random.default_rng(seed).permutation(len(self))
        held_out = min(max(round(fraction * len(self)), 1), len(self) - 1)
        return self.subset(np.sort(order[held_out:])), self.subset(order[:held_out])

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
        """Of the records that these documents are made of, in the order of the tape."""
        inside = np.zeros(len(self.row_edges), np.int8)
        inside[self.row_edges.searchsorted(self.starts)] += 1
        inside[self.row_edges.searchsorted(self.starts + self.lengths)] -= 1
        return self.table.records[name][self.rows[inside.cumsum(dtype=np.int8)[:-1] > 0]]

    def digest(self) -> str:
        """Of the documents' tokens and labels, whatever files they came from."""
        digest = xxhash.xxh3_64(self._column("digest").tobytes())
        digest.update(self.lengths.astype("<i8").tobytes())
        return digest.hexdigest()

    def has_text(self) -> bool:
        """Whether the tokenizer made any of the tokens."""
        return bool(self._column("from_text").any())

    def targets(self) -> int:
        """The labelled tokens that have an earlier one in their document."""
        firsts = self.rows[self.row_edges.searchsorted(self.starts)]
        return int(self._column("labelled").sum()) - int(
            self.table.records["first_is_labelled"][firsts].sum()
        )

    def describe(self) -> str:
        least, median, upper, most = np.percentile(self.lengths, [0, 50, 90, 100], method="lower")
        return (
            f"{len(self):,} documents, {self.tokens:,} tokens; "
            f"lengths: shortest {least:,}, median {median:,}, 90% up to {upper:,}, longest {most:,}"
        )


def load_corpus(data: DataRecipe, tokenizer: Any, vocab_size: int, *, as_format_1: bool = False) -> Corpus:
    """Tokenizes the files, or finds them in the cache. Ranks that call it at once share the work.

    `as_format_1` is for a run that began with that format of checkpoints, and must keep its samples.
    """
    source = data.path or "the standard library"
    if data.path is None:
        files = standard_library_files()
    elif not (files := find_files(data.path, data.include, cache_folder(data), as_format_1=as_format_1)):
        raise UserError("data.path names no file")
    cache = TokenCache(data, tokenizer, vocab_size, as_format_1=as_format_1)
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
    corpus = Corpus(table, rows, row_edges, starts, np.diff(starts, append=row_edges[-1]))
    wanted = (corpus.lengths >= data.min_tokens) & (corpus.lengths <= (data.max_tokens or np.inf))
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
