"""A real `vllm serve`, on the CPU and in float32, gives our log-probabilities. `make test-vllm` runs this."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import msa_dist
from benchmarks.vllm_server import ENVIRONMENT, served
from tests.nn.models import dense_model, perturb, tokens

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/train/stored/v1/export"
CHUNK, NEW_TOKENS = 160, 3  # so that chunks end inside blocks
OPTIONS = ["--dtype=float32", "--max-model-len=512", f"--max-num-batched-tokens={CHUNK}", "--max-num-seqs=2"]
OPTIONS += [f"--kv-cache-memory-bytes={2**25}", "--skip-tokenizer-init"]
EAGER = "--enforce-eager"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SMOLLM2 = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "hidden_size": 72}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e3}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3}


def long(*values, id):
    return pytest.param(*values, id=id, marks=[pytest.mark.slow, pytest.mark.long])


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path_factory):
    site = tmp_path_factory.getbasetemp() / "site"
    (package := site / "cpu_platform-0.dist-info").mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\ntests = tests.serving.cpu_platform:register"
    )
    variables = {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "VLLM_CACHE_ROOT": str(site / "cache")}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    for name, value in (variables | ENVIRONMENT).items():
        monkeypatch.setenv(name, value)


@torch.no_grad()
def log_probs(model, ids, **keywords):
    ids = torch.tensor(ids)
    return model(ids[None], **keywords).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]


def assert_serves(folder, *options):
    model = msa_dist.from_pretrained(folder)
    # The first decodes while the second is still read, and the second goes on over a block's end.
    prompts = [tokens(length, seed=length).tolist() for length in (261, 383)]
    with served(folder, *OPTIONS, *options) as complete:
        choices = complete(prompts, max_tokens=NEW_TOKENS, prompt_logprobs=0, logprobs=0)
        (from_its_cache,) = complete([prompts[0][:256] + prompts[1][:9]], max_tokens=1, logprobs=0)
    for choice in (*choices, from_its_cache):
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        found = [x["logprob"] for at in (choice["prompt_logprobs"] or [])[1:] for x in at.values()]
        found = torch.tensor(found + choice["logprobs"]["token_logprobs"])
        sparse, dense = (log_probs(model, ids, dense=dense)[-len(found) :] for dense in (False, True))
        torch.testing.assert_close(found, sparse, rtol=0, atol=1e-4)
        assert (found - dense).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("family", "config", "sparsity", "options"),
    [
        pytest.param("qwen3", {"rope_parameters": YARN}, {"index_share": "DFS"}, [EAGER], id="qwen3"),
        long("llama", SMOLLM2, {"index_share": "FSF", "index_key_heads": 1}, [EAGER], id="three-heads"),
        long("llama", {}, {"local_blocks": 2}, [EAGER], id="local-blocks"),
        long(
            "llama", {"rope_parameters": LLAMA3, "head_dim": 128}, {"index_share": "FDS"}, [], id="compiled"
        ),
        long("llama", {"attention_bias": True}, {"index_share": "FSF", "index_dim": 12}, [EAGER], id="wide"),
        long(
            "qwen3_moe",
            EXPERTS,
            {"index_share": "FSS", "index_key_heads": 1, "index_dim": 4},
            [EAGER],
            id="moe",
        ),
        long(
            "qwen2",
            {"rope_parameters": LINEAR, "num_attention_heads": 12, "num_key_value_heads": 4},
            {"index_share": "FSD", "index_key_heads": 2},
            [EAGER, "--tensor-parallel-size=2"],
            id="tensor-parallel",
        ),
        long("llama", {}, {"index_share": "FSF"}, [EAGER, "--pipeline-parallel-size=2"], id="pipeline"),
    ],
)
def test_it_serves_a_converted_model_sparse(family, config, sparsity, options, tmp_path, request):
    if version("vllm") == "0.26.0" and request.node.callspec.id in ("moe", "pipeline"):
        pytest.skip("this release's sampler for experts and its pipeline need a GPU")
    sizes = {"num_hidden_layers": 3, "max_position_embeddings": 512, "hidden_size": 96}
    sizes["initializer_range"] = 0.02  # larger weights blow up the error of vLLM's float32 angles
    model = msa_dist.convert(dense_model(family, **sizes | config), topk=2, **sparsity)
    perturb(model, seed=2).save_pretrained(tmp_path)
    assert_serves(tmp_path, *options)


def changed_export(folder, **changes):
    shutil.copytree(RELEASED, folder)
    config = json.loads((folder / "config.json").read_text())
    config["msa"]["block_size"] = 128
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.slow
@pytest.mark.long
def test_it_serves_an_export_of_the_first_format(tmp_path):
    assert_serves(changed_export(tmp_path / "export"), EAGER)


@pytest.mark.slow
@pytest.mark.long
def test_it_refuses_a_folder_that_has_lost_its_indexers(tmp_path, capfd):
    folder = changed_export(tmp_path / "export")
    AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa").save_pretrained(folder.parent)
    with pytest.raises(RuntimeError, match="ended"), served(folder.parent, *OPTIONS, EAGER):
        pass
    assert "is missing: save the model from msa_dist.from_pretrained" in "".join(capfd.readouterr())


CONFIGURE = """
import json, sys
from vllm import EngineArgs

outcomes = []
for arguments in json.loads(sys.argv[1]):
    try:
        model = EngineArgs(**arguments).create_engine_config().model_config
        outcomes.append(f"{model.architecture} {model.max_model_len}")
    except ValueError as error:
        outcomes.append(str(error))
print(json.dumps(outcomes))
"""


def test_what_it_makes_of_configs_and_options(tmp_path):
    sparse = str(changed_export(tmp_path / "sparse", rope_parameters=LINEAR))
    dense = changed_export(tmp_path / "dense", rope_parameters=LINEAR, msa=None, max_sequence_length=512)
    stored = json.loads(Path(sparse, "config.json").read_text())["msa"]
    uneven = {"num_attention_heads": 6, "num_key_value_heads": 6}
    uneven["msa"] = stored | {"index_heads": 6, "index_key_heads": 3}
    cases = {
        "MSALlamaForCausalLM 2048": {"model": sparse},
        "model.block_size is 16 and must be 128": {"model": str(RELEASED)},
        "model.topk is 48": {"model": sparse, "hf_overrides": {"msa": stored | {"topk": 48}}},
        "--block-size": {"model": sparse, "block_size": 64},
        "--kv-cache-dtype": {"model": sparse, "kv_cache_dtype": "fp8"},
        "--tensor-parallel-size must": {"model": sparse, "hf_overrides": uneven, "tensor_parallel_size": 2},
        "stage 1 would have layers S,": {"model": sparse, "pipeline_parallel_size": 2},
        "ForCausalLM 2048": {"model": str(dense)},
    }
    command = [sys.executable, "-c", CONFIGURE, json.dumps(list(cases.values()))]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    outcomes = json.loads(printed.splitlines()[-1])
    for expected, outcome in zip(cases, outcomes, strict=True):
        assert expected in outcome
    assert "MSA" not in outcomes[-1]
