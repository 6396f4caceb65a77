"""A converted model inside other people's code is right, or refused by name."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel

from msa_dist.nn import is_indexer_parameter, recompute_layers
from tests.nn.models import assert_same_tensors, gradients, packed_positions, sparse_model, tokens
from tests.ranks import run_ranks

IDS = tokens(1, 64)


def model_with_weight():
    return sparse_model(index_share="FS", index_loss_weight=0.7)


def own_loss(logits):
    return F.cross_entropy(logits[0, :-1], IDS[0, 1:])


def in_place(model):
    logits = model(IDS).logits
    logits *= 2
    return own_loss(logits / 2)


def adding_kl(model):
    output = model(IDS)
    return own_loss(output.logits) + 0.7 * output.kl


LOSSES = {
    "logits": lambda model: own_loss(model(IDS).logits),
    "a tuple": lambda model: own_loss(model(IDS, return_dict=False)[0]),
    "the backbone": lambda model: own_loss(model.lm_head(model.model(IDS).last_hidden_state)),
    "hidden states": lambda model: own_loss(
        model.lm_head(model(IDS, output_hidden_states=True).hidden_states[-1])
    ),
    "log_probs": lambda model: -model(IDS, labels=IDS, return_log_probs=True).log_probs.sum() / 63,
    "in place": in_place,
    "adding kl": adding_kl,
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_indexers_train_whoever_computes_the_loss(name):
    model = model_with_weight()
    model(IDS, labels=IDS).loss.backward()
    expected = gradients(model)
    LOSSES[name](model).backward()
    assert_same_tensors(gradients(model), expected)


@pytest.mark.slow
def test_a_compiled_model_trains_its_indexers_too():
    model = model_with_weight()
    model(IDS, labels=IDS).loss.backward()
    expected = gradients(model)
    own_loss(torch.compile(model, backend="aot_eager")(IDS).logits).backward()
    assert_same_tensors(gradients(model), expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 30, 64])}, "cu_seqlens: mark packed documents by position_ids"),
        ({"cu_seq_lens_q": torch.tensor([0, 30, 64])}, "position_ids"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 30, 64]), "position_ids": packed_positions([32, 32])},
            "different documents",
        ),
        ({"kl_scal": 1.0}, "did you mean kl_scale"),
        ({"return_logit": False}, "did you mean return_logits"),
        ({"is_causal": False}, "causal"),
    ],
)
def test_a_keyword_is_used_or_refused(keywords, message):
    model = sparse_model()
    for module in (model, model.model):
        with pytest.raises(ValueError, match=message):
            module(IDS, **keywords)


def frozen_model():
    model = model_with_weight().train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_indexer_parameter(name))
    return model


def on_ranks():
    mesh, warm_ups = init_device_mesh("cpu", (2,)), []
    for recompute in (False, True):
        model = frozen_model()
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        if recompute:
            recompute_layers(model)
        ids = tokens(1, 64, seed=dist.get_rank())
        model(ids, labels=ids, dense=True).loss.backward()
        warm_ups.append({name: grad.full_tensor() for name, grad in gradients(model).items()})

    model, ids = sparse_model(), IDS.clone()
    theirs = context_parallel(mesh, buffers=[ids], buffer_seq_dims=[1])
    with theirs, pytest.raises(RuntimeError, match=r"msa_dist\.prepare_trainer") as refusal:
        model(ids)
    return warm_ups, str(refusal.value), model(IDS).logits.detach()


@pytest.fixture(scope="module")
def results():
    return run_ranks(2, on_ranks)[0]


def test_a_frozen_warm_up_under_fsdp(results):
    model, ids = frozen_model(), torch.cat([tokens(1, 64, seed=rank) for rank in range(2)])
    model(ids, labels=ids, dense=True).loss.backward()
    expected = gradients(model)
    for found in results[0]:
        assert_same_tensors(found, expected)


def test_torchs_context_parallelism_is_refused_while_it_is_on(results):
    assert "context_parallel" in results[1]
    torch.testing.assert_close(results[2], sparse_model()(IDS).logits)
