"""What the GPU backends state of their memory, against what their passes allocate."""

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from msa_dist.kernels.backend import Heads, IndexGrads, IndexLoss, KeyGrads, Keys, Upstream, Work
from msa_dist.kernels.geometry import Documents
from msa_dist.kernels.triton import TritonBackend
from msa_dist.kernels.triton.scratch import Footprint
from tests.cases import interpreted
from tests.memory import net_bytes, peak_bytes


@interpreted
@pytest.mark.parametrize(
    ("heads", "dim"), [(Heads(16, 1, 1), 128), (Heads(8, 2, 2), 128), (Heads(4, 1, 1), 512)]
)
@pytest.mark.parametrize("makes_dq", [True, False], ids=["trained", "frozen"])
def test_the_footprint_is_what_the_passes_allocate(heads, dim, makes_dq, monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    monkeypatch.setattr("msa_dist.kernels.triton.tuning.SCRATCH_BYTES", 1 << 26)
    tokens, backend = 16_384, TritonBackend()
    stated, rows = Footprint(tokens, heads, dim, 64, tokens, 128, 16, False), Documents([0, tokens], 128)
    rows = rows.in_order(torch.device("cpu"))
    sizes = (heads.query, dim), (heads.kv, dim), (heads.index_heads, 64)
    q, k, index_q = (torch.empty(tokens, *size, dtype=torch.bfloat16) for size in sizes)
    indices = torch.zeros(tokens, heads.index_heads, 16, dtype=torch.int32)
    work = Work(rows, heads, indices, torch.zeros_like(rows.start), parts=1)
    plans = [backend.plan(work)]
    assert net_bytes(lambda: plans.append(backend.plan(work))) == pytest.approx(stated.plan, rel=0.05)

    start, dk, d_index, lse = rows.start_per_head(heads.kv), k.float(), index_q.float(), q[..., 0].float()
    stream = [Keys(k, k, start, 0, range(heads.kv), KeyGrads(dk, dk, start))]
    index = IndexLoss(index_q, index_q, rows, 1.0, None, IndexGrads(torch.ones(()), d_index, d_index))
    upstream = Upstream(q, q) if makes_dq else None
    peak = peak_bytes(lambda: backend.backward(plans[0], q, lse, stream, 1.0, upstream, index))
    assert peak == pytest.approx(stated.backward(makes_dq), rel=0.05)
