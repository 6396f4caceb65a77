"""What is chosen for the keys that a recipe leaves out, for real models on GPUs."""

import json
import math

import pytest
import torch
import transformers
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from msa_dist import convert
from msa_dist.errors import UserError
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.nn import is_indexer_parameter
from msa_dist.parallel.cost import Network
from msa_dist.plan import defaults, report, search
from msa_dist.plan.checks import Family, check_against_family
from msa_dist.plan.hardware import GIB, GPUS, Cluster
from msa_dist.plan.placement import Placer
from msa_dist.plan.shape import ModelShape
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of
from tests.nn.families import family_config, family_model
from tests.plan.settling import CONFIGS, plan_of, settled

LLAMA, QWEN = (f"--model.path={CONFIGS / name}" for name in ("llama-3.1-8b", "qwen3-30b-a3b"))
LORA, LONG, MILLION = "--model.lora.rank=16", "--train.seq_len=131072", "--train.seq_len=1048576"


def cluster(gpus, name="H100"):
    network = Network(min(gpus, 8))
    return Cluster(GPUS[name], gpus // network.node_size, network, host_memory=128 * GIB)


def test_an_8b_with_lora_is_planned_as_fast_as_the_run_that_was_set_by_hand():
    by_hand = ["--model.fuse=true", "--memory.recompute=true", "--memory.offload_activations=true"]
    by_hand += ["--memory.budget_gib=auto", "--memory.host_gib=70", "--memory.mlp_tiles=4"]
    h200 = cluster(1, "H200")
    ours, theirs = (plan_of(settled(LLAMA, LORA, LONG, *more, on=h200)[0], h200) for more in ([], by_hand))
    assert ours.fits
    assert ours.step.total <= 1.01 * theirs.step.total


@pytest.mark.parametrize(("tokens", "gpu"), [(8192, "H100"), (524288, "H100"), (1048576, "H200")])
def test_an_8b_with_lora_fits_one_gpu_and_its_host(tokens, gpu):
    recipe, (*_, sparse) = settled(LLAMA, LORA, f"--train.seq_len={tokens}", on=cluster(1, gpu))
    plan = plan_of(recipe, cluster(1, gpu))
    assert plan.fits
    assert plan.memory.host <= 0.8 * 128 * GIB
    assert sparse.memory.recompute == sparse.memory.offload_activations == (tokens > 8192)
    assert (recipe.train.lr, recipe.model.fuse) == (1.1e-4, True)


def test_a_batch_is_split_into_equal_micro_batches():
    _, (*_, sparse) = settled(LLAMA, LORA, "--train.seq_len=1152", "--train.batch_size=8")  # 7 would fit
    assert sparse.micro_batch_size == 4


@pytest.mark.slow
def test_a_30b_at_a_million_tokens_spends_little_of_its_time_warming_up():
    for steps in (20, 1000):
        recipe, (warmup, sparse) = settled(QWEN, MILLION, f"--train.steps={steps}", on=cluster(32))
        plan = plan_of(recipe, cluster(32))
        assert plan.fits
        assert 0 < plan.phases[0].seconds < 0.05 * plan.job_seconds
        assert (warmup.frozen, warmup.seq_len, warmup.cp, warmup.memory.recompute) == (True, 8192, 1, False)
        assert sparse.cp >= 8
        assert sparse.memory.recompute


@pytest.mark.parametrize(
    "given",
    [
        {"parallel.cp": 4, "parallel.zero_stage": 2},
        {"parallel.strategy": "ring", "warmup.cp": 2, "train.micro_batch_size": 2},
        {"parallel.strategy": "heads", "memory.mlp_tiles": 3, "memory.budget_gib": 0},
        {"parallel.head_degree": 2, "memory.offload_activations": True, "model.fuse": False},
        {"memory.recompute": False, "parallel.zero_stage": 3, "train.seq_len": 16384},
        {"parallel.pipeline": 2, "memory.offload_activations": False, "train.seq_len": 16384},
    ],
    ids=lambda given: ",".join(given),
)
def test_a_given_key_wins(given):
    options = [f"--{key}={value}" for key, value in given.items()]
    recipe, (warmup, sparse) = settled(LLAMA, "--train.seq_len=65536", *options, on=cluster(8))
    assert {key: recipe[key] for key in given} == given
    assert given.keys().isdisjoint(recipe.chosen.reasons)
    for key, value in given.items():
        section, name = key.split(".")
        for phase in {"warmup": [warmup], "parallel": [sparse]}.get(section, [warmup, sparse]):
            assert search.settings_of(phase).get(name, value) == value, (key, phase.name)
    assert plan_of(recipe, cluster(8)).fits


def test_a_resumed_run_keeps_its_choices_and_plans_anew_only_for_other_devices(monkeypatch):
    first, phases = settled(LLAMA, "--train.seq_len=262144", "--train.steps=200", on=cluster(8))
    stored, longer = json.loads(json.dumps(first.stored())), ["--train.seq_len=262144", "--train.steps=5000"]
    with monkeypatch.context() as patched:
        patched.setattr(search, "best_plan", lambda *_: pytest.fail("it planned again"))
        again, its_phases = settled(LLAMA, *longer, on=cluster(8), stored=stored)
    assert list(map(search.settings_of, its_phases)) == list(map(search.settings_of, phases))
    assert again.parallel == first.parallel
    moved, (_, sparse) = settled(LLAMA, *longer, on=cluster(32), stored=stored)
    assert sparse.cp * sparse.groups == 32
    for recipe in (again, moved):
        assert (recipe.warmup, recipe.model, recipe.train.ramp_steps) == (first.warmup, first.model, 12)
        assert "warmup.steps: 20 (as the run had it)" in report.choices(recipe)


def test_a_run_that_cannot_fit_is_refused_with_the_cure():
    with pytest.raises(UserError, match=r"smallest plan needs .* use more GPUs"):
        settled(QWEN, MILLION)


@pytest.mark.parametrize("family", ["jamba", "gpt_oss"])
def test_a_model_without_a_plan_gets_safe_settings_and_is_told_so(family, tmp_path, caplog):
    family_model(family).config.save_pretrained(tmp_path)
    small = Cluster(GPUS["H100"]._replace(memory=2**24), 1, Network(2))
    recipe = parse_recipe([f"--model.path={tmp_path}", LONG, "--model.backend=torch", "--warmup.steps=0"])
    config = model_config.load_config(recipe.model)
    anatomy = model_config.examine(config)
    Placer(Family(config, anatomy), small, torch.device("cuda"), torch.bfloat16).place(recipe, None)
    (phase,) = phases_of(recipe, 2)
    assert "safe ones, perhaps not the fastest" in caplog.text
    assert phase.cp == (1 if anatomy.unshardable else 2)
    assert (phase.memory.recompute, phase.memory.offload_activations) == (True, True)
    assert phase.memory.mlp_tiles > 1


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-8b"])
@pytest.mark.parametrize("tokens", [4096, 131073, 1_000_000])
def test_the_rope_is_scaled_to_the_length_and_no_further(name, tokens, caplog):
    plain = ModelRecipe(path=str(CONFIGS / name))
    reach = max(model_config.load_config(plain).max_position_embeddings, tokens)
    recipe = parse_recipe([f"--model.path={plain.path}", f"--train.seq_len={tokens}"])
    defaults.choose_extension(recipe)
    assert (recipe.model.rope is None) == (tokens == 4096)
    config = model_config.load_config(recipe.model)
    assert reach <= config.max_position_embeddings <= 1.01 * reach
    model_config.fit_length(recipe.model, config, tokens)
    assert "consider model.rope" not in caplog.text
    model_config.fit_length(recipe.model, config, 2 * reach)  # as when the run resumes at a greater length
    assert "consider model.rope" in caplog.text


def resumed_with_stages(first_length, *lengths):
    first, _ = settled(QWEN, f"--train.seq_len={first_length}", "--model.lora.rank=16")
    stages = [{"steps": 1, "seq_len": tokens} for tokens in (first_length, *lengths)]
    recipe = parse_recipe([QWEN, f"--stages={json.dumps(stages)}"])
    defaults.keep_choices(recipe, first.stored())
    defaults.choose_extension(recipe)
    return recipe


def test_stages_that_are_added_scale_only_beyond_what_the_run_had_reached():
    defaults.choose_extension(at_once := parse_recipe([QWEN, "--train.seq_len=163840"]))
    same, further = resumed_with_stages(81920, 163840).stages
    assert (same.rope, further.rope) == (None, pytest.approx(at_once.model.rope, rel=0.01))


@pytest.mark.parametrize(("was", "now"), [(2**17, 2**20), (2**20, 2**17), (8192, 2**20)])
def test_a_stage_whose_reach_has_changed_is_scaled_as_in_a_new_run(was, now):
    first, resumed, new = (
        parse_recipe([QWEN, "--model.index_dim=128", f"--stages=[{{steps: 1}}, {{steps: 1, reach: {x}}}]"])
        for x in (was, now, now)
    )
    defaults.choose_extension(first)
    defaults.keep_choices(resumed, first.stored())
    for recipe in (resumed, new):
        defaults.choose_extension(recipe)
    assert resumed.stages[1].rope == new.stages[1].rope != first.stages[1].rope


def test_a_stage_that_is_added_gets_facts_and_quotes_if_it_is_the_first_to_extend():
    assert resumed_with_stages(8192, 16384).data.quotes == 0
    assert resumed_with_stages(8192, 65536).data.quotes == 0.1
    assert resumed_with_stages(65536, 2**20).data.facts == 0.1


@pytest.mark.parametrize("tokens", [65536, 262144, 2**20, 2**24])
def test_a_new_base_lets_as_many_channels_complete_a_turn_as_before(tokens):
    def turning(model, length):
        frequencies = Qwen3RotaryEmbedding(model_config.load_config(model)).inv_freq
        return int((frequencies * length > math.tau).sum())

    recipe = parse_recipe([QWEN, f"--train.seq_len={tokens}", "--model.index_dim=128"])
    before = turning(recipe.model, 40960)
    assert turning(recipe.model, tokens) > before
    defaults.choose_extension(recipe)
    assert turning(recipe.model, tokens) == before


@pytest.mark.parametrize("tokens", [8 * 40960, 2**20, 2**24])
def test_a_far_extension_stills_the_slow_channels_and_keeps_the_fast_ones(tokens):
    recipe = parse_recipe([QWEN, f"--train.seq_len={tokens}"])
    before = Qwen3RotaryEmbedding(model_config.load_config(recipe.model)).inv_freq / math.tau
    defaults.choose_extension(recipe)
    after = Qwen3RotaryEmbedding(config := model_config.load_config(recipe.model)).inv_freq / math.tau
    assert config.max_position_embeddings == tokens
    assert torch.equal(after[before * 40960 > 20], before[before * 40960 > 20])
    assert (after[before * 40960 < 5] * tokens).max() <= 1 / 8


@pytest.mark.parametrize(
    ("arguments", "index_dim", "local_blocks"),
    [
        ([QWEN, MILLION], 64, 4),
        ([f"--model.path={CONFIGS / 'llama-3.1-8b'}", MILLION, "--model.topk=32"], 64, 8),
        ([QWEN, MILLION, "--model.index_dim=32", "--model.topk=2"], 32, 1),
        ([QWEN, MILLION, "--model.index_dim=128"], 128, None),
        ([QWEN, "--train.seq_len=262144"], None, None),
        ([QWEN, MILLION, "--model.index_key_heads=1"], None, None),
        ([QWEN, MILLION, "--model.backend=flash_msa"], None, None),
        ([QWEN, MILLION, "--model.rope.rope_theta=1.0e+7"], None, None),
    ],
)
def test_a_far_extension_gets_narrow_indexers_and_more_local_blocks(arguments, index_dim, local_blocks):
    first, resumed = parse_recipe(arguments), parse_recipe(arguments)
    defaults.choose_extension(first)
    defaults.keep_choices(resumed, first.stored())
    defaults.choose_extension(resumed)
    assert (first.model.index_dim, first.model.local_blocks) == (index_dim, local_blocks)
    assert resumed.model == first.model
    assert ("rope_theta" in first.model.rope) == (local_blocks is None)  # a wide index needs the larger base


@pytest.mark.parametrize(("model_type", "index_dim"), [("phi3", 8), ("glm4", None), ("smollm3", None)])
def test_a_family_that_cannot_stop_its_slow_channels_gets_a_larger_base(model_type, index_dim, tmp_path):
    family_config(model_type).save_pretrained(tmp_path)
    defaults.choose_extension(recipe := parse_recipe([f"--model.path={tmp_path}", MILLION]))
    assert "rope_theta" in recipe.model.rope
    assert recipe.model.index_dim == index_dim


@pytest.mark.parametrize(
    ("arguments", "lr", "qk_lr"),
    [
        ([MILLION], 3.5e-6, 1.1e-4),
        ([MILLION, "--train.qk_lr=1e-3"], 3.5e-6, 1e-3),
        ([MILLION, "--train.lr=1e-4"], 1e-4, None),
        ([MILLION, "--stages=[{steps: 1}, {steps: 1, lr: 1.0e-4}]"], 1.1e-5, None),
        ([MILLION, LORA], 1.1e-4, None),
        (["--train.seq_len=262144"], 1.1e-5, None),
        (["--train.seq_len=262144", "--train.qk_lr=1e-3"], 1.1e-5, 1e-3),
    ],
)
def test_a_far_extension_trains_queries_and_keys_fastest_unless_a_rate_is_given(arguments, lr, qk_lr):
    first = settled(LLAMA, *arguments, on=cluster(64))[0]
    defaults.keep_choices(resumed := parse_recipe([LLAMA, *arguments]), first.stored())
    defaults.choose_extension(resumed)
    assert [(x.train.lr, x.train.qk_lr) for x in (first, resumed)] == [(lr, qk_lr)] * 2


def test_a_far_run_that_was_stored_with_one_rate_keeps_it():
    stored = settled(LLAMA, MILLION, "--train.lr=1e-5", on=cluster(64))[0].stored()
    del stored["train"]["qk_lr"]
    defaults.keep_choices(resumed := parse_recipe([LLAMA, MILLION]), stored)
    defaults.choose_extension(resumed)
    assert (resumed.train.lr, resumed.train.qk_lr) == (1e-5, None)


@pytest.mark.parametrize(
    ("model_type", "more"), [("phi3", []), ("llama", [LORA, "--model.lora.targets=[v_proj]"])]
)
def test_a_rate_for_projections_that_do_not_train_is_not_chosen_and_is_refused(model_type, more, tmp_path):
    family_config(model_type).save_pretrained(tmp_path)
    defaults.choose_extension(recipe := parse_recipe([f"--model.path={tmp_path}", MILLION, *more]))
    assert recipe.train.qk_lr is None
    recipe.train.qk_lr, config = 1e-3, model_config.load_config(recipe.model)
    with pytest.raises(UserError, match=f"trains no q_proj or k_proj of {model_type}"):
        check_against_family(recipe, 1, Family(config, model_config.examine(config)))


def test_stages_towards_a_far_length_take_its_rope_at_once():
    stages = [{"steps": 1, "seq_len": tokens} for tokens in (8192, 65536, 262144, 2**20)]
    defaults.choose_extension(recipe := parse_recipe([QWEN, f"--stages={json.dumps(stages)}"]))
    defaults.choose_extension(at_once := parse_recipe([QWEN, MILLION]))
    assert [x.rope for x in recipe.stages] == [None, at_once.model.rope, None, None]


def test_a_changed_stage_does_not_take_the_far_rope_from_the_later_ones():
    first, resumed = (
        parse_recipe([QWEN, f"--stages=[{{steps: 1, seq_len: {x}}}, {{steps: 1}}]", MILLION])
        for x in (65536, 32768)
    )
    defaults.choose_extension(first)
    defaults.keep_choices(resumed, first.stored())
    defaults.choose_extension(resumed)
    assert [x.rope for x in resumed.stages] == [None, first.stages[0].rope]


def test_a_later_stages_own_rope_keeps_the_far_one_out():
    stages = "--stages=[{steps: 1, seq_len: 65536}, {steps: 1, rope: {rope_type: yarn, factor: 16}}]"
    defaults.choose_extension(recipe := parse_recipe([QWEN, MILLION, stages]))
    assert "rope_theta" in recipe.stages[0].rope
    assert recipe.model.index_dim is None


def test_a_stage_that_is_added_leaves_the_runs_indexers_as_they_are():
    recipe = resumed_with_stages(65536, 2**20)
    assert "rope_theta" in recipe.stages[1].rope
    assert (recipe.model.index_dim, recipe.model.local_blocks) == (None, None)


@pytest.mark.parametrize(
    ("arguments", "shares"),
    [
        (["--train.seq_len=40960"], (0, 0)),
        (["--train.seq_len=65536"], (0.1, 0.1)),
        (["--train.seq_len=8192", "--train.reach=65536"], (0.1, 0.1)),
        (['--stages=[{"steps": 1, "seq_len": 8192}, {"steps": 1, "seq_len": 262144}]'], (0.05, 0.1)),
        ([MILLION, "--model.config.max_position_embeddings=1048576"], (0.012, 0.1)),
        ([MILLION, '--model.rope={"rope_type": "yarn", "factor": 32}', "--data.facts=0"], (0, 0.1)),
        ([MILLION, f"--model.path={CONFIGS / 'qwen3-8b/config.json'}"], (0, 0)),
    ],
)
def test_a_run_that_extends_a_context_gets_facts_and_quotes(arguments, shares):
    defaults.choose_extension(recipe := parse_recipe([QWEN, *arguments]))
    assert (recipe.data.facts, recipe.data.quotes) == shares


@pytest.mark.parametrize(
    "own", ["--model.rope={}", "--model.rope.rope_theta=1.0e+7", "--model.config.rope_theta=1.0e+7"]
)
def test_the_users_rope_stays(own):
    recipe, given = (parse_recipe([QWEN, MILLION, own]) for _ in range(2))
    defaults.choose_extension(recipe)
    assert (recipe.model, recipe.stages) == (given.model, given.stages)


def test_each_stage_scales_the_rope_that_it_outgrows():
    stages = [{"steps": 1, "seq_len": tokens} for tokens in (8192, 81920, 65536, 163840)]
    recipe = parse_recipe([QWEN, f"--stages={json.dumps(stages)}"])
    defaults.choose_extension(recipe)
    defaults.choose_extension(at_once := parse_recipe([QWEN, "--train.seq_len=163840"]))
    bases = [x.rope and x.rope["rope_theta"] for x in recipe.stages]
    assert bases == [None, 2.98e6, None, pytest.approx(at_once.model.rope["rope_theta"], rel=0.01)]
    assert [x.rope and x.rope["max_position_embeddings"] for x in recipe.stages] == [
        None,
        81920,
        None,
        163840,
    ]


def test_trained_indexers_get_no_warm_up_unless_they_serve_other_layers():
    m3 = f"--model.path={CONFIGS / 'minimax-m3'}"
    for more, steps in ([], 0), (["--model.index_share=FS"], 100):
        recipe = parse_recipe([m3, *more])
        model = ModelShape.of(recipe.model, config := model_config.load_config(recipe.model))
        defaults.choose_training(recipe, config, model.msa)
        assert recipe.warmup.steps == steps


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_moe", "mlp_only_layers": [0, 4], "num_experts": 8},
        {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3},
    ],
    ids=["dense and routed", "full and windowed"],
)
def test_the_shape_from_a_few_layers_is_that_of_the_whole_model(config):
    sizes = {"num_hidden_layers": 7, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    recipe = ModelRecipe(config=config | sizes, index_share="FS")
    found = ModelShape.of(recipe)
    model = convert(weightless_model(transformers.AutoConfig.for_model(**recipe.config)), index_share="FS")
    assert found.family.config.num_hidden_layers < 7
    assert found.msa.pattern == model.model.msa.pattern
    assert [x.weights for x in found.layers] == [
        sum(weight.numel() for weight in layer.parameters()) for layer in model.model.layers
    ]
    named = model.named_parameters()
    assert found.indexer_weights == sum(x.numel() for name, x in named if is_indexer_parameter(name))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "q_proj k_proj v_proj o_proj"),
        ("phi", "q_proj k_proj v_proj dense"),
        ("phi3", "qkv_proj o_proj"),
        ("lfm2", "q_proj k_proj v_proj in_proj out_proj"),
    ],
)
def test_lora_adapts_the_projections_that_the_family_has(family, targets):
    recipe = parse_recipe(["--model.path=any", LORA])
    defaults.choose_lora_targets(recipe, family_config(family))
    assert sorted(recipe.model.lora.targets) == sorted(targets.split())
