"""Converted models under other people's training code."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

from msa_dist import from_pretrained
from msa_dist.nn import is_indexer_parameter, recompute_layers
from tests.nn.models import assert_same_tensors, gradients, sparse_model, tokens


@pytest.mark.parametrize(("batch_size", "accumulation"), [(4, 1), (1, 4)])
def test_transformers_trainer_takes_the_step_of_the_whole_batch(batch_size, accumulation, tmp_path):
    ids, model = tokens(4, 50), sparse_model(index_share="FS")
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    loss = model(ids, labels=ids).loss
    loss.backward()
    expected = gradients(model)
    arguments = TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        gradient_checkpointing=True,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0.0,
        report_to="none",
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row, "unused": 0} for row in ids]
    trainer = Trainer(model, arguments, train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors({name: before[name] - p for name, p in model.named_parameters()}, expected, 1e-3)
    assert trainer.predict(rows).predictions.shape[:2] == ids.shape
    assert torch.equal(from_pretrained(tmp_path / "checkpoint-1")(ids).logits, model(ids).logits)


def test_lora_trains_and_is_saved_together_with_the_indexers(tmp_path):
    ids = tokens(1, 70)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], modules_to_save=["indexer"])
    model = get_peft_model(sparse_model(index_share="FS"), lora)
    recompute_layers(model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert sum(map(is_indexer_parameter, trained)) == 2 * 4
    assert all(("lora_" in name) != is_indexer_parameter(name) for name in trained)
    before = {name: p.detach().clone() for name, p in trained.items()}
    optimizer = torch.optim.SGD(trained.values(), lr=0.5)
    for _ in range(2):
        model(ids, labels=ids, return_logits=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not any(torch.equal(p, before[name]) for name, p in trained.items())

    expected = model(ids).logits
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(sparse_model(index_share="FS"), tmp_path / "adapter")
    assert torch.equal(loaded(ids).logits, expected)
    generated = loaded.generate(input_ids=ids, max_new_tokens=2, do_sample=False)
    assert generated[0, 70] == expected[0, -1].argmax()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(from_pretrained(tmp_path / "merged")(ids).logits, expected, atol=1e-4, rtol=0)
