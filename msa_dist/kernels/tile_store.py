"""The tiles that `msa-dist tune` found: one JSON file for each GPU, Triton and source of the kernels."""

import functools
import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

_FORMAT = 1


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


Table = dict[str, Tiles]  # by kernel and sizes, as in "backward block_size=128 dim=128"


class UnusableTiles(ValueError):
    """The command line prints it without a traceback."""


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class TileStore:
    def __init__(self, gpu: str, triton_version: str) -> None:
        sources = sorted((Path(__file__).parent / "triton").glob("*.py"))
        kernels = _digest([source.read_text(encoding="utf-8") for source in sources])
        self._header = {"format": _FORMAT, "gpu": gpu, "triton": triton_version, "kernels": kernels}
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.path.expanduser(os.environ.get("MSA_DIST_TILES") or f"{cache}/msa-dist/tiles")  # noqa: PTH111
        self.path = Path(folder, re.sub(r"[^\w.+]", "-", f"{gpu}-triton-{triton_version}-{kernels}.json"))

    @functools.cached_property
    def tiles(self) -> Table:
        """As they were when first asked for, so that a forward and its backward never see different ones."""
        return self.read()

    def read(self) -> Table:
        # Not `Path.exists`, which raises in a container whose home folder is closed to its user.
        if not os.path.exists(self.path):  # noqa: PTH110
            return {}
        try:
            content = json.loads(self.path.read_bytes())
            table = {entry: Tiles(**tiles) for entry, tiles in content["tiles"].items()}
            if content == self._content(table):
                return table
            fault = "was edited or renamed, so its tiles are not those that were checked"
        except OSError as error:
            raise UnusableTiles(f"{self.path} cannot be read: {error.strerror}. Fix or delete it") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            fault = f"is damaged, or not a file of tiles in format {_FORMAT}"
        raise UnusableTiles(f"{self.path} {fault}. Delete it, and run `msa-dist tune` to make it again")

    def add(self, found: Table) -> None:
        """Keeps the entries of other sizes. A reader sees the old file or the new one, whole."""
        text = json.dumps(self._content(self.read() | found), indent=1) + "\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _content(self, table: Table) -> dict[str, Any]:
        content = self._header | {"tiles": {entry: tiles._asdict() for entry, tiles in sorted(table.items())}}
        return content | {"checksum": _digest(content)}
