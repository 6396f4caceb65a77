"""Draws sequences from several streams, so that their tokens keep to given shares."""

from collections.abc import Mapping
from typing import Any

from msa_dist.data.packing import Drawn, Period, SequenceStream


class Mixture:
    """A mixture of streams, keyed by their corpora's digests so that a place outlasts a path or a stage."""

    def __init__(self, streams: Mapping[str, SequenceStream]) -> None:
        self._streams = streams
        self._shares: dict[str, float] = {}
        self._starts: dict[str, int] = {}  # the positions at which those shares began

    @property
    def tokens_taken(self) -> int:
        return sum(stream.position for stream in self._streams.values())

    def take(self, shares: Mapping[str, float], count: int, seq_len: int) -> list[Drawn]:
        """`count` sequences, each from the stream that is furthest behind its share."""
        if shares != self._shares:
            self._shares = dict(shares)
            self._starts = {digest: self._streams[digest].position for digest in shares}

        def ahead(digest: str) -> float:
            return (self._streams[digest].position - self._starts[digest] + seq_len / 2) / shares[digest]

        drawn = []
        for _ in range(count):
            stream = self._streams[digest := min(sorted(shares), key=ahead)]
            (pieces,), end = stream.take(start := stream.position, 1, seq_len)
            self._starts[digest] += end - start - sum(x.stop - x.start for x in pieces)  # what was left out
            drawn.append(Drawn(stream, pieces))
        return drawn

    def state(self) -> dict[str, Any]:
        """The place in each stream, under the keys of the checkpoints' format."""
        periods = {digest: stream.periods for digest, stream in self._streams.items() if stream.periods}
        return {"segments": periods, "shares": self._shares, "starts": dict(self._starts)}

    def rewind(self) -> None:
        self.restore({"segments": dict.fromkeys(self._streams, ()), "shares": {}, "starts": {}})

    def restore(self, state: Mapping[str, Any]) -> None:
        self._shares, self._starts = state["shares"], dict(state["starts"])
        for digest, periods in state["segments"].items():
            self._streams[digest].periods = [Period(*period) for period in periods]
