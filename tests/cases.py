"""Runs any backend, whole or sharded by any strategy, and the reference on the same inputs."""

import random
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from msa_dist import msa_attention, select_blocks
from msa_dist.reference import reference_attention, reference_select

INPUTS = ("q", "k", "v", "index_q", "index_k")
KL_WEIGHT = 0.7
BLOCK = 16
# Ways to call the op, as keywords of the `run_*` functions.
MODES = {
    "sparse": {},
    "dense": {"dense": True},
    "fast": {"fast": True},
    "shared": {"shared": True},  # two layers on one selection, recomputed
    "frozen": {"trained": INPUTS[3:]},
    "plain": {"dense": True, "trained": INPUTS[:3]},  # with no indexer
    "sinks": {"sinks": True, "fast": True},
    "window": {"dense": True, "trained": INPUTS[:3], "window": 21, "sinks": True},
}


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype
    dim: int = 128  # this and `index_dim` are for `fit`
    index_dim: int = 128

    def fit(self, case):
        """The case, stretched to the sizes that the Hopper kernels take if they are the target."""
        if self.backend != "cute":
            return case
        return replace(
            case,
            bounds=tuple(bound * 128 // case.block_size for bound in case.bounds),
            heads=case.index_heads * min(max(case.heads // case.index_heads, 3), 64),
            dim=self.dim,
            index_dim=self.index_dim,
            block_size=128,
        )


EXACT = Target("torch", "cpu", torch.float64)
TORCH = Target("torch", "cpu", torch.float32)
INTERPRETER = Target("triton", "cpu", torch.float32)
GPU = Target("triton", "cuda", torch.bfloat16)
CUTE = Target("cute", "cuda", torch.bfloat16)

hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) and find_spec("cutlass")),
    reason="needs an H100 or H200 and CuTe DSL",
)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
GPU_TARGETS = [
    pytest.param(GPU, id="triton", marks=pytest.mark.gpu),
    pytest.param(CUTE, id="cute", marks=[pytest.mark.gpu, hopper]),
]
OTHER_CUTE_SIZES = [
    pytest.param(
        CUTE._replace(dim=dim, index_dim=index_dim),
        id=f"cute-{dim}-{index_dim}",
        marks=[pytest.mark.gpu, hopper],
    )
    for dim, index_dim in ((64, 64), (128, 32), (128, 64), (256, 256))
]
TRITON_TARGETS = [
    pytest.param(INTERPRETER, id="interpreter", marks=interpreted),
    *GPU_TARGETS,
    *OTHER_CUTE_SIZES,
]
TARGETS = [pytest.param(TORCH, id="torch"), *TRITON_TARGETS]


def strategies(degree):
    """The keyword arguments of every strategy that a degree allows, with every shape of ring."""
    divisors = [size for size in range(1, degree) if degree % size == 0]
    found = [{"strategy": "heads"}, {"strategy": "auto"}]
    for head_degree in divisors:
        found.append({"strategy": "allgather", "head_degree": head_degree})
        for node_size in (size for size in (*divisors, degree) if size % head_degree == 0):
            found.append({"strategy": "ring", "head_degree": head_degree, "node_size": node_size})
    return found


def large(*values):
    return pytest.param(*values, marks=pytest.mark.slow_to_interpret)


@dataclass(frozen=True)
class Case:
    bounds: tuple = (0, 150)
    heads: int = 4
    kv_heads: int = 1
    index_heads: int = 2
    index_key_heads: int = 1
    dim: int = 16
    index_dim: int = 16
    block_size: int = BLOCK
    topk: int = 3
    exact_scores: bool = False  # the index scores are the same in any order of summing

    @property
    def settings(self):
        return {"topk": self.topk, "block_size": self.block_size, "cu_seqlens": self.bounds}

    def inputs(self, target=TORCH, seed=0):
        generator = torch.Generator(target.device).manual_seed(seed)
        main, kv = (self.heads, self.dim), (self.kv_heads, self.dim)
        shapes = (main, kv, kv, (self.index_heads, self.index_dim), (self.index_key_heads, self.index_dim))
        tensors = [
            torch.randn(self.bounds[-1], *shape, generator=generator, device=target.device)
            for shape in shapes
        ]
        if self.exact_scores:
            tensors[3:] = [(tensor * 8).round() / 8 for tensor in tensors[3:]]
        return [tensor.to(target.dtype) for tensor in tensors]


def sharded_case(bounds, **changes):
    """Small, with KV heads to deal out, and with a selection that must be the reference's on every rank."""
    return replace(Case(bounds, kv_heads=2, dim=8, index_dim=8, exact_scores=True), **changes)


def random_packing(rng: random.Random, blocks):
    """Empty, tiny, block-aligned and long documents, and one long enough to be sparse."""
    lengths = [rng.randint(4 * BLOCK, blocks * BLOCK)]
    while sum(lengths) < blocks * BLOCK:
        lengths.append(
            rng.choice([0, 1, BLOCK, rng.randint(2, 3 * BLOCK), rng.randint(2, blocks * BLOCK // 2)])
        )
    rng.shuffle(lengths)
    return (0, *accumulate(lengths))


def upstream_gradient(q):
    """The same numbers in every dtype."""
    generator = torch.Generator(q.device).manual_seed(1)
    return torch.randn(q.shape, generator=generator, device=q.device).bfloat16().to(q.dtype)


def differentiate(attention, inputs, trained=INPUTS, dout=None, **options):
    """The output, the gradients of the `trained` inputs, and the index loss if the indexer is among them."""
    leaves = {
        name: x.detach().requires_grad_(name in trained) for name, x in zip(INPUTS, inputs, strict=True)
    }
    tensors = list(leaves.values())
    if options.get("sinks"):  # from hardly felt to most of the softmax, and exact in every dtype
        logits = torch.arange(inputs[0].shape[-2]) * 5 % 7 - 1
        leaves["sinks"] = options["sinks"] = logits.to(inputs[0]).requires_grad_()
        trained = (*trained, "sinks")
    out, kl = attention(*tensors, **options)
    loss = (out * (upstream_gradient(out) if dout is None else dout)).sum()
    (loss if kl is None else loss + KL_WEIGHT * kl).backward()
    results = {"out": out.detach()}
    if "index_q" in trained:
        results["kl"] = options["kl_out"] if kl is None else kl.detach()
    return results | {f"d{name}": leaves[name].grad for name in trained}


def _two_layers(attention, q, k, v, index_q, index_k, **options):
    out, kl = attention(q, k, v, index_q, index_k, **options)
    out, next_kl = attention(out, v, k, index_q, index_k, **options)
    return out, kl + next_kl


def _without_indexer(q, k, v, index_q, index_k, **options):
    return msa_attention(q, k, v, None, None, **options)


def run_op(target, inputs, fast=False, trained=INPUTS, **options):
    if fast:
        kl_out = torch.zeros((), device=target.device, dtype=torch.promote_types(target.dtype, torch.float32))
        options |= {"kl_weight": KL_WEIGHT, "kl_out": kl_out}
    attention = msa_attention if "index_q" in trained else _without_indexer
    return differentiate(attention, inputs, trained, backend=target.backend, **options)


def _run_and_select(target, inputs, settings, shared=False, **mode):
    if mode.get("dense"):
        return run_op(target, inputs, **settings, **mode)
    selection = select_blocks(*inputs[3:], backend=target.backend, **settings)
    if shared:
        layer = partial(checkpoint, msa_attention, selection=selection, use_reentrant=False)
        results = differentiate(
            partial(_two_layers, layer), inputs, backend=target.backend, **settings, **mode
        )
    else:
        results = run_op(target, inputs, **settings, **mode)
    return results | {"indices": selection.indices}


# The next three take one of the `MODES` and return the same entries, with the selection as "indices".


def run_reference(case, inputs, fast=False, shared=False, **mode):
    attention = partial(_two_layers, reference_attention) if shared else reference_attention
    results = differentiate(attention, inputs, **case.settings, **mode)
    return (
        results
        if mode.get("dense")
        else results | {"indices": reference_select(*inputs[3:], **case.settings)}
    )


def run_whole(case, inputs, target=TORCH, **mode):
    return _run_and_select(target, inputs, case.settings, **mode)


def run_sharded(case, inputs, cp, order="balanced", target=TORCH, dout=None, **mode):
    """Returns the whole sequence's results. Padding is NaN going in, and must be zero coming out."""
    layout = cp.layout(case.bounds, case.block_size, order)
    shards = [layout.shard(x, pad_value=torch.nan) for x in inputs]
    dout = layout.shard(upstream_gradient(inputs[0]) if dout is None else dout, pad_value=1)
    results = _run_and_select(target, shards, {"topk": case.topk, "layout": layout}, dout=dout, **mode)
    for name, local in results.items():
        if name not in ("kl", "dsinks"):
            assert (local.cpu()[~layout.mask] == (-1 if name == "indices" else 0)).all(), (name, case, cp)
            results[name] = layout.unshard(local)
        elif cp.group is not None:
            dist.all_reduce(local, group=cp.group)
    return results


def error(got, exact):
    # Inputs are of order one, so the floor only serves results that are exactly zero, as dQ of one token is.
    scale = exact.double().norm()
    return float((got.double() - exact).norm() / (scale if scale > 1e-9 else 1.0))


def assert_same(got, expected, context):
    """For float32."""
    assert got.keys() == expected.keys(), context
    for name in expected:
        if name == "indices":
            assert torch.equal(got[name], expected[name]), (name, context)
        else:
            assert error(got[name], expected[name]) <= 1e-5, (name, context)


def assert_matches_reference(got, inputs, **options):
    """float32 is held to 1e-5, and 16-bit types to twice the error of the reference computed in that type."""
    exact = differentiate(reference_attention, [tensor.double() for tensor in inputs], **options)
    limits = dict.fromkeys(exact, 1e-5 if inputs[0].dtype == torch.float32 else 1e-12)
    if inputs[0].itemsize == 2:
        plain = differentiate(reference_attention, inputs, **options)
        limits = {name: 2 * error(plain[name], exact[name]) + 1e-5 for name in exact}
    if inputs[0].itemsize == 2 and "kl" in exact:
        # One number's rounding errors can cancel by luck, so take the plain error of each token's term.
        limits["kl"] = (
            2 * error(*(each_tokens_kl(inputs, dtype, options) for dtype in (None, torch.float64))) + 1e-5
        )
    errors = {name: error(got[name], exact[name]) for name in exact}
    assert all(errors[name] <= limits[name] for name in exact), f"errors {errors} against {limits}"
    assert all(
        got[f"d{name}"].dtype == x.dtype
        for name, x in zip(INPUTS, inputs, strict=True)
        if f"d{name}" in exact
    )


def each_tokens_kl(inputs, dtype, options):
    options = options | {"sinks": None}  # which the index loss leaves out
    return reference_attention(*(tensor.to(dtype) for tensor in inputs), **options, mean=False)[1]


def check(target, case, inputs=None, dense=False, fast=False, **options):
    """Compares under the op's own selection, which `test_selection` holds against the reference's."""
    case = target.fit(case)
    inputs = inputs or case.inputs(target)
    got = run_op(target, inputs, fast, dense=dense, **case.settings, **options)
    indices = None if dense else select_blocks(*inputs[3:], backend=target.backend, **case.settings).indices
    assert_matches_reference(got, inputs, dense=dense, indices=indices, **case.settings, **options)
