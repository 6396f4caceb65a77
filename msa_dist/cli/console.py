"""Shows the library's log on the terminal."""

import logging
import sys

from tqdm import tqdm

from msa_dist.cluster.startup import launched_ranks


def show_log() -> None:
    """Shows rank 0's log, and the other ranks' errors."""
    import transformers

    leads = launched_ranks()[0] == 0
    log = logging.getLogger("msa_dist")
    log.handlers = [_Console()]
    log.setLevel(logging.INFO if leads else logging.ERROR)
    log.propagate = False
    if not (leads and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()


class _Console(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
