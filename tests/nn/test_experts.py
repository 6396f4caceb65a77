"""Fused experts against transformers' own loop over the experts."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from msa_dist import convert
from msa_dist.nn import fuse_layers
from tests.nn.families import family_model
from tests.nn.models import EXTRAS, M3, assert_same_tensors, gradients

FAMILIES = {"qwen3_moe": {}, M3: EXTRAS[M3] | {"swiglu_limit": 1.5}}


def both(family, path="layers.1.mlp.experts"):
    """The family's module and the fused one."""
    plain = family_model(family, **FAMILIES[family])
    plain.set_experts_implementation("eager")
    model = convert(copy.deepcopy(plain), block_size=16)
    assert path in fuse_layers(model)
    return (each.model.get_submodule(path) for each in (plain, model))


def routed(tokens, experts, device="cpu", dtype=torch.float32):
    """No token chooses the first expert."""
    generator = torch.Generator().manual_seed(tokens)
    weights, chosen = torch.rand(tokens, experts - 1, generator=generator).topk(2)
    hidden = 2 * torch.randn(tokens, 64, generator=generator)
    return hidden.to(device, dtype), (chosen + 1).to(device), weights.to(device, dtype)


def results(module, *inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    out = module(*inputs)
    out.float().sin().sum().backward()
    found = (
        {"out": out} | {str(n): x.grad for n, x in enumerate(inputs) if x.requires_grad} | gradients(module)
    )
    return {name: x.detach().float() for name, x in found.items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_compiled_experts_are_the_familys(family):
    plain, fused = both(family)
    for tokens in (37, 50):
        assert_same_tensors(results(fused, *routed(tokens, 4)), results(plain, *routed(tokens, 4)), 1e-5)


@pytest.mark.parametrize("path", ["layers.0.mlp", "layers.1.mlp.shared_experts"])
def test_a_clamped_mlp_is_the_familys(path):
    (plain, fused), hidden = both(M3, path), routed(37, 4)[0][None]
    assert_same_tensors(results(fused, hidden), results(plain, hidden), 1e-5)


def test_another_ranks_experts_add_nothing():
    (plain, fused), (hidden, chosen, weights) = both("qwen3_moe"), routed(37, 5)
    elsewhere = chosen == 4
    expected = results(plain, hidden, chosen.masked_fill(elsewhere, 0), weights.masked_fill(elsewhere, 0))
    expected["2"] = expected["2"].masked_fill(elsewhere, 0)
    assert_same_tensors(results(fused, hidden, chosen, weights), expected, 1e-5)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator] += 1
        return operator(*args, **(kwargs or {}))


def test_recomputation_ends_before_the_second_matmul():
    _, fused = both("qwen3_moe")
    hidden, chosen, weights = routed(37, 4)
    out = checkpoint(fused, hidden.requires_grad_(), chosen, weights, use_reentrant=False)
    with Operators() as seen:
        out.sum().backward()
    assert seen.counts[torch.ops.aten._grouped_mm.default] == 1 + 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_errs_at_most_twice_as_much_as_the_familys(family, device):
    plain, fused = (x.to(device, torch.bfloat16) for x in both(family))
    inputs = routed(500, 4, device, torch.bfloat16)
    ours, theirs = results(fused, *inputs), results(plain, *inputs)
    exact = results(plain.float(), *(x.float() if x.is_floating_point() else x for x in inputs))
    for name, x in exact.items():
        assert (ours[name] - x).norm() <= 2 * (theirs[name] - x).norm(), name
