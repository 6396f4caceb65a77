"""`parallel.ep`, adapters on the experts and load balancing, on real ranks against one plain process."""

import functools
import shutil
from unittest import mock

import pytest
import torch
import transformers

from msa_dist import convert, from_pretrained
from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.checkpoints.export import export
from msa_dist.errors import UserError
from msa_dist.experts.balance import Balance
from msa_dist.experts.find import count_experts, routed_experts
from msa_dist.experts.stored import StoredExperts
from msa_dist.integrations.deepspeed.sharding import Shard
from msa_dist.models.conversion import conversion_of
from msa_dist.models.load.pretrained import check_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import CAUSAL, family_model, family_tokens
from tests.nn.models import M3, tokens
from tests.ranks import run_ranks
from tests.train.experts import (
    ROUTER_LOSS,
    PlainExpertsRun,
    base_config,
    expert_options,
    write_base,
    write_multimodal,
)
from tests.train.runs import options, read_metrics, run_each

QWEN = "qwen3_moe"
ONE_AT_A_TIME = {"train.micro_batch_size": 1}
SAVING = {"memory.recompute": True, "memory.mlp_tiles": 2, "memory.budget_gib": 1000}
FROZEN = {"warmup.freeze_backbone": True}
BIAS = {"train.routing_bias_rate": 0.05}
LORA = {"model.lora.rank": 3, "model.lora.targets": ["q_proj", "experts"]}
DEFAULT_THRESHOLDS = {"parallel.deepspeed": None}


def spread(ep, cp, zero=1, pipeline=1):
    return {"parallel.ep": ep, "parallel.cp": cp, "parallel.zero_stage": zero, "parallel.pipeline": pipeline}


def zero_options(**options):
    return {"parallel.deepspeed": {"zero_optimization": options}}


JITTER = {"model.config": {"output_router_logits": True, "router_jitter_noise": 0.1}}
OFFLOAD = {"parallel.offload_optimizer": True}
OVERLAPPED = zero_options(overlap_comm=True, reduce_bucket_size=3000)
ONE_RANK_A_BUCKET = zero_options(use_multi_rank_bucket_allreduce=False)
PREDIVIDED = {"parallel.deepspeed": {"gradient_predivide_factor": 2.0}}
# The first nine have every pair of M3 or Qwen, ep, cp and a ZeRO stage.
PAIRWISE = {
    "m3-predivided": (M3, spread(2, 1) | ROUTER_LOSS | PREDIVIDED),
    "mixtral": ("mixtral", spread(4, 2) | ROUTER_LOSS | SAVING | {"parallel.strategy": "ring"}),
    "qwen": (QWEN, spread(4, 4) | ROUTER_LOSS),
    "qwen-lora-of-attention": (
        QWEN,
        spread(2, 1, zero=2) | ROUTER_LOSS | ONE_RANK_A_BUCKET | {"model.lora.rank": 2},
    ),
    "m3-offloaded": (M3, spread(4, 2, zero=2) | BIAS | OFFLOAD),
    "qwen-overlapped": (QWEN, spread(2, 4, zero=2) | OVERLAPPED),
    # ZeRO-3 gathers and reduces this family's block as a whole.
    "qwen-idle-ranks": (QWEN, spread(4, 1, zero=3) | ROUTER_LOSS | {"train.batch_size": 3}),
    "qwen-zero3-tiled": (QWEN, spread(2, 2, zero=3) | ROUTER_LOSS | SAVING | FROZEN | DEFAULT_THRESHOLDS),
    "m3-lora-zero3": (M3, spread(2, 4, zero=3) | ROUTER_LOSS | LORA | FROZEN | SAVING),
    "m3-pipeline": (M3, spread(2, 2, pipeline=2) | ROUTER_LOSS | BIAS | ONE_AT_A_TIME | SAVING | FROZEN),
    "qwen-pipeline-lora": (QWEN, spread(2, 1, pipeline=2) | ROUTER_LOSS | LORA | ONE_AT_A_TIME),
    "m3-without-ep-zero3": (M3, spread(1, 2, zero=3) | ROUTER_LOSS | BIAS | LORA | ONE_AT_A_TIME),
}
OTHERS = {
    "qwen-zero3-accumulated": (QWEN, spread(2, 2, zero=3) | ROUTER_LOSS | ONE_AT_A_TIME | DEFAULT_THRESHOLDS),
    "qwen-zero3-lora": (QWEN, spread(2, 4, zero=3) | ROUTER_LOSS | LORA | SAVING),
    "m3-zero3-offloaded": (M3, spread(2, 2, zero=3) | OFFLOAD),
    "m3-without-ep": (M3, spread(1, 2, pipeline=2) | ROUTER_LOSS | BIAS | LORA | FROZEN | SAVING),
    "m3-fused": (M3, spread(2, 2, zero=3) | ROUTER_LOSS | LORA | SAVING | {"model.fuse": True}),
    "qwen-fused": (QWEN, spread(1, 2, zero=3) | ROUTER_LOSS | SAVING | {"model.fuse": True}),
    "prescaled": (QWEN, spread(2, 2) | {"parallel.deepspeed": {"prescale_gradients": True}}),
}
ON_GPU = {"parallel.device": "cuda", "model.dtype": "float32", "model.backend": "torch"}
LAUNCHES = {
    "pairwise": (PAIRWISE, [pytest.mark.slow]),
    "others": (OTHERS, [pytest.mark.slow, pytest.mark.long]),
    "nccl": ({"m3": (M3, spread(2, 2, zero=2) | ROUTER_LOSS | BIAS | ON_GPU)}, [pytest.mark.gpu]),
}
UNTRAINED = {"train.steps": 1, "train.lr": 0, "train.indexer_lr": 0}


@pytest.fixture(scope="module")
def bases(inputs):
    for family in (M3, QWEN, "mixtral"):
        write_base(family, inputs)
    return inputs


@pytest.fixture(scope="module")
def launched(bases, tmp_path_factory):
    @functools.cache
    def launch(name):
        folder, cases = tmp_path_factory.mktemp(name), LAUNCHES[name][0]
        runs = [expert_options(bases, family, folder / run, x) for run, (family, x) in cases.items()]
        on_gpu = name == "nccl"
        run_ranks(2 if on_gpu else 4, run_each, runs, backend="nccl" if on_gpu else "gloo", timeout=800)
        return folder

    return launch


def first_adapters(bases, family, changes, folder):
    """A run on one rank that changes no weight. The adapters' first values must not depend on the ranks."""
    lora = {key: value for key, value in changes.items() if key.startswith("model.lora.")}
    run_ranks(1, run_each, [expert_options(bases, family, folder, lora | UNTRAINED)])
    return folder


@pytest.mark.parametrize(
    ("launch", "run"),
    [pytest.param(name, run, marks=marks) for name, (runs, marks) in LAUNCHES.items() for run in runs],
)
def test_the_update_and_the_export_are_one_processs(launch, run, bases, launched, tmp_path):
    (family, changes), folder = LAUNCHES[launch][0][run], launched(launch)
    adapters = (
        first_adapters(bases, family, changes, tmp_path / "start") if "model.lora.rank" in changes else None
    )
    plain = PlainExpertsRun(expert_options(bases, family, tmp_path, changes), adapters)
    plain.assert_same_run(folder / run)

    export(folder / run, tmp_path / "export")
    # No more blocks than a query takes, so that sparse and dense attention agree.
    ids, load = tokens(1, 32), transformers.AutoModelForCausalLM.from_pretrained
    exported = load(tmp_path / "export", attn_implementation="sdpa")
    torch.testing.assert_close(exported(ids).logits, plain.model.eval()(ids).logits, atol=1e-4, rtol=1e-4)


ADAM = {"train.optimizer": "adamw", "train.lr": 0.001, "train.indexer_lr": 0.001, "train.steps": 4}
ADAM |= {"train.qk_lr": 0.003}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, pytest.param(LORA, marks=pytest.mark.long)], ids=["whole", "lora"])
def test_a_run_resumes_at_any_expert_degree(changes, bases, tmp_path):
    changes = ADAM | ROUTER_LOSS | BIAS | changes
    degrees = spread(4, 2, zero=2), spread(2, 2, zero=3), spread(2, 1, pipeline=2), spread(1, 4)
    run_ranks(1, run_each, [expert_options(bases, M3, tmp_path / "whole", changes)])
    runs = []
    for steps, degree in enumerate(degrees, start=1):
        runs.append(
            expert_options(bases, M3, tmp_path / "resumed", changes | degree | {"train.steps": steps})
        )
    run_ranks(4, run_each, runs)
    whole, resumed = (newest_checkpoint(tmp_path / name) for name in ("whole", "resumed"))
    assert whole.shapes == resumed.shapes
    for kind, name in (key.split("/") for key in whole.shapes):
        expected = whole.read(kind, name)
        assert (resumed.read(kind, name) - expected).norm() <= 1e-4 * expected.norm(), (kind, name)


@pytest.mark.parametrize(
    ("zero", "backend"),
    [
        pytest.param(1, "gloo", marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param(3, "gloo", marks=pytest.mark.slow),
        pytest.param(2, "nccl", marks=pytest.mark.gpu),
    ],
)
def test_bfloat16_and_random_weights_do_not_depend_on_the_degree(zero, backend, bases, tmp_path):
    config = base_config(M3, output_router_logits=True)
    config.to_json_file(tmp_path / "config.json")
    changes = BIAS | {"model.path": tmp_path / "config.json", "model.dtype": "bfloat16"}
    changes |= {"parallel.device": "cuda", "model.fuse": True} if backend == "nccl" else {}
    runs = [expert_options(bases, M3, tmp_path / str(ep), changes | spread(ep, 2, zero)) for ep in (1, 2)]
    run_ranks(2, run_each, runs, backend=backend, timeout=800)
    for key in ("loss", "router_loss", "grad_norm"):
        alone, shared = (read_metrics(tmp_path / str(ep), key)[0] for ep in (1, 2))
        assert shared == pytest.approx(alone, rel=torch.finfo(torch.bfloat16).eps)
    bias = newest_checkpoint(tmp_path / "2").read(
        "weights", "model.layers.3.mlp.gate.e_score_correction_bias"
    )
    assert not torch.equal(bias, bias.bfloat16().float())


@pytest.mark.parametrize("family", [M3, QWEN, "mixtral", "multimodal"])
def test_a_share_of_the_experts_is_read_as_transformers_reads_it(family, bases, tmp_path):
    folder = write_multimodal(tmp_path) if family == "multimodal" else bases / family
    load = from_pretrained if family == "multimodal" else transformers.AutoModelForCausalLM.from_pretrained
    stacked = {name: weight for name, weight in load(folder).state_dict().items() if ".experts." in name}
    assert stacked
    for name, weight in stacked.items():
        own = torch.empty_like(weight[2:4])
        StoredExperts(str(folder)).read(int(name.split(".")[2]), name.split(".")[-1], range(2, 4), own)
        assert torch.equal(own, weight[2:4]), name


@pytest.mark.slow
@pytest.mark.long
def test_every_family_with_stacked_experts_is_read_and_counted(tmp_path):
    read, with_loss = [], []
    for family in CAUSAL:
        try:
            model = family_model(family, output_router_logits=True)
            count_experts(model)
            check_config(model.config)
        except Exception:  # it has no such experts, does not convert, or has no tiny form
            continue
        model.save_pretrained(tmp_path / family)
        stored = StoredExperts(str(tmp_path / family))
        for index, layer in enumerate(conversion_of(convert(model)).layers):
            for experts in routed_experts(layer).values():
                for name, weight in experts.named_parameters():
                    stored.read(index, name, range(1, 3), own := torch.empty_like(weight[1:3]))
                    assert torch.equal(own, weight[1:3]), family
        read.append(family)
        ids = family_tokens(1, 48)
        expected, balance = model(ids).get("aux_loss"), Balance(model, 0.0, torch.device("cpu"))
        shard = Shard({"layout": mock.Mock(mask=torch.ones(48, dtype=torch.bool))}, 1.0, 1, 1)
        with balance.counting(shard), mock.patch("torch.distributed.all_reduce"):
            model(ids)
            metrics = balance.finish(update=False)
        assert metrics["expert_load_max"] > 1 > metrics["expert_load_min"], family
        if balance.has_loss:
            assert metrics["router_loss"] == pytest.approx(expected.item(), rel=1e-5), family
            with_loss.append(family)
    assert {"granitemoe", "minimax_m2", "afmoe", QWEN} <= set(read)
    assert {QWEN, "mixtral", "olmoe"} <= set(with_loss)


def test_missing_and_misshapen_experts_are_named(bases, tmp_path):
    stored = StoredExperts(str(shutil.copytree(bases / QWEN, tmp_path / "base")))
    with pytest.raises(ValueError, match=r"0 tensors for layer 0's experts\.8\.down_proj"):
        stored.read(0, "down_proj", range(8, 9), torch.empty(1, 32, 24))
    with pytest.raises(ValueError, match=r"experts\.0\.down_proj.* shape \(32, 24\), but .* \(32, 1\)"):
        stored.read(0, "down_proj", range(1), torch.empty(1, 32, 1))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (None, {"parallel.ep": 2}, "parallel.ep: the model has no stacked, routed experts"),
        (None, LORA, "model.lora.targets: the model has no stacked, routed experts"),
        (QWEN, {"parallel.ep": 3}, "parallel.ep 3 must divide the 8 experts"),
        (QWEN, {"parallel.ep": 4}, "parallel.ep 4 needs a multiple of 4 ranks, but 6 started"),
        (QWEN, {"parallel.ep": 2, "parallel.zero_stage": 0}, "needs parallel.zero_stage 1, 2 or 3"),
        (QWEN, {"parallel.deepspeed": {"expert_parallel": {"enabled": True}}}, "and set parallel.ep"),
        (
            QWEN,
            zero_options(contiguous_gradients=False) | {"parallel.ep": 2},
            "gradients of different experts",
        ),
        (None, zero_options(round_robin_gradients=True), "misplaces the weights that a checkpoint saves"),
        ("mixtral", JITTER | {"memory.mlp_tiles": 2}, "routers' loss of mixtral works neither"),
        (QWEN, BIAS, "qwen3_moe has no routing bias"),
    ],
)
def test_what_would_be_wrong_is_refused_at_the_start(family, changes, message, bases, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("RANK", "0")
    arguments = (
        expert_options(bases, family, tmp_path, changes) if family else options(bases, tmp_path, changes)
    )
    with pytest.raises(UserError, match=message):
        Trainer(parse_recipe(arguments))
