"""The forward with shared tiles, on selections in which neighbours mostly agree."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from msa_dist import ContextParallel, Selection, msa_attention
from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import Heads, Keys, Work
from msa_dist.kernels.geometry import Documents, Placement
from msa_dist.kernels.triton import passes
from msa_dist.kernels.triton.shared_tiles import HEADER, OWN_BLOCK, SharingPlan
from msa_dist.kernels.triton.sparse_forward import partial_attention
from msa_dist.reference import reference_attention, reference_select
from tests.cases import (
    GPU_TARGETS,
    INTERPRETER,
    OTHER_CUTE_SIZES,
    TRITON_TARGETS,
    Case,
    assert_matches_reference,
    check,
    error,
    interpreted,
    run_sharded,
    strategies,
)
from tests.ranks import run_ranks

on_hopper = pytest.mark.parametrize("target", [GPU_TARGETS[1], OTHER_CUTE_SIZES[0]])
PACKED = Case((0, 21, 21, 150), heads=32, kv_heads=2, topk=4, exact_scores=True)


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def agreeing(case, target):
    """Index queries lean the same way, apart from a stretch in which they do not."""
    inputs = case.inputs(target)
    leans = torch.arange(len(inputs[3])) // case.block_size != 7
    inputs[3] += 2 * inputs[3][:1].round() * leans[:, None, None].to(inputs[3])
    return inputs


def with_gaps(case, inputs):
    indices = reference_select(*inputs[3:], **case.settings)
    indices[5::7, :, -1] = indices[3::11, :, 0] = indices[-30] = -1
    return indices


def work_of(case, indices, rows=None):
    rows = rows or Documents(case.bounds, case.block_size).in_order(indices.device)
    return Work(rows, Heads(case.heads, case.kv_heads, case.index_heads), indices, 0 * rows.start, parts=1)


def listed_edges(plan):
    """`(row, head, block)`, with blocks numbered through the packed sequence."""
    own, edges = plan.work.queries.own_block.tolist(), []
    for head, lists in enumerate(plan.sharing.lists.tolist()):
        for entry in lists:
            first_row, _, queries, blocks = entry[:HEADER]
            pairs = entry[HEADER:][: 2 * blocks]
            for block, mask in zip(pairs[::2], pairs[1::2], strict=True):
                assert bool(mask & OWN_BLOCK) == (block == own[first_row])
                edges += [(first_row + query, head, block) for query in range(queries) if mask >> query & 1]
    return edges


def voted_edges(work, tile_queries):
    rows, size = work.queries, work.queries.documents.block_size
    selected, edges = rows.selected_blocks(work.indices).tolist(), []
    for own in rows.held.tolist():
        start, length = int(rows.start[own]), int(rows.documents.block_length[own])
        before = int(rows.start[own - 1]) if rows.documents.block_place[own] else -1
        earlier = [*(range(before, before + size) if before >= 0 else ())]
        for head in range(work.heads.index_heads):
            for first in range(start, start + length, tile_queries):
                voters = [*earlier, *range(start, first + 1)][-8:]
                votes = Counter(block for row in voters for block in selected[row][head] if block >= 0)
                shared = {own, *(block for block, count in votes.items() if count >= 3)}
                if len(shared & set(selected[first][head])) > work.indices.shape[2] / 2:
                    tile = range(first, min(first + tile_queries, start + length))
                    edges += [
                        (row, head, block) for row in tile for block in shared & set(selected[row][head])
                    ]
    return edges


@pytest.mark.parametrize("target", TRITON_TARGETS[:2])
@pytest.mark.parametrize(("tile_queries", "topk"), [(12, 4), (3, 5)])
def test_tiles_take_the_edges_that_earlier_queries_vote_for(target, tile_queries, topk):
    case = replace(PACKED, topk=topk, index_heads=1 + (tile_queries > 3), kv_heads=1)
    indices = with_gaps(case, agreeing(case, target))
    whole = Documents(case.bounds, case.block_size).in_order(indices.device)
    start = whole.start.index_fill(0, torch.tensor([6]), -1)  # on another rank
    indices[whole.own_block == 6] = -1
    work = work_of(case, indices, Placement(whole.documents, start, whole.rows, whole.device))
    plan, expected = SharingPlan(work, indices, tile_queries), voted_edges(work, tile_queries)
    assert sorted(listed_edges(plan)) == sorted(expected)

    tasks, rows = plan.sharing.rest.tasks.table.tolist(), plan.sharing.rest.tasks.rows.tolist()
    rest = [(row, head, block) for head, block, first, count, _ in tasks for row in rows[first:][:count]]
    selected = work.queries.selected_blocks(indices)
    every = [
        (row, head, int(selected[row, head, slot])) for row, head, slot in (indices >= 0).nonzero().tolist()
    ]
    assert sorted(rest + expected) == sorted(every)
    assert 0.3 < len(expected) / len(every) < 1


@interpreted
def test_the_merge_goes_on_from_a_tiles_result():
    case = replace(PACKED, bounds=(0, 100), heads=2, kv_heads=1, index_heads=1, topk=5)
    q, k, v, *_ = inputs = agreeing(case, INTERPRETER)
    indices = with_gaps(case, inputs)
    plan = SharingPlan(work_of(case, indices), indices, 12)
    seen = torch.zeros(100, 100, dtype=torch.bool)
    for row, _, block in listed_edges(plan):
        seen[row, block * case.block_size :][: case.block_size] = True
    scores = (q @ k[:, 0].T * case.dim**-0.5).masked_fill(~seen.tril()[:, None], -torch.inf)
    begun = scores.softmax(-1) @ v[:, 0], scores.logsumexp(-1)
    stream = [Keys(k, v, plan.work.queries.start_per_head(1), 0, range(1))]
    kernel, problem = passes.Kernel(partial_attention), passes.problem_of(plan.work, q, case.dim**-0.5)
    out, _ = passes.sparse_forward(kernel, plan.sharing.rest, problem, stream, begun)
    assert seen.any()
    assert_output_is_the_references(out, case, inputs, indices)


def assert_output_is_the_references(out, case, inputs, indices):
    plain, exact = (
        reference_attention(*(x.to(dtype) for x in inputs), indices=indices, **case.settings)[0].nan_to_num()
        for dtype in (out.dtype, torch.float64)
    )
    assert error(out, exact) <= (1e-5 if out.dtype == torch.float32 else 2 * error(plain, exact))


@on_hopper
@pytest.mark.parametrize(
    "case",
    [
        PACKED,
        replace(PACKED, heads=13, kv_heads=1, index_heads=1, topk=5),
        replace(PACKED, heads=64, kv_heads=1, index_heads=1),
        Case((0, 4100), heads=16, index_heads=1, block_size=128, topk=16),
    ],
)
def test_tiles_take_many_edges_and_change_no_output(target, case):
    case = target.fit(case)
    q, k, v, *_ = inputs = agreeing(case, target)
    indices, backend = with_gaps(case, inputs), load_backend(target.backend, q.device)
    plan = backend.plan(work_of(case, indices))
    start = plan.work.queries.start_per_head(case.kv_heads)
    stream = [Keys(k, v, start, 0, range(head, head + 1)) for head in range(case.kv_heads)]
    assert 0.3 < len(listed_edges(plan)) / int((indices >= 0).sum()) < 1
    assert_output_is_the_references(
        backend.forward(plan, q, stream, case.dim**-0.5)[0], case, inputs, indices
    )


@on_hopper
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients(target, deterministic, dtype, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    case, target = target.fit(PACKED), target._replace(dtype=dtype)
    check(target, case, agreeing(case, target), fast=True)


@on_hopper
def test_neither_later_tokens_nor_other_documents_move_an_output_by_a_bit(target):
    case = target.fit(PACKED)
    inputs, begin, end = agreeing(case, target), case.bounds[2], case.bounds[2] + 5 * case.block_size + 3
    indices = reference_select(*inputs[3:], **case.settings)

    def run(rows, bounds):
        selection = Selection.from_indices(indices[rows], block_size=case.block_size, cu_seqlens=bounds)
        return msa_attention(
            *(x[rows] for x in inputs[:3]), None, None, selection=selection, backend=target.backend
        )[0]

    whole = run(slice(None), case.bounds)
    for cut in range(end, end + 40, 3):
        assert torch.equal(run(slice(begin, cut), None), whole[begin:cut])


def check_sharded(target):
    case = target.fit(PACKED)
    inputs = agreeing(case, target)
    for options, order in zip(strategies(2), ("balanced", "zigzag", "contiguous") * 2, strict=False):
        if options["strategy"] != "auto":
            results = run_sharded(case, inputs, ContextParallel(**options), order, target, fast=True)
            assert_matches_reference(results, inputs, indices=results["indices"], **case.settings)


@on_hopper
def test_every_strategy(target):
    run_ranks(2, check_sharded, target, backend="nccl")
