"""The million-token recipes fit their clusters, and run when shrunk."""

import json
import math
import re
from pathlib import Path

import deepspeed  # noqa: F401  (so that the ranks fork from a server that has imported it)
import pytest
import transformers

from msa_dist.parallel.cost import Network
from msa_dist.plan.hardware import GPUS, Cluster
from msa_dist.recipe.model_config import load_config
from msa_dist.recipe.parsing import parse_recipe
from tests.nn.models import EXTRAS, M3
from tests.plan.settling import plan_of, settled
from tests.ranks import run_ranks
from tests.train.runs import read_metrics, run_each

ROOT = Path(__file__).parents[2]
RECIPES = ["llama-8b-1m-h100", "llama-8b-1m-b200", "qwen3-8b-1m-h100", "qwen3-8b-1m-b200"]
EXPERTS = [
    pytest.param(x, marks=[pytest.mark.slow, pytest.mark.long])
    for x in ("minimax-m3-1m-h100", "qwen3-30b-a3b-1m-h100")
]
HYBRID = "qwen3.5-9b-1m-h100"
ONE_GPU = ["llama-8b-512k-one-h100", "llama-8b-1m-one-h200"]


def recipe_file(name):
    return ROOT / f"launch/recipes/{name}.yaml"


def config_folder(name):
    """Stands in for the hub."""
    return (
        ROOT
        / "tests/plan/configs"
        / parse_recipe([f"--config={recipe_file(name)}"]).model.path.split("/")[1].lower()
    )


def planned(name, cluster):
    recipe, _ = settled(f"--config={recipe_file(name)}", f"--model.path={config_folder(name)}", on=cluster)
    assert recipe.train.seq_len == load_config(recipe.model).max_position_embeddings
    plan = plan_of(recipe, cluster)
    assert plan.fits
    return plan


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECIPES, HYBRID, *EXPERTS])
def test_a_recipe_fits_its_cluster_and_hardly_warms_up(name):
    nodes, gpu = int(re.search(r"--nodes (\d+)", recipe_file(name).read_text())[1]), GPUS[name[-4:].upper()]
    plan = planned(name, Cluster(gpu, nodes, Network(inside_node=gpu.nvlink)))
    assert plan.job.phase.seq_len == 1_048_576
    assert plan.job_seconds < 1.05 * plan.phases[-1].seconds


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_GPU)
def test_a_recipe_for_one_gpu_fits_it_and_its_host(name):
    plan = planned(name, Cluster(GPUS[name[-4:].upper()], 1, Network(1), host_memory=128 * 2**30))
    assert 0 < plan.memory.host < 0.8 * 128 * 2**30


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=pytest.mark.slow) for x in RECIPES[::3]),  # each model and each GPU
        *(
            pytest.param(x, marks=[pytest.mark.slow, pytest.mark.long])
            for x in (*RECIPES[1:3], HYBRID, ONE_GPU[0])
        ),
        *EXPERTS,
    ],
)
def test_a_shrunken_recipe_trains(name, tmp_path):
    """Only sizes and paths change, and what the planner would choose on GPUs."""
    config = json.loads((config_folder(name) / "config.json").read_text())
    config |= {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    if config["model_type"] == M3:
        config |= EXTRAS[M3]
    elif "num_experts" in config:
        config |= {"num_experts": 8, "moe_intermediate_size": 16}
    config = transformers.AutoConfig.for_model(**config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    records = [json.dumps({"text": f"Document {number}. " * 20}) for number in range(20)]
    (tmp_path / "data.jsonl").write_text("\n".join(records))

    ranks = 1 if name in ONE_GPU else 4 if "h100" in name else 2
    changes = {
        "config": recipe_file(name),
        "output_dir": tmp_path / "run",
        "model.path": tmp_path / "model",
        "model.tokenizer": "bytes",
        "model.block_size": 16,
        "model.topk": 2,
        "data.path": tmp_path / "data.jsonl",
        "data.cache_dir": tmp_path / "cache",
        "train.steps": 3,
        "train.seq_len": 128,
        "train.batch_size": 1,
        "warmup.steps": 1,
        "warmup.seq_len": 64,
        "warmup.batch_size": ranks,
        "parallel.zero_stage": 3,
        "memory.recompute": True,
        "eval.sequences": 1,
        "parallel.head_degree": min(ranks, 2),
        "parallel.ep": 2 if config.model_type in (M3, "qwen3_moe") else 1,
        "parallel.device": "cpu",
    }
    run_ranks(ranks, run_each, [[f"--{key}={value}" for key, value in changes.items()]])

    steps = read_metrics(tmp_path / "run")
    assert [step["phase"] for step in steps] == ["warmup", "sparse", "sparse"]
    assert all(0 < step[key] < math.inf for step in steps for key in ("loss", "kl", "grad_norm"))
    assert steps[-1]["eval_loss"] == pytest.approx(math.log(320), rel=0.05)
    assert (tmp_path / "run/checkpoints/step-00000003").is_dir()
