"""Saves: what each rank writes and reads, and what happens when the storage fails."""

import contextlib
import errno
import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from msa_dist.checkpoints import saver, tensor_file
from msa_dist.checkpoints.checkpoint import Checkpoint, complete_checkpoints, newest_checkpoint
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, options, outcome_of, read_metrics, run_each

SHALLOW = ARCHITECTURE | {"num_hidden_layers": 1}
LORA = {"model.path": None, "model.config": SHALLOW, "model.index_share": "F", "model.lora.rank": 2}
LORA |= {"train.optimizer": "adamw", "train.lr": 0.01, "train.indexer_lr": 0.01}
LORA |= {"checkpoint.every": 1, "train.batch_size": 1, "train.steps": 2, "parallel.zero_stage": 3}


@pytest.fixture(scope="module")
def saved(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run_ranks(2, run_each, [options(inputs, folder, LORA | {"train.steps": steps}) for steps in (1, 2)])
    return folder


def names_in(output_dir):
    return sorted(folder.name for folder in (output_dir / "checkpoints").iterdir())


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def read_everything(folder):
    checkpoint = Checkpoint(folder)
    return [checkpoint.read(*key.split("/")) for key in checkpoint.shapes]


def test_ranges_of_a_tensor_file_are_those_that_safetensors_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "BLOCK", 64)
    rng = random.Random(0)
    tensors = {
        str(dtype): (100 * torch.randn(rng.randrange(1, 40), 7)).to(dtype)
        for dtype in (torch.bfloat16, torch.float32, torch.bool, torch.int64)
    }
    entries = [tensor_file.Entry(key, x.dtype, x.shape, x.clone) for key, x in tensors.items()]
    seal = tensor_file.write_tensors(tmp_path / "file", entries)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    file = tensor_file.TensorFile(tmp_path / "file", seal)
    for key, whole in list(tensors.items()) * 20:
        start, stop = sorted(rng.sample(range(whole.numel() + 1), 2))
        file.read_into(found := whole.new_empty(stop - start), key, start)
        assert torch.equal(found, whole.flatten()[start:stop])


@pytest.mark.slow
def test_a_flipped_byte_in_any_file_is_found(saved, tmp_path):
    folder, rng = shutil.copytree(complete_checkpoints(saved)[-1], tmp_path / "copy"), random.Random(0)
    files = sorted(folder.iterdir())
    assert len(files) >= 9
    for file in files:
        size = file.stat().st_size
        for place in (*range(0, 48, 3), size - 1, *rng.sample(range(size), 15)):
            flip(file, place)
            with pytest.raises(UserError, match=r"is damaged|upgrade msa-dist"):
                read_everything(folder)
            flip(file, place)
        for spoiled in (lambda path: path.write_bytes(path.read_bytes() + b" "), Path.unlink):
            whole = file.read_bytes()
            spoiled(file)
            with pytest.raises(UserError, match="is damaged"):
                read_everything(folder)
            file.write_bytes(whole)
    assert read_everything(folder)


def test_a_newer_format_is_named(saved, tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(newest_checkpoint(saved).state | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade msa-dist"):
        Checkpoint(tmp_path)


def outcomes(runs):
    return list(map(outcome_of, runs))


def test_damage_stops_all_ranks_and_prunes_nothing(inputs, saved, tmp_path):
    runs = []
    for name in ("rank-00001.safetensors", "frozen-00000.safetensors"):
        copy = shutil.copytree(saved, tmp_path / name)
        flip(copy / "checkpoints/step-00000002" / name, -5)
        runs.append(options(inputs, copy, LORA | {"train.steps": 4}))
    for of_rank in run_ranks(2, outcomes, runs):
        assert all("step-00000002 is damaged" in message for message in of_rank), of_rank
    for copy in tmp_path.iterdir():
        assert names_in(copy) == ["step-00000001", "step-00000002"]
        assert read_metrics(copy, "step") == [1, 2]


def test_frozen_weights_are_written_once_also_over_two_launches(saved):
    first, second = complete_checkpoints(saved)
    for rank in range(2):
        name = f"frozen-{rank:05d}.safetensors"
        assert (first / name).samefile(second / name)
        assert any("embed_tokens" in key for key in safetensors.torch.load_file(second / name))
        changing = safetensors.torch.load_file(second / f"rank-{rank:05d}.safetensors")
        assert all("lora_" in key or "indexer" in key for key in changing)


def test_files_get_the_permissions_of_any_new_file(saved, tmp_path):
    (tmp_path / "plain").touch()
    modes = {path.stat().st_mode for path in complete_checkpoints(saved)[-1].iterdir()}
    assert modes == {(tmp_path / "plain").stat().st_mode}


def bytes_read():
    """By this process, as the kernel counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


def traffic_of_a_resume_and_a_save(warm_up, resumed):
    run_each(warm_up)  # which also imports all that a run needs
    before, written = bytes_read(), []
    sys.addaudithook(
        lambda event, x: event == "open" and "x" in (x[1] or "") and written.append(Path(x[0]).name)
    )
    with mock.patch.object(tensor_file.TensorFile, "verify"):  # which reads what this rank has written
        run_each([resumed])
    return bytes_read() - before, [name for name in written if name.endswith(".safetensors")]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's counters")
def test_each_of_four_ranks_writes_and_reads_its_own_share(inputs, tmp_path):
    wide = SHALLOW | {"hidden_size": 512, "intermediate_size": 2048, "initializer_range": 0.02}
    changes = LORA | {"model.config": wide, "model.lora.rank": 0, "parallel.deepspeed": None}
    first, second = (options(inputs, tmp_path, changes | {"train.steps": steps}) for steps in (1, 2))
    moved = run_ranks(4, traffic_of_a_resume_and_a_save, [first], second)
    sizes = {file.name: file.stat().st_size for file in complete_checkpoints(tmp_path)[-1].iterdir()}
    shares = torch.tensor([(read, sum(map(sizes.get, written))) for read, written in moved]) / sum(
        sizes.values()
    )
    print("read and written by each rank:", shares.tolist())
    assert ((shares > 0.24) & (shares <= 0.3)).all(), shares


def run_with_a_slow_disk_and_no_links(arguments):
    """The first save writes nothing until both ranks have taken the next step, and are both writing."""
    stepped, steps, write, step = threading.Event(), [], saver.write_tensors, Engine.step
    store = dist.distributed_c10d._get_default_store()

    def counted(*args, **kwargs):
        steps.append(step(*args, **kwargs))
        if len(steps) == 2:
            stepped.set()
        return steps[-1]

    def held_up(*args):
        store.set(f"writing{dist.get_rank()}", "")
        assert stepped.wait(60)
        store.wait(["writing0", "writing1"])
        return write(*args)

    no_links = mock.patch("os.link", side_effect=OSError(errno.EPERM, "no links here"))
    with (
        no_links,
        mock.patch.object(saver, "write_tensors", held_up),
        mock.patch.object(Engine, "step", counted),
    ):
        run_each([arguments])


def test_ranks_write_side_by_side_while_training_goes_on_and_need_no_hard_links(inputs, saved, tmp_path):
    run_ranks(2, run_with_a_slow_disk_and_no_links, options(inputs, tmp_path, LORA))
    assert (complete_checkpoints(tmp_path)[-1] / "frozen-00000.safetensors").stat().st_nlink == 1
    # The cure for a damaged file of frozen weights relies on this.
    frozen = "checkpoints/step-00000001/frozen-00001.safetensors"
    assert (tmp_path / frozen).read_bytes() == (saved / frozen).read_bytes()
    for slow, usual in zip(*map(complete_checkpoints, (tmp_path, saved)), strict=True):
        torch.testing.assert_close(read_everything(slow), read_everything(usual), rtol=0, atol=0)


def fail_for_lack_of_space(path, entries):
    path.write_bytes(b"half")
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def lose_a_byte(path, entries):
    seal = tensor_file.write_tensors(path, entries)
    flip(path, -1)
    return seal


def write_elsewhere(self, scratch, *others, write=saver.Saver._write_own_files):
    return write(self, scratch.parents[1] / "on-this-node", *others)


FAULTS = {
    "No space left on device: free some space": (saver, "write_tensors", fail_for_lack_of_space),
    "the storage did not return what was written": (saver, "write_tensors", lose_a_byte),
    "storage that all nodes share": (saver.Saver, "_write_own_files", write_elsewhere),
    "MemoryError": (saver, "write_tensors", mock.Mock(side_effect=MemoryError)),
}


def outcomes_with_faults_on_rank_1(runs):
    results = {}
    for message, arguments in runs.items():
        with mock.patch.object(*FAULTS[message]) if dist.get_rank() else contextlib.nullcontext():
            results[message] = outcome_of(arguments)
    return results


@pytest.mark.slow
def test_a_failed_save_is_a_message_and_prunes_nothing(inputs, saved, tmp_path):
    folders = {message: shutil.copytree(saved, tmp_path / str(n)) for n, message in enumerate(FAULTS)}
    changes = LORA | {"train.steps": 4, "checkpoint.keep": 1}
    runs = {message: options(inputs, folder, changes) for message, folder in folders.items()}
    for of_rank in run_ranks(2, outcomes_with_faults_on_rank_1, runs):
        for message, folder in folders.items():
            assert "step 3 was not saved" in of_rank[message]
            assert message in of_rank[message]
            assert names_in(folder) == ["step-00000001", "step-00000002"]


def run_without_the_right_to_prune(arguments, rename=Path.rename):
    def refuse(folder, target):
        if "pruned" in target.name:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return rename(folder, target)

    with mock.patch.object(Path, "rename", refuse):
        run_each([arguments])


def test_a_checkpoint_that_cannot_be_pruned_fails_no_save(inputs, tmp_path):
    run_ranks(1, run_without_the_right_to_prune, options(inputs, tmp_path, LORA | {"checkpoint.keep": 1}))
    assert names_in(tmp_path) == ["step-00000001", "step-00000002"]


def scratch_names(runs):
    """NFS may resolve a name that it has seen to the folder that had it then."""
    names, write = [], saver.write_tensors
    with mock.patch.object(saver, "write_tensors", lambda path, x: names.append(path) or write(path, x)):
        for arguments, output_dir in runs:
            run_each([arguments])
            dist.barrier()
            shutil.rmtree(output_dir / "checkpoints", ignore_errors=True)
    return [str(path) for path in names]


def test_no_save_uses_a_name_twice_even_for_the_same_step(inputs, tmp_path):
    [names] = run_ranks(1, scratch_names, [(options(inputs, tmp_path, LORA), tmp_path)] * 2)
    assert len(set(names)) == len(names) >= 4
