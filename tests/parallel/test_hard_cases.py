"""Inputs on which context parallelism tends to hang, or to go quietly wrong."""

import pytest
import torch
import torch.distributed as dist

from msa_dist import ContextParallel, Selection, msa_attention, select_blocks
from tests.cases import (
    BLOCK,
    EXACT,
    MODES,
    TORCH,
    assert_same,
    error,
    run_reference,
    run_sharded,
    run_whole,
    sharded_case,
    upstream_gradient,
)
from tests.ranks import run_ranks


def strategies_of(group=None, **options):
    return [ContextParallel(group, strategy=name, **options) for name in ("allgather", "ring")]


def first_ranks(count):
    """A group of the first ranks; None on the others."""
    group = dist.new_group(range(count))
    return group if dist.get_rank() < count else None


def shard_inputs(layout, tensors):
    return [layout.shard(x).requires_grad_() for x in tensors]


def awkward_lengths():
    """Fewer blocks than ranks, lengths around a block's edge, an empty document, an edge inside a block."""
    for degree in (2, 3, 4):
        if (group := first_ranks(degree)) is None:
            continue
        for cu_seqlens in [(0, 1), (0, 15), (0, 17), (0, 49), (0, 61, 61, 131)]:
            case = sharded_case(cu_seqlens, heads=degree, kv_heads=1, index_heads=degree, topk=2)
            expected = run_reference(case, case.inputs(EXACT))
            for cp in [*strategies_of(group), ContextParallel(group, strategy="heads")]:
                assert_same(run_sharded(case, case.inputs(), cp), expected, (case, cp))


def ranks_that_need_nothing():
    """Rank 0 holds whole documents; then every rank does."""
    for cu_seqlens in [(0, 20, 64, 256), (0, 64, 128, 192, 256)]:
        case = sharded_case(cu_seqlens)
        for mode in (MODES["sparse"], MODES["dense"]):
            for cp in [*strategies_of(), ContextParallel(strategy="ring", node_size=2)]:
                results = run_sharded(case, case.inputs(), cp, "contiguous", **mode)
                assert_same(results, run_whole(case, case.inputs(), **mode), (case, mode, cp))


def a_document_packed_twice():
    once = sharded_case((0, 75)).inputs()
    *tensors, dout = (torch.cat([x[:9], x, x]) for x in (*once, upstream_gradient(once[0])))
    case = sharded_case((0, 9, 84, 159))
    for cp in strategies_of():
        results = run_sharded(case, tensors, cp, "contiguous", dout=dout)
        del results["kl"]
        first, second = ({name: x[start : start + 75] for name, x in results.items()} for start in (9, 84))
        assert_same(first, second, cp)


def equal_scores_take_the_lowest_blocks():
    case = sharded_case((0, 160))
    tensors = [*case.inputs()[:4], torch.zeros(160, 1, case.index_dim)]
    indices = run_sharded(case, tensors, ContextParallel(strategy="ring"))["indices"]
    assert indices[-1].tolist() == [[0, 1, 9]] * 2


def a_nan_stays_in_its_document():
    case = sharded_case((0, 70, 160))
    _, k, v, _, index_k = tensors = case.inputs()
    k[3] = v[3] = index_k[3] = torch.nan
    for cp in [*strategies_of(), *strategies_of(head_degree=2)]:
        layout = cp.layout(case.bounds, BLOCK)
        inputs = shard_inputs(layout, tensors)
        out, kl = msa_attention(*inputs, topk=case.topk, layout=layout)
        for result in (out.detach(), *torch.autograd.grad(out.sum() + kl, inputs)):
            assert layout.unshard(result)[70:].isfinite().all()
        assert layout.unshard(out.detach())[3].isnan().all()


def later_tokens_change_no_earlier_bit():
    case = sharded_case((0, 160))
    tensors, other = case.inputs(), case.inputs(seed=2)
    changed = [torch.cat([old[:100], new[100:]]) for old, new in zip(tensors, other, strict=True)]
    for cp in strategies_of():
        before, after = (run_sharded(case, inputs, cp)["out"] for inputs in (tensors, changed))
        assert torch.equal(before[:100], after[:100])


def a_selection_made_elsewhere():
    """Unused slots, and tokens that read a block of another rank but not their own."""
    case = sharded_case((0, 160))
    tensors = case.inputs()
    indices = torch.tensor([-1, 0, -1]).repeat(160, 2, 1)
    indices[100:, 1, 0] = 5
    whole = Selection.from_indices(indices, block_size=BLOCK)
    expected, _ = msa_attention(*tensors, selection=whole)
    for cp in strategies_of():
        layout = cp.layout(case.bounds, BLOCK)
        selection = Selection.from_indices(layout.shard(indices), layout=layout)
        out, _ = msa_attention(*shard_inputs(layout, tensors), selection=selection)
        assert error(layout.unshard(out.detach()), expected) <= 1e-5


def ranks_whose_losses_differ():
    """Only rank 3 uses the output, and only the others their share of the index loss."""
    case = sharded_case((0, 128))
    tensors = case.inputs()
    for cp in strategies_of():
        layout = cp.layout(case.bounds, BLOCK, "contiguous")
        inputs = shard_inputs(layout, tensors)
        out, kl = msa_attention(*inputs, topk=case.topk, layout=layout)
        grads = torch.autograd.grad(out.sum() if cp.rank == 3 else kl, inputs)

        whole = [x.clone().requires_grad_() for x in tensors]
        out, _ = msa_attention(*whole, topk=case.topk, block_size=BLOCK)
        _, kl = msa_attention(*(x[:96] for x in whole), topk=case.topk, block_size=BLOCK)
        expected = torch.autograd.grad(out[96:].sum() + kl * 96 / 128, whole)
        assert max(error(layout.unshard(a), b) for a, b in zip(grads, expected, strict=True)) <= 1e-5


def two_forwards_then_both_backwards():
    cp = ContextParallel(strategy="ring", node_size=2)
    pending = []
    for case in (sharded_case((0, 150)), sharded_case((0, 33, 170))):
        layout, tensors = cp.layout(case.bounds, BLOCK), case.inputs()
        inputs = shard_inputs(layout, tensors)
        selection = select_blocks(*inputs[3:], topk=case.topk, layout=layout)
        out, _ = msa_attention(*inputs, selection=selection)
        pending.append((case, layout, inputs[1], (out * layout.shard(upstream_gradient(tensors[0]))).sum()))
    for case, layout, k, loss in pending:
        loss.backward()
        assert error(layout.unshard(k.grad), run_whole(case, case.inputs())["dk"]) <= 1e-5


def unshard_sums_the_ranks_gradients():
    layout = ContextParallel().layout([0, 5, 70], BLOCK)
    x = torch.arange(140.0).view(2, 70)
    local = layout.shard(x, dim=1).requires_grad_()
    whole = layout.unshard(local, dim=-1)
    assert torch.equal(whole, x)
    whole.backward(x * (1 + dist.get_rank()))
    assert torch.equal(local.grad, layout.shard(10 * x, dim=1))
    for dtype in (torch.bool, torch.int16, torch.bfloat16):
        assert torch.equal(layout.unshard(layout.shard(x[0].to(dtype))), x[0].to(dtype))


CHECKS = (
    awkward_lengths,
    ranks_that_need_nothing,
    a_document_packed_twice,
    equal_scores_take_the_lowest_blocks,
    a_nan_stays_in_its_document,
    later_tokens_change_no_earlier_bit,
    a_selection_made_elsewhere,
    ranks_whose_losses_differ,
    two_forwards_then_both_backwards,
    unshard_sums_the_ranks_gradients,
)


def run_checks():
    for check in CHECKS:
        check()


@pytest.mark.slow
def test_hard_cases_on_four_ranks():
    run_ranks(4, run_checks)


def bf16_errors():
    case = sharded_case((0, 384), topk=6, dim=16, index_dim=16)
    tensors = case.inputs(TORCH._replace(dtype=torch.bfloat16))
    runs = []
    for degree in (1, 2, 4, 8):
        if (group := first_ranks(degree)) is not None:
            options = [*strategies_of(group), ContextParallel(group, strategy="ring", node_size=2)]
            runs += [run_sharded(case, tensors, cp, fast=True) for cp in options]
    if dist.get_rank() > 0:
        return None
    exact = run_reference(case, [x.double() for x in tensors])
    return [[error(results[name], exact[name]) for name in ("dk", "dv", "dindex_k")] for results in runs]


def test_bf16_key_gradients_do_not_worsen_with_the_degree():
    alone, *sharded = run_ranks(8, bf16_errors)[0]
    for errors in sharded:
        assert errors == pytest.approx(alone, rel=0.02)
