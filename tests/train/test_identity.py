"""A resume takes the same run wherever its files are, and refuses any other. One job owns a folder."""

import json
import multiprocessing
import os
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
import transformers

from msa_dist.cluster import claim
from msa_dist.engines.engine import Engine
from tests.ranks import run_ranks
from tests.train.runs import options, outcome_of, read_metrics

BRIEF = {"train.batch_size": 1, "train.steps": 2}
MEASURED = {"eval.every": 1, "eval.fraction": 0.2, "eval.sequences": 1}


def write_variants(inputs, folder):
    def saved(name, change=lambda model: None, **how):
        model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
        with torch.no_grad():
            change(model)
        model.save_pretrained(folder / name, **how)
        return {"model.path": folder / name}

    def edited(name, change):
        records = [json.loads(line) for line in (inputs / "data.jsonl").read_text().splitlines()]
        change(records[7])
        (folder / name).write_text("\n".join(map(json.dumps, records)))
        return {"data.path": folder / name}

    lines = (inputs / "data.jsonl").read_text().splitlines(keepends=True)
    (folder / "parts").mkdir()
    for number, part in enumerate((lines[:9], lines[9:])):
        (folder / f"parts/{number}.jsonl").write_text("".join(part))
    transformers.ByT5Tokenizer(extra_ids=2).save_pretrained(folder / "tokenizer")
    theta = {"rope_type": "default", "rope_theta": 5e4}
    refused = [
        ("seed was 0, now 1", {"seed": 1}),
        ("model.topk was 2", {"model.topk": 3}),
        ("model.lora was None", {"model.lora.rank": 2}),
        ("training data was 40 documents", {"data.min_tokens": 6}),
        (
            "num_hidden_layers was 3, now 2",
            {"model.config": {"num_hidden_layers": 2}, "model.index_share": "F"},
        ),
        (
            "rope_parameters was",
            saved("theta", lambda model: setattr(model.config, "rope_parameters", theta)),
        ),
        ("rms_norm_eps was", saved("eps", lambda model: setattr(model.config, "rms_norm_eps", 1e-3))),
        ("model.path's weights was", saved("one", lambda model: model.model.norm.weight[5].add_(1e-3))),
        ("content of the training data", edited("ids.jsonl", lambda x: x["input_ids"].reverse())),
        ("content of the training data", edited("labels.jsonl", lambda x: x["labels"].__setitem__(-1, -100))),
        ("the tokenizer's vocabulary", {"model.tokenizer": folder / "tokenizer"}),
        ("eval.every would now hold out", MEASURED),
    ]
    harmless = saved("elsewhere", max_shard_size="20KB") | {"model.config": {"num_hidden_layers": 3}}
    harmless |= {"data.path": folder / "parts", "data.cache_dir": folder / "cache", "model.index_dim": 16}
    harmless |= {
        "eval.every": 1,
        "eval.path": folder / "ids.jsonl",
        "eval.sequences": 1,
        "model.lora.alpha": 3,
    }
    return refused, harmless


def resume_copies(inputs, folder, first, variants):
    """The outcome of each variant, resumed after the first step of the run with the `first` settings."""
    unbroken, later = folder / "unbroken", shutil.ignore_patterns("step-00000002")
    assert outcome_of(options(inputs, unbroken, BRIEF | first | {"checkpoint.every": 1})) == "finished"
    copies = [shutil.copytree(unbroken, folder / f"copy{n}", ignore=later) for n in range(len(variants))]
    return [
        outcome_of(options(inputs, x, BRIEF | changes)) for x, changes in zip(copies, variants, strict=True)
    ]


def test_only_content_decides(inputs, tmp_path):
    refused, harmless = write_variants(inputs, tmp_path)
    [found] = run_ranks(1, resume_copies, inputs, tmp_path, {}, [harmless, *(x for _, x in refused)])
    assert found[0] == "finished"
    assert read_metrics(tmp_path / "copy0", "loss") == read_metrics(tmp_path / "unbroken", "loss")
    assert read_metrics(tmp_path / "copy0")[1]["eval_loss"] > 0  # so this line is the resumed run's
    for (expected, _), message in zip(refused, found[1:], strict=True):
        assert expected in message


def test_held_out_documents_stay_out_when_they_are_no_longer_measured(inputs, tmp_path):
    variants = [{}, MEASURED | {"eval.fraction": 0.3}]
    [(unmeasured, other_share)] = run_ranks(1, resume_copies, inputs, tmp_path, MEASURED, variants)
    assert unmeasured == "finished"
    assert read_metrics(tmp_path / "copy0", "loss") == read_metrics(tmp_path / "unbroken", "loss")
    assert "eval_loss" not in read_metrics(tmp_path / "copy0")[1]
    assert "eval.fraction 0.2" in other_share


def change_the_base_in_place(inputs, folder):
    base = shutil.copytree(inputs / "model", folder / "model") / "model.safetensors"
    changes = BRIEF | {"model.path": base.parent}
    first = outcome_of(options(inputs, folder / "run", changes | {"train.steps": 1}))
    before = base.stat()
    base.write_bytes(base.read_bytes()[:-4] + bytes(4))
    os.utime(base, ns=(before.st_atime_ns, before.st_mtime_ns))
    return first, outcome_of(options(inputs, folder / "run", changes))


def test_a_base_that_changed_in_place_is_refused(inputs, tmp_path):
    [(first, second)] = run_ranks(1, change_the_base_in_place, inputs, tmp_path)
    assert first == "finished"
    assert "model.path's weights was" in second


def hold(folder, machine, taken):
    with mock.patch.object(claim, "_machine", lambda own=claim._machine: machine or own()):
        claim.HEARTBEAT_S = 0.05
        assert claim.Claim(folder).attempt()
        taken.set()
        time.sleep(600)


@pytest.fixture
def holder(tmp_path):
    """Starts a process that holds the claim on the run in `tmp_path`."""
    context, started = multiprocessing.get_context("fork"), []

    def start(machine=None):
        taken = context.Event()
        started.append(context.Process(target=hold, args=(tmp_path / ".claims", machine, taken)))
        started[-1].start()
        assert taken.wait(60)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def outcome_with_short_patience(arguments):
    claim.SILENCE_S = 2
    return outcome_of(arguments)


@pytest.mark.parametrize("machine", [None, ["node7", "boot", "pids"]], ids=["same machine", "another"])
def test_a_second_job_is_refused_until_the_first_is_dead(inputs, tmp_path, holder, machine):
    first = holder(machine)
    for message in run_ranks(2, outcome_with_short_patience, options(inputs, tmp_path, BRIEF)):
        assert f"in use by another job (process {first.pid} on " in message
    assert [path.name for path in tmp_path.iterdir()] == [".claims"]
    first.kill()
    assert run_ranks(1, outcome_with_short_patience, options(inputs, tmp_path, BRIEF)) == ["finished"]


def test_a_stopped_process_keeps_its_claim_and_a_copy_of_its_folder_has_none(tmp_path, holder):
    os.kill(holder().pid, signal.SIGSTOP)
    assert not claim.Claim(tmp_path / ".claims").attempt()
    on_the_copy = claim.Claim(shutil.copytree(tmp_path / ".claims", tmp_path / "copy"))
    assert on_the_copy.attempt()
    on_the_copy.release()


def contend(folder, start, winners):
    start.wait()
    winners.put(claim.Claim(folder).attempt())
    time.sleep(600)


def test_one_of_many_takes_over_from_a_dead_holder(tmp_path, holder):
    dead, context = holder(), multiprocessing.get_context("fork")
    dead.kill()
    dead.join()
    shared = tmp_path / ".claims", context.Barrier(8), context.SimpleQueue()
    rivals = [context.Process(target=contend, args=shared) for _ in range(8)]
    for rival in rivals:
        rival.start()
    won = [shared[2].get() for _ in rivals]
    for rival in rivals:
        rival.kill()
        rival.join()
    assert won.count(True) == 1


def lose_the_claim_in_step_2(arguments, folder):
    steps, step = [], Engine.step

    def overruled(*args, **kwargs):
        steps.append(step(*args, **kwargs))
        if len(steps) == 2:
            (folder / ".claims/1").write_text(json.dumps({"released": True}))
        return steps[-1]

    with mock.patch.object(Engine, "step", overruled):
        lost = outcome_of(arguments)
    return lost, read_metrics(folder, "step"), (folder / "checkpoints").exists()


def test_a_job_that_was_taken_for_dead_writes_nothing_more(inputs, tmp_path):
    arguments = options(inputs, tmp_path, BRIEF | {"checkpoint.every": 2})
    for message, steps, saved in run_ranks(2, lose_the_claim_in_step_2, arguments, tmp_path):
        assert "another job has taken over" in message
        assert (steps, saved) == ([1], False)
