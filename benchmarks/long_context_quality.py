"""Trains variants of a recipe beside dense attention on the same tokens, and compares what they retrieve.

    python -m benchmarks.long_context_quality dense sparse sparse+heads dense+facts sparse+facts \\
        --folder runs/quality --held-out other-text/ --output quality.json -- --data.path text/

A variant is `dense`, `sparse`, `quarter` (a quarter of the indexers, in the pattern that is searched on its
sparse twin) or `fsss` (an indexer in every fourth layer), with any of these changes:

    facts    a tenth of the text gives way to facts and questions, worded unlike the tasks
    wide     twice the blocks
    rate     sixteen times the indexers' learning rate
    heads    an index head for each query head, so that the teacher averages none
    layers   the first tenth of the layers dense
    rewarm   a last, frozen warm-up at the full length, in which the indexers see the blocks that they miss
    topk     twice the blocks when measured, with no training of its own
    open     dense attention when measured, which shows what the weights can retrieve
    KEY=X    that option of the recipe, as in sparse+facts+data.quotes=0.1; it is held against sparse+facts

Arguments after `--` change the recipe. What is in the folder or the output is not trained or measured again.
"""

import argparse
import gc
import json
import math
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import msa_dist
from msa_dist.checkpoints.export import export
from msa_dist.evaluate import many
from msa_dist.evaluate.intervals import difference_interval
from msa_dist.evaluate.options import ManyOptions, SearchOptions, SetupOptions, TaskOptions
from msa_dist.evaluate.retrieval import score_answer, task_cases
from msa_dist.evaluate.search import search_share
from msa_dist.evaluate.setup import Setup
from msa_dist.op.arguments import DEFAULT_TOPK
from msa_dist.recipe.keys import DEVICE_KEYS, Recipe, WarmupRecipe
from msa_dist.recipe.model_config import load_config
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.recipe.phases import batches_of
from msa_dist.train.trainer import Trainer

RECIPE = Path(__file__).with_name("plain-32k.yaml")
KINDS = ("dense", "sparse", "quarter", "fsss")
CHANGES = ("facts", "wide", "rate", "heads", "layers", "rewarm", "topk", "open")
FACTS, SEARCHED_SEQUENCES = 0.1, 3
MANY = (many.needles, many.score_needles, "accuracy"), (many.quotes, many.score_quotes, "ratio")

Variant = tuple[str, ...]  # the kind, then the changes


def parse_variant(name: str) -> Variant:
    kind, *parts = name.split("+")
    changes, options = [x for x in parts if "=" not in x], sorted(x for x in parts if "=" in x)
    allowed = ("facts",) if kind == "dense" else CHANGES
    if kind not in KINDS or not set(changes) <= set(allowed):
        raise argparse.ArgumentTypeError(f"{name} must be one of {KINDS}, and may add {allowed} after +")
    return kind, *(change for change in CHANGES if change in changes), *options


def without(variant: Variant, *changes: str) -> Variant:
    return tuple(part for part in variant if part not in changes)


def options_of(variant: Variant) -> list[str]:
    return [part for part in variant if "=" in part]


def twin_of(variant: Variant) -> Variant:
    """What it is held against: a quarter of the indexers against all, and all against dense attention."""
    if variant[0] in ("quarter", "fsss"):
        return "sparse", *variant[1:]
    if options := options_of(variant):
        return without(variant, *options)
    return ("dense", "facts") if "facts" in variant else ("dense",)


class Experiment:
    def __init__(self, options: argparse.Namespace, changes: list[str]) -> None:
        self._options, self._arguments = options, [f"--config={options.recipe}", *changes]

    def recipe(self, variant: Variant, seed: int, folder: Path) -> Recipe:
        own = (f"--{option}" for option in options_of(variant))
        recipe = parse_recipe([*self._arguments, *own, f"--seed={seed}", f"--output_dir={folder / 'run'}"])
        model, config = recipe.model, load_config(recipe.model)
        if "facts" in variant:
            recipe.data.facts = FACTS
        if "wide" in variant:
            model.topk = 2 * (model.topk or DEFAULT_TOPK)
        if "rate" in variant:
            recipe.train.indexer_lr = 16 * (recipe.train.indexer_lr or recipe.train.lr)
        if "heads" in variant:
            model.index_heads = config.num_attention_heads
        layers = config.num_hidden_layers
        dense = layers if "dense" in variant else math.ceil(layers / 10) * ("layers" in variant)
        if dense or "fsss" in variant:
            model.index_share = ("D" * dense + ("FSSS" if "fsss" in variant else "F") * layers)[:layers]
        if "quarter" in variant:
            model.index_share = self._searched(without(twin_of(variant), "rewarm"), recipe)
        if "rewarm" in variant:
            model.path = str(self.trained(without(variant, "rewarm"), seed))
            steps = math.ceil(recipe.warmup.steps / 2)
            recipe.train, recipe.stages = (
                replace(batches_of(recipe)[-1], steps=steps, ramp_steps=steps // 4),
                [],
            )
            recipe.warmup = WarmupRecipe(steps, freeze_backbone=True)
            recipe.chosen.left_out = [key for key in recipe.chosen.left_out if key in DEVICE_KEYS]
        return recipe

    def _searched(self, sparse: Variant, recipe: Recipe) -> str:
        """On the training text with its facts, and once for all seeds."""
        model = self.trained(sparse, 0)
        if not (found := model.with_name("search.json")).exists():
            unfinished = found.with_suffix(".part")
            roles = json.loads((model / "config.json").read_text())["msa"]["pattern"]
            text = {
                "data": recipe.data,
                "seq_len": batches_of(recipe)[-1].seq_len,
                "sequences": SEARCHED_SEQUENCES,
                "indexers": math.ceil(len(roles.replace("D", "")) / 4),
            }
            search_share(SearchOptions(str(model), **text, lazy=True, output=str(unfinished)))
            unfinished.rename(found)
        return json.loads(found.read_text())["pattern"]

    def trained(self, variant: Variant, seed: int) -> Path:
        variant = without(variant, "topk", "open")
        folder = self._options.folder / "+".join(variant) / str(seed)
        if not (folder / "export/config.json").exists():
            trainer = Trainer(self.recipe(variant, seed, folder))
            if trainer.run():
                sys.exit("stopped by a signal")
            if hasattr(trainer, "engine"):
                trainer.engine.close()
            export(folder / "run", folder / "export", dense="dense" in variant)
        return folder / "export"

    def measure(self, variant: Variant, seed: int, run: dict[str, Any]) -> None:
        """Adds to `run` the trials that it lacks."""
        model, options = self.trained(variant, seed), self._options
        gc.collect()
        torch.cuda.empty_cache()
        recipe = parse_recipe(["--config", str(model.with_name("run") / "recipe.yaml")])
        setup = Setup(
            SetupOptions(
                model=str(model),
                topk=(recipe.model.topk or DEFAULT_TOPK) * (2 if "topk" in variant else 1),
                block_size=recipe.model.block_size,
                data=replace(recipe.data, path=options.held_out, facts=0.0, quotes=0.0),
                seq_len=batches_of(recipe)[-1].seq_len,
                sequences=options.sequences,
                seed=options.prompt_seed,
            )
        )
        drawn = f"eval {options.prompt_seed} {seed}"
        cases = task_cases(setup, TaskOptions(options.tasks, None, options.trials), drawn)
        runner, attention = setup.start(), "dense" if {"dense", "open"} & set(variant) else "sparse"
        if recipe.model.fuse:
            msa_dist.nn.fuse_layers(runner.model)
        if not run:
            pattern = setup.settings.pattern
            run["pattern"] = "D" * len(pattern) if attention == "dense" else pattern
            run["sequences"], run["loss"] = len(setup.documents), runner.loss(setup.documents, attention)
            run["outcomes"], run["answer_loss"] = (dict.fromkeys(options.tasks, none) for none in ("", 0.0))
            asked = ManyOptions(options.lengths, trials=options.prompts if options.lengths else 0)
            for test, score, figure in MANY:
                for length, prompts in many.prompts_by_length(setup, test, asked, drawn).items():
                    found = score(runner, list(prompts), attention)[figure]
                    run.setdefault("many", {})[f"{test.__name__} at {length:,}"] = found
        for case in cases:
            task = case.settings["task"]
            for prompt in islice(case.prompts, len(run["outcomes"][task]), None):
                right, loss = score_answer(runner, prompt, attention)
                run["outcomes"][task] += str(int(right))
                run["answer_loss"][task] += (loss - run["answer_loss"][task]) / len(run["outcomes"][task])


def table(results: dict[str, dict[str, Any]], tasks: list[str]) -> str:
    """Over the seeds that a variant shares with its twin, whose trials it pairs for a 95% interval."""
    more = list({key: 0 for runs in results.values() for run in runs.values() for key in run.get("many", ())})
    lines = [
        titles := ["variant", "seeds", "perplexity", *tasks, "answers' loss", *more],
        ["---"] * len(titles),
    ]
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
            trials = min(len(run["outcomes"][task]) for run in own + others)
            right, theirs = (
                [x == "1" for run in side for x in run["outcomes"][task][:trials]] for side in (own, others)
            )
            cells.append(f"{fmean(right):.1%}")
            if others:
                low, high = (100 * end for end in difference_interval(right, theirs))
                cells[-1] += f" ({100 * (fmean(right) - fmean(theirs)):+.1f}: {low:+.1f} to {high:+.1f})"
        cells.append(f"{fmean(run['answer_loss'][task] for run in own for task in tasks):.3f}")
        lines.append([*cells, *(f"{fmean(run['many'][key] for run in own):.2f}" for key in more)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+", type=parse_variant)
    parser.add_argument(
        "--recipe", type=Path, default=RECIPE, help="with a warm-up that trains the backbone too"
    )
    parser.add_argument("--folder", type=Path, required=True, help="keeps the runs of one recipe")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the training")
    parser.add_argument("--held-out", required=True, help="the text to measure on")
    parser.add_argument("--prompt-seed", type=int, default=0, help="tune with one and report with another")
    parser.add_argument("--tasks", nargs="+", choices=TaskOptions().names, default=TaskOptions().names)
    parser.add_argument("--trials", type=int, default=200, help="of each task, for each seed")
    parser.add_argument("--lengths", nargs="+", type=int, help="at which to measure needles and quotes too")
    parser.add_argument("--prompts", type=int, default=8, help="of each of those, with eight questions each")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--output", type=Path, required=True, help="a JSON file")
    end = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:end])
    method = {key: vars(options)[key] for key in ("prompt_seed", "tasks", "sequences")}
    if options.lengths:
        method |= {"lengths": options.lengths, "prompts": options.prompts}
    method["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    report = (
        json.loads(options.output.read_text()) if options.output.exists() else {"method": method, "runs": {}}
    )
    if report["method"] != method:
        parser.error(f"{options.output} was measured with {report['method']}: name another output")
    experiment = Experiment(options, argv[end + 1 :])
    for seed in options.seeds:
        for variant in options.variants:
            run = report["runs"].setdefault("+".join(variant), {}).setdefault(str(seed), {})
            if not run or len(run["outcomes"][options.tasks[0]]) < options.trials:
                experiment.measure(variant, seed, run)
                options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(table(report["runs"], options.tasks))


if __name__ == "__main__":
    main(sys.argv[1:])
