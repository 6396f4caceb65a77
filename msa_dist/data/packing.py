"""Packs documents into an endless stream of sequences.

A place in the stream is one number, the tokens before it, which means the same at any world size. If the
length changes in the middle of a pass, what is left of that pass is cut anew.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from msa_dist.data.corpus import Corpus
from msa_dist.data.cutting import Pass, Rules, Runs
from msa_dist.data.facts import FactWriter


class Piece(NamedTuple):
    document: int
    start: int
    stop: int


Pieces = Sequence[Piece]  # one sequence


class Stretch(NamedTuple):
    """The stream gave sequences of this length and packing up to this position."""

    seq_len: int
    whole: bool
    end: int


class SequenceStream:
    """`packing` is as in `DataRecipe`; a `seed` of None keeps the order of the files.

    `cuts_records` fills the sequences even with records that have masked labels. A run that began
    `before_format_3` keeps its samples: it does that too, and a new length gives the whole pass a new order.

    Attributes:
        stretches: What `take` has given in this pass, and must know to go on with another length.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        packing: str = "split",
        seed: int | None = None,
        cuts_records: bool = False,
        before_format_3: bool = False,
    ) -> None:
        self.corpus, self.packing, self.seed = corpus, packing, seed
        self.stretches: list[Stretch] = []
        self._tokens, self._whole, self._is_old = corpus.tokens, packing == "whole", before_format_3
        self._cuts_records = cuts_records or before_format_3
        self._latest: dict[tuple[Any, ...], Pass] = {}

    def _pass(self, number: int, seq_len: int, earlier: Sequence[Stretch] = ()) -> Pass:
        """What the `earlier` stretches have left of it."""
        if (key := (number, seq_len, *earlier)) not in self._latest:
            # RandomState's stream is frozen, so a run resumes in the same order under any later NumPy.
            permute = (
                np.arange if self.seed is None else np.random.RandomState([self.seed, number]).permutation
            )
            rules = Rules(self.corpus, permute, self._cuts_records, self._is_old)
            documents, start = permute(len(self.corpus)), number * self._tokens
            left = Runs(documents, np.zeros_like(documents), self.corpus.lengths[documents])
            for stretch in earlier:
                left, start = Pass(left, *stretch[:2], rules).left_after(stretch.end - start), stretch.end
            self._latest = {key: Pass(left, seq_len, self._whole, rules)}
        return self._latest[key]

    def take(self, position: int, count: int, seq_len: int) -> tuple[list[Pieces], int]:
        """The next `count` sequences, and the position after them.

        From any other position than the last one returned, all before it counts as having had this length.
        """
        goes_on = self.stretches and self.stretches[-1].end == position and not self._is_old
        earlier = [x for x in self.stretches if goes_on and x != (seq_len, self._whole, position)]
        sequences: list[Pieces] = []
        for _ in range(count):
            number = position // self._tokens
            earlier = [stretch for stretch in earlier if stretch.end > number * self._tokens]
            start = earlier[-1].end if earlier else number * self._tokens
            pieces, offset = self._pass(number, seq_len, earlier).sequence_at(position - start)
            sequences.append(list(map(Piece._make, pieces)))
            position = start + offset
        if count:
            self.stretches = [*earlier, Stretch(seq_len, self._whole, position)]
        return sequences, position

    def sample(self, most: int, seq_len: int) -> list[Pieces]:
        """The first `most` sequences, or fewer rather than any text twice."""
        return self.take(0, min(most, len(self._pass(0, seq_len).order)), seq_len)[0]

    def document_lengths(self, sequences: Sequence[Pieces]) -> list[int]:
        """Of the documents that attention sees in these sequences."""
        if self.packing == "concatenate":
            return [sum(piece.stop - piece.start for piece in pieces) for pieces in sequences]
        return [piece.stop - piece.start for pieces in sequences for piece in pieces]

    def read(self, sequences: Sequence[Pieces]) -> dict[str, Any]:
        """The sequences as one batch: `input_ids` and `labels` of shape [1, tokens], and `cu_seqlens`."""
        return read_batch([Drawn(self, pieces) for pieces in sequences])


class Drawn(NamedTuple):
    """A sequence, with the stream that it came from."""

    stream: SequenceStream
    pieces: Pieces
    facts: FactWriter | None = None
    seed: str = ""  # of the facts

    def documents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The tokens and labels of each that attention sees. One with masked labels gets no facts."""
        corpus, joined = self.stream.corpus, self.stream.packing == "concatenate"
        for number, pieces in enumerate([self.pieces] if joined else [[piece] for piece in self.pieces]):
            ids, labels = map(np.concatenate, zip(*(corpus.read(*piece) for piece in pieces), strict=True))
            if self.facts and not any(corpus.masked[piece.document] for piece in pieces):
                ids, labels = self.facts.write(ids, labels, f"{self.seed} {number}")
            yield ids, labels


def document_lengths(sequences: Sequence[Drawn]) -> list[int]:
    return [length for drawn in sequences for length in drawn.stream.document_lengths([drawn.pieces])]


def read_batch(sequences: Sequence[Drawn]) -> dict[str, Any]:
    ids, labels = zip(*(document for drawn in sequences for document in drawn.documents()), strict=True)
    return {
        "input_ids": torch.from_numpy(np.concatenate(ids))[None],
        "labels": torch.from_numpy(np.concatenate(labels))[None],
        "cu_seqlens": [0, *itertools.accumulate(document_lengths(sequences))],
    }
