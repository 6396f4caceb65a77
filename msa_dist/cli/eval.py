"""`msa-dist eval`."""

from msa_dist.evaluate.options import EvalOptions, parse_options


def main(argv: list[str]) -> None:
    description = "Measures sparse attention beside dense attention and a sliding window of as many blocks."
    options = parse_options(EvalOptions, "eval", description, argv)

    from msa_dist.evaluate.report import evaluate

    evaluate(options)
