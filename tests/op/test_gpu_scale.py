"""Sizes that only a GPU reaches."""

import random
from itertools import accumulate

import pytest
import torch

from msa_dist import msa_attention, select_blocks
from tests.cases import (
    GPU_TARGETS,
    INPUTS,
    Case,
    assert_matches_reference,
    check,
    error,
    run_op,
    upstream_gradient,
)

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("target", GPU_TARGETS)]

M3 = {
    "heads": 64,
    "kv_heads": 4,
    "index_heads": 4,
    "dim": 128,
    "index_dim": 128,
    "block_size": 128,
    "topk": 16,
}


def m3_case(*bounds, **changes):
    return Case(bounds, **M3 | changes)


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_m3_heads_with_real_sparsity(target, dense, monkeypatch):
    # Small enough that the work takes many launches and merges.
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.SCRATCH_BYTES", 1 << 24)
    check(target, m3_case(0, 3000, 3300, heads=32, kv_heads=2, index_heads=2), dense=dense, fast=True)


def test_rows_whose_offsets_pass_2_to_the_31(target):
    tokens, last = 266_240, 2_304
    case = m3_case(0, tokens - last, tokens)
    leaves = [x.requires_grad_() for x in case.inputs(target)]
    tail = [x.detach()[-last:] for x in leaves]
    selection = select_blocks(*leaves[3:], backend=target.backend, **case.settings)
    out, _ = msa_attention(
        *leaves, selection=selection, kl_weight=0.7 * tokens / last, backend=target.backend
    )
    dout = torch.zeros_like(out)
    dout[-last:] = upstream_gradient(tail[0])
    out.backward(dout)
    got = {f"d{name}": leaf.grad[-last:].clone() for name, leaf in zip(INPUTS, leaves, strict=True)}
    got |= {"out": out.detach()[-last:].clone(), "kl": msa_attention(*tail)[1]}
    tail = [x.clone() for x in tail]
    del leaves, out, dout
    assert_matches_reference(got, tail, indices=selection.indices[-last:])


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_70000_one_token_documents(target, dense):
    case = m3_case(*range(70_001), heads=32, kv_heads=2, index_heads=2)
    inputs = case.inputs(target)
    got = run_op(target, inputs, fast=True, dense=dense, **case.settings)
    assert torch.equal(got["out"], inputs[2].repeat_interleave(16, dim=1))
    assert error(got["dv"], upstream_gradient(inputs[0]).double().unflatten(1, (2, 16)).sum(2)) < 4e-3
    assert abs(got["kl"]) < 1e-5


def test_no_length_or_packing_compiles_anything_new(target, monkeypatch):
    triton = pytest.importorskip("triton")
    draw, compiled = random.Random(0), []

    def step(lengths):
        case = m3_case(0, *accumulate(lengths), heads=32, kv_heads=2, index_heads=2)
        for dense in (False, True):
            run_op(target, case.inputs(target), fast=True, dense=dense, **case.settings)

    step([3000])
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"])
    )
    if target.backend == "cute":
        monkeypatch.setattr("cutlass.cute.compile", lambda *args, **options: pytest.fail("compiled again"))
    for lengths in [[1], [16], [4096]] + [
        [draw.randint(1, 9000) for _ in range(n % 5 + 1)] for n in range(17)
    ]:
        step(lengths)
    assert compiled == []


def test_float32_is_refused_rather_than_run_slowly(target):
    case = Case()
    with pytest.raises(TypeError, match=r"q is torch\.float32.*bfloat16 or float16"):
        msa_attention(*(x.float() for x in case.inputs(target)), backend=target.backend, **case.settings)
