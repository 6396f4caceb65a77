"""`MSAttention` in a model of one's own."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from msa_dist.nn import MSACall, MSAConfig, MSAttention, Rope
from msa_dist.reference import reference_attention, reference_select
from tests.nn.models import assert_same_tensors, gradients

CONFIG = MSAConfig("FSS", topk=2, block_size=16, index_key_heads=1, index_dim=4, index_loss_weight=0.5)
HIDDEN = torch.randn(2, 60, 24, generator=torch.Generator().manual_seed(0))


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(
        MSAttention(CONFIG, layer, 24, heads=6, kv_heads=2, head_dim=8) for layer in range(3)
    )


def by_definition(model):
    x, kl, packing = HIDDEN.flatten(0, 1), 0, {"block_size": 16, "cu_seqlens": [0, 60, 120]}
    indexer = model[0].indexer
    index_q = indexer.q_norm(indexer.q_proj(x).view(120, 2, 4))
    index_k = indexer.k_norm(indexer.k_proj(x).view(120, 1, 4))
    indices = reference_select(index_q, index_k, topk=2, **packing)
    for layer in model:
        q, k, v = (
            projection(x).view(120, -1, 8) for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        out, layer_kl = reference_attention(q, k, v, index_q, index_k, indices=indices, **packing)
        x, kl = x + layer.o_proj(out.flatten(1)), kl + layer_kl / 3
    (x.square().mean() + 0.5 * kl).backward()
    return {"x": x.view_as(HIDDEN), "kl": kl, **gradients(model)}


@pytest.mark.parametrize("kl_scale", [None, 1.0])
def test_a_checkpointed_stack_follows_the_definition(kl_scale):
    model, x, call = layers(), HIDDEN, MSACall(CONFIG, kl_scale=kl_scale)
    for layer in model:
        x = x + checkpoint(layer, x, call, use_reentrant=False)
    kl = call.finish()
    (x.square().mean() + (0 if kl_scale else 0.5 * kl)).backward()
    assert_same_tensors({"x": x, "kl": kl, **gradients(model)}, by_definition(model))
    assert [layer.indexer is None for layer in model] == [False, True, True]


def test_one_rope_table_serves_every_row():
    layer, rope = layers()[0], Rope.at(torch.arange(60), 8, 1e4, torch.float32)
    both = layer(HIDDEN, MSACall(CONFIG, rope=rope))
    torch.testing.assert_close(both[1:], layer(HIDDEN[1:], MSACall(CONFIG, rope=rope)))
    assert not torch.allclose(both, layer(HIDDEN, MSACall(CONFIG)))


def test_a_misused_call_is_refused():
    model, call = layers(), MSACall(CONFIG)
    with pytest.raises(RuntimeError, match="layer 0, which has not run"):
        model[1](HIDDEN, call)
    model[0](HIDDEN, call)
    with pytest.raises(RuntimeError, match="new one for each forward"):
        model[0](HIDDEN, call)
    call.finish()
    with pytest.raises(RuntimeError, match="finish"):
        model[2](HIDDEN, call)
