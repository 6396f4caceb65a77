import warnings

import pytest
import torch
from torch import nn

from msa_dist import ContextParallel, convert, from_pretrained
from msa_dist.nn import loss, recompute_layers, tile_mlp
from tests import memory
from tests.nn.families import family_model, family_tokens
from tests.nn.models import assert_same_tensors, dense_model, gradients, tokens
from tests.ranks import run_ranks


def peak_bytes(model, **batch):
    peak = memory.peak_bytes(lambda: model(**batch).loss.backward())
    model.zero_grad()
    return peak


def small_model(**overrides):
    return convert(dense_model(**{"num_hidden_layers": 1} | overrides), topk=2, block_size=64)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (3.0, 2.0)], ids=["plain", "capped"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_chunked_loss_is_the_loss_of_the_logits(device, scale, cap, dtype, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 97 * 16)
    torch.manual_seed(0)
    head, hidden = nn.Linear(24, 97, bias=False), torch.randn(2, 301, 24)
    targets = tokens(2, 301).masked_fill(tokens(2, 301, seed=1) < 30, -100).to(device)
    scoring = loss.Scoring(scale, cap)

    def run(function, dtype):
        x = hidden.to(device, dtype).requires_grad_()
        layer = nn.Linear(24, 97, bias=False, dtype=dtype, device=device)
        layer.load_state_dict(head.state_dict())
        value = function(layer, x)
        return value, *torch.autograd.grad(0.3 * value, (x, layer.weight))

    def plain(layer, x):
        logits = layer(x) if cap is None else cap * torch.tanh(scale * layer(x) / cap)
        logits = logits.to(torch.promote_types(x.dtype, torch.float32))
        return nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="sum")

    chunked = run(lambda layer, x: loss.chunked_summed_loss(layer, x, targets, scoring), dtype)
    for ours, theirs, exact in zip(chunked, run(plain, dtype), run(plain, torch.float64), strict=True):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + 1e-6 * exact.norm()


def test_the_chunked_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 2**20)
    ids = tokens(1, 1024)
    all_logits = 1024 * 20_000 * 4
    assert (
        peak_bytes(small_model(vocab_size=20_000), input_ids=ids, labels=ids, return_logits=False)
        < all_logits / 3
    )


def test_tiles_cut_the_memory_of_a_wide_mlp():
    model, ids = small_model(intermediate_size=2048), tokens(1, 1024)
    recompute_layers(model)
    whole = peak_bytes(model, input_ids=ids, labels=ids)
    tile_mlp(model, tiles=8)
    assert peak_bytes(model, input_ids=ids, labels=ids) < whole / 3


def test_more_tiles_than_tokens():
    model, ids = small_model(), tokens(1, 3)
    model(ids, labels=ids).loss.backward()
    expected = gradients(model)
    tile_mlp(model, tiles=8)
    model(ids, labels=ids).loss.backward()
    assert_same_tensors(gradients(model), expected)


@pytest.mark.slow
def test_memory_is_at_most_linear_in_the_length():
    model = small_model()
    peaks = [peak_bytes(model, input_ids=tokens(1, n), labels=tokens(1, n)) / n for n in (1024, 2048, 10_240)]
    assert max(peaks) <= 1.1 * peaks[0]


def peak_with_a_large_vocabulary():
    batch = ContextParallel().layout([0, 256], block_size=64).shard_batch({"input_ids": tokens(1, 256)})
    return peak_bytes(small_model(vocab_size=150_000, hidden_size=8), **batch)


def test_memory_for_a_large_vocabulary_falls_with_the_degree():
    assert max(run_ranks(2, peak_with_a_large_vocabulary)) < 0.6 * peak_with_a_large_vocabulary()


def gpu_model(layers):
    sizes = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": layers, "initializer_range": 0.02}
    return convert(dense_model(**sizes), topk=4, block_size=64, index_share="FS").to("cuda", torch.bfloat16)


@pytest.mark.gpu
def test_offloading_frees_the_layers_inputs_and_changes_no_gradient():
    model, batches = gpu_model(layers=8), tokens(2, 1, 32_768).cuda()
    held, found = [], []
    for offload in (False, False, True):  # the first allocates the libraries' workspaces
        recompute_layers(model, offload=offload)
        before = torch.cuda.memory_allocated()
        losses = [model(ids, labels=ids, kl_scale=1.0, return_logits=False).loss for ids in batches]
        held.append(torch.cuda.memory_allocated() - before)
        while losses:
            losses.pop(0).backward()
        found.append({name: grad.float() for name, grad in gradients(model).items()})
    layer_input = 32_768 * 256 * 2
    assert held[1] - held[2] >= 2 * 7 * layer_input
    assert_same_tensors(found[2], found[1], tolerance=2e-2)  # atomic sums differ from run to run


@pytest.mark.gpu
def test_a_training_step_never_waits_for_the_device():
    model, ids = gpu_model(layers=4), tokens(1, 4096).cuda()
    recompute_layers(model, offload=True)
    batch = ContextParallel().layout([0, 1000, 4096], block_size=64).shard_batch({"input_ids": ids})
    model(**batch, kl_scale=1.0, return_logits=False).loss.backward()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        output = model(**batch, kl_scale=1.0, return_logits=False)
        output.loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.kl > 0


def test_fusions_and_tiles_outlast_a_change_of_mode_on_a_loaded_model(tmp_path, monkeypatch):
    """Loading turns transformers' hub kernels on, and those reset some modules' forward at each change."""
    built = convert(family_model("llama"), topk=2, block_size=16).to(torch.bfloat16)
    built.save_pretrained(tmp_path)
    loaded, ids = from_pretrained(tmp_path), family_tokens(1, 48)
    tile_mlp(loaded, 3)
    tokens_at_once, linear = [], nn.functional.linear

    def watched(x, weight, bias):
        if weight is loaded.model.layers[0].mlp.up_proj.weight:
            tokens_at_once.append(x.shape[1])
        return linear(x, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", watched)
    tile_mlp(built, 3)
    for training in (True, False, True):
        assert torch.equal(loaded.train(training)(ids).logits, built.train(training)(ids).logits)
    assert set(tokens_at_once) == {16}
