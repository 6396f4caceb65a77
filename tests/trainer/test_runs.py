"""Prepared trainers on two ranks beyond one step: predictions, resuming, and what they refuse."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
import trl

from msa_dist import from_pretrained, prepare_trainer
from tests.nn.models import assert_same_tensors
from tests.ranks import run_ranks
from tests.trainer.jobs import (
    Job,
    by_hand,
    collate,
    dense_base,
    labelled,
    model_of,
    records,
    run,
    trainer_of,
    weights_of,
)

EXAMPLE = Path(__file__).parents[2] / "examples/trl_sft.py"
ROWS = [{name: x[:50] for name, x in labelled(record).items()} for record in records()[:7]]
WHOLE_BATCH = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
FOUR_STEPS = {
    "max_steps": 4,
    "gradient_accumulation_steps": 1,
    "optim": "adamw_torch",
    "learning_rate": 1e-2,
    "save_strategy": "steps",
    "save_steps": 2,
}


def predictions(folder):
    trainer = trainer_of(Job(arguments={"per_device_eval_batch_size": 3}), folder)
    output = trainer.predict(ROWS)
    return {
        "logits": torch.tensor(output.predictions),
        "labels": torch.tensor(output.label_ids),
        "loss": trainer.evaluate(list(map(labelled, records())))["eval_loss"],
    }


def unbroken_and_resumed(job, folder):
    job = replace(job, arguments=FOUR_STEPS)
    results = []
    for name, checkpoint in (("unbroken", None), ("resumed", str(folder / "unbroken/checkpoint-2"))):
        trainer = trainer_of(job, folder / name)
        trainer.train(checkpoint)
        dist.barrier()
        results.append(weights_of(trainer.model))
    return results


def first_loss_with_trls_own_reference(folder):
    job = Job("dpo", arguments={"max_steps": 1})
    dense_base(job).save_pretrained(folder / "dense")
    dist.barrier()
    model = model_of(job)
    model.config._name_or_path = str(folder / "dense")
    return trainer_of(job, folder, model, ref_model=None).train().training_loss


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return "accepted"


def refusals(folder):
    def shifted_by_rank(rows):
        batch = collate(rows)
        return batch | {"input_ids": batch["input_ids"] + dist.get_rank()}

    dispatched = {"accelerator_config": {"dispatch_batches": True}}
    actions = {
        "different batches": lambda: trainer_of(Job(), folder, data_collator=shifted_by_rank).train(),
        "mixes tokens outside attention": lambda: trainer_of(Job(family="qwen3_next"), folder),
        "dispatch_batches": lambda: trainer_of(Job(arguments=dispatched), folder),
        "divides the number of ranks, 2": lambda: prepare_trainer(trainer_of(Job(cp=None), folder), cp=3),
    }
    return {expected: refusal(action) for expected, action in actions.items()}


def all_runs(folder):
    return {
        "predictions": predictions(folder),
        "resumed": unbroken_and_resumed(Job(), folder / "ddp"),
        "first_loss": first_loss_with_trls_own_reference(folder),
        "refusals": refusals(folder),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def results(folder):
    return run_ranks(2, all_runs, folder)


def test_each_row_is_predicted_once(results):
    batch = collate(ROWS)
    expected = model_of(Job())(batch["input_ids"]).logits
    for of_rank in results:
        assert_same_tensors({"logits": of_rank["predictions"]["logits"]}, {"logits": expected})
        assert torch.equal(of_rank["predictions"]["labels"], batch["labels"])


def test_the_evaluation_loss_is_the_language_models(results):
    """Trainer weighs each batch's mean by its rows."""
    model, rows = model_of(Job()), list(map(labelled, records()))
    batches = [rows[start : start + 3] for start in (0, 3, 6)]
    expected = sum(len(batch) * model(**collate(batch)).lm_loss.item() for batch in batches) / len(rows)
    assert results[0]["predictions"]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_resumed_run_is_an_unbroken_one(results, folder):
    unbroken, resumed = results[0]["resumed"]
    assert_same_tensors(resumed, unbroken, tolerance=0)
    assert_same_tensors(weights_of(from_pretrained(folder / "ddp/resumed/checkpoint-4")), unbroken, 0)


def resumed_under_each(jobs, folder):
    return [unbroken_and_resumed(job, folder / str(number)) for number, job in enumerate(jobs)]


@pytest.mark.slow
def test_resuming_with_other_engines_and_trainers(tmp_path):
    jobs = [Job("sft", lora=True), Job("sft", "zero3"), Job("dpo", "zero2"), Job("trainer", "fsdp")]
    for unbroken, resumed in run_ranks(2, resumed_under_each, jobs, tmp_path)[0]:
        assert_same_tensors(resumed, unbroken, tolerance=1e-6)


def test_dpo_starts_level_with_the_reference_that_trl_loads(results):
    assert results[0]["first_loss"] == pytest.approx(math.log(2), rel=1e-5)


def test_refusals_reach_every_rank(results):
    for of_rank in results:
        for expected, message in of_rank["refusals"].items():
            assert expected in message


def test_trainers_that_cannot_be_prepared(tmp_path):
    with pytest.raises(TypeError, match="transformers or TRL trainer"):
        prepare_trainer(model_of(Job()))
    with pytest.raises(ValueError, match="already called"):
        prepare_trainer(trainer_of(Job(cp=1), tmp_path))
    with pytest.raises(ValueError, match="not converted"):
        trainer_of(Job(cp=1), tmp_path, dense_base(Job()))
    for option in ("precompute_ref_log_probs", "sync_ref_model"):
        with pytest.raises(ValueError, match=f"{option}=True"):
            trainer_of(Job("dpo", cp=1, arguments={option: True}), tmp_path)


def test_a_trainer_that_trains_no_indexer_says_so(tmp_path):
    model = model_of(Job())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("indexer" not in name)
    with pytest.warns(UserWarning, match="modules_to_save"):
        trainer_of(Job(cp=1, arguments={"max_steps": 1}), tmp_path, model).train()


class AddsKl(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        loss = output.lm_loss + 3 * output.kl
        return (loss, output) if return_outputs else loss


@pytest.mark.parametrize("cp", [None, 1])
def test_a_loss_that_adds_kl_itself_sets_its_weight(cp, tmp_path):
    job = Job(cp=cp, subclass=AddsKl, arguments=WHOLE_BATCH)
    assert_same_tensors(run(job, tmp_path)["gradients"], by_hand(job, index_weight=3)["gradients"])


def test_the_loss_scale_reaches_the_indexers(tmp_path):
    """accelerate makes a scaler on GPUs only, so this sets one, without float16's rounding."""

    def scale(trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    job = Job("sft", cp=1)
    assert_same_tensors(run(job, tmp_path, scale)["gradients"], by_hand(job)["gradients"])


def test_sft_trains_the_indexers_unprepared(tmp_path):
    job = Job("sft", cp=None, arguments=WHOLE_BATCH)
    assert_same_tensors(run(job, tmp_path)["gradients"], by_hand(job)["gradients"])


@pytest.mark.slow
@pytest.mark.parametrize("prepared", [False, True])
def test_grpo_trains_the_indexers(prepared, tmp_path):
    sft = trainer_of(Job("sft", cp=None), tmp_path)
    model, before = model_of(Job()), weights_of(sft.model)
    arguments = trl.GRPOConfig(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=2,
        num_generations=2,
        logging_steps=1,
        max_completion_length=8,
        learning_rate=1e-2,
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
        args=arguments,
        train_dataset=sft.train_dataset.from_dict({"prompt": ["<20><21><22><23>" * 12] * 4}),
        processing_class=sft.processing_class,
    )
    (prepare_trainer(trainer) if prepared else trainer).train()
    after = weights_of(model)
    assert not any(torch.equal(after[name], before[name]) for name in before if "indexer" in name)
    assert prepared == any("kl" in entry for entry in trainer.state.log_history)


def example(folder):
    options = ["--cp", "2", "--steps", "2", "--length", "256", "--topk", "2", "--block-size", "32"]
    return runpy.run_path(str(EXAMPLE))["main"]([*options, "--output", str(folder)])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="each rank would take a GPU of its own")
def test_the_example(tmp_path):
    log = run_ranks(2, example, tmp_path)[0]
    assert 0 < log["loss"] < 4
    assert log["kl"] > 0
    assert from_pretrained(tmp_path).model.msa.topk == 2
