"""The forward with shared tiles, on selections in which neighbours mostly agree."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from msa_dist import ContextParallel, Selection, msa_attention
from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import Heads, Keys, Work
from msa_dist.kernels.geometry import Documents
from msa_dist.kernels.triton import shared_tiles
from msa_dist.reference import reference_attention, reference_select
from tests.cases import (
    TRITON_TARGETS,
    Case,
    assert_matches_reference,
    check,
    error,
    large,
    run_sharded,
    strategies,
)
from tests.ranks import run_ranks

pytestmark = pytest.mark.parametrize("target", TRITON_TARGETS)
SHARING = {"ENABLED": True, "FEWEST_BLOCKS": 2}
PACKED = Case((0, 21, 21, 150), heads=8, kv_heads=2, topk=4, exact_scores=True)


@pytest.fixture(autouse=True)
def sharing(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    for name, value in SHARING.items():
        monkeypatch.setattr(shared_tiles, name, value)


def agreeing(case, target, seed=0):
    """Index queries lean the same way, apart from a stretch in which they do not."""
    inputs = case.inputs(target, seed)
    lean = (
        2
        * inputs[3][:1].round()
        * (torch.arange(len(inputs[3])) // case.block_size != 7)[:, None, None].to(inputs[3])
    )
    inputs[3] += lean
    return inputs


def forward(case, target, inputs, indices, block_part=None):
    """Returns the output, and the share of the edges that tiles took."""
    q, k, v = inputs[:3]
    backend, rows = (
        load_backend(target.backend, q.device),
        Documents(case.bounds, case.block_size).in_order(q.device),
    )
    block_part = torch.zeros_like(rows.start) if block_part is None else block_part[: len(rows.start)]
    parts, heads = int(block_part.max()) + 1, Heads(case.heads, case.kv_heads, case.index_heads)
    plan = backend.plan(Work(rows, heads, indices, block_part, parts))
    start, each = rows.start_per_head(case.kv_heads), product(range(parts), range(case.kv_heads))
    stream = [Keys(k, v, start, part, range(head, head + 1)) for part, head in each]
    out, _ = backend.forward(plan, q, stream, case.dim**-0.5)
    return out, 1 - int(plan.rest.tasks.bounds[-1, 1]) / int((indices >= 0).sum())


def assert_output_is_the_references(out, case, inputs, indices):
    plain, exact = (
        reference_attention(*(x.to(dtype) for x in inputs), indices=indices, **case.settings)[0].nan_to_num()
        for dtype in (out.dtype, torch.float64)
    )
    assert error(out, exact) <= (1e-5 if out.dtype == torch.float32 else 2 * error(plain, exact))


@pytest.mark.parametrize(
    "case",
    [
        PACKED,
        large(replace(PACKED, heads=3, kv_heads=1, index_heads=1, dim=24, topk=5)),
        large(replace(PACKED, heads=64, kv_heads=1, index_heads=1)),
        large(Case((0, 1100), heads=2, index_heads=1, block_size=128, topk=4)),
    ],
)
def test_tiles_take_many_edges_and_change_no_output(target, case):
    case = target.fit(case)
    inputs = agreeing(case, target)
    indices = reference_select(*inputs[3:], **case.settings)
    indices[5::7, :, -1] = indices[3::11, :, 0] = indices[-30] = -1
    out, share = forward(case, target, inputs, indices)
    assert 0.3 < share < 1
    assert_output_is_the_references(out, case, inputs, indices)


@pytest.mark.parametrize("scratch_bytes", [1, large(1 << 30)], ids=["many-merges", "one-merge"])
def test_a_rings_later_hops_go_on_from_the_tiles(target, scratch_bytes, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.RING_SCRATCH_BYTES", scratch_bytes)
    case = target.fit(PACKED)
    inputs = agreeing(case, target)
    indices = reference_select(*inputs[3:], **case.settings)
    out, share = forward(case, target, inputs, indices, torch.tensor([0, 0, 1, 0, 0, 0, 2]).repeat(2))
    assert 0.1 < share < 1
    assert_output_is_the_references(out, case, inputs, indices)


@pytest.mark.slow_to_interpret
def test_gradients_in_deterministic_mode(target, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    case = target.fit(PACKED)
    check(target, case, agreeing(case, target), fast=True)


@pytest.mark.slow_to_interpret
def test_neither_later_tokens_nor_other_documents_move_an_output_by_a_bit(target, monkeypatch):
    monkeypatch.setattr(
        "numpy.matmul", lambda a, b, **_: np.einsum("ik,kj->ij", a, b)
    )  # as tensor cores, not BLAS
    case = target.fit(PACKED)
    inputs, begin, end = agreeing(case, target), case.bounds[2], case.bounds[2] + 5 * case.block_size + 3
    indices = reference_select(*inputs[3:], **case.settings)

    def run(rows, bounds):
        selection = Selection.from_indices(indices[rows], block_size=case.block_size, cu_seqlens=bounds)
        return msa_attention(
            *(x[rows] for x in inputs[:3]), None, None, selection=selection, backend=target.backend
        )[0]

    assert torch.equal(run(slice(begin, end), None), run(slice(None), case.bounds)[begin:end])


def check_sharded(target):
    vars(shared_tiles).update(SHARING, FEWEST_BLOCKS=1)
    case = target.fit(replace(PACKED, heads=6))
    inputs = agreeing(case, target)
    for options, order in zip(strategies(2), ("balanced", "zigzag", "contiguous") * 2, strict=False):
        if options["strategy"] != "auto":
            results = run_sharded(case, inputs, ContextParallel(**options), order, target, fast=True)
            assert_matches_reference(results, inputs, indices=results["indices"], **case.settings)


@pytest.mark.slow_to_interpret
def test_every_strategy(target):
    run_ranks(2, check_sharded, target, backend="nccl" if target.device == "cuda" else "gloo")
