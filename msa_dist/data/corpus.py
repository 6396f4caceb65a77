"""Documents over the cache's tokenized records. Only lengths are in memory; tokens are read on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from msa_dist.data.cache import TokenCache, cache_folder
from msa_dist.data.files import find_files
from msa_dist.data.token_file import BY_FOLDER, Body, join_key
from msa_dist.data.tokenizer import behaviour_digest
from msa_dist.data.tokens import check_vocabulary
from msa_dist.errors import UserError
from msa_dist.parallel.layout import IGNORED_LABEL
from msa_dist.recipe.keys import STANDARD_LIBRARY, DataRecipe


def _is_masked(records: np.ndarray) -> np.ndarray:
    return records["labelled"] + ~records["first_is_labelled"] < records["length"]


@dataclass(frozen=True)
class Corpus:
    """Tokenized documents. Each is a range of the tape: all records end to end, joined ones side by side."""

    files: list[Path]
    inputs: str  # a digest of the files' content, the tokenizer and the reading settings
    bodies: list[Body]  # of the files
    body_edges: np.ndarray  # where each starts, in numbers, if all are laid end to end
    records: np.ndarray  # in the order of the tape
    offsets: np.ndarray  # of the records, counted like `body_edges`
    edges: np.ndarray  # where each record starts on the tape, and where the last ends
    starts: np.ndarray  # of the documents, on the tape
    lengths: np.ndarray
    masked: np.ndarray  # which documents have a token with no label, other than a record's first
    left_out: dict[str, int]  # how many records or documents, by the cause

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
        rows = range(int(self.edges.searchsorted(start, side="right")) - 1, self.edges.searchsorted(stop))
        parts = [self._read_record(row, start - self.edges[row], stop - self.edges[row]) for row in rows]
        ids, labels = np.concatenate(parts, axis=1, dtype=np.int64)
        return ids, labels

    def _read_record(self, row: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that a record has between `start` and `stop`, and their labels."""
        number = self.body_edges.searchsorted(self.offsets[row], side="right") - 1
        body, offset = self.bodies[number], self.offsets[row] - self.body_edges[number]
        length = int(self.records["length"][row])
        start, stop = int(offset + max(start, 0)), int(offset + min(stop, length))
        ids = body.read(start, stop)
        return ids, body.read(start + length, stop + length) if self.records["has_labels"][row] else ids

    def _sums(self, per_record: np.ndarray) -> np.ndarray:
        """The sum over each document's records, modulo 2^64."""
        totals = np.append(np.uint64(0), per_record.cumsum(dtype=np.uint64))
        first, stop = self.edges.searchsorted([self.starts, self.starts + self.lengths])
        return totals[stop] - totals[first]

    def record_count(self) -> int:
        return int(self._sums(np.ones(len(self.records), bool)).sum())

    def longest_masked_record(self, up_to: int) -> int:
        """Among those of at most `up_to` tokens."""
        lengths = self.records["length"][_is_masked(self.records)]
        return int(lengths[lengths <= up_to].max(initial=0))

    def locate(self, document: int, start: int) -> str:
        """The file of a document's token, and its record's number among those there that are not empty."""
        offset = self.offsets[self.edges.searchsorted(self.starts[document] + start, side="right") - 1]
        file = self.body_edges.searchsorted(offset, side="right") - 1
        number = ((self.offsets >= self.body_edges[file]) & (self.offsets <= offset)).sum()
        return f"record {number} of {self.files[file]}"

    def fingerprints(self) -> np.ndarray:
        """A number for each document, equal for documents of the same records."""
        return self._sums(self.records["digest"])

    def examples(self, document: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A document's records, each with any before it that have no label and so are its prompt.

        Returns their bounds, which of them are plain text, and which have a label after their first token.
        """
        start = self.starts[document]
        first, stop = self.edges.searchsorted([start, start + self.lengths[document]])
        records = self.records[first:stop]
        firsts = np.flatnonzero(np.append(True, records["labelled"][:-1] > 0))
        has_targets = np.add.reduceat(records["labelled"], firsts) > records["first_is_labelled"][firsts]
        bounds = self.edges[np.append(first + firsts, stop)] - start
        return bounds, ~np.logical_or.reduceat(_is_masked(records), firsts), has_targets

    def closing_token(self) -> int | None:
        """The last labelled token of the first conversation or completion, if there is any."""
        records = self.records
        rows = np.flatnonzero(records["from_text"] & records["has_labels"] & (records["labelled"] > 0))
        if not len(rows):
            return None
        first = rows[self.offsets[rows].argmin()]
        labels = self._read_record(first, 0, int(records["length"][first]))[1]
        return int(labels[labels != IGNORED_LABEL][-1])

    def digest(self) -> str:
        """A digest of the documents' tokens and labels, whatever files they came from."""
        changes = np.zeros(len(self.edges), np.int8)
        changes[self.edges.searchsorted(self.starts)] += 1
        changes[self.edges.searchsorted(self.starts + self.lengths)] -= 1
        in_a_document = changes.cumsum(dtype=np.int8)[:-1] > 0
        digest = xxhash.xxh3_64(self.records["digest"][in_a_document].tobytes())
        digest.update(self.lengths.astype("<i8").tobytes())
        return digest.hexdigest()

    def has_text(self) -> bool:
        """Whether the tokenizer made any of the tokens."""
        return bool(self._sums(self.records["from_text"]).any())

    @cached_property
    def has_targets(self) -> np.ndarray:
        """Which documents have a label after their first token."""
        firsts = self.records["first_is_labelled"][self.edges.searchsorted(self.starts)]
        return self._sums(self.records["labelled"]) > firsts

    def describe(self) -> str:
        least, median, upper, most = np.percentile(self.lengths, [0, 50, 90, 100], method="lower")
        return (
            f"{len(self):,} documents, {self.tokens:,} tokens; "
            f"lengths: shortest {least:,}, median {median:,}, 90% up to {upper:,}, longest {most:,}"
        ) + "".join(f"; left out {count:,} {cause}" for cause, count in self.left_out.items() if count)


def corpus_loader(tokenizer: Any, vocab_size: int) -> Callable[..., Corpus]:
    """`load_corpus` for many corpora. It digests the tokenizer once, which can take a second."""
    digest = behaviour_digest(tokenizer)
    return partial(load_corpus, tokenizer=tokenizer, vocab_size=vocab_size, tokenizer_digest=digest)


def load_corpus(
    data: DataRecipe,
    tokenizer: Any,
    vocab_size: int,
    without: Sequence[Path] = (),
    tokenizer_digest: str = "",
) -> Corpus:
    """Tokenizes the files, but those `without`, or finds them in the cache. Ranks share the work."""
    if data.sources:
        raise UserError("data.sources names several corpora, and this reads one: give data.path")
    if (source := data.path) is None:
        raise UserError(
            f"no data is named: set data.path to your documents, or for a trial to {STANDARD_LIBRARY}"
        )
    if not (files := find_files(source, data.include, cache_folder(data))):
        raise UserError("data.path names no file")
    left_out = {file.resolve() for file in without}
    if left_out and not (files := [file for file in files if file.resolve() not in left_out]):
        raise UserError(f"every file of {source} is held out: name other files in eval.path")
    cache = TokenCache(data, tokenizer, vocab_size, tokenizer_digest or behaviour_digest(tokenizer))
    corpus = _all_documents(files, data, cache, vocab_size)
    if not len(corpus):
        raise UserError(f"{source} has no text: every record is empty")
    wanted = (corpus.lengths >= data.min_tokens) & (corpus.lengths <= (data.max_tokens or np.inf))
    if not wanted.any():
        raise UserError(
            f"data.min_tokens and data.max_tokens leave nothing of {source} ({corpus.describe()})"
        )
    outside = {"outside data.min_tokens and data.max_tokens": int((~wanted).sum())}
    corpus = replace(corpus.subset(wanted), left_out=corpus.left_out | outside)
    learns_across = data.packing == "concatenate" and corpus.records["labelled"].any()
    if not corpus.has_targets.any() and not learns_across:
        raise UserError(
            f"{source} has nothing to learn: no document has a label other than -100 after its first token"
        )
    return corpus


def _all_documents(files: list[Path], data: DataRecipe, cache: TokenCache, vocab_size: int) -> Corpus:
    tables, inputs = cache.load(files)
    for file, table in zip(files, tables, strict=True):
        check_vocabulary(str(file), np.array([table.largest]), vocab_size)
    bodies, counts = [x.body for x in tables], [len(x.records) for x in tables]
    records = np.concatenate([x.records for x in tables])
    left_out = {"with no text": sum(x.empty for x in tables)}
    del tables  # so that memory holds one copy of the records
    sizes = records["length"].astype(np.int64) << records["has_labels"]
    offsets, firsts = sizes.cumsum() - sizes, np.arange(len(records))
    if data.join_by is not None:
        folders = np.array([join_key(str(file.parent)) for file in files], np.uint64).repeat(counts)
        keys = np.where(records["key"] == BY_FOLDER, folders, records["key"])
        _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(first_rows[groups], kind="stable")  # documents go by their first records
        records, offsets = records[order], offsets[order]
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    edges = np.append(0, records["length"].cumsum(dtype=np.int64))
    starts, body_edges = edges[firsts], np.cumsum([0, *(body.nbytes // 4 for body in bodies)])
    lengths, masked = np.diff(starts, append=edges[-1]), np.logical_or.reduceat(_is_masked(records), firsts)
    return Corpus(
        files, inputs, bodies, body_edges, records, offsets, edges, starts, lengths, masked, left_out
    )
