"""Every strategy against the reference and against one process, on real ranks."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.distributed as dist

from msa_dist import ContextParallel, context_parallel_mesh
from tests.parallel.cases import (
    MODES,
    Case,
    assert_same,
    error,
    random_packing,
    run_reference,
    run_sharded,
    run_whole,
    strategies,
)
from tests.ranks import run_ranks

ORDERS = ("balanced", "contiguous", "zigzag")


def random_heads(rng, head_degree):
    """KV and index key heads that are fewer than the head degree, more, or do not divide it."""
    index = math.lcm(head_degree, rng.choice([1, 2, 3] if head_degree < 4 else [2]))
    divisors = [count for count in range(1, index + 1) if index % count == 0]
    return (
        index * rng.choice([1, 3] if index < 4 else [1, 2]),
        rng.choice(divisors),
        index,
        rng.choice(divisors),
    )


def check_strategies(modes_each, seed):
    rng, degree = random.Random(seed), dist.get_world_size()
    finished = []
    for number, options in enumerate(strategies(degree)):
        cp = ContextParallel(**options)
        for turn in range(number * modes_each, (number + 1) * modes_each):
            packing, heads = random_packing(rng, blocks=6 + 2 * degree), random_heads(rng, cp.head_degree)
            case = Case(packing, MODES[turn % len(MODES)], rng.choice(ORDERS), heads, seed=turn)
            finished.append((case, cp, run_sharded(case, case.inputs(), cp)))
    for case, cp, results in finished[dist.get_rank() :: degree]:
        assert_same(results, run_reference(case, case.inputs(torch.float64)), (case, cp))
        assert_same(results, run_whole(case, case.inputs()), (case, cp))


@pytest.mark.parametrize(("degree", "modes_each"), [(2, 6), (3, 6), (4, 6)])
def test_strategies_match_the_reference_and_one_process(degree, modes_each):
    run_ranks(degree, check_strategies, modes_each, degree)


@pytest.mark.slow
@pytest.mark.parametrize(("degree", "modes_each"), [(2, 12), (3, 12), (4, 6), (6, 3), (8, 6)])
def test_strategies_on_more_packings(degree, modes_each):
    run_ranks(degree, check_strategies, modes_each, 100, timeout=800)


def check_groups():
    mesh = context_parallel_mesh(2)
    strided = mesh["dp"]
    assert dist.get_process_group_ranks(mesh.get_group("cp")) == [[0, 1], [2, 3]][dist.get_rank() // 2]
    # Groups of different degrees live side by side, and each works on a sequence of its own.
    groups = [(mesh, "ring"), (mesh["cp"], "heads"), (strided.get_group(), "ring"), (None, "allgather")]
    for group, strategy in groups:
        cp = ContextParallel(group, strategy=strategy)
        assert cp.degree == (4 if group is None else 2)
        first_rank = dist.get_process_group_ranks(cp.group)[0]
        case = Case((0, 90 + 7 * first_rank, 150), seed=first_rank)
        assert_same(run_sharded(case, case.inputs(), cp), run_reference(case, case.inputs(torch.float64)), cp)


def test_meshes_and_subgroups():
    run_ranks(4, check_groups)


def check_triton(shape, dtype, device):
    """Heads grow with the head degree, so that the kernels see one shape and little is compiled."""
    modes = ("sparse", "fast", "dense")
    if device == "cuda":  # the ranks compile different kernels at once, into one cache
        warm_up = replace(shape, mode=modes[dist.get_rank() % len(modes)])
        run_whole(warm_up, warm_up.inputs(dtype, device))
    named = [options for options in strategies(dist.get_world_size()) if options["strategy"] != "auto"]
    for number, (options, mode) in enumerate(product(named, modes)):
        cp = ContextParallel(**options)
        heads = (*(count * cp.head_degree for count in shape.heads[:3]), 1)
        case = replace(shape, mode=mode, heads=heads, order=ORDERS[(number + number // 3) % 3], seed=number)
        tensors = case.inputs(dtype, device)
        results = run_sharded(case, tensors, cp)
        if number % cp.degree != cp.rank:
            continue
        exact = run_reference(case, {name: tensor.float() for name, tensor in tensors.items()})
        if dtype == torch.float32:
            assert_same(results, exact, (case, cp))
            continue
        plain = run_reference(case, tensors)
        assert results.keys() == exact.keys()
        if not case.dense:
            assert torch.equal(results.pop("indices"), exact["indices"]), (case, cp)
        for name, result in results.items():
            # A single number's error in plain bf16 can be zero by luck, so the loss gets half a bf16 step.
            limit = 2**-9 if name == "kl" else 2 * error(plain[name], exact[name])
            assert error(result, exact[name]) <= limit, (name, case, cp)


@pytest.mark.gpu
def test_strategies_on_nccl_with_triton():
    shape = Case((0, 1100, 1100, 1101, 1290, 1805), heads=(12, 3, 3, 1), topk=4, block_size=64, dim=64)
    run_ranks(4, check_triton, shape, torch.bfloat16, "cuda", backend="nccl")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")
def test_strategies_with_interpreted_triton():
    shape = Case((0, 90, 90, 91, 120), heads=(2, 1, 1, 1), dim=16, backend="triton")
    run_ranks(4, check_triton, shape, torch.float32, "cpu", timeout=800)
