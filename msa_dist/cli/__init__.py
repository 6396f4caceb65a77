"""`msa-dist COMMAND`: a command is a module here with `main(argv)`, imported only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from msa_dist import __version__
from msa_dist.errors import UserError, explained
from msa_dist.kernels.tile_store import UnusableTiles

COMMANDS = {
    "train": "train a model from a recipe",
    "tokenize": "fill the token cache ahead of a job",
    "export": "turn a checkpoint into safetensors and a config",
    "eval": "measure a model's perplexity, recall and retrieval",
    "lm-eval": "run lm-eval's command line on a sparse model",
    "search-share": "find an IndexShare pattern for a trained model",
    "plan": "rank the ways to spread a model over a cluster",
    "doctor": "check versions, GPUs, kernels and collectives",
    "tune": "find and store the fastest Triton tiles for this GPU",
}
_TRAIN_EXTRA = (
    *("accelerate", "datasets", "deepspeed", "filelock", "fsspec", "huggingface_hub", "jsonargparse"),
    *("psutil", "pyarrow", "safetensors", "tokenizers", "tqdm", "transformers", "xxhash", "yaml"),
)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="msa-dist", description="Context-parallel training with MiniMax Sparse Attention."
    )
    parser.add_argument("--version", action="version", version=f"msa-dist {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        importlib.import_module(f"{__name__}.{command.replace('-', '_')}").main(arguments[1:])
    except (UserError, UnusableTiles) as error:
        sys.exit(f"msa-dist {command}: {error}")
    except OSError as error:
        if error.errno is None:
            raise
        sys.exit(f"msa-dist {command}: {explained(error)}")
    except UnicodeEncodeError as error:
        sys.exit(
            f"msa-dist {command}: this locale's {error.encoding} cannot spell {error.object[:200]!a}: "
            "run with PYTHONUTF8=1"
        )
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _TRAIN_EXTRA:
            raise
        sys.exit(f"msa-dist {command} needs {package}: install msa-dist's 'train' extra")
