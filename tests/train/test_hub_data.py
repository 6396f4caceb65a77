"""Datasets by name, through the real clients, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pytest

from msa_dist.data import load_corpus, load_tokenizer
from msa_dist.recipe.keys import DataRecipe
from tests.train.test_data import jsonl, parquet

COMMIT = "a" * 40
CARD = {
    "configs": [
        {
            "config_name": "books",
            "default": True,
            "data_files": [{"split": split, "path": f"books/{split}-*"} for split in ("train", "test")],
        },
        {"config_name": "code", "data_files": [{"split": "train", "path": "code/*"}]},
    ]
}
FILES = {
    "README.md": f"---\n{json.dumps(CARD)}\n---\n".encode(),
    "books/train-0.parquet": parquet(text=["one", "two"]),
    "books/train-1.parquet": parquet(text=["three"]),
    "books/test-0.parquet": parquet(text=["held out"]),
    "code/a.parquet": parquet(text=[jsonl({"a": 1})]),
}


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        content, headers = (
            self.find(path) if "/owner/texts" in path else (None, {"X-Error-Code": "RepoNotFound"})
        )
        self.send_response(404 if content is None else 200)
        for name, value in {**headers, "Content-Length": len(content or b"")}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content or b"" if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = answer

    def find(self, path):
        action, _, name = [*path.partition("/owner/texts")[2].strip("/").split("/", 2), "", ""][:3]
        if action == "resolve":
            missing = {} if name in FILES else {"X-Error-Code": "EntryNotFound"}
            etag = hashlib.sha1(FILES.get(name, b"")).hexdigest()
            return FILES.get(name), {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"', **missing}
        entries = [{"type": "file", "path": x, "size": len(FILES[x]), "oid": COMMIT} for x in FILES]
        entries += [{"type": "directory", "path": x, "oid": COMMIT} for x in ("books", "code")]
        if action == "tree":
            deep = "recursive=true" in self.path.lower()
            found = [x for x in entries if x["path"].rpartition("/")[0] == name or (deep and not name)]
        elif action == "paths-info":
            asked = urllib.parse.unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [x for x in entries if x["path"] in urllib.parse.parse_qs(asked)["paths"]]
        else:
            found = {"id": "owner/texts", "sha": COMMIT, "siblings": [{"rfilename": x} for x in FILES]}
        return json.dumps(found).encode(), {"Content-Type": "application/json"}

    def log_message(self, *_):
        pass


PROGRAM = """
import sys
from msa_dist.data import load_corpus, load_tokenizer
from msa_dist.recipe.keys import DataRecipe
for name in sys.argv[1:]:
    try:
        print(load_corpus(DataRecipe(path=name), load_tokenizer("bytes"), 259).lengths.tolist())
    except ValueError as error:
        print(str(error).replace("\\n", " "))
"""


@pytest.mark.slow
def test_a_dataset_by_name_and_again_without_the_hub(tmp_path, monkeypatch):
    def lengths(*names):
        """A process of its own, since the clients read their settings when they are imported."""
        environment = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", PROGRAM, *names]
        return subprocess.check_output(command, env=environment, text=True, cwd=tmp_path).splitlines()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        names = [
            "owner/texts",
            "owner/texts::test",
            "owner/texts:code",
            "owner/texts:code:test",
            "owner/other",
        ]
        *found, no_split, no_dataset = lengths(*names)
        hub.shutdown()
    assert found == ["[4, 4, 6]", "[9]", "[9]"]
    assert "has no split test, only train" in no_split
    assert "owner/other: no such file or folder, nor a dataset" in no_dataset
    monkeypatch.setattr("msa_dist.data.files._download", lambda *_: pytest.fail("it asked the hub again"))
    again = DataRecipe(path="owner/texts", cache_dir=str(tmp_path / "datasets"))
    assert load_corpus(again, load_tokenizer("bytes"), 259).lengths.tolist() == [4, 4, 6]
