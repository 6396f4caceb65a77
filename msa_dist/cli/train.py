"""`msa-dist train`."""

import logging
import signal
import sys
import warnings

import torch.distributed as dist
from tqdm import tqdm

from msa_dist.train.parsing import parse_recipe
from msa_dist.train.startup import launched_ranks


def main(argv: list[str]) -> None:
    recipe = parse_recipe(argv)
    # Imported late, so that --help and a mistyped key answer at once.
    import datasets
    import transformers

    from msa_dist.train.loop.trainer import train

    leads = launched_ranks()[0] == 0
    log = logging.getLogger("msa_dist.train")
    log.addHandler(_Console())
    log.setLevel(logging.INFO if leads else logging.ERROR)
    log.propagate = False
    if not (leads and sys.stderr.isatty()):
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()

    # DeepSpeed's calls of collectives that torch has renamed; nothing a user could act on.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

    finished = train(recipe)
    dist.destroy_process_group()
    if not finished:
        sys.exit(128 + signal.SIGTERM)


class _Console(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
