"""Every strategy with every backend, against the reference and against one process, on real ranks."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.distributed as dist

from msa_dist import ContextParallel, context_parallel_mesh
from tests.cases import (
    EXACT,
    MODES,
    TORCH,
    TRITON_TARGETS,
    Case,
    assert_same,
    error,
    random_packing,
    run_reference,
    run_sharded,
    run_whole,
    sharded_case,
    strategies,
)
from tests.ranks import run_ranks

ORDERS = ("balanced", "contiguous", "zigzag")


def random_heads(rng, head_degree):
    """KV and index key heads that are fewer than the head degree, more, or do not divide it."""
    index = math.lcm(head_degree, rng.choice([1, 2, 3] if head_degree < 4 else [2]))
    divisors = [count for count in range(1, index + 1) if index % count == 0]
    return {
        "heads": index * rng.choice([1, 3] if index < 4 else [1, 2]),
        "kv_heads": rng.choice(divisors),
        "index_heads": index,
        "index_key_heads": rng.choice(divisors),
    }


def check_strategies(modes_each, seed):
    rng, degree = random.Random(seed), dist.get_world_size()
    finished = []
    for number, options in enumerate(strategies(degree)):
        cp = ContextParallel(**options)
        for turn in range(number * modes_each, (number + 1) * modes_each):
            packing, heads = random_packing(rng, blocks=6 + 2 * degree), random_heads(rng, cp.head_degree)
            case, mode, order = (
                sharded_case(packing, **heads),
                list(MODES)[turn % len(MODES)],
                rng.choice(ORDERS),
            )
            # A lone sink's gradient is one sum of signed terms, which may cancel beyond float32's digits.
            inputs = case.inputs(EXACT if case.heads == 1 and "sinks" in MODES[mode] else TORCH, turn)
            results = run_sharded(case, inputs, cp, order, **MODES[mode])
            finished.append((case, mode, order, cp, inputs, results))
    for case, mode, order, cp, inputs, results in finished[dist.get_rank() :: degree]:
        context = case, mode, order, cp
        assert_same(results, run_reference(case, [x.double() for x in inputs], **MODES[mode]), context)
        assert_same(results, run_whole(case, inputs, **MODES[mode]), context)


@pytest.mark.parametrize(
    ("degree", "modes_each"),
    [
        (2, len(MODES)),
        *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in ((3, 2), (4, 2), (6, 1), (8, 1))),
    ],
)
def test_strategies_match_the_reference_and_one_process(degree, modes_each):
    """Each strategy meets every mode on two ranks. On more, the modes take turns."""
    run_ranks(degree, check_strategies, modes_each, degree)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("degree", "modes_each"), [(2, 12), (3, 12), (4, 8), (6, 3), (8, 6)])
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
        case = sharded_case((0, 90 + 7 * first_rank, 150))
        expected = run_reference(case, case.inputs(EXACT, first_rank))
        assert_same(run_sharded(case, case.inputs(seed=first_rank), cp), expected, cp)


def test_meshes_and_subgroups():
    run_ranks(4, check_groups)


# By device: an empty and a tiny document, ragged ends, and one document long enough to be sparse.
SHAPES = {
    "cpu": Case((0, 90, 90, 91, 120), heads=2, index_heads=1, exact_scores=True),
    "cuda": Case(
        (0, 1100, 1100, 1101, 1290, 1805),
        heads=12, kv_heads=3, index_heads=3, dim=64, index_dim=64, block_size=64, topk=4, exact_scores=True,
    ),
}  # fmt: skip


def check_backend(target, shape):
    """Heads grow with the head degree, so that the kernels see one shape and little is compiled."""
    modes = ("sparse", "sinks", "dense", "window")
    if target.device == "cuda":  # the ranks compile different kernels at once, into Triton's one cache
        run_whole(shape, shape.inputs(target), target, **MODES[modes[dist.get_rank() % len(modes)]])
    named = [options for options in strategies(dist.get_world_size()) if options["strategy"] != "auto"]
    for number, (options, mode) in enumerate(product(named, modes)):
        turn = number + number // len(modes)
        if target.device == "cpu" and turn % 2:  # a sparse and a dense mode for each strategy, in turns
            continue
        cp, order = ContextParallel(**options), ORDERS[number % 3]
        heads = {name: getattr(shape, name) * cp.head_degree for name in ("heads", "kv_heads", "index_heads")}
        case = replace(shape, **heads)
        inputs, context = case.inputs(target, number), (case, mode, order, cp)
        results = run_sharded(case, inputs, cp, order, target, **MODES[mode])
        if turn % cp.degree != cp.rank:
            continue
        exact = run_reference(case, [tensor.float() for tensor in inputs], **MODES[mode])
        if target.dtype == torch.float32:
            assert_same(results, exact, context)
            continue
        plain = run_reference(case, inputs, **MODES[mode])
        assert results.keys() == exact.keys()
        if "indices" in exact:
            assert torch.equal(results.pop("indices"), exact["indices"]), context
        for name, result in results.items():
            # A single number's error in plain bf16 can be zero by luck, so the loss gets half a bf16 step.
            limit = 2**-9 if name == "kl" else 2 * error(plain[name], exact[name])
            assert error(result, exact[name]) <= limit, (name, context)
        torch.cuda.empty_cache()  # the next reference is another rank's


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("target", TRITON_TARGETS)
def test_strategies_on_the_gpu_backends(target):
    transport, timeout = ("nccl", 300) if target.device == "cuda" else ("gloo", 800)
    run_ranks(4, check_backend, target, target.fit(SHAPES[target.device]), backend=transport, timeout=timeout)
