"""The manual's example, with local tasks in place of the one that it would download."""

import json
import subprocess
import sys

import pytest
import torch

from msa_dist import convert
from tests.nn.models import dense_model, perturb
from tests.test_docs import blocks, execute
from tests.train.vocabularies import SIZE, trained_tokenizer

# Of unequal lengths, so that a batch is padded.
TEXTS = [" ".join(str(number**3) for number in range(count)) for count in (30, 21)]
TARGET, NEW_TOKENS = " 7 foxes", 5


def local_task(output_type, metric, **more):
    import datasets

    rows = datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": TEXTS}))
    task = {"task": output_type, "output_type": output_type, "metric_list": [{"metric": metric}]}
    task |= {"custom_dataset": lambda **_: rows, "test_split": "test"}
    return task | {"doc_to_text": "text", "doc_to_target": TARGET} | more


@torch.no_grad()
def by_hand(model, tokenizer, text, dense):
    start, ids = len(tokenizer.encode(text)), torch.tensor([tokenizer.encode(text + TARGET)])
    log_probs = model(ids, dense=dense, use_cache=False).logits[0, start - 1 : -1].log_softmax(-1)
    likelihood, ids = log_probs.gather(1, ids[0, start:, None]).sum().item(), ids[:, :start]
    for _ in range(NEW_TOKENS):
        ids = torch.cat([ids, model(ids, dense=dense, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return likelihood, tokenizer.decode(ids[0, start:], skip_special_tokens=True)


@pytest.fixture
def tokenizer():
    return trained_tokenizer("byte-level")


@pytest.fixture
def model(tokenizer, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model = perturb(convert(dense_model(vocab_size=SIZE), topk=2, block_size=16), seed=2).eval()
    model.save_pretrained("exports/full")
    tokenizer.save_pretrained("exports/full")
    return model


@pytest.mark.slow
def test_our_command_scores_it_sparse_and_the_plain_one_says_what_it_is(model, tokenizer, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    task = {key: x for key, x in local_task("loglikelihood", "acc").items() if key != "custom_dataset"}
    task |= {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "."},
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    options = ["--model_args=pretrained=exports/full", "--tasks=task.yaml", "--device=cpu", "--batch_size=2"]
    options += ["--log_samples", "--output_path=out"]
    subprocess.run([sys.executable, "-m", "msa_dist", "lm-eval", *options], check=True)
    (samples,) = tmp_path.glob("out/**/samples_*.jsonl")
    for line, text in zip(samples.read_text().splitlines(), TEXTS, strict=True):
        found = float(json.loads(line)["filtered_resps"][0][0])
        assert found == pytest.approx(by_hand(model, tokenizer, text, dense=False)[0], rel=1e-5)

    dense = [
        sys.executable,
        "-m",
        "msa_dist",
        "lm-eval",
        f"{options[0]},attn_implementation=sdpa",
        *options[1:],
    ]
    assert "always runs sparse" in subprocess.run(dense, capture_output=True, text=True).stderr

    plain = subprocess.run([sys.executable, "-m", "lm_eval", *options], capture_output=True, text=True)
    assert plain.returncode
    assert "sparse attention, which needs msa_dist.from_pretrained" in plain.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the example would run in bf16")
def test_it_scores_the_sparse_model_and_on_request_its_dense_twin(model, tokenizer, monkeypatch):
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.tasks import TaskManager

    def on_local_tasks(model, tasks=None, **keywords):
        greedy = {"until": ["never"], "max_gen_toks": NEW_TOKENS, "do_sample": False}
        tasks = [
            local_task("loglikelihood", "acc"),
            local_task("generate_until", "exact_match", generation_kwargs=greedy),
        ]
        manager = TaskManager(include_defaults=False)
        return simple_evaluate(model, tasks=tasks, task_manager=manager, **keywords)

    monkeypatch.setattr("lm_eval.simple_evaluate", on_local_tasks)
    sparse = execute(blocks("docs/evaluation.md", "python"), {})["results"]
    twin = on_local_tasks("hf", model_args="pretrained=exports/full,attn_implementation=sdpa", device="cpu")
    for number, text in enumerate(TEXTS):
        expected = [by_hand(model, tokenizer, text, dense) for dense in (False, True)]
        assert expected[0][0] != pytest.approx(expected[1][0], rel=1e-3)
        assert expected[0][1] != expected[1][1]
        for results, (likelihood, generated) in zip((sparse, twin), expected, strict=True):
            found = {task: rows[number]["filtered_resps"][0] for task, rows in results["samples"].items()}
            assert found["loglikelihood"][0] == pytest.approx(likelihood, rel=1e-5)
            assert found["generate_until"] == generated
