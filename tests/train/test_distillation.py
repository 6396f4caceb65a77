"""`train.distill`, against plain transformers as the teacher and all logits at once."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from msa_dist.engines.distillation import Distillation
from msa_dist.errors import UserError
from msa_dist.nn import loss
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import family_model, family_tokens
from tests.ranks import run_ranks
from tests.train.runs import SPARSITY, PlainRun, assert_same_metrics, options, read_metrics, run_each

SHARE = 0.75
TAUGHT = {"train.distill": SHARE, "warmup.freeze_backbone": True}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (3.0, 2.0)], ids=["plain", "capped"])
def test_the_chunked_gradient_is_that_of_the_mixture(device, scale, cap, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 97 * 16)
    torch.manual_seed(0)
    head, their_head = (nn.Linear(width, 97).to(device) for width in (24, 12))
    hidden, theirs = (
        torch.randn(41, 24, device=device, requires_grad=True),
        torch.randn(41, 12, device=device),
    )
    targets = (targets := torch.randint(-20, 97, (41,), device=device)).where(targets >= 0, -100)
    sums, scoring, leaves = hidden.new_zeros(2), loss.Scoring(scale, cap), (hidden, *head.parameters())
    teacher = loss.Teacher(their_head, theirs, scoring, SHARE, sums)
    value = loss.chunked_summed_loss(head, hidden, targets, scoring, teacher)

    ours, wanted = (
        (x if cap is None else cap * torch.tanh(scale * x / cap))[targets >= 0].log_softmax(-1)
        for x in (head(hidden), their_head(theirs).detach())
    )
    plain = F.nll_loss(ours, targets[targets >= 0], reduction="sum")
    divergence = F.kl_div(ours, wanted, reduction="sum", log_target=True)
    torch.testing.assert_close([value, *sums], [plain, divergence, (targets >= 0).sum().float()])
    expected = torch.autograd.grad((1 - SHARE) * plain + SHARE * divergence, leaves)
    torch.testing.assert_close(torch.autograd.grad(value, leaves), expected)


class TaughtRun(PlainRun):
    def __init__(self, arguments):
        self.teacher = transformers.AutoModelForCausalLM.from_pretrained(parse_recipe(arguments).model.path)
        self.divergences = []
        super().__init__(arguments)

    def loss(self, output, batch, frozen):
        if frozen:
            return output.loss
        starts = batch["position_ids"][0] == 0
        documents = batch["input_ids"].tensor_split(starts.nonzero().flatten()[1:], dim=1)
        wanted = torch.cat([self.teacher(ids).logits[0] for ids in documents]).detach()
        predicts = (batch["labels"][0, 1:] != -100) & ~starts[1:]
        ours, wanted = (x[:-1][predicts].log_softmax(-1) for x in (output.logits[0], wanted))
        divergence = F.kl_div(ours, wanted, reduction="batchmean", log_target=True)
        self.divergences.append(divergence.item())
        return (1 - SHARE) * output.lm_loss + SHARE * divergence + SPARSITY["index_loss_weight"] * output.kl


@pytest.mark.slow
def test_a_run_on_ranks_is_that_of_one_process(inputs, tmp_path):
    cases = {
        "sharded": {"parallel.cp": 2, "parallel.zero_stage": 3, "memory.recompute": True, "model.fuse": True},
        "accumulated": {"parallel.cp": 1, "train.micro_batch_size": 1, "train.batch_size": 4},
    }
    run_ranks(2, run_each, [options(inputs, tmp_path / name, TAUGHT | x) for name, x in cases.items()])
    plain = TaughtRun(options(inputs, tmp_path / "plain", TAUGHT))
    for name in cases:
        assert_same_metrics(tmp_path / name, plain.metrics, rtol=1e-4)
        plain.assert_same_updates(tmp_path / name)
        divergences = [line.get("divergence", 0.0) for line in read_metrics(tmp_path / name)]
        assert divergences == pytest.approx([0.0, *plain.divergences], rel=1e-4)


def test_the_original_of_a_quantized_run_is_not_quantized(inputs, tmp_path):
    recipe = parse_recipe(options(inputs, tmp_path, TAUGHT | {"model.quantize": "nf4", "model.lora.rank": 2}))
    original = Distillation(recipe, torch.float32, torch.device("cpu"))._model
    stored = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
    torch.testing.assert_close(original.state_dict(), stored.state_dict())


def test_the_original_keeps_what_model_config_changes(inputs, tmp_path):
    stored = family_model("mistral", sliding_window=8, vocab_size=384, attention_dropout=0.1).eval()
    stored.save_pretrained(tmp_path / "base")
    changes = {
        "model.path": tmp_path / "base",
        "model.config": {"sliding_window": None, "attention_dropout": 0},
    }
    recipe = parse_recipe(options(inputs, tmp_path, TAUGHT | changes))
    original, ids = Distillation(recipe, torch.float32, torch.device("cpu"))._model, family_tokens(1, 40)
    torch.testing.assert_close(original(ids).logits, stored(ids).logits, rtol=0, atol=1e-4)


def test_an_original_that_msa_cannot_run_is_refused_at_the_start(inputs, tmp_path):
    family_model("gemma2", attn_logit_softcapping=5.0, vocab_size=384).save_pretrained(tmp_path / "base")
    changes = {"model.path": tmp_path / "base", "model.config": {"attn_logit_softcapping": None}}
    changes["model.index_share"] = None
    with pytest.raises(UserError, match=r"leave train\.distill out.*soft-capping"):
        Trainer(parse_recipe(options(inputs, tmp_path / "run", TAUGHT | changes)))


def test_only_phases_within_the_originals_reach_are_taught(inputs, tmp_path):
    stages = [{"steps": 1}, {"steps": 1, "reach": 4096}]
    trainer = Trainer(parse_recipe(options(inputs, tmp_path, TAUGHT | {"stages": stages})))
    assert [phase.name for phase in trainer.taught] == ["stage 1"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.reach": 4096}, "at most the 2,048 tokens that the original model reaches"),
        ({"train.reach": 4096, "model.config": {"max_position_embeddings": 4096}}, "at most the 2,048"),
        ({"train.distill": 2}, "train.distill must be at most 1"),
        ({"parallel.pipeline": 2}, "does not work with parallel.pipeline"),
        ({"model.path": "config"}, "needs an original"),
    ],
)
def test_a_run_without_a_teacher_is_refused(changes, message, inputs, tmp_path):
    changes = {key: inputs / "model/config.json" if x == "config" else x for key, x in changes.items()}
    with pytest.raises(UserError, match=message):
        Trainer(parse_recipe(options(inputs, tmp_path, TAUGHT | changes)))
