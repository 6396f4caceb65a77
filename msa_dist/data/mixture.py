"""Draws sequences from several streams, so that their tokens keep to given shares."""

from collections.abc import Mapping
from typing import Any

from msa_dist.data.packing import Drawn, SequenceStream, Stretch


class Mixture:
    """Streams go by the digests of their corpora, so a place in one outlasts its path and its stage."""

    def __init__(self, streams: Mapping[str, SequenceStream]) -> None:
        self._streams = streams
        self._shares: dict[str, float] = {}
        self._starts: dict[str, int] = {}  # the positions at which those shares began

    def _position(self, digest: str) -> int:
        stretches = self._streams[digest].stretches
        return stretches[-1].end if stretches else 0

    @property
    def tokens_taken(self) -> int:
        return sum(map(self._position, self._streams))

    def take(self, shares: Mapping[str, float], count: int, seq_len: int) -> list[Drawn]:
        """Each sequence comes from the stream that is furthest behind its share."""
        if shares != self._shares:
            self._shares, self._starts = dict(shares), {digest: self._position(digest) for digest in shares}

        def ahead(digest: str) -> float:
            return (self._position(digest) - self._starts[digest] + seq_len / 2) / shares[digest]

        drawn = []
        for _ in range(count):
            digest = min(sorted(shares), key=ahead)
            (pieces,), _ = self._streams[digest].take(self._position(digest), 1, seq_len)
            drawn.append(Drawn(self._streams[digest], pieces))
        return drawn

    def state(self) -> dict[str, Any]:
        stretches = {digest: stream.stretches for digest, stream in self._streams.items() if stream.stretches}
        return {"stretches": stretches, "shares": self._shares, "starts": self._starts}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._shares, self._starts = state["shares"], state["starts"]
        for digest, stretches in state["stretches"].items():
            self._streams[digest].stretches = list(map(Stretch._make, stretches))
