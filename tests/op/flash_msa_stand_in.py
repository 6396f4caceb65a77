"""Flash-MSA 0.1.1's entry points in plain torch, with those habits of its kernels that matter here.

The forward always attends to the own block, the backward sees only what its tasks list, one scale serves the
attention and the indexer, and tensors are `[batch, heads, tokens, dim]`.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from msa_dist.kernels import flash_msa
from msa_dist.kernels.flash_msa import published

BLOCK = 128


def reverse_index(block_indices, *, query_chunk=32, workspace=None):
    assert workspace is not None, "the default workspace is overwritten by the next call"
    batch, heads, length, _ = block_indices.shape
    tasks, queries = [], []
    for row, head, block in torch.cartesian_prod(
        *map(torch.arange, (batch, heads, length // BLOCK))
    ).tolist():
        readers = (block_indices[row, head] == block).any(-1).nonzero().flatten()
        readers = readers[readers >= block * BLOCK].tolist()
        for start in range(0, len(readers), query_chunk):
            chunk = readers[start : start + query_chunk]
            tasks.append([row, head, block, len(chunk)])
            queries.append(chunk + [-1] * (query_chunk - len(chunk)))
    return torch.tensor(tasks, dtype=torch.int32), torch.tensor(queries, dtype=torch.int32)


def sparse_metadata(block_indices, *, backward_query_chunk, remote_query_chunk=1024):
    tasks, queries = reverse_index(block_indices, query_chunk=backward_query_chunk, workspace=object())
    return SimpleNamespace(
        task_meta=tasks, task_qids=queries, top_k_blocks=block_indices.shape[3], _indices=block_indices
    )


def _like(tensor, other):
    return tensor.repeat_interleave(other.shape[1] // tensor.shape[1], dim=1)


def _attend(q, k, v, scale, indices):
    position = torch.arange(q.shape[2])
    visible = position <= position[:, None]
    if indices is not None:
        block = position // BLOCK
        visible = visible & _like((indices[..., None] == block).any(3) | (block == block[:, None]), q)
    scores = (q @ _like(k, q).mT * scale).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ _like(v, q), scores.logsumexp(-1), torch.zeros(())


def sparse_forward(q, k, v, *, scale, metadata):
    return _attend(q, k, v, scale, metadata._indices)


def dense_forward(q, k, v, *, scale):
    return _attend(q, k, v, scale, None)


def sparse_student_lse(q_proxy, k_proxy, *, scale, metadata):
    return _attend(q_proxy, k_proxy, k_proxy, scale, metadata._indices)[1]


def backward(
    q_proxy, k_proxy, q, k, v, grad_o_main, lse_main, lse_proxy, delta_main, task_meta, task_qids,
    *, scale, grad_kl_scale, cast_outputs=True,
):  # fmt: skip
    batch, heads, length, _ = q_proxy.shape
    assert task_qids.shape[1] % (64 * heads // q.shape[1]) == 0
    assert lse_proxy.shape == (batch, heads, length)
    listed = torch.zeros(batch, heads, length, length // BLOCK, dtype=torch.bool)
    for (row, head, block, count), queries in zip(task_meta.tolist(), task_qids, strict=True):
        listed[row, head, queries[:count], block] = True
    visible = listed.repeat_interleave(BLOCK, dim=-1).tril()

    def probabilities(queries, keys, lse):
        scores = queries @ _like(keys, queries).mT * scale
        return (scores - lse[..., None]).exp().masked_fill(~_like(visible, queries), 0)

    def summed(grad, keys):
        return grad.unflatten(1, (keys.shape[1], -1)).sum(2)

    main = probabilities(q, k, lse_main)
    d_main = main * (grad_o_main @ _like(v, q).mT - delta_main[..., None]) * scale
    d_proxy = torch.zeros(visible.shape)
    if grad_kl_scale:
        teacher = main.unflatten(1, (heads, -1)).mean(2)
        d_proxy = (probabilities(q_proxy, k_proxy, lse_proxy) - teacher) * grad_kl_scale * scale
    return (
        d_proxy @ _like(k_proxy, q_proxy),
        summed(d_proxy.mT @ q_proxy, k_proxy),
        d_main @ _like(k, q),
        summed(d_main.mT @ q, k),
        summed(main.mT @ grad_o_main, v),
    )


def workspace(cache=None):
    return object()


ENTRY_POINTS = published.EntryPoints(
    sparse_metadata, reverse_index, workspace, sparse_forward, dense_forward, sparse_student_lse, backward
)


@contextmanager
def standing_in():
    """Lets the backend run on the CPU in float32. Yields the entry points, which record their calls."""
    spies = published.EntryPoints(*(mock.Mock(wraps=entry) for entry in ENTRY_POINTS))
    with mock.patch.object(published, "load", return_value=spies), mock.patch.object(flash_msa, "check"):
        yield spies
