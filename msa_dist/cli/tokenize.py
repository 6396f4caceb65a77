"""`msa-dist tokenize`."""

from dataclasses import replace

from msa_dist.cli.console import show_log
from msa_dist.recipe.parsing import parse_recipe

_DESCRIPTION = (
    "Fills the token cache for a recipe's data, so that its job starts at once. Needs no GPU and no weights. "
    "Several of these, on any machines that share data.cache_dir, divide the files."
)


def main(argv: list[str]) -> None:
    recipe = parse_recipe(argv, "tokenize", _DESCRIPTION)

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
    load = corpus_loader(load_tokenizer(model_config.tokenizer_name(recipe.model)), vocab_size)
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
    print(f"The tokens are in {cache_folder(recipe.data)}")
