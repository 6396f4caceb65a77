"""From the command line's options to a model, its ranks and the text to measure it on."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from msa_dist.cluster.startup import choose_device, launched_ranks, start_ranks
from msa_dist.data import SequenceStream, load_corpus, load_tokenizer
from msa_dist.data.facts import FactWriter
from msa_dist.data.packing import Drawn, Piece, Pieces, read_batch
from msa_dist.engines import model
from msa_dist.errors import UserError
from msa_dist.evaluate.options import SetupOptions
from msa_dist.evaluate.runner import Document, Runner
from msa_dist.evaluate.tasks import filler_text
from msa_dist.models.load.weight_files import weight_files
from msa_dist.parallel import ContextParallel
from msa_dist.recipe import hub, model_config
from msa_dist.recipe.keys import MOST_FACTS, MOST_SEED, ModelRecipe, Recipe

FORMAT_VERSION = 1
_SETTINGS_DESCRIBED = ("pattern", "topk", "block_size", "index_candidates")


def require_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise UserError(f"{name} is {value}; it must be at least {least}")


def make_folder(folder: Path) -> Path:
    """Called before the work, so that no result is lost for want of a place to put it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to the folder {folder}: {error.strerror}") from None
    return folder


def _model_recipe(options: SetupOptions) -> ModelRecipe:
    if options.model is None:
        raise UserError("name a model: an export, or a hub name or folder")
    path = Path(options.model).expanduser()
    if (path / "recipe.yaml").exists() or (path / "state.json").exists():
        raise UserError(f"{path} holds a training run: first run msa-dist export {path} FOLDER")
    if path.is_file():
        raise UserError(f"{path} is a file: name the folder that holds the model")
    shared = ("tokenizer", "dtype", "topk", "block_size", "index_share", "index_candidates", "backend")
    return ModelRecipe(path=options.model, **{name: getattr(options, name) for name in shared})


class Setup:
    """Checks the options and reads the text. No weights are read until `start`."""

    def __init__(self, options: SetupOptions) -> None:
        require_at_least(1, sequences=options.sequences, head_degree=options.head_degree)
        if not 0 <= options.seed <= MOST_SEED:
            raise UserError(f"seed is {options.seed}; it must be at least 0 and at most {MOST_SEED:,}")
        if not 0 <= options.data.facts <= MOST_FACTS:
            raise UserError(f"data.facts is {options.data.facts}; it must be from 0 to {MOST_FACTS}")
        self.leads = launched_ranks()[0] == 0
        if not (self.leads and sys.stderr.isatty()):
            transformers.logging.disable_progress_bar()
        self._options, self._recipe = options, _model_recipe(options)
        self._device, self._named = choose_device(options.device, "device"), Recipe(model=self._recipe)
        if launched_ranks()[1] > 1 and hub.is_hub_name(options.model):  # so that only one asks the hub
            start_ranks(self._device)
        hub.use_snapshots(self._named)
        self._config = model_config.load_config(self._recipe)
        anatomy = model_config.examine(self._config)
        self.settings = model_config.msa_settings(self._recipe, self._config, anatomy)
        if launched_ranks()[1] > 1 and anatomy.unshardable:
            raise UserError(
                f"{self._config.model_type} cannot run under context parallelism, since "
                f"{anatomy.unshardable}: start one rank"
            )
        if not anatomy.full_layers:
            raise UserError("every layer of the model has a sliding window, so none is sparse to measure")
        if "F" not in self.settings.pattern:
            raise UserError("every layer of the model is dense: give an index_share that has an F")
        reach = self.settings.topk * self.settings.block_size
        self.seq_len = 4 * reach if options.seq_len is None else options.seq_len
        if self.seq_len <= reach:
            raise UserError(
                f"seq_len is {self.seq_len}, and a query sees topk × block_size = {reach} tokens, so "
                "attention would never be sparse: raise seq_len, or lower topk or block_size"
            )
        self._reach = getattr(self._config, "max_position_embeddings", None) or math.inf
        self.check_length(self.seq_len)
        self.tokenizer = load_tokenizer(model_config.tokenizer_name(self._recipe))
        corpus = load_corpus(options.data, self.tokenizer, self._config.vocab_size)
        self._stream = SequenceStream(corpus, packing="concatenate", seed=options.seed)
        self.documents, self.tokens = self._sample(), corpus.tokens

    def check_length(self, length: int) -> None:
        if length > self._reach:
            if model_config.learns_positions(self._config):
                raise UserError(f"the model has only {self._reach:,} positions: lower the length {length:,}")
            self.say(f"The model's config reaches {self._reach:,} tokens, and is measured beyond that")
            self._reach = math.inf  # so that it is said once

    def _sample(self) -> list[Document]:
        """Sequences of the full length only: a short one would pass for a sparse one that lost nothing."""
        corpus, length, most = self._stream.corpus, self.seq_len, self._options.sequences
        if self._options.concatenate:
            sequences: Sequence[Pieces] = self._stream.sample(min(most, corpus.tokens // length), length)
        else:
            # Every long document's first stretch comes before any document's second.
            order = np.random.RandomState(self._options.seed).permutation(len(corpus))
            sequences = [
                [Piece(int(document), start, start + length)]
                for start in range(0, most * length, length)
                for document in order[corpus.lengths[order] >= start + length][:most]
            ][:most]
        if not sequences:
            raise UserError(
                f"the data has no stretch of {length} tokens ({corpus.describe()}): lower seq_len, "
                "or make longer documents with --data.join_by or --concatenate true"
            )
        share, seed = self._options.data.facts, self._options.seed
        facts = FactWriter(self.tokenizer, share, self._config.vocab_size) if share else None
        batches = (
            read_batch([Drawn(self._stream, pieces, facts, f"sample {seed} {number}")])
            for number, pieces in enumerate(sequences)
        )
        return [{name: batch[name] for name in ("input_ids", "labels")} for batch in batches]

    def filler(self, length: int, trial: int) -> Tensor:
        return filler_text(self._stream.corpus, length, [self._options.seed, trial])

    def say(self, line: str) -> None:
        if self.leads:
            print(line, flush=True)

    def write(self, file: Path, results: dict[str, Any]) -> None:
        if self.leads:
            file.write_text(json.dumps(self.describe() | results, indent=1) + "\n", encoding="utf-8")

    def describe(self) -> dict[str, Any]:
        """What the results were measured on."""
        return {
            "format_version": FORMAT_VERSION,
            "model": self._options.model,
            "data": self._options.data.path,
            "facts": self._options.data.facts,
            "seed": self._options.seed,
            "seq_len": self.seq_len,
            "sequences": len(self.documents),
            **{name: getattr(self.settings, name) for name in _SETTINGS_DESCRIBED},
        }

    def original(self, path: str) -> Callable[[Runner], Runner]:
        """Checks the model that this one was made from, and returns what loads it beside a runner's."""
        named = Recipe(
            model=_model_recipe(SetupOptions(path, dtype=self._options.dtype, backend=self._options.backend))
        )
        recipe = named.model
        recipe.index_share, recipe.block_size = "D", self.settings.block_size
        hub.use_snapshots(named)
        config = model_config.load_config(recipe)
        if config.vocab_size != self._config.vocab_size:
            raise UserError(
                f"the original has a vocabulary of {config.vocab_size:,}, and the model of "
                f"{self._config.vocab_size:,}: name the model that this one was made from"
            )
        if self.seq_len > (reach := getattr(config, "max_position_embeddings", self.seq_len)):
            raise UserError(f"the original reaches only {reach:,} tokens: lower seq_len to that")
        hub.download_base(named)
        with model_config.blamed_on("original"):
            weight_files(str(recipe.path))

        def load(beside: Runner) -> Runner:
            dtype = model.weight_dtype(recipe, self._device)
            return Runner(model.build_model(recipe, config, dtype, trains=False).to(self._device), beside.cp)

        return load

    def start(self) -> Runner:
        """Meets the other ranks and loads the model."""
        options, device = self._options, self._device
        if launched_ranks()[1] > 1:
            start_ranks(device)
        try:
            cp = ContextParallel(strategy=options.strategy, head_degree=options.head_degree)
        except ValueError as error:
            raise UserError(str(error)) from None
        if (self.settings.index_heads or 1) % cp.head_degree:
            raise UserError(
                f"{cp.head_degree} ranks cannot split the model's {self.settings.index_heads} index heads: "
                "use the allgather or ring strategy, with a head_degree that divides them"
            )
        settings = self.settings
        self.say(
            f"{options.model}: layers {settings.pattern}, "
            f"top {settings.topk} of blocks of {settings.block_size}; "
            f"{len(self.documents)} × {self.seq_len:,} tokens on {cp.degree} {device.type} rank(s)"
        )
        hub.download_base(self._named)
        network = model.build_model(
            self._recipe, self._config, model.weight_dtype(self._recipe, device), trains=False
        )
        return Runner(network.to(device), cp)
