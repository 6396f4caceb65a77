"""Zigzag shards under ring-flash-attn's own ring code, with its flash-attn kernel supplied in plain torch."""

import importlib.util
import sys
import types
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from examples.ring_flash_attn_layers import WIDTH, DenseThenSparse
from msa_dist import ContextParallel
from msa_dist.reference import reference_attention
from tests.cases import BLOCK, error
from tests.ranks import run_ranks


def scores_and_values(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal):
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for rows, columns in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        visible[slice(*rows), slice(*columns)] = True
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * softmax_scale
    return scores.masked_fill(~(visible.tril() if causal else visible), -torch.inf), v


def flash_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, **unused):
    scores, v = scores_and_values(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal)
    return (
        torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).float(),
        scores.logsumexp(-1).float(),
        None,
        None,
    )


@torch.enable_grad()
def differentiate(inputs, dout, out, lse, *geometry):
    inputs = [x.detach().requires_grad_() for x in inputs]
    scores, v = scores_and_values(*inputs, *geometry)
    d_probabilities = torch.einsum("ihd,jhd->hij", dout, v) - (dout * out.detach()).sum(-1).T[..., None]
    return torch.autograd.grad(((scores - lse[..., None]).exp() * d_probabilities).sum(), inputs)


def flash_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, **unused
):
    grads = differentiate(
        (q, k, v), dout, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal
    )
    for buffer, grad in zip((dq, dk, dv), grads, strict=True):
        buffer.copy_(grad)


def supply_flash_attn():
    interface = types.ModuleType("flash_attn.flash_attn_interface")
    interface._flash_attn_forward = interface._flash_attn_backward = None
    interface._flash_attn_varlen_forward, interface._flash_attn_varlen_backward = (
        flash_forward,
        flash_backward,
    )
    sys.modules.update({"flash_attn": types.ModuleType("flash_attn"), interface.__name__: interface})


def check_example():
    supply_flash_attn()
    torch.manual_seed(0)
    # In float32, ring-flash-attn's backward would sum into the buffers that its kernel overwrites.
    model = DenseThenSparse(topk=3).double()
    for cu_seqlens in ([0, 192], [0, 131, 131, 140, 250]):
        x, dy = torch.randn(2, cu_seqlens[-1], WIDTH, dtype=torch.float64)
        settings = {"cu_seqlens": cu_seqlens, "block_size": BLOCK, "topk": model.topk}
        out, _ = reference_attention(*model.dense.split(x), *model.indexer.split(x), dense=True, **settings)
        hidden = x + out.flatten(1)
        out, kl = reference_attention(
            *model.sparse.split(hidden), *model.indexer.split(hidden.detach()), **settings
        )
        expected = hidden + out.flatten(1)
        expected_grads = torch.autograd.grad((expected * dy).sum() + kl, model.parameters())

        layout = ContextParallel(strategy="ring").layout(cu_seqlens, BLOCK, order="zigzag")
        y, kl = model(layout.shard(x), layout)
        grads = torch.autograd.grad((y * layout.shard(dy)).sum() + kl, model.parameters())
        assert error(layout.unshard(y.detach()), expected.detach()) <= 1e-5
        for grad, expected_grad in zip(grads, expected_grads, strict=True):
            dist.all_reduce(grad)
            assert error(grad, expected_grad) <= 1e-5


@pytest.mark.skipif(not importlib.util.find_spec("ring_flash_attn"), reason="needs the ring-flash-attn extra")
def test_its_dense_layers_share_our_zigzag_shards():
    run_ranks(3, check_example)
