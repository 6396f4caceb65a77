"""Convolutions and delta rules on packed shards, against their definitions taken one token at a time."""

import random
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from msa_dist import ContextParallel
from msa_dist.recurrent import load_scans
from tests.ranks import run_ranks

ORDERS = ("balanced", "contiguous", "zigzag")


def draw(tokens, key_heads=1, heads=2, dim=8, value_dim=4, width=4):
    """With so slow a decay that a state lasts for several shards."""
    generator = torch.Generator().manual_seed(tokens)
    shapes = {
        "q": (key_heads, dim),
        "k": (key_heads, dim),
        "v": (heads, value_dim),
        "g": (heads,),
        "beta": (heads,),
    }
    inputs = {name: torch.randn(tokens, *shape, generator=generator) for name, shape in shapes.items()}
    inputs["g"], inputs["beta"] = -0.01 * inputs["g"].abs(), 0.2 * inputs["beta"].sigmoid()
    weights = {
        name: torch.randn(heads * value_dim, *shape, generator=generator)
        for name, shape in (("weight", (width,)), ("bias", ()))
    }
    return inputs, weights


def by_definition(lengths, q, k, v, g, beta, weight, bias):
    outs = []
    for document in zip(*(x.split(lengths) for x in (q, k, v, g, beta)), strict=True):
        q, k, v, g, beta = document
        padded = F.pad(v.flatten(1).T, (weight.shape[1] - 1, 0))
        v = F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).T.reshape(v.shape)
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
        for t in range(len(v)):
            state = state * g[t].exp()[:, None, None]
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outs.append(torch.einsum("hkv,hk->hv", state, q[t]) / k.shape[2] ** 0.5)
    return torch.stack(outs)


def expected(lengths, dtype=torch.float64, device="cpu", **sizes):
    inputs, weights = draw(sum(lengths), **sizes)
    leaves = {
        name: x.to(dtype).to(device).double().requires_grad_() for name, x in (inputs | weights).items()
    }
    out = by_definition(lengths, **leaves)
    out.sin().sum().backward()
    return {"out": out.detach().cpu()} | {name: x.grad.cpu() for name, x in leaves.items()}


def sharded(lengths, order, dtype=torch.float64, device="cpu", **sizes):
    layout, device = ContextParallel().layout([0, *accumulate(lengths)], 16, order), torch.device(device)
    inputs, weights = draw(sum(lengths), **sizes)
    leaves = {name: x.to(device, dtype).requires_grad_() for name, x in (inputs | weights).items()}
    shards = layout.contiguous(device)
    q, k, v, g, beta = (shards.from_layout(layout.shard(leaves[name])) for name in inputs)
    bounds = torch.tensor([0, *accumulate(lengths), shards.rows * layout.cp.degree]).unique()
    scans = load_scans("auto", bounds, layout.cp.peers, device)
    v = scans.convolve(v.flatten(1), leaves["weight"], leaves["bias"], silu=True).view(v.shape)
    out = layout.unshard(shards.to_layout(scans.delta_rule(q, k, v, g, beta, normalise=True)))
    (out.double().sin().sum() / layout.cp.degree).backward()
    if layout.distributed:
        for leaf in leaves.values():
            dist.all_reduce(leaf.grad)
    return {"out": out.detach().double().cpu()} | {name: x.grad.double().cpu() for name, x in leaves.items()}


def assert_within(tolerance, actual, wanted):
    errors = {name: ((actual[name] - x).norm() / x.norm()).item() for name, x in wanted.items()}
    assert max(errors.values()) <= tolerance, errors


def drawn_packings(count):
    """The first ones have a document over all shards, edges at and next to a shard's, and empty shards."""
    rng = random.Random(0)
    drawn = [[rng.choice([1, 2, 3, 17, 64, 150]) for _ in range(rng.randint(1, 6))] for _ in range(count)]
    return [[330], [64, 63, 2, 63], [65, 64, 1], [5], *drawn]


def all_cases(packings):
    return [sharded(lengths, order) for lengths in packings for order in ORDERS]


@pytest.mark.parametrize("degree", [1, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_shards_give_the_definition(degree):
    """There are more ranks than heads."""
    packings = drawn_packings(6)
    results = iter(all_cases(packings) if degree == 1 else run_ranks(degree, all_cases, packings)[-1])
    for lengths in packings:
        wanted = expected(lengths)
        for _ in ORDERS:
            assert_within(1e-10, next(results), wanted)


REAL = {"dtype": torch.bfloat16, "device": "cuda", "key_heads": 16, "heads": 32, "dim": 128, "value_dim": 128}


def real_heads(lengths):
    return sharded(lengths, "balanced", **REAL)


@pytest.mark.gpu
@pytest.mark.parametrize("degree", [1, 3])
def test_the_kernels_give_the_definition(degree):
    """A few roundings to bfloat16, of 0.4% each at most, lie between an input and any result."""
    pytest.importorskip("fla")
    lengths = [2, 401, 1, 90]
    found = real_heads(lengths) if degree == 1 else run_ranks(degree, real_heads, lengths, backend="nccl")[-1]
    assert_within(0.02, found, expected(lengths, **REAL))
