"""`msa-dist lm-eval`: lm-eval's own command line, which has no plugins, with `--model hf` loading sparse."""

import importlib.util
import sys
from typing import Any

import msa_dist
from msa_dist.errors import UserError


class _Sparse:
    @staticmethod
    def from_pretrained(name: str, **options: Any) -> Any:
        if options.get("attn_implementation"):
            raise UserError("this command always runs sparse: for attn_implementation, use plain lm_eval")
        return msa_dist.from_pretrained(name, **options)


def main(argv: list[str]) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("it needs lm-eval: pip install lm-eval")
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.models.huggingface import HFLM

    HFLM.AUTO_MODEL_CLASS = _Sparse
    sys.argv[1:] = argv
    cli_evaluate()
