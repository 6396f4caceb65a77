"""`msa-dist plan`: its table, its command, and what it refuses."""

import json
import math
import shlex
import subprocess
from dataclasses import replace
from itertools import combinations

import pytest
import torch
import transformers
from torch.distributed.elastic.utils import macros
from torch.distributed.run import parse_args

from msa_dist import convert
from msa_dist.cli import main
from msa_dist.models.conversion import conversion_of
from msa_dist.parallel.cost import Network, Traffic
from msa_dist.plan import hardware
from msa_dist.plan.flops import FlopCounter
from msa_dist.plan.hardware import GPUS, Cluster
from msa_dist.plan.search import estimate, ranked_plans
from msa_dist.plan.shape import ModelShape
from msa_dist.plan.timing import step_time
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import phases_of
from tests.nn.models import tiny_config
from tests.plan.settling import CONFIGS, plan_of, settled

LLAMA = [f"--model.path={CONFIGS / 'llama-3.1-8b'}", "--warmup.steps=0", "--train.batch_size=1"]
LLAMA += ["--model.index_dim=128"]  # so that one shape serves every length
MILLION = [*LLAMA, "--train.seq_len=1048576"]


def cluster(nodes, gpu="H100", **network):
    return Cluster(GPUS[gpu], nodes, Network(**{"inside_node": GPUS[gpu].nvlink} | network))


@pytest.fixture(scope="module")
def llama():
    return ModelShape.of(parse_recipe(LLAMA).model)


def test_the_printed_command_runs_the_first_row(capsys):
    awkward = 'runs/it\'s $(touch x) ${local_rank} $$; `y` "z"'
    main(
        ["plan", "--nodes", "4", *MILLION, "--model.index_dim=null", "--output_dir", awkward, "--gpu", "h100"]
    )
    printed = capsys.readouterr().out
    assert "projection" in printed

    shell = f"torchrun() {{ printf '%s\\0' \"$@\"; }}; MASTER_ADDR=node0; {printed.splitlines()[-1]}"
    launch = parse_args(subprocess.check_output(["bash", "-c", shell], text=True).split("\0")[:-1])
    assert (launch.nnodes, launch.nproc_per_node, launch.rdzv_endpoint) == ("4", "8", "node0:29500")
    command, *arguments = macros.substitute(launch.training_script_args, local_rank="0")
    assert (launch.module, launch.training_script, command) == (True, "msa_dist", "train")

    recipe, _ = settled(*arguments, on=cluster(4))
    assert recipe.output_dir == awkward
    plan, parallel = plan_of(recipe, cluster(4)), recipe.parallel
    row = next(line.split() for line in printed.splitlines() if line.strip().startswith("1 "))
    assert row[2:6] == [str(x) for x in (32, parallel.strategy, parallel.head_degree, parallel.zero_stage)]
    assert (row[7], row[8], row[-1]) == (f"{plan.memory.peak / 2**30:.1f}", "yes", f"{plan.step.total:.2f}")


def test_plans_that_fit_come_first_and_the_fastest_of_them_first(llama):
    plans = ranked_plans(parse_recipe(MILLION), llama, cluster(4))
    fitting = [plan for plan in plans if plan.fits]
    assert 0 < len(fitting) < len(plans)
    assert plans[: len(fitting)] == fitting
    # A plan must gain 2% for each of five features that cost the host time.
    assert all(first.step.total < 1.02**5 * second.step.total for first, second in combinations(fitting, 2))
    assert plans[0].job.split == ("ring", 8)


def test_memory_is_saved_only_as_far_as_needed(llama):
    def best(nodes, *more):
        memory = ranked_plans(parse_recipe([*MILLION, *more]), llama, cluster(nodes))[0].job.phase.memory
        return memory.recompute, memory.mlp_tiles, memory.offload_activations

    assert best(4, "--train.seq_len=32768") == (False, 1, False)
    assert best(4, "--train.seq_len=32768", "--memory.mlp_tiles=2") == (False, 2, False)
    assert best(4) == (True, 1, False)
    assert best(1) == (True, 4, True)


def test_a_short_warm_up_on_one_gpu_can_be_the_peak(llama):
    options = [*MILLION, "--memory.recompute=true", "--parallel.zero_stage=3"]
    warmup = ["--warmup.steps=5", "--warmup.seq_len=131072", "--warmup.cp=1"]
    alone, both = (estimate(parse_recipe(x), llama, cluster(4)) for x in (options, options + warmup))
    assert both.memory.peak > 1.5 * alone.memory.peak
    assert both.step.total == alone.step.total


@pytest.mark.slow
def test_the_whole_job_is_planned_phase_by_phase(llama, capsys):
    options = [*MILLION, "--memory.recompute=true", "--parallel.zero_stage=3", "--train.steps=25"]
    options += ["--checkpoint.every=10", "--warmup.freeze_backbone=true", "--eval.every=0"]
    options += [
        "--warmup.seq_len=1048576",
        "--model.fuse=false",
        "--memory.budget_gib=0",
        "--memory.mlp_tiles=1",
    ]
    options += ["--memory.offload_activations=false", "--parallel.cp=32", "--parallel.strategy=allgather"]
    plan = estimate(parse_recipe([*options, "--warmup.steps=12"]), llama, cluster(4))
    dense_alone = estimate(parse_recipe([*options, "--warmup.steps=25"]), llama, cluster(4))
    warmup, sparse = plan.phases
    assert (warmup.step.total, sparse.step.total) == (dense_alone.step.total, plan.step.total)
    assert (warmup.saves, sparse.saves) == (1, 2)
    assert (warmup.save_bytes, sparse.save_bytes) == (12 * llama.indexer_weights, 12 * llama.weights)
    steps = 12 * dense_alone.step.total + 13 * plan.step.total
    assert plan.job_seconds == pytest.approx(steps + warmup.save_seconds + 2 * sparse.save_seconds)
    blocking = estimate(parse_recipe([*options, "--checkpoint.background=false"]), llama, cluster(4))
    assert blocking.phases[0].save_seconds == pytest.approx(2 * sparse.save_bytes / 4 / 1e9)

    main(["plan", "--nodes=4", *options, "--warmup.steps=12"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["whole", "job", f"{plan.job_seconds / 3600:.2f}"] in lines
    assert ["warmup", "12", "steps"] in [line[:3] for line in lines]


def test_time_follows_the_links_and_the_gpu(llama):
    recipe = parse_recipe([*MILLION, "--model.backend=triton"])
    usual, slow = (estimate(recipe, llama, cluster(4, between_nodes=speed)) for speed in (50e9, 25e9))
    assert 0 < slow.step.total - usual.step.total <= usual.sent.total.between_nodes / 50e9
    # With a sequence to each node only ZeRO-1's transfers cross, and nothing hides those.
    apart = parse_recipe([*MILLION, "--parallel.cp=8", "--train.batch_size=4"])
    fast, slow = (estimate(apart, llama, cluster(4, between_nodes=speed)) for speed in (50e9, 25e9))
    assert slow.step.total - fast.step.total == pytest.approx(fast.sent.total.between_nodes / 50e9)
    assert estimate(recipe, llama, cluster(1)).sent.total.between_nodes == 0
    assert estimate(recipe, llama, cluster(4, "B200")).step.computing < usual.step.computing / 2


def test_each_setting_for_speed_shortens_the_step(llama):
    spread = ["--parallel.head_degree=8", "--parallel.zero_stage=3", "--memory.recompute=true"]

    def plan(*more):
        return estimate(parse_recipe([*MILLION, *spread, *more]), llama, cluster(4))

    usual, kept = plan(), plan("--memory.budget_gib=auto")
    assert (
        usual.step.computing < usual.step.total < usual.step.computing + usual.sent.total.seconds(Network())
    )
    assert kept.step.total - kept.step.computing < 0.7 * (usual.step.total - usual.step.computing)
    assert kept.memory == usual.memory
    assert usual.peak < kept.peak <= cluster(4).usable_memory
    for faster in (kept, plan("--model.fuse=true"), plan("--model.fp8=rowwise")):
        assert faster.step.computing < usual.step.computing < plan("--model.backend=triton").step.computing


def test_arithmetic_is_counted_as_by_the_trainer_s_flop_counter(llama, monkeypatch):
    """At 1 TFLOP/s, seconds are TFLOPs. The planner also counts the scores that the backward recomputes."""
    from msa_dist.engines import model
    from msa_dist.recipe import model_config

    monkeypatch.setattr(hardware, "LINEAR_TFLOPS", 1)
    monkeypatch.setattr(hardware, "FP8_SELECTION_SPEEDUP", 1)
    monkeypatch.setitem(hardware.KERNEL_TFLOPS, "cute", hardware.Rates(*[1] * 6))
    recipe = parse_recipe(MILLION)
    plan = estimate(recipe, llama, cluster(1))
    with torch.device("meta"):
        network = model.build_model(ModelRecipe(), model_config.load_config(recipe.model), torch.bfloat16)
    counted = FlopCounter(network, lora=False).step_flops([1048576], plan.job.phase) / 1e12 / 8
    assert counted < plan.step.computing < 1.03 * counted


def test_a_windowed_layer_s_flops_are_those_of_its_mask():
    model = convert(transformers.AutoModelForCausalLM.from_config(tiny_config()), index_share="DFFF")
    phase, lengths, window = phases_of(parse_recipe(LLAMA), 1)[0], [5, 24, 70], 24
    full, anatomy = FlopCounter(model, lora=False).step_flops(lengths, phase), conversion_of(model).anatomy
    first = replace(anatomy.layers[0], window=window)
    conversion_of(model).anatomy = replace(anatomy, mixers=(first, *anatomy.layers[1:]))
    hidden_pairs = sum(torch.ones(length, length).tril(-window).sum().item() for length in lengths)
    spared = full - FlopCounter(model, lora=False).step_flops(lengths, phase)
    assert spared == 12 * first.heads * first.head_dim * hidden_pairs


def test_a_dense_layer_takes_cudnn_s_measured_time_and_a_windowed_one_its_window_s(llama):
    def plan(window, *options, gpus=1):
        layers = tuple(layer._replace(role="D", window=window) for layer in llama.layers)
        model = replace(llama, layers=layers, msa=replace(llama.msa, pattern="D" * len(layers)))
        recipe = parse_recipe([*LLAMA, "--train.seq_len=131072", *options])
        return estimate(recipe, model, cluster(1, node_size=gpus))

    def attention_ms(*arguments):
        return 1000 * (plan(*arguments).step.total - plan(1).step.total) / len(llama.layers)

    measured = json.loads((CONFIGS.parents[2] / "benchmarks/results/step.json").read_text())
    assert attention_ms(None) == pytest.approx(measured["B/cudnn"]["ms"], rel=0.05)
    assert attention_ms(None, "--train.deterministic=true") > 1.2 * attention_ms(None)
    assert attention_ms(1024) == pytest.approx(attention_ms(131072) / 64, rel=0.01)
    windowed, dense = (plan(window, gpus=8) for window in (128, None))
    assert windowed.sent.attention.total < dense.sent.attention.total / 20


def scheduled_seconds(stage_seconds, micro_batches):
    """DeepSpeed's own schedule played through, with a backward twice as long as its forward."""
    from deepspeed.runtime.pipe.schedule import TrainSchedule

    stages = range(len(stage_seconds))
    queues = [
        [type(x).__name__ for step in TrainSchedule(micro_batches, len(stages), stage) for x in step]
        for stage in stages
    ]
    clocks, shares = [0.0 for _ in stages], {"ForwardPass": 1 / 3, "BackwardPass": 2 / 3}
    meetings = {("SendActivation", "RecvActivation"), ("RecvGrad", "SendGrad")}
    while any(queues):
        for stage in stages:
            while queues[stage] and not queues[stage][0].startswith(("Send", "Recv")):
                clocks[stage] += stage_seconds[stage] * shares.get(queues[stage].pop(0), 0)
            if stage and (*queues[stage - 1][:1], *queues[stage][:1]) in meetings:
                clocks[stage - 1] = clocks[stage] = max(clocks[stage - 1 : stage + 1])
                del queues[stage - 1][0], queues[stage][0]
    return max(clocks)


@pytest.mark.parametrize(("stages", "batch"), [(2, 1), (2, 8), (4, 3), (4, 16), (3, 6)])
def test_a_pipeline_takes_as_long_as_deepspeeds_schedule(llama, stages, batch):
    """With three stages, one has a layer less. Transfers take no time here."""
    links = cluster(stages, inside_node=math.inf, between_nodes=math.inf)
    options = [*MILLION, "--memory.recompute=true", f"--train.batch_size={batch}"]
    plan = estimate(parse_recipe([*options, f"--parallel.pipeline={stages}"]), llama, links)
    each = [step_time([job]).total / batch for job in plan.pipeline_stages]
    assert plan.step.total == pytest.approx(scheduled_seconds(each, batch))
    whole = estimate(parse_recipe([*options, "--parallel.cp=8"]), llama, replace(links, nodes=1))
    assert batch * sum(each) == pytest.approx(whole.step.total, rel=1e-3)


@pytest.mark.slow
def test_slow_links_and_many_sequences_call_for_a_pipeline(capsys):
    options = [*LLAMA, "--model.config={num_hidden_layers: 8}", "--train.batch_size=32", "--nodes=2"]
    for speed, piped in ((0.5, True), (50, False)):
        main(["plan", *options, "--gpus-per-node=2", f"--between-nodes={speed}", "--rows=1"])
        printed = capsys.readouterr().out
        assert ("--parallel.pipeline 2" in printed.splitlines()[-1]) == piped
        assert ("PP" in printed.split()) == ("while the pipeline fills" in printed) == piped


def test_hidden_states_cross_nodes_only_between_stages_in_different_ones(llama):
    recipe, hidden = parse_recipe([*MILLION, "--parallel.pipeline=2"]), 2 * 4096 * 1048576
    assert estimate(recipe, llama, cluster(1)).sent.pipeline == Traffic(inside_node=hidden / 4)
    assert estimate(recipe, llama, cluster(2)).sent.pipeline == Traffic(between_nodes=hidden / 8)


@pytest.mark.parametrize(
    ("name", "published"), [("llama-3.1-8b", 8_030_261_248), ("qwen3-8b", 8_190_735_360)]
)
def test_parameters_are_counted_without_weights(name, published):
    model = ModelShape.of(ModelRecipe(path=str(CONFIGS / name)))
    assert model.weights - model.indexer_weights == published


def test_a_mixture_of_experts_holds_all_experts_and_computes_with_a_few(tmp_path):
    config = transformers.AutoConfig.for_model("minimax_m3_vl_text", num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    model = ModelShape.of(ModelRecipe(path=str(tmp_path)))
    expert, layer = 3 * config.hidden_size * config.intermediate_size, model.layers[-1]
    assert layer.weights - layer.active == expert * (config.num_local_experts - config.num_experts_per_tok)
    recipe = parse_recipe([f"--model.path={tmp_path}", "--train.seq_len=1048576", "--warmup.steps=0"])
    best = ranked_plans(recipe, model, cluster(8, "B200"))[0]
    assert best.fits


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--gpus-per-node 1", "nothing fits"),
        ("--model.dtype float32", "plan with --model.dtype bfloat16"),
        ("--warmup.steps 1 --warmup.cp 3", "warmup.cp 3 needs a multiple of 3 ranks"),
        ("--train.batch_size 0", "train.batch_size must be at least 1"),
        ("--nodes 0", "--nodes: invalid positive value"),
        ("--between-nodes nan", "--between-nodes: invalid positive value"),
        ("--gpu A10", "invalid choice"),
        ("--train.seqlen 4", "train.seqlen"),
    ],
)
def test_refusals_name_the_cause(capsys, options, cause):
    with pytest.raises(SystemExit) as stop:
        main(
            ["plan", *MILLION, "--model.config", json.dumps({"num_hidden_layers": 2}), *shlex.split(options)]
        )
    assert stop.value.code
    assert cause in f"{stop.value.code} {capsys.readouterr().err}"


def test_a_recipe_for_another_cluster_is_planned_anew(capsys):
    main(["plan", "--nodes", "3", *MILLION, "--parallel.cp=16"])
    printed = capsys.readouterr().out
    assert "cannot run here: parallel.cp 16 needs a multiple of 16 ranks" in printed
    assert "--parallel.cp 24" in printed.splitlines()[-1]
