"""One rank of three differs. All must raise one error, and the group must work afterwards."""

import pytest
import torch
import torch.distributed as dist

from msa_dist import ContextParallel, msa_attention, select_blocks
from tests.cases import BLOCK, assert_same, run_sharded, run_whole, sharded_case
from tests.ranks import run_ranks

CASE = sharded_case((0, 40, 144))
MANY_DOCUMENTS = (*range(0, 144, 8), 144)


def call(
    function=msa_attention,
    strategy="ring",
    cu_seqlens=CASE.bounds,
    order="balanced",
    change=None,
    **options,
):
    layout = ContextParallel(strategy=strategy).layout(cu_seqlens, BLOCK, order)
    q, k, v, index_q, index_k = map(layout.shard, CASE.inputs())
    if change is not None:
        q, k, v = map(change, (q, k, v))
    if function is select_blocks:
        return select_blocks(index_q, index_k, layout=layout, **options)
    if function == "unshard":
        return layout.unshard(q)
    return msa_attention(q, k, v, index_q, index_k, layout=layout, **options)


# name: (what all pass, what rank 1 passes instead, what the message must say)
FAULTS = {
    "packing": ({}, {"cu_seqlens": (0, 41, 144)}, "layout on ranks [1]: 144 tokens, cu_seqlens [0, 41, 144]"),
    "long packing": (
        {"cu_seqlens": MANY_DOCUMENTS},
        {"cu_seqlens": (0, 7, *MANY_DOCUMENTS[2:])},
        "layout on ranks [1]",
    ),
    "order": ({}, {"order": "zigzag"}, "block_size 16, zigzag"),
    "strategy": (
        {},
        {"strategy": "allgather"},
        "cp on ranks [1]: ContextParallel(degree=3, strategy='allgather'",
    ),
    "topk": ({"topk": 2}, {"topk": 3}, "topk on ranks [0, 2]: 2\n  topk on ranks [1]: 3"),
    "dense": ({}, {"dense": True}, "topk on ranks [1]: dense"),
    "scale": ({}, {"softmax_scale": 0.5}, "softmax_scale"),
    "fast path": ({}, {"kl_weight": 1.0}, "kl_weight"),
    "head size": ({}, {"change": lambda x: x[..., :4]}, "q on ranks [1]"),
    "dtype": ({}, {"change": torch.Tensor.double}, "torch.float64"),
    "gradients": ({}, {"change": torch.Tensor.requires_grad_}, "requires_grad on ranks [1]: ['q', 'k', 'v']"),
    "bad length": ({}, {"change": lambda x: x[1:]}, "error on ranks [1]: ValueError"),
    "bad type": ({}, {"topk": "3"}, "error on ranks [1]: TypeError: topk is '3'"),
    "another call": ({}, {"function": "unshard"}, "call on ranks [1]: unshard"),
    "selecting": ({"function": select_blocks}, {"local_blocks": 2}, "local_blocks on ranks [1]: 2"),
    "unsharding": ({"function": "unshard"}, {"change": lambda x: x[:, :1]}, "x on ranks [1]"),
    "the same mistake": (
        {"strategy": "heads"},
        {},
        "head_degree is 3, which does not divide the heads of index_q",
    ),
}


def provoke():
    messages = {}
    for name, (common, odd, _) in FAULTS.items():
        with pytest.raises(ValueError, match=r"disagree|head_degree") as caught:
            call(**(common | odd if dist.get_rank() == 1 else common))
        messages[name] = str(caught.value)
    results = run_sharded(CASE, CASE.inputs(), ContextParallel(strategy="ring"))
    assert_same(results, run_whole(CASE, CASE.inputs()), "after the errors")
    return messages


def test_ranks_that_disagree_raise_the_same_error():
    first, *others = run_ranks(3, provoke, timeout=120)
    assert others == [first, first]
    for name, (_, _, expected) in FAULTS.items():
        assert expected in first[name]
