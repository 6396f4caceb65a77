"""Cuts one pass over the data into sequences.

The shuffled documents are laid end to end, that line is cut, and the sequences are shuffled too, so that a
batch does not come from one long document. Documents with masked labels are fitted into sequences of their
own, and left out if they do not fit, since an answer that is cut from its prompt teaches the wrong thing.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msa_dist.data.corpus import Corpus

# Sequences are shuffled within groups of at least this many, and of this many long documents' worth. A wider
# shuffle would leave holes in every document for a later, longer stage.
_GROUP_SEQUENCES, _GROUP_DOCUMENTS = 256, 32

Permute = Callable[[int], np.ndarray]  # gives a permutation of that many numbers


class Piece(NamedTuple):
    document: int
    start: int
    stop: int


class Ranges(NamedTuple):
    """Ranges of documents' tokens, laid end to end in a line."""

    documents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def picked(self, which: np.ndarray) -> "Ranges":
        return Ranges(*(column[which] for column in self))

    def edges(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])

    def cut_at(self, places: np.ndarray) -> tuple["Ranges", np.ndarray]:
        """Cuts the line at these places. Also returns the index of the range that each part came from."""
        edges = self.edges()
        bounds = np.union1d(edges, places)
        parent = edges.searchsorted(bounds[:-1], side="right") - 1
        starts = self.starts[parent] + bounds[:-1] - edges[parent]
        return Ranges(self.documents[parent], starts, np.diff(bounds)), parent

    def within(self, bounds: np.ndarray) -> "Ranges":
        """The line from `bounds[0]` to `bounds[1]`, from `bounds[2]` to `bounds[3]`, and so on."""
        parts, _ = self.cut_at(bounds)
        parts = parts.picked(bounds.searchsorted(parts.edges()[:-1], side="right") % 2 == 1)
        joins_the_last = (np.diff(parts.documents) == 0) & (np.diff(parts.starts) == parts.lengths[:-1])
        firsts = np.flatnonzero(np.append(True, ~joins_the_last)[: len(parts.lengths)])
        return parts.picked(firsts)._replace(lengths=np.add.reduceat(parts.lengths, firsts))

    def bounds_of(self, parts: "Ranges") -> np.ndarray:
        """The inverse of `within`, for a line that has every document once and whole."""
        starts = self.edges()[np.argsort(self.documents)][parts.documents] + parts.starts
        return np.sort(np.append(starts, starts + parts.lengths))


def cuts_of(edges: np.ndarray, seq_len: int, whole: bool) -> np.ndarray:
    """Where the sequences of a line begin, and where the last one ends. `whole` avoids cutting a range."""
    if not whole:
        return np.append(np.arange(edges[0], edges[-1], seq_len), edges[-1])
    cuts = [int(edges[0])]
    while cuts[-1] < edges[-1]:
        full = cuts[-1] + seq_len
        edge = int(edges[edges.searchsorted(full, side="right") - 1])
        cuts.append(edge if edge > cuts[-1] else full)
    return np.array(cuts)


def _trainable(ranges: Ranges, seq_len: int, corpus: Corpus) -> tuple[Ranges, Ranges]:
    """Of ranges of masked documents: the parts that have their prompts, labels and room, and the others."""
    edges, places, lost = ranges.edges(), [0], []
    is_whole = (ranges.lengths == corpus.lengths[ranges.documents]) & (ranges.lengths <= seq_len)
    for index in np.flatnonzero(~(is_whole & corpus.has_targets[ranges.documents])):
        bounds, may_be_cut, has_targets = corpus.examples(ranges.documents[index])
        within = (bounds - ranges.starts[index]).clip(0, ranges.lengths[index])
        lengths = np.diff(within)
        fits = may_be_cut | (has_targets & (lengths == np.diff(bounds)) & (lengths <= seq_len))
        for run in np.split(np.arange(len(fits)), np.flatnonzero(np.diff(fits)) + 1):
            own = edges[index] + within[run[0] : run[-1] + 2]
            places.extend(cuts_of(own, seq_len, whole=True) if fits[run[0]] else own[[0, -1]])
            lost += [own[0]] * int(not fits[run[0]] and own[0] < own[-1])
    parts = ranges.cut_at(np.array(places))[0]
    is_lost = np.isin(parts.edges()[:-1], lost)
    return parts.picked(~is_lost), parts.picked(is_lost)


def _best_fits(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Best-fit-decreasing bin packing. Returns for each item the index of the first item in its sequence."""
    rooms: list[tuple[int, int]] = []  # and the sequence, ascending
    sequence_of, sizes = np.empty(len(lengths), np.int64), lengths.tolist()
    for item in np.argsort(-lengths, kind="stable").tolist():
        place = bisect.bisect_left(rooms, (sizes[item], 0))
        room, sequence_of[item] = rooms.pop(place) if place < len(rooms) else (seq_len, item)
        bisect.insort(rooms, (room - sizes[item], int(sequence_of[item])))
    _, earliest, numbers = np.unique(sequence_of, return_index=True, return_inverse=True)
    return earliest[numbers]


def _fitted(ranges: Ranges, seq_len: int) -> tuple[Ranges, np.ndarray]:
    """Packs the ranges uncut. Returns them in their new order, and the cuts between their sequences."""
    groups = ranges.edges()[:-1] // (_GROUP_SEQUENCES * seq_len)
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    sequences = [np.empty(0, np.int64)]
    for first, lengths in zip(firsts, np.split(ranges.lengths, firsts)[1:], strict=True):
        sequences.append(first + _best_fits(lengths, seq_len))
    order = np.argsort(sequence_of := np.concatenate(sequences), kind="stable")
    ranges = ranges.picked(order)
    return ranges, ranges.edges()[np.flatnonzero(np.diff(sequence_of[order], prepend=-1, append=len(order)))]


class Pass:
    """The sequences of one pass, or of what is left of it.

    Attributes:
        order: The sequences' numbers along the line, in the order in which they are given.
        left_out: What no sequence of this length can take. It waits for a longer one until the pass ends.
    """

    def __init__(self, ranges: Ranges, seq_len: int, whole: bool, corpus: Corpus, permute: Permute) -> None:
        is_masked = corpus.masked[ranges.documents]
        masked, self.left_out = _trainable(ranges.picked(is_masked), seq_len, corpus)
        masked, masked_cuts = _fitted(masked, seq_len)
        plain = ranges.picked(~is_masked)
        cuts = cuts_of(plain.edges(), seq_len, whole)
        self._line = Ranges(*map(np.concatenate, zip(masked, plain, self.left_out, strict=True)))
        self._edges = self._line.edges()
        self._cuts = np.append(masked_cuts[:-1], masked_cuts[-1] + cuts)

        # Each kind is spread evenly over the pass. The plain one that may be short stays last.
        shares = [np.arange(1, count) / (count - 1 or 1) for count in (len(masked_cuts), len(cuts))]
        order, lengths = np.argsort(np.concatenate(shares), kind="stable"), ranges.lengths.astype(float)
        spanned = math.ceil(_GROUP_DOCUMENTS * (lengths**2).sum() / lengths.sum() / seq_len)
        group = max(_GROUP_SEQUENCES, spanned)
        groups = np.split(order[:-1], range(group, len(order) - 1, group))
        self.order = np.concatenate([*(some[permute(len(some))] for some in groups), order[-1:]])
        self._ends = np.diff(self._cuts)[self.order].cumsum()

    def sequence_at(self, offset: int) -> tuple[list[Piece], int]:
        """The sequence that holds this token of the pass, and the offset after it. At the end, none."""
        if (place := self._ends.searchsorted(offset, side="right")) == len(self.order):
            return [], int(self._edges[-1])
        start, stop = self._cuts[self.order[place] :][:2].tolist()
        pieces = []
        for index in range(self._edges.searchsorted(start, side="right") - 1, self._edges.searchsorted(stop)):
            begin, end = self._edges[index : index + 2].tolist()
            document, shift = int(self._line.documents[index]), int(self._line.starts[index]) - begin
            pieces.append(Piece(document, max(start, begin) + shift, min(stop, end) + shift))
        return pieces, int(self._ends[place])

    def left_after(self, offset: int) -> Ranges:
        """What the sequences before this offset have not taken."""
        left = self.order[self._ends > offset]
        bounds = self._cuts[left], self._cuts[left + 1], [self._cuts[-1], self._edges[-1]]
        return self._line.within(np.sort(np.concatenate(bounds)))
