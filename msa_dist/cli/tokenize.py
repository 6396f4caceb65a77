"""`msa-dist tokenize`."""

import argparse
import itertools
import re
from dataclasses import replace
from typing import Any

from msa_dist.cli.console import show_log
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.parsing import parse_recipe

_DESCRIPTION = (
    "Fills the token cache for a recipe's data, so that its job starts at once. Needs no GPU and no weights. "
    "Several of these, on any machines that share data.cache_dir, divide the files. --show N prints "
    "the first N documents of each source as the model sees them, with the trained tokens between [[ and ]]."
)


def _marked_text(tokenizer: Any, ids: list[int], labels: list[int]) -> str:
    text = ""
    for trains, run in itertools.groupby(range(len(ids)), lambda place: place > 0 and labels[place] >= 0):
        part = tokenizer.decode([ids[place] for place in run])
        text += f"[[{part}]]" if trains else part
    return re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)  # no terminal codes


def parse(argv: list[str]) -> tuple[Recipe, int]:
    """The recipe, and how many documents to show."""
    own = argparse.ArgumentParser("msa-dist tokenize", add_help=False, allow_abbrev=False)
    own.add_argument("--show", type=int, default=0, metavar="N")
    options, arguments = own.parse_known_args(argv)
    return parse_recipe(arguments, "tokenize", _DESCRIPTION), options.show


def main(argv: list[str]) -> None:
    recipe, shown = parse(argv)

    from msa_dist.checkpoints.run_folder import RunFolder
    from msa_dist.data import load_tokenizer
    from msa_dist.data.cache import cache_folder
    from msa_dist.data.corpus import corpus_loader
    from msa_dist.data.sources import all_sources
    from msa_dist.plan.checks import check_ranges
    from msa_dist.plan.defaults import keep_choices
    from msa_dist.recipe import model_config
    from msa_dist.recipe.hub import use_snapshots

    show_log()
    check_ranges(recipe)
    folder = RunFolder(recipe)
    if folder.stored_recipe:
        keep_choices(recipe, folder.stored_recipe)
    use_snapshots(recipe)
    vocab_size = folder.model_config().vocab_size
    tokenizer = load_tokenizer(model_config.tokenizer_name(recipe.model))
    load = corpus_loader(tokenizer, vocab_size)
    sources, named = {}, all_sources(recipe)
    for name, data, eval_path, _ in named:
        of = f" of {name}" if len(named) > 1 else ""
        sources[f"Data{of}"] = data
        if eval_path is not None:
            sources[f"Held out{of}"] = replace(data, path=eval_path)
    if recipe.eval.path is not None:
        sources["Held out"] = replace(recipe.data, path=recipe.eval.path, sources=[])
    for name, data in sources.items():
        corpus = load(data)
        print(f"{name}: {corpus.describe()}; digest {corpus.digest()}")
        for number in range(min(shown, len(corpus))):
            ids, labels = corpus.read(number, 0, corpus.lengths[number])
            print(f"--- {corpus.locate(number, 0)}: {len(ids):,} tokens, {(labels[1:] >= 0).sum():,} trained")
            print(_marked_text(tokenizer, ids.tolist(), labels.tolist()))
    print(f"The tokens are in {cache_folder(recipe.data)}")
