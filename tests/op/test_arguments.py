"""A bad argument raises ValueError or TypeError that names it, before any kernel starts."""

import math

import pytest
import torch

from msa_dist import ContextParallel, Selection, msa_attention, select_blocks

TOKENS = 40


def zeros(heads, dim=8, tokens=(TOKENS,), **options):
    return torch.zeros(*tokens, heads, dim, **options)


def tensors(*tokens):
    heads = {"q": 8, "k": 2, "v": 2, "index_q": 4, "index_k": 1}
    return {name: zeros(count, tokens=tokens) for name, count in heads.items()}


def block_zero(heads=4, topk=1, tokens=TOKENS):
    return torch.nn.functional.pad(zeros(heads, 1, (tokens,), dtype=torch.int32), (0, topk - 1), value=-1)


def selection(indices=None, **options):
    return Selection.from_indices(block_zero() if indices is None else indices, block_size=16, **options)


def layout(tokens=TOKENS):
    return ContextParallel().layout([0, tokens], block_size=16)


NO_INDEX = {"index_q": None, "index_k": None}

# Each row is the argument at fault, its value, and any other arguments that make that value wrong.
OF_EVERY_CALL = [
    *(("block_size", size, {}) for size in (0, 8, 48, 256, 16.0, "16")),
    *(
        ("cu_seqlens", bounds, {})
        for bounds in (
            [],
            [TOKENS],
            [1, TOKENS],
            [0, 30, 20, TOKENS],
            [0, TOKENS - 1],
            [0, TOKENS + 1],
            [0.0, 40.0],
            [[0, TOKENS]],
            [0, [20, TOKENS]],
            [0, None],
            [0, 2**70],
            TOKENS,
            "0,40",
            {0, TOKENS},
            torch.tensor([0.0, TOKENS]),
        )
    ),
    ("layout", "ring", {}),
    ("layout", layout(TOKENS + 1), {}),
    ("block_size", 32, {"layout": layout()}),
    ("cu_seqlens", [0, 20, TOKENS], {"layout": layout()}),
]
OF_SELECTING = [
    *OF_EVERY_CALL,
    *(("topk", topk, {}) for topk in (0, -1, 65, 2.0, True, "4", torch.tensor(4))),
    *(("backend", backend, {}) for backend in ("cuda", None, ["torch"])),
    ("index_q", zeros(4).numpy(), {}),
    ("index_q", zeros(4, dtype=torch.int64), {}),
    ("index_q", zeros(4, 257), {"index_k": zeros(1, 257)}),
    ("index_q", zeros(4, device="meta"), {}),
    ("index_k", None, {}),
    ("index_k", zeros(3), {}),
    ("index_k", zeros(1, 16), {}),
    ("index_k", zeros(1)[:, 0], {}),
    ("index_k", zeros(1)[1:], {}),
    ("index_k", zeros(1).double(), {}),
]
OF_SELECT_BLOCKS = [
    *OF_SELECTING,
    *(("local_blocks", count, {"topk": 4}) for count in (0, 5, 1.0, True, None)),
    ("fp8", "no", {}),
]
OF_MSA_ATTENTION = [
    *OF_SELECTING,
    ("q", None, {}),
    ("q", zeros(8)[0], {}),
    ("q", zeros(8)[None, None], {}),
    ("q", zeros(8)[:0], {}),
    ("q", zeros(0), {}),
    ("q", zeros(6), {}),
    ("q", zeros(8, 513), {"k": zeros(2, 513), "v": zeros(2, 513)}),
    ("q", zeros(8, dtype=torch.complex64), {}),
    ("q", zeros(8).to_sparse(), {}),
    ("q", torch.nested.nested_tensor([zeros(8)], layout=torch.jagged), {}),
    ("k", zeros(3), {}),
    ("k", zeros(2, 16), {}),
    ("k", zeros(2)[None], {}),
    ("k", zeros(2).transpose(0, 1), {}),
    ("k", zeros(2).half(), {}),
    ("v", zeros(1), {}),
    ("v", zeros(2, 4), {}),
    ("v", zeros(2).bfloat16(), {}),
    ("index_q", None, {}),
    ("index_q", None, NO_INDEX),
    ("index_q", zeros(1), {}),
    ("index_q", zeros(16), {}),
    ("index_q", zeros(2), {"selection": selection()}),
    ("cu_seqlens", [0, 20, TOKENS], tensors(2, 20)),
    ("layout", layout(), tensors(2, 20)),
    *(("dense", dense, {}) for dense in (None, 1, "False")),
    ("dense", True, {"selection": selection()}),
    ("selection", block_zero(), {}),
    ("selection", selection(block_zero(tokens=30)), {}),
    ("selection", selection(block_zero(heads=1)), NO_INDEX),
    ("selection", selection(), tensors(2, 20)),
    ("selection", selection(), {"layout": layout()}),
    ("topk", 2, {"selection": selection()}),
    ("block_size", 32, {"selection": selection()}),
    ("cu_seqlens", [0, 20, TOKENS], {"selection": selection()}),
    *(("kl_weight", weight, {}) for weight in (math.nan, math.inf, "1", True, 1j, torch.ones(1))),
    ("kl_weight", torch.ones((), requires_grad=True), {}),
    ("kl_weight", torch.ones((), device="meta"), {}),
    ("kl_weight", torch.tensor(1j), {}),
    ("kl_weight", 1.0, NO_INDEX | {"dense": True}),
    ("kl_out", torch.zeros(()), {}),
    *(
        ("kl_out", kl_out, {"kl_weight": 1.0})
        for kl_out in (
            0.0,
            torch.zeros(2),
            torch.zeros((), dtype=torch.bfloat16),
            torch.zeros((), requires_grad=True),
            torch.zeros((), device="meta"),
        )
    ),
    *(
        (name, scale, {})
        for name in ("softmax_scale", "index_scale")
        for scale in (0, -1.0, math.nan, math.inf, True, "1", torch.tensor(0.5))
    ),
]
OF_FROM_INDICES = [
    *OF_EVERY_CALL,
    ("indices", block_zero().tolist(), {}),
    ("indices", block_zero().float(), {}),
    ("indices", block_zero()[:, 0], {}),
    ("indices", block_zero()[:0], {}),
    ("indices", block_zero(topk=65), {}),
    ("indices", block_zero() - 2, {}),
    ("indices", block_zero() + 1, {}),
    ("indices", block_zero().long() + 2**32, {}),
    ("indices", block_zero().repeat(1, 1, 2), {}),
]
CALLS = [
    (msa_attention, tensors(TOKENS), OF_MSA_ATTENTION),
    (select_blocks, {"index_q": zeros(4), "index_k": zeros(1)}, OF_SELECT_BLOCKS),
    (Selection.from_indices, {"indices": block_zero()}, OF_FROM_INDICES),
]


@pytest.mark.parametrize(
    ("function", "name", "arguments"),
    [
        pytest.param(function, name, good | others | {name: value}, id=f"{function.__name__}-{name}")
        for function, good, faults in CALLS
        for name, value, others in faults
    ],
)
def test_a_bad_argument_is_named(function, name, arguments, monkeypatch):
    for kernel in ("select", "plan", "forward"):
        monkeypatch.setattr(f"msa_dist.kernels.torch.{kernel}", lambda *_: pytest.fail("a kernel ran"))
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        function(**arguments)


def test_the_faults_are_all_that_is_wrong_with_those_calls():
    (out, _), selected, given = (function(**good) for function, good, _ in CALLS)
    assert out.shape == (TOKENS, 8, 8)
    assert torch.equal(selected.indices[..., :1], given.indices)
