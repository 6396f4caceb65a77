"""Cuts one pass over the data into sequences.

The shuffled documents are laid end to end, that line is cut, and the sequences are shuffled too, so that a
batch does not come from one long document. Documents with masked labels are fitted into sequences of their
own, since an answer that is cut from its prompt teaches the wrong thing.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from msa_dist.data.corpus import Corpus

# Sequences are shuffled within groups of at least this many, and of this many long documents' worth. A wider
# shuffle would leave holes in every document for a later, longer stage.
_GROUP_SEQUENCES, _GROUP_DOCUMENTS = 256, 32


class Runs(NamedTuple):
    """Runs of documents' tokens."""

    documents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def picked(self, which: np.ndarray) -> "Runs":
        return Runs(*(column[which] for column in self))

    def edges(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])

    def cut_at(self, places: np.ndarray) -> tuple["Runs", np.ndarray]:
        """At these places of the line. Also returns which run each new one is a part of."""
        edges = self.edges()
        bounds = np.union1d(edges, places)
        parent = edges.searchsorted(bounds[:-1], side="right") - 1
        starts = self.starts[parent] + bounds[:-1] - edges[parent]
        return Runs(self.documents[parent], starts, np.diff(bounds)), parent


class Rules(NamedTuple):
    corpus: Corpus
    permute: Callable[[int], np.ndarray]
    cuts_records: bool
    before_format_3: bool


def _cuts_between(edges: np.ndarray, seq_len: int) -> list[int]:
    """At edges only, unless two are more than a sequence apart."""
    cuts = [int(edges[0])]
    while cuts[-1] < edges[-1]:
        full = cuts[-1] + seq_len
        edge = int(edges[edges.searchsorted(full, side="right") - 1])
        cuts.append(edge if edge > cuts[-1] else full)
    return cuts


def _shortened(runs: Runs, seq_len: int, corpus: Corpus) -> Runs:
    """One that is longer than a sequence is cut between its records, as far as those fit."""
    edges, places = runs.edges(), [0]
    for run in np.flatnonzero(runs.lengths > seq_len):
        records = corpus.record_edges(runs.documents[run], runs.starts[run], runs.lengths[run])
        places += _cuts_between(edges[run] + records, seq_len)
    return runs.cut_at(np.array(places))[0]


def _best_fits(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """For each length, longest first into the fullest sequence with room, the earliest one that it joins."""
    rooms: list[tuple[int, int]] = []  # and the sequence, ascending
    sequence_of, sizes = np.empty(len(lengths), np.int64), lengths.tolist()
    for item in np.argsort(-lengths, kind="stable").tolist():
        place = bisect.bisect_left(rooms, (sizes[item], 0))
        room, sequence_of[item] = rooms.pop(place) if place < len(rooms) else (seq_len, item)
        bisect.insort(rooms, (room - sizes[item], int(sequence_of[item])))
    _, earliest, numbers = np.unique(sequence_of, return_index=True, return_inverse=True)
    return earliest[numbers]


def _fitted(runs: Runs, seq_len: int) -> tuple[Runs, np.ndarray]:
    """The runs in a new order, and the cuts between their sequences."""
    groups = runs.edges()[:-1] // (_GROUP_SEQUENCES * seq_len)
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    sequences = [np.empty(0, np.int64)]
    for first, lengths in zip(firsts, np.split(runs.lengths, firsts)[1:], strict=True):
        sequences.append(first + _best_fits(lengths, seq_len))
    order = np.argsort(sequence_of := np.concatenate(sequences), kind="stable")
    runs = runs.picked(order)
    return runs, runs.edges()[np.flatnonzero(np.diff(sequence_of[order], prepend=-1, append=len(order)))]


class Pass:
    def __init__(self, runs: Runs, seq_len: int, whole: bool, rules: Rules) -> None:
        is_masked = rules.corpus.masked[runs.documents] & (not rules.cuts_records)
        plain = runs.picked(~is_masked)
        masked, masked_cuts = _fitted(_shortened(runs.picked(is_masked), seq_len, rules.corpus), seq_len)
        edges = plain.edges()
        cuts = _cuts_between(edges, seq_len) if whole else [*np.arange(0, edges[-1], seq_len), edges[-1]]
        self._runs = Runs(*map(np.concatenate, zip(masked, plain, strict=True)))
        self._edges, self._cuts = (
            self._runs.edges(),
            np.append(masked_cuts[:-1], masked_cuts[-1] + np.array(cuts)),
        )

        # Each kind is spread evenly over the pass. The plain one that may be short stays last.
        shares = [np.arange(1, count) / (count - 1 or 1) for count in (len(masked_cuts), len(cuts))]
        order, lengths = np.argsort(np.concatenate(shares), kind="stable"), runs.lengths.astype(float)
        group = max(
            _GROUP_SEQUENCES, math.ceil(_GROUP_DOCUMENTS * (lengths**2).sum() / lengths.sum() / seq_len)
        )
        group = len(order) if rules.before_format_3 else group
        groups = np.split(order[:-1], range(group, len(order) - 1, group))
        self.order = np.concatenate([*(some[rules.permute(len(some))] for some in groups), order[-1:]])
        self._ends = np.diff(self._cuts)[self.order].cumsum()

    def sequence_at(self, offset: int) -> tuple[list[tuple[int, int, int]], int]:
        """The sequence that holds this token, as (document, start, stop), and the offset after it."""
        place = self._ends.searchsorted(offset, side="right")
        return list(self._pieces(*self._cuts[self.order[place] :][:2].tolist())), int(self._ends[place])

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        for run in range(self._edges.searchsorted(start, side="right") - 1, self._edges.searchsorted(stop)):
            begin, end = self._edges[run : run + 2].tolist()
            shift = int(self._runs.starts[run]) - begin
            yield int(self._runs.documents[run]), max(start, begin) + shift, min(stop, end) + shift

    def left_after(self, offset: int) -> Runs:
        """What the sequences before this offset have not taken."""
        taken = np.zeros(len(self.order), bool)
        taken[self.order[: self._ends.searchsorted(offset, side="right")]] = True
        parts, _ = self._runs.cut_at(self._cuts)
        parts = parts.picked(~taken[self._cuts.searchsorted(parts.edges()[:-1], side="right") - 1])
        goes_on = (np.diff(parts.documents) == 0) & (np.diff(parts.starts) == parts.lengths[:-1])
        firsts = np.flatnonzero(np.append(True, ~goes_on))
        return parts.picked(firsts)._replace(lengths=np.add.reduceat(parts.lengths, firsts))
