"""Finds the layers that can best do without an indexer of their own."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Step(NamedTuple):
    pattern: str
    loss: float


def greedy_search(
    pattern: str, loss_of: Callable[[str], float], indexers: int, *, lazy: bool = False
) -> Iterator[Step]:
    """Yields `pattern`, then turns into S the F that raises the loss least, until `indexers` are left.

    With `lazy`, what a layer cost in an earlier round stands as its estimate, and the round ends once the
    cheapest layer is one measured in it. That is exact if no layer's cost ever falls.
    """
    step = Step(pattern, loss_of(pattern))
    yield step
    # The first F has nothing to share from.
    costs = dict.fromkeys([layer for layer, role in enumerate(pattern) if role == "F"][1:], -math.inf)
    while len(costs) >= indexers:
        measured: dict[int, Step] = {}
        while (layer := min(costs, key=costs.__getitem__)) not in measured:
            candidate = f"{step.pattern[:layer]}S{step.pattern[layer + 1 :]}"
            measured[layer] = Step(candidate, loss_of(candidate))
            costs[layer] = measured[layer].loss - step.loss
        step = measured[layer]
        costs = {other: cost if lazy else -math.inf for other, cost in costs.items() if other != layer}
        yield step
