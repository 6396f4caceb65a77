import copy
import gc
import weakref

import pytest
import torch

from msa_dist import Selection, convert, select_blocks
from msa_dist.nn import MSAConfig, is_indexer_parameter, recompute_layers, reconfigure, tile_mlp
from tests.nn.models import (
    BLOCK,
    assert_same_tensors,
    by_definition,
    dense_model,
    gradients,
    packed_positions,
    sparse_model,
    tokens,
)

LENGTHS = [70, 1, 53]
PACKED = {"input_ids": tokens(1, 124), "labels": tokens(1, 124), "position_ids": packed_positions(LENGTHS)}


@pytest.mark.parametrize(
    ("model_type", "settings", "dense"),
    [
        ("llama", {}, False),
        ("llama", {"index_share": "FSSF", "index_loss_weight": 0.3}, True),
        ("mistral", {"index_share": "DFDS", "index_heads": 4}, False),
        ("qwen2", {"index_share": 3, "index_key_heads": 1}, False),
        ("qwen3", {"index_share": ["full", "shared", "dense", "full"], "index_loss_weight": 2.0}, False),
    ],
)
def test_values_and_gradients_follow_the_definition(model_type, settings, dense):
    model = sparse_model(model_type, **settings)
    expected, expected_gradients = by_definition(model, PACKED["input_ids"], LENGTHS, dense=dense)
    output = model(**PACKED, dense=dense)
    output.loss.backward()
    assert_same_tensors({name: output[name] for name in expected}, expected)
    assert_same_tensors(gradients(model), expected_gradients)


def save_all_memory(model):
    recompute_layers(model, offload=True)
    tile_mlp(model, tiles=3)


@pytest.mark.parametrize("memory", [None, recompute_layers, save_all_memory])
@pytest.mark.parametrize("kl_scale", [None, 0.25])
def test_fast_path_and_memory_savings_change_nothing(memory, kl_scale):
    model = sparse_model(index_share="FSSF", index_loss_weight=0.5)
    expected, expected_gradients = by_definition(model, PACKED["input_ids"], LENGTHS)
    if memory:
        memory(model)
    output = model(**PACKED, kl_scale=kl_scale, return_logits=False)
    (0.25 * output.loss).backward()
    assert output.logits is None
    torch.testing.assert_close(output.loss, expected["loss"])
    torch.testing.assert_close(output.kl, expected["kl"])
    assert_same_tensors(gradients(model), {name: 0.25 * grad for name, grad in expected_gradients.items()})


@pytest.mark.parametrize("kl_scale", [None, 1.0])
@pytest.mark.parametrize("trained", [True, False], ids=["indexers", "backbone"])
def test_either_part_trains_while_the_other_is_frozen(kl_scale, trained):
    model = sparse_model(index_share="DFSS")
    expected, expected_gradients = by_definition(model, PACKED["input_ids"], LENGTHS, dense=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_indexer_parameter(name) == trained)
    recompute_layers(model)
    output = model(**PACKED, dense=True, kl_scale=kl_scale)
    output.loss.backward()
    torch.testing.assert_close(output.kl, expected["kl"])
    wanted = {
        name: grad for name, grad in expected_gradients.items() if is_indexer_parameter(name) == trained
    }
    assert_same_tensors(gradients(model), wanted)


def test_the_index_loss_gives_the_backbone_no_gradient():
    model = sparse_model(index_share="FS")
    model(**PACKED).kl.backward()
    moved = {name for name, grad in gradients(model).items() if grad.any()}
    assert moved == {name for name, _ in model.named_parameters() if is_indexer_parameter(name)}


@pytest.mark.parametrize("kl_scale", [None, 1.0])
def test_interleaved_micro_batches_keep_their_own_selections(kl_scale, monkeypatch):
    from msa_dist.kernels import torch as backend

    model = sparse_model(index_share="FS")
    recompute_layers(model)
    selected, select = [], backend.select
    monkeypatch.setattr(backend, "select", lambda *args: selected.append(1) or select(*args))
    batches = [(tokens(1, 124, seed=seed), lengths) for seed, lengths in enumerate([LENGTHS, [40, 84]])]
    outputs = [
        model(ids, labels=ids, position_ids=packed_positions(lengths), kl_scale=kl_scale)
        for ids, lengths in batches
    ]
    for output, batch in zip(outputs, batches, strict=True):
        output.loss.backward()
        expected, expected_gradients = by_definition(model, *batch)
        torch.testing.assert_close(output.kl, expected["kl"])
        assert_same_tensors(gradients(model), expected_gradients)
    assert len(selected) == 4  # two indexers, two forward passes


@pytest.mark.parametrize("backward", [True, False])
def test_a_call_is_freed_with_its_output(backward):
    model = sparse_model(index_share="FS")
    recompute_layers(model)
    calls = []
    output = model(**PACKED, observer=lambda trace: calls.append(weakref.ref(trace.call)))
    if backward:
        output.loss.backward()
    del output
    gc.collect()
    assert [call() for call in calls] == [None] * 4


def test_reentrant_checkpointing_is_refused():
    model = sparse_model()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(**PACKED)


@pytest.mark.parametrize("with_positions", [False, True])
def test_a_padded_batch_is_its_rows_packed(with_positions):
    model = sparse_model(index_share="FS")
    mask = torch.zeros(4, 80, dtype=torch.long)
    mask[0, 10:], mask[1, 5], mask[3, :53] = 1, 1, 1
    ids = tokens(4, 80, seed=5).masked_scatter(mask.bool(), PACKED["input_ids"])
    positions = (mask.cumsum(1) - 1).clamp(min=0) if with_positions else None
    expected, expected_gradients = by_definition(model, PACKED["input_ids"], LENGTHS)
    output = model(ids, attention_mask=mask, position_ids=positions, labels=ids)
    output.loss.backward()
    assert_same_tensors({**output, "logits": output.logits[mask.bool()][None]}, expected)
    assert_same_tensors(gradients(model), expected_gradients)


def test_rows_of_a_batch_are_documents():
    model, ids = sparse_model(), tokens(2, 60)
    expected, _ = by_definition(model, ids.view(1, -1), [60, 60])
    output = model(ids, labels=ids)
    assert_same_tensors({**output, "logits": output.logits.view(1, 120, -1)}, expected)


def test_no_label_gives_a_loss_of_zero():
    model, ids = sparse_model(), tokens(1, 40)
    for return_logits in (True, False):
        output = model(ids, labels=torch.full_like(ids, -100), return_logits=return_logits)
        output.loss.backward()
        assert output.lm_loss == 0
        assert all(grad.isfinite().all() for grad in gradients(model).values())


def test_transformers_outputs_and_inputs():
    original, ids = dense_model(), tokens(2, 40)
    model = convert(copy.deepcopy(original), block_size=BLOCK)
    expected = original(ids, output_hidden_states=True, logits_to_keep=3)
    output = model(
        inputs_embeds=model.get_input_embeddings()(ids), output_hidden_states=True, logits_to_keep=3
    )
    assert_same_tensors(dict(enumerate(output.hidden_states)), dict(enumerate(expected.hidden_states)))
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-4, rtol=0)
    loss, logits, *_ = model(ids, labels=ids, return_dict=False)
    assert (loss.shape, logits.shape[:2]) == ((), ids.shape)


def test_autocast_stays_near_float32():
    model = convert(dense_model("qwen3"), block_size=BLOCK, index_share="FS")
    expected = model(**PACKED)
    for return_logits in (True, False):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(**PACKED, return_logits=return_logits)
        output.loss.backward()
        torch.testing.assert_close(output.loss, expected.loss, rtol=2e-2, atol=0)
        assert len(gradients(model)) == len(list(model.parameters()))


def test_one_call_can_try_another_pattern():
    model = sparse_model()
    tried = model(**PACKED, index_share="FSFS")
    reconfigure(model, index_share="FSFS")
    assert {name.split(".")[2] for name in model.state_dict() if is_indexer_parameter(name)} == {"0", "2"}
    assert_same_tensors(tried, by_definition(model, PACKED["input_ids"], LENGTHS)[0])
    with pytest.raises(ValueError, match=r"layer 1 is F .* no indexer"):
        model(**PACKED, index_share="F")


@pytest.mark.parametrize("given", [None, False, True])
def test_fp8_selection_is_the_default_only_for_16_bits_on_a_gpu_that_has_it(given, monkeypatch):
    config = MSAConfig.from_stored(MSAConfig("F", index_fp8=given).to_stored())
    half, single = torch.zeros(1, dtype=torch.bfloat16), torch.zeros(1)
    assert config.selects_in_fp8(half) is bool(given)
    monkeypatch.setattr("msa_dist.nn.config.has_fp8", lambda _: True)
    assert config.selects_in_fp8(half) is (given is not False)
    assert config.selects_in_fp8(single) is bool(given)


def test_index_fp8_selects_in_fp8():
    model, traces = sparse_model(), []
    for fp8 in (False, True):
        reconfigure(model, index_fp8=fp8)(**PACKED, observer=traces.append)
        assert model.config.msa["index_fp8"] is fp8
    plain, rounded = traces[0], traces[4]
    settings = {"topk": 2, "block_size": BLOCK, "cu_seqlens": rounded.call.cu_seqlens}
    expected = select_blocks(rounded.index_q, rounded.index_k, fp8=True, **settings)
    assert torch.equal(rounded.selection.indices, expected.indices)
    assert not torch.equal(rounded.selection.indices, plain.selection.indices)


def test_a_fixed_selection_replaces_the_indexers_choice():
    original, ids = dense_model(), tokens(1, 90)
    model = convert(copy.deepcopy(original), topk=2, block_size=BLOCK)
    block = torch.arange(90) // BLOCK
    window = Selection.from_indices(
        torch.stack([block - 1, block], -1)[:, None].repeat(1, 2, 1), block_size=BLOCK
    )
    visible = (block[:, None] - block <= 1).tril()
    traces = []
    logits = model(ids, selection=window, observer=traces.append).logits
    torch.testing.assert_close(
        logits, original(ids, attention_mask=visible[None, None]).logits, atol=1e-4, rtol=0
    )
    assert [(trace.layer, trace.q.shape, trace.selection) for trace in traces] == [
        (layer, (90, 4, 8), window) for layer in range(4)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 40, 40)}, "must be a padding mask"),
        ({"attention_mask": torch.full((1, 40), 2)}, "only 0 and 1"),
        ({"attention_mask": torch.zeros(1, 40)}, "at least one real token"),
        ({"position_ids": torch.arange(39)[None]}, "position_ids has shape"),
        ({"labels": tokens(1, 39)}, "labels has shape"),
        ({"output_attentions": True}, "output_attentions"),
        ({"cu_seq_lens_q": torch.tensor([0, 10, 40])}, "position_ids"),
        ({"position_ids": packed_positions([10, 30]), "use_cache": True}, "one document in each row"),
    ],
)
def test_bad_calls_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sparse_model()(tokens(1, 40), **options)
