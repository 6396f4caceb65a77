"""Runs a bench in a process of its own, which an illegal address or a hang leaves unable to use the GPU."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from triton.errors import TritonError

from msa_dist.tune.bench import Bench


class Failure(Exception):
    pass


def _serve(pipe: Connection, make_bench: Callable[[], Bench]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    bench = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                bench = bench or make_bench()
                answer = getattr(bench, method)(*arguments), "", True
            except Exception as error:
                # Triton refuses a kernel before it runs. After any other fault, memory may be overwritten.
                answer = None, f"{type(error).__name__}: {error}", isinstance(error, TritonError)
            pipe.send(answer)


class Worker:
    def __init__(self, make_bench: Callable[[], Bench], timeout: float) -> None:
        self._make_bench, self._timeout = make_bench, timeout
        self._process: Any = None

    def call(self, method: str, *arguments: Any, patience: float = 1) -> Any:
        """Returns what the bench's method does, or raises `Failure`. `patience` multiplies the timeout."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end, self._make_bench), daemon=True)
            self._process.start()
            other_end.close()
            patience += 4  # to import torch and compute the reference
        result, fault, sound = None, f"no answer in {self._timeout * patience:g} s", False
        try:
            self._pipe.send((method, arguments))
            if self._pipe.poll(self._timeout * patience):
                result, fault, sound = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(self._timeout)
            fault = f"its process died with status {self._process.exitcode}"
        if not sound:
            self.close()
        if fault:
            raise Failure(fault)
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None
