"""All that decides the tokens, the logits or where generation stops comes back from an export."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import msa_dist
from msa_dist.checkpoints import export
from msa_dist.checkpoints.checkpoint import complete_checkpoints
from msa_dist.checkpoints.description import describe
from msa_dist.cli import main
from msa_dist.engines.model import build_model
from msa_dist.errors import UserError
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import load_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.families import family_config, family_model
from tests.ranks import run_ranks
from tests.train.runs import ARCHITECTURE, SPARSITY, options, run_each
from tests.train.test_export import M3, TOKENS, exported
from tests.train.vocabularies import SIZE, TOKENIZERS, trained_tokenizer

TEXT = "def fox(den):\n    return 12345 * den  # naïve " * 3
FAMILIES = [
    "llama",
    "qwen2",
    "qwen3",
    "phi3",
    "granite",
    "olmo2",
    "mixtral",
    "qwen3_moe",
    "gpt_neox",
    "gemma",
]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = [None, {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}, LLAMA3]
# ZeRO-3's own linear layer rounds before it adds the bias, and so has other bits in bf16.
PLAIN_ZERO = {"stage3_param_persistence_threshold": 0, "memory_efficient_linear": False}


def draw(seed, folder):
    """A recipe, and the changes of a second one that trains on from its export."""
    rng = random.Random(seed)
    family, tying = FAMILIES[seed % len(FAMILIES)], rng.choice(["tied", "untied", "own head"])
    kind, rope = rng.choice(["bytes", *TOKENIZERS]), None if family == "phi3" else rng.choice(ROPES)
    sizes = {"vocab_size": SIZE, "tie_word_embeddings": tying == "tied"}
    base, changes = folder / "base", {}
    if rng.random() < 0.25:
        family_config(family, **sizes).save_pretrained(base)
        changes["model.path"] = base / "config.json"
    else:
        model = family_model(family, **sizes)
        model.config.tie_word_embeddings = tying != "untied"
        model.generation_config.eos_token_id = [3, 40]
        model.save_pretrained(base)
        changes["model.path"] = base
    if kind != "bytes":
        trained_tokenizer(kind).save_pretrained(folder / "tokenizer")
    (folder / "text.txt").write_text(TEXT)
    lora = rng.choice([0, 2])
    changes |= {
        "model.tokenizer": "bytes" if kind == "bytes" else folder / "tokenizer",
        "model.rope": rope,
        "model.dtype": rng.choice(["float32", "bfloat16"]),
        "model.lora.rank": lora,
        "model.lora.targets": ["dense" if family == "gpt_neox" else "o_proj"],
        "model.index_share": "FS",
        "model.index_heads": None,
        "parallel.zero_stage": rng.choice([0, 1, 2, 3]),
        "parallel.deepspeed": {"zero_optimization": PLAIN_ZERO},
        "data.path": folder / "text.txt",
        **{"train.batch_size": 1, "train.lr": 0.003, "train.indexer_lr": 0.003, "train.steps": 2},
    }
    further = {"model.path": folder / "export0", "model.tokenizer": None, "model.lora.rank": 2 - lora}
    return changes, further | {"model.rope": rope and {"factor": 2 * rope["factor"]}}


def what_the_run_has(arguments):
    trainer = Trainer(parse_recipe(arguments))
    trainer.run()
    ids = torch.from_numpy(trainer.stream.corpus.read(0, 0, int(trainer.stream.corpus.lengths[0]))[0])
    with torch.no_grad():  # dense, since merged adapters may round a near tie between blocks the other way
        output = trainer.engine.deepspeed(ids[None], dense=True, use_cache=False)
    return {"ids": ids, "logits": output.logits, "kl": output.kl}


def train_and_export_twice(inputs, drawn):
    results = []
    for folder, (changes, further) in drawn.items():
        # The second run is broken in two, so that a resume has to keep it all too.
        for number, launches in enumerate(
            [[changes], [changes | further | {"train.steps": n} for n in (1, 2)]]
        ):
            found = [what_the_run_has(options(inputs, folder / f"run{number}", x)) for x in launches]
            if dist.get_rank() == 0:
                export.export(folder / f"run{number}", folder / f"export{number}")
            dist.barrier()
            results.append(found[-1])
    return results


@pytest.mark.parametrize(
    "seeds",
    [range(1, 3), pytest.param(range(3, 13), marks=[pytest.mark.slow, pytest.mark.long])],
    ids=["2 draws", "10 draws"],
)
def test_an_export_is_the_trained_model(inputs, tmp_path, seeds):
    drawn = {tmp_path / str(seed): draw(seed, tmp_path / str(seed)) for seed in seeds}
    results = iter(run_ranks(2, train_and_export_twice, inputs, drawn, timeout=850)[0])
    for folder, (changes, further) in drawn.items():
        reaches = []
        for number, settings in enumerate((changes, changes | further)):
            run, path, what = next(results), folder / f"export{number}", f"{folder.name}/{number}: {settings}"
            model, tokenizer = (
                msa_dist.from_pretrained(path),
                transformers.AutoTokenizer.from_pretrained(path),
            )
            ids = tokenizer(TEXT)["input_ids"]
            assert (
                ids + [tokenizer.eos_token_id] * (ids[-1] != tokenizer.eos_token_id) == run["ids"].tolist()
            ), what
            assert (tokenizer.chat_template is None) == (changes["model.tokenizer"] == "bytes"), what

            ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
            knows_turns = changes["model.tokenizer"] != "bytes" and changes["model.path"].is_dir()
            assert ends == [3] * knows_turns + [run["ids"][-1]], what

            assert model.dtype == getattr(torch, settings["model.dtype"]), what
            output = model(run["ids"][None], dense=True, use_cache=False)
            # Merging an adapter rounds its weight once more.
            rounded = settings["model.lora.rank"] and model.dtype == torch.bfloat16
            for name in ("logits", "kl"):
                error = (output[name] - run[name]).float().norm() / run[name].float().norm()
                assert error <= (0.1 if rounded else 1e-5), f"{name} of {what}"
            reaches.append(model.config.max_position_embeddings)
        assert reaches[1] == reaches[0] * (2 if changes["model.rope"] else 1)


@pytest.mark.slow
def test_generation_stops_where_the_documents_did(inputs, tmp_path):
    (tmp_path / "fox.jsonl").write_text('{"text": "red fox"}\n' * 8)
    changes = {"model.path": None, "model.config": ARCHITECTURE, "data.path": tmp_path / "fox.jsonl"}
    changes |= {"train.optimizer": "adamw", "train.lr": 0.02, "train.steps": 25, "train.batch_size": 1}
    run_ranks(1, run_each, [options(inputs, tmp_path / "run", changes | {"train.indexer_lr": 0.01})])
    model = exported(tmp_path / "run", tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    prompt = tokenizer("re", add_special_tokens=False, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]) == "red fox</s>"


BIASES = 9 + torch.arange(8) / 128


@pytest.mark.slow
def test_routing_biases_stay_in_float32(inputs, tmp_path):
    config = transformers.AutoConfig.for_model(**M3 | {"num_local_experts": 8})
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for layer in base.model.layers:
        layer.mlp.gate.e_score_correction_bias = BIASES.clone()
    base.save_pretrained(tmp_path / "base")
    changes = {f"model.{key}": None for key in SPARSITY} | {"model.path": tmp_path / "base"}
    changes |= {"model.dtype": "bfloat16", "train.batch_size": 1}
    runs = [
        options(inputs, tmp_path / str(zero), changes | {"parallel.zero_stage": zero, "train.steps": steps})
        for zero, steps in ((1, 1), (3, 1), (3, 2))
    ]
    run_ranks(2, run_each, runs)
    for zero in "13":
        model = exported(tmp_path / zero, tmp_path / f"export{zero}")
        assert model.dtype == torch.bfloat16
        for layer in model.model.layers:
            torch.testing.assert_close(layer.mlp.gate.e_score_correction_bias, BIASES, rtol=0, atol=0)
    # The export has the base's names, with each expert apart.
    stored = (safetensors.torch.load_file(tmp_path / x / "model.safetensors") for x in ("base", "export3"))
    assert len({frozenset((name, x.dtype, x.shape) for name, x in each.items()) for each in stored}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ernie4_5_moe", "afmoe"])
def test_routing_biases_that_are_parameters_are_neither_rounded_nor_decayed(inputs, tmp_path, family):
    def biases(model):
        return [
            x for name, x in model.state_dict().items() if name.endswith(("correction_bias", "expert_bias"))
        ]

    base = family_model(family, vocab_size=261)
    for bias in biases(base):
        bias.copy_(BIASES[:4])
    base.save_pretrained(tmp_path / "base")
    changes = {"model.path": tmp_path / "base", "model.dtype": "bfloat16", "model.index_share": None}
    changes |= {"train.weight_decay": 0.1, "parallel.cp": 1, "parallel.zero_stage": 3, "train.batch_size": 2}
    changes |= {"model.index_heads": None, "data.packing": "concatenate", "train.micro_batch_size": 1}
    run_ranks(2, run_each, [options(inputs, tmp_path / "run", changes | {"train.steps": n}) for n in (1, 2)])
    found = biases(exported(tmp_path / "run", tmp_path / "export"))
    assert found
    torch.testing.assert_close(found, biases(base), rtol=0, atol=0)


def test_the_bases_end_tokens_stay_however_its_tokenizer_is_named(tmp_path):
    model, tokenizer = family_model("llama", vocab_size=SIZE), trained_tokenizer("byte-level")
    model.generation_config.eos_token_id = ends = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    tokenizer.save_pretrained(tmp_path)
    files = describe(model, tokenizer, ModelRecipe(str(tmp_path), tokenizer=f"{tmp_path}/"), has_text=True)
    assert json.loads(files["generation_config.json"])["eos_token_id"] == ends


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run_ranks(2, run_each, [options(inputs, folder, {"checkpoint.every": 1, "train.batch_size": 1})])
    return folder


@pytest.fixture(scope="module")
def logits(run, tmp_path_factory):
    return exported(run, tmp_path_factory.mktemp("export"))(TOKENS).logits


def test_an_export_into_the_working_folder_after_a_killed_one(run, logits, tmp_path, monkeypatch):
    (tmp_path / "here/.msa-dist-export-k2m_x0qa").mkdir(parents=True)
    (tmp_path / "plain").touch()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    assert torch.equal(exported(run, ".")(TOKENS).logits, logits)
    assert len(list(Path().glob("model-*.safetensors"))) > 2
    assert {path.stat().st_mode for path in Path().iterdir()} == {(tmp_path / "plain").stat().st_mode}


@pytest.mark.parametrize("moment", ["Checkpoint._file", "empty_model"])
def test_an_export_while_the_run_prunes(run, logits, tmp_path, monkeypatch, moment):
    older, newest = complete_checkpoints(shutil.copytree(run, tmp_path / "run"))
    owner, _, name = moment.rpartition(".")
    owner = getattr(export, owner, export)
    original = getattr(owner, name)

    def after_pruning(*args):
        if newest.exists():
            shutil.copytree(newest, newest.with_name("step-00000004"))
            shutil.rmtree(newest), shutil.rmtree(older)
        return original(*args)

    monkeypatch.setattr(owner, name, after_pruning)
    assert torch.equal(exported(tmp_path / "run", tmp_path / "export")(TOKENS).logits, logits)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("way", ["index", "config", "only"])
def test_no_pickle_is_loaded(run, tmp_path, way):
    main(["export", str(run), str(tmp_path / "model")])
    folder = tmp_path / "model"
    (folder / "model.safetensors").unlink()
    name = "adapter_model.bin" if way == "config" else "pytorch_model.bin"
    (folder / name).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    if way == "index":
        index = {"metadata": {}, "weight_map": {"lm_head.weight": name}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    elif way == "config":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    with pytest.raises((ValueError, OSError), match="no pickle"):
        msa_dist.from_pretrained(folder)
    with pytest.raises(UserError, match="no pickle"):
        build_model(recipe := ModelRecipe(path=str(folder)), load_config(recipe), torch.float32)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("model_type", ["t5", "unheard_of", "llama"])
def test_no_code_from_a_checkpoint_is_offered_or_exported(tmp_path, monkeypatch, model_type):
    """Format 1 has no checksum that would refuse the edited config first."""
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it offered to run the code"))
    run = shutil.copytree(Path(__file__).with_name("stored") / "v1/run", tmp_path / "run")
    file = complete_checkpoints(run)[0] / "config.json"
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | code | {"model_type": model_type}))
    file.with_name("own.py").write_text("raise SystemError")
    if model_type == "llama":
        assert not hasattr(exported(run, tmp_path / "export").config, "auto_map")
        assert not (tmp_path / "export/own.py").exists()
    else:
        with pytest.raises(SystemExit, match="cannot be used"):
            main(["export", str(run), str(tmp_path / "export")])


GROWTH = """
import pathlib, sys
from msa_dist.checkpoints.export import export
from tests.memory import resident_growth
export(*map(pathlib.Path, sys.argv[1:3]))
print(resident_growth(lambda: export(*map(pathlib.Path, sys.argv[3:5]))))
"""


@pytest.mark.long
@pytest.mark.slow
def test_an_export_needs_far_less_memory_than_its_model(inputs, run, tmp_path):
    deep = ARCHITECTURE | {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 24}
    changes = {"model.path": None, "model.config": deep | {"initializer_range": 0.02}, "model.lora.rank": 2}
    run_ranks(
        1, run_each, [options(inputs, tmp_path / "run", changes | {"train.steps": 1, "train.batch_size": 1})]
    )
    folders = run, tmp_path / "small", tmp_path / "run", tmp_path / "export"
    grown = int(subprocess.check_output([sys.executable, "-c", GROWTH, *folders]).split()[-1])
    size = (tmp_path / "export/model.safetensors").stat().st_size
    print(f"{grown / 1e6:.0f} MB for {size / 1e6:.0f}")
    assert 0 < grown < size / 4
