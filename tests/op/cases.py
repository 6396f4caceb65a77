"""Runs the op and the reference on the same random inputs, and compares them."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from msa_dist import msa_attention, select_blocks
from msa_dist.reference import reference_attention

INPUTS = ("q", "k", "v", "index_q", "index_k")
KL_WEIGHT = 0.7


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def fit(self, case):
        """The case, stretched to the sizes that the Hopper kernels take if they are the target."""
        if self.backend != "cute":
            return case
        return replace(
            case,
            bounds=tuple(bound * 128 // case.block_size for bound in case.bounds),
            heads=case.index_heads * min(max(case.heads // case.index_heads, 3), 64),
            dim=128,
            index_dim=128,
            block_size=128,
            topk=min(case.topk, 16),
        )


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
TRITON_TARGETS = [pytest.param(INTERPRETER, id="interpreter", marks=interpreted), *GPU_TARGETS]
TARGETS = [pytest.param(TORCH, id="torch"), *TRITON_TARGETS]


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
    block_size: int = 16
    topk: int = 3

    @property
    def settings(self):
        return {"topk": self.topk, "block_size": self.block_size, "cu_seqlens": self.bounds}

    def inputs(self, target, seed=0):
        generator = torch.Generator(target.device).manual_seed(seed)
        main, kv = (self.heads, self.dim), (self.kv_heads, self.dim)
        shapes = (main, kv, kv, (self.index_heads, self.index_dim), (self.index_key_heads, self.index_dim))
        return [
            torch.randn(self.bounds[-1], *shape, generator=generator, device=target.device).to(target.dtype)
            for shape in shapes
        ]


def upstream_gradient(q):
    """The same numbers in every dtype."""
    generator = torch.Generator(q.device).manual_seed(1)
    return torch.randn(q.shape, generator=generator, device=q.device).bfloat16().to(q.dtype)


def differentiate(attention, inputs, **options):
    """The output, the index loss and all five gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out, kl = attention(*leaves, **options)
    loss = (out * upstream_gradient(out)).sum()
    (loss if kl is None else loss + KL_WEIGHT * kl).backward()
    grads = {f"d{name}": leaf.grad for name, leaf in zip(INPUTS, leaves, strict=True)}
    return {"out": out.detach(), "kl": options["kl_out"] if kl is None else kl.detach(), **grads}


def run_op(target, inputs, fast=False, **options):
    if fast:
        kl_out = torch.zeros((), device=target.device, dtype=torch.promote_types(target.dtype, torch.float32))
        options |= {"kl_weight": KL_WEIGHT, "kl_out": kl_out}
    return differentiate(msa_attention, inputs, backend=target.backend, **options)


def error(got, exact):
    # Inputs are of order one, so the floor only serves results that are exactly zero, as dQ of one token is.
    scale = exact.norm() if exact.norm() > 1e-9 else 1.0
    return float((got.double() - exact).norm() / scale)


def assert_matches_reference(got, inputs, **options):
    """float32 is held to 1e-5, and 16-bit types to twice the error of the reference computed in that type."""
    exact = differentiate(reference_attention, [tensor.double() for tensor in inputs], **options)
    limits = dict.fromkeys(exact, 1e-5 if inputs[0].dtype == torch.float32 else 1e-12)
    if inputs[0].itemsize == 2:
        plain = differentiate(reference_attention, inputs, **options)
        limits = {name: 2 * error(plain[name], exact[name]) + 1e-5 for name in exact}
        # One number's rounding errors can cancel by luck, so take the plain error of each token's term.
        limits["kl"] = (
            2 * error(*(each_tokens_kl(inputs, dtype, options) for dtype in (None, torch.float64))) + 1e-5
        )
    errors = {name: error(got[name], exact[name]) for name in exact}
    assert all(errors[name] <= limits[name] for name in exact), f"errors {errors} against {limits}"
    assert [got[f"d{name}"].dtype for name in INPUTS] == [tensor.dtype for tensor in inputs]


def each_tokens_kl(inputs, dtype, options):
    return reference_attention(*(tensor.to(dtype) for tensor in inputs), **options, mean=False)[1]


def check(target, case, inputs=None, dense=False, fast=False, **scales):
    """Compares under the op's own selection, which `test_selection` holds against the reference's."""
    case = target.fit(case)
    inputs = inputs or case.inputs(target)
    got = run_op(target, inputs, fast, dense=dense, **case.settings, **scales)
    indices = None if dense else select_blocks(*inputs[3:], backend=target.backend, **case.settings).indices
    assert_matches_reference(got, inputs, dense=dense, indices=indices, **case.settings, **scales)
