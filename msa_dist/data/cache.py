"""Tokenizes each data file once, whatever its name, and whoever else is at work on the same cache.

    tokens/KEY      a token file; the key is of the file's content, the tokenizer and the settings
    seen/STAMP      the digest of the content of a file with this path, size and times
    claims/NAME     who is tokenizing a file, and the draft

Results get their names by a rename, so a claim only saves work: nothing depends on a lock.
"""

import contextlib
import errno
import hashlib
import logging
import multiprocessing
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import xxhash
from torch.multiprocessing import ProcessExitedException, start_processes
from tqdm import tqdm

from msa_dist.cluster.claim import Claim
from msa_dist.cluster.startup import launched_ranks
from msa_dist.data.chat import ChatEncoder
from msa_dist.data.encoder import Encoder
from msa_dist.data.records import file_kind, read_records
from msa_dist.data.token_file import Table, Tokens, read_table, write_tokens
from msa_dist.data.tokens import tokenize_records
from msa_dist.errors import UserError, explained
from msa_dist.recipe.keys import DataRecipe

log = logging.getLogger(__name__)

# Raise it when the same files would give other tokens. Runs under way are then migrated, not refused.
READER_VERSION = 5
_POLL_S = 0.1


def cache_folder(data: DataRecipe) -> Path:
    if data.cache_dir is not None:
        return Path(data.cache_dir, "msa-dist")
    from datasets import config

    return Path(config.HF_DATASETS_CACHE, "msa-dist")


def stamp(file: Path) -> tuple[Any, ...]:
    """A file's path, size and times. The ctime shows even a change that restores the mtime."""
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextlib.contextmanager
def publish(path: Path, drafts: Path | None = None) -> Iterator[IO[bytes]]:
    """Writes a file atomically. Until it is complete it lies in `drafts`, or beside its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (drafts or path.parent) / f"{uuid.uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def _changed_while_read(file: Path) -> UserError:
    return UserError(f"{file} changed while it was read: wait until it is complete")


class TokenCache:
    """The cached tokens of files, for one tokenizer and one way to read them."""

    def __init__(self, data: DataRecipe, tokenizer: Any, vocab_size: int, tokenizer_digest: str) -> None:
        self._data, self._vocab_size, self._folder = data, vocab_size, cache_folder(data)
        self._encoder, self._chats = Encoder(tokenizer), ChatEncoder(tokenizer)
        self._reading = tokenizer_digest, data.text_key, data.join_by
        self._settings = READER_VERSION, *self._reading

    def load(self, files: Sequence[Path]) -> tuple[list[Table], str]:
        """Each file's tokens, from the cache or made now, and a digest of all but our code that made them."""
        found = {file: self._find(file) for file in files}
        if missing := [file for file in found if found[file] is None]:
            size = sum(file.stat().st_size for file in missing)
            log.info(
                "Tokenizing %d of %d file(s), %s", len(missing), len(files), tqdm.format_sizeof(size, "B")
            )
            hidden = launched_ranks()[0] > 0 or None  # None shows the bar on a terminal only
            with tqdm(total=size, unit="B", unit_scale=True, disable=hidden, leave=False) as bar:
                if (workers := min(self._data.workers, len(missing))) > 1:
                    self._fill_in_processes(missing, workers, bar)
                self._fill(missing, bar.update)
        tables, contents = [], []
        for file in files:
            if (cached := found[file] or self._find(file)) is None:
                raise _changed_while_read(file)
            tables.append(cached[0])
            contents.append((cached[1], file_kind(file)))
        return tables, digest_of((contents, self._reading, self._data.min_tokens, self._data.max_tokens))

    def _find(self, file: Path) -> tuple[Table, str] | None:
        """The file's tokens and its content's digest, if the cache has them. The file itself is not read."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            digest = self._seen(file).read_text(encoding="ascii")
            return read_table(self._result(file, digest)), digest
        return None

    def _fill_in_processes(self, files: list[Path], workers: int, bar: tqdm) -> None:
        """Tokenizes the files in forked workers, but for those that another job has claimed."""
        context = multiprocessing.get_context("fork")
        bytes_done, errors = context.RawArray("q", workers), context.SimpleQueue()

        def work(worker: int) -> None:
            def advance(count: int) -> None:
                bytes_done[worker] += count

            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads did not survive the fork
            try:
                for file in files:
                    self._finish(file, Claim(self._claims(file)), advance)
            except UserError as error:
                errors.put(error)

        pool = start_processes(work, nprocs=workers, join=False, start_method="fork")
        try:
            while errors.empty() and not pool.join(timeout=_POLL_S):
                bar.update(sum(bytes_done) - bar.n)
        except ProcessExitedException as error:
            raise UserError(f"tokenizing {error}: if memory ran out, lower data.workers") from None
        finally:
            for process in pool.processes:
                process.kill()
                process.join()
        if not errors.empty():
            raise errors.get()

    def _fill(self, files: list[Path], advance: Callable[[int], object]) -> None:
        """Tokenizes the files, or waits for those that others have claimed. `advance` counts bytes."""
        pending = [(file, Claim(self._claims(file))) for file in files]
        while pending := [(file, claim) for file, claim in pending if not self._finish(file, claim, advance)]:
            time.sleep(_POLL_S)

    def _finish(self, file: Path, claim: Claim, advance: Callable[[int], object]) -> bool:
        """Tokenizes the file, unless that is done or claimed. Returns whether its tokens are there."""
        try:
            if self._find(file):
                return True
            if not claim.attempt():
                return False
            try:
                if not self._find(file):
                    self._make(file, advance)
            finally:
                claim.release()
            shutil.rmtree(self._claims(file), ignore_errors=True)
            return True
        except OSError as error:
            # Another process has finished the file, and removed its claims with all drafts in them.
            if error.errno in (errno.ENOENT, errno.EEXIST, errno.ESTALE) and self._find(file):
                return True
            raise UserError(
                f"{file} cannot be tokenized into data.cache_dir, {self._folder}. {explained(error)}"
            ) from None

    def _make(self, file: Path, advance: Callable[[int], object]) -> None:
        seen, claims = self._seen(file), self._claims(file)
        for abandoned in claims.glob("*.partial"):
            abandoned.unlink(missing_ok=True)
        with file.open("rb") as raw:
            digest = hashlib.file_digest(raw, xxhash.xxh3_128).hexdigest()
            result, size = self._result(file, digest), raw.tell()
            try:
                read_table(result)
                advance(size)
            except (FileNotFoundError, ValueError):
                with publish(result, drafts=claims) as target:
                    write_tokens(target, self._tokens(file, raw, size, advance))
                    if self._seen(file) != seen:
                        raise _changed_while_read(file) from None
        with publish(seen, drafts=claims) as target:
            target.write(digest.encode())

    def _tokens(
        self, file: Path, raw: IO[bytes], size: int, advance: Callable[[int], object]
    ) -> Iterator[Tokens | None]:
        reported = raw.seek(0)
        records = read_records(file, raw, self._data.text_key)
        for tokens in tokenize_records(records, self._data, self._encoder, self._chats, self._vocab_size):
            if not raw.closed and (position := raw.tell()) > reported:
                advance(position - reported)
                reported = position
            yield tokens
        advance(size - reported)

    def _seen(self, file: Path) -> Path:
        return self._folder / "seen" / digest_of((stamp(file),))

    def _claims(self, file: Path) -> Path:
        return self._folder / "claims" / digest_of((str(file), self._settings))

    def _result(self, file: Path, digest: str) -> Path:
        return self._folder / "tokens" / digest_of((digest, file_kind(file), self._settings))
