"""The one correctness suite that every backend passes."""

import random
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from msa_dist import Selection, msa_attention, select_blocks
from msa_dist.reference import reference_attention
from tests.cases import (
    CUTE,
    GPU,
    INTERPRETER,
    TARGETS,
    TORCH,
    Case,
    assert_matches_reference,
    check,
    differentiate,
    error,
    hopper,
    interpreted,
    large,
    run_op,
    upstream_gradient,
)

every_backend = pytest.mark.parametrize("target", TARGETS)
sparse_and_dense = pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])

PACKED = Case(bounds=(0, 70, 70, 71, 150))
SHAPES = {
    "twelve-heads-a-group": Case((0, 70), heads=24),
    "m3": Case((0, 400), heads=32, kv_heads=2, index_heads=2, dim=128, index_dim=128, block_size=128, topk=2),
    "three-heads-a-group": Case((0, 140), heads=6, kv_heads=2, index_key_heads=2, dim=64, block_size=32),
    "seven-heads-odd-sizes": Case((0, 90), heads=7, index_heads=1, dim=24, index_dim=10),
    "one-head-a-group": Case(
        (0, 200), heads=4, kv_heads=2, index_heads=4, index_key_heads=2, block_size=64, topk=2
    ),
    "more-heads-than-a-tile": Case((0, 40), heads=72, index_heads=1, topk=2),
    "largest-heads": Case((0, 300), heads=2, index_heads=1, dim=256, index_dim=256, block_size=128, topk=2),
}
LARGE_SHAPES = ("m3", "more-heads-than-a-tile", "largest-heads")


@every_backend
@sparse_and_dense
@pytest.mark.parametrize("fast", [False, True], ids=["true-kl", "fast-path"])
def test_packed_documents(target, dense, fast):
    check(target, PACKED, dense=dense, fast=fast)


@every_backend
@sparse_and_dense
@pytest.mark.parametrize("shape", [large(name) if name in LARGE_SHAPES else name for name in SHAPES])
def test_shapes(target, shape, dense):
    case = SHAPES[shape]
    if (target, shape) == (INTERPRETER, "m3"):  # one of its two groups, on three blocks
        case = replace(case, bounds=(0, 270), heads=16, kv_heads=1, index_heads=1)
    check(target, case, dense=dense, fast=True)


@every_backend
@pytest.mark.parametrize("length", [1, 127, 129, large(1031)])
def test_ragged_lengths(target, length):
    check(target, Case((0, length), block_size=128), fast=True)


@every_backend
@pytest.mark.parametrize("topk", [1, large(64)])
def test_extreme_topk(target, topk):
    check(target, Case((0, 60), topk=topk), fast=True)


@every_backend
@pytest.mark.slow_to_interpret
def test_given_scales(target):
    check(target, PACKED, softmax_scale=0.11, index_scale=0.6)


@pytest.mark.parametrize(
    "target",
    [
        TORCH._replace(dtype=torch.float64),
        TORCH._replace(dtype=torch.bfloat16),
        pytest.param(INTERPRETER._replace(dtype=torch.float16), marks=interpreted),
        pytest.param(GPU._replace(dtype=torch.float16), marks=pytest.mark.gpu),
        pytest.param(CUTE._replace(dtype=torch.float16), marks=[pytest.mark.gpu, hopper]),
        pytest.param(GPU._replace(backend="torch", dtype=torch.float32), marks=pytest.mark.gpu),
    ],
    ids=lambda target: "-".join(map(str, target)),
)
@sparse_and_dense
def test_other_dtypes(target, dense):
    check(target, PACKED, dense=dense, fast=True)


@pytest.mark.parametrize("seed", range(25))
def test_random_shapes_and_packings(seed):
    draw = random.Random(seed)
    kv_heads = draw.randint(1, 2)
    index_heads = kv_heads * draw.randint(1, 3)
    lengths = [draw.choice([0, 1, 16, 33, draw.randint(1, 200)]) for _ in range(draw.randint(0, 4))]
    case = Case(
        bounds=(0, *accumulate([*lengths, draw.randint(2, 200)])),
        heads=index_heads * draw.randint(1, 3),
        kv_heads=kv_heads,
        index_heads=index_heads,
        index_key_heads=draw.choice([1, kv_heads, index_heads]),
        dim=draw.randint(2, 20),
        index_dim=draw.randint(2, 20),
        block_size=draw.choice([16, 32]),
        topk=draw.randint(1, 5),
    )
    check(TORCH, case, case.inputs(TORCH, seed), dense=draw.random() < 0.3, fast=draw.random() < 0.5)


@every_backend
@pytest.mark.slow_to_interpret
def test_a_packed_document_equals_itself_alone(target, monkeypatch):
    # The interpreter multiplies with numpy. Some BLAS kernels round a row by its place in the tile, which
    # tensor cores do not, and einsum uses no BLAS.
    monkeypatch.setattr("numpy.matmul", partial(np.einsum, "ik,kj->ij"))
    case = target.fit(Case((0, 781, 781, 2048), heads=2, index_heads=1, block_size=128))
    inputs = case.inputs(target)
    packed, _ = msa_attention(*inputs, backend=target.backend, kl_weight=0.0, **case.settings)
    for rows in (slice(0, 781), slice(781, 2048)):
        alone, _ = msa_attention(
            *(x[rows] for x in inputs), backend=target.backend, kl_weight=0.0, topk=case.topk
        )
        assert torch.equal(packed[rows], alone)


@every_backend
def test_a_batch_with_any_strides(target):
    case = target.fit(Case((0, 60, 120)))
    inputs = case.inputs(target)
    q, k, v, index_q, index_k = (x.unflatten(0, (2, -1)) for x in inputs)
    strided = [
        q.transpose(1, 2).contiguous().transpose(1, 2),
        k.mT.contiguous().mT,
        v.repeat(1, 1, 2, 1)[:, :, :1],
    ]
    got = run_op(
        target,
        [*strided, index_q, index_k.repeat_interleave(2, -1)[..., ::2]],
        topk=3,
        block_size=case.block_size,
    )
    got = {name: value if name == "kl" else value.flatten(0, 1) for name, value in got.items()}
    indices = select_blocks(*inputs[3:], backend=target.backend, **case.settings).indices
    assert_matches_reference(got, inputs, indices=indices, **case.settings)


@every_backend
@sparse_and_dense
def test_later_tokens_do_not_move_earlier_outputs_by_a_bit(target, dense):
    case = target.fit(Case())
    inputs = case.inputs(target)
    cut = 6 * case.block_size + 5
    changed = [
        torch.cat([old[:cut], new[cut:]]) for old, new in zip(inputs, case.inputs(target, 5), strict=True)
    ]
    options = {"backend": target.backend, "dense": dense, "kl_weight": 1.0, **case.settings}
    before, after = msa_attention(*inputs, **options)[0], msa_attention(*changed, **options)[0]
    assert torch.equal(before[:cut], after[:cut])
    assert not torch.equal(before[cut:], after[cut:])


@every_backend
@pytest.mark.slow_to_interpret
def test_equal_scores_give_the_same_gradients_under_recomputation(target):
    case = target.fit(Case((0, 100)))
    inputs = case.inputs(target)
    inputs[4] = torch.ones_like(inputs[4])

    def recomputed(*tensors, **options):
        return checkpoint(msa_attention, *tensors, use_reentrant=False, **options)

    plain = run_op(target, inputs, **case.settings)
    again = differentiate(recomputed, inputs, backend=target.backend, **case.settings)
    # Atomic sums on the GPU may round a few elements the other way.
    for name in ("out", "kl", "dq", "dk", "dv", "dindex_k"):
        assert error(again[name], plain[name].double()) <= (1e-3 if target.device == "cuda" else 0), name


@every_backend
@sparse_and_dense
def test_scores_in_the_hundreds(target, dense):
    case = target.fit(PACKED)
    inputs = [x * scale for x, scale in zip(case.inputs(target), (12, 12, 1, 12, 12), strict=True)]
    got = run_op(target, inputs, dense=dense, **case.settings)
    assert all(value.isfinite().all() for value in got.values())
    exact = run_op(TORCH, [x.double() for x in inputs], dense=dense, **case.settings)
    # Rounding a score of 500 in float32 moves its probability by 3e-5.
    assert max(error(got[name], exact[name]) for name in ("out", "kl", "dv")) < (
        1e-2 if target.device == "cuda" else 1e-4
    )


@every_backend
@sparse_and_dense
@pytest.mark.parametrize("poisoned", range(5), ids=["q", "k", "v", "index_q", "index_k"])
def test_a_nan_stays_in_its_document(target, dense, poisoned):
    case = target.fit(Case((0, 21, 81, 100)))
    inputs = case.inputs(target)
    _, start, end, _ = case.bounds
    inputs[poisoned][[start, end - 1]] = torch.nan
    got = run_op(target, inputs, fast=True, dense=dense, **case.settings)
    del got["kl"]
    assert all(value[:start].isfinite().all() and value[end:].isfinite().all() for value in got.values())
    assert any(value.isnan().any() for value in got.values())


@every_backend
def test_a_selection_with_unused_slots_and_no_own_block(target):
    case = target.fit(Case((0, 100)))
    inputs = case.inputs(target)
    indices = select_blocks(*inputs[3:], backend=target.backend, **case.settings).indices
    indices[2 * case.block_size :: 2, 0, 2] = indices[3 * case.block_size :, 1, 0] = -1
    selection = Selection.from_indices(indices.flip(-1), block_size=case.block_size)
    assert_matches_reference(
        run_op(target, inputs, selection=selection), inputs, indices=indices, **case.settings
    )


@every_backend
def test_a_token_that_selects_nothing_gives_zeros(target):
    case = target.fit(Case((0, 40)))
    inputs = case.inputs(target)
    indices = torch.tensor([0, -1, -1], device=target.device).repeat(case.bounds[-1], 2, 1)
    indices[7] = -1
    got = run_op(target, inputs, selection=Selection.from_indices(indices, block_size=case.block_size))
    assert all(value.isfinite().all() for value in got.values())
    assert not any(got[name][7].any() for name in ("out", "dq", "dindex_q"))


@every_backend
@sparse_and_dense
def test_nothing_is_read_from_fresh_buffers(target, dense, monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    check(target, PACKED, dense=dense, fast=True)


@every_backend
def test_layers_that_share_a_selection_both_teach_its_indexer(target):
    case = target.fit(Case((0, 80)))
    first, second = case.inputs(target), case.inputs(target, seed=3)
    index = [x.clone().requires_grad_() for x in first[3:]]
    selection = select_blocks(*index, backend=target.backend, **case.settings)
    for layer in (first, second):
        msa_attention(*layer[:3], *index, selection=selection, backend=target.backend)[1].backward()
    exact = [x.double().requires_grad_() for x in first[3:]]
    for layer in (first, second):
        main = [x.double() for x in layer[:3]]
        reference_attention(*main, *exact, indices=selection.indices, **case.settings)[1].backward()
    for got, expected in zip(index, exact, strict=True):
        assert error(got.grad, expected.grad) < (1e-2 if target.device == "cuda" else 1e-5)


@every_backend
@sparse_and_dense
def test_without_an_indexer_there_is_no_index_loss(target, dense):
    case = target.fit(replace(PACKED, index_heads=1))
    inputs = case.inputs(target)
    options = (
        {"dense": True}
        if dense
        else {"selection": select_blocks(*inputs[3:], backend=target.backend, **case.settings)}
    )
    expected = run_op(target, inputs, **options, **case.settings)
    main = [x.clone().requires_grad_() for x in inputs[:3]]
    out, kl = msa_attention(*main, None, None, backend=target.backend, **options, **case.settings)
    out.backward(upstream_gradient(out))
    assert kl is None
    assert torch.equal(out, expected["out"])
    for name, leaf in zip(("dq", "dk", "dv"), main, strict=True):
        assert error(leaf.grad, expected[name].double()) < (1e-3 if target.device == "cuda" else 1e-6)


def test_each_loss_reaches_only_its_own_inputs():
    for output, reached in ((0, [True] * 3 + [False] * 2), (1, [False] * 3 + [True] * 2)):
        leaves = [x.requires_grad_() for x in PACKED.inputs(TORCH)]
        msa_attention(*leaves, **PACKED.settings)[output].sum().backward()
        assert [leaf.grad is not None for leaf in leaves] == reached


def test_the_fast_path_trains_the_indexer_of_a_frozen_backbone():
    inputs = PACKED.inputs(TORCH)
    expected = run_op(TORCH, inputs, **PACKED.settings)
    index = [x.clone().requires_grad_() for x in inputs[3:]]
    weight, kl_out = torch.tensor(0.7), torch.ones(())
    out, kl = msa_attention(*inputs[:3], *index, kl_weight=weight, kl_out=kl_out, **PACKED.settings)
    weight.zero_()
    (1000 * out.sum()).backward()
    assert kl is None
    torch.testing.assert_close(kl_out, 1 + expected["kl"])
    torch.testing.assert_close([leaf.grad for leaf in index], [expected["dindex_q"], expected["dindex_k"]])


def test_autocast_casts_the_inputs_and_leaves_the_sums_alone():
    inputs = PACKED.inputs(TORCH)
    with torch.autocast("cpu", torch.bfloat16):
        got = run_op(TORCH, inputs, **PACKED.settings)
    expected = run_op(TORCH, [x.bfloat16() for x in inputs], **PACKED.settings)
    assert all(torch.equal(got[name].to(expected[name].dtype), expected[name]) for name in got)
