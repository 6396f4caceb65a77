"""Trains variants of a recipe beside dense attention on the same tokens, and compares what they retrieve.

    python -m benchmarks.long_context_quality dense sparse sparse+heads dense+facts sparse+facts \\
        --folder runs/quality --held-out other-text/ --output quality.json -- --data.path text/

A variant is `dense`, `sparse`, or `quarter` (a quarter of the indexers, in the pattern that is searched on
its sparse twin), with any of these changes:

    heads    an index head for each query head, so that the teacher averages none
    layers   the first tenth of the layers dense
    warm-up  the warm-up at the last stage's length, where the indexers see every block
    facts    half of the text with facts in it and questions at its end, worded unlike the tasks
    topk     twice the blocks when measured, with no training of its own

Arguments after `--` change the recipe. What is in the folder or the output is not trained or measured again.
"""

import argparse
import gc
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean
from string import ascii_lowercase
from typing import Any

import torch

from msa_dist.evaluate.intervals import difference_interval
from msa_dist.evaluate.options import SearchOptions, SetupOptions, TaskOptions, WeightedTaskOptions
from msa_dist.evaluate.prompts import TaskPrompts
from msa_dist.evaluate.retrieval import compare
from msa_dist.evaluate.search import search_share
from msa_dist.evaluate.setup import Setup
from msa_dist.evaluate.tasks import Problem, build_prompt
from msa_dist.op.arguments import DEFAULT_TOPK
from msa_dist.train.checkpoints.export import export
from msa_dist.train.loop.phases import last_batches, phases_of
from msa_dist.train.loop.trainer import Trainer
from msa_dist.train.model_config import load_config
from msa_dist.train.parsing import parse_recipe
from msa_dist.train.recipe import Recipe, SourceRecipe, StageDataRecipe

RECIPE = Path(__file__).parents[1] / "launch/recipes/smollm2-32k.yaml"
KINDS, CHANGES = ("dense", "sparse", "quarter"), ("heads", "layers", "warm-up", "facts", "topk")
CHANGE_THE_TOKENS = ("warm-up", "facts")
TOKENS_A_FACT = 512

Variant = tuple[str, ...]  # the kind, then the changes


def parse_variant(name: str) -> Variant:
    kind, *changes = name.split("+")
    allowed = CHANGE_THE_TOKENS if kind == "dense" else CHANGES
    if kind not in KINDS or not set(changes) <= set(allowed):
        raise argparse.ArgumentTypeError(f"{name} must be one of {KINDS}, and may add {allowed} after +")
    return kind, *(change for change in CHANGES if change in changes)


def twin_of(variant: Variant) -> Variant:
    """What it is held against: a quarter of the indexers against all, and all against dense attention."""
    if variant[0] == "quarter":
        return "sparse", *variant[1:]
    return "dense", *(change for change in variant if change in CHANGE_THE_TOKENS)


def lookup(random: Random, count: int) -> Problem:
    """Many questions, since one answer's tokens would be a ten-thousandth of the index loss."""
    codes = {"".join(random.choices(ascii_lowercase, k=6)): random.randrange(10**6) for _ in range(count)}
    return Problem(
        [f"\nLocker {name} opens with {code}.\n" for name, code in codes.items()],
        [
            (f"\nTo open locker {name}, enter ", str(codes[name]))
            for name in random.sample(list(codes), count)
        ],
    )


def add_facts(recipe: Recipe, folder: Path) -> None:
    """Each stage gets records of its own length, so that none is cut."""
    if recipe.data.path is None:
        sys.exit("facts are mixed with named text: give --data.path after --")
    text = Setup(SetupOptions(model=recipe.model.path, topk=1, data=recipe.data, seed=recipe.seed))
    random, phases = Random(recipe.seed), phases_of(recipe, 1)
    for number, stage in enumerate(recipe.stages):
        own = [phase for phase in phases if phase.stage is stage]
        length, file = own[-1].seq_len, folder / f"facts-{number}.jsonl"
        tokens = sum(len(phase.steps) * phase.batch_size * phase.seq_len for phase in own)
        with file.open("w") as records:
            for _ in range(tokens // length // 2 + 1):
                problem = lookup(random, max(1, length // TOKENS_A_FACT))
                depths = sorted(random.random() for _ in problem.facts)
                filler = text.filler(length, random.randrange(2**31))
                ids = build_prompt(problem, text.tokenizer, filler, depths)["input_ids"]
                print(json.dumps({"input_ids": ids.tolist()}), file=records)
        sources = [SourceRecipe(path=recipe.data.path), SourceRecipe(path=str(file))]
        stage.data = replace(stage.data or StageDataRecipe(), sources=sources)


class Experiment:
    def __init__(self, options: argparse.Namespace, changes: list[str]) -> None:
        self._options, self._arguments = options, [f"--config={options.recipe}", *changes]

    def _recipe(self, variant: Variant, seed: int, folder: Path) -> Recipe:
        own = [f"--seed={seed}", f"--output_dir={folder / 'run'}", "--eval.every=0"]
        recipe = parse_recipe([*self._arguments, *own])
        config = load_config(recipe.model)
        if "heads" in variant:
            recipe.model.index_heads = config.num_attention_heads
        if "layers" in variant:
            dense_layers = math.ceil(config.num_hidden_layers / 10)
            recipe.model.index_share = ("D" * dense_layers).ljust(config.num_hidden_layers, "F")
        if "quarter" in variant:
            recipe.model.index_share = self._searched(twin_of(variant), recipe)
        if "warm-up" in variant:
            recipe.warmup.seq_len = last_batches(recipe).seq_len
        if "facts" in variant:
            add_facts(recipe, folder)
        return recipe

    def _searched(self, sparse: Variant, recipe: Recipe) -> str:
        """On the training text, and once for all seeds."""
        model = self.trained(sparse, self._options.seeds[0])
        if not (found := model.with_name("search.json")).exists():
            unfinished, tasks = found.with_suffix(".part"), WeightedTaskOptions(self._options.tasks, trials=2)
            text = {"data": recipe.data, "seq_len": last_batches(recipe).seq_len, "sequences": 2}
            search_share(SearchOptions(str(model), **text, tasks=tasks, lazy=True, output=str(unfinished)))
            unfinished.rename(found)
        return json.loads(found.read_text())["pattern"]

    def trained(self, variant: Variant, seed: int) -> Path:
        variant = tuple(part for part in variant if part != "topk")
        folder = self._options.folder / "+".join(variant) / str(seed)
        if not (folder / "export/config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            recipe = self._recipe(variant, seed, folder)
            trainer = dense_trainer(recipe) if "dense" in variant else Trainer(recipe)
            if not trainer.run():
                sys.exit("stopped by SIGTERM")
            if hasattr(trainer, "engine"):
                trainer.engine.close()
            export(folder / "run", folder / "export", dense="dense" in variant)
        return folder / "export"

    def measure(self, variant: Variant, seed: int) -> dict[str, Any]:
        model, options = self.trained(variant, seed), self._options
        gc.collect()
        recipe = parse_recipe(["--config", str(model.with_name("run") / "recipe.yaml")])
        topk = recipe.model.topk or DEFAULT_TOPK
        setup = Setup(
            SetupOptions(
                model=str(model),
                topk=topk * (2 if "topk" in variant else 1),
                block_size=recipe.model.block_size,
                data=replace(recipe.data, path=options.held_out),
                seq_len=last_batches(recipe).seq_len,
                sequences=options.sequences,
                seed=options.prompt_seed,
            )
        )
        prompts = TaskPrompts(
            setup, TaskOptions(options.tasks, None, options.trials), f"eval {options.prompt_seed}"
        )
        runner, attention = setup.start(), "dense" if "dense" in variant else "sparse"
        rows = {case[0]: compare(runner, prompts.of(*case), [attention])[0] for case in prompts.cases}
        return {
            "pattern": "D" * len(setup.settings.pattern) if "dense" in variant else setup.settings.pattern,
            "loss": runner.loss(setup.documents, attention),
            "outcomes": {task: row["outcomes"] for task, row in rows.items()},
            "answer_loss": {task: row["loss"] for task, row in rows.items()},
        }


def dense_trainer(sparse: Recipe) -> Trainer:
    """Its backbone gets the sparse run's batches and learning rates: it skips the frozen warm-up's text."""
    steps, warmup = sparse.train.steps - sparse.warmup.steps, phases_of(sparse, 1)[0]
    if not warmup.frozen:
        sys.exit("the recipe must start with a frozen warm-up")
    trainer = Trainer(
        replace(
            sparse,
            model=replace(sparse.model, index_share="D"),
            warmup=replace(sparse.warmup, steps=0),
            train=replace(sparse.train, steps=steps),
        )
    )
    for _ in warmup.steps:
        trainer.data.take(warmup)
    return trainer


def table(results: dict[str, dict[str, Any]], tasks: list[str]) -> str:
    """Over the seeds that a variant shares with its twin, whose trials it pairs for a 95% interval."""
    lines = [["variant", "seeds", "perplexity", *tasks], ["---"] * (3 + len(tasks))]
    for name, runs in results.items():
        twin = "+".join(twin_of(parse_variant(name)))
        twins = {} if twin == name else results.get(twin, {})
        shared = [seed for seed in runs if seed in twins]
        own, others = [runs[seed] for seed in shared or runs], [twins[seed] for seed in shared]
        loss = fmean(run["loss"] for run in own)
        cells = [name, str(len(own)), f"{math.exp(loss):.4f}"]
        if others:
            cells[-1] += f" ({math.expm1(loss - fmean(run['loss'] for run in others)):+.2%})"
        for task in tasks:
            right, theirs = (
                [x == "1" for run in side for x in run["outcomes"][task]] for side in (own, others)
            )
            cells.append(f"{fmean(right):.1%}")
            if others:
                low, high = (100 * end for end in difference_interval(right, theirs))
                cells[-1] += f" ({100 * (fmean(right) - fmean(theirs)):+.1f}: {low:+.1f} to {high:+.1f})"
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+", type=parse_variant)
    parser.add_argument("--recipe", type=Path, default=RECIPE, help="with stages and a frozen warm-up")
    parser.add_argument("--folder", type=Path, required=True, help="keeps the runs of one recipe")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the training")
    parser.add_argument("--held-out", required=True, help="the text to measure on")
    parser.add_argument("--prompt-seed", type=int, default=0, help="tune with one and report with another")
    parser.add_argument("--tasks", nargs="+", choices=TaskOptions().names, default=TaskOptions().names)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--output", type=Path, required=True, help="a JSON file")
    end = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:end])
    method = {key: vars(options)[key] for key in ("prompt_seed", "tasks", "trials", "sequences")}
    method["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    report = (
        json.loads(options.output.read_text()) if options.output.exists() else {"method": method, "runs": {}}
    )
    if report["method"] != method:
        parser.error(f"{options.output} was measured with {report['method']}: name another output")
    experiment = Experiment(options, argv[end + 1 :])
    for seed in options.seeds:
        for variant in options.variants:
            runs = report["runs"].setdefault("+".join(variant), {})
            if str(seed) not in runs:
                runs[str(seed)] = experiment.measure(variant, seed)
                options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(table(report["runs"], options.tasks))


if __name__ == "__main__":
    main(sys.argv[1:])
