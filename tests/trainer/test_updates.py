"""A prepared trainer's SGD update, log and evaluation against one process that takes the whole batch."""

import functools

import pytest
import transformers

from msa_dist.nn import is_indexer_parameter
from tests.nn.models import assert_same_tensors
from tests.ranks import run_ranks
from tests.trainer.jobs import Job, by_hand, run_each

KINDS = ("trainer", "sft", "dpo")
RECOMPUTED = {"gradient_checkpointing": True}
# The head and the indexers are above the size that ZeRO-3 keeps whole by default.
WIDE = {
    "vocab_size": 256,
    "hidden_size": 448,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "initializer_range": 0.02,
}


class OwnLoss(transformers.Trainer):
    """Reads the logits, and knows nothing of the index loss."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        output = model(**inputs)
        loss = transformers.loss.loss_utils.ForCausalLMLoss(
            output.logits, labels, output.logits.shape[-1], num_items_in_batch
        )
        loss = loss * self.accelerator.num_processes if num_items_in_batch is not None else loss
        return (loss, output) if return_outputs else loss


QUICK = {"trainer": Job(sizes={"num_hidden_layers": 4}), "sft": Job("sft"), "dpo": Job("dpo")}
# With FOUR_RANKS, each trainer and each of DDP, FSDP and ZeRO runs with and without LoRA.
TWO_RANKS = {
    "trainer-lora": Job(lora=True, strategy="ring", arguments=RECOMPUTED),
    "sft-zero3-lora": Job("sft", "zero3", lora=True, arguments=RECOMPUTED),
    "dpo-fsdp-lora": Job("dpo", "fsdp", lora=True),
    "trainer-frozen": Job(engine="fsdp", frozen=True, arguments=RECOMPUTED),
    "trainer-zero3-wide": Job(engine="zero3", sizes=WIDE),
    "trainer-windows-only": Job(family="mistral"),
    "trainer-hybrid": Job(engine="zero3", family="qwen3_next", arguments=RECOMPUTED),
    "sft-cp1": Job("sft", cp=1),
    "sft-padding-free": Job("sft", arguments={"padding_free": True, "max_length": None}),
}
MORE_ON_TWO_RANKS = {
    "trainer-own-loss": Job(subclass=OwnLoss),
    **{f"{kind}-fsdp": Job(kind, "fsdp") for kind in KINDS},
    "sft-zero2": Job("sft", "zero2"),
    **{f"{kind}-zero3-wide": Job(kind, "zero3", sizes=WIDE) for kind in KINDS[1:]},
    "trainer-zero1": Job(engine="zero1"),
    "dpo-cp1": Job("dpo", cp=1),
    **{f"{kind}-lora": Job(kind, lora=True, strategy="ring", arguments=RECOMPUTED) for kind in KINDS[1:]},
    "sft-frozen": Job("sft", "fsdp", frozen=True, arguments=RECOMPUTED),
    "trainer-heads": Job(strategy="heads", family="qwen3_moe"),
    "dpo-windows-only": Job("dpo", family="mistral", strategy="ring"),
    "trainer-sinks": Job(engine="fsdp", family="gpt_oss", arguments=RECOMPUTED),
    "sft-scaled-logits": Job("sft", family="granite"),
    "sft-plain-loss": Job("sft", arguments={"loss_type": "nll"}),
    "sft-zero3-frozen": Job("sft", "zero3", sizes=WIDE, frozen=True, arguments=RECOMPUTED),
}
FOUR_RANKS = {
    "trainer": Job(),
    "trainer-own-loss": Job(engine="zero2", subclass=OwnLoss),
    "sft": Job("sft", "fsdp", strategy="ring"),
    "dpo": Job("dpo", "zero3"),
}
ON_GPU = {
    f"{kind}-{engine}": Job(kind, engine, sizes={"num_hidden_layers": 4}, device="cuda", arguments=RECOMPUTED)
    for kind in KINDS
    for engine in ("ddp", "fsdp", "zero3")
}
LAUNCHES = {
    "quick": (2, QUICK, ()),
    "two": (2, TWO_RANKS, pytest.mark.slow),
    "more": (2, MORE_ON_TWO_RANKS, [pytest.mark.slow, pytest.mark.long]),
    "four": (4, FOUR_RANKS, pytest.mark.slow),
    "nccl": (2, ON_GPU, pytest.mark.gpu),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(launch):
        ranks, jobs, _ = LAUNCHES[launch]
        backend = "nccl" if launch == "nccl" else "gloo"
        return run_ranks(ranks, run_each, jobs, tmp_path_factory.mktemp(launch), backend=backend, timeout=800)

    return of


@pytest.mark.parametrize(
    ("launch", "name"),
    [
        pytest.param(launch, name, marks=marks)
        for launch, (_, jobs, marks) in LAUNCHES.items()
        for name in jobs
    ],
)
def test_a_step_is_that_of_one_process(results, launch, name):
    expected = by_hand(LAUNCHES[launch][1][name])
    assert all(x.any() for key, x in expected["gradients"].items() if is_indexer_parameter(key))
    for of_rank in results(launch):
        found = of_rank[name]
        assert isinstance(found, dict), found
        assert_same_tensors(found["gradients"], expected["gradients"])
        for value in ("loss", "kl"):
            assert found["log"].get(value, 0.0) == pytest.approx(expected[value], rel=1e-4)
        assert found["evaluation"].get("eval_kl", 0.0) == pytest.approx(expected["kl"], rel=1e-4)
