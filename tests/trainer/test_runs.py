"""Prepared trainers on two ranks beyond one step: predictions, resuming, and what they refuse."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl

from msa_dist import convert, from_pretrained, prepare_trainer
from msa_dist.nn import fuse_layers, is_indexer_parameter
from tests.nn.models import M3, assert_same_tensors, tiny_config
from tests.ranks import run_ranks
from tests.train.vocabularies import SIZE, trained_tokenizer
from tests.trainer.jobs import (
    INDEX_WEIGHT,
    RATE,
    Job,
    by_hand,
    collate,
    dense_base,
    labelled,
    model_of,
    records,
    run,
    text,
    tokenizer,
    trainer_of,
    weights_of,
)

EXAMPLE = Path(__file__).parents[2] / "examples/trl_sft.py"
ROWS = [{name: x[:40] for name, x in labelled(record).items()} for record in records()[:7]]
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
    model = model_of(job)
    model.save_pretrained(folder / "sparse")  # which TRL loads with plain transformers
    dist.barrier()
    model.config._name_or_path = str(folder / "sparse")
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
        "recurrence that msa_dist does not compute": lambda: trainer_of(Job(family="jamba"), folder),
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


def test_dpos_m3_reference_routes_as_the_model_does(tmp_path):
    job = Job("dpo", cp=1, family=M3)
    model, reference = convert(dense_base(job).bfloat16()), dense_base(job).bfloat16()
    trainer_of(job, tmp_path, model, ref_model=reference)
    hidden = torch.randn(50, model.config.hidden_size).bfloat16()
    ours, theirs = (x.model.layers[-1].mlp.gate(hidden) for x in (model, reference))
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["minimax_m2", M3])
def test_dpos_reference_in_bf16_has_the_models_routing_biases_and_fusion(family, tmp_path):
    job = Job("dpo", cp=1, family=family)
    saved = convert(dense_base(job))
    for name, bias in saved.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(5, 0.05)
    saved.save_pretrained(tmp_path / "model")
    model = from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    fuse_layers(model)
    reference = type(model).from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    trainer_of(job, tmp_path, model, ref_model=reference)
    ids = torch.randint(12, 80, (1, 60))
    with torch.no_grad():
        torch.testing.assert_close(reference.eval()(ids).logits, model.eval()(ids).logits, rtol=0, atol=0)


def test_a_dense_reference_with_another_rope_is_refused(tmp_path):
    job = Job("dpo", cp=1)
    (reference := dense_base(job)).config.rope_parameters["rope_theta"] *= 2
    with pytest.raises(ValueError, match="but the reference's is"):
        trainer_of(job, tmp_path, ref_model=type(reference)(reference.config))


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
    with pytest.warns(UserWarning, match="no indexer requires gradients"):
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


def indexer_gradients_by_hand(micro_batches):
    """Only the index loss reaches the indexers, whatever the policy's loss is. Returns that loss too."""
    model, losses = model_of(Job()), []
    for batch in micro_batches:
        ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        losses.append(model(ids, attention_mask=mask).kl)
    kl = torch.stack(losses).mean()
    indexers = {name: p for name, p in model.named_parameters() if is_indexer_parameter(name)}
    gradients = torch.autograd.grad(INDEX_WEIGHT * kl, list(indexers.values()))
    return dict(zip(indexers, gradients, strict=True)), kl.item()


@pytest.mark.parametrize(("prepared", "accumulation"), [(False, 1), (True, 2)])
def test_grpo_trains_the_indexers(prepared, accumulation, tmp_path):
    model, micro_batches = model_of(Job()), []
    before = weights_of(model)
    arguments = trl.GRPOConfig(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        num_generations=2,
        max_completion_length=8,
        optim="sgd",
        learning_rate=RATE,
        max_grad_norm=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args=arguments,
        train_dataset=datasets.Dataset.from_list(
            [{"prompt": text(x["chosen"][:-1])} for x in records()[3:5]]
        ),
        processing_class=tokenizer(),
    )

    def noted(batch, generate=trainer._prepare_inputs):
        micro_batches.append(generate(batch))
        return micro_batches[-1]

    trainer._prepare_inputs = noted
    (prepare_trainer(trainer) if prepared else trainer).train()
    assert len(micro_batches) == accumulation
    after, (expected, kl) = weights_of(model), indexer_gradients_by_hand(micro_batches)
    assert all(gradient.any() for gradient in expected.values())
    assert_same_tensors({name: (before[name] - after[name]) / RATE for name in expected}, expected)
    logged = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
    assert logged == pytest.approx([kl] if prepared else [], rel=1e-4)


def example(folder, *more):
    options = ["--cp", "2", "--steps", "2", "--length", "256", "--topk", "2", "--block-size", "32"]
    return runpy.run_path(str(EXAMPLE))["main"]([*options, "--output", str(folder), *more])


without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="each rank would take a GPU of its own")


@pytest.mark.slow
@without_gpu
def test_the_example(tmp_path):
    """Weights this small give every token the same probability."""
    sizes = {"vocab_size": SIZE, "num_hidden_layers": 2, "initializer_range": 0.02}
    transformers.AutoModelForCausalLM.from_config(tiny_config(**sizes)).save_pretrained(tmp_path / "dense")
    trained_tokenizer("byte-level").save_pretrained(tmp_path / "dense")
    log = run_ranks(2, example, tmp_path / "sparse", "--model", str(tmp_path / "dense"))[0]
    assert log["loss"] == pytest.approx(math.log(SIZE), rel=0.02)
    assert log["kl"] > 0
    assert from_pretrained(tmp_path / "sparse").model.msa.topk == 2


@pytest.mark.slow
@pytest.mark.long
@without_gpu
def test_the_example_on_its_pretrained_model(tmp_path):
    log = run_ranks(2, example, tmp_path)[0]
    assert 0 < log["loss"] < 4
    assert log["kl"] > 0
    assert from_pretrained(tmp_path).model.msa.topk == 2
