"""Whatever a user does to a model, before `convert` or after, is honoured or refused."""

import copy
import functools
import pickle
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.models.llama import modeling_llama

from msa_dist import convert, from_pretrained
from msa_dist.models.conversion import conversion_of
from msa_dist.models.overrides import fast_function_of
from msa_dist.nn import fuse_layers, is_indexer_parameter, recompute_layers, tile_mlp, use_fp8
from tests.nn.families import family_model, family_tokens
from tests.nn.models import BLOCK, assert_same_tensors, dense_model, gradients, sparse_model, tokens
from tests.nn.sweep import assert_same_gradients

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* that holds a hook"),
]

IDS = tokens(2, 40)


def step(model, ids=IDS, **keywords):
    loss = model(input_ids=ids, labels=ids, **keywords).loss
    loss.backward()
    return {
        "loss": loss,
        **{name: x for name, x in gradients(model).items() if not is_indexer_parameter(name)},
    }


# What the user's code does to a tensor. The last three are no function of one token.
EDITS = {
    "watch": lambda x: x,
    "bend": lambda x: x + 0.5 * x.tanh(),
    "in place": lambda x: x.mul_(0.8),
    "unseen by torch": lambda x: [x.data.mul_(0.8), x][1],
    "centre": lambda x: x - 0.5 * x.mean(-2, keepdim=True),
    "first token": lambda x: torch.cat([2 * x[..., :1, :], x[..., 1:, :]], dim=-2),
    "running sum": lambda x: x + 0.02 * x.cumsum(-2),
}


def edited(output, edit):
    if isinstance(output, torch.Tensor):
        return edit(output)
    if isinstance(output, tuple):
        return edit(output[0]), *output[1:]
    name = "logits" if "logits" in output else "last_hidden_state"
    output[name] = edit(output[name])
    return output


def hook(module, edit):
    module.register_forward_hook(lambda _, __, output: edited(output, edit))


def pre_hook(module, edit):
    module.register_forward_pre_hook(
        lambda _, args: (edit(args[0]), *args[1:]) if args and args[0].is_floating_point() else None
    )


def wrap_forward(module, edit):
    found = module.forward
    module.forward = functools.wraps(found)(lambda *args, **kwargs: edited(found(*args, **kwargs), edit))


def replace_forward(module, edit):
    def forward(self, *args, **kwargs):
        return edited(type(self).forward(self, *args, **kwargs), edit)

    module.forward = types.MethodType(forward, module)


def draw_changes(rng, model):
    """At most one for each module: a second that replaces the forward would undo the first."""
    kinds = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList) and "experts" not in name and not name.endswith(".gate"):
            kinds.setdefault(name.rpartition(".")[2].strip("0123456789"), []).append(name)
    names = [rng.choice(kinds[kind]) for kind in rng.sample(sorted(kinds), 2)]
    ways = [hook, hook, pre_hook, wrap_forward, wrap_forward, replace_forward]
    return [(name, rng.choice(ways), rng.choice(list(EDITS))) for name in names]


def draw_settings(rng):
    recomputation = {"offload": rng.random() < 0.5, "input_every": rng.choice([1, 2, 3])}
    recomputation |= {"keep_gib": rng.choice([0, 1]), "keep_host_gib": rng.choice([0, 1])}
    settings = [fuse_layers, functools.partial(tile_mlp, tiles=3)]
    settings.append(functools.partial(recompute_layers, **recomputation))
    return rng.sample(settings, rng.randint(1, 3))


@functools.cache
def pristine(family):
    return family_model(family).train()


def drawn_case(seed):
    """Whether the case is honoured. It raises if it is neither that nor refused."""
    rng = random.Random(seed)
    plain = copy.deepcopy(
        pristine(rng.choice(["llama", "qwen3", "olmo2", "gemma3_text", "qwen3_moe", "phi3"]))
    )
    model, ids, changes = copy.deepcopy(plain), family_tokens(2, 30), draw_changes(rng, plain)

    def apply(change, model):
        name, way, edit = change
        way(model.get_submodule(name), EDITS[edit])

    for change in changes:
        apply(change, plain)
    try:
        expected = step(plain, ids, use_cache=False)
    except RuntimeError:  # autograd refuses some writes in place
        return None
    actions = [functools.partial(convert, block_size=BLOCK), *draw_settings(rng)]
    for change in changes:
        actions.insert(rng.randint(0, len(actions)), functools.partial(apply, change))
    try:
        for action in actions:
            action(model)
        found = step(model, ids, return_logits=rng.random() < 0.5, kl_scale=rng.choice([None, 1.0]))
    except (ValueError, RuntimeError) as error:
        assert "patched" in str(error), (seed, changes)  # noqa: PT017
        return False
    assert found["loss"].item() == pytest.approx(expected["loss"].item(), rel=1e-5), (seed, changes)
    # A write that torch cannot see also falsifies the unconverted model's own saved tensors.
    if all(edit != "unseen by torch" for *_, edit in changes):
        assert_same_gradients(found, expected)
    return True


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 60), marks=pytest.mark.slow)], ids=str)
def test_drawn_hooks_and_patches_give_the_unconverted_models_loss_or_a_refusal(seeds):
    outcomes = [drawn_case(seed) for seed in seeds]
    assert outcomes.count(True) > 2 * outcomes.count(False)


def scale_frequencies(model):
    model.model.rotary_emb.inv_freq /= 4


def scale_frequencies_unseen(model):
    model.model.rotary_emb.inv_freq.data *= 1.002


def scale_tables(model):
    model.model.rotary_emb.attention_scaling = 1.3


def patch_positions(model):
    found = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: found(x, position_ids / 4)


def own_tables(model):
    frequencies = torch.rand(1, 4, generator=torch.Generator().manual_seed(0))

    def forward(x, position_ids):
        angles = (position_ids[..., None].float() @ frequencies).tile(2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    model.model.rotary_emb.forward = forward


def new_rotary(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] = 30.0
    model.model.rotary_emb = type(model.model.rotary_emb)(config)


def change_config_only(model):
    model.config.rope_parameters["rope_theta"] = 30.0


def new_activation(model):
    model.model.layers[1].mlp.act_fn = nn.Tanh()


def new_epsilon(model):
    model.model.norm.variance_epsilon = 0.5


def new_head(model):
    torch.manual_seed(0)
    model.lm_head = nn.Linear(32, 97)


def more_tokens(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(110, mean_resizing=False)


def own_loss_function(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


def clear_hooks(model):
    for module in model.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()


def edit_a_late_token(model):
    hook(model.model.layers[1].mlp.up_proj, lambda x: x * (1 + 4 * (torch.arange(x.shape[1]) == 30))[:, None])


def read_logits_early(model):
    def add_own_guess(hidden):
        return hidden + 0.01 * model.lm_head(hidden).mean(-1, keepdim=True)

    hook(model.model.layers[1], add_own_guess)


class DetachedNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True).detach() + 1e-6)


def own_norm_class(model):
    model.model.norm.__class__ = DetachedNorm


def scripted_activation(model):
    model.model.layers[0].mlp.act_fn = torch.jit.script(nn.Tanh())


def skip_a_layer(model):
    model.model.layers[2].forward = lambda hidden, **_: hidden


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        *(scale_frequencies, scale_frequencies_unseen, scale_tables, patch_positions, own_tables, new_rotary),
        *(change_config_only, new_activation, new_epsilon, new_head, more_tokens, own_loss_function),
        *(clear_hooks, skip_a_layer, edit_a_late_token, read_logits_early, own_norm_class),
    ],
)
def test_a_change_is_honoured(change, before):
    plain, model = dense_model().train(), dense_model().train()
    change(plain)
    if before:
        change(model)
    fuse_layers(convert(model, block_size=BLOCK))
    tile_mlp(model, 4)
    recompute_layers(model, keep_gib=1)
    if not before:
        step(model)
        change(model)
    assert_same_tensors(step(model, return_logits=change is own_loss_function), step(plain))


def test_a_subclass_keeps_its_own_loss():
    class WithZLoss(modeling_llama.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids, labels=labels, **kwargs)
            if self.training:
                output.loss = output.loss + 0.01 * output.logits.logsumexp(-1).square().mean()
            return output

    plain, model = dense_model().train(), dense_model().train()
    plain.__class__ = model.__class__ = WithZLoss
    assert_same_tensors(step(convert(model, block_size=BLOCK)), step(plain))


def test_a_padded_batch_keeps_its_shape_under_a_hook_and_its_positions_around_a_hole():
    mask = torch.ones_like(IDS)
    mask[0, 10:25] = 0

    def logits(model, noisy):
        torch.manual_seed(0)
        if noisy:
            model.model.embed_tokens.neftune_noise_alpha = 5.0
            model.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)
        return {"logits": model.train()(IDS, attention_mask=mask).logits[mask.bool()]}

    for noisy in (False, True):
        assert_same_tensors(
            logits(convert(dense_model(), block_size=BLOCK), noisy), logits(dense_model(), noisy)
        )


def test_compiled_and_scripted_modules_inside_a_layer():
    torch.compiler.reset()  # which may have given up on the modules' code in an earlier test
    plain, model = dense_model().train(), convert(dense_model(), block_size=BLOCK).train()
    fuse_layers(model)
    recompute_layers(model)
    for each in (plain, model):
        scripted_activation(each)
    layer = model.model.layers[1]
    layer.mlp, layer.input_layernorm = (
        torch.compile(module, backend="eager", fullgraph=True)
        for module in (layer.mlp, layer.input_layernorm)
    )
    assert layer not in conversion_of(model).find_user_code()
    with torch.compiler.set_stance("default"):
        found = {name.replace("._orig_mod", ""): x for name, x in step(model).items()}
    assert_same_tensors(found, step(plain))


def test_the_users_frequencies_outlast_a_cast():
    model, traces = dense_model(), []
    scale_frequencies(model)
    frequencies, far = model.model.rotary_emb.inv_freq.double(), torch.tensor([[1_000_000]])
    convert(model).bfloat16()(tokens(1, 1), position_ids=far, observer=traces.append)
    assert torch.equal(traces[0].call.rope.cos, (far[..., None] * frequencies).tile(2).cos().bfloat16())


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x))),
    ],
)
def test_a_later_patch_of_the_familys_code_is_honoured(owner, name, patch, monkeypatch):
    model = convert(dense_model(), block_size=BLOCK)
    fuse_layers(model)
    monkeypatch.setattr(owner, name, patch)
    assert_same_tensors(step(model), step(dense_model()))


@pytest.mark.parametrize(
    ("family", "overrides", "standard"),
    [
        *((family, {}, True) for family in ("llama", "qwen2", "qwen3", "mistral", "olmo2", "gemma3_text")),
        ("ministral3", {}, False),  # scales its queries, but only at far positions
        ("olmoe", {}, False),  # clamps them, if its config comes to say so
    ],
)
def test_our_attention_forward_runs_only_where_the_familys_does_no_more(family, overrides, standard):
    conversion = conversion_of(convert(family_model(family, **overrides)))
    assert {bool(fast_function_of(layer.self_attn)) for layer in conversion.layers} == {standard}


def with_own_attention(model):
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)


def with_new_attention(model):
    model.model.layers[1].self_attn = modeling_llama.LlamaAttention(model.config, 1)


def with_another_mask(model):
    def hide_the_start(_, args, kwargs):
        mask = (torch.arange(40) > 4).expand(2, -1)
        settings = {"config": model.config, "inputs_embeds": args[0], "attention_mask": mask}
        return args, kwargs | {
            "attention_mask": modeling_llama.create_causal_mask(**settings, **{CACHE: None})
        }

    model.model.layers[0].register_forward_pre_hook(hide_the_start, with_kwargs=True)


def with_own_function(model):
    AttentionInterface.register("mine", lambda *args, **kwargs: None)
    model.set_attn_implementation("mine")


CACHE = "cache" if "cache" in modeling_llama.LlamaModel.forward.__annotations__ else "past_key_values"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_own_attention, "no longer reaches MSA"),
        (with_new_attention, "would run dense"),
        (with_another_mask, "mask of the model's own making"),
        (lambda model: hook(model.lm_head, EDITS["bend"]), "lm_head has a hook"),
        (lambda model: wrap_forward(model.lm_head, EDITS["bend"]), "lm_head has a hook or a patched forward"),
        (lambda model: hook(model.model, lambda x: [model.lm_head(x), x][1]), "calls the head once more"),
        (with_own_function, "a function of your own"),
        (lambda model: setattr(model.model.layers[2].self_attn, "is_causal", False), "MSA is causal"),
        (lambda model: setattr(model, "loss_type", "ForMaskedLM"), "a loss of its own"),
        (lambda model: setattr(model.config, "logits_scaling", 2.0), "scale or cap was changed"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, message):
    model = sparse_model()
    tile_mlp(model, 2)
    step(model, return_logits=False)
    change(model)
    with pytest.raises((ValueError, RuntimeError), match=message):
        step(model, return_logits=False)


@pytest.mark.parametrize(
    "name", ["self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj", "input_layernorm", ""]
)
@pytest.mark.parametrize("way", [hook, pre_hook])
def test_a_write_that_torch_cannot_see_spoils_nothing_that_is_kept(name, way):
    model = sparse_model().train()
    way(model.model.layers[1].get_submodule(name), EDITS["unseen by torch"])
    recompute_layers(model)
    expected = step(model)
    recompute_layers(model, keep_gib=1, input_every=3)
    with pytest.warns(UserWarning, match="keeps no result"):
        assert_same_tensors(step(model), expected, tolerance=1e-6)


@pytest.mark.parametrize(
    "save_memory",
    [
        recompute_layers,
        functools.partial(recompute_layers, input_every=2),
        tile_mlp,
        lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
    ],
)
def test_the_backward_recomputes_what_the_forward_computed(save_memory):
    def interrupted(interrupt):
        model = sparse_model().train()
        use_fp8(model, "rowwise")
        save_memory(model)
        handle = model.model.layers[3].self_attn.v_proj.register_forward_hook(lambda _, __, x: 2 * x)
        loss = model(IDS, labels=IDS).loss
        if interrupt:
            model.eval()
            handle.remove()
        loss.backward()
        assert {module.training for module in model.modules()} == {not interrupt}
        return gradients(model)

    assert_same_tensors(interrupted(True), interrupted(False), tolerance=0)


def structure(model):
    """Each module's place, forward and other callable attributes, and its hooks."""
    return [
        (
            name,
            module,
            *filter(callable, vars(module).values()),
            *module._forward_hooks,
            *module._forward_pre_hooks,
        )
        for name, module in model.named_modules()
    ]


def test_no_call_changes_a_module(tmp_path):
    sparse_model().save_pretrained(tmp_path)
    model, seen = from_pretrained(tmp_path), []
    fuse_layers(model)
    tile_mlp(model, 2)
    recompute_layers(model, keep_gib=1)
    model.resize_token_embeddings(110, mean_resizing=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: seen.append(structure(model) == before))
    for training in (True, False, True):
        before = structure(model.train(training))
        step(model, return_logits=False)
        if not training:
            model.generate(IDS, max_new_tokens=2)
        seen.append(structure(model) == before)
    assert len(seen) > 100
    assert all(seen)


def test_two_threads_share_a_model(tmp_path):
    model, meeting = sparse_model(), threading.Barrier(2)
    batches = [{"input_ids": ids, "labels": ids} for ids in (IDS, tokens(1, 50, seed=1))]
    expected = [model(**batch).loss.item() for batch in batches]
    for module in (model.model.layers[1], model.lm_head):  # both are inside their calls at once
        module.register_forward_pre_hook(lambda *_: [meeting.wait(30), None][1])
    with ThreadPoolExecutor(2) as threads:
        for return_logits in ((False, False), (False, True)):
            losses = threads.map(
                lambda batch, x: model(**batch, return_logits=x).loss.item(), batches, return_logits
            )
            assert list(losses) == pytest.approx(expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights_and_keeps_its_kernels(duplicate):
    model = sparse_model().train()
    fuse_layers(model)
    tile_mlp(model, 2)
    recompute_layers(model, keep_gib=1)
    expected, other = step(model), duplicate(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert_same_tensors(step(other), expected, tolerance=0)
    assert all(fast_function_of(x) for x in other.model.layers[0].children())
