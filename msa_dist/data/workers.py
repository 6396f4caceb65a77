"""Fills the token cache, in several processes if asked, under one progress bar."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from msa_dist.cluster.startup import launched_ranks
from msa_dist.data.cache import TokenCache
from msa_dist.data.token_file import TokenFile
from msa_dist.errors import UserError

log = logging.getLogger(__name__)


def tokenize_files(files: Sequence[Path], cache: TokenCache, workers: int) -> list[TokenFile]:
    found = [cache.find(file) for file in files]
    missing = list(dict.fromkeys(file for file, tokens in zip(files, found, strict=True) if tokens is None))
    if missing:
        size = sum(file.stat().st_size for file in missing)
        log.info("Tokenizing %d of %d file(s), %s", len(missing), len(files), tqdm.format_sizeof(size, "B"))
        # disable=None shows the bar on a terminal only.
        hidden = launched_ranks()[0] > 0 or None
        with tqdm(total=size, unit="B", unit_scale=True, disable=hidden, leave=False) as bar:
            if min(workers, len(missing)) > 1:
                _in_processes(missing, cache, min(workers, len(missing)), bar.update)
            cache.fill(missing, bar.update)
    results = []
    for file, tokens in zip(files, found, strict=True):
        if (tokens := tokens or cache.find(file)) is None:
            raise UserError(f"{file} changed while it was read: wait until it is complete")
        results.append(tokens)
    return results


def _in_processes(
    files: list[Path], cache: TokenCache, workers: int, advance: Callable[[int], object]
) -> None:
    """What a worker leaves undone, because it died or another job has the claim, is the caller's."""
    context = multiprocessing.get_context("fork")

    def work(pipe: multiprocessing.connection.Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads did not survive the fork
        unsent = 0

        def tell(count: int) -> None:
            nonlocal unsent
            if (unsent := unsent + count) >= 2**16:
                pipe.send(unsent)
                unsent = 0

        try:
            cache.fill(files, tell, wait=False)
        except UserError as error:
            pipe.send(str(error))

    processes = []
    readers: list[Any] = []
    try:
        for _ in range(workers):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(writer,))
            process.start()
            writer.close()
            processes.append(process)
            readers.append(reader)
        while readers:
            ready: list[Any] = multiprocessing.connection.wait(readers)
            for reader in ready:
                try:
                    message = reader.recv()
                except EOFError:
                    readers.remove(reader)
                    continue
                if isinstance(message, str):
                    raise UserError(message)
                advance(message)
    finally:
        for process in processes:
            process.kill()
            process.join()
