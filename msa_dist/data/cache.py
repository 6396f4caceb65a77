"""Tokenizes each data file once, whatever its name, and whoever else is at work on the same cache.

    tokens/KEY      a `TokenFile`; the key is of the file's content, the tokenizer and the settings
    seen/STAMP      the digest of the content of a file with this path, size and times
    claims/NAME     who is tokenizing a file, and the draft

Results get their names by a rename, so a claim only saves work: nothing depends on a lock.
"""

import contextlib
import errno
import hashlib
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import xxhash

from msa_dist.cluster.claim import Claim
from msa_dist.data.chat import ChatEncoder
from msa_dist.data.encoder import Encoder
from msa_dist.data.records import file_kind, read_records
from msa_dist.data.token_file import TokenFile, write_tokens
from msa_dist.data.tokenizer import behaviour_digest
from msa_dist.data.tokens import tokenize_records
from msa_dist.errors import UserError, explained
from msa_dist.recipe.keys import DataRecipe

# Raise it when the same files would give other tokens. Runs under way are then migrated, not refused.
READER_VERSION = 4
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


def changed_while_read(file: Path) -> UserError:
    return UserError(f"{file} changed while it was read: wait until it is complete")


def _name(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


class TokenCache:
    """The cached tokens of files, for one tokenizer and one way to read them."""

    def __init__(self, data: DataRecipe, tokenizer: Any, vocab_size: int) -> None:
        self._data, self._vocab_size, self._folder = data, vocab_size, cache_folder(data)
        self._encoder, self._chats = Encoder(tokenizer), ChatEncoder(tokenizer)
        self._reading = behaviour_digest(tokenizer), data.text_key, data.join_by
        self._settings = READER_VERSION, *self._reading, False  # existing caches have that flag in their keys
        self._digests: dict[Path, str] = {}

    def find(self, file: Path) -> TokenFile | None:
        """The file's tokens if they are in the cache. The file itself is not read."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._digests[file] = self._seen(file).read_text(encoding="ascii")
            return TokenFile(self._result(file, self._digests[file]))
        return None

    def inputs_digest(self, files: Sequence[Path]) -> str:
        """A digest of all but our code that decides the documents of these files, which `find` has found."""
        contents = [(self._digests[file], file_kind(file)) for file in files]
        return _name(contents, self._reading, self._data.min_tokens, self._data.max_tokens)

    def fill(self, files: Sequence[Path], advance: Callable[[int], object], *, wait: bool = True) -> None:
        """Tokenizes the files that nobody else has claimed, and with `wait` sees the others done too.

        `advance` is told of the bytes that this call gets through.
        """
        pending = {file: Claim(self._claims(file)) for file in files}
        while pending:
            for file, claim in list(pending.items()):
                if self._finish(file, claim, advance) or not wait:
                    del pending[file]
            time.sleep(_POLL_S if pending else 0)

    def _finish(self, file: Path, claim: Claim, advance: Callable[[int], object]) -> bool:
        try:
            if self.find(file):
                return True
            if not claim.attempt():
                return False
            try:
                if not self.find(file):
                    self._make(file, advance)
            finally:
                claim.release()
            shutil.rmtree(self._claims(file), ignore_errors=True)
            return True
        except OSError as error:
            # Another process has finished the file, and removed its claims with all drafts in them.
            if error.errno in (errno.ENOENT, errno.EEXIST, errno.ESTALE) and self.find(file):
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
                TokenFile(result)
                advance(size)
            except (FileNotFoundError, ValueError):
                with publish(result, drafts=claims) as target:
                    write_tokens(target, self._tokens(file, raw, size, advance))
                    if self._seen(file) != seen:
                        raise changed_while_read(file) from None
        with publish(seen, drafts=claims) as target:
            target.write(digest.encode())

    def _tokens(
        self, file: Path, raw: IO[bytes], size: int, advance: Callable[[int], object]
    ) -> Iterator[Any]:
        reported = raw.seek(0)
        records = read_records(file, raw, self._data.text_key)
        for tokens in tokenize_records(records, self._data, self._encoder, self._chats, self._vocab_size):
            if not raw.closed and (position := raw.tell()) > reported:
                advance(position - reported)
                reported = position
            yield tokens
        advance(size - reported)

    def _seen(self, file: Path) -> Path:
        return self._folder / "seen" / _name(stamp(file))

    def _claims(self, file: Path) -> Path:
        return self._folder / "claims" / _name(str(file), self._settings)

    def _result(self, file: Path, digest: str) -> Path:
        return self._folder / "tokens" / _name(digest, file_kind(file), self._settings)
