"""Brings a checkpoint up to date when a run resumes from it. No file changes: the next save has the result.

Weights, optimizer state and step need nothing. The place in the data does, in two cases:

- Runs that began before format 3 shuffled a pass's sequences in another order.
- A newer reader may turn the same files into other tokens.

Either way, the run goes on with what was left of its current pass.
"""

import dataclasses
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from msa_dist.checkpoints import identity
from msa_dist.checkpoints.checkpoint import FORMAT_VERSION, STATE, Checkpoint
from msa_dist.checkpoints.description import stored_config, stored_tokenizer
from msa_dist.data import Corpus, cache
from msa_dist.data.cutting import cuts_of
from msa_dist.data.packing import Period, SequenceStream
from msa_dist.data.sources import Source, stream_of
from msa_dist.errors import UserError
from msa_dist.models.m3 import M3
from msa_dist.models.settings import checkpoint_settings
from msa_dist.recipe.keys import STANDARD_LIBRARY, ModelRecipe, Recipe
from msa_dist.recipe.model_config import load_config, split_rope
from msa_dist.recipe.paths import expanded

log = logging.getLogger(__name__)

_READER_OF_FORMAT = {2: 2, 3: 4}  # a run that began in format 1 kept reader 1
_ALIKE_ON_TEXT = {2, 4, 5}  # these readers give plain text the same tokens
_UNKNOWN = "unknown"  # the digest of format 1's data
_READING_KEYS = ("include", "text_key", "join_by", "min_tokens", "max_tokens")


def upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Fills in the entries of the checkpoint's state that its format lacks."""
    state, progress = checkpoint.state, checkpoint.progress
    state["recipe"]["data"] = {"facts": 0.0, "quotes": 0.0} | state["recipe"]["data"]
    state["recipe"]["model"].setdefault("local_blocks", None)
    if state["format_version"] == FORMAT_VERSION:
        return checkpoint
    if state["format_version"] == 1:
        state["identity"] = _identity_of_format_1(checkpoint)
    recipe, first = state["recipe"], state["identity"][identity.DATA_DIGEST]
    if recipe["data"]["path"] is None and not recipe["data"].get("sources"):
        recipe["data"]["path"] = STANDARD_LIBRARY  # which was the default
    in_warmup = progress.step <= recipe["warmup"]["steps"]
    seq_len = (in_warmup and recipe["warmup"]["seq_len"]) or recipe["train"]["seq_len"]
    data = progress.data or {"shares": {}, "starts": {}}
    data["segments"] = data.pop("stretches", {first: [[0, False, progress.position]]})
    for period in data["segments"].get(first, ()):
        if not period[0]:  # only the position was stored
            period[:2] = seq_len, recipe["data"]["packing"] == "whole"
    checkpoint.progress = replace(progress, data=data)

    began = state.get("first_format", 1)
    documents, tokens = map(int, re.findall(r"\d+", state["identity"][identity.DATA_SIZE].replace(",", "")))
    reader = 1 if began == 1 else _READER_OF_FORMAT[state["format_version"]]
    state["sources"] = {digest: {"reader": reader} for digest in (first, *data["segments"])}
    state["sources"][first] |= {"documents": documents, "tokens": tokens, "old_order": began < 3}
    return checkpoint


def _identity_of_format_1(checkpoint: Checkpoint) -> dict[str, Any]:
    """Format 1 stored the recipe's settings in place of the config, and no digest of the data."""
    stored, config = checkpoint.state["identity"], stored_config(checkpoint)
    model = identity.model_identity(
        config, checkpoint_settings(config), stored["model.lora"], stored_tokenizer(checkpoint)
    )
    # Loading and converting rewrote these, and a run's identity is taken before that.
    rewritten = ("tie_word_embeddings", *(("index_", "layer_types") if config.model_type == M3 else ()))
    model = {key: x for key, x in model.items() if not key.removeprefix("the model's ").startswith(rewritten)}
    kept = {key: stored[key] for key in ("seed", "train.optimizer", "data.shuffle", identity.DATA_SIZE)}
    asked = checkpoint.state["recipe"]["eval"]
    held_out = asked["fraction"] if asked["every"] and asked["path"] is None else 0.0
    return model | kept | {identity.HELD_OUT: held_out, identity.DATA_DIGEST: _UNKNOWN}


def resumed_config(checkpoint: Checkpoint, model: ModelRecipe) -> Any:
    """The model's config, with the RoPE that the run has trained with if its RoPE settings are unchanged."""
    was = checkpoint.state["recipe"]["model"]
    unscaled, settings = split_rope(model)
    if not settings or settings != split_rope(replace(model, config=was["config"], rope=was["rope"]))[1]:
        return load_config(model)
    rope = checkpoint.state["identity"].get(identity.ROPE)
    try:
        config = load_config(model)
        if getattr(config, "rope_parameters", None) == rope:
            return config
        today = f"give it {config.rope_parameters}"
    except UserError as error:
        today = f"be refused ({error})"
    config = load_config(unscaled)
    config.rope_parameters = rope
    config.max_position_embeddings = stored_config(checkpoint).max_position_embeddings
    log.warning("The run keeps its RoPE, %s. For a new run, these settings would %s", rope, today)
    return config


def carry_over_data(checkpoint: Checkpoint, recipe: Recipe, sources: Sequence[Source]) -> None:
    """Moves the stored place in each source to today's tokens and order. Changed data stays unmatched."""
    state, data = checkpoint.state, checkpoint.progress.data
    assert data is not None
    known = {source.digest: source for source in sources}
    new = {digest: source for digest, source in known.items() if digest not in state["sources"]}
    for digest, was in state["sources"].items():
        candidates = list(new.values())[: None if "inputs" in was else 1]  # without a digest, by their order
        same = (x for x in candidates if _has_same_files(checkpoint, recipe, digest, x))
        source = known.get(digest) or next(same, None)
        if source is None or (source.digest == digest and not was.get("old_order")):
            continue
        new.pop(source.digest, None)
        if state["identity"][identity.DATA_DIGEST] == digest:
            state["identity"] |= identity.data_identity(source.corpus)
        for table in data.values():
            if digest in table:
                table[source.digest] = table.pop(digest)
        if periods := [Period(*x) for x in data["segments"].get(source.digest, ())]:
            moved = _carried_over(recipe, source, periods, was)
            data["segments"][source.digest] = [moved]
            if source.digest in data["starts"]:
                data["starts"][source.digest] += moved.end - periods[-1].end


def _has_same_files(checkpoint: Checkpoint, recipe: Recipe, digest: str, source: Source) -> bool:
    """Whether `source`, though its digest is new, is made of the files and settings of a stored one."""
    was, corpus = checkpoint.state["sources"][digest], source.corpus
    if digest == _UNKNOWN and (was["documents"], was["tokens"]) == (len(corpus), corpus.tokens):
        return True  # all that format 1 knows
    readers = {was["reader"], cache.READER_VERSION}
    if len(readers) == 1 or (readers <= _ALIKE_ON_TEXT and _is_plain_text(checkpoint, corpus)):
        return False
    if "inputs" in was:
        same = was["inputs"] == corpus.inputs
    elif not (same := _looks_untouched(checkpoint, recipe, source)):
        log.warning(
            "This version may read %s differently, and the checkpoint has no digest of its files. If they "
            "are unchanged, name them as the run did, and touch %s so that it is newer than they are",
            *(source.name, checkpoint.folder / STATE),
        )
    if same:
        log.warning(
            "This version reads the files of %s into other tokens: %s. The place in them is an estimate",
            *(source.name, corpus.describe()),
        )
    return same


def _is_plain_text(checkpoint: Checkpoint, corpus: Corpus) -> bool:
    """With no conversation, and no chat tokenizer, whose end token reader 5 replaces."""
    is_text = corpus.records["from_text"].all() and corpus.closing_token() is None
    return bool(is_text) and not stored_tokenizer(checkpoint).chat_template


def _looks_untouched(checkpoint: Checkpoint, recipe: Recipe, source: Source) -> bool:
    """Whether the data settings are the stored ones, and no file or folder is newer than the checkpoint."""

    def settings(recipe: dict[str, Any]) -> list[Any]:
        data, stages = recipe["data"], [stage["data"] for stage in recipe.get("stages", ())]
        reading = [expanded(data["path"]), data.get("sources", []), *map(data.get, _READING_KEYS)]
        return [reading, *(stages or [None])]

    pairs = zip(settings(checkpoint.state["recipe"]), settings(dataclasses.asdict(recipe)), strict=False)
    paths = source.data.path or []
    named = {Path(path).absolute() for path in ([paths] if isinstance(paths, str) else paths)}
    files = set(source.corpus.files)
    newest = max(path.stat().st_mtime for path in files | {file.parent for file in files - named})
    return all(was == now for was, now in pairs) and newest <= (checkpoint.folder / STATE).stat().st_mtime


def _carried_over(recipe: Recipe, source: Source, periods: list[Period], was: dict[str, Any]) -> Period:
    """One period in place of the stored ones, which leaves of the current pass what they left."""
    name, corpus = source.name, source.corpus
    tokens = was.get("tokens", corpus.tokens)
    number, offset = divmod(periods[-1].end, tokens)
    line = stream_of(recipe, corpus).documents_of_pass(number)[0]
    if not offset or was.get("documents", len(corpus)) != len(corpus):
        bounds = np.array([offset * corpus.tokens // tokens, corpus.tokens])
    else:
        old = stream_of(recipe, _as_it_was(corpus, tokens))
        old_line = old.documents_of_pass(number)[0]
        if was.get("old_order"):
            bounds = _left_in_old_order(old, number, offset, periods[-1])
        else:
            bounds = old_line.bounds_of(old.left_of_pass(number, periods)[0])
        bounds = np.interp(bounds, old_line.edges(), line.edges()).round().astype(np.int64)
    left = line.within(bounds)
    log.info(
        "Migrated the place in %s: pass %d goes on with the %d of %d documents that it has not finished",
        *(name, number + 1, len(np.unique(left.documents)), len(corpus)),
    )
    if was.get("documents", len(corpus)) != len(corpus):
        log.warning(
            "%s had %d documents, so only the share of the pass carries over: some documents will repeat, "
            "some wait for the next pass, and held-out ones are drawn anew",
            *(name, was["documents"]),
        )
    return Period.leaving(bounds, end=(number + 1) * corpus.tokens - int(left.lengths.sum()))


def _as_it_was(corpus: Corpus, tokens: int) -> Corpus:
    """Enough of the old corpus to cut it into sequences, with a record for each document."""
    records = np.zeros(len(corpus), corpus.records.dtype)
    records["length"] = lengths = _estimated_lengths(corpus.lengths, tokens)
    records["labelled"] = np.where(corpus.masked, 1, lengths)
    edges = np.append(0, lengths.cumsum())
    return replace(corpus, records=records, edges=edges, starts=edges[:-1], lengths=lengths)


def _estimated_lengths(lengths: np.ndarray, total: int) -> np.ndarray:
    """Lengths with the sum `total`. Exact if every document has lost equally many tokens."""
    lost = total - lengths.sum()
    shares = np.append(0, np.ones_like(lengths) if lost >= 0 else lengths - 1).cumsum()
    return lengths + np.diff((shares * (lost / shares[-1])).round().astype(np.int64))


def _left_in_old_order(stream: SequenceStream, number: int, offset: int, last: Period) -> np.ndarray:
    """The bounds of what follows `offset`, if a pass's sequences but the last are shuffled at once."""
    line, permute = stream.documents_of_pass(number)
    cuts = cuts_of(line.edges(), last.seq_len, last.whole)
    order = np.append(permute(len(cuts) - 2), len(cuts) - 2)
    left = order[np.diff(cuts)[order].cumsum() > offset]
    return np.sort(np.append(cuts[left], cuts[left + 1]))
