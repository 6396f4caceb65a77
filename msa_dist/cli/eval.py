"""`msa-dist eval`."""

from ..evaluate.options import EvalOptions
from ..evaluate.parsing import parse_options


def main(argv: list[str]) -> None:
    description = "Measures sparse attention beside dense attention and a sliding window of as many blocks."
    options = parse_options(EvalOptions, "eval", description, argv)

    from ..evaluate.report import evaluate

    evaluate(options)
