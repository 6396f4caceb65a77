"""The corpora that a recipe's `data` and its stages name, each with the documents that it holds out."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, combinations, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msa_dist.data.corpus import Corpus
from msa_dist.data.packing import SequenceStream
from msa_dist.errors import UserError
from msa_dist.recipe.keys import (
    STANDARD_LIBRARY,
    DataRecipe,
    ReadingRecipe,
    Recipe,
    SourceRecipe,
    StageRecipe,
)

log = logging.getLogger(__name__)


class Named(NamedTuple):
    """A source as a stage names it."""

    name: str  # empty until `all_sources` gives it one, unless the recipe does
    data: DataRecipe
    eval_path: str | list[str] | None
    weight: float


def _changed(data: DataRecipe, changes: ReadingRecipe | None) -> DataRecipe:
    given = {field.name: getattr(changes, field.name, None) for field in fields(ReadingRecipe)}
    changed = replace(data, **{key: value for key, value in given.items() if value is not None})
    return replace(changed, join_by=None) if given["join_by"] == "" else changed


def stages_of(recipe: Recipe) -> Sequence[StageRecipe | None]:
    """The stages, or None for the one sparse phase of a recipe that has none."""
    return recipe.stages or [None]


def sources_of(recipe: Recipe, stage: StageRecipe | None) -> list[Named]:
    own = stage.data if stage else None
    sources = own.sources if own and (own.sources or own.path is not None) else recipe.data.sources
    common = replace(_changed(recipe.data, own), sources=[], facts=0.0)  # which may be chosen after reading
    return [
        Named(x.name or "", _changed(common, x), x.eval_path, x.weight) for x in sources or [SourceRecipe()]
    ]


def _one(key: str, mentions: list[Named]) -> Any:
    given = [value for mention in mentions if (value := getattr(mention, key))]
    if any(value != given[0] for value in given):
        raise UserError(f"the source {mentions[0].data.path} has more than one {key}: give it once")
    return given[0] if given else None


def all_sources(recipe: Recipe) -> list[Named]:
    """The sources of all stages, each once, in the order in which the run meets them."""
    left = [source for stage in stages_of(recipe) for source in sources_of(recipe, stage)]
    found: list[Named] = []
    while left:
        data = left[0].data
        mentions, left = [x for x in left if x.data == data], [x for x in left if x.data != data]
        first = data.path[0] if isinstance(data.path, list) and data.path else data.path
        first = "python" if first == STANDARD_LIBRARY else str(first)
        stem = _one("name", mentions) or Path(first).name.partition(".")[0] or "data"
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if all(name != other.name for other in found))
        found.append(Named(name, data, _one("eval_path", mentions), mentions[0].weight))
    return found


@dataclass(frozen=True)
class Source:
    """A loaded source."""

    name: str
    data: DataRecipe
    corpus: Corpus  # to train on
    digest: str
    held_out: Corpus | None  # its own documents, or those of its eval_path


def stream_of(recipe: Recipe, corpus: Corpus, *, held_out: bool = False) -> SequenceStream:
    seed = recipe.seed if recipe.data.shuffle or held_out else None
    return SequenceStream(corpus, packing=recipe.data.packing, seed=seed)


def _drawn_share(count: int, fraction: float, seed: int) -> np.ndarray:
    """A random share of the numbers below `count`: at least one, and not all."""
    return np.random.default_rng(seed).permutation(count)[: min(max(round(fraction * count), 1), count - 1)]


def load_sources(
    recipe: Recipe, load: Callable[..., Corpus], share: float, measured: bool, begun: Collection[str] = ()
) -> tuple[list[Source], Corpus | None]:
    """Loads all sources and `eval.path`. Keeps a `share` of the documents out, even if not `measured`.

    A document that several sources have is kept out of all of them or of none.

    Args:
        load: `load_corpus`, with its tokenizer.
        begun: The digests of the sources that a resumed run has trained on.
    """
    sources, seen, kept_out = [], np.empty(0, np.uint64), np.empty(0, np.uint64)
    named, common = all_sources(recipe), None
    if recipe.eval.path is not None:
        common = load(replace(recipe.data, path=recipe.eval.path, sources=[]))
    own = {x.name: load(replace(x.data, path=x.eval_path)) for x in named if x.eval_path is not None}
    apart = [*own.values(), *([] if common is None else [common])]
    for one, other in combinations(named if share else (), 2):
        splits = one.eval_path is None or other.eval_path is None
        if splits and one.data.path == other.data.path and one.data.join_by != other.data.join_by:
            raise UserError(
                f"{one.name} and {other.name} join the same records differently, so one would train on what "
                "the other holds out: name other files in eval.path, or set eval.fraction to 0"
            )
    for name, data, eval_path, _ in named:
        corpus, held_out = load(data), None
        if apart and (cleared := _without(corpus, apart, partial(load, data), name)) is not corpus:
            if corpus.digest() in begun:
                log.warning("The run has trained on held-out documents of %s, so eval_loss is too low", name)
            else:
                log.info("Held-out documents are in %s too, and are left out of training", name)
                corpus = cleared
        if share:
            marks = corpus.fingerprints() if len(named) > 1 else np.arange(len(corpus), dtype=np.uint64)
            out, new = np.flatnonzero(np.isin(marks, kept_out)), np.flatnonzero(~np.isin(marks, seen))
            if eval_path is None and len(new) > 1:
                out = np.append(new[_drawn_share(len(new), share, recipe.seed)], out)
            seen, kept_out = np.append(seen, marks), np.append(kept_out, marks[out])
            if len(out) == len(corpus):
                raise UserError(
                    f"every document of {name} is held out: lower eval.fraction, or set eval.path"
                )
            held_out = replace(corpus.subset(out), left_out={}) if len(out) and measured else None
            corpus = corpus.subset(np.delete(np.arange(len(corpus)), out))
        sources.append(Source(name, data, corpus, corpus.digest(), own.get(name, held_out)))
    return sources, common


def _without(corpus: Corpus, apart: list[Corpus], load: Callable[..., Corpus], name: str) -> Corpus:
    """Leaves out the files of the corpora `apart`, and then the copies of their documents."""
    files = [file for held_out in apart for file in held_out.files]
    if not {file.resolve() for file in files}.isdisjoint(file.resolve() for file in corpus.files):
        corpus = load(without=files)
    is_copy = np.isin(corpus.fingerprints(), np.concatenate([x.fingerprints() for x in apart]))
    if is_copy.all():
        raise UserError(f"every document of {name} is held out: name other files in eval.path")
    return corpus.subset(~is_copy) if is_copy.any() else corpus
