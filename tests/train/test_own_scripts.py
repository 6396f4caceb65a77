"""The parts that go into a user's own training script, and the examples that show them."""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

from msa_dist import convert
from msa_dist.cluster.startup import start_ranks
from msa_dist.train import Sharder, initialize
from tests.nn.models import M3
from tests.ranks import python, run_ranks, torchrun
from tests.train.experts import write_base
from tests.train.runs import SPARSITY

EXAMPLES = Path(__file__).parents[2] / "examples"


def converted(inputs):
    return convert(transformers.AutoModelForCausalLM.from_pretrained(inputs / "model"), **SPARSITY).train()


def padded_batch(labelled):
    """Four rows of unequal length; `labelled` is how many of its last tokens each has labels on."""
    lengths = torch.tensor([[90], [7], [61], [40]])
    input_ids = torch.randint(3, 30, (4, 90), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(90) < lengths
    has_label = mask & (torch.arange(90) >= lengths - torch.tensor(labelled)[:, None])
    return {"input_ids": input_ids, "attention_mask": mask.long(), "labels": input_ids.where(has_label, -100)}


LABELLED = {"unequal": [60, 0, 5, 39], "three tokens": [0, 0, 0, 3], "none": [0, 0, 0, 0]}


def sgd_steps(inputs, cases):
    start_ranks(torch.device("cpu"))
    results = []
    for labelled, zero, cp, parts in cases:
        model = converted(inputs)
        sharder = Sharder(cp, block_size=16)
        rows = torch.arange(4).chunk(parts)[sharder.data_rank :: sharder.data_size]
        micro_batches = [
            {key: value[part] for key, value in padded_batch(LABELLED[labelled]).items()} for part in rows
        ] or [None]
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": len(micro_batches),
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": zero,
                "reduce_bucket_size": 5000,
                "stage3_param_persistence_threshold": 0,
            },
        }
        engine = initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)[
            0
        ]
        loss = 0
        for shard in sharder.shard(micro_batches):
            output = engine(**shard.inputs)
            engine.backward(shard.scale_loss(output.loss))
            engine.step()
            loss += output.lm_loss.detach() * shard.share
        dist.all_reduce(loss)
        results.append(
            (loss, engine._zero3_consolidated_16bit_state_dict() if zero == 3 else model.state_dict())
        )
    return results


QUICK = [("unequal", 2, 2, 4), ("unequal", 0, 2, 1), ("three tokens", 1, 4, 2), ("none", 3, 4, 1)]
OTHERS = [("unequal", 0, 1, 4), ("unequal", 1, 1, 1), ("unequal", 2, 1, 1), ("unequal", 3, 2, 4)]


@pytest.mark.parametrize(
    ("ranks", "cases"), [(4, QUICK), pytest.param(2, OTHERS, marks=pytest.mark.slow)], ids=["quick", "others"]
)
def test_one_batch_in_unequal_parts_gives_the_same_gradients(inputs, ranks, cases):
    for case, (loss, weights) in zip(cases, run_ranks(ranks, sgd_steps, inputs, cases)[0], strict=True):
        model = converted(inputs)
        output = model(**padded_batch(LABELLED[case[0]]))
        output.loss.backward()
        torch.testing.assert_close(loss, output.lm_loss)
        assert (loss == 0) == (case[0] == "none")
        for name, weight in model.named_parameters():
            error = (weight - weights[name] - weight.grad).norm()
            assert error <= 1e-4 * weight.grad.norm(), (case, name)


def misuse():
    sharder, batch = Sharder(2, block_size=16), {"input_ids": torch.arange(40)}
    with pytest.raises(ValueError, match="different batches"):
        sharder.shard([{"input_ids": torch.arange(40).roll(dist.get_rank())}])
    with pytest.raises(ValueError, match=r"came with \[1, 2\] micro-batches"):
        Sharder(1).shard([batch] * (1 + dist.get_rank()))
    with pytest.raises(ValueError, match="must be a list"):
        sharder.shard(batch)
    with pytest.raises(ValueError, match="must divide the world size"):
        Sharder(3)
    with pytest.raises(ValueError, match="remove mpu and sequence_parallel_size"):
        initialize(model=torch.nn.Linear(1, 1), config={"sequence_parallel_size": 2}, mpu=object())
    return True


def test_misuse_raises_on_every_rank():
    assert run_ranks(2, misuse) == [True, True]


def printed_losses(text):
    return [float(line.split()[1]) for line in text.splitlines() if line.startswith("loss ")]


def run_examples(commands):
    """On ranks that have met already, and stay together for the next example."""
    losses = []
    for script, *arguments in map(str.split, commands):
        with (
            mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
            mock.patch.object(sys, "argv", [script, *arguments]),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        losses.append(printed_losses(printed.getvalue()))
    return losses


@pytest.mark.skipif(torch.cuda.is_available(), reason="the examples would need a GPU for each rank")
@pytest.mark.slow
def test_the_examples_train_as_one_rank_does():
    ((deepspeed, plain),) = run_ranks(1, run_examples, ["deepspeed_script.py --cp 1", "ddp_or_fsdp.py"])
    commands = ["deepspeed_script.py --cp 2", "ddp_or_fsdp.py --wrap ddp", "ddp_or_fsdp.py --wrap fsdp"]
    for losses, expected in zip(
        run_ranks(2, run_examples, commands)[0], [deepspeed, plain, plain], strict=True
    ):
        assert losses == pytest.approx(expected, rel=1e-5)
        assert losses[2] < losses[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the example would need a GPU for each rank")
@pytest.mark.skipif(not hasattr(DistributedConfig, "ep_size"), reason="needs a later transformers")
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("family", [M3, "qwen3_moe"])
def test_the_example_with_transformers_expert_parallelism_trains_as_one_rank_does(family, tmp_path):
    write_base(family, tmp_path, output_router_logits=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / family)
    convert(base, block_size=16, topk=2).save_pretrained(tmp_path / "converted")
    command = [f"fsdp_experts.py {tmp_path / 'converted'}"]
    (alone,), (shared,) = (run_ranks(ranks, run_examples, command)[0] for ranks in (1, 2))
    assert shared == pytest.approx(alone, rel=1e-5)
    assert alone[2] < alone[0] - 0.1


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the examples need a GPU for each rank, or none")
@pytest.mark.parametrize("script", ["deepspeed_script.py", "ddp_or_fsdp.py"])
def test_the_examples_run_under_torchrun(script, tmp_path):
    with python(*torchrun(2), EXAMPLES / script, output=tmp_path / "printed") as command:
        assert command.wait() == 0
    first, _, last = printed_losses((tmp_path / "printed").read_text())
    assert last < first
