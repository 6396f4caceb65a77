"""What a release stored opens in every later one. Add a folder for each new format, and change no old one."""

import lzma
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import msa_dist
from msa_dist.checkpoints import checkpoint
from msa_dist.cli import main
from msa_dist.nn import config
from tests.ranks import run_ranks
from tests.train.runs import assert_same_metrics, read_metrics, run_each

STORED = sorted(Path(__file__).with_name("stored").iterdir())
every_format = pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)


def assert_stored_logits(export, stored):
    expected = safetensors.torch.load_file(stored / "logits.safetensors")
    logits = msa_dist.from_pretrained(export)(input_ids=expected["input_ids"]).logits
    torch.testing.assert_close(logits[:, -8:], expected["last_logits"], rtol=1e-5, atol=1e-5)


def test_the_present_formats_are_stored():
    names = {folder.name for folder in STORED}
    assert {f"v{checkpoint.FORMAT_VERSION}", f"v{config.FORMAT_VERSION}"} <= names


@every_format
def test_an_export_loads(stored):
    assert_stored_logits(stored / "export", stored)


def test_a_published_export_loads():
    stored = STORED[1] / "published"
    assert_stored_logits(stored / "export", stored)


@every_format
def test_a_checkpoint_exports(stored, tmp_path):
    main(["export", str(stored / "run"), str(tmp_path / "export")])
    assert_stored_logits(tmp_path / "export", stored)


@every_format
def test_a_checkpoint_resumes(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    paths = [f"--output_dir={run}", f"--data.path={stored / 'data.jsonl'}", f"--data.cache_dir={tmp_path}"]
    run_ranks(2, run_each, [[f"--config={stored / 'recipe.yaml'}", *paths]])
    before, after = read_metrics(stored / "run"), read_metrics(run)
    # The lines hold times, so those of the steps that ran again differ.
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, True, False, False]
    assert_same_metrics(run, before, rtol=1e-4)


def test_a_run_from_format_1_goes_on_as_it_began(tmp_path):
    """Also after it has saved in a later format. It leaves out the file that a new run would read."""
    stored, data = STORED[0], tmp_path / "data"
    run = shutil.copytree(stored / "run", tmp_path / "run")
    data.mkdir()
    shutil.copy(stored / "data.jsonl", data)
    (data / "more.jsonl.xz").write_bytes(lzma.compress((stored / "data.jsonl").read_bytes()))
    common = [f"--config={stored / 'recipe.yaml'}", f"--output_dir={run}", f"--data.cache_dir={tmp_path}"]
    run_ranks(1, run_each, [[*common, f"--data.path={data}", f"--train.steps={steps}"] for steps in (3, 4)])
    assert_same_metrics(run, read_metrics(stored / "run"), rtol=1e-4)
    assert checkpoint.newest_checkpoint(run).state["format_version"] == checkpoint.FORMAT_VERSION
