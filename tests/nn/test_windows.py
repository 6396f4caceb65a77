"""Models with sliding windows and sinks, against transformers' own attention."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from transformers import DynamicCache, masking_utils
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.olmo3 import modeling_olmo3

from msa_dist import ContextParallel, convert
from msa_dist.models.conversion import conversion_of
from msa_dist.models.mixers import OwnAttention
from msa_dist.nn import recompute_layers, reconfigure
from tests.cases import error
from tests.nn.families import WINDOW, family_model, family_tokens
from tests.nn.models import BLOCK, TOPK, gradients, packed_positions
from tests.nn.sweep import assert_close, assert_same_gradients
from tests.ranks import run_ranks

FAMILIES = ["gpt_oss", "gemma3_text", "gemma3", "olmo3", "mistral"]
QUICK = ("gpt_oss", "gemma3_text")
every_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
STRATEGIES = ("allgather", "ring", "heads")
IDS = family_tokens(1, 150)
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def dense(family, **overrides):
    model = family_model(family, multimodal=family == "gemma3", **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):  # as large as the scores that they compete with
            parameter.data += torch.tensor([4.0, -1.0, 8.0, 2.0])
    return model


@functools.cache
def _both(family):
    plain = dense(family)
    return plain, convert(copy.deepcopy(plain), block_size=BLOCK)


def both(family):
    """The unconverted model, and the converted one with every block selected."""
    return copy.deepcopy(_both(family))


def logits_and_gradients(model, logits):
    logits.sin().sum().backward()
    return logits.detach(), gradients(model)


def assert_same_results(found, expected):
    assert_close(found[0], expected[0], "logits")
    assert_same_gradients(found[1], expected[1])


@every_family
def test_packed_and_padded_documents_equal_transformers_own(family):
    (plain, model), lengths = both(family), [70, 9, 71]
    assert conversion_of(model).anatomy.windows == {WINDOW}
    documents = IDS[0].split(lengths)
    expected = logits_and_gradients(plain, torch.cat([plain(ids[None]).logits[0] for ids in documents]))
    packed = model(IDS, position_ids=packed_positions(lengths), index_loss=False).logits[0]
    assert_same_results(logits_and_gradients(model, packed), expected)

    real = torch.zeros(3, 80, dtype=torch.bool)
    real[0, 10:], real[1, :9], real[2, 4:75] = True, True, True
    ids = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, IDS)
    for use_cache in (False, True):  # only a cache keeps the padding in the layers
        padded = model(ids, attention_mask=real, use_cache=use_cache, index_loss=False).logits[real]
        assert_same_results(logits_and_gradients(model, padded), expected)


def test_a_window_that_the_family_composes_with_a_mask_for_images():
    """Gemma3's processor marks image tokens even in plain text, and its mask then states no window."""
    (plain, model), ids = (each.eval() for each in both("gemma3")), IDS.view(2, -1)
    marks = {"token_type_ids": torch.zeros_like(ids)}
    for real in (ids > 0, torch.arange(75) >= torch.tensor([[0], [9]])):
        found, expected = (x(ids, attention_mask=real, use_cache=False, **marks) for x in (model, plain))
        assert_close(found.logits[real], expected.logits[real], "logits")
    assert_close(*(generated_logits(x, ids, real, **marks) for x in (model, plain)), "generated")
    for window in (WINDOW - 1, WINDOW + 1):
        model.config.text_config.sliding_window = window
        with pytest.raises(ValueError, match=r"another window|and now has"):
            model(ids, **marks)


def trained(family):
    return dense(family, **(ROUTED if family == "gpt_oss" else {})).train()


def on_ranks(families):
    results = {}
    for family in families:
        model = convert(trained(family), block_size=BLOCK)
        recompute_layers(model, keep_gib=3e-5)
        for strategy in STRATEGIES:
            layout = ContextParallel(strategy=strategy).layout([0, IDS.shape[1]], BLOCK)
            batch = layout.shard_batch({"input_ids": IDS})
            batch |= {"token_type_ids": 0 * batch["input_ids"]} if family == "gemma3" else {}
            output = model(**batch, index_loss=False)
            output.loss.backward()
            shares = gradients(model) | {"loss": output.loss.detach()}
            for share in shares.values():
                dist.all_reduce(share)
            results[family, strategy] = layout.unshard(output.logits.detach(), dim=1), shares
    return results


@pytest.mark.slow
def test_one_document_on_two_ranks_equals_transformers_own():
    found = run_ranks(2, on_ranks, FAMILIES)[0]
    for family in FAMILIES:
        plain = trained(family)
        output = plain(IDS, labels=IDS)
        output.loss.backward()
        expected = gradients(plain)
        assert family != "gpt_oss" or (output.aux_loss and expected["model.layers.0.self_attn.sinks"].all())
        for strategy in STRATEGIES:
            assert_same_results(found[family, strategy], (output.logits, expected))
            assert_close(found[family, strategy][1]["loss"], output.loss, "loss")


def generated_logits(model, ids, mask, **options):
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    output = model.generate(
        ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options
    )
    return torch.stack(output.logits)


@every_family
def test_generation_is_transformers_own_and_the_uncached_forwards(family):
    plain, model = (each.eval() for each in both(family))
    ids = IDS.view(2, -1)
    mask = torch.arange(75) >= torch.tensor([[0], [53]])  # the second row outgrows its window on the way
    assert_close(generated_logits(model, ids, mask), generated_logits(plain, ids, mask), "dense")
    reconfigure(model, topk=TOPK)
    cached, uncached = (generated_logits(model, ids, mask, use_cache=use) for use in (True, False))
    assert_close(cached, uncached, "sparse")


@pytest.mark.parametrize("keeps_all", [False, True])
def test_many_tokens_continue_a_cache_with_gradients(keeps_all):
    model = reconfigure(both("gpt_oss")[1], topk=TOPK, index_share="FD").eval()
    cache = DynamicCache() if keeps_all else None
    cache = model(IDS[:, :50], past_key_values=cache, use_cache=True, index_loss=False).past_key_values
    cached = logits_and_gradients(model, model(IDS[:, 50:90], past_key_values=cache).logits)
    assert_same_results(
        cached, logits_and_gradients(model, model(IDS[:, :90], index_loss=False).logits[:, 50:])
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", QUICK)
@torch.no_grad()
def test_in_16_bits_on_a_gpu_it_is_as_exact_as_transformers(family):
    """Every expert takes every token, so that rounding chooses none."""
    sizes = {"head_dim": 64, "sliding_window": 200} | (
        {"num_experts_per_tok": 4} if family == "gpt_oss" else {}
    )
    plain = dense(family, **sizes).cuda().eval()
    for parameter in plain.parameters():  # and not RoPE's frequencies
        parameter.data = parameter.data.bfloat16()
    model, ids = convert(copy.deepcopy(plain)), family_tokens(2, 700).cuda()
    exact = copy.deepcopy(plain).float()(ids).logits
    limit = 2 * error(plain(ids).logits, exact)
    prompt = model(ids[:, :680], use_cache=True)
    steps = [
        model(token, past_key_values=prompt.past_key_values).logits for token in ids[:, 680:].split(1, 1)
    ]
    assert error(prompt.logits, exact[:, :680]) <= limit
    assert error(torch.cat(steps, dim=1), exact[:, 680:]) <= 2 * error(
        plain(ids).logits[:, 680:], exact[:, 680:]
    )


def test_patterns_are_laid_over_the_full_attention_layers():
    model = both("gemma3_text")[1]
    assert reconfigure(model, index_share="FS").model.msa.pattern == "DFDS"
    with pytest.raises(ValueError, match=r"layer 2 S, but only the layers \[1, 3\] have full attention"):
        reconfigure(model, index_share="DFSS")


def test_a_model_with_only_windows_has_no_indexer():
    model = both("mistral")[1]
    output = model(IDS, labels=IDS)
    assert (model.model.msa.pattern, output.kl, output.loss) == ("DDDD", None, output.lm_loss)
    with pytest.raises(ValueError, match="turn the window off"):
        reconfigure(model, index_share="FS")


def test_a_window_as_long_as_the_context_is_full_attention():
    model = convert(dense("mistral", sliding_window=100, max_position_embeddings=100), block_size=BLOCK)
    assert model.model.msa.pattern == "FFFF"
    with pytest.raises(ValueError, match="a document has 150 tokens"):
        model(IDS)


def test_what_would_change_the_window_is_refused():
    model = both("gpt_oss")[1]
    with pytest.raises(ValueError, match="padding between its tokens"):
        model(IDS, attention_mask=torch.arange(150)[None] != 40)
    with pytest.raises(ValueError, match="flash_msa"):
        convert(model, backend="flash_msa")
    model.config.sliding_window = 30
    with pytest.raises(ValueError, match="window of 24, and now has 30"):
        model(IDS)


@pytest.mark.parametrize(
    "allows",
    [lambda q, k: k >= q - 500, lambda q, k: k // 500 == q // 500, lambda q, k: (k > q - 500) | (k == 0)],
    ids=["one wider", "chunks", "first token"],
)
def test_another_mask_far_beyond_the_probes_tokens_stays_native(allows, monkeypatch):
    monkeypatch.setattr(masking_utils, "sliding_window_overlay", lambda _: lambda b, h, q, k: allows(q, k))
    anatomy = conversion_of(convert(dense("olmo3", sliding_window=500))).anatomy
    assert [layer.number for layer in anatomy.layers] == [1, 3]
    assert "keep their own attention" in anatomy.unshardable


def test_a_windowed_layer_that_the_op_cannot_compute_stays_native(monkeypatch):
    own = modeling_olmo3.eager_attention_forward

    def halved(module, *args, **keywords):
        return own(module, *args, **keywords)[0] / (2 if module.sliding_window else 1), None

    monkeypatch.setattr(modeling_olmo3, "eager_attention_forward", halved)
    plain = dense("olmo3")
    model = convert(copy.deepcopy(plain), block_size=BLOCK)
    assert sum(isinstance(mixer, OwnAttention) for mixer in conversion_of(model).anatomy.mixers) == 2
    positions = packed_positions([75, 75])
    assert_close(
        model(IDS, position_ids=positions).logits[0], plain(IDS.view(2, -1)).logits.flatten(0, 1), "logits"
    )


def test_sinks_that_are_capped_are_refused(monkeypatch):
    own = modeling_gpt_oss.eager_attention_forward

    def capped(module, *args, **keywords):
        module = copy.copy(module)
        module._parameters = {"sinks": module.sinks.clamp(max=10)}
        return own(module, *args, **keywords)

    monkeypatch.setattr(modeling_gpt_oss, "eager_attention_forward", capped)
    with pytest.raises(ValueError, match="sinks of an unusual kind"):
        convert(dense("gpt_oss"))


def test_a_model_without_sparse_layers_takes_only_a_dense_pattern():
    model = convert(dense("llama"), block_size=BLOCK, index_share="D")
    reconfigure(model, index_share="D")
    assert set(conversion_of(model).settings.pattern) == {"D"}
    with pytest.raises(ValueError, match="every layer is dense or has a sliding window"):
        reconfigure(model, index_share="F")
