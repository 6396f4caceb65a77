"""What the ranks tell one another outside a training step. All calls are collective."""

import contextlib
import itertools
import logging
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from msa_dist.errors import UserError, explained

log = logging.getLogger(__name__)

POLL_S = 0.05
_REPORT_S = 60


def from_every_rank(value: object) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def shared_token() -> str:
    """A name that no earlier call or launch has had."""
    return from_every_rank(uuid.uuid4().hex[:12])[0]


def shared_store(token: str) -> dist.Store:
    """A key-value store of all ranks. Unlike a collective, it works from any thread and at any time."""
    return dist.PrefixStore(token, dist.distributed_c10d._get_default_store())


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on one rank, for its input or its storage, all ranks raise that error."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = str(error)
    except OSError as error:
        failure = explained(error)
    if failure := next(filter(None, from_every_rank(failure)), None):
        raise UserError(failure)


def check_shared(folder: Path, name: str) -> None:
    """Raises unless all ranks see one `folder`. Each writes a file there, and rank 0 looks for them."""
    token, rank = shared_token(), dist.get_rank()
    probe = folder / f".probe-{token}"  # a new name, of whose absence NFS has no memory
    try:
        with failing_together():
            if rank == 0:
                probe.mkdir()
        with failing_together(), contextlib.suppress(FileNotFoundError):
            (probe / str(rank)).write_text(token, encoding="ascii")
        ranks = range(dist.get_world_size() if rank == 0 else 0)
        if apart := from_every_rank([other for other in ranks if not (probe / str(other)).is_file()])[0]:
            raise UserError(
                f"{len(apart)} rank(s), the first being rank {apart[0]}, do not see rank 0's {folder}: "
                f"{name} must be on storage that all nodes share"
            )
    finally:
        if rank == 0:
            shutil.rmtree(probe, ignore_errors=True)


@contextlib.contextmanager
def waiting_for_the_slowest(timeout_s: float) -> Iterator[None]:
    """A barrier after the block that times out only if a rank falls silent, not if it is slow."""
    store, done = shared_store(shared_token()), threading.Event()
    name = f"rank {dist.get_rank()} on {socket.gethostname()}"

    def show_life() -> None:
        with contextlib.suppress(dist.DistError):
            for beat in itertools.count():
                store.set("busy", f"{beat} {name}")
                if done.wait(min(timeout_s / 4, 5)):
                    return

    heart = threading.Thread(target=show_life, daemon=True)
    heart.start()
    try:
        yield
    except Exception as error:
        with contextlib.suppress(dist.DistError):
            store.set("failed", f"{name} failed: {error}")
        time.sleep(10 * POLL_S * (dist.get_world_size() > 1))  # this process may be the store's host
        raise
    finally:
        done.set()
        heart.join()
    try:
        _wait_for_all(store, timeout_s)
    except dist.DistError:
        raise UserError("another rank ended while it prepared the job: see the other nodes' logs") from None


def _wait_for_all(store: dist.Store, timeout_s: float) -> None:
    store.add("ready", 1)
    latest, heard, reported = b"", time.monotonic(), time.monotonic()
    while (ready := store.add("ready", 0)) < dist.get_world_size():
        if store.check(["failed"]):
            raise UserError(store.get("failed").decode())
        if (busy := store.get("busy")) != latest:
            latest, heard = busy, time.monotonic()
        if time.monotonic() - heard > timeout_s:
            raise UserError(
                f"{dist.get_world_size() - ready} rank(s) stopped while they prepared the job, and have been "
                f"silent for parallel.timeout_s, {timeout_s} s: see the other nodes' logs"
            )
        if time.monotonic() - reported > _REPORT_S:
            reported = time.monotonic()
            log.info("Waiting for %s, which still prepares its data", busy.decode().partition(" ")[2])
        time.sleep(4 * POLL_S)
