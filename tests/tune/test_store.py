import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from msa_dist.kernels.tile_store import Tiles, TileStore, UnusableTiles
from msa_dist.kernels.triton import tuning

FORWARD, SELECT = "forward block_size=128 dim=64", "select block_size=128 dim=64"
TILES = Tiles(256, 128, 8, 4)


def test_tests_do_not_read_the_developers_tiles():
    program = "import os; print(os.environ['MSA_DIST_TILES'])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "/dev/null"
    assert tuning.store().tiles == {}


def test_stored_tiles_replace_only_those_of_their_sizes(own_tiles):
    other_size = tuning.forward.__wrapped__(128, 128)
    own_tiles.add({FORWARD: TILES})
    own_tiles.add({SELECT: TILES})
    assert tuning.forward(128, 64) == tuning.forward(dim=64, block_size=128) == TILES
    assert tuning.forward(128, 128) == other_size
    assert tuning.select(128, 64, 1024) == TILES
    assert tuning.select(128, 64, 128) == TILES._replace(rows=128)
    assert [path.name for path in own_tiles.path.parent.iterdir()] == [own_tiles.path.name]


def test_a_process_reads_the_file_once(own_tiles):
    own_tiles.add({FORWARD: TILES})
    assert tuning.forward(128, 64) == TILES
    own_tiles.path.write_text("damaged")
    assert tuning.forward(128, 64) == TILES


def test_another_gpu_triton_or_kernel_has_no_tiles(own_tiles, monkeypatch):
    TileStore("NVIDIA B200", "3.6.0").add({FORWARD: TILES})
    assert TileStore("NVIDIA B200", "3.6.0").tiles == {FORWARD: TILES}
    assert TileStore("NVIDIA A100-SXM4-80GB", "3.6.0").tiles == TileStore("NVIDIA B200", "3.7.0").tiles == {}
    read = Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda path, **how: read(path, **how) + "#" * (path.stem == "merge")
    )
    assert TileStore("NVIDIA B200", "3.6.0").tiles == {}


def test_the_folder_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MSA_DIST_TILES", "~/shared")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert TileStore("GPU", "3").path.parent == tmp_path / "shared"
    monkeypatch.delenv("MSA_DIST_TILES")
    assert TileStore("GPU", "3").path.parent == tmp_path / "xdg/msa-dist/tiles"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert TileStore("GPU", "3").path.parent == tmp_path / ".cache/msa-dist/tiles"


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda text: text.replace('"warps": 8', '"warps": 4'), "edited"),
        (lambda text: text.replace('"warps": 8', '"warps": 8.0'), "edited"),
        (lambda text: text.replace("dim=64", "dim=32"), "edited"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "edited"),
        (lambda text: text.replace('"warps"', '"num_warps"'), "damaged"),
        (lambda text: text[:-20], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
    ],
)
def test_a_changed_file_is_refused_and_left_alone(own_tiles, edit, fault):
    own_tiles.add({FORWARD: TILES})
    own_tiles.path.write_text(edited := edit(own_tiles.path.read_text()))
    for use in (lambda: tuning.merge(16, 128), lambda: own_tiles.add({SELECT: TILES})):
        with pytest.raises(UnusableTiles, match=f"{own_tiles.path} .*{fault}.*Delete it"):
            use()
    assert own_tiles.path.read_text() == edited


def test_a_file_copied_from_another_gpu_is_refused(own_tiles):
    (other := TileStore("NVIDIA B200", "3.6.0")).add({FORWARD: TILES})
    other.path.rename(own_tiles.path)
    with pytest.raises(UnusableTiles, match="renamed"):
        own_tiles.read()


def test_an_editors_layout_changes_nothing(own_tiles):
    own_tiles.add({FORWARD: TILES})
    text = json.dumps(json.loads(own_tiles.path.read_text()), indent="\t", sort_keys=True)
    own_tiles.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert own_tiles.read() == {FORWARD: TILES}


def test_readers_never_see_half_a_file(own_tiles):
    def write_and_read(stages):
        own_tiles.add({FORWARD: TILES._replace(stages=stages)})
        return own_tiles.read()[FORWARD].stages

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_and_read, range(60))) <= set(range(60))
