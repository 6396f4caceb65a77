"""A prepared trainer's warm-up and indexer rate, against the same steps made by hand."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from msa_dist import convert, prepare_trainer
from msa_dist.models import rates
from msa_dist.nn import is_indexer_parameter
from tests.nn.models import BLOCK, assert_same_tensors, dense_model
from tests.ranks import run_ranks
from tests.trainer.jobs import Job, collate, forget_accelerator, labelled, records, trainer_of, weights_of

PIECE, LR, INDEXER_LR = 4 * BLOCK, 0.5, 3.0  # with a topk of 1
STEADY = {"learning_rate": LR, "lr_scheduler_type": "constant", "warmup_steps": 0}
SAVING = {"save_strategy": "steps", "save_steps": 1}
ADAM = STEADY | {"optim": "adamw_torch", "learning_rate": 1e-4, "max_steps": 20, "adam_epsilon": 1e-4}


def new_model():
    forget_accelerator()
    return convert(dense_model(num_hidden_layers=2), topk=1, block_size=BLOCK, backend="torch")


def by_hand():
    """A warm-up step and a sparse one."""
    model, batch = new_model(), collate(list(map(labelled, records())))
    assert batch["input_ids"].shape[1] > PIECE
    # RoPE is relative, so a piece of a document attends as a document of its own would.
    in_pieces = {"position_ids": torch.arange(batch["input_ids"].shape[1])[None] % PIECE, "dense": True}
    for extra in (in_pieces, {}):
        model.zero_grad()
        model(**batch, **extra).loss.backward()
        for name, weight in model.named_parameters():
            weight.data -= weight.grad * (INDEXER_LR if is_indexer_parameter(name) else LR * (not extra))
    return weights_of(model)


def prepared(job, folder, **choices):
    return prepare_trainer(trainer_of(replace(job, cp=None), folder, new_model()), cp=job.cp, **choices)


def unbroken_and_resumed(engines, folder):
    """For each engine: the weights after SGD, after Adam, and after Adam resumed within the warm-up."""

    def weights(job, name, checkpoint=None, **choices):
        trainer = prepared(job, folder / job.engine / name, **choices)
        trainer.train(resume_from_checkpoint=checkpoint and str(folder / job.engine / checkpoint))
        return weights_of(trainer.model)

    results = []
    for engine in engines:
        sgd = Job(engine=engine, arguments=STEADY | {"gradient_accumulation_steps": 4})
        adam = Job(engine=engine, arguments=ADAM | SAVING | {"max_steps": 3})
        plain = weights(sgd, "sgd", warmup_steps=1, indexer_lr=INDEXER_LR)
        results.append(
            (plain, weights(adam, "adam", warmup_steps=2), weights(adam, "again", "adam/checkpoint-1"))
        )
    return results


@pytest.mark.parametrize(
    "engines", [["ddp"], pytest.param(["zero2", "zero3", "fsdp"], marks=pytest.mark.slow)], ids=" ".join
)
def test_the_steps_are_those_made_by_hand_and_a_resumed_run_keeps_the_choices(engines, tmp_path):
    expected = by_hand()
    results = run_ranks(2, unbroken_and_resumed, engines, tmp_path)[0]
    for plain, unbroken, resumed in results:
        assert_same_tensors(plain, expected)
        torch.testing.assert_close(unbroken, results[0][1], rtol=0, atol=2e-6)  # a step of Adam is 1e-4
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


class StopsAndNotes(transformers.TrainerCallback):
    def __init__(self, last):
        self.last, self.weights = last, []

    def on_step_end(self, args, state, control, model, **_):
        self.weights.append(weights_of(model))
        control.should_training_stop = state.global_step == self.last


def largest_changes(trainer, steps, **options):
    """In each step: of the backbone, and of the indexers."""
    notes = StopsAndNotes(steps)
    notes.weights.append(weights_of(trainer.model))
    trainer.add_callback(notes)
    trainer.train(**options)
    return [
        [
            max((new[x] - old[x]).abs().max().item() for x in new if is_indexer_parameter(x) == kind)
            for kind in (0, 1)
        ]
        for old, new in zip(notes.weights, notes.weights[1:], strict=False)
    ]


def test_by_default_new_indexers_get_a_tenth_of_the_steps_and_their_own_rate(tmp_path):
    trainer = prepared(Job(cp=1, arguments=ADAM), tmp_path)
    rate = rates.indexer_rate(trainer.model, trained=False)[0]
    changes = largest_changes(trainer, 3)
    assert rate > 1e-3
    assert changes[0] == [0, pytest.approx(rate, rel=0.05)]
    assert [backbone for backbone, _ in changes[1:]] == [0, pytest.approx(1e-4, rel=0.05)]

    again = prepare_trainer(trainer_of(Job(cp=None, arguments=ADAM), tmp_path, trainer.model))
    assert largest_changes(again, 1) == [pytest.approx([1e-4, rate / 10], rel=0.1)]


def test_a_checkpoint_from_before_the_choices_goes_on_as_it_began(tmp_path):
    largest_changes(trainer_of(Job(cp=None, arguments=ADAM | SAVING), tmp_path, new_model()), 1)
    for step in (1, 2):
        trainer, checkpoint = prepared(Job(cp=1, arguments=ADAM | SAVING), tmp_path), f"checkpoint-{step}"
        largest_changes(trainer, step + 1, resume_from_checkpoint=str(tmp_path / checkpoint))
    stored = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["stateful_callbacks"]
    assert stored["msa_dist"] == {"warmup_steps": 0, "indexer_lr": None, "own_groups": False}


def test_an_optimizer_of_the_users_keeps_its_rates_and_still_warms_up(tmp_path):
    def with_own_optimizer(**choices):
        model = new_model()
        own = torch.optim.AdamW(model.parameters(), lr=1e-3), None
        trainer = trainer_of(Job(cp=None, arguments=ADAM), tmp_path, model, optimizers=own)
        return prepare_trainer(trainer, **choices)

    assert largest_changes(with_own_optimizer(), 1) == [[0, pytest.approx(1e-3, rel=0.05)]]
    with pytest.raises(ValueError, match="give the indexers a parameter group of their own"):
        with_own_optimizer(indexer_lr=0.1).train()
