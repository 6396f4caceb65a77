"""Curricula and mixtures through the trainer, against the same training written plainly."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import msa_dist
from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.checkpoints.description import describe
from msa_dist.cli import main
from msa_dist.data.tokenizer import exportable, load_tokenizer
from msa_dist.errors import UserError
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import load_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of
from msa_dist.recipe.schedule import go_on_from, learning_rates
from msa_dist.recipe.stage_rope import rope_of_phases
from msa_dist.train.trainer import Trainer, prepared
from tests.ranks import run_ranks
from tests.train.runs import (
    ARCHITECTURE,
    SPARSITY,
    assert_same_metrics,
    options,
    outcome_of,
    read_metrics,
    run_each,
    whole_batch,
)

RECIPES = Path(__file__).parents[2] / "launch/recipes"
THETA = {"rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
FURTHER = {"factor": 8.0}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 256}


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    rng, path = random.Random(1), tmp_path_factory.mktemp("books") / "books.jsonl"
    lines = ({"input_ids": rng.choices(range(30, 60), k=rng.randint(40, 200))} for _ in range(20))
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def curriculum(inputs, books, output_dir, changes=(), last=()):
    mixed = [{"path": str(inputs / "data.jsonl"), "name": "chat"}, {"path": str(books), "weight": 3}]
    slower = {"lr": 0.002, "indexer_lr": 0.002}
    stages = [
        {"steps": 2, "seq_len": 48, "cp": 1, "rope": THETA},
        {"steps": 2, "seq_len": 96, "batch_size": 3, "data": {"sources": mixed}, "rope": YARN} | slower,
        {
            "steps": 2,
            "seq_len": 128,
            "batch_size": 2,
            "data": {"path": str(books)},
            "rope": FURTHER,
            **dict(last),
        },
    ]
    settings = {"stages": stages, "train.steps": 1000, "train.optimizer": "adamw", "train.lr": 0.004}
    settings |= {"train.indexer_lr": 0.004, "data.packing": "split", "eval.every": 7, "eval.fraction": 0.2}
    settings |= {"checkpoint.every": 1, "checkpoint.keep": 9}
    return options(inputs, output_dir, settings | dict(changes))


def plainly(arguments):
    """Each stage is a new model with its own config, which takes over the weights and AdamW's moments."""
    trainer = Trainer(parse_recipe(arguments))
    base, model, optimizer, metrics = trainer.recipe.model.path, None, None, []
    for phase, rope, lr in zip(
        trainer.phases,
        (THETA, THETA, THETA | YARN, THETA | YARN | FURTHER),
        (0.004, 0.004, 0.002, 0.004),
        strict=True,
    ):
        config = transformers.AutoConfig.from_pretrained(base)
        config.rope_parameters |= rope
        before, model = model, transformers.AutoModelForCausalLM.from_pretrained(base, config=config)
        msa_dist.convert(model, **SPARSITY).train()
        state = optimizer and optimizer.state_dict()["state"]
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=0)
        if before is not None:
            model.load_state_dict(before.state_dict())
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        for _ in phase.steps:
            batches = [whole_batch(stream, [pieces]) for stream, pieces, *_ in trainer.data.take(phase)]
            output = model(
                **{key: torch.cat([x[key] for x in batches], 1) for key in batches[0]}, dense=phase.dense
            )
            output.loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
            optimizer.step()
            optimizer.zero_grad()
            metrics.append({"loss": output.lm_loss.item(), "kl": output.kl.item(), "grad_norm": norm.item()})
    return trainer, model.eval(), metrics


def run_and_resume(whole, resumed, changed):
    """Each of the `resumed` starts as a kill would have left it, after the step in its folder's name."""
    run_each([whole])
    source = parse_recipe(whole).output_dir
    for arguments in (*resumed, *changed):
        folder = parse_recipe(arguments).output_dir
        if torch.distributed.get_rank() == 0:
            later = [f"step-{step:08d}" for step in range(int(folder[-1]) + 1, 8)]
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*later))
        torch.distributed.barrier()
    run_each(resumed)
    return list(map(outcome_of, changed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "stops"),
    [
        ({"parallel.zero_stage": 3}, [4, 5]),
        pytest.param({"parallel.pipeline": 2}, [3], marks=pytest.mark.long),
    ],
    ids=["zero3", "pipeline"],
)
def test_three_stages_are_the_plain_training_and_resume_at_their_edges(
    inputs, books, tmp_path, engine, stops
):
    def run(name, **changes):
        return curriculum(inputs, books, tmp_path / name, engine, **changes)

    changed = [run("rope-6", last={"rope": YARN}), run("data-5", last={"data": {"min_tokens": 1}})]
    changed[1] = [x.replace(str(books), str(inputs / "data.jsonl")) for x in changed[1]]
    refusals = run_ranks(2, run_and_resume, run("whole"), [run(f"after-{n}") for n in stops], changed)[0]
    assert "step 6 trained with the RoPE" in refusals[0]
    assert "a source that is now changed or gone" in refusals[1]

    lines = read_metrics(tmp_path / "whole")
    assert [line["phase"] for line in lines] == ["warmup", *(f"stage {n}" for n in (1, 1, 2, 2, 3, 3))]
    for step in stops:
        assert_same_metrics(tmp_path / f"after-{step}", lines)
    trainer, model, expected = plainly(curriculum(inputs, books, tmp_path / "plain"))
    for key in ("loss", "kl", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in expected], rel=1e-4)

    main(["export", str(tmp_path / "whole"), str(tmp_path / "export")])
    export = msa_dist.from_pretrained(tmp_path / "export")
    assert export.config.rope_parameters == model.config.rope_parameters
    for source, name in zip(trainer.data.sources, ("chat", "books"), strict=True):
        stream = type(trainer.stream)(source.held_out, seed=0)
        loss = export(**whole_batch(stream, stream.sample(8, 128))).lm_loss.item()
        assert lines[-1][f"eval_loss/{name}"] == pytest.approx(loss, rel=1e-5)
    assert lines[-1]["eval_loss"] == lines[-1]["eval_loss/books"]
    early = newest_checkpoint(tmp_path / "rope-6").folder.with_name("step-00000005")
    assert json.loads((early / "config.json").read_text())["rope_parameters"]["factor"] == 4


def run_cut_down(name, arguments):
    recipe = parse_recipe([f"--config={RECIPES / name}.yaml", "--model.fuse=false", *arguments])
    for stage in recipe.stages:
        stage.steps, stage.seq_len, stage.indexers = 1, min(stage.seq_len // 128, 1024), None
    recipe.warmup.steps, recipe.train.steps, recipe.eval.sequences = 1, 1 + (len(recipe.stages) or 2), 1
    recipe.warmup.seq_len = recipe.train.seq_len = 128
    assert prepared(recipe).run() == 0


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", ["smollm2-32k", "smollm2-1m", "smollm2-chat"])
def test_the_smollm2_recipes_train_when_cut_down(name, tmp_path):
    arguments = [f"--output_dir={tmp_path / 'run'}", "--model.block_size=16", "--model.topk=3"]
    if name == "smollm2-1m":
        arguments += ["--eval.every=9", "--warmup.batch_size=1"]
    if name == "smollm2-chat":
        sums = ((f"What is {n} plus 1?", f"{n} plus 1 is {n + 1}.") for n in range(40))
        chats = ([{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in sums)
        (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        arguments.append(f"--data.path={tmp_path / 'chats.jsonl'}")
    run_ranks(1, run_cut_down, name, arguments, timeout=800)
    lines = read_metrics(tmp_path / "run")
    assert len(lines) == (5 if name == "smollm2-1m" else 3)
    assert all(line["loss"] < 5 for line in lines)  # half of what guessing gives
    assert lines[-1]["eval_loss"] < 5


def test_a_document_of_two_sources_is_held_out_of_both_or_neither(inputs, books, tmp_path):
    stages = [{"steps": 1, "data": {"min_tokens": 100}}, {"steps": 1}]
    changes = {"data.path": books, "stages": stages, "eval.every": 1, "eval.fraction": 0.3}
    sources = Trainer(parse_recipe(options(inputs, tmp_path, changes))).data.sources
    trained, held_out = ([set(getattr(x, part).starts) for x in sources] for part in ("corpus", "held_out"))
    assert [source.name for source in sources] == ["books", "books-2"]
    assert set() < held_out[0] < held_out[1]
    assert trained[0] < trained[1]
    assert trained[1].isdisjoint(held_out[1])
    assert len(trained[1] | held_out[1]) == 20


def rates(recipe):
    return [
        learning_rates(recipe, phase, step)["lr"] for phase in phases_of(recipe, 1) for step in phase.steps
    ]


def test_a_stage_follows_the_runs_schedule_unless_it_has_its_own(inputs, tmp_path):
    common = {"train.steps": 7, "train.lr": 1, "train.schedule": "linear", "train.final_lr_ratio": 0.4}
    stages = [{"steps": 2}, {"steps": 4, "lr": 0.5, "ramp_steps": 2}]
    recipe = parse_recipe(options(inputs, tmp_path, common | {"stages": stages}))
    assert rates(recipe) == pytest.approx([1, 0.9, 0.8, 0.25, 0.5, 0.5, 0.2])


def resumed_rates(inputs, folder, launches):
    """Each launch is a recipe's changes and the step that it reaches."""
    found, stored = [], None
    for changes, stop in launches:
        recipe = parse_recipe(options(inputs, folder, {"train.lr": 1, "train.schedule": "linear"} | changes))
        if stored:
            go_on_from(recipe, json.loads(json.dumps(stored)), len(found))
        found, stored = found + rates(recipe)[len(found) : stop], recipe.stored()
    return found


def test_more_steps_spread_what_is_left_of_the_fall(inputs, tmp_path):
    launches = [({"train.steps": steps}, stop) for steps, stop in [(4, 2), (8, 4), (8, 5), (6, 6), (8, 8)]]
    assert resumed_rates(inputs, tmp_path, launches) == pytest.approx([1, 0.7, 0.6, 0.5, 0.4, 0.1, 0.1, 0.1])


def test_a_longer_stage_and_an_added_one_go_on_from_the_rate_so_far(inputs, tmp_path):
    def staged(*stages):
        return {"stages": list(stages), "train.steps": 1 + sum(stage["steps"] for stage in stages)}

    short, long = {"steps": 3, "lr": 0.5}, {"steps": 5, "lr": 0.5}
    launches = [(staged(short), 3), (staged(long), 6), (staged(long, {"steps": 2}), 7)]
    launches += [(staged(long, {"steps": 2}, {"steps": 1, "lr": 0.3}), 9)]
    expected = [0.5, 0.5, 0.275, 0.2, 0.125, 0.05, 0.05, 0.05, 0.3]
    assert resumed_rates(inputs, tmp_path, launches) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"stages": [{"steps": 5}]}, "train.steps is 3, but the warm-up and the stages have 6"),
        ({"stages": [{"steps": 2, "seq_len": 1}]}, "the seq_len of stage 1 must be at least 2"),
        ({"stages": [{"steps": 2, "cp": 2}]}, "stage 1's cp 2 needs a multiple of 2 ranks"),
        (
            {"stages": [{"steps": 2, "rope": {"factor": 2.0}}]},
            "the rope of stage 1: a factor needs a rope_type",
        ),
        *(
            ({"stages": [{"steps": 1}, {"steps": 1, "rope": rope}]}, f"the rope of stage 2: {cause}")
            for rope, cause in [
                ({"rope_type": "yarm", "factor": 4.0}, "there is no rope_type 'yarm'"),
                ({"rope_theta": "1M"}, "rope_theta is '1M'"),
                ({"rope_theta": 0}, "rope_theta is 0"),
                (YARN | {"beta_fast": "fast"}, ""),
            ]
        ),
        (
            {
                "model.path": None,
                "model.config": GPT2,
                "stages": [{"steps": 1}, {"steps": 1, "seq_len": 257}],
            },
            "embeddings for only 256 positions",
        ),
        ({"stages": [{"steps": 2, "data": {"path": "missing"}}]}, "missing: no such file"),
        (
            {"stages": [{"steps": 1}, {"steps": 1, "data": {"join_by": "x"}}], "eval.every": 1},
            "join the same",
        ),
        ({"data.path": None, "data.sources": [{"path": "a", "name": x} for x in "xy"]}, "more than one name"),
        ({"data.sources": [{"path": "a"}]}, "both a path and sources"),
        ({"data.path": None, "data.sources": [{"weight": 2}]}, "source 1 of data has no path"),
        ({"data.path": None, "data.sources": [{"path": "a", "weight": 0}]}, "must be above 0"),
        ({"data.path": None, "data.sources": [{"path": "a", "eval_path": "b"}]}, "eval.every is 0"),
    ],
)
def test_an_impossible_curriculum_is_refused(inputs, tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        Trainer(parse_recipe(options(inputs, tmp_path, changes)))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("stages: [{steps: 1, seqlen: 8}]", "seqlen"),
        ("stages: [{seq_len: 8}]", "steps"),
        ("stages:\n- steps: 1\n  steps: 2", "steps is given twice"),
        ("data:\n  sources:\n  - {path: a, path: b}", "path is given twice"),
    ],
)
def test_a_mistyped_stage_or_source_is_refused(tmp_path, capsys, text, named):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(SystemExit):
        parse_recipe(["--config", str(tmp_path / "recipe.yaml")])
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(("rope", "warned"), [({}, True), (THETA, False)])
def test_a_length_beyond_ropes_reach_warns_unless_a_stage_set_its_base(
    inputs, tmp_path, caplog, rope, warned
):
    stages = [{"steps": 1, "seq_len": 2**17, "rope": rope}, {"steps": 1, "seq_len": 2**18}]
    recipe = parse_recipe(options(inputs, tmp_path, {"stages": stages, "train.steps": 1000}))
    ropes = rope_of_phases(recipe.model, load_config(recipe.model), phases_of(recipe, 1))
    assert ("RoPE is set for" in caplog.text) == warned
    assert [rope["max_position_embeddings"] for rope in ropes.values()][-2:] == [2**17, 2**18]


def test_a_new_base_does_not_hide_that_scaled_rope_is_passed(inputs, tmp_path, caplog):
    stages = [{"steps": 1, "rope": YARN}, {"steps": 1, "seq_len": 256, "rope": THETA}]
    Trainer(parse_recipe(options(inputs, tmp_path, {"stages": stages})))
    assert "256 positions, but the model's RoPE is set for 128" in caplog.text


@pytest.mark.parametrize(
    ("had", "step", "stages", "refusal"),
    [
        ([], 5, [4, 6], None),
        ([], 3, [4, 6], None),
        ([], 3, [2, 6], None),
        ([], 1, [6], None),
        ([], 5, [6], "stage 1 is new, .* a stage of 4 step"),
        ([], 5, [2], "stage 1 is new, .* a stage of 4 step"),
        ([4], 5, [6], None),
        ([4], 5, [4, 6], None),
        ([4], 5, [3, 6], "has done 4 step.s. of stage 1"),
        ([2, 2], 4, [2], "has done 1 step.s. of stage 2"),
        ([2, 2], 4, [1, 2, 2], "has done 2 step.s. of stage 1"),
        ([2, 2], 4, [3, 2], "has done 2 step.s. of stage 1"),
        ([2, 2], 4, [2, 1], None),
        ([2, 2], 3, [2], None),
        ([1, 3], 2, [3], "has done 1 step.s. of stage 1"),
        ([1, 3], 2, [], "has done 1 step.s. of stage 1"),
    ],
)
def test_the_stages_that_are_done_stay_as_they_were(inputs, tmp_path, had, step, stages, refusal):
    """After one step of warm-up, in a run that was to have five."""

    def recipe(lengths):
        changes = {"stages": [{"steps": steps} for steps in lengths], "train.steps": 1 + (sum(lengths) or 4)}
        return parse_recipe(options(inputs, tmp_path, changes))

    with pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext():
        go_on_from(recipe(stages), recipe(had).stored(), step)


@pytest.mark.parametrize(
    ("step", "change", "refusal"),
    [
        (3, {"warmup.steps": 4}, "2 of the run's 3 steps so far were its warm-up: set it to 2$"),
        (3, {"warmup.steps": 1}, "set it to 2$"),
        (1, {"warmup.steps": 0}, "set it to 1 or more"),
        (1, {"warmup.freeze_backbone": True}, "began with warmup.freeze_backbone False"),
        (2, {"warmup.steps": 4}, None),
        (1, {"warmup.steps": 1}, None),
    ],
)
def test_the_warm_up_that_is_done_stays_as_it_was(inputs, tmp_path, step, change, refusal):
    before = {"warmup.steps": 2, "train.steps": 5}
    stored, now = (parse_recipe(options(inputs, tmp_path, x)) for x in (before, before | change))
    with pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext():
        go_on_from(now, stored.stored(), step)


@pytest.mark.parametrize(
    ("window", "seq_len", "pattern"), [(128, 128, "F"), (128, 256, "D"), (None, 256, "F")]
)
def test_a_stage_that_outgrows_every_layers_window_is_pointed_out(
    inputs, tmp_path, caplog, window, seq_len, pattern
):
    config = ARCHITECTURE | {
        "model_type": "mistral",
        "sliding_window": window,
        "max_position_embeddings": 128,
    }
    changes = {"model.path": None, "model.config": config, "model.index_share": None}
    stages = [{"steps": 1}, {"steps": 1, "seq_len": seq_len}]
    trainer = Trainer(parse_recipe(options(inputs, tmp_path, changes | {"stages": stages})))
    assert set(trainer.settings.pattern) == {pattern}
    assert ("No layer is sparse" in caplog.text) == (pattern == "D")


def test_a_stage_can_stop_joining_records(inputs, books, tmp_path):
    (tmp_path / "texts").mkdir()
    for name in "ab":
        (tmp_path / "texts" / f"{name}.txt").write_text("Some words. " * 20)
    stages = [{"steps": 1}, {"steps": 1, "data": {"path": str(books), "join_by": ""}}]
    changes = {"data.path": tmp_path / "texts", "data.join_by": "folder", "stages": stages}
    trainer = Trainer(parse_recipe(options(inputs, tmp_path / "run", changes)))
    assert [len(source.corpus) for source in trainer.data.sources] == [1, 20]


@pytest.mark.parametrize(("reach", "expected"), [(4096, 4096), (64, 512)])
def test_a_saved_tokenizer_truncates_no_sooner_than_the_models_reach(tmp_path, reach, expected):
    tokenizer = exportable(load_tokenizer("bytes"))
    tokenizer.model_max_length = 512
    model = weightless_model(
        transformers.AutoConfig.for_model(**ARCHITECTURE | {"max_position_embeddings": reach})
    )
    for name, content in describe(model, tokenizer, ModelRecipe(), has_text=True).items():
        (tmp_path / name).write_bytes(content)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length == expected
