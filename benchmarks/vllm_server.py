"""Runs `vllm serve` on loopback, and asks it for completions."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
ENVIRONMENT = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


@contextlib.contextmanager
def served(model: Path, *options: str) -> Iterator[Callable[..., list[dict[str, Any]]]]:
    """Yields a function that completes a batch of token lists greedily, and returns the API's `choices`."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]

    def complete(prompts: list[list[int]], **settings: Any) -> list[dict[str, Any]]:
        body = {"prompt": prompts, "temperature": 0, "ignore_eos": True, **settings}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        address, headers = f"http://{LOOPBACK}:{port}/v1/completions", {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(address, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)["choices"]

    def is_ready() -> bool:
        with contextlib.suppress(OSError), direct.open(f"http://{LOOPBACK}:{port}/health"):
            return True
        return False

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *options]
    command += [f"--host={LOOPBACK}", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True) as server:
        try:
            while not is_ready():
                if server.poll() is not None:
                    raise RuntimeError(f"vllm serve ended with status {server.returncode}")
                time.sleep(0.5)
            yield complete
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
