"""`msa-dist COMMAND`: a command is a module here with `main(argv)`, imported only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from msa_dist.train.errors import UserError

COMMANDS = {
    "train": "train a model from a recipe",
    "export": "turn a checkpoint into safetensors and a config",
    "eval": "measure a model's perplexity, recall and retrieval",
    "search-share": "find an IndexShare pattern for a trained model",
    "plan": "rank the ways to spread a model over a cluster",
    "doctor": "check versions, GPUs, kernels and collectives",
}
_TRAIN_EXTRA = ("accelerate", "datasets", "deepspeed", "jsonargparse", "safetensors", "tqdm", "transformers")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="msa-dist", description="Context-parallel training with MiniMax Sparse Attention."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        importlib.import_module(f"{__name__}.{command.replace('-', '_')}").main(arguments[1:])
    except UserError as error:
        sys.exit(f"msa-dist {command}: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_EXTRA:
            raise
        sys.exit(f"msa-dist {command} needs {error.name}: install msa-dist's 'train' extra")
