"""Finds the layers that can best do without an indexer of their own."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msa_dist.errors import UserError
from msa_dist.evaluate import many
from msa_dist.evaluate.options import SearchOptions
from msa_dist.evaluate.retrieval import task_cases
from msa_dist.evaluate.setup import Setup, make_folder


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


def search_share(options: SearchOptions) -> None:
    """Every rank calls this."""
    setup = Setup(options)
    start = setup.settings.pattern
    most = start.count("F")
    indexers = options.indexers
    if indexers is None:
        indexers = min(math.ceil(len(start.replace("D", "")) * 2 / 3), most)
    if not 1 <= indexers <= most:
        raise UserError(f"indexers is {indexers}; it must be from 1 to the {most} that the model has")
    if not 0 < (weight := options.tasks.weight) < math.inf:
        raise UserError(f"tasks.weight is {weight}; it must be above 0")
    # Not eval's prompts, so that eval is a fair test of the pattern.
    seed = f"search {options.seed}"
    needles, quotes = (
        chain(*many.prompts_by_length(setup, test, getattr(options, test.__name__), seed).values())
        for test in (many.needles, many.quotes)
    )
    asked = {
        "needles": [prompt.document for prompt in needles],
        "quotes": list(map(many.only_repeats, quotes)),
        "answers": [prompt for case in task_cases(setup, options.tasks, seed) for prompt in case.prompts],
    }
    asked = {name: prompts for name, prompts in asked.items() if prompts}
    output = Path(options.output).expanduser() if options.output and setup.leads else None
    if output:
        make_folder(output.parent)
        if output.is_dir():
            raise UserError(f"output {output} is a folder; name a file")

    runner, steps = setup.start(), []
    if not asked:
        setup.say(
            f"This scores no retrieval, which sharing loses first: set seq_len to {many.USUAL_FROM} or more"
        )
    terms: dict[str, dict[str, float]] = {}

    def loss_of(pattern: str) -> float:
        text = runner.loss(setup.documents, index_share=pattern)
        retrieval = {name: runner.loss(prompts, index_share=pattern) for name, prompts in asked.items()}
        terms[pattern] = {"text": text, **retrieval} if retrieval else {}
        return text + weight * sum(retrieval.values())

    for step in greedy_search(start, loss_of, indexers, lazy=options.lazy):
        losses = {"loss": step.loss} | terms.get(step.pattern, {})
        figures = "  ".join(f"{name} {value:.5f}" for name, value in losses.items())
        setup.say(f"{step.pattern}  {step.pattern.count('F'):>3} indexers  {figures}")
        steps.append({"pattern": step.pattern} | losses)
        if output:
            setup.write(output, {"pattern": step.pattern, "steps": steps})
    setup.say(
        "Warm the shared indexers up again, so that they learn from every layer that they serve:\n"
        f"  msa-dist train ... --model.index_share {step.pattern}"
    )
