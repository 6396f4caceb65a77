import json
import math
import shutil

import pytest
import torch
import transformers
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, ByT5Tokenizer

from msa_dist import convert
from msa_dist.cli import main
from msa_dist.evaluate import plots, retrieval
from msa_dist.evaluate.options import SetupOptions
from msa_dist.evaluate.setup import Setup
from msa_dist.evaluate.tasks import draw_prompt
from msa_dist.recipe.keys import DataRecipe
from tests.evaluate.definitions import mean_loss
from tests.evaluate.test_search import every_candidate_in_every_round
from tests.nn.models import dense_model, perturb, tokens
from tests.ranks import MSA_DIST, python, torchrun

LENGTH = 128
DOCUMENTS = [tokens(length, seed=length) + 3 for length in (40, 300, 130)]
# What is measured: the whole stretches of the documents.
STRETCHES = [DOCUMENTS[1][:128], DOCUMENTS[1][128:256], DOCUMENTS[2][:128]]


@pytest.fixture(scope="module")
def model():
    return perturb(convert(dense_model(vocab_size=259), topk=2, block_size=16), seed=2).eval()


@pytest.fixture(scope="module")
def inputs(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, saved in (("sparse", model), ("dense", dense_model(vocab_size=259))):
        saved.save_pretrained(folder / name)
        ByT5Tokenizer(extra_ids=0).save_pretrained(folder / name)
    (folder / "data.jsonl").write_text("".join(f'{{"input_ids": {ids.tolist()}}}\n' for ids in DOCUMENTS))
    (folder / "run").mkdir()
    (folder / "run/recipe.yaml").touch()
    return folder


def command(name, inputs, *options, model="sparse"):
    data = ("--data.path", inputs / "data.jsonl", "--data.cache_dir", inputs / "cache")
    return [str(word) for word in (name, inputs / model, *data, "--device", "cpu", *options)]


def evaluate(inputs, folder, *options, model="sparse"):
    main(command("eval", inputs, "--output_dir", folder, *options, model=model))
    return json.loads((folder / "eval.json").read_text())


def loss_by_hand(model, **keywords):
    documents = [{"input_ids": ids, "labels": ids} for ids in STRETCHES]
    return mean_loss(lambda ids: model(ids[None], use_cache=False, **keywords).logits[0], documents)


def test_eval_prints_writes_and_plots_its_figures(model, inputs, tmp_path, capsys):
    report = evaluate(inputs, tmp_path, "--passkey.lengths", "[160, 128]", "--passkey.depths", "[0.5]")
    perplexity = report["perplexity"]
    assert (report["seq_len"], report["sequences"]) == (LENGTH, 3)
    assert perplexity["sparse"] == pytest.approx(math.exp(loss_by_hand(model)), rel=1e-4)
    assert perplexity["dense"] == pytest.approx(math.exp(loss_by_hand(model, dense=True)), rel=1e-4)
    assert report["mean"]["kl"] == pytest.approx(model(torch.stack(STRETCHES)).kl.item() / 4, rel=1e-4)
    assert [(row["length"], row["attention"]) for row in report["passkey"]] == [
        (length, attention) for length in (128, 160) for attention in ("sparse", "dense", "window")
    ]
    printed = capsys.readouterr().out
    assert f"window: perplexity {perplexity['window']:.4f}" in printed
    assert f"{report['mean']['score_recall']:.3f}" in printed
    for name in ("perplexity", "layers", "selection", "passkey"):
        assert imread(tmp_path / f"{name}.png").std() > 0

    report = evaluate(inputs, tmp_path, "--queries", 0, "--passkey.trials", 0, "--baselines", "[]")
    assert report["perplexity"] == {"sparse": perplexity["sparse"]}
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "eval.json",
        "perplexity.png",
        "positions.png",
    ]


def test_eval_reports_the_loss_by_position_and_the_divergence(model, inputs, tmp_path):
    only = ("--queries", 0, "--passkey.trials", 0, "--baselines", "[]")
    report = evaluate(inputs, tmp_path, *only, "--original", inputs / "dense")
    ids = torch.stack(STRETCHES)
    original = AutoModelForCausalLM.from_pretrained(inputs / "dense")
    ours, theirs = (x(ids).logits[:, :-1].log_softmax(-1) for x in (model, original))
    expected = {
        "kl": (theirs.exp() * (theirs - ours)).sum(-1).mean().item(),
        "same_token": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
    }
    assert report["divergence"] == pytest.approx(expected, rel=1e-4)
    losses = -ours.gather(2, ids[:, 1:, None])[..., 0]
    expected = [[8 * part + 4.0, x.mean().item()] for part, x in enumerate(losses.split(8, dim=1))]
    torch.testing.assert_close(report["loss_by_position"]["sparse"], expected, rtol=1e-4, atol=0)


def test_eval_asks_many_questions_in_a_prompt(inputs, tmp_path, capsys):
    many = [x for name in ("needles", "quotes") for x in (f"--{name}.lengths", "[450]", f"--{name}.count", 3)]
    report = evaluate(
        inputs, tmp_path, *many, "--queries", 0, "--passkey.trials", 0, "--baselines", "[dense]"
    )
    for name in ("needles", "quotes"):
        assert [(x["attention"], x["questions"]) for x in report[name]] == [("sparse", 6), ("dense", 6)]
    assert f"{report['quotes'][0]['ratio']:.3f}" in capsys.readouterr().out
    assert imread(tmp_path / "depths.png").std() > 0
    with pytest.raises(SystemExit, match="quotes needs 500 tokens of text, and the data has 470"):
        evaluate(inputs, tmp_path, "--quotes.lengths", "[500]")
    with pytest.raises(SystemExit, match=r"too short.*raise needles\.lengths, or lower needles\.count"):
        evaluate(inputs, tmp_path, "--needles.trials", 1)


def test_the_search_scores_retrieval_by_default(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("msa_dist.evaluate.many.USUAL_FROM", 256)
    options = "--seq_len", 280, "--needles.count", 2, "--quotes.count", 2, "--indexers", 3
    main(command("search-share", inputs, *options, "--output", tmp_path / "search.json"))
    for step in json.loads((tmp_path / "search.json").read_text())["steps"]:
        assert step["loss"] == pytest.approx(step["text"] + 0.1 * (step["needles"] + step["quotes"]))


def test_passkey_accuracy_is_the_share_of_right_trials(inputs, tmp_path, monkeypatch):
    prompts = []

    def right_once_when_dense(runner, prompt, attention):
        prompts.append(tuple(prompt["input_ids"].tolist()))
        return attention == "dense" and prompts[-1] == prompts[0], 2.0

    monkeypatch.setattr(retrieval, "score_answer", right_once_when_dense)
    options = ("--passkey.lengths", "[1000]", "--passkey.depths", "[0]", "--passkey.trials", 4)
    rows = evaluate(inputs, tmp_path, *options, "--plots", "false", "--queries", 0)["passkey"]
    assert {row["attention"]: row["accuracy"] for row in rows} == {"sparse": 0, "dense": 0.25, "window": 0}
    assert prompts[::3] == prompts[1::3] == prompts[2::3]
    assert rows[1]["interval"] == pytest.approx([0.0456, 0.6994], abs=1e-4)
    assert [len(prompt) for prompt in set(prompts)] == [1000] * 4  # longer than all the text


def test_tasks_compare_attentions_on_the_same_trials(inputs, tmp_path, monkeypatch, capsys):
    def run(*options):
        prompts, outcomes = {"sparse": [], "dense": []}, {"sparse": "10000", "dense": "01110"}

        def score(runner, prompt, attention):
            prompts[attention].append(tuple(prompt["input_ids"].tolist()))
            return outcomes[attention][(len(prompts[attention]) - 1) % 5] == "1", 2.0

        monkeypatch.setattr(retrieval, "score_answer", score)
        only = ("--passkey.trials", 0, "--queries", 0, "--baselines", "[dense]", "--sequences", 1)
        report = evaluate(inputs, tmp_path, *only, "--tasks.lengths", "[300]", *options)
        assert prompts["sparse"] == prompts["dense"]
        return report["tasks"], prompts["dense"]

    rows, prompts = run("--tasks.trials", 5)
    assert [(row["task"], row["attention"], row["accuracy"], row["outcomes"]) for row in rows] == [
        (task, *scores)
        for task in ("passkey", "multikey", "multivalue", "variables")
        for scores in (("sparse", 0.2, "10000"), ("dense", 0.6, "01110"))
    ]
    assert [row.get("minus_dense") for row in rows] == [-0.4, None] * 4
    assert "0.200  0.036 to 0.624   2.000       -0.400  -0.938 to +0.367" in capsys.readouterr().out
    assert imread(tmp_path / "tasks.png").std() > 0
    assert [len(prompt) for prompt in set(prompts)] == [300] * 20

    fewer = ("--tasks.trials", 2, "--tasks.names", "[multikey]", "--plots", "false")
    assert run(*fewer)[1] == prompts[5:7]
    assert not {x[-5:] for x in run(*fewer, "--seed", 1)[1]} & {x[-5:] for x in prompts}


def test_a_dense_model_is_converted_with_the_settings_given(inputs, tmp_path):
    settings = ("--topk", 3, "--block_size", 32, "--index_share", 2, "--seq_len", LENGTH)
    report = evaluate(inputs, tmp_path, *settings, "--plots", "false", "--passkey.trials", 0, model="dense")
    assert (report["pattern"], report["topk"], report["block_size"]) == ("FSFS", 3, 32)
    assert report["loss"]["dense"] == pytest.approx(loss_by_hand(dense_model(vocab_size=259)), rel=1e-5)


def test_sequences_are_full_and_come_from_as_many_documents_as_they_can(inputs):
    def sample(**options):
        data = DataRecipe(path=str(inputs / "data.jsonl"), cache_dir=str(inputs / "cache"))
        setup = Setup(SetupOptions(model=str(inputs / "sparse"), data=data, **options))
        return sorted(document["input_ids"][0].tolist() for document in setup.documents)

    assert sample(sequences=2) == sorted(ids[:LENGTH].tolist() for ids in DOCUMENTS[1:])
    assert [len(ids) for ids in sample(concatenate=True, seq_len=200)] == [200, 200]


def test_search_share_finds_the_greedy_pattern(model, inputs, tmp_path, capsys):
    main(command("search-share", inputs, "--indexers", 1, "--output", tmp_path / "new/search.json"))
    found = json.loads((tmp_path / "new/search.json").read_text())
    expected = every_candidate_in_every_round("FFFF", lambda each: loss_by_hand(model, index_share=each), 1)
    assert [(step["pattern"], pytest.approx(step["loss"], rel=1e-5)) for step in found["steps"]] == expected
    assert found["pattern"] == "FSSS"
    assert "--model.index_share FSSS" in capsys.readouterr().out


@pytest.mark.slow
def test_search_share_weighs_the_answers_of_other_prompts_than_evals(model, inputs, tmp_path, monkeypatch):
    drawn = {}

    def draw(task, tokenizer, filler, seed):
        return drawn.setdefault((task, seed), draw_prompt(task, tokenizer, filler, seed))

    def answers_by_hand(pattern):
        return mean_loss(lambda ids: model(ids[None], index_share=pattern).logits[0], list(drawn.values()))

    monkeypatch.setattr("msa_dist.evaluate.retrieval.draw_prompt", draw)
    tasks = ("--tasks.names", "[passkey]", "--tasks.trials", 2)
    main(command("search-share", inputs, *tasks, "--tasks.weight", 5, "--output", tmp_path / "search.json"))
    steps = json.loads((tmp_path / "search.json").read_text())["steps"]
    expected = every_candidate_in_every_round(
        "FFFF", lambda each: loss_by_hand(model, index_share=each) + 5 * answers_by_hand(each), 3
    )
    assert [(step["pattern"], pytest.approx(step["loss"], rel=1e-5)) for step in steps] == expected
    assert steps[1]["answers"] == pytest.approx(answers_by_hand(steps[1]["pattern"]), rel=1e-5)
    assert len(drawn) == 2

    evaluate(inputs, tmp_path, *tasks, "--passkey.trials", 0, "--baselines", "[]", "--plots", "false")
    assert len({tuple(prompt["labels"].tolist()) for prompt in drawn.values()}) == 4


def test_metrics_are_plotted_without_a_model(tmp_path, monkeypatch):
    rows = [
        {"step": 1, "phase": "warmup", "loss": 3.0, "kl": 1.0, "grad_norm": None},
        {"step": 2, "phase": "sparse", "loss": 2.0, "kl": 0.5, "grad_norm": 1.0, "eval_loss": 2.5},
    ]
    (tmp_path / "metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "lo'
    )
    drawn, panels = [], plots._panels
    monkeypatch.setattr(plots, "_panels", lambda count: drawn.append(panels(count)) or drawn[0])
    main(["eval", "--metrics", str(tmp_path), "--output_dir", str(tmp_path / "plots")])
    assert imread(tmp_path / "plots/metrics.png").std() > 0
    assert {line.get_label(): line.get_xydata().tolist() for line in drawn[0][1][0].lines} == {
        "training": [[1, 3], [2, 2]],
        "held out": [[2, 2.5]],
        "next phase": [[1.5, 0], [1.5, 1]],
    }


@pytest.mark.parametrize(
    ("name", "model_name", "options", "message"),
    [
        ("eval", "run", [], "first run msa-dist export"),
        ("eval", "sparse/config.json", [], "is a file"),
        ("eval", "sparse", ["--seq_len", 32], "would never be sparse"),
        ("eval", "sparse", ["--seq_len", 400], "no stretch of 400 tokens"),
        ("eval", "sparse", ["--seq_len", 500, "--concatenate", "true"], "no stretch of 500 tokens"),
        ("eval", "sparse", ["--sequences", 0], "sequences is 0"),
        ("eval", "sparse", ["--index_share", "DDDD"], "every layer of the model is dense"),
        ("eval", "sparse", ["--passkey.lengths", "[50]"], "too short"),
        ("eval", "sparse", ["--passkey.depths", "[50]"], "from 0 to 1"),
        ("eval", "sparse", ["--tasks.trials", 1], "too short.*raise tasks.lengths"),
        ("eval", "sparse", ["--tasks.trials", 1, "--tasks.names", "[]"], "tasks.names is empty"),
        ("eval", "sparse", ["--tasks.trials", -1], "tasks.trials is -1"),
        ("eval", "sparse", ["--head_degree", 2], "must divide"),
        ("eval", "sparse", ["--metrics", "data.jsonl"], "holds no metrics"),
        ("eval", "sparse", ["--metrics", "run"], "cannot be read"),
        ("eval", "sparse", ["--output_dir", "data.jsonl"], "cannot write"),
        ("search-share", "sparse", ["--indexers", 5], "from 1 to the 4"),
        ("search-share", "sparse", ["--tasks.trials", 1], "too short.*raise tasks.lengths"),
        ("search-share", "sparse", ["--tasks.weight", 0], "tasks.weight is 0"),
        ("search-share", "sparse", ["--output", "run"], "is a folder"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(
    inputs, monkeypatch, name, model_name, options, message
):
    monkeypatch.chdir(inputs)
    monkeypatch.delattr("msa_dist.engines.model.build_model")
    with pytest.raises(SystemExit, match=message):
        main(command(name, inputs, *options, model=model_name))


def test_what_would_fail_after_the_model_has_run_is_refused_before(inputs, tmp_path, monkeypatch):
    monkeypatch.delattr("msa_dist.engines.model.build_model")
    shutil.copy(inputs / "sparse/config.json", tmp_path)
    with pytest.raises(SystemExit, match=r"original: .* has no model\.safetensors"):
        main(command("eval", inputs, "--original", tmp_path, "--output_dir", tmp_path / "out"))
    transformers.GPT2Config(n_layer=1, n_positions=512, attn_pdrop=0.0).save_pretrained(tmp_path / "gpt2")
    longer = ["--tokenizer=bytes", "--topk=2", "--block_size=16", "--passkey.lengths=[256, 513]"]
    with pytest.raises(SystemExit, match="has only 512 positions"):
        main(command("eval", inputs, *longer, model=tmp_path / "gpt2"))


@pytest.mark.slow
def test_torchrun_reports_what_one_process_does(inputs, tmp_path):
    options = (
        "--passkey.lengths",
        "[150]",
        "--strategy",
        "ring",
        "--tasks.lengths",
        "[290]",
        "--tasks.trials",
        1,
    )
    expected = evaluate(inputs, tmp_path / "alone", *options)
    arguments = command("eval", inputs, *options, "--output_dir", tmp_path)
    with python(*torchrun(2), MSA_DIST, *arguments, output=tmp_path / "printed") as launcher:
        assert launcher.wait() == 0
    found = json.loads((tmp_path / "eval.json").read_text())
    assert (tmp_path / "printed").read_text().count("sparse: perplexity") == 1
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert found["mean"] == pytest.approx(expected["mean"], rel=1e-4)
    assert len(found["tasks"]) == 12
    for row, alone in zip(*(x["passkey"] + x["tasks"] for x in (found, expected)), strict=True):
        assert row == alone | {"loss": pytest.approx(alone["loss"], rel=1e-4)}


@pytest.mark.gpu
def test_the_gpu_reports_what_the_cpu_does(inputs, tmp_path):
    options = ("--passkey.lengths", "[150]", "--plots", "false", "--dtype", "bfloat16")
    expected = evaluate(inputs, tmp_path, *options)
    found = evaluate(inputs, tmp_path, *options, "--device", "cuda")
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.02)
    assert found["mean"] == pytest.approx(expected["mean"], rel=0.05)
