"""The recipe's settings for a step's speed and memory: budgets, fusion, FP8, profiles and running out."""

import gzip
import json
from unittest import mock

import psutil
import pytest
import torch

from msa_dist.errors import UserError
from msa_dist.nn import MSAConfig
from msa_dist.plan import host
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of
from msa_dist.train import memory, trainer
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, PlainRun, assert_same_metrics, options, read_metrics, run_each

BUDGETS = {"memory.recompute": True, "memory.offload_activations": True, "memory.budget_gib": 1000}
# Of the three layers' inputs and attention on two ranks, the inputs and one attention.
HOST = {"memory.host_gib": 9e-5}
FAST = BUDGETS | HOST | {"model.fuse": True, "memory.mlp_tiles": 2, "train.steps": 5}
# Weights above ZeRO-3's default threshold of 100,000 elements, and below it.
WIDE = {"hidden_size": 384, "intermediate_size": 384, "head_dim": 96, "initializer_range": 0.02}


def run_on_unequal_hosts(command_lines):
    total = psutil.virtual_memory().total + 2**20 * torch.distributed.get_rank()
    with mock.patch.object(memory, "host_memory", return_value=total):
        run_each(command_lines)


@pytest.mark.slow
def test_budgets_and_fusion_make_the_plain_update(inputs, tmp_path):
    cases = {
        "zero3": {"parallel.zero_stage": 3, "memory.budget_gib": "auto"},
        "zero2-heads": {"parallel.zero_stage": 2, "parallel.strategy": "heads"},
        "every-second-input": {"memory.host_gib": 3.1e-5},
        "pipeline": {"parallel.pipeline": 2, "train.micro_batch_size": 1},
    }
    run_ranks(
        2, run_on_unequal_hosts, [options(inputs, tmp_path / name, FAST | cases[name]) for name in cases]
    )
    plain = PlainRun(options(inputs, tmp_path / "plain", {"train.steps": 5}))
    for name in cases:
        assert_same_metrics(tmp_path / name, plain.metrics, rtol=1e-4)
        plain.assert_same_updates(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [2, pytest.param(0, marks=pytest.mark.long)])
def test_fp8_under_zero3_with_its_default_thresholds_trains_as_zero1(inputs, tmp_path, lora):
    common = {"model.path": None, "model.config": ARCHITECTURE | WIDE, "parallel.deepspeed": None}
    common |= {"model.lora.rank": lora, "warmup.freeze_backbone": True, "train.batch_size": 1}
    common |= {"train.steps": 4, "train.lr": 1e-3, "train.indexer_lr": 1e-3, "model.fp8": "rowwise"}
    cases = {
        "unrounded": {"model.fp8": None},
        "zero1": {},
        "zero3": {"parallel.zero_stage": 3},
        "zero3-kept": {"parallel.zero_stage": 3, **BUDGETS},
    }
    run_ranks(
        2, run_on_unequal_hosts, [options(inputs, tmp_path / name, common | cases[name]) for name in cases]
    )
    rounded, unrounded = (read_metrics(tmp_path / name, "loss") for name in ("zero1", "unrounded"))
    assert rounded != unrounded
    assert rounded == pytest.approx(unrounded, rel=0.01)
    for name in ("zero3", "zero3-kept"):
        assert_same_metrics(tmp_path / name, read_metrics(tmp_path / "zero1"), rtol=1e-4)


def host_use(*changes, closes_with_norm=False, pattern="FSSS" * 8):
    """Of Llama 8B on one device."""
    settings = ["--memory.recompute=true", "--memory.offload_activations=true", "--train.batch_size=1"]
    recipe = parse_recipe(["--model.path=any", "--warmup.steps=0", *settings, *changes])
    phase = phases_of(recipe, recipe.parallel.pipeline)[0]
    return host.host_use(recipe, phase, MSAConfig(pattern, index_heads=8), 8192, closes_with_norm)


def test_the_host_holds_fewer_inputs_only_when_it_must():
    assert host_use("--train.seq_len=1048576") == (1, 256, 0)
    assert host_use("--train.seq_len=131072", "--memory.host_gib=90") == (1, 32, 58)
    assert host_use("--train.seq_len=1048576", "--memory.host_gib=90") == (4, 80, 10)
    tiled = ["--train.seq_len=131072", "--memory.host_gib=90", "--memory.mlp_tiles=8"]
    assert host_use(*tiled, closes_with_norm=True) == (1, 64, 26)
    with pytest.raises(UserError, match=r"host_gib is 60, .* at least 80 GiB"):
        host_use("--train.seq_len=1048576", "--memory.host_gib=60")
    with pytest.raises(UserError, match="zero_stage below 3"):
        host_use("--train.seq_len=1048576", "--memory.host_gib=90", "--parallel.zero_stage=3")


def test_any_pattern_gets_the_segment_that_fits_and_cuts_the_fewest_groups():
    million = "--train.seq_len=1048576", "--memory.host_gib=84"  # room for segmentes of 4 to 8
    assert host_use(*million, pattern="FSSSS" * 6 + "FS") == (5, 80, 4)
    assert host_use(*million, pattern="DD" + "FSSS" + "FSSSSS" * 4 + "FS") == (6, 80, 4)
    # The last group is longer than any segment that fits, and only 8 spares all the others.
    assert host_use(*million, pattern="FSFSSSSS" + "FSSFSSSS" + "F" + "S" * 15) == (8, 80, 4)


def test_selections_of_single_layers_take_their_share_of_the_host():
    million = "--train.seq_len=1048576", "--memory.host_gib=100"  # a selection is half a GiB
    assert host_use(*million, pattern="F" * 32) == (4, 96, 4)
    assert host_use(*million, pattern="FFSS" * 8) == (4, 84, 16)
    assert host_use("--train.seq_len=131072", "--memory.host_gib=90", pattern="F" * 32) == (1, 32, 58)


def test_the_fullest_of_unequal_pipeline_stages_fits_the_host():
    million = "--train.seq_len=1048576", "--parallel.pipeline=2", "--parallel.cp=1", "--train.batch_size=2"
    # The first stage holds 17 inputs of 8 GiB for each of two micro-batches, where an even one would hold 16.
    pattern = "FSSS" * 3 + "FSSSS" + "FSSSS" * 3
    assert host_use(*million, "--memory.host_gib=280", pattern=pattern) == (1, 272, 4)
    assert host_use(*million, "--memory.host_gib=260", pattern=pattern).input_every > 1
    # With one micro-batch in flight, the longer last stage is the fullest.
    last = host_use(*million, "--train.batch_size=1", "--memory.host_gib=200", pattern="FS" + "F" + "S" * 19)
    assert last == (1, 160, 40)


def budgets_of_a_run(arguments, peaks):
    given, recompute = [], memory.recompute_layers
    memory.recompute_layers = lambda model, **x: given.append(x["keep_gib"]) or recompute(model, **x)
    trainer.peak_memory_gib = lambda _: peaks.pop(0)
    run_each([arguments])
    return given


def test_the_budget_is_what_a_measured_step_leaves_and_shrinks_when_it_is_passed(inputs, tmp_path):
    changes = {"memory.budget_gib": 10, "train.steps": 6, "warmup.steps": 0, "data.packing": "concatenate"}
    (tmp_path / "text.txt").write_text("With no masked labels, every sequence is full. " * 50)
    arguments = options(inputs, tmp_path, BUDGETS | changes | {"data.path": tmp_path / "text.txt"})
    assert run_ranks(1, budgets_of_a_run, arguments, [9, 4, 8, 10.5, 10, 9])[0] == [0, 6, 5.5]


def profile_and_run_out(inputs, folder):
    run_each([options(inputs, folder / "profiled", BUDGETS | {"log.profile": [2]})])

    def fail(*_, **__):
        raise torch.OutOfMemoryError("Tried to allocate 8.00 GiB")

    messages = []
    for method, changes in [("step", {}), ("step", BUDGETS), ("__init__", {})]:
        setattr(trainer.Engine, method, fail)
        with pytest.raises(UserError, match=r"Tried to allocate 8\.00 GiB") as raised:
            run_each([options(inputs, folder / "full", changes | {"train.micro_batch_size": 1})])
        assert isinstance(raised.value, torch.OutOfMemoryError)
        messages.append(str(raised.value))
    return messages


@pytest.fixture(scope="module")
def one_rank(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    return folder, run_ranks(1, profile_and_run_out, inputs, folder)[0]


def test_a_profile_names_the_parts_of_a_step(one_rank):
    (trace,) = (one_rank[0] / "profiled/profile").iterdir()
    assert trace.name == "step-2-rank-0.json.gz"
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    parts = "forward,select,plan,attention,loss,backward,recompute,attention backward,optimizer"
    assert names >= {f"msa: {part}" for part in parts.split(",")}


def test_running_out_of_memory_names_the_next_setting(one_rank):
    plain, budgeted, starting = one_rank[1]
    assert "in the warmup phase: set memory.recompute; if" in plain
    assert "lower memory.budget_gib; if that is not enough, set memory.mlp_tiles" in budgeted
    assert "were set up: set parallel.offload_optimizer" in starting


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"memory.budget_gib": "auto", "memory.recompute": False}, "set memory.recompute too"),
        ({"memory.host_gib": 8, "memory.recompute": False}, "set memory.recompute too"),
        (BUDGETS | {"memory.budget_gib": -1}, "memory.budget_gib must be at least 0"),
        (BUDGETS | {"memory.host_gib": 1e-9}, "the layers' inputs and selections need at least"),
        ({"log.profile": [4]}, "the steps are 1 to 3"),
    ],
)
def test_impossible_settings_are_refused_before_any_model_is_built(inputs, tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        trainer.Trainer(parse_recipe(options(inputs, tmp_path, change)))
