"""A model by name, through the real client, from a stand-in for the hub on loopback that counts requests."""

import hashlib
import http.server
import json
import threading
import urllib.parse
from unittest import mock

import huggingface_hub
import pytest
import transformers

from msa_dist.checkpoints.checkpoint import newest_checkpoint
from tests.ranks import run_ranks
from tests.train.runs import options, outcome_of, read_metrics

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        hub.requests.append((self.command, path))
        action, commit, name = [*path.partition("/owner/model")[2].strip("/").split("/", 2), "", ""][:3]
        headers, commit = {}, commit if len(commit) == 40 else hub.main
        if action == "resolve":
            content = hub.files[name]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        else:
            tree = [{"type": "file", "path": x, "size": len(hub.files[x]), "oid": commit} for x in hub.files]
            content = json.dumps(tree if action == "tree" else {"id": "owner/model", "sha": commit}).encode()
        self.send_response(hub.status)
        for header, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
    model.save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in (tmp_path / "shards").iterdir()}
        server.files["pytorch_model.bin"] = b"a pickle"
        server.requests, server.main, server.status = [], FIRST, 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_from(port, cache, arguments):
    """The client has read its settings when it was imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    with mock.patch.multiple(huggingface_hub.constants, **settings):
        return outcome_of(arguments)


@pytest.mark.slow
def test_one_rank_finds_the_commit_which_the_run_keeps(inputs, tmp_path, hub):
    def requests_of(name, ranks, changes):
        hub.requests.clear()
        arguments = options(
            inputs, tmp_path / name, {"model.path": "owner/model", "train.steps": 1} | changes
        )
        assert (
            run_ranks(ranks, run_from, hub.server_port, tmp_path / "hub", arguments) == ["finished"] * ranks
        )
        stored = newest_checkpoint(tmp_path / name).state["recipe"]["model"]
        assert stored["path"] == "owner/model"
        return [path for _, path in hub.requests if "/owner/model" in path], stored["revision"]

    cold, commit = requests_of("run", 3, {})
    assert commit == FIRST
    assert len(set(hub.requests)) == len(hub.requests)
    assert sum(path.endswith(".safetensors") for path in cold) >= 4
    assert not any(path.endswith(".bin") for path in cold)

    hub.status = 429
    asked, commit = requests_of("limited", 2, {})
    assert (len(asked), commit) == (1, FIRST)

    hub.status, hub.main = 200, SECOND
    assert requests_of("run", 2, {"train.steps": 2}) == ([], FIRST)
    assert requests_of("pinned", 1, {"model.revision": FIRST}) == ([], FIRST)
    assert read_metrics(tmp_path / "pinned", "loss") == pytest.approx(
        read_metrics(tmp_path / "run", "loss")[:1]
    )
