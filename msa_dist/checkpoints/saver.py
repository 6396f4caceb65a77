"""Writes checkpoints while training goes on.

Each rank copies the parts that change to host memory. A thread then writes them, reads them back, and reports
to rank 0's thread, which names the folder and prunes older ones. The threads use no collective.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.checkpoints.checkpoint import (
    FORMAT_VERSION,
    STATE,
    Checkpoint,
    Progress,
    complete_checkpoints,
    sealed_state,
    tensor_file_name,
)
from msa_dist.checkpoints.engine_state import Part, parts_to_save
from msa_dist.checkpoints.tensor_file import Damaged, Entry, Seal, TensorFile, checksum, write_tensors
from msa_dist.cluster import claim
from msa_dist.cluster.ranks import POLL_S, failing_together, shared_store, shared_token
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError, explained
from msa_dist.recipe.keys import Recipe

log = logging.getLogger(__name__)

_SCRATCH = "incomplete"
_FROZEN, _CHANGING = "frozen", "rank"


class Saver:
    """Writes a run's checkpoints. All ranks make one, and call its methods together.

    Args:
        settings: Gives what a `state.json` holds besides the save's own entries.
        resumed: The checkpoint that the run resumes from. Its frozen weights need not be written again.
        own: The claim on the run's folder, which rank 0 holds.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: Callable[[], dict[str, Any]],
        resumed: Checkpoint | None,
        own: claim.Claim,
    ) -> None:
        self._recipe, self._settings, self._claim = recipe, settings, own
        self._description: Mapping[str, bytes] = {}
        self._root, self._rank = Path(recipe.output_dir, "checkpoints"), dist.get_rank()
        self._token = shared_token()
        self._thread: threading.Thread | None = None
        self._ahead: threading.Thread | None = None
        self._error: BaseException | None = None
        self._frozen_file: tuple[Path, Seal] | None = None
        if resumed is not None and (name := tensor_file_name(_FROZEN, self._rank)) in resumed.seals:
            self._frozen_file = resumed.folder / name, resumed.seals[name]
        if self._rank == 0:
            self._remove_scratch()

    def describe(self, files: Callable[[], dict[str, bytes]]) -> None:
        """Sets the config and tokenizer files of the saves from now on."""
        self.wait()
        with failing_together():
            if self._rank == 0:
                self._description = files()

    def write_frozen_ahead(self, step: int, engine: Engine) -> None:
        """Starts writing the frozen weights, so that the first save is as quick as others. Not collective."""
        entries = [_entry(part) for part in parts_to_save(engine) if part.role == "frozen"]
        folder = self._root / f"{_SCRATCH}-{_FROZEN}-{step}-{self._token}"
        path = folder / tensor_file_name(_FROZEN, self._rank)

        def write() -> None:
            with contextlib.suppress(OSError):  # the save tries again, and reports it
                folder.mkdir(parents=True, exist_ok=True)
                self._frozen_file = path, write_tensors(path, entries)

        is_first = self._thread is None and self._recipe.checkpoint.background
        if entries and is_first and not self._holds(entries):
            _synchronize()
            self._ahead = threading.Thread(target=write, daemon=True)
            self._ahead.start()

    def save(self, progress: Progress, engine: Engine) -> None:
        """Starts a save. On return the engine may change all but its frozen weights, which need `wait`."""
        self.wait()
        parts, background = parts_to_save(engine), self._recipe.checkpoint.background
        _synchronize()
        if background:
            parts = [part if part.role == "frozen" else _on_the_host(part) for part in parts]
        self._thread = threading.Thread(target=self._work, args=(progress, parts), daemon=True)
        self._thread.start()
        if not background:
            self.wait()

    def wait(self) -> None:
        """Waits until the last save is complete."""
        if self._thread is None:
            return
        self._thread.join()
        error, self._thread, self._error = self._error, None, None
        with failing_together():
            if error is not None:
                raise error

    def is_troubled(self) -> bool:
        """Whether this rank's save failed or its claim is lost. Then all ranks must call `raise_trouble`."""
        return self._error is not None or (self._rank == 0 and self._claim.is_lost())

    def raise_trouble(self) -> None:
        self.wait()
        with failing_together():
            self._check_claim()

    def _check_claim(self) -> None:
        if self._rank == 0 and self._claim.is_lost():
            raise UserError(
                f"another job has taken over {self._recipe.output_dir}, since this one was silent for "
                f"{claim.SILENCE_S:.0f} s: leave the run to that job"
            )

    def finish_own_files(self) -> None:
        """Waits for this rank's files alone, before it leaves without the others."""
        if self._thread is not None:
            self._thread.join()

    def _work(self, progress: Progress, parts: Sequence[Part]) -> None:
        folder = self._root / f"step-{progress.step:08d}"
        # NFS remembers a name for a minute, so a name that was used before could lead to its old folder.
        scratch = self._root / f"{_SCRATCH}-{progress.step}-{self._token}"
        store = shared_store(scratch.name)
        try:
            try:
                report = self._write_own_files(scratch, folder, parts)
            except Exception as error:  # of any kind, or rank 0 would wait out the timeout
                report = {"error": _cause(error)}
            store.set(str(self._rank), json.dumps(report))
            if self._rank == 0:
                self._commit(scratch, folder, progress, self._collect(store))
        except (OSError, Damaged, UserError) as error:
            shutil.rmtree(scratch, ignore_errors=True)
            self._error = UserError(
                f"step {progress.step} was not saved to {self._root}, and the earlier checkpoints are "
                f"untouched. {_cause(error)}"
            )
        except BaseException as error:
            self._error = error

    def _write_own_files(self, scratch: Path, folder: Path, parts: Sequence[Part]) -> dict[str, Any]:
        if self._ahead is not None:
            self._ahead.join()
        scratch.mkdir(parents=True, exist_ok=True)
        seals = {}
        for group in dict.fromkeys(map(_group, parts)):
            path = scratch / tensor_file_name(group, self._rank)
            entries = [_entry(part) for part in parts if _group(part) == group]
            seal = self._link_frozen(path, entries) if group == _FROZEN else None
            if seal is None:
                seal = write_tensors(path, entries)
                TensorFile(path, seal).verify()
            seals[path.name] = seal
            if group == _FROZEN:
                self._frozen_file = folder / path.name, seal
        places = [(f"{x.kind}/{x.name}", x.shape, _group(x), x.start, x.stop) for x in parts]
        return {"files": seals, "parts": places}

    def _holds(self, entries: Sequence[Entry]) -> bool:
        """Whether the frozen weights that were written last are these parts."""
        if self._frozen_file is None:
            return False
        try:
            stored = TensorFile(*self._frozen_file).tensors
        except (OSError, Damaged) as error:
            log.warning("The frozen weights are written again: %s", error)
            return False
        return {key: x[:2] for key, x in stored.items()} == {x.key: x[1:3] for x in entries}

    def _link_frozen(self, path: Path, entries: Sequence[Entry]) -> Seal | None:
        """Hard-links the last file of frozen weights. Returns None if they must be written again."""
        if self._frozen_file is None or not self._holds(entries):
            return None
        source, seal = self._frozen_file
        try:
            path.hardlink_to(source)
            TensorFile(path, seal).verify()
        except (OSError, Damaged) as error:
            log.warning("The frozen weights are written again: %s cannot be reused (%s)", source, error)
            path.unlink(missing_ok=True)
            return None
        return seal

    def _collect(self, store: dist.Store) -> list[dict[str, Any]]:
        reports, timeout_s = [], self._recipe.parallel.timeout_s
        for rank in range(dist.get_world_size()):
            deadline = time.monotonic() + timeout_s
            while not store.check([str(rank)]):  # `wait` would lock the store for the training thread
                if time.monotonic() > deadline:
                    raise UserError(f"Rank {rank} did not finish within parallel.timeout_s, {timeout_s} s")
                time.sleep(POLL_S)
            reports.append(json.loads(store.get(str(rank))))
            store.delete_key(str(rank))
        for rank, report in enumerate(reports):
            if "error" in report:
                raise UserError(f"On rank {rank}, {report['error']}")
        return reports

    def _commit(self, scratch: Path, folder: Path, progress: Progress, reports: list[dict[str, Any]]) -> None:
        seals = {name: Seal(*seal) for report in reports for name, seal in report["files"].items()}
        for name, content in self._description.items():
            _write_file(scratch / name, content)
            seals[name] = Seal(len(content), checksum(content))
        state = {
            "format_version": FORMAT_VERSION,
            "progress": dataclasses.asdict(progress),
            **self._settings(),
            "files": seals,
            "tensors": _index([report["parts"] for report in reports]),
        }
        _write_file(scratch / STATE, sealed_state(state))
        for name, seal in seals.items():
            try:
                with (scratch / name).open("rb") as file:  # opening, unlike `stat`, makes NFS ask its server
                    size = os.fstat(file.fileno()).st_size
            except FileNotFoundError:
                raise UserError(
                    f"Rank 0 cannot see {name}: output_dir must be on storage that all nodes share"
                ) from None
            if size != seal.size:
                raise Damaged(f"{name} has {size:,} of its {seal.size:,} bytes")
        _flush(scratch)
        self._check_claim()
        scratch.rename(folder)
        _flush(self._root)
        log.info("Saved %s", folder)
        try:
            for old in complete_checkpoints(self._root.parent)[: -self._recipe.checkpoint.keep]:
                old.rename(self._root / f"{_SCRATCH}-pruned-{old.name}-{self._token}")
        except OSError as error:
            log.warning("An older checkpoint stays until the next save: %s", explained(error))
        self._remove_scratch()

    def _remove_scratch(self) -> None:
        for folder in self._root.glob(f"{_SCRATCH}*"):
            # NFS keeps a file that is still open, and with it the folder. The next save tries again.
            shutil.rmtree(folder, ignore_errors=True)


def _synchronize() -> None:
    """Waits for the GPU, since the threads read on streams of their own."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _cause(error: Exception) -> str:
    if isinstance(error, Damaged):
        return f"the storage did not return what was written: {error}"
    if isinstance(error, OSError):
        return explained(error)
    return str(error) if isinstance(error, UserError) else repr(error)


def _group(part: Part) -> str:
    return _FROZEN if part.role == "frozen" else _CHANGING


def _on_the_host(part: Part) -> Part:
    copy = part.get().detach().to("cpu", copy=True)
    return dataclasses.replace(part, get=lambda: copy)


def _entry(part: Part) -> Entry:
    def value() -> torch.Tensor:
        values = part.get().detach()
        if part.role == "trained" and not all(map(math.isfinite, values.aminmax())):
            raise UserError(f"{part.kind}/{part.name} is not finite: resume with a lower learning rate")
        return values

    return Entry(f"{part.kind}/{part.name}@{part.start}", part.dtype, (part.stop - part.start,), value)


def _index(parts_by_rank: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Where each tensor lies, as runs of `[first rank, ranks, elements on each]`: few at any world size."""
    tensors: dict[str, Any] = {}
    places = defaultdict(list)
    for rank, parts in enumerate(parts_by_rank):
        for key, shape, group, start, stop in parts:
            tensors.setdefault(key, {"shape": shape, "files": group, "parts": []})
            places[key].append((start, stop, rank))
    for key, tensor in tensors.items():
        runs, covered = tensor["parts"], 0
        for start, stop, rank in sorted(places[key]):
            if stop <= covered:  # a second copy, as of frozen embeddings in the last pipeline stage
                continue
            if start != covered:
                break
            if runs and runs[-1][2] == stop - start and runs[-1][0] + runs[-1][1] == rank:
                runs[-1][1] += 1
            else:
                runs.append([rank, 1, stop - start])
            covered = stop
        if covered != math.prod(tensor["shape"]):
            raise UserError(f"The ranks' parts do not cover {key}: check parallel.deepspeed")
    return tensors


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    _flush(path)
    if path.read_bytes() != content:
        raise Damaged(path.name)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
