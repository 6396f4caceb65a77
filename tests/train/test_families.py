"""Recipes on families other than Llama."""

import pytest
import torch
import transformers

from msa_dist import from_pretrained
from msa_dist.cli import main
from msa_dist.errors import UserError
from msa_dist.plan.checks import Family, check_against_family
from msa_dist.recipe.model_config import examine, load_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import family_model
from tests.nn.models import assert_same_tensors
from tests.ranks import run_ranks
from tests.train.runs import PlainRun, assert_same_metrics, options, read_metrics, run_each, whole_batch

RUNS = {
    "granite": {"parallel.cp": 2, "parallel.zero_stage": 3, "memory.recompute": True, "memory.mlp_tiles": 2},
    "qwen3_moe": {"parallel.cp": 2, "parallel.zero_stage": 2},
    "phi3": {"parallel.cp": 1, "parallel.pipeline": 2, "train.micro_batch_size": 2},
    "gpt_oss": {"parallel.cp": 2, "parallel.zero_stage": 3, "memory.recompute": True},
}
WINDOWS_ONLY = {"model.index_share": None, "warmup.steps": 0, "parallel.cp": 2, "parallel.zero_stage": 3}
# At their default of 1 these would go untested, and the scores be so large that rounding steers the run.
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 3.0,
}
OVERRIDES = {
    "granite": MULTIPLIERS,
    "gpt_oss": {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] + ["full_attention"] * 3},
}


def options_of(family, inputs, folder, changes, **overrides):
    sizes = {"vocab_size": 261, "num_hidden_layers": 3, "num_key_value_heads": 2}
    family_model(family, **sizes | overrides).save_pretrained(folder / family)
    return options(inputs, folder / f"{family}-run", {"model.path": folder / family, **changes})


@pytest.fixture(scope="module")
def trained(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    runs = {
        family: options_of(family, inputs, folder, changes, **OVERRIDES.get(family, {}))
        for family, changes in (RUNS | {"mistral": WINDOWS_ONLY}).items()
    }
    run_ranks(2, run_each, list(runs.values()))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", RUNS)
def test_two_ranks_train_them_as_one_process_does(family, trained, inputs, tmp_path):
    plain = PlainRun(options(inputs, tmp_path, {"model.path": trained / family}))
    assert_same_metrics(trained / f"{family}-run", plain.metrics, rtol=1e-4)
    plain.assert_same_updates(trained / f"{family}-run")


_KINDS = ["sliding_attention", "full_attention", "full_attention", "sliding_attention", "full_attention"]
GEMMA4 = {"num_hidden_layers": 5, "layer_types": _KINDS, "vocab_size_per_layer_input": 261}
GEMMA4 |= {"per_layer_config": {layer: {"head_dim": 32} for layer in (1, 2, 4)}}
LLAMA4 = {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 0, 0], "moe_layers": [1, 3], "layer_types": None}
UNSHARED = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "overrides", "changes", "warmup"),
    [
        ("llama4_text", LLAMA4, RUNS["granite"], {}),
        ("gemma4_text", GEMMA4, RUNS["granite"], {"warmup.freeze_backbone": True}),
        ("gemma4_text", GEMMA4 | UNSHARED, RUNS["phi3"], {}),
    ],
)
def test_chunks_and_borrowed_keys_train_and_export(family, overrides, changes, warmup, inputs, tmp_path):
    shared = warmup | {"train.lr": 0.01}  # at the usual rate, rounding steers Gemma 4's third step
    run_ranks(2, run_each, [options_of(family, inputs, tmp_path, changes | shared, **overrides)])
    run = tmp_path / f"{family}-run"
    plain = PlainRun(options(inputs, tmp_path / "plain", {"model.path": tmp_path / family, **shared}))
    assert_same_metrics(run, plain.metrics, rtol=1e-4)
    main(["export", str(run), str(tmp_path / "export")])
    assert_same_tensors(from_pretrained(tmp_path / "export").state_dict(), plain.model.state_dict())


_MIXED = ["linear_attention", "full_attention"] * 3
HYBRIDS = {
    "qwen3_5_text": {"num_hidden_layers": 6, "layer_types": _MIXED},
    "lfm2": {"num_hidden_layers": 6, "layer_types": ["conv", "full_attention"] * 3},
    "nemotron_h": {"num_hidden_layers": 7, "layers_block_type": [*_MIXED, "mlp"]},
}
LORA, PIPELINE = (
    {"model.lora.rank": 4},
    {"parallel.cp": 2, "parallel.pipeline": 2, "train.micro_batch_size": 2},
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "shared"),
    [
        ("qwen3_5_text", RUNS["granite"], {"warmup.freeze_backbone": True}),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("qwen3_5_text", PIPELINE, LORA),
                ("lfm2", PIPELINE, {}),
                ("lfm2", RUNS["qwen3_moe"], LORA),
                ("nemotron_h", PIPELINE, {}),
                ("nemotron_h", RUNS["granite"], LORA),
            ]
        ),
    ],
)
def test_hybrids_train_and_export(family, changes, shared, inputs, tmp_path):
    shared = shared | {"train.seq_len": 96, "train.lr": 0.01}  # more than one rank scans
    ranks = 2 * changes.get("parallel.pipeline", 1)
    run_ranks(ranks, run_each, [options_of(family, inputs, tmp_path, changes | shared, **HYBRIDS[family])])
    run = tmp_path / f"{family}-run"
    alone = options(inputs, tmp_path / "alone", {"model.path": tmp_path / family, **shared})
    if "model.lora.rank" in shared:  # which `PlainRun` lacks
        run_ranks(1, run_each, [alone])
        main(["export", str(tmp_path / "alone"), str(tmp_path / "expected")])
        metrics, model = read_metrics(tmp_path / "alone"), from_pretrained(tmp_path / "expected")
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / family).state_dict()
        assert any(not x.equal(base[name]) for name, x in model.state_dict().items() if ".0." in name)
    else:
        plain = PlainRun(alone)
        metrics, model = plain.metrics, plain.model
    assert_same_metrics(run, metrics, rtol=1e-4)
    main(["export", str(run), str(tmp_path / "export")])
    assert_same_tensors(from_pretrained(tmp_path / "export").state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.long
def test_a_run_whose_borrowing_layers_were_dense_resumes_so(inputs, tmp_path):
    line = options_of("gemma4_text", inputs, tmp_path, {"model.index_share": None}, **GEMMA4)
    run_ranks(1, run_each, [[*line, "--model.index_share=DFFDD", "--train.steps=2"], line])
    assert read_metrics(tmp_path / "gemma4_text-run", "step") == [1, 2, 3]


@pytest.mark.slow
def test_a_pipeline_would_part_layers_from_the_keys_that_they_borrow(inputs, tmp_path):
    recipe = parse_recipe(options_of("gemma4_text", inputs, tmp_path, RUNS["phi3"], **GEMMA4))
    config = load_config(recipe.model)
    with pytest.raises(UserError, match="borrow the keys of layer 0"):
        check_against_family(recipe, 2, Family(config, examine(config)))


@pytest.mark.slow
def test_a_model_with_only_windows_trains_and_exports_as_transformers_own(trained, inputs, tmp_path):
    changes = WINDOWS_ONLY | {"model.path": trained / "mistral", "parallel.cp": 1}
    recipe = parse_recipe(options(inputs, tmp_path / "plain", changes))
    stream, train, position, losses = Trainer(recipe).stream, recipe.train, 0, []
    plain = transformers.AutoModelForCausalLM.from_pretrained(trained / "mistral")
    initial = {name: weight.clone() for name, weight in plain.state_dict().items()}
    optimizer = torch.optim.SGD(plain.parameters(), lr=train.lr)
    for _ in range(train.steps):
        sequences, position = stream.take(position, train.batch_size, train.seq_len)
        batch = whole_batch(stream, sequences)
        batch["labels"] = batch["labels"].masked_fill(batch["position_ids"] == 0, -100)
        loss = plain(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert read_metrics(trained / "mistral-run", "loss") == pytest.approx(losses, rel=1e-5)

    main(["export", str(trained / "mistral-run"), str(tmp_path / "export")])
    models = from_pretrained(tmp_path / "export"), plain
    assert_same_tensors(*({n: x - initial[n] for n, x in model.state_dict().items()} for model in models))


@pytest.mark.parametrize(
    ("family", "overrides", "changes", "message"),
    [
        (
            "jamba",
            {},
            {"model.index_share": "F"},
            "packed documents",
        ),
        ("gemma2", {"layer_types": ["full_attention"] * 3}, {}, "soft-capping"),
    ],
)
def test_what_a_family_cannot_do_is_refused_at_the_start(
    family, overrides, changes, message, inputs, tmp_path
):
    with pytest.raises(UserError, match=message):
        Trainer(parse_recipe(options_of(family, inputs, tmp_path, changes, **overrides)))
