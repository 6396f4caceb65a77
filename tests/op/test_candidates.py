"""The cheaper selection, against the reference's definition of it."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from benchmarks import trained_selection
from msa_dist import ContextParallel, select_blocks
from msa_dist.kernels.neighbours import scored_share
from msa_dist.nn import reconfigure
from msa_dist.reference import reference_select
from tests.cases import GPU_TARGETS, TARGETS, TORCH, Case, interpreted, large, random_packing
from tests.nn.models import sparse_model, tokens
from tests.ranks import run_ranks

every_backend = pytest.mark.parametrize("target", TARGETS)


def eighths(case, target):
    """Their means and scores are exact in any order and dtype, and often tie."""
    index_q, index_k = ((2 * x).round().clamp(-4, 4) for x in case.inputs(target)[3:])
    return index_q, index_k - (torch.arange(len(index_k), device=target.device) % 3)[:, None, None]


@every_backend
@pytest.mark.parametrize(
    ("case", "local_blocks", "candidates"),
    [
        (Case((0, 70, 70, 71, 220)), 1, 4),
        large(Case((0, 133, 270), index_heads=6, index_key_heads=2, index_dim=10, topk=5), 2, 5),
        large(Case((0, 701), index_heads=1, index_dim=128, block_size=128), 1, 3),
        (Case((0, 100), topk=2), 2, 2),
    ],
)
def test_selects_as_the_reference(target, case, local_blocks, candidates, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.candidates.SCORES_AT_ONCE", 1500)
    monkeypatch.setattr("msa_dist.kernels.triton.candidates._ROWS_A_PROGRAM", 192)
    monkeypatch.setattr("msa_dist.kernels.triton.candidates._BLOCKS_A_PROGRAM", 4)
    case = target.fit(case)
    index, settings = eighths(case, target), {**case.settings, "local_blocks": local_blocks}
    got = select_blocks(*index, candidates=candidates, backend=target.backend, **settings).indices
    assert torch.equal(got, reference_select(*index, candidates=candidates, **settings))
    assert torch.equal(got, reference_select(*index, **settings)) == (local_blocks == case.topk)


@every_backend
@pytest.mark.parametrize("sign", [1, -1])
def test_fp8_is_exact_on_numbers_that_it_can_hold(target, sign):
    """With one sign, every score is negative."""
    case = target.fit(Case((0, 20, 190), index_key_heads=2, index_dim=32))
    index_q, index_k = (x.abs() for x in eighths(case, target))
    index_q = sign * index_q.clamp(max=2) * 2.0**-9
    index_k[case.bounds[1] + case.block_size :][: case.block_size] /= 4
    settings = {**case.settings, "candidates": 3}
    got = select_blocks(index_q, index_k, fp8=True, backend=target.backend, **settings).indices
    assert torch.equal(got, reference_select(index_q, index_k, **settings))


@every_backend
@pytest.mark.parametrize("fp8", [False, large(True)])
def test_neither_later_tokens_nor_other_documents_change_a_choice(target, fp8):
    case = target.fit(Case((0, 37, 160), index_heads=1, index_dim=32))
    index, settings = case.inputs(target)[3:], {"candidates": 3, "fp8": fp8, "backend": target.backend}
    whole = select_blocks(*index, **case.settings, **settings).indices
    begin, end = case.bounds[1], case.bounds[1] + 6 * case.block_size + 9
    alone = replace(case, bounds=(0, end - begin))
    part = select_blocks(*(x[begin:end] for x in index), **alone.settings, **settings).indices
    assert torch.equal(part, whole[begin:end])


@every_backend
@pytest.mark.parametrize("score", [0.0, -torch.inf, torch.nan])
def test_equal_scores_take_the_lowest_blocks(target, score):
    case = target.fit(Case((0, 96), index_heads=1))
    index_q, index_k = case.inputs(target)[3:]
    index = index_q.fill_(1), index_k.fill_(score)
    selection = select_blocks(*index, candidates=3, backend=target.backend, **case.settings)
    assert selection.indices[-1, 0].tolist() == [0, 1, 5]


def select_on_shards(backend):
    rng = random.Random(0)
    for order in ("balanced", "zigzag", "contiguous"):
        case = Case(random_packing(rng, blocks=12), index_heads=1, index_dim=32)
        index, layout = case.inputs(TORCH)[3:], ContextParallel().layout(case.bounds, case.block_size, order)
        settings = {"topk": 3, "candidates": 3, "fp8": order == "zigzag", "backend": backend}
        shards = (layout.shard(x, pad_value=torch.nan) for x in index)
        got = layout.unshard(select_blocks(*shards, layout=layout, **settings).indices)
        assert torch.equal(got, select_blocks(*index, **case.settings | settings).indices)
    with pytest.raises(ValueError, match="candidates"):
        select_blocks(*map(layout.shard, index), layout=layout, topk=3, candidates=3 + dist.get_rank())


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=[interpreted, pytest.mark.slow])])
def test_every_layout_selects_the_same(backend):
    run_ranks(3, select_on_shards, backend)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_thousands_of_blocks(target):
    case = Case((0, 300_001, 400_000), index_dim=128, block_size=128, topk=16)
    index, settings = eighths(case, target), {**case.settings, "candidates": 128}
    got, expected = (select_blocks(*index, backend=name, **settings) for name in (target.backend, "torch"))
    assert torch.equal(got.indices, expected.indices)


def test_a_model_selects_with_candidates_and_does_not_store_them():
    model, traces = reconfigure(sparse_model(), topk=3, index_candidates=3), []
    model(tokens(1, 200), observer=traces.append)
    index, settings = (traces[0].index_q, traces[0].index_k), {"topk": 3, "block_size": 16}
    assert torch.equal(traces[0].selection.indices, reference_select(*index, candidates=3, **settings))
    assert not torch.equal(traces[0].selection.indices, reference_select(*index, **settings))
    assert "index_candidates" not in model.config.msa
    with pytest.raises(ValueError, match=r"index_candidates is 3; .* from topk \(4\)"):
        reconfigure(model, topk=4)


def test_a_compiled_graph_keeps_the_candidates():
    case = Case((0, 200))
    index, settings = eighths(case, TORCH), {**case.settings, "candidates": 3}
    select = torch.compile(lambda *x: select_blocks(*x, **settings).indices, backend="eager", fullgraph=True)
    assert torch.equal(select(*index), reference_select(*index, **settings))


@pytest.mark.parametrize(("blocks", "candidates"), [(8192, 128), (256, 64), (100, 128), (256, 0)])
def test_the_share_of_scores_that_the_metrics_and_the_planner_count(blocks, candidates):
    scored = (own / 8 + candidates if 0 < candidates < own else own for own in range(blocks))
    assert scored_share(128 * blocks, 128, candidates) == pytest.approx(
        sum(scored) / sum(range(blocks)), rel=0.01
    )


@pytest.mark.parametrize("candidates", [2, 1025, -1, 8.0, True, None])
def test_a_bad_count_is_refused(candidates):
    with pytest.raises(ValueError, match=r"candidates is .*from topk \(3\) to 1024"):
        select_blocks(*Case().inputs()[3:], topk=3, candidates=candidates)


def test_a_document_of_too_many_blocks_is_refused():
    index = torch.zeros((1 << 20) + 17, 1, 2)
    with pytest.raises(ValueError, match="more than 65,536 blocks of 16"):
        select_blocks(index, index, block_size=16, candidates=16)


@pytest.mark.parametrize("length", [131_072, pytest.param(1_048_576, marks=pytest.mark.long)])
@pytest.mark.slow
def test_the_benchmarks_trained_selection_is_within_a_tenth_of_a_real_one(length):
    torch.manual_seed(0)
    index_q, index_k = trained_selection.trained_index(length, 1, 128, 128, 16, "cpu")
    runs = []
    for own in torch.linspace(length // 256, length // 128 - 1, 48).long().tolist():
        scores = index_q[own * 128 :][:32, 0] @ index_k[: own * 128, 0].T
        best = scores.unflatten(1, (own, 128)).amax(-1).topk(15).indices
        runs.append(torch.nn.functional.pad(best, (0, 1), value=own))
    found = trained_selection.statistics(torch.cat(runs)[:, None])
    assert found == pytest.approx(trained_selection.MEASURED, rel=0.1)
