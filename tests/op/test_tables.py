"""The tables of a packing are made on the host, and outlive the call that made them."""

from dataclasses import replace

import pytest
import torch

from msa_dist import ContextParallel, msa_attention, select_blocks
from tests.cases import GPU, TARGETS, TORCH, Case, assert_matches_reference, check, run_op


def test_a_cu_seqlens_changed_in_place_is_a_new_packing():
    case, bounds = Case((0, 60, 150)), torch.tensor([0, 61, 150])
    inputs = case.inputs(TORCH)
    run_op(TORCH, inputs, **case.settings | {"cu_seqlens": bounds})
    bounds[1] = 60
    got = run_op(TORCH, inputs, **case.settings | {"cu_seqlens": bounds})
    assert_matches_reference(got, inputs, **case.settings)


def test_one_packing_serves_other_heads_and_blocks():
    case = Case((0, 62, 150))
    for changes in ({}, {"kv_heads": 2}, {"block_size": 32}):
        check(TORCH, replace(case, **changes))


def test_training_after_inference_mode():
    case = Case((0, 63, 150))
    inputs = case.inputs(TORCH)
    with torch.inference_mode():
        msa_attention(*inputs, **case.settings)
    selection = select_blocks(*inputs[3:], **case.settings)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    torch.compile(msa_attention, backend="aot_eager")(*leaves, selection=selection)[1].backward()
    torch.testing.assert_close(leaves[3].grad * 0.7, run_op(TORCH, inputs, **case.settings)["dindex_q"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_host_tables_ignore_the_default_device(target, dense):
    case = target.fit(Case((0, 5, 41 + dense)))
    inputs = case.inputs(target)
    with torch.device("meta"):
        got = run_op(target, inputs, fast=True, dense=dense, **case.settings)
    assert_matches_reference(got, inputs, dense=dense, **case.settings)


@pytest.mark.gpu
@pytest.mark.parametrize("sharded", [False, True])
def test_a_stream_does_not_read_tables_that_another_has_yet_to_make(sharded):
    check(GPU, Case((0, 64, 150)))  # compiles
    case = Case((0, 65, 150))
    inputs, options = case.inputs(GPU), case.settings
    if sharded:
        options = {"topk": case.topk, "layout": ContextParallel().layout(case.bounds, case.block_size)}
    torch.cuda.synchronize()
    results = []
    for cycles in (10**9, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(cycles)
            results.append(msa_attention(*inputs, **options)[0])
    torch.cuda.synchronize()
    assert torch.equal(*results)


@pytest.mark.gpu
def test_capture_in_a_cuda_graph_is_refused():
    inputs = Case().inputs(GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs[0].mul_(2)
        with pytest.raises(RuntimeError, match="outside the graph"):
            msa_attention(*inputs, **Case().settings)
