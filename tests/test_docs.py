"""The manual's examples run, its commands parse and its links lead somewhere."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import msa_dist.train
from msa_dist.cli import tune
from msa_dist.evaluate.options import EvalOptions, SearchOptions
from msa_dist.evaluate.parsing import parse_options
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.parsing import parse_recipe
from tests.ranks import free_port, run_ranks

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [code for language, code in FENCED.findall((ROOT / page).read_text()) if language in languages]


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def execute(examples, names):
    for example in examples:
        exec(example, names)
    return names


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(ROOT / page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_commands_and_recipes_parse(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    parsers = {
        "train": parse_recipe,
        "tokenize": parse_recipe,
        "tune": tune.parse,
        "eval": lambda words: parse_options(EvalOptions, "eval", "", words),
        "search-share": lambda words: parse_options(SearchOptions, "search-share", "", words),
    }
    shell = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(rf"(?:msa.dist|\.sh|\.sbatch) ({'|'.join(parsers)}) (.*)", shell)
    assert {name for name, _ in commands} == parsers.keys()
    for name, arguments in commands:
        parsers[name](shlex.split(arguments, comments=True))
    for recipe in blocks("docs/recipes.md", "yaml"):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert parse_recipe(["--config", str(tmp_path / "recipe.yaml")]).model.path


def test_the_manual_lists_every_key():
    def keys(section, prefix=""):
        for name, value in vars(section).items():
            yield from keys(value, f"{prefix}{name}.") if dataclasses.is_dataclass(value) else [prefix + name]

    manual = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in keys(Recipe()) if f"`{key}`" not in manual] == []


def test_every_page_with_python_is_run():
    names = {Path(page).stem for page in PAGES if blocks(page, "python")}
    on_ranks = {"trainers", "context-parallelism", "deepspeed"}
    elsewhere = {"evaluation"}  # in evaluate/test_lm_eval.py
    assert names == {"README", "api", "flash-msa", "models", "speed-and-memory", *on_ranks, *elsewhere}


@pytest.mark.parametrize(("page", "count"), [("README.md", 1), ("docs/api.md", None)])
def test_the_ops_examples(page, count):
    names = execute(blocks(page, "python")[:count], {})
    assert all(names[name].grad.any() for name in ("q", "k", "v", "index_q", "index_k"))


def test_the_flash_msa_example():
    assert execute(blocks("docs/flash-msa.md", "python"), {})["q_proxy"].grad.any()


@pytest.mark.slow
def test_the_models_examples(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert execute(blocks("docs/models.md", "python"), {})["loss"].isfinite()


@pytest.mark.usefixtures("uncompiled")
def test_the_example_of_speed_and_memory():
    model = execute(blocks("docs/speed-and-memory.md", "python"), {})["model"]
    assert all(weight.grad.any() for weight in model.parameters())


def trainer_example(folder):
    os.chdir(folder)
    return execute(blocks("docs/trainers.md", "python"), {})["trainer"].state.log_history[0]["kl"]


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="each rank would take a GPU of its own")
def test_the_trainers_example(tmp_path):
    first, second = run_ranks(2, trainer_example, tmp_path)
    assert first == second > 0


def context_parallel_example():
    return execute(blocks("docs/context-parallelism.md", "python"), {})["whole"].detach()


def deepspeed_example():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    before, data = model.lm_head.weight.clone(), [{"input_ids": torch.randint(32, (1, 600))}]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names = {"msa_dist": msa_dist, "DistributedSampler": torch.utils.data.DistributedSampler}
    names |= {"model": model, "optimizer": optimizer, "data": data, "micro_batches": data}
    execute(blocks("docs/deepspeed.md", "python"), names | {"config": {"train_micro_batch_size_per_gpu": 1}})
    return (model.lm_head.weight - before).detach()


@pytest.mark.skipif(torch.cuda.is_available(), reason="each rank would take a GPU of its own")
@pytest.mark.parametrize("example", [context_parallel_example, deepspeed_example])
def test_the_examples_on_ranks(example):
    first, *others = run_ranks(4, example)
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
@pytest.mark.long
def test_the_readmes_walk_through(tmp_path):
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = os.environ | {"PET_MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    commands = ["bash", "-ec", blocks("README.md", "sh")[1]]
    subprocess.run(commands, cwd=tmp_path, env=environment, check=True)
    program = [sys.executable, "-c", blocks("README.md", "python")[1]]
    generated = subprocess.run(program, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "return" in generated
    assert (tmp_path / "runs/eval/layers.png").exists()
