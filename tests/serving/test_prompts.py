"""Chunks of several prompts on scattered pages, against the last rows of the reference. It needs no vLLM."""

from itertools import accumulate

import pytest
import torch

from msa_dist.integrations.vllm.prompts import Prompts, as_rows
from msa_dist.integrations.vllm.servable import PAGE, request_groups
from msa_dist.kernels.backend import SelectionRule
from msa_dist.reference import reference_attention, reference_select
from tests.cases import GPU_TARGETS, TRITON_TARGETS, Case, error

# A whole prompt, a chunk from inside a block, one from a block's start, and a single token.
LENGTHS, NEW, LIMITS = [70, 530, 400, 390], [70, 30, 16, 1], (800, 150)


def paged(x, table, heads_first):
    """As one of two layers whose pages alternate, with NaN wherever nothing may be read."""
    shape = [table.numel(), 2, PAGE, *x.shape[1:]]
    cache = x.new_full(shape, torch.nan)
    if heads_first:
        cache = cache.transpose(2, 3).contiguous().transpose(2, 3)
    for pages, tokens in zip(table, x.split(LENGTHS), strict=True):
        for page, block in zip(pages, tokens.split(PAGE), strict=False):
            cache[page, 1, : len(block)] = block
    return cache[:, 1]


@pytest.mark.parametrize("target", [TRITON_TARGETS[0], GPU_TARGETS[0]])
@pytest.mark.parametrize(("key_heads", "heads_first"), [(1, False), (2, True)])
def test_chunks_on_pages_give_the_references_last_rows(target, key_heads, heads_first):
    bounds = tuple(accumulate(LENGTHS, initial=0))
    case = Case(bounds, 4, 2, 2, key_heads, block_size=PAGE, exact_scores=True)
    q, k, v, index_q, index_k = inputs = case.inputs(target)
    table = torch.randperm(20, generator=torch.Generator().manual_seed(0)).view(4, 5).int()
    new = torch.cat([torch.arange(end - count, end) for end, count in zip(bounds[1:], NEW, strict=True)])

    prompts, out = (
        Prompts([0, *accumulate(NEW)], LENGTHS, LIMITS, q.device),
        torch.full_like(q[new], torch.nan),
    )
    prompts.select(index_q[new], paged(index_k, table, False), table, SelectionRule(case.topk, 2))
    prompts.attend(q[new], paged(torch.cat([k, v], 2), table, heads_first), table, case.dim**-0.5, out)

    def expected(dtype):
        indices = reference_select(index_q, index_k, local_blocks=2, **case.settings)
        return reference_attention(*(x.to(dtype) for x in inputs), indices=indices, **case.settings)[0][new]

    exact = expected(torch.float64)
    assert error(out, exact) <= 1e-5 + 2 * error(expected(target.dtype), exact)


@pytest.mark.parametrize(
    ("lengths", "new", "ends"),
    [
        (LENGTHS, NEW, [2, 4]),
        ([800, 800, 5], [32, 32, 5], [1, 2, 3]),  # as when they share a prefix
        ([127] * 5, [1] * 5, [2, 4, 5]),
    ],
)
def test_a_group_of_requests_is_no_larger_than_the_longest_ones_chunk(lengths, new, ends):
    assert list(request_groups(lengths, new, *LIMITS)) == list(map(slice, [0, *ends], ends))


def test_it_refuses_pages_that_lie_between_rows():
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT"):
        as_rows(torch.zeros(2, 3 * PAGE + 1, 4)[:, :-1].unflatten(1, (PAGE, 3)))
