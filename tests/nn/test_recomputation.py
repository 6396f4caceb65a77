"""What recomputation keeps changes no gradient, and spares the work that it says."""

import gc
import math
import random
import weakref
from collections import Counter

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from msa_dist import convert
from msa_dist.engines.pipeline_stages import keep_stage
from msa_dist.kernels import torch as torch_backend
from msa_dist.memory import storage as offload
from msa_dist.memory.budget import GIB, Result, choose
from msa_dist.models.conversion import conversion_of
from msa_dist.models.run.checkpointing import keepable_results
from msa_dist.nn import fuse_layers, is_indexer_parameter, recompute_layers, tile_mlp
from tests import memory
from tests.nn.families import family_model, family_tokens
from tests.nn.models import (
    assert_same_tensors,
    by_definition,
    dense_model,
    gradients,
    packed_positions,
    perturb,
    sparse_model,
    tokens,
)

LENGTHS = [50, 27]
IDS, POSITIONS = tokens(1, sum(LENGTHS)), packed_positions(LENGTHS)
SETTINGS = [
    {"keep_gib": math.inf},
    {"offload": True, "keep_gib": 3e-5, "keep_host_gib": 3e-5},
    {"input_every": 3},
    {"offload": True, "input_every": 4, "keep_gib": 6e-5, "keep_host_gib": 2e-5},
]


def compiled(module):
    module.compile(backend="aot_eager")
    return module


def step(model, ids=IDS, **keywords):
    torch.manual_seed(0)
    output = model(input_ids=ids, labels=ids, **keywords)
    output.loss.backward()
    return gradients(model) | {"lm_loss": output.lm_loss.detach(), "kl": output.kl.detach()}


@pytest.mark.parametrize("kl_scale", [None, 1.0], ids=["true-kl", "fast-path"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_every_setting_gives_the_gradients_of_the_definition(settings, kl_scale, monkeypatch):
    monkeypatch.setattr(offload, "PIECE_BYTES", 1000)
    model = sparse_model("qwen3", index_share="FSDS")
    values, expected = by_definition(model, IDS, LENGTHS)
    recompute_layers(model, **settings)
    fuse_layers(model)
    tile_mlp(model, 3)
    found = step(model, position_ids=POSITIONS, kl_scale=kl_scale, return_logits=False)
    assert_same_tensors(found, expected | {name: values[name] for name in ("lm_loss", "kl")})


@pytest.mark.parametrize("every", [2, 3, 5])
def test_segments_that_cut_uneven_groups_change_no_bit(every):
    model = convert(family_model("llama", num_hidden_layers=8), topk=2, block_size=16, index_share="FSSSSFFS")
    ids = family_tokens(1, 40)
    expected = step(model.train(), ids)
    recompute_layers(model, offload=True, input_every=every, keep_host_gib=3e-5)
    assert_same_tensors(step(model, ids), expected, tolerance=0)


def drawn_model(rng):
    family = rng.choice(["llama", "olmo2", "phi3", "qwen3_moe", "gemma3_text", "qwen3_next", "granite"])
    model = convert(family_model(family), topk=2, block_size=16, index_share=rng.choice(["F", "FS", 4]))
    trains = rng.choice(["all", "adapters", "indexers"])
    if trains == "adapters":
        targets = ["o_proj"] if "qwen3" in family else ["o_proj", "down_proj"]
        config = peft.LoraConfig(target_modules=targets, lora_dropout=0.3, modules_to_save=["indexer"])
        model = perturb(peft.get_peft_model(model, config), seed=1)
    elif trains == "indexers":
        for name, weight in model.named_parameters():
            weight.requires_grad_(is_indexer_parameter(name))
    return model.train()


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.slow) for x in range(6, 20))]
)
def test_drawn_families_and_settings_change_no_bit(seed):
    rng = random.Random(seed)
    model, ids = drawn_model(rng), family_tokens(rng.choice([1, 2]), 40)
    keywords = {"kl_scale": rng.choice([None, 0.5]), "dense": rng.random() < 0.2}
    if rng.random() < 0.5:
        tile_mlp(model, 3)
    with torch.autocast("cpu", torch.bfloat16, enabled=rng.random() < 0.3, cache_enabled=False):
        expected = step(model, ids, **keywords)
        recompute_layers(
            model,
            offload=rng.random() < 0.5,
            input_every=rng.choice([1, 1, 2, 3, 4]),
            keep_host_gib=rng.choice([0, 3e-5]),
        )
        assert_same_tensors(step(model, ids, **keywords), expected, tolerance=0)
        recompute_layers(model, input_every=rng.choice([1, 2]), keep_gib=rng.choice([1e-4, math.inf]))
        assert_same_tensors(step(model, ids, **keywords), expected, tolerance=0)


def test_a_dropout_after_a_kept_mlp_draws_what_it_drew():
    model = convert(family_model("olmo2"), topk=2, block_size=16).train()
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Sequential(layer.mlp.act_fn, torch.nn.Dropout(0.3))
        layer.post_feedforward_layernorm.register_forward_hook(
            lambda _, __, output: torch.nn.functional.dropout(output, 0.3)
        )
    tile_mlp(model, 2)
    expected = step(model)
    recompute_layers(model)
    assert_same_tensors(step(model), expected, tolerance=0)


class Products(TorchDispatchMode):
    """Counts the rows that each named weight is multiplied with in a forward direction."""

    def __init__(self, model):
        super().__init__()
        self.names = {weight.data_ptr(): name for name, weight in model.named_parameters()}
        self.rows = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.mm.default and args[1].stride(0) == 1:
            self.rows[self.names.get(args[1].data_ptr(), "")] += len(args[0])
        return operation(*args, **kwargs or {})


def forwards(model, monkeypatch):
    """How often each projection of the second layer, and attention in all layers, ran."""
    calls, forward = [], torch_backend.forward
    monkeypatch.setattr(torch_backend, "forward", lambda *args: calls.append(0) or forward(*args))
    with Products(model) as products:
        step(model.train(), kl_scale=1.0)
    own = {name: rows for name, rows in products.rows.items() if ".1." in name and "indexer" not in name}
    return {name.split(".")[-2]: rows / IDS.numel() for name, rows in own.items()} | {"attention": len(calls)}


ONCE = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], 1)
TWICE = dict.fromkeys(ONCE, 2)


@pytest.mark.parametrize("tiles", [None, 3])
@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {}, TWICE | {"down_proj": 1, "attention": 8}),
        ("llama", {"keep_host_gib": 1}, TWICE | {"down_proj": 1, "attention": 4}),
        ("llama", {"keep_gib": 1}, ONCE | {"attention": 4}),
        ("llama", {"keep_gib": 1, "input_every": 2}, ONCE | {"attention": 4}),
        ("olmo2", {"keep_gib": 1}, ONCE | {"attention": 4}),
    ],
)
def test_nothing_kept_runs_again_and_tiles_add_no_forward(family, settings, expected, tiles, monkeypatch):
    model = convert(family_model(family), topk=2, block_size=16, index_share="FS")
    recompute_layers(model, **settings)
    if tiles:
        tile_mlp(model, tiles)
    assert forwards(model, monkeypatch) == expected


def test_tiles_before_a_norm_add_no_forward(monkeypatch):
    model = convert(family_model("olmo2"), topk=2, block_size=16)
    recompute_layers(model)
    tile_mlp(model, 3)
    assert forwards(model, monkeypatch) == TWICE | {"down_proj": 1, "attention": 8}


def test_attention_comes_first_and_then_the_widest_products():
    results = [Result.of_attention(layer, 4, 7, 4) for layer in range(3)]  # of 128 bytes
    results += [Result.of_matmul(name, 0, inputs, 16, 4) for name, inputs in (("narrow", 8), ("wide", 99))]
    kept = choose(results, GIB, device_gib=2 * 128 + 100, host_gib=200)
    assert [result.key for result in kept.on_host] == [0]
    assert [result.key for result in kept.on_device] == [2, 1, "wide"]


def test_windowed_attention_is_kept_after_full_attention():
    results = [Result.of_attention(layer, 4, 7, 4, windowed=layer not in (1, 2)) for layer in range(4)]
    kept = choose(results, GIB, device_gib=128, host_gib=128)
    assert [[result.key for result in place] for place in kept] == [[2], [1]]


def held_bytes(model, ids):
    outputs = []
    return memory.net_bytes(lambda: outputs.append(model(ids, labels=ids, kl_scale=1.0, return_logits=False)))


def test_a_forward_holds_what_the_budget_says():
    model = convert(dense_model(num_hidden_layers=8), topk=1, block_size=128, index_share="FSSS").train()
    ids, one_input = tokens(1, 512), 512 * 32 * 4

    def held(**settings):
        recompute_layers(model, **settings)
        return held_bytes(model, ids)

    held()  # makes the tables that outlive a call
    least = held()
    for budget in (3 * one_input, 20 * one_input):
        assert budget - one_input < held(keep_gib=budget / GIB) - least <= budget
    shared_index = 512 * 2 * 2 * 8 * 4
    assert least - held(input_every=4) > 0.9 * (6 * one_input + 2 * shared_index)


def test_offloaded_segments_leave_one_of_the_single_layers_selections_on_the_device(monkeypatch):
    model = convert(dense_model(num_hidden_layers=6), topk=2, block_size=16, index_share="FFFSFF").train()
    recompute_layers(model, offload=True, input_every=2)
    made, select = [], torch_backend.select

    def noting(*arguments):
        indices = select(*arguments)
        made.append(StorageWeakRef(indices.untyped_storage()))
        return indices

    monkeypatch.setattr(torch_backend, "select", noting)
    loss = model(IDS, labels=IDS).loss
    assert [not storage.expired() for storage in made] == [False, False, True, False, True]
    loss.backward()
    assert len(made) == 5


@pytest.mark.parametrize("pattern", ["FS", "FFSF"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_two_backwards_and_two_batches_in_flight(settings, pattern):
    model, batches = sparse_model(index_share=pattern).train(), [IDS, tokens(2, 20, seed=1)]

    def run():
        first, second = (model(ids, labels=ids).loss for ids in batches)
        torch.autograd.grad(first, model.model.layers[3].mlp.up_proj.weight, retain_graph=True)
        first.backward(retain_graph=True)
        second.backward()
        first.backward()
        return gradients(model)

    expected = run()
    recompute_layers(model, **settings)
    assert_same_tensors(run(), expected, tolerance=1e-5)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_results_that_the_model_changes_in_place(settings):
    model = sparse_model(index_share="FS").train()
    for layer in model.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda _, __, output: output.mul_(2))
    model.model.layers[1].register_forward_hook(lambda _, __, output: output.add_(1))
    expected = step(model)
    recompute_layers(model, **settings)
    assert_same_tensors(step(model), expected, tolerance=1e-5)


@pytest.mark.parametrize("pattern", ["FS", "FFSF"])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_waits_for_the_garbage_collector(backward, pattern, monkeypatch):
    model, alive, make = sparse_model(index_share=pattern).train(), weakref.WeakSet(), offload.OnHost.__init__
    monkeypatch.setattr(offload.OnHost, "__init__", lambda self, x: alive.add(self) or make(self, x))
    recompute_layers(model, **SETTINGS[-1])
    tile_mlp(model, 2)
    step(model)  # the first call of each of torch's lazily loaded functions leaves a cycle
    gc.disable()
    try:
        loss = model(IDS, labels=IDS).loss
        assert alive
        if backward:
            loss.backward()
        del loss
        assert not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("part", ["mlp", "self_attn"])
@pytest.mark.parametrize("wrap", [checkpoint_wrapper, pytest.param(compiled, marks=pytest.mark.slow)])
def test_a_checkpoint_or_a_compiled_module_inside_a_layer(wrap, part):
    model = sparse_model(index_share="FS").train()
    expected = step(model)
    recompute_layers(model, keep_gib=1)
    for layer in model.model.layers:
        setattr(layer, part, wrap(getattr(layer, part)))
    with torch.compiler.set_stance("default"):
        found = {name.replace("._checkpoint_wrapped_module", ""): x for name, x in step(model).items()}
    assert_same_tensors(found, expected, tolerance=1e-5)


def test_a_pipeline_stage_spends_its_budget_on_its_own_layers():
    model = sparse_model()
    keep_stage(model, range(2))
    assert {result.layer for result in keepable_results(conversion_of(model), 2)} == {0, 1}


def test_projections_that_another_rope_kernel_could_overwrite_are_not_kept():
    model = convert(family_model("cohere"), topk=2, block_size=16)
    names = {module: name for name, module in model.named_modules()}
    products = [
        names[result.key] for result in keepable_results(conversion_of(model), 2) if not result.is_attention
    ]
    assert products
    assert all(".mlp." in name for name in products)


def test_the_settings_outlast_transformers_own_switch(monkeypatch):
    model = convert(family_model("llama"), topk=2, block_size=16)
    recompute_layers(model, keep_gib=1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert forwards(model, monkeypatch) == ONCE | {"attention": 4}


@pytest.mark.parametrize(
    "settings", [{"input_every": 0}, {"input_every": 2.0}, {"keep_gib": -1}, {"keep_host_gib": math.nan}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        recompute_layers(sparse_model(), **settings)


def test_running_out_of_memory_names_the_tools():
    def fail(*_):
        raise torch.OutOfMemoryError

    model = sparse_model()
    model.model.norm.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        model(IDS)
    (note,) = raised.value.__notes__
    assert "recompute_layers" in note


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_on_a_gpu_the_copies_beside_the_kernels_change_no_gradient(settings):
    sizes = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 8, "initializer_range": 0.02}
    model = convert(dense_model(**sizes), topk=4, block_size=64, index_share="FFS").to("cuda", torch.bfloat16)
    ids = tokens(1, 32_768).cuda()
    tile_mlp(model.train(), 2)
    expected = step(model, ids, kl_scale=1.0)
    recompute_layers(model, **{name: x * 2000 if "gib" in name else x for name, x in settings.items()})
    assert_same_tensors(step(model, ids, kl_scale=1.0), expected, tolerance=2e-2)  # atomic sums differ
