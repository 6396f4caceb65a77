"""A recipe's data, as the micro-batches of this rank's context-parallel group."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msa_dist.integrations.deepspeed.sharding import Shard, Sharder
from msa_dist.train.data import Corpus, SequenceStream, load_corpus
from msa_dist.train.data.packing import Pieces
from msa_dist.train.recipe import Recipe

log = logging.getLogger(__name__)


class Data(NamedTuple):
    stream: SequenceStream
    held_out: SequenceStream | None
    held_out_share: float  # of `data.path`'s documents


def load_streams(
    recipe: Recipe,
    tokenizer: Any,
    vocab_size: int,
    reach: int,
    *,
    kept_out: float = 0.0,
    as_format_1: bool = False,
) -> Data:
    """`reach` is the most tokens that a sparse query sees.

    A resumed run has `kept_out` a share of its documents, which stay out even if they are no longer measured.
    """
    data, held_out = recipe.data, None
    corpus = load_corpus(data, tokenizer, vocab_size, as_format_1=as_format_1)
    measures_own = recipe.eval.every > 0 and recipe.eval.path is None
    share = recipe.eval.fraction if measures_own else kept_out
    if share and len(corpus) > 1:
        corpus, own = corpus.split(share, recipe.seed)
        held_out = own if measures_own else None
    elif measures_own:
        log.warning("No held-out loss: the data is a single document, and there is no eval.path")
        share = kept_out
    if recipe.eval.path is not None:
        others = replace(data, path=recipe.eval.path)
        held_out = load_corpus(others, tokenizer, vocab_size, as_format_1=as_format_1)
    log.info("Data: %s", corpus.describe())
    _warn_unless_long(corpus, recipe, reach)
    stream = SequenceStream(corpus, packing=data.packing, seed=recipe.seed if data.shuffle else None)
    if held_out is None:
        return Data(stream, None, share)
    log.info("Held out: %s", held_out.describe())
    return Data(stream, SequenceStream(held_out, packing=data.packing, seed=recipe.seed), share)


def _warn_unless_long(corpus: Corpus, recipe: Recipe, reach: int) -> None:
    seq_len, longest = recipe.train.seq_len, int(corpus.lengths.max())
    if recipe.data.packing != "concatenate" and longest < seq_len / 2:
        log.warning(
            "No document is long: the longest has %d tokens, and a sequence %d. The model will learn nothing "
            "about longer ranges; join records with data.join_by, or set data.packing to concatenate",
            longest,
            seq_len,
        )
    if (seq_len if recipe.data.packing == "concatenate" else min(longest, seq_len)) <= reach:
        log.warning("Attention will never be sparse: topk × block_size is %d tokens, a whole document", reach)


def deal(
    stream: SequenceStream, sequences: Sequence[Pieces], sharder: Sharder, micro_batch_size: int
) -> list[Shard]:
    """Reads this group's share of a step's sequences. All groups get equally many micro-batches."""
    own = sequences[sharder.data_rank :: sharder.data_size]
    most = len(sequences[:: sharder.data_size])
    parts = [own[start : start + micro_batch_size] for start in range(0, most, micro_batch_size)]
    return sharder.shard([stream.read(part) if part else None for part in parts])
