"""A converted model inside other people's code is right, or refused by name."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from msa_dist import convert
from msa_dist.nn import is_indexer_parameter, recompute_layers, reconfigure, reset_indexers
from tests.nn.models import (
    BLOCK,
    TOPK,
    assert_same_tensors,
    dense_model,
    gradients,
    packed_positions,
    sparse_model,
    tiny_config,
    tokens,
)
from tests.ranks import run_ranks

IDS = tokens(1, 64)


def model_with_weight():
    return sparse_model(index_share="FS", index_loss_weight=0.7)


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


def sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def on_meta():
    with torch.device("meta"):
        return convert(AutoModelForCausalLM.from_config(tiny_config()), topk=TOPK, block_size=BLOCK)


def converted_at_once():
    return convert(dense_model(), topk=TOPK, block_size=BLOCK)


def late_conversions(mesh):
    with pytest.raises(ValueError, match="convert it first"):
        convert(sharded(dense_model(), mesh))
    with pytest.raises(ValueError, match="convert it first"):
        reconfigure(sharded(model_with_weight(), mesh), index_share="F")
    wrapped = DistributedDataParallel(dense_model())
    convert(wrapped.module)
    with pytest.raises(RuntimeError, match="convert it first"):
        wrapped(IDS)

    model = sharded(on_meta(), mesh).to_empty(device="cpu")
    for name, weight in dense_model().named_parameters():  # in place, as a distributed checkpoint loads
        model.get_parameter(name).to_local().data.copy_(weight.chunk(2)[dist.get_rank()])
    with pytest.raises(RuntimeError, match="reset_indexers"):
        model(IDS)
    output = reset_indexers(model)(IDS)
    return {"logits": output.logits.detach(), "kl": output.kl.detach()}


def on_ranks():
    mesh, warm_ups = init_device_mesh("cpu", (2,)), []
    for recompute, kl_scale in ((False, None), (True, None), (True, 1.0)):
        model = sharded(frozen_model(), mesh)
        if recompute:
            recompute_layers(model)
        ids = tokens(1, 64, seed=dist.get_rank())
        model(ids, labels=ids, dense=True, kl_scale=kl_scale).loss.backward()
        warm_ups.append({name: grad.full_tensor() for name, grad in gradients(model).items()})

    model, ids = sparse_model(), IDS.clone()
    theirs = context_parallel(mesh, buffers=[ids], buffer_seq_dims=[1])
    with theirs, pytest.raises(RuntimeError, match=r"msa_dist\.prepare_trainer") as refusal:
        model(ids)
    return warm_ups, str(refusal.value), model(IDS).logits.detach(), late_conversions(mesh)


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


def assert_as_if_converted_at_once(found):
    expected = converted_at_once()(IDS)
    assert_same_tensors(
        {name: found[name] for name in ("logits", "kl")}, {name: expected[name] for name in ("logits", "kl")}
    )


def test_a_model_is_converted_on_the_meta_device_and_then_sharded(results):
    assert_as_if_converted_at_once(results[3])


def other_weights():
    return convert(AutoModelForCausalLM.from_config(tiny_config()), topk=TOPK, block_size=BLOCK)


@pytest.mark.parametrize(
    ("make", "assign"),
    [(lambda: on_meta().to_empty(device="cpu"), False), (on_meta, True), (other_weights, False)],
    ids=["to_empty", "assign", "random weights"],
)
def test_dense_weights_that_are_loaded_later_need_new_indexers(make, assign):
    model = make()
    model.load_state_dict(dense_model().state_dict(), strict=False, assign=assign)
    with pytest.raises(RuntimeError, match="reset_indexers"):
        model(IDS)
    assert_as_if_converted_at_once(reset_indexers(model)(IDS))

    model = make()
    model.load_state_dict(converted_at_once().state_dict(), assign=assign)
    assert_as_if_converted_at_once(model(IDS))


def test_loading_that_leaves_the_indexers_fit_is_not_refused():
    model = converted_at_once()
    model.load_state_dict(dense_model().state_dict(), strict=False)
    assert_as_if_converted_at_once(model(IDS))

    model = other_weights()
    model.load_state_dict(dense_model().state_dict(), strict=False)
    for layer, trained in zip(model.model.layers, converted_at_once().model.layers, strict=True):
        layer.self_attn.indexer.load_state_dict(trained.self_attn.indexer.state_dict())
    assert_as_if_converted_at_once(model(IDS))


def test_an_export_that_transformers_loaded_is_not_given_new_indexers(tmp_path):
    sparse_model().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"msa_dist\.from_pretrained"):
        convert(model)
    del model.config.msa
    assert convert(model).model.msa.topk == 16
