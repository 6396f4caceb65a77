"""dQ summed atomically in float16, on inputs far outside that type's range."""

from itertools import pairwise

import pytest
import torch

from msa_dist import Selection, msa_attention
from msa_dist.kernels.triton import TritonBackend, passes
from msa_dist.kernels.triton.access import PROBABILITY_SCALE
from msa_dist.kernels.triton.gradients import recompute
from msa_dist.kernels.triton.index_loss import learn
from msa_dist.kernels.triton.query_sums import QuerySums
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.reference import reference_attention, reference_select
from tests.cases import GPU_TARGETS, INTERPRETER, OTHER_CUTE_SIZES, Case, interpreted, upstream_gradient

HALF = pytest.param(INTERPRETER._replace(dtype=torch.float16), id="interpreter", marks=interpreted)
pytestmark = pytest.mark.parametrize("target", [HALF, GPU_TARGETS[1], *OTHER_CUTE_SIZES])
CASE = Case((0, 70, 140), heads=6, kv_heads=2, topk=4)


def add_scaled(launch, problem, keys, side, teacher):
    """Stands in for the Hopper kernel, and rounds each addition as its atomics do."""
    group, scale = problem.heads.group, problem.scale
    terms = torch.zeros(len(launch.tasks.rows), group, problem.dim)
    recompute(launch, problem, keys, side._replace(dq=None, partial_dq=terms), teacher)
    add_terms(launch, terms / scale, side.dq.data, side.statistics)


def learn_scaled(launch, index, statistics, teacher, sums):
    if sums is None:
        return learn(launch, index, statistics, teacher, None)
    terms = torch.zeros(len(launch.tasks.rows), 1, sums.shape[2])
    learn(launch, index, statistics, teacher, terms)
    return add_terms(
        launch, terms * PROBABILITY_SCALE.value / (index.scale * index.grads.weight), sums, statistics
    )


def add_terms(launch, terms, sums, statistics):
    sums, factors = (x.unflatten(1, (-1, terms.shape[1])) for x in (sums, statistics[..., 3:]))
    for head, _, first, edges, place in launch.tasks.table.tolist():
        rows = launch.tasks.rows[first : first + edges].long()
        sums[rows, head] += (terms[place : place + edges] * factors[rows, head]).half()


@pytest.fixture(autouse=True)
def largest_sums(monkeypatch):
    kernels = passes.Kernel(partial_attention), passes.Kernel(add_scaled, adds_scaled=True)
    monkeypatch.setattr(TritonBackend, "attention_kernels", lambda *_: kernels)
    index_kernel = passes.Kernel(learn_scaled, adds_scaled=True)
    monkeypatch.setattr(TritonBackend, "index_kernel", lambda *_: index_kernel)
    largest, finish = [], QuerySums.finish

    def watched(self, *arguments):
        largest.append(float(self.scaled.abs().max()))
        return finish(self, *arguments)

    monkeypatch.setattr(passes, "_adds_dq", lambda *_: True)
    monkeypatch.setattr(QuerySums, "finish", watched)
    return largest


def dq_and_the_references(target, case, inputs, dout):
    indices = reference_select(*inputs[3:], **case.settings)
    selection = Selection.from_indices(indices, block_size=case.block_size, cu_seqlens=case.bounds)
    q, exact_q = inputs[0].requires_grad_(), inputs[0].detach().double().requires_grad_()
    msa_attention(q, *inputs[1:3], None, None, selection=selection, backend=target.backend)[0].backward(dout)
    exact = (x.double() for x in inputs[1:])
    reference_attention(exact_q, *exact, indices=indices, **case.settings)[0].backward(dout.double())
    return q.grad.double(), exact_q.grad


def test_rows_and_documents_of_any_size_keep_their_precision(target):
    case = target.fit(CASE)
    inputs, second = case.inputs(target), slice(case.bounds[1], None)
    reach = 3 if target.dtype == torch.float16 else 30
    inputs[0][second] /= 2**reach
    inputs[1][second] *= 2**reach
    inputs[2][second] *= 2**reach
    inputs[2][:, 0] /= 2**reach
    shifts = torch.randint(-reach, reach, inputs[0].shape[:2], generator=torch.Generator().manual_seed(0))
    dout = upstream_gradient(inputs[0]) * (2.0**shifts)[:, :, None].to(inputs[0])
    got, exact = dq_and_the_references(target, case, inputs, dout)
    # A query's first few keys leave a gradient that is mostly the rounding of its output.
    later = torch.cat([torch.arange(begin + 16, end) for begin, end in pairwise(case.bounds)])
    errors = ((got - exact).norm(dim=2) / exact.norm(dim=2))[later]
    assert errors.max() < 4 * torch.finfo(target.dtype).eps


def test_terms_that_all_agree_come_near_the_bound_and_do_not_overflow(target, largest_sums):
    case = target.fit(CASE)
    inputs = case.inputs(target)
    signs = torch.tensor([1, -1]).repeat(case.bounds[-1] // 2)[:, None, None].to(inputs[0])
    inputs[0].zero_()
    inputs[1][:] = inputs[2][:] = 1.96875 * signs
    got, exact = dq_and_the_references(target, case, inputs, torch.full_like(inputs[0], 1.96875))
    assert 2**13 < largest_sums[0] <= 2**15
    assert (got - exact).abs().max() < 2 * torch.finfo(target.dtype).eps * exact.abs().max()


def test_the_index_queries_gradient_keeps_its_precision_in_documents_of_any_size(target, largest_sums):
    case = target.fit(CASE)
    inputs, second = case.inputs(target), slice(case.bounds[1], None)
    reach = 5 if target.dtype == torch.float16 else 30
    inputs[3][second] /= 2**reach
    inputs[4][second] *= 2**reach
    indices = reference_select(*inputs[3:], **case.settings)
    selection = Selection.from_indices(indices, block_size=case.block_size, cu_seqlens=case.bounds)
    exact = [x.double() for x in inputs]
    got, wanted = inputs[3].requires_grad_(), exact[3].requires_grad_()
    (1000 * msa_attention(*inputs, selection=selection, backend=target.backend)[1]).backward()
    (1000 * reference_attention(*exact, indices=indices, **case.settings)[1]).backward()
    assert 0 < largest_sums[-1] <= 2**15
    for rows in map(slice, case.bounds, case.bounds[1:]):
        error = (got.grad - wanted.grad)[rows].norm() / wanted.grad[rows].norm()
        assert error < 2 * torch.finfo(target.dtype).eps
