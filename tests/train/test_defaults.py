"""Runs that leave keys out: what they choose and keep, what they hold out, and where their recipe lies."""

import json
import os
import random
import shutil
import subprocess
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
import transformers
import yaml

import msa_dist
from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.cli import main
from msa_dist.cluster.startup import choose_device
from msa_dist.errors import UserError
from msa_dist.evaluate.options import EvalOptions, parse_options
from msa_dist.integrations.deepspeed.internals import start_deepspeed
from msa_dist.nn import is_indexer_parameter
from msa_dist.plan.placement import Placer
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train import batches
from msa_dist.train.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, PlainRun, assert_same_metrics, options, read_metrics, run_each


def write_texts(file, count, seed=0, words=60):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(["red", "fox", "den", "runs"], k=words)) for _ in range(count)]
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model that reaches 64 tokens, and documents of about 250."""
    folder = tmp_path_factory.mktemp("base")
    config = transformers.AutoConfig.for_model(**ARCHITECTURE, max_position_embeddings=64)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    write_texts(folder / "data.jsonl", 30)
    return folder


def three_keys(base, output_dir, *more):
    """With what a model this small needs besides."""
    small = ["--model.tokenizer=bytes", "--model.block_size=16", "--model.topk=2", "--train.batch_size=1"]
    places = [f"--output_dir={output_dir}", f"--data.cache_dir={base / 'cache'}", "--parallel.device=cpu"]
    keys = [f"--model.path={base / 'model'}", f"--data.path={base / 'data.jsonl'}", "--train.seq_len=256"]
    return [*keys, *small, *places, *more]


@pytest.fixture(scope="module")
def run(base):
    run_ranks(2, run_each, [three_keys(base, base / "run", "--train.steps=10")])
    return base / "run"


def test_a_short_run_warms_up_frozen_on_short_sequences_and_then_trains_sparse(run):
    steps = read_metrics(run)
    assert [step["phase"] for step in steps] == ["warmup"] + ["sparse"] * 9
    assert (steps[0]["lr"], steps[0]["backbone_grad_norm"]) == (0, 0)
    assert steps[1]["lr"] == pytest.approx(2e-4) == 10 * steps[-1]["lr"]
    assert newest_checkpoint(run).state["recipe"]["warmup"]["seq_len"] == 128
    assert {"eval_loss", "recall", "retrieval", "kl/2", "recall/2"} <= steps[-1].keys() - steps[-2].keys()


def start_with_no_compiler():
    from deepspeed.ops.op_builder import builder

    with mock.patch.object(builder, "probe_is_compatible", side_effect=AssertionError):
        start_deepspeed()


@pytest.mark.slow
def test_deepspeed_starts_without_probing_or_running_a_compiler():
    program = "from msa_dist.cluster import startup as s; s.start_ranks(s.choose_device('cpu')); "
    program += f"import {__name__} as t; t.start_with_no_compiler()"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def test_the_indexers_rate_follows_the_size_of_their_weights(base, run):
    model = msa_dist.convert(transformers.AutoModelForCausalLM.from_pretrained(base / "model"))
    weights = [
        x.flatten() for name, x in model.named_parameters() if is_indexer_parameter(name) and x.dim() > 1
    ]
    size = torch.cat(weights).square().mean().sqrt().item()
    assert read_metrics(run, "indexer_lr")[0] == pytest.approx(size * 4.8e-3 / 0.18, rel=0.05)


def test_the_export_reaches_its_length_and_says_how_it_was_made(base, run, tmp_path):
    main(["export", str(run), str(tmp_path / "export")])
    config, card = (
        msa_dist.from_pretrained(tmp_path / "export").config,
        (tmp_path / "export/README.md").read_text(),
    )
    assert (config.max_position_embeddings, config.rope_parameters["rope_theta"]) == (256, 2.45e6)
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "msa-dist"
    for fact in (
        "msa_dist.from_pretrained(",
        "10 of 10",
        "9 at 256 tokens",
        "indexers alone",
        "2450000",
        "top 2",
        "10.0% invented facts",
    ):
        assert fact in card
    assert str(base) not in card


def test_a_far_extension_moves_queries_and_keys_most_until_a_stage_gives_a_rate(base, tmp_path):
    """AdamW's first step moves each weight by its rate."""
    far = three_keys(base, tmp_path / "run", "--train.seq_len=512", "--warmup.steps=0", "--eval.every=0")
    run_ranks(1, run_each, [[*far, "--train.steps=1"]])
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    after = msa_dist.from_pretrained(tmp_path / "export").state_dict()
    for name, before in transformers.AutoModelForCausalLM.from_pretrained(base / "model").named_parameters():
        rate = 2e-3 if name.endswith(("q_proj.weight", "k_proj.weight")) else 2e-4 / 3
        assert (after[name] - before).abs().max().item() == pytest.approx(rate, rel=0.01), name
    assert "6.7e-05 (Q and K: 0.002)" in (tmp_path / "export/README.md").read_text()

    run_ranks(1, run_each, [[*far, "--stages=[{steps: 1}, {steps: 1, lr: 1.0e-5}]"]])
    assert [(x["lr"], x.get("qk_lr")) for x in read_metrics(tmp_path / "run")] == [
        (6.7e-5, 2e-3),
        (1e-5, None),
    ]
    name = "model.layers.1.self_attn.q_proj.weight"
    assert 0 < (newest_checkpoint(tmp_path / "run").read("weights", name) - after[name]).abs().max() < 2e-5


def test_a_copied_run_resumes_where_its_recipe_lies_and_keeps_its_choices(base, run, tmp_path):
    copy, before = shutil.copytree(run, tmp_path / "copy"), read_metrics(run)
    written = (copy / "recipe.yaml").read_text()
    assert "warmup.steps: 1 (a tenth of the steps" in written
    own = [f"--config={copy / 'recipe.yaml'}", "--train.steps=11"]
    run_ranks(1, run_each, [own, three_keys(base, copy, "--train.steps=12")])
    assert read_metrics(run) == before == read_metrics(copy)[:10]
    for key in ("lr", "indexer_lr"):
        assert read_metrics(copy, key)[10:] == pytest.approx([before[-1][key]] * 2)
    was, now = (newest_checkpoint(folder).state["recipe"] for folder in (run, copy))
    assert (was["data"]["facts"], was["data"]["quotes"]) == (0.1, 0.1)
    assert all(now[section] == was[section] for section in ("warmup", "model", "data", "eval"))


def test_a_recipe_in_a_runs_folder_is_that_runs_unless_it_names_another(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    for named, expected in [(run, moved), (f"{run}/", moved), (tmp_path / "new", tmp_path / "new")]:
        (moved / "mine.yaml").write_text(f"output_dir: {named}")
        assert parse_recipe([f"--config={moved / 'mine.yaml'}"]).output_dir == str(expected)
    assert parse_recipe([f"--config={moved / 'recipe.yaml'}", "--output_dir=other"]).output_dir == "other"


def test_the_users_own_recipe_in_the_folder_is_left_alone(base, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text := "# Mine.\ntrain: {steps: 2}\n")
    arguments = [f"--config={tmp_path / 'recipe.yaml'}", *three_keys(base, tmp_path, "--eval.every=0")]
    run_ranks(1, run_each, [[*arguments, "--train.steps=1"], arguments])
    assert (tmp_path / "recipe.yaml").read_text() == text
    assert read_metrics(tmp_path, "step") == [1, 2]
    assert parse_recipe([f"--config={tmp_path / 'recipe.used.yaml'}"]).output_dir == str(tmp_path)


def run_with_phases(arguments, phases):
    def place(_, recipe, reason, own=Placer._place_safely):
        own(_, recipe, reason)
        recipe.chosen.phases = phases

    with mock.patch.object(Placer, "_place_safely", place):
        run_each([arguments])


def test_each_phase_may_have_its_own_degree_strategy_and_memory(inputs, tmp_path):
    phases = {
        "warmup": {"cp": 1, "micro_batch_size": 1, "recompute": True, "mlp_tiles": 2},
        "stage 1": {"strategy": "ring"},
        "stage 2": {"strategy": "heads", "recompute": True, "offload_activations": True, "mlp_tiles": 3},
    }
    staged = {"stages": [{"steps": 1}, {"steps": 1}], "parallel.zero_stage": 3}
    run_ranks(2, run_with_phases, options(inputs, tmp_path, staged), phases)
    plain = PlainRun(options(inputs, tmp_path / "plain"))
    assert_same_metrics(tmp_path, plain.metrics)
    plain.assert_same_updates(tmp_path)


def documents_of_the_sparse_steps(command_lines):
    seen, take = [], batches.Data.take

    def noted(data, phase):
        sequences = take(data, phase)
        seen.extend(piece.document for drawn in sequences for piece in drawn.pieces if not phase.dense)
        return sequences

    with mock.patch.object(batches.Data, "take", noted):
        run_each(command_lines)
    return seen


def test_an_epoch_shows_the_backbone_every_record_once(base, tmp_path):
    pairs = [{"prompt": f"Which fox is number {n}? " * 6, "completion": " The red one."} for n in range(10)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    arguments = three_keys(base, tmp_path, f"--data.path={tmp_path / 'pairs.jsonl'}", "--eval.every=0")
    launches = [[*arguments, f"--train.epochs={epochs}"] for epochs in (1, 1.2)]
    seen = run_ranks(1, documents_of_the_sparse_steps, launches)[0]
    assert sorted(seen[:10]) == list(range(10))
    assert read_metrics(tmp_path, "phase") == ["warmup"] + ["sparse"] * 12
    longest = len(pairs[0]["prompt"] + pairs[0]["completion"]) + 1
    assert newest_checkpoint(tmp_path).state["recipe"]["warmup"]["seq_len"] == longest > 128


def test_of_steps_and_epochs_the_option_wins_over_the_file(capsys):
    assert parse_recipe(["--train.epochs=2"]).is_open("train.steps")
    assert parse_recipe(["--config={train: {epochs: 2}}", "--train.steps", "3"]).train.epochs is None
    with pytest.raises(SystemExit):
        parse_recipe(["--train.epochs=2", "--train.steps=3"])
    assert "both given" in capsys.readouterr().err


@pytest.mark.parametrize("more", [[], ["--data.join_by=folder"], ["copy"]], ids=["file", "joined", "copy"])
def test_held_out_files_inside_the_data_are_not_trained_on(base, tmp_path, more):
    (tmp_path / "data").mkdir()
    for name in "abc":
        (tmp_path / f"data/{name}.txt").write_text(name * 300)
    held_out = tmp_path / "data/b.txt"
    if more == ["copy"]:
        held_out, more = shutil.copy(held_out, tmp_path), []
    arguments = three_keys(
        base, tmp_path, f"--data.path={tmp_path / 'data'}", f"--eval.path={held_out}", *more
    )
    corpus = Trainer(parse_recipe(arguments)).stream.corpus
    tokens = {
        int(x) for number, length in enumerate(corpus.lengths) for x in corpus.read(number, 0, length)[0]
    }
    assert {chr(token - 3) for token in tokens if token > 3} == {"a", "c"}
    with pytest.raises(UserError, match="is held out: name other files"):
        Trainer(parse_recipe([*arguments, f"--eval.path={tmp_path / 'data'}"]))


@pytest.mark.parametrize(
    ("documents", "more", "kept"), [(3, [], 3), (30, [], 29), (3, ["--eval.every=5"], 2)]
)
def test_few_documents_are_held_out_only_on_request(base, tmp_path, documents, more, kept):
    data = write_texts(tmp_path / "data.jsonl", documents)
    assert (
        len(Trainer(parse_recipe(three_keys(base, tmp_path, f"--data.path={data}", *more))).stream.corpus)
        == kept
    )


def test_a_run_needs_its_data_named_and_eval_takes_none_that_a_demo_trains_on(base, tmp_path):
    with pytest.raises(UserError, match=r"no data is named: set data\.path"):
        Trainer(parse_recipe(three_keys(base, tmp_path, "--data.path=null")))
    assert parse_options(EvalOptions, "eval", "", ["model"]).data.path != parse_recipe([]).data.path


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"--nproc-per-node 1, or pass --parallel\.device cpu"):
        choose_device()
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        ("--train.seqlen=4", "train.seq_len"),
        ("--train.zero_stage=3", "parallel.zero_stage"),
        ("--config={trian: {steps: 3}}", "train.steps"),
        ("--config={model: {lora: {rnk: 3}}}", "model.lora.rank"),
        ('--stages=[{"step": 1}]', "steps"),
    ],
)
def test_a_mistyped_key_gets_a_suggestion(capsys, wrong, meant):
    with pytest.raises(SystemExit):
        parse_recipe([wrong])
    message = capsys.readouterr().err.partition("\n  Source: ")[0]  # which jsonargparse 5 adds
    assert message.rstrip().endswith(f"Did you mean {meant}?")


def test_the_help_has_real_defaults_and_the_version_is_the_packages(capsys):
    for arguments in (["--version"], ["train", "--help"]):
        with pytest.raises(SystemExit):
            main(arguments)
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith(f"msa-dist {metadata.version('msa-dist')} ")
    assert "Tokens in a block. Default: 128." in printed
    assert "default: null" not in printed
