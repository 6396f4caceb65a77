"""Improves one kernel's tiles after another, moving to their fastest neighbour while that is faster."""

import statistics
import textwrap
from collections.abc import Iterable
from functools import partial
from itertools import product

from msa_dist.kernels.tile_store import Table, Tiles, TileStore
from msa_dist.kernels.triton.tuning import Space
from msa_dist.tune.bench import TIMED
from msa_dist.tune.worker import Failure, Worker

_MARGIN = 0.995  # a smaller gain is noise
_say = partial(print, flush=True)


def neighbours(tiles: Tiles, choices: dict[str, tuple[int, ...]]) -> list[Tiles]:
    """They differ in one field, or by one step in two: a larger tile may pay only with more warps."""
    axes = [sorted({value, *choices.get(field, ())}) for field, value in tiles._asdict().items()]
    found = []
    for other in product(*axes):
        steps = [
            abs(axis.index(new) - axis.index(old)) for axis, new, old in zip(axes, other, tiles, strict=True)
        ]
        if sum(map(bool, steps)) == 1 or sum(steps) == 2:
            found.append(Tiles(*other))
    return found


def _spelled(tiles: Tiles) -> str:
    return " ".join(f"{field}={value}" for field, value in tiles._asdict().items() if value)


class Search:
    def __init__(self, worker: Worker, store: TileStore) -> None:
        self._worker, self._store = worker, store
        self._tiles: Table = {}  # the best so far, which have passed every mode together
        self._entries: dict[str, dict[str, Space]] = {}  # that each mode uses

    def run(self, generic: bool) -> None:
        stored = {} if generic else self._store.read()
        self._store.add({})  # so that a folder that cannot be written is found now
        _say(f"Checking the {'generic' if generic else 'stored' if stored else 'built-in'} tiles")
        spaces = self._spaces(stored, generic)
        self._tiles = before = stored | {entry: space.start for entry, space in spaces.items()}
        modes = self._worker.call("modes")
        self._compile([before], modes)
        self._entries = self._check(before, modes)
        for entry, space in spaces.items():
            self._improve(entry, space)
            self._store.add({entry: self._tiles[entry]})

        built_in = {entry: space.start for entry, space in self._spaces({}, False).items()}
        tables = {"before": before, "after": self._tiles} | (
            {"built in": built_in} if generic or stored else {}
        )
        for mode in TIMED:
            seconds = dict(zip(tables, self._in_turns(list(tables.values()), [mode]), strict=True))
            _say(f"A {mode} step, in ms:", ", ".join(f"{1e3 * seconds[name]:.2f} {name}" for name in tables))
        _say(f"Stored in {self._store.path}")

    def _spaces(self, tiles: Table, generic: bool) -> dict[str, Space]:
        used = self._check(tiles, TIMED, generic)
        return {entry: space for spaces in used.values() for entry, space in spaces.items()}

    def _improve(self, entry: str, space: Space) -> None:
        modes = [mode for mode, entries in self._entries.items() if entry in entries]
        timed, tried = [mode for mode in modes if mode in TIMED], {space.start}
        _say(f"{entry}: from {_spelled(space.start)}")
        # A round that moves nowhere leaves no untried neighbour.
        while untried := [
            tiles for tiles in neighbours(self._tiles[entry], space.choices) if tiles not in tried
        ]:
            tried.update(untried)
            tables = {tiles: self._tiles | {entry: tiles} for tiles in untried}
            self._compile(list(tables.values()), timed)
            seconds = {}
            for tiles, table in tables.items():
                try:
                    self._check(table, timed)
                    seconds[tiles] = self._seconds(table, timed, entry)
                    _say(f"  {1e3 * seconds[tiles]:8.2f} ms  {_spelled(tiles)}")
                except Failure as failure:
                    self._reject(tiles, failure)
            for tiles in sorted(seconds, key=seconds.__getitem__):
                try:
                    old, new = self._in_turns([self._tiles, tables[tiles]], timed, entry)
                    if new >= old * _MARGIN:
                        break
                    self._compile([tables[tiles]], modes)
                    self._check(tables[tiles], modes)
                except Failure as failure:
                    self._reject(tiles, failure)
                else:
                    self._tiles = tables[tiles]
                    _say(
                        f"  now {_spelled(tiles)}, which takes {1e3 * new:.2f} ms in place of {1e3 * old:.2f}"
                    )
                    break

    def _reject(self, tiles: Tiles, failure: Failure) -> None:
        _say(f"     REJECTED  {_spelled(tiles)}: {textwrap.shorten(str(failure), 300)}")

    def _compile(self, tables: list[Table], modes: list[str]) -> None:
        try:
            self._worker.call("compile", tables, modes, patience=5)
        except Failure as failure:
            _say(
                f"  Compiling one at a time, since all together failed: {textwrap.shorten(str(failure), 300)}"
            )

    def _check(
        self, tiles: Table, modes: Iterable[str], generic: bool = False
    ) -> dict[str, dict[str, Space]]:
        used = {}
        for mode in modes:
            try:
                used[mode] = self._worker.call("check", tiles, mode, generic)
            except Failure as failure:
                raise Failure(f"({mode}) {failure}") from None
        return used

    def _seconds(self, tiles: Table, modes: list[str], entry: str | None) -> float:
        return sum(self._worker.call("seconds", tiles, mode, entry) for mode in modes)

    def _in_turns(self, tables: list[Table], modes: list[str], entry: str | None = None) -> list[float]:
        """A GPU's clock drifts as it warms, so only times taken in turns compare well."""
        rounds = [[self._seconds(tiles, modes, entry) for tiles in tables] for _ in range(3)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]
