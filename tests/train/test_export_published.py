"""`--published` gives MiniMax-M3 back as its servers read it, and adapters on routed experts are merged."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import msa_dist
from msa_dist.checkpoints import export
from msa_dist.checkpoints.checkpoint import complete_checkpoints, newest_checkpoint
from msa_dist.cli import main
from tests.memory import peak_bytes
from tests.nn.families import family_config
from tests.ranks import run_ranks
from tests.train.runs import SPARSITY, options, run_each
from tests.train.test_export import M3, TOKENS, exported

pytestmark = pytest.mark.slow

# As the published config spells them.
SPELLINGS = {
    "hidden_act": "swigluoai",
    "rope_theta": 5000000,
    "partial_rotary_factor": 0.5,
    "moe_layer_freq": [0, 1, 1],
    "sparse_attention_config": {
        **{"use_sparse_attention": True, "sparse_num_index_heads": 2, "sparse_index_dim": 16},
        **{"sparse_topk_blocks": 2, "sparse_block_size": 16, "sparse_local_block": 1},
        **{"sparse_attention_freq": [0, 1, 1], "sparse_disable_index_value": [0, 1, 1]},
    },
}
TEXT = {key: x for key, x in M3.items() if not key.startswith(("index_", "layer_types", "model_type"))}
VISION = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG = {
    "model_type": "minimax_m3_vl",
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "torch_dtype": "bfloat16",
    "text_config": TEXT | SPELLINGS | {"num_hidden_layers": 3, "initializer_range": 0.2},
    "vision_config": VISION | {"patch_size": 2},
    "projector_hidden_size": 16,
    "image_token_index": 259,
    "video_token_index": 260,
}
CODE = {"auto_map": {"AutoConfig": "own.Config"}}
MTP = "language_model.model.mtp.layers.0.eh_proj.weight"
ROUTER = "language_model.model.layers.1.block_sparse_moe.gate.weight"
OWN_SPARSITY = {f"model.{key}": None for key in SPARSITY} | {"train.batch_size": 1, "train.steps": 2}


def tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: x for file in files for key, x in safetensors.torch.load_file(file).items()}


def kinds(folder):
    return {key: (x.dtype, x.shape) for key, x in tensors(folder).items()}


def write_base(folder):
    """transformers names the tensors. Routers are in float32, and all else in bf16."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    weights = {MTP: torch.randn(4, 4).bfloat16()}
    for key, x in tensors(folder).items():
        if (
            ".layers.0." in key and "shared" not in key
        ):  # transformers 5.17 gives dense MLPs the experts' name
            key = key.replace("block_sparse_moe", "mlp")
        is_router = key.endswith((".gate.weight", "correction_bias"))
        weights[key] = torch.randn_like(x) / 4 if is_router else x.bfloat16()
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | CODE))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    (folder / "processor_config.json").write_text(json.dumps({"video_processor": {"fps": 1} | CODE}))
    (folder / "own.py").write_text("raise SystemError")


def train_all(inputs, folder):
    common = OWN_SPARSITY | {"model.path": folder / "base", "model.dtype": "bfloat16"}
    full = {"model.topk": 3, "model.index_share": "FFS", "model.rope": {"rope_type": "yarn", "factor": 2.0}}
    lora = {"model.lora.rank": 2, "model.lora.targets": ["q_proj", "gate_up_proj"]}
    run_each([options(inputs, folder / name, common | x) for name, x in (("full", full), ("lora", lora))])
    export.export(folder / "full", folder / "published", as_published=True)
    still = {"model.path": folder / "published", "train.lr": 0, "train.indexer_lr": 0, "train.steps": 1}
    run_each([options(inputs, folder / "again", common | still | {"parallel.zero_stage": 3})])


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("m3")
    write_base(folder / "base")
    run_ranks(1, train_all, inputs, folder)
    return folder


def plainly_loaded(folder, **options):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
    )
    assert not report["missing_keys"] | report["unexpected_keys"]
    return model


def test_it_has_the_bases_names_dtypes_and_frozen_bits(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    main(["export", str(runs / "lora"), str(tmp_path), "--published"])
    assert kinds(tmp_path) == kinds(runs / "base")
    before, after = tensors(runs / "base"), tensors(tmp_path)
    for key in before:
        adapted = key.endswith((".q_proj.weight", ".gate_proj.weight", ".up_proj.weight"))
        trains = key.startswith("language_model.") and (adapted or ".index_" in key)
        assert torch.equal(before[key], after[key]) != trains, key

    config = json.loads((tmp_path / "config.json").read_text())
    assert config["text_config"].items() >= CONFIG["text_config"].items()
    assert config.items() >= (CONFIG | {"text_config": config["text_config"]}).items()
    assert "auto_map" not in config
    assert (tmp_path / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    assert json.loads((tmp_path / "processor_config.json").read_text()) == {"video_processor": {"fps": 1}}
    assert not list(tmp_path.glob("*.py"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("a")["input_ids"] == [100, 1]

    image = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    seen = [plainly_loaded(x).model.get_image_features(**image) for x in (tmp_path, runs / "base")]
    torch.testing.assert_close(*(x.pooler_output for x in seen), rtol=0, atol=0)


def test_it_is_the_trained_model_with_the_runs_settings(runs, tmp_path, caplog):
    text = exported(runs / "full", tmp_path / "text", "--dtype=float32")
    assert "text model alone" in caplog.text
    whole = exported(runs / "full", tmp_path / "whole", "--dtype=float32", "--published")
    assert whole.model.language_model.msa == text.model.msa
    assert (text.model.msa.pattern, text.model.msa.topk) == ("FFS", 3)
    torch.testing.assert_close(whole(input_ids=TOKENS).logits, text(TOKENS).logits, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="sparse attention"):
        plainly_loaded(tmp_path / "whole")(input_ids=TOKENS)
    # On request, both run the S layer dense.
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text", attn_implementation="sdpa")
    plain_whole = plainly_loaded(tmp_path / "whole", attn_implementation="sdpa")
    assert torch.equal(plain_whole(input_ids=TOKENS).logits, plain(TOKENS).logits)

    written = json.loads((tmp_path / "whole/config.json").read_text())["text_config"]
    assert written["sparse_attention_config"] == SPELLINGS["sparse_attention_config"] | {
        "sparse_topk_blocks": 3,
        **{"sparse_attention_freq": [1, 1, 0], "sparse_disable_index_value": [1, 1, 0]},
    }
    assert written["rope_scaling"]["factor"] == 2
    assert "layer_types" not in written

    master = newest_checkpoint(runs / "full").read("weights", "model.layers.1.mlp.gate.weight")
    assert not torch.equal(master, master.bfloat16().float())
    assert torch.equal(tensors(runs / "published")[ROUTER], master)


def test_plain_transformers_gives_our_logits(runs, tmp_path):
    ours = exported(runs / "lora", tmp_path, "--dtype=float32", "--published")(input_ids=TOKENS).logits
    torch.testing.assert_close(plainly_loaded(tmp_path)(input_ids=TOKENS).logits, ours, rtol=1e-4, atol=1e-4)


def test_a_run_starts_from_it(runs, tmp_path):
    main(["export", str(runs / "again"), str(tmp_path), "--published"])
    torch.testing.assert_close(tensors(tmp_path), tensors(runs / "published"), rtol=0, atol=0)
    first, second = (json.loads((x / "config.json").read_text()) for x in (runs / "published", tmp_path))
    assert first == second


def test_a_base_that_has_moved_or_changed(runs, tmp_path, caplog):
    def export_to(name, *more):
        main(["export", str(runs / "lora"), str(tmp_path / name), *more])
        return tensors(tmp_path / name)

    expected, base = export_to("expected", "--published"), runs / "base"
    moved = Path(shutil.move(base, tmp_path / "moved"))
    try:
        with pytest.raises(SystemExit, match=r"no such folder.*--base"):
            export_to("none", "--published")
        torch.testing.assert_close(export_to("found", f"--base={moved}"), expected, rtol=0, atol=0)
        assert "did not begin" not in caplog.text
        assert export_to("text")
        with pytest.raises(SystemExit, match="--dense is not for MiniMax-M3"):
            export_to("none", "--dense")
        with pytest.raises(SystemExit, match="no vision tower"):
            export_to("none", f"--base={tmp_path / 'text'}")

        shutil.copytree(moved, base)
        other = {key: x + 1 for key, x in tensors(base).items()}
        safetensors.torch.save_file(other, base / "model.safetensors")
        with pytest.raises(SystemExit, match=r"have changed.*--base"):
            export_to("none", "--published")
        taken = export_to("taken", f"--base={base}")
        assert "did not begin" in caplog.text
        assert torch.equal(taken[MTP], other[MTP])
        assert torch.equal(taken[ROUTER], expected[ROUTER])
        assert not (tmp_path / "none").exists()
    finally:
        shutil.rmtree(base, ignore_errors=True)
        shutil.move(moved, base)


def test_a_text_models_run_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no vision tower"):
        main(["export", str(Path(__file__).with_name("stored") / "v2/run"), str(tmp_path), "--published"])


def with_adapted_experts(runs, folder, config):
    """Writes a checkpoint in format 1, which has no checksums. Returns the model that it stands for."""
    model = msa_dist.convert(transformers.AutoModelForCausalLM.from_config(config))
    weights = {name: x.clone() for name, x in model.state_dict().items()}
    for name, x in model.state_dict().items():
        module, _, leaf = name.rpartition(".")
        if module.endswith(".experts"):
            down, up = torch.randn(len(x), 2, x.shape[2]), torch.randn(*x.shape[:2], 2)
            weights |= {f"{module}.lora_A_{leaf}": down, f"{module}.lora_B_{leaf}": up}
            x += 3 * up @ down
    shutil.copytree(complete_checkpoints(Path(__file__).with_name("stored") / "v1/run")[0], folder)
    state = json.loads((folder / "state.json").read_text())
    state["recipe"]["model"] |= {"lora": {"rank": 2, "alpha": 6}, "path": str(runs / "base")}
    (folder / "state.json").write_text(json.dumps(state))
    model.config.to_json_file(folder / "config.json")
    stored = {f"weights/{name}": x for name, x in weights.items()}
    safetensors.torch.save_file(stored, folder / "rank-00000-000.safetensors")
    return model


@pytest.mark.parametrize("form", ["qwen3_moe", "text", "published"])
def test_adapters_on_experts_are_merged_in_little_memory(runs, tmp_path, form):
    if form == "qwen3_moe":
        config = family_config(form, num_experts=16, moe_intermediate_size=128, tie_word_embeddings=False)
    else:
        config = transformers.AutoConfig.for_model(**M3 | {"num_local_experts": 16, "intermediate_size": 512})
    model = with_adapted_experts(runs, tmp_path / "run", config)
    asked = {"dtype": "float32", "as_published": form == "published"}
    peak = peak_bytes(lambda: export.export(tmp_path / "run", tmp_path / "export", **asked))
    layer = sum(x.nbytes for x in model.model.layers[-1].mlp.experts.parameters())
    assert peak < layer * {"qwen3_moe": 2.1, "text": 1.1, "published": 0.25}[form]
    found = msa_dist.from_pretrained(tmp_path / "export").get_decoder()
    torch.testing.assert_close(found.state_dict(), model.model.state_dict())


def test_an_adapter_that_fits_no_weight_is_refused(runs, tmp_path):
    with_adapted_experts(runs, tmp_path / "run", transformers.AutoConfig.for_model(**M3))
    file = tmp_path / "run/rank-00000-000.safetensors"
    stored = {
        key: x.clone() for key, x in safetensors.torch.load_file(file).items() if "lora_A_down" not in key
    }
    safetensors.torch.save_file(stored, file)
    with pytest.raises(SystemExit, match="lora_B_down_proj, which the model of its config lacks"):
        main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
