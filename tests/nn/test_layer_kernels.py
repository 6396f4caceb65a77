"""The kernels between a layer's matmuls, against textbook formulas in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from msa_dist.nn import Rope, experts, fp8, fused, loss
from msa_dist.nn.fused import Gate, Norm

TOKENS = 37


@pytest.fixture(params=["definition", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def draw(request, monkeypatch):
    """Makes random tensors of 16 bits, on which the steps run as the parameter says."""
    torch.manual_seed(0)
    if request.param == "gpu":
        return partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("Triton interprets only without a GPU")
        for module in (experts, fp8, fused, loss):
            monkeypatch.setattr(module, "runs_kernels", lambda x: x.itemsize <= 4)
    return partial(torch.randn, dtype=torch.float16)


def assert_rounded_once(ours, textbook, *inputs, roundings=1):
    """The result and every gradient are as near to the exact ones as those, rounded, would be."""

    def run(function, convert):
        leaves = [convert(x).detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(inputs[0])
        return out, *torch.autograd.grad(out, leaves, upstream.to(out))

    for found, exact in zip(run(ours, lambda x: x), run(textbook, torch.Tensor.double), strict=True):
        least = (exact.to(inputs[0].dtype) - exact).norm()
        assert found.shape == exact.shape
        assert (found - exact).norm() <= 1.05 * roundings * least + 1e-6 * exact.norm()


def normed(x, eps=1e-3):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def rotated(x, rope):
    cos, sin = (table.double()[..., None, :] for table in rope)
    half, width = cos.shape[-1] // 2, cos.shape[-1]
    first = x[..., :half] * cos[..., :half] - x[..., half:width] * sin[..., :half]
    second = x[..., half:width] * cos[..., half:] + x[..., :half] * sin[..., half:]
    return torch.cat([first, second, x[..., width:]], -1)


@pytest.mark.parametrize(("width", "offset"), [(6, 0.0), (576, 1.0), (4096, 0.0), (7168, 0.0)])
def test_a_norm(draw, width, offset, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.layers.norm._MOST_PROGRAMS", 3)
    x, weight = draw(TOKENS, 2 * width)[:, ::2], draw(width)
    assert_rounded_once(Norm(1e-3, offset), lambda x, weight: normed(x) * (offset + weight), x, weight)


@pytest.mark.parametrize(("dim", "turning", "rows"), [(128, 128, 2), (64, 16, 1), (80, 20, 1), (96, 96, 2)])
def test_rope_alone_and_after_a_norm(draw, dim, turning, rows):
    # The tables' halves differ, as where MiniMax-M3 cuts them short.
    x, rope = draw(2, TOKENS, 3, dim), Rope(*draw(2, rows, TOKENS, turning + 2)[..., :turning])
    assert_rounded_once(rope.rotate, partial(rotated, rope=rope), x)
    assert_rounded_once(
        partial(Norm(1e-3), rope=rope), lambda x, weight: rotated(normed(x) * weight, rope), x, draw(dim)
    )


def test_learned_tables_get_their_gradient(draw):
    inputs = draw(TOKENS, 3, 16), *draw(2, TOKENS, 8)
    assert_rounded_once(
        lambda x, *tables: Rope(*tables).rotate(x), lambda x, *y: rotated(x, y), *inputs, roundings=2
    )


@pytest.mark.parametrize("group", [None, 96, 32])
def test_a_gated_norm(draw, group):
    def textbook(x, weight, gate):
        if group is None:
            return normed(x) * weight * F.silu(gate)
        return normed((x * F.silu(gate)).unflatten(-1, (-1, group))).flatten(-2) * weight

    assert_rounded_once(Norm(1e-3, group=group), textbook, draw(2, TOKENS, 96), draw(96), draw(2, TOKENS, 96))


@pytest.mark.parametrize("width", [40, 768, 4096])
@pytest.mark.parametrize(
    ("gate", "textbook"),
    [
        (Gate(), lambda x, y: x * x.sigmoid() * y),
        (Gate("gelu"), lambda x, y: F.gelu(x) * y),
        (Gate("gelu_tanh"), lambda x, y: F.gelu(x, approximate="tanh") * y),
        (
            Gate("silu", 1.7, 1.5),
            lambda x, y: (z := x.clamp(max=1.5)) * (1.7 * z).sigmoid() * (y.clamp(-1.5, 1.5) + 1),
        ),
    ],
    ids=["silu", "gelu", "gelu_tanh", "clamped"],
)
def test_a_gate(draw, gate, textbook, width):
    # torch's versions differ on the gradient exactly at a clamp's bound.
    both = (x := draw(11, 2 * width)).masked_fill(x.abs() == 1.5, 0)
    assert_rounded_once(gate, textbook, *both[None].chunk(2, -1))
    assert_rounded_once(
        lambda both, weights: gate(both, None, weights),
        lambda both, weights: textbook(*both.chunk(2, -1)) * weights,
        both,
        draw(11, 1),
    )


@pytest.mark.parametrize("width", [1, 40, 2304])
def test_rows_go_to_their_experts_and_back(draw, width):
    hidden = draw(TOKENS, width)
    chosen = torch.randint(6, (TOKENS, 3), device=hidden.device)  # 5 is on another rank
    routing = experts.Routing(chosen, 5)
    computed = torch.arange(3 * TOKENS, device=hidden.device)[:, None] < routing.ends[-1]

    def there_and_back(hidden):
        rows, _ = routing.dispatch(hidden, chosen.to(hidden))
        rows.register_hook(lambda grad: grad.where(computed, torch.nan))
        return routing.combine(rows.where(computed, torch.nan))

    assert_rounded_once(there_and_back, lambda hidden: hidden * (chosen < 5).sum(1, keepdim=True), hidden)
    sorted_weights = routing.dispatch(hidden, chosen.to(hidden))[1]
    assert sorted_weights[computed].tolist() == sorted(chosen[chosen < 5].tolist())


@pytest.mark.parametrize(("words", "scale", "cap"), [(97, 1.0, None), (9001, 0.5, None), (97, 3.0, 30.0)])
def test_the_loss(draw, words, scale, cap):
    hidden, head = draw(TOKENS, 16), nn.Linear(16, words, bias=False)
    head.weight = nn.Parameter(draw(words, 16))
    targets = torch.randint(-words // 4, words, (TOKENS,), device=hidden.device)
    targets = targets.where(targets >= 0, -100)

    def textbook(hidden, weight):
        logits = scale * hidden @ weight.T
        logits = logits if cap is None else cap * torch.tanh(logits / cap)
        return F.cross_entropy(
            logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="sum"
        )

    def run(function, dtype):
        leaves = hidden.to(dtype).requires_grad_(), head.to(dtype).weight
        return (value := function(*leaves)), *torch.autograd.grad(value, leaves)

    dtype, scoring = hidden.dtype, loss.Scoring(scale, cap)
    ours = run(lambda x, _: loss.chunked_summed_loss(head, x, targets, scoring), dtype)
    for found, plain, exact in zip(ours, run(textbook, dtype), run(textbook, torch.float64), strict=True):
        assert (found - exact).norm() <= 2 * (plain - exact).norm() + 1e-6 * exact.norm()


@pytest.mark.parametrize("rowwise", [False, True], ids=["tensorwise", "rowwise"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_rounding_to_fp8_in_both_layouts(draw, dtype, rowwise):
    x = draw(150, 144) * draw(150, 1) * draw(144)
    if not fp8.runs_kernels(x):
        pytest.skip("the definition is held against torchao")
    from msa_dist.kernels.layers.fp8 import rounded

    # The interpreter rounds to FP8 wrongly, so it gets values that need no rounding.
    if not x.is_cuda:
        x = ((x.abs().clamp(2**-5, 4).log2().round().exp2()) * x.sign() * 1.75).to(x.dtype)
    for (values, scales), matrix in zip(rounded(x, dtype, rowwise, True, True), (x, x.T), strict=True):
        expected = F.pad(fp8.rounding_definition(matrix, dtype, rowwise), (0, -matrix.shape[1] % 16))
        torch.testing.assert_close(values.float() * scales, expected)


def test_no_tokens(draw):
    x, weight = draw(0, 2, 16).requires_grad_(), draw(16).requires_grad_()
    Gate()(Norm()(x, weight, rope=Rope(*draw(2, 0, 16)))).sum().backward()
    assert not weight.grad.any()
