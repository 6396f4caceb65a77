"""Packs documents into an endless stream of sequences.

A place in the stream is one number, the tokens before it, which means the same at any world size. If the
length changes in the middle of a pass, what is left of that pass is cut anew.
"""

import base64
import itertools
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from msa_dist.data.corpus import Corpus
from msa_dist.data.cutting import Pass, Permute, Piece, Ranges
from msa_dist.data.distances import quote, skipping_positions
from msa_dist.data.facts import FactWriter
from msa_dist.errors import UserError

Pieces = Sequence[Piece]  # one sequence


class Period(NamedTuple):
    """A part of a pass, up to the position `end`, whose sequences had one length and packing.

    A migrated run's first period instead lists what it has `left` of the pass.
    """

    seq_len: int
    whole: bool
    end: int
    left: str = ""

    @classmethod
    def leaving(cls, bounds: np.ndarray, end: int) -> "Period":
        """`bounds` are as `Ranges.within` takes them."""
        steps = np.diff(bounds, prepend=0).astype("<i8")
        return cls(0, False, end, base64.b64encode(zlib.compress(steps.tobytes())).decode())

    def bounds_left(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(base64.b64decode(self.left)), "<i8").cumsum()


class SequenceStream:
    """The sequences of pass after pass over a corpus.

    Args:
        packing: As in `DataRecipe`.
        seed: None keeps the order of the files.

    Attributes:
        periods: What `take` has given in this pass, which it needs to go on with another length.
    """

    def __init__(self, corpus: Corpus, *, packing: str = "split", seed: int | None = None) -> None:
        self.corpus, self.packing, self.seed = corpus, packing, seed
        self.periods: list[Period] = []
        self._tokens, self._whole = corpus.tokens, packing == "whole"
        self._latest: dict[tuple[Any, ...], Pass] = {}

    @property
    def position(self) -> int:
        return self.periods[-1].end if self.periods else 0

    def documents_of_pass(self, number: int) -> tuple[Ranges, Permute]:
        """The documents in this pass's order, and the generator that goes on to shuffle its sequences."""
        # RandomState's stream is frozen, so a run resumes in the same order under any later NumPy.
        permute = np.arange if self.seed is None else np.random.RandomState([self.seed, number]).permutation
        documents = permute(len(self.corpus))
        return Ranges(documents, np.zeros_like(documents), self.corpus.lengths[documents]), permute

    def left_of_pass(self, number: int, periods: Sequence[Period]) -> tuple[Ranges, Permute]:
        """As `documents_of_pass`, without what the periods have taken."""
        (left, permute), start = self.documents_of_pass(number), number * self._tokens
        for period in periods:
            if period.left:
                left = left.within(period.bounds_left())
            else:
                cut = Pass(left, period.seq_len, period.whole, self.corpus, permute)
                left = cut.left_after(period.end - start)
            start = period.end
        return left, permute

    def _pass(self, number: int, seq_len: int, earlier: Sequence[Period] = ()) -> Pass:
        if (key := (number, seq_len, *earlier)) not in self._latest:
            left, permute = self.left_of_pass(number, earlier)
            self._latest = {key: Pass(left, seq_len, self._whole, self.corpus, permute)}
        return self._latest[key]

    def take(self, position: int, count: int, seq_len: int) -> tuple[list[Pieces], int]:
        """The next `count` sequences, and the position after them.

        From any other position than the last one returned, all before it counts as having had this length.
        """
        earlier = self.periods if position == self.position else []
        earlier = [period for period in earlier if period != Period(seq_len, self._whole, position)]
        sequences: list[Pieces] = []
        first_pass = position // self._tokens
        while len(sequences) < count:
            number = position // self._tokens
            earlier = [period for period in earlier if period.end > number * self._tokens]
            start = earlier[-1].end if earlier else number * self._tokens
            pieces, offset = self._pass(number, seq_len, earlier).sequence_at(position - start)
            position = start + offset
            if self._has_target(pieces):
                sequences.append(pieces)
                first_pass = number
            elif number > first_pass + 1:
                raise UserError(
                    f"no record of the data fits in a sequence of {seq_len} tokens: raise that length"
                )
        if count:
            self.periods = [*earlier, Period(seq_len, self._whole, position)]
        return sequences, position

    def _has_target(self, pieces: Pieces) -> bool:
        """Nothing predicts a document's first token, which may be all that a pass's last sequence has."""
        lengths = [x.stop - x.start for x in pieces]
        return (sum(lengths) if self.packing == "concatenate" else max(lengths, default=0)) > 1

    def left_out(self, seq_len: int) -> Ranges:
        """What a pass in sequences of this length leaves out."""
        return self._pass(0, seq_len).left_out

    def sequences_in_a_pass(self, seq_len: int) -> int:
        return len(self._pass(0, seq_len).order)

    def sample(self, most: int, seq_len: int) -> list[Pieces]:
        """The first `most` sequences, or fewer rather than any text twice."""
        return self.take(0, min(most, self.sequences_in_a_pass(seq_len)), seq_len)[0]

    def read(self, sequences: Sequence[Pieces]) -> dict[str, Any]:
        """The sequences as one batch; see `read_batch`."""
        return read_batch([Drawn(self, pieces) for pieces in sequences])


class Drawn(NamedTuple):
    """A sequence, with the stream that it came from."""

    stream: SequenceStream
    pieces: Pieces
    facts: FactWriter | None = None
    seed: str = ""  # of the facts, the quotes and the skipped positions
    quotes: float = 0.0
    reach: int | None = None

    def attended(self) -> list[Pieces]:
        """The pieces of each document that attention sees."""
        return [self.pieces] if self.stream.packing == "concatenate" else [[piece] for piece in self.pieces]

    def documents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The tokens and labels of each such document. One with masked labels gets no facts or quotes."""
        corpus = self.stream.corpus
        for number, pieces in enumerate(self.attended()):
            ids, labels = map(np.concatenate, zip(*(corpus.read(*piece) for piece in pieces), strict=True))
            seed = f"{self.seed} {number}"
            quoted = partial(quote, share=self.quotes, seed=seed)
            if any(corpus.masked[piece.document] for piece in pieces):
                yield ids, labels
            else:  # quoted after the facts have taken their span, which might else hold a quote's source
                yield self.facts.write(ids, labels, seed, quoted) if self.facts else quoted(ids, labels)

    def positions(self) -> Iterator[np.ndarray]:
        """Those of each such document."""
        for number, length in enumerate(document_lengths([self])):
            yield skipping_positions(length, self.reach or 0, f"{self.seed} {number}")


def document_lengths(sequences: Sequence[Drawn]) -> list[int]:
    """The lengths of the documents that attention sees."""
    return [sum(x.stop - x.start for x in pieces) for drawn in sequences for pieces in drawn.attended()]


def read_batch(sequences: Sequence[Drawn]) -> dict[str, Any]:
    """`input_ids` and `labels` of shape [1, tokens], `cu_seqlens`, and `position_ids` if they skip."""
    ids, labels = zip(*(document for drawn in sequences for document in drawn.documents()), strict=True)
    batch: dict[str, Any] = {
        "input_ids": torch.from_numpy(np.concatenate(ids))[None],
        "labels": torch.from_numpy(np.concatenate(labels))[None],
        "cu_seqlens": [0, *itertools.accumulate(document_lengths(sequences))],
    }
    if any(drawn.reach for drawn in sequences):
        positions = [document for drawn in sequences for document in drawn.positions()]
        batch["position_ids"] = torch.from_numpy(np.concatenate(positions))[None]
    return batch
