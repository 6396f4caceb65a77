"""A recipe's data, as the micro-batches of this rank's context-parallel group."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from msa_dist.checkpoints.checkpoint import Checkpoint
from msa_dist.data import Corpus, SequenceStream
from msa_dist.data.corpus import corpus_loader
from msa_dist.data.facts import FactWriter, can_write_facts
from msa_dist.data.mixture import Mixture
from msa_dist.data.packing import Drawn, read_batch
from msa_dist.data.sources import (
    Source,
    all_sources,
    load_sources,
    sources_of,
    stages_of,
    stream_of,
)
from msa_dist.data.tokenizer import takes_bytes
from msa_dist.errors import UserError
from msa_dist.integrations.deepspeed.sharding import Shard, Sharder
from msa_dist.plan.defaults import KEPT, DataSize
from msa_dist.recipe.keys import Recipe, StageRecipe
from msa_dist.recipe.model_config import tokenizer_is_known
from msa_dist.recipe.phases import Phase, batches_of

log = logging.getLogger(__name__)

_MOST_LEFT_OUT = 0.1  # of a source's records, for their length


class Data:
    """The streams of all stages.

    Args:
        kept_out: The share of documents that a resumed run has held out. They stay out even if not measured.
        begun: The digests of the sources that it has trained on.

    Attributes:
        stream: The first source's.
        held_out: The stream of `eval.path`, or else the first source's held-out documents.
        held_out_share: The share of the documents that is kept out of training.
    """

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Any,
        vocab_size: int,
        kept_out: float = 0.0,
        begun: Collection[str] = (),
    ) -> None:
        self._recipe, load = recipe, corpus_loader(tokenizer, vocab_size)
        self._begun = begun
        self._measures_own = recipe.eval.every > 0 and recipe.eval.path is None
        share = recipe.eval.fraction if self._measures_own else kept_out
        self.sources, common = load_sources(recipe, load, share, self._measures_own, begun)
        if self._measures_own and "eval.every" in recipe.chosen.left_out and recipe.is_open("eval.fraction"):
            drawn = (
                x for x, named in zip(self.sources, all_sources(recipe), strict=True) if not named.eval_path
            )
            if any(x.held_out and 9 * x.held_out.tokens > x.corpus.tokens for x in drawn):
                recipe.choose("eval.fraction", share := 0.0, "one document is over a tenth of a source")
                self.sources, common = load_sources(recipe, load, share, self._measures_own, begun)
        held_out = [(x, stream_of(recipe, x.held_out, held_out=True)) for x in self.sources if x.held_out]
        self.held_out_share = share if held_out else kept_out
        self._measured = held_out if recipe.eval.every else []
        self._common = None if common is None else stream_of(recipe, common, held_out=True)
        self._facts = _fact_writer(recipe, self.sources, tokenizer, vocab_size)
        self._streams = {source.digest: stream_of(recipe, source.corpus) for source in self.sources}
        self.mixture, self.stream = Mixture(self._streams), self._streams[self.sources[0].digest]
        self.held_out = self._common or next((stream for _, stream in self._measured), None)

    def size(self) -> DataSize:
        seq_len, streams = batches_of(self._recipe)[0].seq_len, self._streams.values()
        sequences = sum(x.sequences_in_a_pass(seq_len) for x in streams) if self._recipe.train.epochs else 0
        return DataSize(sequences, max(x.corpus.longest_masked_record(seq_len) for x in streams))

    def masked_tokens(self) -> set[int]:
        """Those that occur in a sample of each source's documents with masked labels."""
        found = set[int]()
        for corpus in (source.corpus for source in self.sources):
            masked = np.flatnonzero(corpus.masked)
            for document in masked[:: len(masked) // 64 + 1].tolist():
                found.update(np.unique(corpus.read(document, 0, corpus.lengths[document])[0]).tolist())
        return found

    def describe(self, phases: Sequence[Phase], reach: int) -> None:
        """Logs the sources, and refuses or warns where they do not suit the run.

        A sparse query sees `reach` tokens.
        """
        _log_sources(self.sources, self._measures_own)
        if self._common:
            log.info("Held out: %s", self._common.corpus.describe())
        recipe, concatenates = self._recipe, self._recipe.data.packing == "concatenate"
        if recipe.model.backend == "flash_msa" and any(source.corpus.masked.any() for source in self.sources):
            raise UserError(
                "model.backend flash_msa needs full sequences, which would cut answers from their prompts: "
                "leave model.backend out"
            )
        for source in self.sources:
            self._check_fit(source, [x for x in phases if source.digest in self.shares(x.stage)])
        for stage in stages_of(recipe):
            corpora = [source.corpus for source in self.sources if source.digest in self.shares(stage)]
            seq_len = (stage and stage.seq_len) or recipe.train.seq_len
            _warn_of_lengths(corpora, seq_len, concatenates, reach)
            only_chats = all(corpus.masked.all() for corpus in corpora)
            if self._facts is not None and not (only_chats and "data.facts" in recipe.chosen.left_out):
                _warn_of_few_facts(corpora, seq_len, concatenates, self._facts.least_length)

    def _check_fit(self, source: Source, phases: list[Phase]) -> None:
        corpus, name = source.corpus, source.name
        for phase in phases:
            if len(self.shares(phase.stage)) > 1 and 2 * corpus.tokens < phase.seq_len:
                raise UserError(
                    f"{name} has {corpus.tokens:,} tokens, under half a sequence of the {phase.name} phase, "
                    "so its share would take many nearly empty steps: list it in another source's path"
                )
            if not corpus.masked.any():
                continue
            lost = self._streams[source.digest].left_out(phase.seq_len)
            too_long = lost.picked(corpus.has_targets[lost.documents] & (lost.lengths > phase.seq_len))
            count, is_longest = len(too_long.lengths), phase is max(reversed(phases), key=lambda x: x.seq_len)
            cause = (
                f"{count:,} record(s) of {name} with masked labels are longer than the {phase.seq_len:,} "
                f"tokens of the {phase.name} phase"
            )
            is_many = is_longest and not self._begun and count > _MOST_LEFT_OUT * corpus.record_count()
            if is_many or lost.lengths.sum() == corpus.tokens:
                raise UserError(
                    f"{cause}, and no answer is cut from its prompt: raise {phase.key('seq_len')}, "
                    "or leave them out with data.max_tokens"
                )
            if count:
                log.warning("Left out there: %s", cause)
            if (unlabelled := len(lost.lengths) - count) and phase is phases[-1]:
                log.warning("Left out: %d record(s) of %s with no label", unlabelled, name)

    def shares(self, stage: StageRecipe | None) -> dict[str, float]:
        """Each source's share of a stage's tokens, by its digest."""
        named, shares = sources_of(self._recipe, stage), dict[str, float]()
        for wanted in named:
            digest = next(source.digest for source in self.sources if source.data == wanted.data)
            shares[digest] = shares.get(digest, 0.0) + wanted.weight / sum(x.weight for x in named)
        return shares

    def largest_corpus(self, stage: StageRecipe | None) -> Corpus:
        return max((self._streams[digest].corpus for digest in self.shares(stage)), key=lambda x: x.tokens)

    def go_to(self, checkpoint: Checkpoint) -> None:
        """Goes on from the checkpoint's place in each source."""
        state = checkpoint.progress.data
        assert state is not None
        if not state["segments"].keys() <= self._streams.keys():
            raise UserError(
                f"the run in {self._recipe.output_dir} has trained on a source that is now changed or gone: "
                "restore it and add a stage for the new data, or choose a new output_dir"
            )
        self.mixture.restore(state)

    def take(self, phase: Phase) -> list[Drawn]:
        seed = f"{self._recipe.seed} {self.mixture.tokens_taken}"
        sequences = self.mixture.take(self.shares(phase.stage), phase.batch_size, phase.seq_len)
        return [
            x._replace(
                facts=self._facts, quotes=self._recipe.data.quotes, reach=phase.reach, seed=f"{seed} {number}"
            )
            for number, x in enumerate(sequences)
        ]

    def measure(self, phase: Phase, evaluate: Callable[[list[Drawn]], dict[str, float]]) -> dict[str, float]:
        """Each source's held-out loss. The whole is that of `eval.path`, or their mean by shares."""

        def of(stream: SequenceStream) -> dict[str, float]:
            if sequences := stream.sample(self._recipe.eval.sequences, phase.seq_len):
                return evaluate([Drawn(stream, x) for x in sequences])
            log.warning("No held-out record fits in %d tokens, so they give no eval_loss", phase.seq_len)
            return {}

        shares = self.shares(phase.stage)
        each = [(source, results) for source, stream in self._measured if (results := of(stream))]
        # Sources with equal content have one share between them.
        weighed = {x.digest: (shares[x.digest], results) for x, results in each if x.digest in shares}
        whole = of(self._common) if self._common else _weighted_mean(list(weighed.values()))
        if len(self.sources) == 1 and not self._common:
            return whole
        return whole | {f"eval_loss/{source.name}": results["eval_loss"] for source, results in each}


def _weighted_mean(terms: Sequence[tuple[float, Mapping[str, float]]]) -> dict[str, float]:
    total, keys = sum(weight for weight, _ in terms), terms[0][1] if terms else ()
    return {key: sum(weight / total * results[key] for weight, results in terms) for key in keys}


def _log_sources(sources: list[Source], measures_own: bool) -> None:
    for source in sources:
        of = f" of {source.name}" if len(sources) > 1 else ""
        log.info("Data%s: %s", of, source.corpus.describe())
        if source.held_out is not None:
            log.info("Held out%s: %s", of, source.held_out.describe())
        elif measures_own:
            log.warning(
                "No held-out loss%s: the data has too few documents or trains in another source, and there "
                "is no eval.path",
                of,
            )


def _fact_writer(recipe: Recipe, sources: list[Source], tokenizer: Any, vocab_size: int) -> FactWriter | None:
    if not recipe.data.facts:
        return None
    has_text, can_write = any(x.corpus.has_text() for x in sources), can_write_facts(tokenizer)
    # "bytes" may only stand in for the missing tokenizer of a model whose data is token ids.
    stands_in = takes_bytes(tokenizer) and not has_text
    if recipe.chosen.reasons.get("data.facts", KEPT) != KEPT and (stands_in or not can_write):
        recipe.data.facts = 0.0
        recipe.chosen.reasons["data.facts"] = "no tokenizer can write them for this model"
        return None
    if not tokenizer_is_known(recipe.model, has_text=has_text):
        raise UserError(
            "data.facts writes text, but the data is token ids of an unknown tokenizer: "
            "name it in model.tokenizer, or set data.facts to 0"
        )
    if not can_write:
        raise UserError("data.facts writes English, for which the tokenizer lacks tokens: set it to 0")
    return FactWriter(tokenizer, recipe.data.facts, vocab_size)


def _warn_of_few_facts(corpora: list[Corpus], seq_len: int, concatenates: bool, least: int) -> None:
    def mostly_takes_facts(corpus: Corpus) -> bool:
        takers = ~corpus.masked & (concatenates | (corpus.lengths >= least))
        return seq_len >= least and 2 * corpus.lengths[takers].sum() >= corpus.tokens

    if not any(map(mostly_takes_facts, corpora)):
        log.warning(
            "Sequences of %d tokens will get few facts or none: data.facts needs documents of about %d "
            "tokens without masked labels. Use longer ones, a larger share, or data.packing concatenate",
            *(seq_len, least),
        )


def _warn_of_lengths(corpora: list[Corpus], seq_len: int, concatenates: bool, reach: int) -> None:
    longest = max(int(corpus.lengths.max()) for corpus in corpora)
    if not concatenates and longest < seq_len / 2:
        log.warning(
            "No document is long: the longest has %d tokens, and a sequence %d. The model will learn nothing "
            "about longer ranges; join records with data.join_by, or set data.packing to concatenate",
            longest,
            seq_len,
        )
    if (seq_len if concatenates else min(longest, seq_len)) <= reach:
        log.warning("Attention will never be sparse: topk × block_size is %d tokens, a whole document", reach)


def name_records(sequences: Sequence[Drawn], most: int = 8) -> str:
    """Where the sequences' pieces begin."""
    pieces = [(drawn.stream.corpus, piece) for drawn in sequences for piece in drawn.pieces]
    named = dict.fromkeys(corpus.locate(piece.document, piece.start) for corpus, piece in pieces[:most])
    return ", ".join(named) + f" and {len(pieces) - most} more" * (len(pieces) > most)


def deal(sequences: Sequence[Drawn], sharder: Sharder, micro_batch_size: int) -> list[Shard]:
    """Reads this group's share of a step's sequences. All groups get equally many micro-batches."""
    own = sequences[sharder.data_rank :: sharder.data_size]
    most = len(sequences[:: sharder.data_size])
    parts = [own[start : start + micro_batch_size] for start in range(0, most, micro_batch_size)]
    return sharder.shard([read_batch(part) if part else None for part in parts])
