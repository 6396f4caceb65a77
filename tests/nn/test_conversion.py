import copy
import inspect
import json
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers import AutoModelForSequenceClassification as Classifier

import msa_dist.nn
from msa_dist import convert, from_pretrained
from msa_dist.models.load.pretrained import check_config
from msa_dist.nn import is_indexer_parameter, reconfigure
from msa_dist.nn.config import expand_pattern
from msa_dist.reference import reference_select
from tests.nn.models import BLOCK, LONGROPE, M3, dense_model, gradients, sparse_model, tiny_config, tokens

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}, {"index_dim": 4}),
        ("llama", {"rope_parameters": YARN}, {"index_dim": 12, "index_share": "FS"}),
        ("mistral", {}, {"index_heads": 4, "index_key_heads": 4}),
        ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}, {}),
        ("qwen3", {"head_dim": 16}, {"index_key_heads": 1, "index_dim": 6}),
    ],
)
def test_a_covering_topk_gives_the_original_logits(model_type, overrides, settings):
    original, ids = dense_model(model_type, **overrides), tokens(2, 60)
    model = convert(copy.deepcopy(original), topk=4, block_size=BLOCK, **settings)
    output = model(ids, labels=ids)
    torch.testing.assert_close(output.logits, original(ids).logits, atol=1e-4, rtol=0)
    output.loss.backward()
    assert all(grad.any() for grad in gradients(model).values())
    assert {name for name in model.state_dict() if not is_indexer_parameter(name)} == set(
        original.state_dict()
    )


@torch.no_grad()
def test_longrope_changes_its_frequencies_with_the_length_as_in_the_original():
    original = dense_model(rope_parameters={"rope_theta": 1e4, **LONGROPE}, max_position_embeddings=128)
    model = convert(copy.deepcopy(original), topk=4, block_size=BLOCK)
    for ids in (tokens(1, length) for length in (20, 60, 20, 60, 60)):
        torch.testing.assert_close(model(ids).logits, original(ids).logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_smollm2_keeps_its_logits_and_selects_well_at_once():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(inspect.getsource(textwrap), return_tensors="pt").input_ids[
        :, :256
    ]
    expected = model(ids).logits
    convert(model, topk=16, block_size=16)
    recalls = []

    def score_recall(trace):
        """The attention mass in the indexer's four best blocks, against that in the attention's own four."""
        scores = torch.einsum("ihd,jhd->ihj", trace.q, trace.k.repeat_interleave(3, dim=1)) / 8
        future = torch.ones(256, 256).triu(1).bool()[:, None]
        mass = scores.masked_fill(future, -torch.inf).softmax(-1).view(256, 3, 3, 16, 16).sum((2, 4))
        chosen = reference_select(trace.index_q, trace.index_k, topk=4, block_size=16).long()
        recalls.append(mass[128:].gather(-1, chosen[128:]).sum() / mass[128:].topk(4).values.sum())

    logits = model(ids, observer=score_recall, index_loss=False).logits
    assert (logits - expected).abs().max() <= 1e-4 * expected.abs().max()
    assert torch.stack(recalls).mean() > 0.9


def test_an_indexer_with_a_head_for_each_query_head_starts_as_the_attention():
    model = convert(dense_model("qwen3"), block_size=BLOCK, index_heads=4)
    assert model(tokens(1, 50), dense=True).kl.abs() < 1e-5


@pytest.mark.parametrize(
    ("model_type", "fast", "key_heads", "index_dim"),
    [("llama", [0, 1, 4, 5], 1, 20), ("qwen3", [0, 1, 4, 5], 2, 16), ("glm4", [0, 1, 2, 3], 1, 24)],
)
@torch.no_grad()
def test_a_wide_shared_index_key_keeps_the_slow_channels_of_each_kv_head(
    model_type, fast, key_heads, index_dim
):
    """Where only channels that hardly turn count, the scores are attention's, but for the norms' factors."""
    model = dense_model(model_type, num_attention_heads=8, num_key_value_heads=4, rope_theta=1e30)
    for weight in model.model.layers[0].self_attn.q_proj.parameters():
        weight.unflatten(0, (8, 8))[:, fast] = 0
    convert(model, block_size=BLOCK, index_heads=8, index_key_heads=key_heads, index_dim=index_dim)
    traces = []
    model(tokens(1, 40), observer=traces.append)
    theirs, ours = (
        torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(8 // k.shape[1], dim=1))
        for q, k in ((traces[0].q, traces[0].k), (traces[0].index_q, traces[0].index_k))
    )
    ratio = ours / theirs
    of_keys = (ratio / ratio[:, :, :1]).median(1, keepdim=True).values
    of_queries = (ratio / of_keys).median(2, keepdim=True).values
    assert (of_queries > 0).all()
    assert (of_keys > 0).all()
    torch.testing.assert_close(ours, theirs * of_queries * of_keys, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"index_local_blocks": 2, "index_topk_blocks": 3}, {"head_dim": 16, "index_head_dim": 4}],
    ids=["as released", "two local blocks", "index narrower than the RoPE"],
)
def test_m3_gives_the_logits_and_selections_of_transformers(overrides):
    original, ids = dense_model(M3, **overrides), tokens(1, 100)
    model = convert(copy.deepcopy(original))
    assert model.state_dict().keys() == original.state_dict().keys()
    theirs, traces = [], []
    for layer in original.model.layers[1:]:
        layer.self_attn.indexer.register_forward_hook(
            lambda _, __, blocks: theirs.append(blocks[0] if isinstance(blocks, tuple) else blocks)
        )
    output = model(ids, labels=ids, observer=traces.append)
    torch.testing.assert_close(output.logits, original(ids, use_cache=False).logits, atol=1e-4, rtol=0)
    assert traces[0].selection is None
    for trace, blocks in zip(traces[1:], theirs, strict=True):
        assert torch.equal(
            trace.selection.indices.sort().values, blocks[0].transpose(0, 1).sort().values.int()
        )
    output.kl.backward()
    moved = {name for name, grad in gradients(model).items() if grad.any()}
    assert moved == set(filter(is_indexer_parameter, model.state_dict()))


@pytest.mark.parametrize("index_share", [None, "FFFF"], ids=["own indexers", "one added"])
def test_an_m3_export_loads_in_plain_transformers(index_share, tmp_path):
    model, ids = reconfigure(sparse_model(M3, index_share=index_share), topk=3), tokens(1, 100)
    model.save_pretrained(tmp_path)
    plain, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] | report["unexpected_keys"]
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_plain_transformers_runs_a_saved_model_dense_only_on_request(tmp_path):
    model, ids = sparse_model(), tokens(1, 100)
    model.save_pretrained(tmp_path / "once")
    from_pretrained(tmp_path / "once").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"has sparse attention.*msa_dist\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)(ids)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sdpa")
    torch.testing.assert_close(plain(ids).logits, model(ids, dense=True).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "alike", "unlike"), [("llama", "D", "DFFF"), (M3, "DFFF", "DFSS")])
def test_only_what_transformers_would_run_otherwise_is_refused(model_type, alike, unlike, tmp_path):
    model, ids = convert(dense_model(model_type), topk=2, block_size=16, index_share=unlike), tokens(1, 100)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="sparse attention"):
        AutoModelForCausalLM.from_pretrained(tmp_path)(ids)
    reconfigure(model, index_share=alike).save_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "pattern"), [("llama", "DFS"), ("qwen2", "F"), ("qwen3", 2), (M3, "FS")]
)
def test_a_saved_model_loads_with_equal_logits(model_type, pattern, tmp_path):
    model, ids = sparse_model(model_type, index_share=pattern, index_loss_weight=0.5), tokens(1, 100)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    loaded = from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert loaded.model.msa == model.model.msa
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert torch.equal(copy.deepcopy(loaded)(ids).logits, model(ids).logits)
    assert from_pretrained(tmp_path, dtype=torch.bfloat16)(ids).logits.dtype == torch.bfloat16
    rebuilt = convert(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)))
    assert rebuilt.state_dict().keys() == model.state_dict().keys()


def test_the_text_model_of_a_multimodal_m3_checkpoint_loads(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"vision_config": vision, "text_config": tiny_config(M3).to_dict(), "projector_hidden_size": 32}
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model("minimax_m3_vl", **sizes))
    whole.save_pretrained(tmp_path / "whole")
    model, ids = from_pretrained(tmp_path / "whole"), tokens(1, 70)
    torch.testing.assert_close(model(ids).logits, whole(input_ids=ids).logits, atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "text")
    assert torch.equal(from_pretrained(tmp_path / "text")(ids).logits, model(ids).logits)


def test_a_backbone_alone_converts_and_loads(tmp_path):
    model, ids = convert(AutoModel.from_config(tiny_config()), topk=2, block_size=BLOCK), tokens(1, 70)
    model.save_pretrained(tmp_path)
    output, loaded = model(ids), from_pretrained(tmp_path)(ids)
    assert torch.equal(output.last_hidden_state, loaded.last_hidden_state)
    assert output.kl == loaded.kl > 0


def test_folders_that_cannot_be_loaded(tmp_path):
    dense_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dense model"):
        from_pretrained(tmp_path)

    model = sparse_model()
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 16 .*indexer"):
        from_pretrained(tmp_path)

    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        from_pretrained(tmp_path)

    stored = json.loads((tmp_path / "config.json").read_text())
    stored["msa"]["format_version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="upgrade"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("gemma2", {"layer_types": ["sliding_attention"] * 4}, "only sliding window.*soft-capping"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        (M3, {"index_local_blocks": 0}, "local_blocks"),
    ],
)
def test_unsupported_models_are_refused_by_name(model_type, overrides, message):
    with pytest.raises(ValueError, match=message):
        convert(dense_model(model_type, **overrides))


def test_other_heads_and_latent_attention_are_refused():
    with pytest.raises(ValueError, match="LlamaForSequenceClassification"):
        convert(Classifier.from_config(tiny_config()))
    with pytest.raises(ValueError, match="MLA"):
        check_config(AutoConfig.for_model("deepseek_v3"))


@pytest.mark.parametrize(
    "setting",
    [
        {"topk": 0},
        {"topk": 65},
        {"block_size": 48},
        {"index_heads": 3},
        {"index_key_heads": 4},
        {"index_dim": 7},
        {"index_loss_weight": -1.0},
        {"backend": "fast"},
        *({"index_share": value} for value in ("SF", "DS", "FX", "", "FSSSS", 0, 1.5, ["F", "S"])),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_and_leaves_the_model_alone(setting):
    model = dense_model()
    before = repr(model)
    with pytest.raises(ValueError, match=next(iter(setting))):
        convert(model, **setting)
    assert repr(model) == before
    assert not hasattr(model.config, "msa")


def test_settings_cannot_contradict_the_checkpoint():
    with pytest.raises(ValueError, match="topk is 5, but the checkpoint has 2"):
        convert(dense_model(M3), topk=5)
    model = sparse_model(index_share="DFS")
    weights = copy.deepcopy(model.state_dict())
    convert(model, index_share="DFS", topk=2)
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())
    with pytest.raises(ValueError, match="index_share"):
        convert(model, index_share="F")


def test_models_built_from_one_config_stay_apart():
    config = tiny_config()
    first, second = (convert(AutoModelForCausalLM.from_config(config), topk=topk) for topk in (2, 3))
    assert (first.config.msa["topk"], second.config.msa["topk"], hasattr(config, "msa")) == (2, 3, False)


def test_patterns():
    assert expand_pattern("FSS", 7) == expand_pattern(3, 7) == "FSSFSSF"
    assert expand_pattern(["dense", "F", "shared"], 3) == "DFS"
    assert convert(dense_model(M3), index_share="FS").model.msa.pattern == "DFSF"


def test_the_attention_module_needs_torch_alone():
    code = "import sys; from msa_dist import MSAttention, convert; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_type_stub_has_every_public_name():
    """A type checker takes a name from a module that does not exist for `Any`, without a word."""
    stub = runpy.run_path(str(Path(msa_dist.nn.__file__).with_suffix(".pyi")))
    assert all(stub[name] is getattr(msa_dist.nn, name) for name in msa_dist.nn.__all__)
