"""`msa-dist lm-eval`: lm-eval's own command line, which has no plugins, with `--model hf` loading sparse."""

import importlib.util
import sys

import msa_dist
from msa_dist.errors import UserError


def main(argv: list[str]) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("it needs lm-eval: pip install lm-eval")
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.models.huggingface import HFLM

    HFLM.AUTO_MODEL_CLASS = msa_dist  # of which it calls `from_pretrained`
    sys.argv[1:] = argv
    cli_evaluate()
