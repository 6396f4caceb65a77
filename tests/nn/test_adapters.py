"""peft's adapters on a converted model: what trains, what is saved, and what comes back."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from msa_dist import convert, from_pretrained, prepare_trainer
from msa_dist.nn import is_indexer_parameter, reconfigure
from tests.nn.models import BLOCK, M3, TOPK, dense_model, perturb, sparse_model, tiny_config, tokens
from tests.nn.sweep import unless_refused
from tests.trainer.jobs import tokenizer

# Adapters of `base`, by the version that wrote them. `dense` was trained on the unconverted base.
SAMPLES = Path(__file__).parent / "adapters"
SETTINGS = {"topk": TOPK, "block_size": BLOCK, "index_share": "FS"}
IDS = tokens(1, 70)


def lora(targets=("q_proj",), **options):
    return LoraConfig(target_modules=targets if isinstance(targets, str) else list(targets), **options)


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def trained(model, seed=3):
    perturb(torch.nn.ParameterList(trainable(model).values()), seed)
    return model.eval()


def logits(model):
    return model(input_ids=IDS).logits


def assert_comes_back(model, folder):
    model.save_pretrained(folder)
    assert torch.equal(logits(from_pretrained(folder)), logits(model))


def converted(base, **settings):
    return convert(AutoModelForCausalLM.from_pretrained(base), **SETTINGS | settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    dense_model("qwen3", num_hidden_layers=2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fresh(base):
    """Makes converted models. They are copies, which spares a probe for each."""
    model = converted(base)
    return lambda: copy.deepcopy(model)


@pytest.fixture(scope="module")
def saved(fresh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    model = trained(get_peft_model(fresh(), lora()))
    model.save_pretrained(folder)
    return folder, logits(model)


CONFIGS = {
    "q_proj": lora(task_type="CAUSAL_LM"),
    "default-targets": LoraConfig(),
    "all-linear": lora("all-linear"),
    "regex": lora(r".*\.[qk]_proj"),
    "indexer-named": lora(modules_to_save=["indexer"]),
    "norms-saved": lora(modules_to_save=["q_norm", "lm_head"]),
    "parameters": lora([], target_parameters=["q_proj.weight"]),
    "dora": lora(use_dora=True),
    "ia3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_indexers_train_in_full_and_come_back_with_the_adapter(kind, fresh, tmp_path):
    config, model = CONFIGS[kind], fresh()
    named = copy.copy(config.modules_to_save)
    own = [name for name, _ in model.named_parameters() if is_indexer_parameter(name)]
    model = get_peft_model(model, config)
    assert config.modules_to_save == named
    weights = {name: p for name, p in trainable(model).items() if is_indexer_parameter(name)}
    assert [name.partition(".indexer.modules_to_save.default.")[2] for name in weights] == [
        name.partition(".indexer.")[2] for name in own
    ]
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all(p.grad.any() for p in weights.values())
    assert all(p.grad is not None for p in trainable(model).values())
    assert_comes_back(trained(model), tmp_path)


def test_methods_that_cannot_hold_the_indexers_are_refused(fresh):
    for config in peft.TrainableTokensConfig(token_indices=[1]), peft.AdaptionPromptConfig(adapter_layers=1):
        with pytest.raises(ValueError, match="cannot train the indexers"):
            get_peft_model(fresh(), config)


def test_pissa_saved_as_plain_lora_keeps_the_indexers(fresh, tmp_path):
    model = get_peft_model(fresh(), lora(init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    expected = logits(trained(model))
    model.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    torch.testing.assert_close(logits(from_pretrained(tmp_path / "end")), expected, atol=1e-4, rtol=0)


def test_an_unconverted_model_is_left_alone(base, tmp_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["modules_to_save"] is None
    assert "msa_dist" not in config["auto_mapping"]


def test_config_changes_the_dtype_and_later_settings_come_back(tmp_path):
    dense_model("mistral", num_hidden_layers=2, sliding_window=8).save_pretrained(tmp_path / "base")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", sliding_window=None, rope_parameters=rope)
    model = get_peft_model(convert(model, index_dim=4, index_key_heads=1).bfloat16(), lora())
    reconfigure(model, **SETTINGS)
    assert_comes_back(trained(model), tmp_path / "adapter")

    rope["factor"] = 8.0
    loaded = from_pretrained(
        tmp_path / "adapter", is_trainable=True, dtype=torch.float32, rope_parameters=rope
    )
    assert (loaded.dtype, loaded.config.rope_parameters["factor"]) == (torch.float32, 8.0)
    assert trainable(loaded).keys() == trainable(model).keys()


def test_added_tokens_come_back(fresh, tmp_path):
    model = fresh()
    model.resize_token_embeddings(100)
    model = trained(get_peft_model(model, lora()))
    with pytest.warns(UserWarning, match="resized"):
        assert_comes_back(model, tmp_path / "whole")
    model.save_pretrained(tmp_path / "without", save_embedding_layers=False)
    with pytest.raises(ValueError, match="without the embeddings"):
        from_pretrained(tmp_path / "without")


def test_a_base_that_is_an_export_keeps_its_indexers_under_the_adapter(tmp_path):
    sparse_model().save_pretrained(tmp_path / "export")
    model = reconfigure(from_pretrained(tmp_path / "export"), topk=3, index_share="FS")
    without = logits(model)
    assert_comes_back(trained(get_peft_model(model, lora())), tmp_path / "adapter")
    loaded = from_pretrained(tmp_path / "adapter")
    with loaded.disable_adapter():
        assert torch.equal(logits(loaded), without)


@pytest.mark.parametrize("multimodal", [False, True])
def test_minimax_m3(multimodal, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"vision_config": vision, "text_config": tiny_config(M3).to_dict(), "projector_hidden_size": 32}
    whole = AutoConfig.for_model("minimax_m3_vl", **sizes)
    model = AutoModelForImageTextToText.from_config(whole) if multimodal else dense_model(M3)
    model.save_pretrained(tmp_path / "base")
    model = reconfigure(from_pretrained(tmp_path / "base"), topk=3, index_share="FS")
    model = trained(get_peft_model(model, lora()))
    assert all(("lora_" in name) != is_indexer_parameter(name) for name in trainable(model))
    assert sum(map(is_indexer_parameter, trainable(model))) == 2 * 4
    assert_comes_back(model, tmp_path / "adapter")


def test_a_model_with_no_indexer(base, tmp_path):
    model = trained(get_peft_model(converted(base, index_share="D"), lora()))
    assert all("lora_" in name for name in trainable(model))
    assert_comes_back(model, tmp_path)


def test_each_of_several_adapters_has_its_own_indexers(fresh, saved, tmp_path):
    model = PeftModel.from_pretrained(fresh(), saved[0])
    model.add_adapter("second", lora("all-linear"))
    model.set_adapter("second")
    assert sum(map(is_indexer_parameter, trainable(model))) == 4
    trained(model, seed=4).save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path, subfolder="second")), logits(model))
    assert torch.equal(logits(from_pretrained(tmp_path)), saved[1])

    for first, second in ("default", "second"), ("second", "default"):
        model.base_model.set_adapter([first, second])
        model.zero_grad()
        model(input_ids=IDS, labels=IDS).loss.backward()
        used = [
            name for name, p in model.named_parameters() if is_indexer_parameter(name) and p.grad is not None
        ]
        assert [name.split(".")[-3] for name in used] == [first] * 4


def test_transformers_own_adapter_methods(fresh, saved, tmp_path):
    model = fresh().bfloat16()
    model.add_adapter(lora())
    assert sum(map(is_indexer_parameter, trainable(model))) == 4
    assert_comes_back(trained(model), tmp_path)
    model = fresh()
    if unless_refused(lambda: model.load_adapter(str(saved[0])), "did not load the adapter's indexers"):
        assert torch.equal(logits(model), saved[1])
    else:
        assert not transformers.__version__.startswith("5.27")


def test_merging_gives_an_export(saved, tmp_path):
    from_pretrained(saved[0]).merge_and_unload().save_pretrained(tmp_path)
    torch.testing.assert_close(logits(from_pretrained(tmp_path)), saved[1], atol=1e-4, rtol=0)


def test_a_copy_saves_its_own_settings(saved, tmp_path):
    model = from_pretrained(saved[0])
    assert_comes_back(reconfigure(copy.deepcopy(model), topk=3), tmp_path / "copy")
    assert_comes_back(model, tmp_path / "original")


@pytest.mark.slow
def test_a_model_that_another_process_unpickles(fresh, tmp_path):
    torch.save(fresh(), tmp_path / "model.pt")
    program = f"""
import peft, torch
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
print(peft.get_peft_model(model, peft.LoraConfig()).peft_config["default"].modules_to_save)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1:] == ["['indexer']"], result.stderr


LOADS = {
    "from_pretrained": PeftModel.from_pretrained,
    "another-adapter": lambda model, folder: get_peft_model(model, lora()).load_adapter(folder, "other"),
    "into-an-adapter": lambda model, folder: get_peft_model(model, lora()).load_adapter(folder, "default"),
    "transformers": lambda model, folder: model.load_adapter(folder),
}


@pytest.mark.parametrize("way", LOADS)
def test_a_model_with_other_settings_is_refused(way, fresh, saved):
    with pytest.raises(ValueError, match=r"saved with topk=2, but the model has topk=3.*from_pretrained"):
        LOADS[way](reconfigure(fresh(), topk=3), str(saved[0]))


def test_the_cure_works_on_the_refused_model(fresh, saved):
    model = reconfigure(fresh(), index_share="FF", index_loss_weight=0.5)
    with pytest.raises(ValueError, match="saved with index_share='FS', but the model has index_share='FF':"):
        PeftModel.from_pretrained(model, saved[0])
    model = PeftModel.from_pretrained(reconfigure(model, index_share="FS"), saved[0])
    assert torch.equal(logits(model), saved[1])


def test_trl_trains_saves_and_resumes(fresh, tmp_path):
    def train(folder, model, resume=None):
        arguments = trl.SFTConfig(
            tmp_path / folder, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, bf16=False,
            per_device_train_batch_size=1, report_to=[],
        )  # fmt: skip
        records = Dataset.from_dict({"input_ids": tokens(2, 70).tolist()})
        trainer = trl.SFTTrainer(model, arguments, None, records, None, tokenizer(), peft_config=lora())
        prepare_trainer(trainer)
        before = copy.deepcopy(trainable(trainer.model))
        trainer.train(resume)
        assert sum(map(is_indexer_parameter, before)) == 4
        assert not any(torch.equal(p, before[name]) for name, p in trainable(trainer.model).items())
        return logits(from_pretrained(tmp_path / folder / "checkpoint-2")), trainer.model.eval()

    loaded, model = train("whole", fresh())
    assert torch.equal(loaded, logits(model))
    first = str(tmp_path / "whole" / "checkpoint-1")
    assert torch.equal(train("resumed", fresh(), first)[0], loaded)
    with pytest.raises(ValueError, match="saved with block_size=16"):
        train("refused", reconfigure(fresh(), block_size=32), first)


@pytest.fixture
def samples(monkeypatch):
    """The stored adapters name their base by a relative path."""
    monkeypatch.chdir(SAMPLES)


def assert_as_stored(model, sample):
    with safe_open(SAMPLES / sample / "expected.safetensors", "pt") as file:
        assert sorted(trainable(model)) == sorted(file.metadata()["trainable"].split())
        last = model(input_ids=file.get_tensor("input_ids")).logits[0, -4:]
        torch.testing.assert_close(last, file.get_tensor("logits"))


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")  # the dense one has none for the indexers
@pytest.mark.parametrize("sample", ["0.1", "0.1-indexers", "dense", "0.2"])
def test_stored_adapters_load_as_they_did_and_gain_the_settings(sample, samples, tmp_path):
    model = PeftModel.from_pretrained(converted("base"), sample, is_trainable=True)
    assert_as_stored(model, sample)
    model.save_pretrained(tmp_path)
    assert_as_stored(from_pretrained(tmp_path, is_trainable=True), sample)


def test_the_stored_adapter_with_settings_loads_alone(samples):
    assert_as_stored(from_pretrained("0.2", is_trainable=True), "0.2")


def edited(sample, folder, **changes):
    file = shutil.copytree(SAMPLES / sample, folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def test_an_adapter_without_settings_needs_a_base_that_has_them(samples, tmp_path):
    with pytest.raises(ValueError, match=r"stores no MSA settings.*msa_dist\.convert"):
        from_pretrained("0.1")
    converted("base").save_pretrained(tmp_path / "export")
    folder = edited("0.1", tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "export"))
    assert_as_stored(from_pretrained(folder, is_trainable=True), "0.1")


def test_an_adapter_inside_the_indexers_does_not_mix_with_whole_ones(samples):
    model = get_peft_model(converted("base"), lora())
    with pytest.raises(ValueError, match=r"holds no indexers.*is_trainable=True"):
        model.load_adapter("0.1", "default")
    with pytest.raises(ValueError, match="'old' adapts their projections"):
        model.load_adapter("0.1", "old")
    model = PeftModel.from_pretrained(converted("base"), "0.1", is_trainable=True)
    with pytest.raises(ValueError, match="'default' adapts their projections"):
        model.add_adapter("new", lora())
    assert_as_stored(model, "0.1")
    model.add_weighted_adapter(["default"], [1.0], "weighted")
    assert model.peft_config["weighted"].modules_to_save is None


def test_adapter_folders_that_cannot_be_loaded(samples, tmp_path):
    with pytest.raises(ValueError, match="names no base"):
        from_pretrained(edited("0.2", tmp_path / "nameless", base_model_name_or_path=None))
    with pytest.raises(OSError, match="If it has moved"):
        from_pretrained(edited("0.2", tmp_path / "moved", base_model_name_or_path=str(tmp_path / "gone")))
    with pytest.raises(ValueError, match="may be pickles"):
        from_pretrained(edited("0.2", tmp_path / "xlora", peft_type="XLORA"))
    with pytest.raises(RuntimeError, match="missing adapter keys"):
        from_pretrained(edited("0.2", tmp_path / "partial", target_modules=["q_proj", "v_proj", "o_proj"]))
    from_pretrained("0.2").save_pretrained(tmp_path / "pickle", safe_serialization=False)
    with pytest.raises(ValueError, match="no pickle is loaded"):
        from_pretrained(tmp_path / "pickle")
