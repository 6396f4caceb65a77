"""The GPU backends as a ring drives them: keys come in parts, and scratch fills many times."""

import pytest
import torch

from msa_dist.kernels import load_backend
from msa_dist.kernels.backend import Heads, IndexGrads, IndexLoss, KeyGrads, Keys, Upstream, Work
from msa_dist.kernels.geometry import Documents
from msa_dist.reference import reference_select
from tests.cases import KL_WEIGHT, TRITON_TARGETS, Case, assert_matches_reference, upstream_gradient


@pytest.mark.parametrize("target", TRITON_TARGETS)
@pytest.mark.parametrize("scratch_bytes", [1, 1 << 30], ids=["many-merges", "one-merge"])
def test_parts_add_up_to_the_whole(target, scratch_bytes, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.RING_SCRATCH_BYTES", scratch_bytes)
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.SCRATCH_BYTES", 1)
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.CHUNK_EDGES_PER_BLOCK", 32)
    case = target.fit(Case((0, 20, 110), kv_heads=2))
    q, k, v, index_q, index_k = inputs = case.inputs(target)
    backend = load_backend(target.backend, q.device)
    rows = Documents(case.bounds, case.block_size).in_order(q.device)
    indices = reference_select(index_q, index_k, **case.settings)
    # Part 2 has no block, and is left out as a ring leaves out a hop that brings nothing.
    block_part = torch.tensor([0, 1, 3]).repeat(3)[: rows.documents.blocks]
    plan = backend.plan(Work(rows, Heads(case.heads, 2, 2), indices, block_part, parts=4))

    dk, dv, d_index_q, d_index_k = (torch.zeros_like(x, dtype=torch.float32) for x in inputs[1:])
    start, terms = rows.start_per_head(2), index_q[..., 0].numel()
    stream = [Keys(k, v, start, part, range(2), KeyGrads(dk, dv, start)) for part in (0, 1, 3)]
    grads = IndexGrads(dk.new_tensor(KL_WEIGHT / terms), d_index_q, d_index_k)
    index = IndexLoss(
        index_q, index_k, rows, case.index_dim**-0.5, dk.new_zeros((), dtype=torch.float64), grads
    )
    out, lse = backend.forward(plan, q, stream, case.dim**-0.5)
    dq = backend.backward(plan, q, lse, stream, case.dim**-0.5, Upstream(out, upstream_gradient(out)), index)

    got = {"out": out, "dq": dq, "dk": dk, "dv": dv, "dindex_q": d_index_q, "dindex_k": d_index_k}
    got = {name: value.to(q.dtype) for name, value in got.items()} | {"kl": index.divergence / terms}
    assert_matches_reference(got, inputs, indices=indices, **case.settings)
