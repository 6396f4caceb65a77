import pytest
import torch

from msa_dist import Selection, select_blocks
from msa_dist.reference import reference_select
from tests.cases import TARGETS, Case, large

every_backend = pytest.mark.parametrize("target", TARGETS)


def whole_numbers(case, target):
    """Their sums are exact in any order and often tie, so every backend must choose the very same blocks."""
    return [(3 * x).round() for x in case.inputs(target)[3:]]


@every_backend
@pytest.mark.parametrize(
    ("case", "local_blocks"),
    [
        (Case((0, 70, 70, 71, 300)), 1),
        (Case((0, 300), index_heads=6, index_key_heads=2, index_dim=10, topk=5), 2),
        (Case((0, 1031), index_heads=4, index_dim=128, block_size=128, topk=4), 1),
        (Case((0, 100), topk=2), 2),
        large(Case((0, 100), topk=64), 1),
        (Case((0, 30, 350), index_heads=1, topk=16), 1),
    ],
)
def test_selects_as_the_reference(target, case, local_blocks):
    case = target.fit(case)
    index = whole_numbers(case, target)
    got = select_blocks(*index, local_blocks=local_blocks, backend=target.backend, **case.settings).indices
    assert got.dtype == torch.int32
    assert torch.equal(got, reference_select(*index, local_blocks=local_blocks, **case.settings))


@every_backend
def test_index_heads_choose_apart(target):
    case = target.fit(Case((0, 96), topk=2))
    index_q, index_k = (torch.zeros_like(x) for x in case.inputs(target)[3:])
    index_q[:, 0, 0] = index_q[:, 1, 1] = 1
    index_k[case.block_size + 4, 0, 0] = index_k[3 * case.block_size + 2, 0, 1] = 1
    indices = select_blocks(index_q, index_k, backend=target.backend, **case.settings).indices
    assert indices[-1].tolist() == [[1, 5], [3, 5]]


@every_backend
@pytest.mark.parametrize("score", [0.0, -torch.inf, torch.nan])
def test_equal_scores_take_the_lowest_blocks(target, score):
    case = target.fit(Case((0, 96)))
    index_q, index_k = case.inputs(target)[3:]
    selection = select_blocks(index_q.fill_(1), index_k.fill_(score), backend=target.backend, **case.settings)
    assert selection.indices[[0, case.block_size, -1], 0].tolist() == [[0, -1, -1], [0, 1, -1], [0, 1, 5]]


def test_a_batch_keeps_its_axes_and_the_defaults_are_top_16_of_128():
    selection = select_blocks(torch.randn(2, 5, 3, 8), torch.randn(2, 5, 1, 8))
    assert selection.indices.shape == (2, 5, 3, 16)
    assert (selection.topk, selection.block_size) == (16, 128)


def test_from_indices_sorts_and_keeps_its_own_copy():
    indices = torch.tensor([-1, 0, -1]).repeat(40, 1, 1)
    indices[39, 0] = torch.tensor([2, -1, 1])
    selection = Selection.from_indices(indices, block_size=16)
    indices.zero_()
    assert selection.indices[[0, 39], 0].tolist() == [[0, -1, -1], [1, 2, -1]]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [([0, 2], "up to the token's own"), ([-2, 0], "must be -1"), ([1, 1], "twice"), ([0, 2**32], "own")],
)
def test_from_indices_names_a_bad_entry(blocks, message):
    indices = torch.tensor([0, -1]).repeat(60, 1, 1)
    indices[40, 0] = torch.tensor(blocks)
    with pytest.raises(ValueError, match=f"token 40, head 0.*{message}"):
        Selection.from_indices(indices, block_size=16, cu_seqlens=[0, 20, 60])


@every_backend
def test_fp8_is_exact_on_numbers_that_it_can_hold_at_any_scale(target):
    case = target.fit(Case((0, 70, 300), index_key_heads=2, index_dim=32))
    index_q, index_k = (x.clamp(-15, 15) for x in whole_numbers(case, target))
    index_q *= 2.0 ** (torch.arange(len(index_q), device=target.device) % 25 - 12)[:, None, None]
    first, second = index_k.tensor_split([case.bounds[1]])
    first *= 2.0**-20
    second *= 2.0**10
    second[case.block_size : 2 * case.block_size, 0] *= 2
    got = select_blocks(index_q, index_k, fp8=True, backend=target.backend, **case.settings).indices
    assert torch.equal(got, reference_select(index_q, index_k, **case.settings))


@every_backend
def test_fp8_changes_only_a_few_choices(target):
    case = target.fit(Case((0, 400), index_heads=1, index_dim=128))
    exact, rounded = (
        select_blocks(*case.inputs(target)[3:], fp8=fp8, backend=target.backend, **case.settings).indices
        for fp8 in (False, True)
    )
    assert 0.92 < (rounded[..., None] == exact[..., None, :]).any(-1).float().mean() < 1
