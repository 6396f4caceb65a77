"""What the cheaper selection costs a model: the exact blocks that it keeps, perplexity and pass keys.

    python -m benchmarks.candidates_quality EXPORT --seq_len 32768 --candidates '[32, 64]' --trials 67

It takes the options of `msa-dist eval`, and runs on one device.
"""

import json
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from msa_dist import select_blocks
from msa_dist.evaluate.options import PasskeyOptions, SetupOptions, parse_options
from msa_dist.evaluate.retrieval import compare, passkey_cases
from msa_dist.evaluate.runner import Runner
from msa_dist.evaluate.setup import Setup
from msa_dist.nn import LayerTrace, reconfigure


@dataclass
class Options(SetupOptions):
    """What to compare with the exact selection.

    Args:
        candidates: The counts to try.
        trials: Pass keys at each of three depths.
        output: A JSON file.
    """

    candidates: list[int] = field(default_factory=lambda: [32, 64])
    trials: int = 0
    output: str = "benchmarks/results/candidates_quality.json"


def blocks_kept(trace: LayerTrace, candidates: int) -> float:
    """Of the queries that have more earlier blocks than candidates."""
    settings = trace.call.config
    exact = select_blocks(trace.index_q, trace.index_k, topk=settings.topk, layout=trace.call.layout)
    rows = slice((candidates + 1) * settings.block_size, None)
    wanted, taken = exact.indices[rows], trace.selection.indices[rows]
    return (wanted[..., None] == taken[..., None, :]).any(-1)[wanted >= 0].float().mean().item()


def measure(setup: Setup, runner: Runner, options: Options, candidates: int) -> dict[str, float]:
    reconfigure(runner.model, index_candidates=candidates)
    kept: list[float] = []
    observer = (lambda trace: kept.append(blocks_kept(trace, candidates))) if candidates else None
    figures = {"perplexity": math.exp(runner.loss(setup.documents, observer=observer))}
    if kept:
        figures["blocks_kept"] = fmean(kept)
    if options.trials:
        cases = passkey_cases(setup, PasskeyOptions([setup.seq_len], trials=options.trials), options.seed)
        rows = [row for case in cases for row in compare(runner, case.prompts, ["sparse"])]
        figures["pass_keys"] = fmean(row["accuracy"] for row in rows)
    return figures


def main() -> None:
    options = parse_options(Options, "eval", str(__doc__), sys.argv[1:])
    setup = Setup(options)
    runner, report = setup.start(), setup.describe()
    for candidates in (0, *options.candidates):
        report[f"{candidates} candidates"] = figures = measure(setup, runner, options, candidates)
        print(candidates, figures, flush=True)
        Path(options.output).write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
