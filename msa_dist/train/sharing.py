"""Finds, between two steps of a run, the indexers that its model can best do without."""

from dataclasses import replace
from random import Random
from typing import Any

from msa_dist.data import Corpus
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from msa_dist.evaluate import many
from msa_dist.evaluate.options import ManyOptions, WeightedTaskOptions
from msa_dist.evaluate.runner import Document
from msa_dist.evaluate.search import greedy_search
from msa_dist.evaluate.tasks import filler_text
from msa_dist.integrations.deepspeed.sharding import Shard, Sharder
from msa_dist.models.conversion import conversion_of
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.model_config import tokenizer_is_known
from msa_dist.recipe.phases import Phase
from msa_dist.train.batches import Data

_LEAST_TOKENS = 2048  # of a sequence with room for the questions


def check_searches(recipe: Recipe, phases: list[Phase], data: Data) -> None:
    for phase in (x for x in phases if x.stage and x.stage.indexers and not x.dense):
        corpus = data.largest_corpus(phase.stage)
        for fails, remedy in (
            (phase.seq_len < _LEAST_TOKENS, f"raise its seq_len to {_LEAST_TOKENS:,} or more"),
            (corpus.tokens < phase.seq_len, "give one of its sources a sequence of text or more"),
            (not tokenizer_is_known(recipe.model, has_text=corpus.has_text()), "name model.tokenizer"),
        ):
            if fails:
                raise UserError(f"{phase.name} cannot search for its indexers: {remedy}")


def search_pattern(
    engine: Engine, sharder: Sharder, corpus: Corpus, tokenizer: Any, seq_len: int, indexers: int
) -> str:
    """Collective. As `msa-dist search-share --lazy true`, on the training text."""
    texts = [filler_text(corpus, seq_len, [0, trial]) for trial in range(many.USUAL_TRIALS)]
    needles, quotes = (
        [test(tokenizer, text, ManyOptions.count, Random(f"search {n}")) for n, text in enumerate(texts)]
        for test in (many.needles, many.quotes)
    )

    def dealt(documents: list[Document]) -> list[Shard]:
        own, most = documents[sharder.data_rank :: sharder.data_size], len(documents[:: sharder.data_size])
        return sharder.shard([*own, *[None] * (most - len(own))])

    terms = [
        (1.0, dealt([{"input_ids": text} for text in texts])),
        (WeightedTaskOptions.weight, dealt([prompt.document for prompt in needles])),
        (WeightedTaskOptions.weight, dealt(list(map(many.only_repeats, quotes)))),
    ]

    def loss(pattern: str, shards: list[Shard]) -> float:
        shards = [replace(x, inputs=x.inputs | {"index_share": pattern, "index_loss": False}) for x in shards]
        return engine.evaluate(shards, dense=False)["eval_loss"]

    def loss_of(pattern: str) -> float:
        return sum(weight * loss(pattern, shards) for weight, shards in terms)

    *_, last = greedy_search(conversion_of(engine.model).settings.pattern, loss_of, indexers, lazy=True)
    return last.pattern
