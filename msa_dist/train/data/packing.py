"""Packs documents into an endless stream of sequences.

Each pass over the data lays the shuffled documents end to end, cuts that line into sequences, and
shuffles those too, so that a batch does not come from one long document. A place in the stream is one
number, the tokens before it, which means the same at any world size.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from msa_dist.train.data.corpus import Corpus


class Piece(NamedTuple):
    document: int
    start: int
    stop: int


Pieces = Sequence[Piece]  # one sequence


class _Pass:
    def __init__(self, lengths: np.ndarray, seq_len: int, whole: bool, seed: list[int] | None) -> None:
        # RandomState's stream is frozen, so a run resumes in the same order under any later NumPy.
        permute = np.arange if seed is None else np.random.RandomState(seed).permutation
        self.documents = permute(len(lengths))
        self.edges = np.concatenate([[0], lengths[self.documents].cumsum()])
        even_cuts = np.append(np.arange(0, self.edges[-1], seq_len), self.edges[-1])
        self.cuts = self._cut_between_documents(seq_len) if whole else even_cuts
        last = len(self.cuts) - 2  # the one that may be short stays last
        self.order = np.append(permute(last), last)
        self.ends = np.diff(self.cuts)[self.order].cumsum()

    def _cut_between_documents(self, seq_len: int) -> np.ndarray:
        """Only a document that is longer than a sequence is cut."""
        cuts = [0]
        while cuts[-1] < self.edges[-1]:
            full = cuts[-1] + seq_len
            edge = self.edges[self.edges.searchsorted(full, side="right") - 1]
            cuts.append(edge if edge > cuts[-1] else full)
        return np.array(cuts)

    def sequence_at(self, offset: int) -> tuple[Pieces, int]:
        """The sequence that holds this token of the pass, and the offset after it."""
        place = self.ends.searchsorted(offset, side="right")
        start, stop = self.cuts[self.order[place] :][:2].tolist()
        pieces = []
        for index in range(self.edges.searchsorted(start, side="right") - 1, self.edges.searchsorted(stop)):
            begin, end = self.edges[index : index + 2].tolist()
            pieces.append(Piece(int(self.documents[index]), max(start - begin, 0), min(stop, end) - begin))
        return pieces, int(self.ends[place])


class SequenceStream:
    """`packing` is as in `DataRecipe`; a `seed` of None keeps the order of the files."""

    def __init__(self, corpus: Corpus, *, packing: str = "split", seed: int | None = None) -> None:
        self.corpus, self.packing, self.seed = corpus, packing, seed
        self._tokens = corpus.tokens
        self._latest: dict[tuple[int, int], _Pass] = {}

    def _pass(self, number: int, seq_len: int) -> _Pass:
        if (number, seq_len) not in self._latest:
            seed = None if self.seed is None else [self.seed, number]
            self._latest = {
                (number, seq_len): _Pass(self.corpus.lengths, seq_len, self.packing == "whole", seed)
            }
        return self._latest[number, seq_len]

    def take(self, position: int, count: int, seq_len: int) -> tuple[list[Pieces], int]:
        """The next `count` sequences, and the position after them."""
        sequences = []
        for _ in range(count):
            number, offset = divmod(position, self._tokens)
            pieces, offset = self._pass(number, seq_len).sequence_at(offset)
            sequences.append(pieces)
            position = number * self._tokens + offset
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
        ids, labels = zip(
            *(self.corpus.read(*piece) for pieces in sequences for piece in pieces), strict=True
        )
        return {
            "input_ids": torch.from_numpy(np.concatenate(ids))[None],
            "labels": torch.from_numpy(np.concatenate(labels))[None],
            "cu_seqlens": [0, *itertools.accumulate(self.document_lengths(sequences))],
        }
