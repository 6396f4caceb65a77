"""Layouts need no communication, so one process can look at every rank's."""

import random
from itertools import pairwise

import pytest
import torch

from benchmarks.rank_balance import long_tailed
from msa_dist import ContextParallel
from msa_dist.parallel.peers import Peers
from tests.cases import BLOCK, assert_same, random_packing, run_sharded, run_whole, sharded_case

MILLION = 1 << 20


def as_rank(rank, degree, **options):
    return ContextParallel(Peers(None, degree, range(degree), rank), **options)


def all_layouts(degree, cu_seqlens, block_size=BLOCK, order="balanced"):
    return [as_rank(rank, degree).layout(cu_seqlens, block_size, order) for rank in range(degree)]


def positions_of(cu_seqlens):
    return torch.cat([torch.arange(end - start) for start, end in pairwise(cu_seqlens)])


@pytest.mark.parametrize("order", ["balanced", "contiguous", "zigzag"])
@pytest.mark.parametrize("degree", [1, 2, 3, 8])
def test_every_token_is_held_once_in_whole_blocks(order, degree):
    rng = random.Random(degree)
    for cu_seqlens in [
        (0, 1),
        (0, 17),
        (0, 0, 5, 5),
        *(random_packing(rng, rng.randint(5, 400)) for _ in range(8)),
    ]:
        total, positions = cu_seqlens[-1], positions_of(cu_seqlens)
        layouts = all_layouts(degree, cu_seqlens, order=order)
        owner = torch.full((total,), -1)
        for rank, layout in enumerate(layouts):
            tokens = layout.shard(torch.arange(total), pad_value=-1)
            assert len(tokens) == layouts[0].local_tokens
            assert torch.equal(tokens >= 0, layout.mask)
            assert torch.equal(layout.positions, positions[tokens] * layout.mask)
            assert (tokens[layout.mask].diff() > 0).all()
            assert (owner[tokens[layout.mask]] == -1).all()
            owner[tokens[layout.mask]] = rank
        assert (owner >= 0).all()
        assert torch.equal(owner, owner[torch.arange(total) - positions % BLOCK])
        if order != "zigzag":
            assert layouts[0].local_tokens <= total / degree + BLOCK
        if order == "contiguous":
            assert (owner.diff() >= 0).all()


@pytest.mark.parametrize("degree", [8, 32])
@pytest.mark.parametrize(
    "cu_seqlens", [[0, MILLION], [0, MILLION - 5000], *(long_tailed(MILLION, seed) for seed in range(3))]
)
def test_balanced_shares_out_attention_and_selection(degree, cu_seqlens):
    places = [layout.positions[layout.mask] // 128 for layout in all_layouts(degree, cu_seqlens, 128)]
    attended = torch.tensor([float((place + 1).clamp(max=16).sum()) for place in places])
    scored = torch.tensor([float(place.sum()) for place in places])
    # From a layer that shares its selection to one with few query heads for each index head.
    for scoring_cost in (0, 1 / 340, 1 / 85):
        work = attended + scoring_cost * scored
        assert work.max() <= 1.02 * work.mean()
    assert scored.max() <= 1.02 * scored.min()  # a dense layer's work


def test_shard_takes_any_dim_and_dtype_and_is_differentiable():
    layout = as_rank(1, 2).layout([0, 20], BLOCK, "contiguous")
    x = torch.randn(2, 20, 3, requires_grad=True)
    local = layout.shard(x, dim=-2, pad_value=7)
    assert torch.equal(local, torch.cat([x[:, 16:], torch.full((2, 12, 3), 7)], dim=1))
    local.sum().backward()
    assert torch.equal(x.grad, (torch.arange(20) >= 16).float()[:, None].expand_as(x))
    assert torch.equal(layout.shard(torch.ones(20, dtype=torch.bool)), layout.mask)


@pytest.mark.parametrize("labelled", [slice(None), slice(-3, None), slice(0)])
def test_shard_batch_shifts_labels_within_documents_before_sharding(labelled):
    cu_seqlens, ids = [0, 40, 40, 41, 100], torch.arange(1, 101)
    labels = torch.full_like(ids, -100)
    labels[labelled] = ids[labelled]
    expected = {int(ids[t]) for a, b in pairwise(cu_seqlens) for t in range(a + 1, b) if labels[t] >= 0}
    found = []
    for layout in all_layouts(4, cu_seqlens):
        batch = layout.shard_batch({"input_ids": ids[None], "labels": labels[None]})
        assert batch["num_items_in_batch"] == len(expected)
        assert batch["layout"] is layout
        assert torch.equal(batch["position_ids"], layout.positions[None])
        has_label = batch["shift_labels"] != -100
        assert torch.equal(batch["shift_labels"][has_label], batch["input_ids"][has_label] + 1)
        found += batch["shift_labels"][has_label].tolist()
    assert sorted(found) == sorted(expected)


def test_shard_batch_keeps_given_positions_and_labels_with_the_inputs():
    layout, ids = as_rank(1, 2).layout([0, 32], BLOCK, "contiguous"), torch.arange(32)
    batch = layout.shard_batch({"input_ids": ids, "position_ids": ids + 1000, "attention_mask": ids >= 0})
    assert batch["position_ids"].tolist() == [list(range(1016, 1032))]
    assert batch["shift_labels"].tolist() == [[*range(17, 32), -100]]


def test_one_process_needs_no_process_group():
    case, cp = sharded_case((0, 70, 150)), ContextParallel(strategy="ring")
    inputs, layout = case.inputs(), cp.layout(case.bounds, BLOCK)
    assert_same(run_sharded(case, inputs, cp, shared=True), run_whole(case, inputs, shared=True), case)
    assert torch.equal(layout.unshard(torch.arange(150)), torch.arange(150))


def test_a_forgotten_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        ContextParallel()


IDS = torch.arange(40)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: as_rank(0, 4, strategy="ulysses"), "strategy is 'ulysses'"),
        (lambda _: as_rank(0, 4, head_degree=3), "head_degree is 3; it must divide the degree, 4"),
        (lambda _: as_rank(0, 4, head_degree=2.0), "head_degree is 2.0"),
        (lambda _: as_rank(0, 4, strategy="heads", head_degree=2), "for a hybrid"),
        (lambda _: as_rank(0, 4, node_size=3), "node_size is 3"),
        (lambda _: ContextParallel(4), "group is 4"),
        (lambda layout: layout.cp.layout([0, 40], order="striped"), "order is 'striped'"),
        (lambda layout: layout.cp.layout([0, 40, 30]), "cu_seqlens"),
        (lambda layout: layout.local_cu_seqlens, "only 'zigzag'"),
        (lambda layout: layout.shard(IDS[None]), "x has 1 tokens along dim 0, but .* has 40"),
        (lambda layout: layout.shard(IDS, dim=1), "dim is 1"),
        (lambda layout: layout.shard_batch({"input_ids": IDS.view(2, 20)}), r"shape \(2, 20\)"),
        (lambda layout: layout.shard_batch({"input_ids": IDS, "label": IDS}), "'label'"),
        (lambda layout: layout.shard_batch({"input_ids": IDS, "attention_mask": IDS < 30}), "has zeros"),
        (lambda layout: layout.shard_batch({"input_ids": IDS, "position_ids": IDS % 25}), "restart"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(as_rank(0, 2).layout([0, 40], BLOCK))
