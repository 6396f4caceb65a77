"""The plan of a hybrid against a step measured on an H200, since no dry run has fla-core's kernels."""

import json
from pathlib import Path

import pytest

from msa_dist.parallel.cost import Network
from msa_dist.plan.hardware import GIB, GPUS, Cluster
from msa_dist.plan.search import estimate
from msa_dist.plan.shape import BF16, ModelShape
from msa_dist.recipe.parsing import parse_recipe

MEASURED = json.loads((Path(__file__).parents[2] / "benchmarks/results/hybrid.json").read_text())["cases"]
CONFIG = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "vocab_size": 16032}


@pytest.mark.parametrize("case", [x for x in MEASURED if x.get("keep_gib") == 0], ids=lambda x: x["tokens"])
def test_memory_and_time_are_those_measured(case):
    keys = {
        "model.config": json.dumps(CONFIG),
        "model.fuse": True,
        "model.backend": "cute",
        "warmup.steps": 0,
    }
    keys |= {"train.seq_len": case["tokens"], "train.batch_size": 1, "memory.recompute": True}
    keys |= {"memory.mlp_tiles": case["tokens"] // 32768, "memory.budget_gib": 0}
    recipe = parse_recipe([f"--{key}={value}" for key, value in keys.items()])
    model = ModelShape.of(recipe.model)
    plan = estimate(recipe, model, Cluster(GPUS["H200"], 1, Network(1)))
    # The benchmark has weights and gradients, and no optimizer.
    peak = plan.memory.kept + plan.memory.working + 2 * BF16 * model.weights
    assert peak / GIB == pytest.approx(case["peak_gib"], rel=0.1)
    assert 1000 * plan.step.total == pytest.approx(case["ms"], rel=0.1)
