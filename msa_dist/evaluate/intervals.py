"""95% confidence intervals for trials that are right or wrong."""

import math
from collections.abc import Sequence
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def accuracy_interval(right: Sequence[bool]) -> list[float]:
    """Wilson's, which keeps a width when no trial or every trial is right."""
    hits, trials = sum(right), len(right)
    middle, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4)
    low, high = ((middle + side) / (trials + _Z**2) for side in (-half, half))
    return [low if hits else 0.0, high if hits < trials else 1.0]  # which rounding could miss


def difference_interval(right: Sequence[bool], baseline: Sequence[bool]) -> list[float]:
    """Of two accuracies on the same trials. Wald's, with a trial added for each side (Bonett and Price's)."""
    pairs, trials = list(zip(right, baseline, strict=True)), len(right) + 2
    won, lost = ((pairs.count(outcome) + 1) / trials for outcome in ((True, False), (False, True)))
    half = _Z * math.sqrt((won + lost - (won - lost) ** 2) / trials)
    return [max(-1.0, won - lost - half), min(1.0, won - lost + half)]
