"""What a release stored opens in every later one. Add a folder for each new format, and change no old one."""

import contextlib
import itertools
import json
import logging
import lzma
import math
import os
import shutil
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import msa_dist
from msa_dist.checkpoints import checkpoint, migrate
from msa_dist.cli import main
from msa_dist.data import cache, cutting
from msa_dist.data.encoder import Encoder
from msa_dist.data.packing import read_batch
from msa_dist.engines import engine
from msa_dist.engines.clipping import SeparateClipping
from msa_dist.errors import UserError
from msa_dist.nn import config
from msa_dist.plan import defaults
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.plan.settling import CONFIGS
from tests.ranks import run_ranks
from tests.train.runs import NORMS, assert_same_metrics, read_metrics, run_each

STORED = sorted(Path(__file__).with_name("stored").glob("v*"))
every_format = pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)

# Runs of `stored/mid_pass/recipe.yaml`, named by their formats. Each was made by the code of that format,
# which also wrote `samples.json`: every sequence's pieces and a checksum of its tokens, from step 1 on.
MIXED = ["--warmup.seq_len=12", "--data.path=null"]
MIXED += ['--data.sources=[{"path": "data", "weight": 3}, {"path": "other.jsonl"}]']
MID_PASS = {
    "1": ["--data.packing=whole"],
    # Format 1 gave its texts a second BOS token, and took a RoPE that is now refused.
    "1-mended": ["--model.tokenizer=tokenizer", '--model.rope={"rope_type": "yarn", "factor": 2.0}'],
    "2": [],
    "2-then-3": [],
    "3": MIXED,
    "4": MIXED,
}


def assert_stored_logits(export, stored):
    expected = safetensors.torch.load_file(stored / "logits.safetensors")
    logits = msa_dist.from_pretrained(export)(input_ids=expected["input_ids"]).logits
    torch.testing.assert_close(logits[:, -8:], expected["last_logits"], rtol=1e-5, atol=1e-5)


@every_format
def test_a_run_gets_no_newer_defaults_when_it_resumes(stored):
    recipe = parse_recipe([f"--model.path={CONFIGS / 'qwen3-8b'}", "--stages=[{steps: 1, seq_len: 1048576}]"])
    old = migrate.upgraded(checkpoint.Checkpoint(next(stored.rglob("state.json")).parent))
    defaults.keep_choices(recipe, old.state["recipe"])
    defaults.choose_extension(recipe)
    assert (recipe.data.facts, recipe.data.quotes) == (0, 0)
    assert (recipe.model.index_dim, recipe.model.local_blocks) == (None, None)


def test_the_present_formats_are_stored():
    assert f"v{checkpoint.FORMAT_VERSION}" in {folder.name for folder in STORED}
    newest = json.loads((STORED[3] / "export-2/config.json").read_text())
    assert newest["msa"]["format_version"] == config.FORMAT_VERSION


@every_format
def test_an_export_loads(stored):
    assert_stored_logits(stored / "export", stored)


def test_an_export_of_format_2_loads():
    assert_stored_logits(STORED[3] / "export-2", STORED[3])


def test_a_published_export_loads():
    stored = STORED[1] / "published"
    assert_stored_logits(stored / "export", stored)


@every_format
def test_a_checkpoint_exports(stored, tmp_path):
    main(["export", str(stored / "run"), str(tmp_path / "export")])
    assert_stored_logits(tmp_path / "export", stored)
    written, newest = (
        json.loads((folder / "config.json").read_text())
        for folder in (tmp_path / "export", STORED[3] / "export-2")
    )
    assert written["msa"]["format_version"] == config.FORMAT_VERSION
    assert written["attn_implementation"] == newest["attn_implementation"]


class OneNorm(SeparateClipping):
    """As the runs of formats 1 to 3 clipped."""

    def _measure(self, optimizer):
        return [math.hypot(*super()._measure(optimizer))] * 2

    def finish_step(self):
        return dict.fromkeys(NORMS, super().finish_step()["backbone_grad_norm"])


def cut_anywhere(ranges, seq_len, corpus):
    """As those runs cut a long record with masked labels."""
    edges = ranges.edges()
    places = np.concatenate(
        [[0], *(np.arange(start, stop, seq_len) for start, stop in itertools.pairwise(edges))]
    )
    return ranges.cut_at(places)[0], ranges.picked(slice(0))


def run_on_the_same_samples(command_lines):
    """In data this small, the old order of a pass is today's, so the stored place can stay as it is."""
    with mock.patch.object(migrate, "_carried_over", lambda recipe, source, periods, was: periods[-1]):
        with (
            mock.patch.object(engine, "SeparateClipping", OneNorm),
            mock.patch.object(cutting, "_trainable", cut_anywhere),
        ):
            run_each(command_lines[:3])
        run_each(command_lines[3:])


def test_every_format_resumes_with_its_weights_optimizer_state_and_step(tmp_path):
    runs = {stored: shutil.copytree(stored / "run", tmp_path / stored.name) for stored in STORED}
    command_lines = [
        [
            f"--config={x}/recipe.yaml",
            f"--data.path={x}/data.jsonl",
            f"--data.cache_dir={tmp_path}",
            f"--output_dir={run}",
        ]
        for x, run in runs.items()
    ]
    run_ranks(2, run_on_the_same_samples, command_lines)
    for stored, run in runs.items():
        before, after = read_metrics(stored / "run"), read_metrics(run)
        # The lines hold times, so those of the steps that ran again differ.
        assert [old == new for old, new in zip(before, after, strict=True)] == [True, True, False, False]
        assert_same_metrics(run, before, rtol=1e-4)


@pytest.fixture
def mid_pass(tmp_path, monkeypatch):
    """A copy of those runs as the working directory, with the data older than the checkpoints."""
    folder = shutil.copytree(STORED[0].with_name("mid_pass"), tmp_path / "copy")
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9 + (path.name == "state.json")))
    monkeypatch.chdir(folder)
    return folder


def arguments(name, *more):
    return [
        "--config=recipe.yaml",
        f"--output_dir={name}",
        "--data.cache_dir=../cache",
        *MID_PASS[name],
        *more,
    ]


def resumed(name, *more):
    """The run's data at its checkpoint, and its stored samples before and after that."""
    trainer = Trainer(parse_recipe(arguments(name, *more)))
    trainer.data.go_to(trainer.folder.checkpoint)
    samples = json.loads(Path(name, "samples.json").read_text())
    done = trainer.folder.checkpoint.progress.step * trainer.recipe.train.batch_size
    return trainer, samples[:done], samples[done:]


def rest_of_the_pass(stream):
    pieces = []
    while stream.position < stream.corpus.tokens:
        pieces += stream.take(stream.position, 1, 16)[0][0]
    return pieces


def tokens_by_document(pieces, count):
    documents, starts, stops = np.array(pieces).T
    return np.bincount(documents, stops - starts, count)


@pytest.mark.parametrize("name", ["3", "4"])
def test_a_run_goes_on_with_the_samples_that_it_would_have_had(mid_pass, name):
    trainer, _, expected = resumed(name)
    drawn = [x for _ in range(2) for x in trainer.data.take(trainer.phases[-1])]
    checksums = [zlib.crc32(read_batch([x])["input_ids"].numpy().tobytes()) for x in drawn]
    assert [[list(map(list, x.pieces)), crc] for x, crc in zip(drawn, checksums, strict=True)] == expected


@pytest.mark.parametrize("name", ["1", "2", "2-then-3"])
def test_an_older_run_gets_every_other_token_of_its_pass_once(mid_pass, caplog, name):
    with caplog.at_level(logging.INFO, "msa_dist"):
        trainer, before, _ = resumed(name)
    left = rest_of_the_pass(trainer.stream)
    pieces = [*(piece for sample, _ in before for piece in sample), *left]
    tokens = sorted((document, token) for document, start, stop in pieces for token in range(start, stop))
    lengths = trainer.stream.corpus.lengths
    assert tokens == [(document, token) for document, n in enumerate(lengths) for token in range(n)]
    assert f"pass 1 goes on with the {len({x.document for x in left})} of 300 documents" in caplog.text


def assert_same_documents_are_left(before, old_lengths, stream):
    """Finished documents do not return, untouched ones come whole, and of the others what was left."""
    done = tokens_by_document([piece for sample, _ in before for piece in sample], len(old_lengths))
    left, lengths = tokens_by_document(rest_of_the_pass(stream), len(old_lengths)), stream.corpus.lengths
    assert 0 < (done == old_lengths).sum() < (done > 0).sum() < len(lengths)
    assert not left[done == old_lengths].any()
    assert (left == lengths)[done == 0].all()
    assert abs(left - (1 - done / old_lengths) * lengths).max() < 2


def test_a_run_whose_tokens_were_mended_keeps_its_place(mid_pass, caplog):
    trainer, before, _ = resumed("1-mended")
    assert "reads the files of data into other tokens" in caplog.text
    assert_same_documents_are_left(before, trainer.stream.corpus.lengths + 1, trainer.stream)


def test_such_a_run_keeps_its_rope_and_its_place_through_later_saves(mid_pass):
    with pytest.raises(UserError, match="scaled already"):
        Trainer(parse_recipe(arguments("1-mended", "--output_dir=new")))
    rope = json.loads(Path("1-mended/checkpoints/step-00000002/config.json").read_text())["rope_parameters"]
    main(["export", "1-mended", "before"])
    shutil.copytree("1-mended", "unbroken")
    changes = ["--output_dir=unbroken", "--train.steps=3", "--train.steps=4"]
    run_ranks(1, run_in, mid_pass, [arguments("1-mended", "--train.batch_size=2", x) for x in changes])
    assert read_metrics(Path("1-mended"), "loss") == read_metrics(Path("unbroken"), "loss")
    assert checkpoint.newest_checkpoint(Path("1-mended")).state["format_version"] == checkpoint.FORMAT_VERSION
    main(["export", "1-mended", "after"])
    assert [msa_dist.from_pretrained(x).config.rope_parameters for x in ("before", "after")] == [rope, rope]
    assert rope["rope_type"] == "yarn"


def run_in(folder, command_lines):
    with contextlib.chdir(folder):
        run_each(command_lines)


@pytest.fixture
def mend_the_reader(monkeypatch):
    """As a later version might: every text loses its first token."""

    def mend(encode=Encoder.encode):
        monkeypatch.setattr(cache, "READER_VERSION", cache.READER_VERSION + 1)
        monkeypatch.setattr(Encoder, "encode", lambda *args: [ids[1:] for ids in encode(*args)])

    return mend


@pytest.mark.parametrize("name", ["3", "4"])
def test_a_later_reader_keeps_the_place_too(mid_pass, mend_the_reader, name):
    old = resumed(name)[0].stream
    left = tokens_by_document(rest_of_the_pass(old), len(old.corpus))
    before = [([(n, 0, done)], None) for n, done in enumerate((old.corpus.lengths - left).astype(int))]
    mend_the_reader()
    assert_same_documents_are_left(before, old.corpus.lengths, resumed(name)[0].stream)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("1", "data/c.jsonl.xz", lzma.compress(b'{"text": "a"}\n' * 20)),
        ("2", "data/c.jsonl", b'{"text": null, "prompt": "a", "completion": "b"}\n' * 20),
    ],
    ids=["compressed file", "completions"],
)
def test_what_an_older_reader_passed_over_joins_the_run_with_a_warning(mid_pass, caplog, name, file, content):
    Path(file).write_bytes(content)
    for path in ("data", file):
        os.utime(path, (1e9, 1e9))
    trainer, before, _ = resumed(name)
    done = sum(stop - start for sample, _ in before for _, start, stop in sample)
    assert len(trainer.stream.corpus) == 320
    assert "had 300 documents, so only the share of the pass carries over" in caplog.text
    assert done < trainer.stream.position < 1.1 * done


@pytest.mark.parametrize(
    ("name", "change", "mended"),
    [
        ("1", "edit", False),
        ("1-mended", "removal", False),
        ("1-mended", "setting", False),
        ("2", "hidden edit", False),
        ("3", "hidden edit", False),
        ("3", "edit", True),
        ("4", "hidden edit", True),
        ("4", "setting", True),
    ],
)
def test_changed_data_is_still_refused(mid_pass, mend_the_reader, name, change, mended):
    file = Path("data/b.jsonl")
    if mended:
        mend_the_reader()
    if change == "removal":
        file.unlink()
    elif change != "setting":
        file.write_text(file.read_text().replace(" a b", " a", 1))
    if change == "hidden edit":
        os.utime(file, (1e9, 1e9))
    with pytest.raises(UserError, match=r"another run \(the training data was 300 documents"):
        resumed(name, *["--data.min_tokens=10"] * (change == "setting"))


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_format_1_checkpoint_that_deepspeed_scrambled_is_refused(tmp_path, in_a_file):
    (file,) = shutil.copytree(STORED[0] / "run", tmp_path / "run").glob("checkpoints/*2/state.json")
    state, config = json.loads(file.read_text()), {"zero_optimization": {"round_robin_gradients": True}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    state["recipe"]["parallel"] |= {
        "zero_stage": 2,
        "deepspeed": str(tmp_path / "ds.json") if in_a_file else config,
    }
    file.write_text(json.dumps(state))
    with pytest.raises(SystemExit, match="round_robin_gradients, which scrambled its weights"):
        main(["export", str(file.parent), str(tmp_path / "export")])


def test_an_export_that_is_killed_leaves_no_folder_and_the_next_cleans_up(tmp_path):
    def export():
        main(["export", str(STORED[-1] / "run"), str(tmp_path / "export")])

    if not (child := os.fork()):
        with mock.patch("msa_dist.checkpoints.export._write_shards", side_effect=lambda *_: os._exit(9)):
            export()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    export()
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
    assert_stored_logits(tmp_path / "export", STORED[-1])
