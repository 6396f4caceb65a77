import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from unittest import mock

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, StaticCache

from msa_dist import convert
from msa_dist.models.run import replay
from msa_dist.op.prefill import PrefillStep
from tests.cases import error, interpreted
from tests.nn.models import M3, assert_same_tensors, dense_model, gradients, sparse_model, tokens

PROMPTS = tokens(2, 45)
MASK = torch.ones_like(PROMPTS)
MASK[1, :11] = 0
OPTIONS = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}


@pytest.mark.parametrize(
    ("model_type", "pattern", "beams"), [("qwen2", "FSDS", 1), ("llama", "FS", 3), (M3, None, 2)]
)
def test_the_cache_changes_no_token(model_type, pattern, beams):
    model = sparse_model(model_type, index_share=pattern).eval()
    cached, uncached = (
        model.generate(
            PROMPTS,
            attention_mask=MASK,
            num_beams=beams,
            use_cache=use_cache,
            return_dict_in_generate=True,
            output_logits=True,
            **OPTIONS,
        )
        for use_cache in (True, False)
    )
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=0)
    alone = model.generate(PROMPTS[1:, 11:], num_beams=beams, **OPTIONS)
    assert torch.equal(alone, cached.sequences[1:, 11:])


@pytest.mark.parametrize(("dense", "fp8"), [(False, False), (True, False), (False, True)])
@torch.no_grad()
def test_many_tokens_continue_a_cache(dense, fp8, monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.torch.decode._NUMBERS_AT_ONCE", 10_000)
    model, ids = sparse_model(index_share="FSF", index_heads=4, index_fp8=fp8).eval(), tokens(2, 100)
    mask = torch.ones_like(ids)
    mask[0, 25:40], mask[1, :7] = 0, 0
    past = model(ids[:, :30], attention_mask=mask[:, :30], dense=dense).past_key_values
    logits = model(ids[:, 30:], attention_mask=mask, past_key_values=past, dense=dense).logits
    expected, real = model(ids, attention_mask=mask, dense=dense).logits[:, 30:], mask[:, 30:].bool()
    torch.testing.assert_close(logits[real], expected[real], atol=1e-4, rtol=0)


def test_rejected_guesses_are_cropped_from_the_cache():
    model, prompt = sparse_model().eval(), tokens(1, 20).repeat(1, 3) % 7
    guessed = model.generate(prompt, assistant_model=sparse_model("qwen3").eval(), **OPTIONS)
    assert torch.equal(guessed, model.generate(prompt, use_cache=False, **OPTIONS))


@pytest.mark.slow
@interpreted
def test_the_triton_kernels_generate_the_uncached_tokens(monkeypatch):
    monkeypatch.setattr("msa_dist.kernels.triton.decode_access.PROGRAMS", 8)
    options = OPTIONS | {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    cached, uncached = (
        sparse_model(index_share="FSDS", backend=backend)
        .eval()
        .generate(PROMPTS, attention_mask=MASK, use_cache=backend == "triton", **options)
        for backend in ("triton", "torch")
    )
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_generating_on_a_gpu_is_as_exact_as_the_uncached_forward(autocast):
    """Every block is selected, since in 16 bits a close choice may go either way."""
    model, exact = (
        convert(dense_model(head_dim=128), topk=4, index_share="FSDF", backend=backend).cuda().eval()
        for backend in ("auto", "torch")
    )
    prompts = tokens(2, 380).cuda()
    mask = torch.ones(2, 388, dtype=torch.long, device="cuda")
    mask[1, :140] = 0
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        model = model if autocast else model.bfloat16()
        cached = model.generate(
            prompts, attention_mask=mask[:, :380], return_dict_in_generate=True, output_logits=True, **OPTIONS
        )
        uncached = model(cached.sequences, attention_mask=mask).logits[:, -9:-1]
    expected = exact(cached.sequences, attention_mask=mask).logits[:, -9:-1]
    assert error(torch.stack(cached.logits, dim=1), expected) <= 2 * error(uncached, expected)


def test_gradients_pass_through_a_cache():
    model, ids = sparse_model(index_share="FSD").eval(), tokens(1, 70)
    past = model(ids[:, :60], use_cache=True, index_loss=False).past_key_values
    model(ids[:, 60:], past_key_values=past).logits.square().sum().backward()
    cached = gradients(model)
    model(ids, index_loss=False).logits[:, 60:].square().sum().backward()
    assert_same_tensors(cached, gradients(model))


def shallow_copy(past):
    twin = copy.copy(past)
    twin.layers = [copy.copy(layer) for layer in past.layers]
    return twin


def rebuilt(past):
    return DynamicCache([(layer.keys.clone(), layer.values.clone()) for layer in past.layers])


@pytest.mark.parametrize("branch_of", [copy.deepcopy, shallow_copy, rebuilt])
@torch.no_grad()
def test_index_keys_follow_whatever_is_done_to_a_cache(branch_of):
    model, ids = sparse_model(index_share="FSF").eval(), tokens(2, 80)
    expected = model(ids).logits

    def continues(past, rows, end):
        start = past.get_seq_length()
        logits = model(ids[rows, start:end], past_key_values=past).logits
        torch.testing.assert_close(logits, expected[rows, start:end], atol=1e-4, rtol=0)

    with torch.inference_mode():
        past = model(ids[:, :46]).past_key_values
    continues(past, [0, 1], 52)
    branch = branch_of(past)
    branch.batch_repeat_interleave(2)
    branch.batch_select_indices(torch.tensor([3, 0, 1]))
    branch.crop(-10)
    continues(branch, [1, 0, 0], 80)
    continues(past, [0, 1], 80)


@torch.no_grad()
def test_a_cache_without_the_index_keys_is_refused():
    model = sparse_model().eval()
    past = model(PROMPTS, index_share="FS").past_key_values
    with pytest.raises(ValueError, match="lacks keys of layer 1"):
        model(PROMPTS[:, :1], past_key_values=past)
    with pytest.raises(ValueError, match="layer 1, or has others"):
        model(PROMPTS[:, :1], past_key_values=model(PROMPTS).past_key_values, index_share="FS")


@torch.no_grad()
def test_what_a_new_cache_refuses_is_refused_on_a_filled_one():
    model = convert(dense_model("qwen2", **WINDOWS)).eval()
    past, new = model(PROMPTS).past_key_values, PROMPTS[:, :4]
    with pytest.raises(ValueError, match="padding between its tokens"):
        model(
            new,
            attention_mask=torch.cat([MASK, torch.tensor([[1] * 4, [0, 0, 1, 1]])], 1),
            past_key_values=past,
        )
    for positions in ([45, 46, 0, 1], [0, 1, 2, 3], [45, 46, 46, 47]):
        with pytest.raises(ValueError, match="exactly one document"):
            model(new, position_ids=torch.tensor([positions]), past_key_values=past)
    with pytest.raises(ValueError, match=r"cache has 2 row\(s\), and the batch 1"):
        model(new[:1], past_key_values=past)
    skipping = torch.cat([torch.arange(45), torch.tensor([50, 51, 70, 71])])[None]
    found = model(new, position_ids=skipping[:, 45:], past_key_values=past).logits
    expected = model(torch.cat([PROMPTS, new], 1), position_ids=skipping).logits[:, 45:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_dynamic_cache_grows_in_place_and_its_copies_stay_apart(monkeypatch):
    monkeypatch.setattr("msa_dist.models.run.cache._LEAST_ROOM", 4)
    model, ids, other = sparse_model(index_share="FS").eval(), tokens(1, 60), tokens(1, 1, seed=1)
    past, addresses, logits = model(ids[:, :50]).past_key_values, [], []
    for place in range(50, 60):
        twin, before = shallow_copy(past), past.layers[0].keys
        logits.append(model(ids[:, place : place + 1], past_key_values=past).logits)
        addresses.append(past.layers[0].keys.data_ptr())
        held = past.layers[0].keys.clone()
        model(other, past_key_values=twin)
        cropped = shallow_copy(past)
        cropped.crop(-2)
        model(other, past_key_values=cropped)
        assert torch.equal(past.layers[0].keys, held)
        assert torch.equal(before, held[:, :, :-1])
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits[:, 50:], atol=1e-4, rtol=0)
    assert [len(list(run)) for _, run in groupby(addresses)] == [4, 5, 1]


def logits_of(model, **options):
    options |= OPTIONS | {"return_dict_in_generate": True, "output_logits": True}
    prompts, mask = (x.to(model.device) for x in (PROMPTS, options.pop("mask", MASK)))
    return torch.stack(model.generate(prompts, attention_mask=mask, **options).logits)


BACKENDS = ["torch", pytest.param("triton", marks=[interpreted, pytest.mark.slow])]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("cache", "pads", "chunks"), [(None, [0, 11], 2), ("static", [0, 40], 2), (None, [21, 19], 3)]
)
def test_a_prompt_in_chunks_runs_on_the_training_kernels(cache, pads, chunks, backend, monkeypatch):
    mask = (torch.arange(45) >= torch.tensor(pads)[:, None]).long()
    expected = logits_of(sparse_model(index_share="FSDF").eval(), mask=mask, use_cache=False)
    monkeypatch.setattr("msa_dist.nn.decode.PREFILL_FROM", 5)
    monkeypatch.setattr("msa_dist.kernels.triton.decode_access.PROGRAMS", 8)
    model = sparse_model(index_share="FSDF", backend=backend).eval()
    with mock.patch.object(PrefillStep, "attend", autospec=True, side_effect=PrefillStep.attend) as attend:
        found = logits_of(model, mask=mask, prefill_chunk_size=19, cache_implementation=cache)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert attend.call_count == 4 * chunks


class NoWaits(TorchDispatchMode):
    """A CUDA graph cannot hold what brings a value to the host."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {"data_dependent_output", "dynamic_output_shape"} & {tag.name for tag in operation.tags}
        assert not waits or operation is torch.ops.aten.index.Tensor, operation
        assert operation is not torch.ops.aten.lift_fresh.default or not args[0].dim()  # an upload
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("padded", "beams", "replays"), [(False, 1, 6), (True, 1, 6), (True, 2, 0)])
def test_a_static_cache_is_replayed_without_a_wait(padded, beams, replays, backend, monkeypatch):
    replayed = []

    def captured(step):
        def replay():
            with NoWaits() if backend == "torch" else contextlib.nullcontext():
                replayed.append(step())
            return replayed[-1]

        return replay

    monkeypatch.setattr("msa_dist.models.run.replay._captured", captured)
    monkeypatch.setattr("msa_dist.kernels.triton.decode_access.PROGRAMS", 8)
    options = {"mask": MASK if padded else torch.ones_like(MASK), "num_beams": beams}
    expected = logits_of(sparse_model(index_share="FSDF").eval(), use_cache=False, **options)
    model = sparse_model(index_share="FSDF", backend=backend).eval()
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: True)
    found = logits_of(model, cache_implementation="static", max_cache_len=150, **options)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert len(replayed) == replays


@pytest.mark.parametrize("padded", [slice(0, 11), slice(20, 30)])
def test_a_prompts_padding_is_never_replayed_as_a_token(padded, monkeypatch):
    monkeypatch.setattr("msa_dist.models.run.replay._captured", lambda step: step)
    model, mask = sparse_model().eval(), torch.ones_like(MASK)
    mask[1, padded] = 0
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: True)
    found = logits_of(model, mask=mask, cache_implementation="static", prefill_chunk_size=1)
    torch.testing.assert_close(found, logits_of(model, mask=mask, use_cache=False), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_static_cache_that_was_reset_takes_another_batch():
    model = sparse_model().eval()
    past = model(PROMPTS[:1], past_key_values=StaticCache(model.config, max_cache_len=60)).past_key_values
    past.reset()
    found = logits_of(model, past_key_values=past)
    torch.testing.assert_close(found, logits_of(model, use_cache=False), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_other_families_take_a_static_cache(model_type, monkeypatch):
    monkeypatch.setattr("msa_dist.models.run.replay._captured", lambda step: step)
    model = sparse_model(model_type, index_share=None).eval()
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: True)
    found = logits_of(model, cache_implementation="static")
    torch.testing.assert_close(found, logits_of(model, use_cache=False), atol=1e-4, rtol=0)


def without_waits(step):
    with NoWaits():
        return step()


@pytest.fixture
def graphs(monkeypatch):
    """Has a dynamic cache replayed on the CPU, with room for three tokens. Lists the steps recorded."""
    recorded = []
    monkeypatch.setattr(
        replay, "_captured", lambda step: recorded.append(step) or partial(without_waits, step)
    )
    monkeypatch.setattr(replay, "_DEVICES", ("cpu",))
    monkeypatch.setattr(replay, "_ROOM_FOR_A_GRAPH", 2)
    monkeypatch.setattr("msa_dist.models.run.cache._LEAST_ROOM", 0)
    return recorded


@pytest.mark.parametrize(
    ("model_type", "options", "is_replayed"),
    [
        ("llama", {}, True),
        ("qwen3", {"mask": torch.ones_like(MASK)}, True),
        ("qwen2", {}, True),
        ("llama", {"prefill_chunk_size": 1}, False),
        ("mistral", {"prefill_chunk_size": 11}, True),
        ("llama", {"disable_compile": True}, False),
        ("llama", {"num_beams": 2}, False),
        ("qwen3_moe", {}, False),
    ],
)
def test_a_dynamic_cache_is_replayed_as_it_grows(model_type, options, is_replayed, graphs):
    model = sparse_model(model_type, index_share="FSDF").eval()
    found = logits_of(model, **options)
    assert len(graphs) > 1 if is_replayed else not graphs
    expected = logits_of(model, use_cache=False, **options | {"prefill_chunk_size": None})
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["", "lm_head", "model.layers.1.mlp"])
def test_a_hook_anywhere_in_the_model_sees_every_step(name, graphs):
    model, calls = sparse_model().eval(), []
    model.get_submodule(name).register_forward_hook(lambda *_: calls.append(None))
    assert len(logits_of(model)) == len(calls)
    assert not graphs


@pytest.mark.parametrize(
    ("adapter", "is_replayed"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), True),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]), False),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), False),
    ],
)
def test_of_the_adapters_only_plain_lora_is_replayed(adapter, is_replayed, graphs):
    model = peft.get_peft_model(sparse_model(), adapter).eval()
    options = {"input_ids": PROMPTS, "attention_mask": torch.ones_like(MASK), **OPTIONS}
    assert torch.equal(model.generate(**options), model.generate(**options, disable_compile=True))
    assert bool(graphs) == is_replayed


def test_no_graph_is_recorded_beside_other_requests(graphs):
    with ThreadPoolExecutor() as threads:
        threads.submit(logits_of, sparse_model().eval()).result()
    assert not graphs


@torch.no_grad()
def test_a_replayed_cache_goes_on_as_any_other(graphs):
    model = sparse_model().eval()
    first = model.generate(PROMPTS[:1], attention_mask=MASK[:1], return_dict_in_generate=True, **OPTIONS)
    text = torch.cat([first.sequences, PROMPTS[1:2, :5]], 1)
    cache = first.past_key_values
    assert graphs
    assert type(cache) is DynamicCache
    found = model(text[:, cache.get_seq_length() :], past_key_values=cache).logits
    torch.testing.assert_close(found, model(text, use_cache=False).logits[:, -6:], atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_cuda_graph_gives_the_logits_of_plain_steps(model_type, cache):
    model = (
        convert(dense_model(model_type, head_dim=128), topk=2, block_size=16, index_share="FSDF")
        .cuda()
        .bfloat16()
        .eval()
    )
    with mock.patch.object(replay, "_captured", wraps=replay._captured) as captured:
        found = logits_of(model, cache_implementation=cache)
    assert captured.call_count == 1
    assert error(found, logits_of(model, disable_compile=True)) <= 2 * torch.finfo(torch.bfloat16).eps


def test_a_cache_that_cannot_hold_the_tokens_is_refused(monkeypatch):
    model, room = sparse_model().eval(), PROMPTS.shape[1] + 3
    monkeypatch.setattr("msa_dist.models.run.replay._captured", lambda step: step)
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: True)
    with pytest.raises(ValueError, match=f"full at {room} tokens"):
        logits_of(model, past_key_values=StaticCache(model.config, max_cache_len=room))
    with pytest.raises(ValueError, match="full at 10 tokens"):
        model(PROMPTS, past_key_values=StaticCache(model.config, max_cache_len=10))
    windowed = convert(dense_model("qwen2", **WINDOWS)).eval()
    with pytest.raises(ValueError, match="cannot use a StaticCache with a StaticSlidingWindowLayer"):
        windowed.generate(PROMPTS, cache_implementation="static", **OPTIONS)
