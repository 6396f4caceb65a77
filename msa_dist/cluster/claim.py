"""One process at a time works in a folder, on storage where `flock` may not reach other nodes.

Claims are numbered files, and only one process can create the next. The holder rewrites its file as a
heartbeat, so a rival tells a dead holder from a live one without comparing two machines' clocks.

`filelock.SoftFileLease` would expire under a process that is only stopped, and hold in a copy of the folder.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

import psutil

HEARTBEAT_S = 1.0
SILENCE_S = 45.0  # after which a holder on another machine counts as dead


def _machine() -> list[str]:
    """Names this machine and its PID namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    return [socket.gethostname(), boot, str(Path("/proc/self/ns/pid").readlink())]


def _started(pid: int) -> float | None:
    """When a process started, in seconds after the boot, or None if no such process runs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()
    return None


class Claim:
    """A claim on the work that `folder` stands for. `rival` describes a holder that is known to be alive."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = 0
        self._seen: tuple[bytes, float] | None = None
        self._released = threading.Event()
        self.rival: str | None = None

    def attempt(self) -> bool:
        """Tries to take the claim, without waiting. A holder seen silent for `SILENCE_S` is overruled."""
        self._folder.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                descriptor = os.open(self._path(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                if not self._path(1).exists() and not self._has_ended():
                    return False
                self._number, self._seen, self.rival = self._number + 1, None, None
            else:
                self._hold(descriptor)
                return True

    def is_lost(self) -> bool:
        """Whether another process has taken this one for dead."""
        return self._path(1).exists()

    def release(self) -> None:
        self._released.set()
        self._heart.join()

    def _path(self, ahead: int = 0) -> Path:
        return self._folder / str(self._number + ahead)

    def _has_ended(self) -> bool:
        with self._path().open("rb") as file:
            content, inode = file.read(), os.fstat(file.fileno()).st_ino
        holder: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # caught in the middle of a write
            holder = json.loads(content)
        if holder.get("released"):
            return True
        name = f"process {holder['pid']} on {holder['machine'][0]}" if holder else None
        if holder.get("machine") == _machine():
            started = _started(holder["pid"])
            # With another inode this is a copy of the folder that the process works in.
            if started is None or abs(started - holder["started"]) > 2 or holder["inode"] != inode:
                return True
            self.rival = name
            return False
        if self._seen is None or self._seen[0] != content:
            self.rival = self.rival if self._seen is None else name
            self._seen = content, time.monotonic()
        return time.monotonic() - self._seen[1] > SILENCE_S

    def _hold(self, descriptor: int) -> None:
        holder = {"machine": _machine(), "pid": os.getpid(), "started": _started(os.getpid())}
        holder["inode"] = os.fstat(descriptor).st_ino
        beats = itertools.count()

        def write() -> None:
            state = {**holder, "beat": next(beats), "released": self._released.is_set()}
            os.pwrite(descriptor, json.dumps(state).ljust(512).encode(), 0)

        def beat() -> None:
            while not self._released.wait(HEARTBEAT_S):
                with contextlib.suppress(OSError):  # the next beat tries again
                    write()
                    os.fsync(descriptor)  # or NFS would keep it on this machine
            with contextlib.suppress(OSError):
                write()
                os.close(descriptor)

        write()
        self._heart = threading.Thread(target=beat, daemon=True)
        self._heart.start()
