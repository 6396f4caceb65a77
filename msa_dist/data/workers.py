"""Fills the token cache, in several processes if asked, under one progress bar."""

import logging
import multiprocessing
import os
from collections.abc import Sequence
from pathlib import Path

from torch.multiprocessing import ProcessExitedException, start_processes
from tqdm import tqdm

from msa_dist.cluster.startup import launched_ranks
from msa_dist.data.cache import TokenCache, changed_while_read
from msa_dist.data.token_file import TokenFile
from msa_dist.errors import UserError

log = logging.getLogger(__name__)


def tokenize_files(files: Sequence[Path], cache: TokenCache, workers: int) -> list[TokenFile]:
    """The tokens of each file, from the cache or made now."""
    found = [cache.find(file) for file in files]
    missing = list(dict.fromkeys(file for file, tokens in zip(files, found, strict=True) if tokens is None))
    if missing:
        size = sum(file.stat().st_size for file in missing)
        log.info("Tokenizing %d of %d file(s), %s", len(missing), len(files), tqdm.format_sizeof(size, "B"))
        # disable=None shows the bar on a terminal only.
        hidden = launched_ranks()[0] > 0 or None
        with tqdm(total=size, unit="B", unit_scale=True, disable=hidden, leave=False) as bar:
            if min(workers, len(missing)) > 1:
                _in_processes(missing, cache, min(workers, len(missing)), bar)
            cache.fill(missing, bar.update)
    results = []
    for file, tokens in zip(files, found, strict=True):
        if (tokens := tokens or cache.find(file)) is None:
            raise changed_while_read(file)
        results.append(tokens)
    return results


def _in_processes(files: list[Path], cache: TokenCache, workers: int, bar: tqdm) -> None:
    """Tokenizes the files in forked workers, but for those that another job has claimed."""
    context = multiprocessing.get_context("fork")
    bytes_done, errors = context.RawArray("q", workers), context.SimpleQueue()

    def work(worker: int) -> None:
        def advance(count: int) -> None:
            bytes_done[worker] += count

        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads did not survive the fork
        try:
            cache.fill(files, advance, wait=False)
        except UserError as error:
            errors.put(error)

    pool = start_processes(work, nprocs=workers, join=False, start_method="fork")
    try:
        while errors.empty() and not pool.join(timeout=0.1):
            bar.update(sum(bytes_done) - bar.n)
    except ProcessExitedException as error:
        raise UserError(f"tokenizing {error}: if memory ran out, lower data.workers") from None
    finally:
        for process in pool.processes:
            process.kill()
            process.join()
    if not errors.empty():
        raise errors.get()
