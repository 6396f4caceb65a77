"""`msa-dist search-share`."""

import json
import math
from pathlib import Path

from msa_dist.evaluate.options import SearchOptions
from msa_dist.evaluate.parsing import parse_options
from msa_dist.train.errors import UserError


def main(argv: list[str]) -> None:
    description = (
        "Finds an IndexShare pattern, by turning F into S wherever the loss on the data rises least."
    )
    options = parse_options(SearchOptions, "search-share", description, argv)

    from msa_dist.evaluate.search import greedy_search
    from msa_dist.evaluate.setup import Setup, make_folder

    setup = Setup(options)
    start = setup.settings.pattern
    most = start.count("F")
    indexers = options.indexers
    if indexers is None:
        indexers = min(math.ceil(len(start.replace("D", "")) / 4), most)
    if not 1 <= indexers <= most:
        raise UserError(f"indexers is {indexers}; it must be from 1 to the {most} that the model has")
    output = Path(options.output).expanduser() if options.output and setup.leads else None
    if output:
        make_folder(output.parent)
        if output.is_dir():
            raise UserError(f"output {output} is a folder; name a file")

    runner, steps = setup.start(), []

    def loss_of(pattern: str) -> float:
        return runner.loss(setup.documents, index_share=pattern)

    for step in greedy_search(start, loss_of, indexers, lazy=options.lazy):
        setup.say(f"{step.pattern}  {step.pattern.count('F'):>3} indexers  loss {step.loss:.5f}")
        steps.append(step._asdict())
        if output:
            found = setup.describe() | {"pattern": step.pattern, "steps": steps}
            output.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")
    setup.say(
        "Warm the shared indexers up again, so that they learn from every layer that they serve:\n"
        f"  msa-dist train ... --model.index_share {step.pattern}"
    )
