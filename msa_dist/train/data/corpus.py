"""Documents over the table of tokenized records. Only lengths are in memory; tokens are read on demand."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np

from msa_dist.train.data.files import find_files, standard_library_files
from msa_dist.train.data.tokens import tokenize_files
from msa_dist.train.errors import UserError
from msa_dist.train.recipe import DataRecipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """A document is a run of the tape: all the records end to end, those with one key side by side."""

    table: datasets.Dataset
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
            row = self.table[int(self.rows[place])]
            window = slice(max(start - self.row_edges[place], 0), stop - self.row_edges[place])
            ids.append(row["input_ids"][0].values.to_numpy()[window])
            labels.append(
                row["labels"][0].values.to_numpy()[window] if row["labels"][0].is_valid else ids[-1]
            )
        return np.concatenate(ids, dtype=np.int64), np.concatenate(labels, dtype=np.int64)

    def describe(self) -> str:
        least, median, upper, most = np.percentile(self.lengths, [0, 50, 90, 100], method="lower")
        return (
            f"{len(self):,} documents, {self.tokens:,} tokens; "
            f"lengths: shortest {least:,}, median {median:,}, 90% up to {upper:,}, longest {most:,}"
        )


def load_corpus(data: DataRecipe, tokenizer: Any, vocab_size: int) -> Corpus:
    """Tokenizes the files, or finds them in the cache. Ranks may call it at once: one does the work."""
    files = standard_library_files() if data.path is None else find_files(data.path, data.include)
    source = data.path or "the standard library"
    if not files:
        raise UserError("data.path names no file")
    log.info("Reading %d file(s) of %s; they are tokenized once, then cached", len(files), source)
    table = tokenize_files(files, data, tokenizer, vocab_size).with_format("arrow")
    record_lengths = table.data.column("length").to_numpy()
    rows = np.flatnonzero(record_lengths)
    if not len(rows):
        raise UserError(f"{source} has no text: every record is empty")
    firsts = np.arange(len(rows))
    if data.join_by is not None:
        keys = table.data.column("key").drop_null().dictionary_encode().combine_chunks().indices.to_numpy()
        order = np.argsort(keys, kind="stable")
        rows, firsts = rows[order], np.flatnonzero(np.diff(keys[order], prepend=-1))
    row_edges = np.concatenate([[0], record_lengths[rows].cumsum()])
    starts = row_edges[firsts]
    corpus = Corpus(table, rows, row_edges, starts, np.diff(starts, append=row_edges[-1]))
    wanted = (corpus.lengths >= data.min_tokens) & (corpus.lengths <= (data.max_tokens or np.inf))
    if not wanted.any():
        raise UserError(
            f"data.min_tokens and data.max_tokens leave nothing of {source} ({corpus.describe()})"
        )
    return corpus.subset(wanted)
