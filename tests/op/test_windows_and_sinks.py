"""`window` and `sinks`, against the reference and, for the reference itself, against transformers."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from msa_dist import msa_attention, select_blocks
from tests.cases import EXACT, MODES, TARGETS, TORCH, Case, check, large, run_op

PACKED = Case((0, 3, 3, 40, 150), kv_heads=2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("blocks", [large(0), large(0.3), large(1), 1.05, large(2.5), large(100)])
def test_a_window(target, blocks):
    window = max(2, int(blocks * target.fit(PACKED).block_size) + 1)
    check(target, PACKED, window=window, **MODES["plain"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "mode",
    [
        large({}),
        MODES["sinks"],
        large(MODES["dense"]),
        MODES["window"],
        large({"dense": True, "trained": ()}),
    ],
    ids=["sparse", "fast", "dense", "window", "only-sinks"],
)
def test_sinks(target, mode):
    check(target, Case((0, 20, 90), heads=8), **mode | {"sinks": True})


@pytest.mark.parametrize("target", TARGETS)
def test_a_window_of_one_returns_the_values(target):
    case = target.fit(Case((0, 3, 40), kv_heads=2))
    inputs = case.inputs(target)
    out = run_op(target, inputs, window=1, **case.settings, **MODES["plain"])["out"]
    torch.testing.assert_close(out, inputs[2].repeat_interleave(case.heads // 2, dim=1))


def test_the_reference_means_them_as_gpt_oss_does():
    from transformers.masking_utils import sliding_window_causal_mask_function
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    from msa_dist.reference import reference_attention

    inputs, layer, places = Case((0, 50)).inputs(EXACT), torch.nn.Module().eval(), torch.arange(50)
    layer.sinks, layer.num_key_value_groups = torch.arange(4.0).double(), 4
    mask = sliding_window_causal_mask_function(7)(0, 0, places[:, None], places).log()
    q, k, v = (x.transpose(0, 1)[None] for x in inputs[:3])
    expected, _ = eager_attention_forward(layer, q, k, v, mask[None, None], scaling=0.25)
    torch.testing.assert_close(reference_attention(*inputs, window=7, sinks=layer.sinks)[0], expected[0])


def test_a_pair_is_flash_attns_window_size():
    inputs = *PACKED.inputs()[:3], None, None
    for pair, options in (((6, 0), {"window": 7}), ((6, 6), {"window": 7}), ((-1, -1), {})):
        out, _ = msa_attention(*inputs, dense=True, window=pair)
        assert torch.equal(out, msa_attention(*inputs, dense=True, **options)[0])


def test_sinks_leave_the_index_loss_alone_and_one_of_minus_infinity_is_none():
    inputs, sinks = PACKED.inputs(), torch.tensor([-torch.inf, 0, 3, 80], requires_grad=True)
    (plain, plain_kl), (out, kl) = (msa_attention(*inputs, sinks=x, **PACKED.settings) for x in (None, sinks))
    out.sum().backward()
    assert torch.equal(kl, plain_kl)
    assert torch.equal(out[:, 0], plain[:, 0])
    assert out[:, 3].abs().max() < 1e-30
    assert sinks.grad[0] == 0
    assert sinks.grad.isfinite().all()


def test_the_backward_has_the_sinks_of_its_forward():
    q, k, v = PACKED.inputs()[:3]
    grads = []
    for freed in (False, True):
        sinks = torch.ones(4, requires_grad=True)
        out, _ = msa_attention(q, k, v, None, None, window=9, sinks=sinks)
        if freed:
            sinks.data.fill_(torch.nan)
        grads += torch.autograd.grad(out.sum(), sinks)
    assert torch.equal(*grads)


@pytest.mark.parametrize("options", [{"window": 9}, {"topk": 2}], ids=["window", "sparse"])
def test_compiled_and_recomputed(options):
    def attend(sinks, *inputs):
        inputs = (*inputs[:3], None, None) if "window" in options else inputs
        return msa_attention(*inputs, block_size=16, sinks=sinks, **options)[0]

    leaves = [x.requires_grad_() for x in (torch.arange(4.0), *PACKED.inputs())]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    plain, *others = (
        torch.autograd.grad(out.square().sum(), leaves[:4])
        for out in (attend(*leaves), compiled(*leaves), checkpoint(attend, *leaves, use_reentrant=False))
    )
    for grads in others:
        torch.testing.assert_close(grads, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, ValueError, "at least the query's own"),
        ({"window": (-2, 0)}, ValueError, "at least the query's own"),
        ({"window": 4.0}, TypeError, "window is 4.0"),
        ({"window": True}, TypeError, "window is True"),
        ({"window": 4, "sinks": [0.0] * 4}, TypeError, "floating-point tensor"),
        ({"window": 4, "sinks": torch.zeros(2)}, ValueError, "each of the 4 heads"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        msa_attention(*PACKED.inputs(TORCH)[:3], None, None, **options)


def test_a_window_takes_the_place_of_a_selection():
    inputs = PACKED.inputs()
    for index, selection in ((inputs[3:], None), ((None, None), select_blocks(*inputs[3:]))):
        with pytest.raises(ValueError, match="either its window or selected blocks"):
            msa_attention(*inputs[:3], *index, window=4, selection=selection)
