"""The planner's memory and bytes against dry runs of the real trainer, which allocate as a GPU job does.

tests/parallel/test_traffic.py holds each layer's bytes against those that real ranks send.
"""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from msa_dist.parallel.cost import Network
from msa_dist.plan.hardware import GIB, GPUS, Cluster
from msa_dist.plan.host import device_budget_gib
from msa_dist.plan.memory import CUBLAS_WORKSPACES, peak_memory
from msa_dist.plan.search import estimate
from msa_dist.plan.shape import ModelShape
from msa_dist.plan.timing import StepTraffic
from msa_dist.recipe.keys import Choices, ParallelRecipe
from msa_dist.recipe.parsing import parse_recipe
from tests.ranks import python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

ROOT = Path(__file__).parents[2]


def model(**config):
    return "--model.config " + shlex.quote(json.dumps({"head_dim": 128} | config))


def recipe(name):
    return f"--config launch/recipes/{name}.yaml"


SMALL = model(
    model_type="llama",
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=2,
)
SMALL += " --model.index_share FS --model.index_key_heads 1 --model.index_dim 96 --train.seq_len 262144"
WIDE = "--model.path tests/plan/configs/qwen3-8b/config.json --model.index_share FSSS"
SAVING = "--memory.recompute true --memory.mlp_tiles 8"
KEEPING = f"{SAVING} --train.steps 4"  # the third step spends the budget, and the fourth may spend less
WEIGHTS = f"{WIDE} --memory.recompute true --train.seq_len 4096"
FROZEN = "--warmup.steps 2 --warmup.freeze_backbone true"
# Any segment that the host has room for cuts some of its groups, whose wide indices then stay on the device.
SEARCHED = SMALL.replace('"num_hidden_layers": 4', '"num_hidden_layers": 12')
SEARCHED += " --model.index_share FSFSSFSFSSFS --model.index_heads 8 --model.index_dim 256"
# Few enough selected blocks for a dry run to follow them through the ring's plan.
RING = f"{SMALL} {SAVING} --parallel.strategy ring --model.topk 4"
M3 = model(
    model_type="minimax_m3_vl_text",
    num_hidden_layers=3,
    num_local_experts=8,
    mlp_layer_types=["dense", "sparse", "sparse"],
)
QWEN_MOE = model(model_type="qwen3_moe", num_hidden_layers=2, num_experts=128, vocab_size=32000)
NARROW_EXPERTS = model(
    model_type="qwen3_moe",
    num_hidden_layers=2,
    num_attention_heads=8,
    num_experts=16,
    moe_intermediate_size=256,
    vocab_size=32000,
)
WINDOWS = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 1, "num_hidden_layers": 4}
WINDOWS |= {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 2816}
WINDOWED = model(model_type="qwen3", num_attention_heads=16, num_key_value_heads=2, **WINDOWS)
STAGES = f"{SMALL} --train.seq_len 65536 --parallel.pipeline 2 --train.batch_size 3"
FOUR_STAGES = (
    "--model.path tests/plan/configs/llama-3.1-8b/config.json --model.config '{num_hidden_layers: 8}'"
)
FOUR_STAGES += " --model.index_share FS --parallel.pipeline 4 --train.seq_len 262144 --train.batch_size 5"
FOUR_STAGES += " --memory.recompute true"
TIED = "--model.config '{num_hidden_layers: 8, tie_word_embeddings: true}'"
EXPERT_STAGES = model(
    model_type="qwen3_moe", num_hidden_layers=4, vocab_size=32000, output_router_logits=True
)
EXPERT_STAGES += " --parallel.pipeline 2 --parallel.ep 8 --train.seq_len 262144 --train.batch_size 2"

CASES = {
    "offload": f"1 {SMALL} --memory.recompute true --memory.mlp_tiles 2 --memory.offload_activations true",
    "hybrid": f"8 {SMALL} --memory.recompute true --parallel.head_degree 2 --parallel.zero_stage 3",
    "llama-64k": f"2 {recipe('llama-64k')}",
    "all-saved": f"2 {SMALL}",
    "frozen-recomputed": f"2 {SMALL} {SAVING} {FROZEN}",
    "lora": f"2 {SMALL} {SAVING} --model.lora.rank 8",
    "ring": f"4 {RING}",
    "accumulation": f"4 {SMALL} {SAVING} --parallel.strategy heads --parallel.cp 2 --train.batch_size 4",
    **{f"zero-{stage}": f"4 {WEIGHTS} --parallel.zero_stage {stage}" for stage in (1, 3)},
    "budget": f"1 {SMALL} {KEEPING} --memory.budget_gib 17 --model.fuse true",
    "attention-on-host": f"2 {SMALL} {SAVING} --memory.offload_activations true --memory.host_gib 2.2",
    "first-stage": f"4 {STAGES}",
    "last-stage": f"4:2 {STAGES} {SAVING} --memory.offload_activations true",
    "experts": f"8 {NARROW_EXPERTS} --train.seq_len 262144 --memory.recompute true --parallel.ep 8",
}
CLUSTER = f"{WIDE} --train.batch_size 2"
MORE_CASES = {
    "million": f"1 {recipe('million-one-gpu')} --model.index_share FSSS",
    "warm-up": f"2 {recipe('llama-64k')} --warmup.steps 2 --warmup.seq_len 65536",
    "128k": f"1 {recipe('million-one-gpu')} --train.seq_len 131072",
    "frozen": f"2 {SMALL} {FROZEN}",
    "two-level-ring": f"16 {RING} --train.seq_len 1048576",
    "auto": f"8 {SMALL} {SAVING} --parallel.strategy auto --train.seq_len 1048576",
    "budget-hybrid": f"8 {SMALL} {KEEPING} --memory.budget_gib 5.5 --parallel.head_degree 2",
    "cut-groups": f"1 {SEARCHED} {SAVING} --memory.offload_activations true --memory.host_gib 2.6",
    "selections-on-host": f"1 {SEARCHED} {SAVING} --memory.offload_activations true --memory.host_gib 4.2 "
    "--model.index_share F --train.batch_size 2",
    "dense-layers": f"2 {SMALL} {SAVING} --model.index_share DFSD",
    **{f"zero-{stage}": f"4 {WEIGHTS} --parallel.zero_stage {stage}" for stage in (0, 2)},
    "m3": f"32 {M3} --train.seq_len 1048576 --memory.recompute true --parallel.zero_stage 3",
    "m3-ep": f"64 {M3} --train.seq_len 1048576 {SAVING} --parallel.zero_stage 3 --parallel.ep 8",
    "m3-ep-untiled": f"32 {M3} --train.seq_len 1048576 --memory.recompute true --parallel.zero_stage 2 "
    "--parallel.ep 8",
    "qwen-fused": f"8 {QWEN_MOE} --train.seq_len 262144 --memory.recompute true --model.fuse true",
    "m3-fused": f"32 {M3} --train.seq_len 1048576 --memory.recompute true --parallel.ep 8 --model.fuse true",
    "qwen-ep": f"16 {QWEN_MOE} --train.seq_len 262144 --parallel.ep 8",
    "qwen-ep-lora": f"16 {QWEN_MOE} --train.seq_len 524288 --memory.recompute true --parallel.zero_stage 2 "
    "--parallel.ep 16 --model.lora.rank 8 --model.lora.targets [q_proj,experts]",
    **{f"stage-{stage}-of-4": f"16:{4 * stage} {FOUR_STAGES}" for stage in range(4)},
    "stage-offloaded": f"16:4 {FOUR_STAGES} {SAVING} --memory.offload_activations true",
    "stage-of-one-batch": f"16:4 {FOUR_STAGES} --train.batch_size 1",
    "stage-tied": f"16:12 {FOUR_STAGES} {TIED} --train.seq_len 16384",
    "stage-lora": f"16:8 {FOUR_STAGES} --model.lora.rank 8",
    "stage-budget": f"4 {STAGES} {KEEPING} --memory.budget_gib 6",
    **{f"stage-{stage}-frozen": f"4:{2 * stage} {STAGES} {SAVING} {FROZEN}" for stage in range(2)},
    **{f"stage-{stage}-ep": f"16:{8 * stage} {EXPERT_STAGES} {SAVING}" for stage in range(2)},
    "windowed": f"8 {WINDOWED} {SAVING} --train.seq_len 262144",
    "8b-h100": f"32 {recipe('qwen3-8b-1m-h100')} {CLUSTER}",
    "8b-b200": f"16 {recipe('qwen3-8b-1m-b200')} {CLUSTER}",
}


def dry_runs(cases, folder):
    (folder / "text.txt").write_text("Any text.\n" * 430_000)
    common = [
        "--data.packing=concatenate",
        f"--data.path={folder}/text.txt",
        f"--data.cache_dir={folder}/cache",
    ]
    lines = []
    for name, case in cases.items():
        ranks, *options = shlex.split(case)
        # The second step is the first with the optimizer's state.
        defaults = ["--train.steps=2", "--warmup.steps=0", "--train.batch_size=1", *common]
        first = 2 * (options[0] == "--config")
        lines.append([ranks, *options[:first], *defaults, *options[first:], f"--output_dir={folder / name}"])
    subprocess.run(
        [sys.executable, "-m", "tests.plan.dry_run", *map(shlex.join, lines)], cwd=ROOT, check=True
    )
    return {name: (line[0], folder / name) for name, line in zip(cases, lines, strict=True)}


def assert_predicted(place, run):
    """`place` is the number of ranks, and after a colon the one that ran, if not the first."""
    ranks, rank = map(int, f"{place}:0".split(":")[:2])
    recipe = parse_recipe(["--config", str(run / "recipe.yaml")])
    stored = json.loads((run / "stored.json").read_text())
    recipe.chosen = Choices(phases=stored["chosen"]["phases"])
    recipe.model.fuse = stored["model"]["fuse"]
    recipe.parallel = ParallelRecipe(**stored["parallel"])
    cluster = Cluster(GPUS.get(run.name[-4:].upper(), GPUS["H100"]), -(-ranks // 8), Network(min(ranks, 8)))
    plan = estimate(recipe, ModelShape.of(recipe.model), cluster)
    job = plan.pipeline_stages[rank * recipe.parallel.pipeline // ranks]
    needed, filled = peak_memory(replace(job, keep_gib=0)), peak_memory(job)
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps[-1]["tokens"] == recipe.train.batch_size * job.phase.seq_len, "too little text"
    peaks = [step["peak_memory_gib"] for step in steps]
    last = job if len(steps) > 2 else replace(job, keep_gib=0)  # the third step is the first to keep results
    sent, predicted = float((run / "sent_bytes.txt").read_text()), StepTraffic.of(last).total.total
    assert (needed.peak - CUBLAS_WORKSPACES) / GIB == pytest.approx(max(peaks[:2]), rel=0.1), run.name
    if job.phase.memory.budget_gib and len(steps) > 2:
        assert (filled.peak - CUBLAS_WORKSPACES) / GIB == pytest.approx(peaks[-1], rel=0.1), run.name
        assert peaks[1] < peaks[-1] <= device_budget_gib(job.phase, cluster.gpu.memory), run.name
    assert needed.host == pytest.approx(int((run / "host_bytes.txt").read_text()), rel=0.03), run.name
    windowed = any(layer.window for layer in job.model.layers)
    if (
        job.split.strategy == "ring" or windowed or (job.phase.frozen and job.pipeline_stage == 0)
    ):  # upper bounds
        assert sent <= predicted, run.name
    else:
        assert predicted == pytest.approx(sent, rel=0.03), run.name
    return max(peaks) * GIB, needed.host


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All in one launch, which imports and tokenizes once."""
    return dry_runs(CASES, tmp_path_factory.mktemp("dry"))


@pytest.mark.parametrize("name", CASES)
def test_memory_and_bytes_are_those_of_the_trainer(runs, name):
    assert_predicted(*runs[name])


@pytest.mark.long
@pytest.mark.parametrize("name", MORE_CASES)
def test_more_and_larger_jobs_are_predicted_too(name, tmp_path):
    assert_predicted(*dry_runs({name: MORE_CASES[name]}, tmp_path)[name])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "host_gib"), [("llama-8b-512k-one-h100", 90), ("llama-8b-1m-one-h200", 100)]
)
def test_the_longest_sequences_fit_one_gpu(name, host_gib, tmp_path):
    case = f"1 {recipe(name)} --model.path tests/plan/configs/llama-3.1-8b/config.json"
    on_device, on_host = assert_predicted(*dry_runs({name: case}, tmp_path)[name])
    assert on_device <= Cluster(GPUS[name[-4:].upper()], 1, Network(1)).usable_memory
    assert on_host <= host_gib * GIB  # of the 110 that the recipes ask for


def test_the_benchmark_compares_finished_runs(runs, tmp_path):
    run = shutil.copytree(runs["llama-64k"][1], tmp_path / "run")

    def status():
        with python("benchmarks/plan_memory.py", run, cwd=ROOT, output=tmp_path / "printed") as benchmark:
            return benchmark.wait()

    assert status() == 0
    assert "| run | 65,536 | 2 |" in (tmp_path / "printed").read_text()
    (run / "metrics.jsonl").write_text(json.dumps({"phase": "sparse", "step_s": 1, "peak_memory_gib": 70}))
    assert status() == 1
