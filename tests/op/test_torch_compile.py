"""The op inside `torch.compile`. It runs the same kernels, so on the CPU every bit must equal eager's."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from msa_dist import ContextParallel, Selection, flash_msa_func, msa_attention, select_blocks
from msa_dist.kernels import torch as torch_backend
from tests.cases import GPU, TORCH, Case, differentiate, error, upstream_gradient
from tests.ranks import run_ranks

CASE = Case((0, 70, 70, 71, 140))
SETTINGS = {"topk": CASE.topk, "block_size": CASE.block_size}
GPU_CASE = Case((0, 700, 700, 701, 1400), heads=32, kv_heads=2, dim=128, index_dim=128, block_size=128)

# Inductor spends a minute on its first C++ kernel. "aot_eager" shares its tracing and its backward graph.
compilers = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole(function, compiler="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=compiler, **options)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def packed(*inputs, cu_seqlens, **options):
    return msa_attention(*inputs, cu_seqlens=cu_seqlens, **options)


def batch(*inputs, cu_seqlens, **options):
    strided = [x.unflatten(0, (2, -1)).transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    out, kl = msa_attention(*strided, **options)
    return out.flatten(0, 1), kl


def dense(*inputs, **options):
    return msa_attention(*inputs, dense=True, softmax_scale=0.3, index_scale=0.2, **options)


def shared(q, k, v, index_q, index_k, kl_weight=None, kl_out=None, **settings):
    selection = select_blocks(index_q, index_k, local_blocks=2, **settings)
    out, kl = msa_attention(
        q, k, v, index_q, index_k, selection=selection, kl_weight=kl_weight, kl_out=kl_out
    )
    return msa_attention(out, v, k, None, None, selection=selection)[0], kl


def recomputed(*inputs, **options):
    return checkpoint(lambda *tensors: msa_attention(*tensors, **options), *inputs, use_reentrant=False)


def fast_path(device="cpu"):
    return {"kl_weight": 0.7, "kl_out": torch.zeros((), device=device)}


LAYERS = [packed, batch, dense, shared, recomputed]


@pytest.mark.parametrize(
    ("layers", "fast", "compiler"),
    [
        *((layers, fast, "aot_eager") for layers in LAYERS for fast in (False, True)),
        *(
            pytest.param(layers, number % 2 == 0, "inductor", marks=pytest.mark.slow)
            for number, layers in enumerate(LAYERS)
        ),
    ],
)
def test_one_graph_equals_eager(layers, fast, compiler):
    got, expected = (
        differentiate(function, CASE.inputs(TORCH), **CASE.settings, **fast_path() if fast else {})
        for function in (whole(layers, compiler), layers)
    )
    assert_same(got, expected)


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_autocast(inside):
    def layers(*inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
            return shared(*inputs, **CASE.settings)

    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        got, expected = (differentiate(f, CASE.inputs(TORCH)) for f in (whole(layers), layers))
    assert got["out"].dtype == torch.bfloat16
    assert_same(got, expected)


@pytest.mark.parametrize(("layers", "container"), [(packed, torch.tensor), (shared, list), (batch, list)])
def test_lengths_packings_and_weights_compile_nothing_new(layers, container):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = whole(layers, counter)
    packings = [(0, 30, 80), (0, 21, 100), (0, 64, 66), (0, 90, 150)]
    if container is torch.tensor:
        packings[1:] = [(0, 21, 50, 100), (0, 66), (0, 1, 2, 3, 3, 150)]
    for step, bounds in enumerate(packings):
        inputs = replace(CASE, bounds=bounds).inputs(TORCH)
        options = {"cu_seqlens": container(bounds), "kl_weight": 0.3 + step, **SETTINGS}
        got, expected = (
            differentiate(f, inputs, kl_out=torch.zeros(()), **options) for f in (compiled, layers)
        )
        assert_same(got, expected)
    assert counter.frame_count == 2  # one for the first sizes, and one for all others


@compilers
def test_a_selection_is_planned_once_and_its_plan_dies_with_the_graph(compiler, monkeypatch):
    plans, plan = [], torch_backend.plan

    def noted(work):
        plans.append(weakref.ref(made := plan(work)))
        return made

    def attend(*inputs, selection):
        return msa_attention(*inputs, selection=selection)

    monkeypatch.setattr(torch_backend, "plan", noted)
    inputs, compiled = CASE.inputs(TORCH), whole(shared, compiler)
    for _ in range(2):
        differentiate(compiled, inputs, **CASE.settings)
    assert [plan() for plan in plans] == [None, None]
    for select in (select_blocks, whole(select_blocks, compiler)):
        selection = select(*inputs[3:], **CASE.settings)
        for function in (whole(attend, compiler), attend):
            differentiate(function, inputs, selection=selection)
    assert len(plans) == 4


def test_every_size_may_be_dynamic():
    options = {"cu_seqlens": torch.tensor(CASE.bounds), **SETTINGS}
    got, expected = (
        differentiate(f, CASE.inputs(TORCH), **options) for f in (whole(dense, dynamic=True), dense)
    )
    assert_same(got, expected)


def test_a_selection_crosses_the_edge_of_a_graph_both_ways():
    def attend(*inputs, selection):
        return msa_attention(*inputs, selection=selection)

    inputs, cu_seqlens = CASE.inputs(TORCH), torch.tensor(CASE.bounds)
    expected = differentiate(msa_attention, inputs, **CASE.settings)
    compiled = whole(select_blocks)(*inputs[3:], cu_seqlens=cu_seqlens, **SETTINGS)
    cu_seqlens[1] = 5
    given = Selection.from_indices(compiled.indices, block_size=16, cu_seqlens=CASE.bounds)
    for selection in (compiled, given):
        for function in (attend, whole(attend)):
            assert_same(differentiate(function, inputs, selection=selection), expected)


@pytest.mark.parametrize("fast", [False, True], ids=["true-kl", "fast-path"])
def test_a_frozen_backbone(fast):
    def train(function):
        q, k, v, *index = CASE.inputs(TORCH)
        options = fast_path() if fast else {}
        out, kl = function(q, k, v, *(x.requires_grad_() for x in index), **CASE.settings, **options)
        assert out.requires_grad == fast
        (out.sum() if fast else kl).backward()
        return [x.grad for x in index], options

    assert_same(train(whole(packed)), train(packed))


def test_inference_and_flash_msa_func():
    q, k, v, index_q, index_k = (x.transpose(0, 1)[None] for x in Case((0, 300)).inputs(TORCH))
    with torch.inference_mode():
        got, expected = (
            f(index_q, index_k, q, k, v, 256, 0.25) for f in (whole(flash_msa_func), flash_msa_func)
        )
    assert_same(got, expected)


@compilers
def test_kl_out_may_be_shared_a_view_or_made_in_the_graph(compiler):
    def layers(given, q, *others):
        made = torch.zeros(2)
        for kl_out in (given[0], given[0], made[0], made[1]):
            q, _ = msa_attention(q, *others, kl_weight=0.7, kl_out=kl_out, **CASE.settings)
        return q, made

    def train(function):
        given = torch.ones(2).zero_()
        out, made = function(given, *(x.requires_grad_() for x in CASE.inputs(TORCH)))
        assert not given.any()
        out.sum().backward()
        return given, made

    assert_same(train(whole(layers, compiler)), train(layers))


def test_a_kl_out_that_the_graph_would_copy_is_refused():
    def layer(kl_out, *inputs):
        return msa_attention(*inputs, kl_weight=0.7, kl_out=kl_out.zero_(), **CASE.settings)

    with pytest.raises(Exception, match="kl_out is changed in place"):
        whole(layer)(torch.ones(()), *(x.requires_grad_() for x in CASE.inputs(TORCH)))


def test_bad_arguments_raise_as_in_eager():
    inputs = CASE.inputs(TORCH)
    selection = select_blocks(*inputs[3:], **CASE.settings)
    with pytest.raises(ValueError, match="cu_seqlens differs from the selection's"):
        whole(packed)(*inputs, cu_seqlens=torch.tensor([0, 140]), selection=selection)
    with pytest.raises(ValueError, match="q has 140 tokens, but the cu_seqlens has 99"):
        whole(packed)(*inputs, cu_seqlens=[0, 99], dense=True)


def step_on_shards():
    layout = ContextParallel(strategy="ring").layout(CASE.bounds, CASE.block_size)

    def step(q, k, v, index_q, index_k):
        out, kl = shared(2 * q, k, v, index_q, index_k, layout=layout, topk=CASE.topk)
        (out.square().sum() + kl).backward()
        return out.detach(), kl.detach()

    results = []
    for function in (torch.compile(step, backend="aot_eager"), step):
        leaves = [layout.shard(x).requires_grad_() for x in CASE.inputs(TORCH)]
        results.append([*function(*leaves), *(leaf.grad for leaf in leaves)])
    return results


@pytest.mark.slow
def test_a_layout_runs_between_graphs():
    for got, expected in run_ranks(2, step_on_shards):
        assert_same(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("layers", "fast"), [(shared, True), (batch, False), (dense, True)])
def test_no_step_waits_for_the_gpu(layers, fast):
    inputs = GPU_CASE.inputs(GPU)
    dout, settings = (
        upstream_gradient(inputs[0]),
        GPU_CASE.settings | {"cu_seqlens": torch.tensor(GPU_CASE.bounds)},
    )

    def step(function):
        leaves = [x.float().requires_grad_() for x in inputs]
        options = fast_path("cuda") if fast else {}
        with torch.autocast("cuda", torch.bfloat16):
            out, kl = function(*leaves, **settings, **options)
        ((out * dout).sum() + (0 if fast else kl)).backward()
        return [out.detach(), options["kl_out"] if fast else kl.detach(), *(leaf.grad for leaf in leaves)]

    compiled = whole(layers, "inductor")
    step(compiled)  # compiling may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        got, expected = step(compiled), step(layers)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # Atomic sums may round a few elements the other way, and the compiler adds bf16 gradients in float32.
    assert max(error(x, y.double()) for x, y in zip(got, expected, strict=True)) < 2**-8
