"""A document's own text teaches long distances in two ways: repeated passages, and skipped positions."""

from random import Random

import numpy as np

from msa_dist.parallel.layout import IGNORED_LABEL

QUOTE_TOKENS = 32, 160  # the fewest and the most
_CUE = 8  # of a quote's first tokens, which only say which passage it is
_SEAM = 4  # tokens after a quote, which may be the rest of a character that it overwrote
_SKIPS = 3  # in a document


def quote(ids: np.ndarray, labels: np.ndarray, share: float, seed: str) -> tuple[np.ndarray, np.ndarray]:
    """The document with about a `share` of its tokens overwritten by copies of earlier passages."""
    if not share:
        return ids, labels
    random, ids, labels = Random(f"quotes {seed}"), ids.copy(), labels.copy()
    period = round(sum(QUOTE_TOKENS) / 2 / share)
    for begin in range(0, len(ids), period):
        size = random.randint(*QUOTE_TOKENS)
        start = begin + random.randrange(period - size)
        if size < start < len(ids) - size:
            source = random.randint(1, start - size)
            ids[start : start + size] = labels[start : start + size] = ids[source : source + size]
            labels[start : start + _CUE] = labels[start + size : start + size + _SEAM] = IGNORED_LABEL
    return ids, labels


def skipping_positions(length: int, reach: int, seed: str) -> np.ndarray:
    """Rising positions from 0 and below `reach`, in a few unbroken runs (PoSE, arXiv 2309.10400)."""
    random, positions = Random(f"positions {seed}"), np.arange(length)
    if 1 < length < reach:
        skipped = sorted(random.randint(0, reach - length) for _ in range(_SKIPS))
        starts = sorted(random.randrange(1, length) for _ in range(_SKIPS))
        positions += np.array([0, *skipped])[np.searchsorted(starts, positions, side="right")]
    return positions
