"""One attention call, run on shards and whole, and the comparison of the two."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from msa_dist import msa_attention, select_blocks
from msa_dist.reference import reference_attention, reference_select

BLOCK = 16
NAMES = ("q", "k", "v", "index_q", "index_k")
KL_WEIGHT = 3.0
# "shared" is two layers on one selection, recomputed; "frozen" trains the indexer alone; "plain" has none.
MODES = ("sparse", "dense", "fast", "shared", "frozen", "plain")


@dataclass(frozen=True)
class Case:
    cu_seqlens: tuple[int, ...]
    mode: str = "sparse"
    order: str = "balanced"
    heads: tuple[int, int, int, int] = (4, 2, 2, 1)  # query, KV, index, index key
    topk: int = 3
    block_size: int = BLOCK
    dim: int = 8
    seed: int = 0
    backend: str = "auto"

    @property
    def dense(self):
        return self.mode in ("dense", "plain")

    def inputs(self, dtype=torch.float32, device="cpu"):
        """The five inputs and the output's gradient. Index scores are exact in any order of summing."""
        generator = torch.Generator().manual_seed(self.seed)
        query, kv, index, index_key = self.heads
        counts = dict(zip((*NAMES, "dout"), (query, kv, kv, index, index_key, query), strict=True))
        tensors = {
            name: torch.randn(self.cu_seqlens[-1], count, self.dim, generator=generator)
            for name, count in counts.items()
        }
        for name in ("index_q", "index_k"):
            tensors[name] = (tensors[name] * 8).round() / 8
        return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}


def random_packing(rng: random.Random, blocks):
    """Empty, tiny, block-aligned and long documents, and one long enough to be sparse."""
    lengths = [rng.randint(4 * BLOCK, blocks * BLOCK)]
    while sum(lengths) < blocks * BLOCK:
        lengths.append(
            rng.choice([0, 1, BLOCK, rng.randint(2, 3 * BLOCK), rng.randint(2, blocks * BLOCK // 2)])
        )
    rng.shuffle(lengths)
    return (0, *accumulate(lengths))


def _train(case, tensors, layer):
    """Backpropagates through `layer(q, k, v, index_q, index_k) -> (out, kl, loss term)`."""
    trained = {"frozen": NAMES[3:], "plain": NAMES[:3]}.get(case.mode, NAMES)
    q, k, v, index_q, index_k = (tensors[name].clone().requires_grad_(name in trained) for name in NAMES)
    out, kl, loss = layer(q, k, v, index_q, index_k)
    if case.mode == "shared":
        out, next_kl, next_loss = layer(out, v, k, index_q, index_k)
        kl, loss = kl + next_kl, loss + next_loss
    ((out * tensors["dout"]).sum() + loss).backward()
    inputs = zip(NAMES, (q, k, v, index_q, index_k), strict=True)
    results = {"out": out.detach()} | {f"d{name}": x.grad for name, x in inputs if name in trained}
    return results if case.mode == "plain" else results | {"kl": kl.detach()}


def run_reference(case, tensors):
    settings = {"topk": case.topk, "block_size": case.block_size, "cu_seqlens": case.cu_seqlens}

    def layer(*inputs):
        out, kl = reference_attention(*inputs, dense=case.dense, **settings)
        return out, kl, KL_WEIGHT * kl

    results = _train(case, tensors, layer)
    if not case.dense:
        results["indices"] = reference_select(tensors["index_q"], tensors["index_k"], **settings)
    return results


def run_op(case, tensors, **where):
    """`where` is a layout, or `cu_seqlens` and `block_size`."""
    selection, where = None, where | {"backend": case.backend}
    if not case.dense:
        selection = select_blocks(tensors["index_q"], tensors["index_k"], topk=case.topk, **where)

    def layer(*inputs):
        if case.mode == "plain":
            return msa_attention(*inputs[:3], None, None, dense=True, **where)[0], None, 0
        if case.mode == "fast":
            kl = torch.zeros((), device=inputs[0].device)
            return msa_attention(*inputs, topk=case.topk, kl_weight=KL_WEIGHT, kl_out=kl, **where)[0], kl, 0
        if case.mode == "shared":
            out, kl = checkpoint(msa_attention, *inputs, selection=selection, use_reentrant=False, **where)
        else:
            out, kl = msa_attention(*inputs, topk=case.topk, dense=case.dense, **where)
        return out, kl, KL_WEIGHT * kl

    results = _train(case, tensors, layer)
    return results if selection is None else results | {"indices": selection.indices}


def run_whole(case, tensors):
    return run_op(case, tensors, cu_seqlens=case.cu_seqlens, block_size=case.block_size)


def run_sharded(case, tensors, cp):
    """Returns the whole sequence's results. Padding is NaN going in, and must be zero coming out."""
    layout = cp.layout(case.cu_seqlens, case.block_size, case.order)
    shards = {
        name: layout.shard(x, pad_value=torch.nan if name in NAMES else 1) for name, x in tensors.items()
    }
    results = run_op(case, shards, layout=layout)
    for name, local in results.items():
        if name == "kl":
            dist.all_reduce(local, group=cp.group)
        else:
            assert (local.cpu()[~layout.mask] == (-1 if name == "indices" else 0)).all(), (name, case, cp)
            results[name] = layout.unshard(local)
    return results


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_same(actual, expected, context):
    assert actual.keys() == expected.keys(), context
    for name in expected:
        if name == "indices":
            assert torch.equal(actual[name], expected[name]), (name, context)
        else:
            # In a one-token document the exact index loss and most gradients are zero.
            scale = float(expected[name].double().norm())
            assert (actual[name].double() - expected[name]).norm() <= 1e-5 * (scale if scale > 1e-6 else 1), (
                name,
                context,
            )


def strategies(degree):
    """The keyword arguments of every strategy that a degree allows, with every shape of ring."""
    divisors = [size for size in range(1, degree) if degree % size == 0]
    found = [{"strategy": "heads"}, {"strategy": "auto"}]
    for head_degree in divisors:
        found.append({"strategy": "allgather", "head_degree": head_degree})
        for node_size in (size for size in (*divisors, degree) if size % head_degree == 0):
            found.append({"strategy": "ring", "head_degree": head_degree, "node_size": node_size})
    return found
