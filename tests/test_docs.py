"""The manual's examples run, its commands parse, its links lead somewhere and its tables are current."""

import contextlib
import dataclasses
import io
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
from benchmarks import tables
from docs import make_reference
from msa_dist.cli import COMMANDS, tokenize, tune
from msa_dist.evaluate.options import EvalOptions, SearchOptions, parse_options
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.parsing import parse_recipe
from tests.ranks import free_port, run_ranks

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Python blocks that run in order and share their names: a page, and the headings that they stand under.
EXAMPLES = {
    "walk-through": ("README.md", "Try it on a CPU"),
    "op": ("docs/op.md", "`msa_attention`", "Selections"),
    "sharding": ("docs/op.md", "Sharding a sequence"),
    "model": ("docs/own-code.md", "Converting a model", "Saving and generating", "A model of your own"),
    "trainer": ("docs/own-code.md", "Converting a model", "LoRA", "Trainer and TRL"),
    "deepspeed": ("docs/own-code.md", "A DeepSpeed script"),
    "memory": ("docs/scaling.md", "Memory"),
    "lm-eval": ("docs/evaluation.md", "lm-eval"),  # run in evaluate/test_lm_eval.py
}


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def section(page, heading):
    return text(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def fenced(markdown, language):
    return [code for tag, code in FENCED.findall(markdown) if tag == language]


def blocks(page, language):
    return fenced(text(page), language)


def example(name):
    page, *headings = EXAMPLES[name]
    return [code for heading in headings for code in fenced(section(page, heading), "python")]


def execute(examples, names):
    for code in examples:
        exec(code, names)
    return names


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", FENCED.sub("", text(path)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)]+)\)", FENCED.sub("", text(page))):
            file, _, anchor = link.partition("#")
            target = (ROOT / page).parent / file if file else ROOT / page
            assert target.exists(), (page, link)
            assert not anchor or anchor in anchors(target), (page, link)
    assert [page for page in PAGES[1:] if f"]({page})" not in text("README.md")] == []


def test_commands_and_recipes_parse(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    parsers = {
        "train": parse_recipe,
        "tokenize": tokenize.parse,
        "tune": tune.parse,
        "eval": lambda words: parse_options(EvalOptions, "eval", "", words),
        "search-share": lambda words: parse_options(SearchOptions, "search-share", "", words),
    }
    shell = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"(?:msa.dist|\.sh|\.sbatch) ([a-z-]+) (.*)", shell)
    assert {name for name, _ in commands} == COMMANDS.keys()
    for name, arguments in commands:
        if name in parsers:
            parsers[name](shlex.split(arguments, comments=True))
    for options in re.findall(r"^--.*", shell, re.MULTILINE):
        parse_recipe(shlex.split(options))
    for recipe in blocks("docs/recipes.md", "yaml"):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert parse_recipe(["--config", str(tmp_path / "recipe.yaml")]).model.path


def test_the_reference_is_current():
    assert text("docs/reference.md") == make_reference.page(), "run python -m docs.make_reference"


def test_the_reference_describes_every_key():
    def keys(recipe, prefix=""):
        for name in (field.name for field in dataclasses.fields(recipe) if field.compare):
            value = getattr(recipe, name)
            yield from keys(value, f"{prefix}{name}.") if dataclasses.is_dataclass(value) else [prefix + name]

    described = re.findall(r"^\| `(\S+)` \|[^|]*\| \S.* \|$", text("docs/reference.md"), re.MULTILINE)
    assert [key for key in keys(Recipe()) if key not in described] == []


def test_the_benchmarks_tables_are_current():
    assert text("docs/benchmarks.md") == tables.page(), "run python -m benchmarks.tables"


def test_every_table_of_figures_is_generated():
    page = text("docs/benchmarks.md")
    names = re.findall(r"<!--(\w+)-->", page)
    assert len(names) == page.count("\n|---")
    assert set(names) >= tables.TABLES.keys()


def test_the_readmes_figures_are_in_those_tables():
    cells = set(re.findall(r"(?<=\| )[\d.,]+(?= \|)", text("docs/benchmarks.md")))
    figures = re.findall(r"\*\*([\d.,]+)\*\*", section("README.md", "Speed and quality"))
    assert figures
    assert set(figures) <= cells


def test_every_python_block_is_in_an_example():
    run = {code for name in EXAMPLES for code in example(name)}
    assert [code for page in PAGES for code in blocks(page, "python") if code not in run] == []


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


@pytest.fixture
def folder(tmp_path):
    """A working folder in which SmolLM2's hub name is the path of a tiny local model."""
    tiny_llama().save_pretrained(tmp_path / "HuggingFaceTB/SmolLM2-135M")
    return tmp_path


def test_the_ops_examples():
    names = execute(example("op"), {})
    assert all(names[name].grad.any() for name in ("q", "k", "v", "index_q", "index_k"))


def test_the_models_examples(folder):
    with contextlib.chdir(folder):
        names = execute(example("model"), {})
    assert names["model"].model.msa.topk == 2
    assert names["loss"].isfinite()


def test_the_memory_example():
    model = execute(example("memory"), {})["model"]
    assert all(weight.grad.any() for weight in model.parameters())


def sharding_example():
    names = execute(example("sharding"), {})
    return names["whole"], msa_dist.msa_attention(*names["inputs"], topk=4, cu_seqlens=[0, 700, 2048])[0]


def deepspeed_example():
    """Each weight's update by one step of the script, and by one step of a single process."""
    data = [{"input_ids": torch.randint(128, (1, 600), generator=torch.Generator().manual_seed(0))}]
    alone = msa_dist.convert(tiny_llama())
    output = alone(**data[0], labels=data[0]["input_ids"])
    (output.lm_loss + output.kl).backward()

    model = tiny_llama()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    names = {"torch": torch, "msa_dist": msa_dist, "DistributedSampler": torch.utils.data.DistributedSampler}
    names |= {"model": model, "lr": 1.0, "config": config, "data": data, "micro_batches": data}
    execute(example("deepspeed"), names)
    return {
        name: ((start - model.get_parameter(name)).detach(), start.grad)
        for name, start in alone.named_parameters()
    }


def examples_on_ranks(folder):
    with contextlib.chdir(folder):
        trainer = execute(example("trainer"), {})["trainer"]
    return trainer.state.log_history[0]["kl"], sharding_example(), deepspeed_example()


@pytest.mark.skipif(torch.cuda.is_available(), reason="each rank would take a GPU of its own")
def test_the_examples_on_ranks(folder):
    results = run_ranks(4, examples_on_ranks, folder)
    for kl, (sharded, whole), updates in results:
        assert kl == results[0][0] > 0
        torch.testing.assert_close(sharded, whole)
        assert any(map(msa_dist.nn.is_indexer_parameter, updates))
        for name, (update, expected) in updates.items():
            assert (update - expected).norm() < 1e-2 * expected.norm(), name


@pytest.mark.slow
def test_the_readmes_walk_through(tmp_path):
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = os.environ | {"PET_MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    environment["OMP_NUM_THREADS"] = "1"  # other tests share the cores
    (commands,) = fenced(section(*EXAMPLES["walk-through"]), "sh")
    subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "runs/eval/layers.png").exists()
    with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as generated:
        execute(example("walk-through"), {})
    assert "return" in generated.getvalue()
