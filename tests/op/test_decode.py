"""A backend's decoding passes against the last rows of the reference, which sees each row's real tokens."""

import pytest
import torch

from msa_dist import select_blocks
from msa_dist.kernels.backend import CachedTokens, SelectionRule
from msa_dist.op.decode import DecodingStep
from msa_dist.reference import reference_attention, reference_select
from tests.cases import EXACT, GPU, GPU_TARGETS, INTERPRETER, TARGETS, Case, error, interpreted, large

every_backend = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """So that short caches give each program a loop, and the interpreter little to do."""
    monkeypatch.setattr("msa_dist.kernels.triton.decode_access.PROGRAMS", 12)


def as_cached(x, real):
    """Laid out as in a cropped transformers cache, with NaN wherever nothing may be read."""
    batch, length, heads, dim = x.shape
    cache = x.new_full((batch, heads, length + 3, dim), torch.nan).transpose(1, 2)[:, :length]
    cache[real] = x[real]
    return cache


def batch_of(case, target, padding=((),)):
    """Whole-number index scores, which are exact and often tie. `padding` has each row's holes."""
    rows = [case.inputs(target, seed) for seed in range(len(padding))]
    inputs = [torch.stack(tensors) for tensors in zip(*rows, strict=True)]
    inputs[3:] = [(3 * x).round() for x in inputs[3:]]
    real = torch.ones(inputs[0].shape[:2], dtype=torch.bool, device=target.device)
    for row, holes in enumerate(padding):
        for start, end in holes:
            real[row, start:end] = False
    return inputs, real


def select(target, case, index_q, index_k, real, new, **rule):
    step = DecodingStep(CachedTokens.of(real, new, case.block_size), target.backend)
    return step.select(index_q[:, -new:], as_cached(index_k, real), SelectionRule(case.topk, **rule))


def attend(target, case, q, k, v, indices, real, new, sinks=None):
    step = DecodingStep(CachedTokens.of(real, new, case.block_size), target.backend)
    return step.attend(q[:, -new:], k, v, indices, None, sinks)


def by_rows(function, inputs, real, fill):
    """Calls a function of packed documents, and puts its result back among the padding."""
    packed = function(*(x[real] for x in inputs), cu_seqlens=[0, *real.sum(1).cumsum(0).tolist()])
    result = packed.new_full((*real.shape, *packed.shape[1:]), fill)
    result[real] = packed
    return result


def expected_selection(case, index, real, function=reference_select, **rule):
    def run(*index, cu_seqlens):
        return function(*index, **case.settings | {"cu_seqlens": cu_seqlens}, **rule)

    return by_rows(run, index, real, -1)


def expected_output(case, inputs, real, indices, sinks):
    def run(*inputs, cu_seqlens):
        chosen = {"dense": True} if indices is None else {"indices": indices[real]}
        packing = {"block_size": case.block_size, "cu_seqlens": cu_seqlens}
        return reference_attention(*inputs, sinks=sinks, **packing, **chosen)[0]

    return by_rows(run, inputs, real, 0)


def check(target, case, new, padding=((),), dense=False, local_blocks=1, sinks=None):
    case = target.fit(case)
    inputs, real = batch_of(case, target, padding)
    indices = expected = None
    if not dense:
        expected = expected_selection(case, inputs[3:], real, local_blocks=local_blocks)
        indices = select(target, case, *inputs[3:], real, new, local_blocks=local_blocks)
        assert indices.dtype == torch.int32
        assert torch.equal(indices, expected[:, -new:])
    k, v = (as_cached(x, real) for x in inputs[1:3])
    if dense and target.backend == "torch":  # SDPA multiplies what it masks
        k, v = k.nan_to_num(9.0), v.nan_to_num(9.0)
    out = attend(target, case, inputs[0], k, v, indices, real, new, sinks)
    exact = expected_output(case, [x.double() for x in inputs], real, expected, sinks)[:, -new:]
    limit = 1e-5 if target.dtype != torch.float64 else 1e-12
    if target.dtype.itemsize == 2:
        limit += 2 * error(expected_output(case, inputs, real, expected, sinks)[:, -new:], exact)
    assert out.dtype == target.dtype
    assert error(out, exact) <= limit
    assert not out[~real[:, -new:]].any()


PADDED = ((), ((0, 37),), ((20, 45), (147, 149)))


@every_backend
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("case", "new", "padding"),
    [
        (Case((0, 145)), 1, ((),)),  # the first token of a block
        large(Case((0, 160), heads=12, kv_heads=2, index_key_heads=2, dim=24, index_dim=10), 1, ((), ())),
        (Case(heads=3, index_heads=1), 2, PADDED),
        (Case((0, 9)), 2, ((), ((0, 8),))),  # no block is complete
        large(Case((0, 700), 16, 2, 2, 1, 128, 128, block_size=128, topk=4), 1, (((130, 200),),)),
        large(Case((0, 400), 2, 1, 1, 1, 256, 256, block_size=64), 2, ((),)),
        large(Case((0, 200), 160, 1, 2, block_size=32), 2, ((),)),  # more heads in a group than in a tile
        large(Case((0, 120), 16, 1, 4, 1), 18, (((30, 60), (110, 113)),)),  # more queries than in a tile
    ],
)
def test_decodes_as_the_reference(target, case, new, padding, dense):
    check(target, case, new, padding, dense)


@every_backend
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("case", "new", "padding"),
    [
        (Case(heads=6, kv_heads=2, index_heads=2), 2, PADDED[2:]),
        large(Case((0, 400), 16, 2, 2, 1, 64, 64, block_size=128), 1, (((0, 13),),)),
        large(Case((0, 70), 160, 1, 2, block_size=32), 1, ((),)),
    ],
)
def test_each_head_has_its_own_sink(target, case, new, padding, dense):
    """From one that takes nothing to one that takes all, which must not overflow."""
    sinks = torch.linspace(7, 0, target.fit(case).heads, device=target.device).to(target.dtype)
    sinks[1:3] = torch.tensor([-torch.inf, 200])
    check(target, case, new, padding, dense, sinks=sinks)


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(EXACT, id="torch-float64"),
        pytest.param(EXACT._replace(dtype=torch.bfloat16), id="torch-bfloat16"),
        pytest.param(INTERPRETER._replace(dtype=torch.float16), id="interpreter", marks=interpreted),
        pytest.param(GPU._replace(dtype=torch.float16), id="triton", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow_to_interpret
def test_other_dtypes(target, dense):
    check(target, Case(index_heads=1), 1, PADDED[1:], dense)


@every_backend
@pytest.mark.parametrize(("topk", "local_blocks"), [(1, 1), (3, 3), (5, 2), (16, 12), (64, 1)])
def test_local_blocks_and_every_topk(target, topk, local_blocks):
    case = target.fit(Case((0, 1100 if topk == 64 else 150), 1, 1, 1, topk=topk))
    (*_, index_q, index_k), real = batch_of(case, target)
    got = select(target, case, index_q, index_k, real, 2, local_blocks=local_blocks)
    expected = expected_selection(case, (index_q, index_k), real, local_blocks=local_blocks)
    assert torch.equal(got, expected[:, -2:])


@every_backend
@pytest.mark.slow_to_interpret
def test_new_tokens_go_a_few_at_a_time(target, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.decode_select._SCORES_AT_ONCE", 40)
    monkeypatch.setattr("msa_dist.kernels.torch.decode._NUMBERS_AT_ONCE", 2000)
    for dense in (False, True):
        check(target, Case(heads=3, index_heads=1), 5, PADDED[1:], dense)


@every_backend
@pytest.mark.slow_to_interpret
def test_the_best_blocks_may_share_a_column_of_the_ranking(target, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.decode_select._RANKED_AT_ONCE", 256)
    case = target.fit(Case((0, 300 * 16), 1, 1, 1, topk=6))
    (*_, index_q, index_k), real = batch_of(case, target)
    best = [7, 71, 135, 199, 263]
    index_k.fill_(-2)[0, [block * case.block_size + 3 for block in (*best, 290)]] = -1
    assert select(target, case, index_q.fill_(1), index_k, real, 1).flatten().tolist() == [*best, 299]


@every_backend
@pytest.mark.parametrize("score", [0.0, -torch.inf, torch.nan])
def test_equal_scores_take_the_lowest_blocks(target, score):
    case = target.fit(Case((0, 96), index_heads=1))
    (*_, index_q, index_k), real = batch_of(case, target)
    indices = select(target, case, index_q.fill_(1), index_k.fill_(score), real, 1)
    assert indices.flatten().tolist() == [0, 1, 5]


@every_backend
@pytest.mark.slow_to_interpret
def test_fp8_rounds_as_the_prompts_selection(target):
    """Keys that nearly agree, so that rounding decides."""
    case = target.fit(Case((0, 100), 2, 1, 2, 2, index_dim=32))
    (*_, index_q, index_k), real = batch_of(case, target, (((3, 9),),))
    index = index_q * 0.37, 1.3 * index_k[:, :1] + 0.02 * index_k

    def prompt(*index, **settings):
        return select_blocks(*index, backend=target.backend, fp8=True, **settings).indices

    rounded = expected_selection(case, index, real, prompt)[:, -6:]
    assert not torch.equal(rounded, expected_selection(case, index, real)[:, -6:])
    assert torch.equal(select(target, case, *index, real, 6, fp8=True), rounded)


@every_backend
def test_only_the_selected_blocks_are_read(target):
    case = target.fit(Case(index_heads=1))
    (q, k, v, *index), real = batch_of(case, target)
    indices = select(target, case, *index, real, 1)
    read = torch.isin(torch.arange(real.shape[1], device=real.device) // case.block_size, indices)[None]
    assert not read.all()
    poisoned = attend(target, case, q, as_cached(k, read), as_cached(v, read), indices, real, 1)
    assert torch.equal(poisoned, attend(target, case, q, k, v, indices, real, 1))


@every_backend
def test_autocast_reads_a_float32_cache(target):
    case, half = target.fit(Case(index_heads=1)), torch.float16
    inputs, real = batch_of(case, target._replace(dtype=torch.float32))
    results = []
    for q, k, v, *index in (inputs, [x.to(half) for x in inputs]):
        with torch.autocast(target.device, half):
            results.append(attend(target, case, q, k, v, select(target, case, *index, real, 1), real, 1))
    assert results[0].dtype == half
    assert torch.equal(*results)


def test_flash_msa_decodes_on_our_kernels(monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.flash_msa.check", lambda name, tensor: None)
    check(EXACT._replace(backend="flash_msa"), Case(), 2, PADDED)


def test_a_dtype_that_the_backend_lacks_is_refused():
    target = (GPU if torch.cuda.is_available() else INTERPRETER)._replace(dtype=torch.float64)
    (q, k, v, *_), real = batch_of(Case(), target)
    with pytest.raises(TypeError, match=r"q is torch\.float64"):
        attend(target, Case(), q, k, v, None, real, 1)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("padding", [0, 1000])
def test_a_million_cached_tokens(target, padding, monkeypatch):
    """M3's heads. The last row of the batch lies beyond 2^31 numbers."""
    monkeypatch.undo()
    batch, length = 5, 2**20 + 77
    case = Case(block_size=128, topk=16)

    def random(heads, tokens):
        return torch.randn(batch, heads, tokens, 128, device="cuda", dtype=target.dtype).transpose(1, 2)

    q, k, v = random(64, 1), random(4, length), random(4, length)
    index_q, index_k = (3 * random(4, 1)).round(), (3 * random(1, length)).round()
    real = torch.ones(batch, length, dtype=torch.bool, device="cuda")
    real[-1, 500 : 500 + padding] = False
    indices = select(target, case, index_q, index_k, real, 1)
    blockwise = target._replace(backend="torch")
    assert torch.equal(indices, select(blockwise, case, index_q, index_k, real, 1))
    for chosen in (indices, None):
        out = attend(target, case, q, k, v, chosen, real, 1)[-1:]
        for head in range(4):
            heads = slice(16 * head, 16 * head + 16)
            last = q[-1:, :, heads], k[-1:, :, head, None], v[-1:, :, head, None]
            own = None if chosen is None else chosen[-1:, :, head, None]
            exact = attend(blockwise, case, *(x.double() for x in last), own, real[-1:], 1)
            plain = attend(blockwise, case, *last, own, real[-1:], 1)
            assert error(out[:, :, heads], exact) <= 2 * error(plain, exact)
