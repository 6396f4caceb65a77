"""A run's `output_dir`: who owns it, what it resumes from, and its saves."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from msa_dist.checkpoints import engine_state, identity, migrate
from msa_dist.checkpoints.checkpoint import Checkpoint, Progress, newest_checkpoint
from msa_dist.checkpoints.ownership import owning
from msa_dist.checkpoints.saver import Saver
from msa_dist.cluster.ranks import failing_together, from_every_rank
from msa_dist.cluster.shared_storage import check_shared
from msa_dist.data.sources import Source
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.model_config import is_pretrained, load_config


class RunFolder:
    """A run's folder, as one rank sees it. The methods after `identify` are collective.

    Attributes:
        checkpoint: The one to resume from, until `restore` has loaded it.
        held_out: The share of the documents that the run has kept out of training so far.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.path = recipe, Path(recipe.output_dir)
        newest = newest_checkpoint(self.path)
        self.checkpoint = migrate.upgraded(newest) if newest else None
        self.held_out: float = (
            self.checkpoint.state["identity"][identity.HELD_OUT] if self.checkpoint else 0.0
        )
        self._saver: Saver | None = None

    def model_config(self) -> Any:
        """The transformers config of the run's model."""
        model = self._recipe.model
        return migrate.resumed_config(self.checkpoint, model) if self.checkpoint else load_config(model)

    def identify(self, run: dict[str, Any], sources: Sequence[Source]) -> None:
        """Raises if the folder holds another run than that of this `run_identity`.

        `sources` are all stages' data, on which the ranks must agree.
        """
        self._identity, self._sources = run, sources
        if self.checkpoint:
            migrate.carry_over_data(self.checkpoint, self._recipe, sources)
            identity.check_same_run(self.path, self.checkpoint.state["identity"], run)

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Claims the folder and settles `checkpoint`. At the end it waits for the last save."""
        with owning(self.path) as self.check_ownership:
            if self._recipe.checkpoint.every:
                check_shared(self.path, "output_dir")
            self._take_first_ranks_checkpoint()
            step = self.checkpoint.progress.step if self.checkpoint else 0
            digests = [source.digest for source in self._sources]
            identity.check_ranks_agree(self._recipe, self._identity | {"the sources": digests}, step)
            self._check_base()
            try:
                yield
            except UserError:  # perhaps on this rank alone, so no collective may follow
                if self._saver is not None:
                    self._saver.finish_own_files()
                raise
            self.wait()

    def _take_first_ranks_checkpoint(self) -> None:
        """Takes rank 0's newest checkpoint: the last owner may have saved again, and NFS listings lag."""
        newest = None
        with failing_together():
            if dist.get_rank() == 0:
                newest = newest_checkpoint(self.path, known=self.checkpoint)
        name = from_every_rank(newest and newest.folder.name)[0]
        with failing_together():
            if name is None:
                self.checkpoint = None
            elif self.checkpoint is None or self.checkpoint.folder.name != name:
                self.checkpoint = migrate.upgraded(Checkpoint(self.path / "checkpoints" / name))
                self.identify(self._identity, self._sources)

    def _check_base(self) -> None:
        model, state = self._recipe.model, self.checkpoint.state if self.checkpoint else {}
        known = state.get("base")
        self._base = identity.base_weights(model.path if is_pretrained(model) else None, known)
        if state and known is None:  # format 1 knows only where the base was
            was = state["recipe"]["model"]["path"]
            if was not in (None, model.path) and all(from_every_rank(any(Path(was).glob("*.safetensors")))):
                known = identity.base_weights(was)
        if known is not None:
            was, now = ({identity.BASE_WEIGHTS: base["digest"]} for base in (known, self._base))
            identity.check_same_run(self.path, was, now)

    def start_saving(self) -> None:
        settings = {
            "recipe": dataclasses.asdict(self._recipe),
            "identity": self._identity,
            "sources": {source.digest: identity.source_identity(source.corpus) for source in self._sources},
            "base": self._base,
        }
        self._saver = Saver(self._recipe, settings, self.checkpoint, self.check_ownership)

    def describe(self, files: Callable[[], dict[str, bytes]]) -> None:
        """Sets the config and tokenizer files of the saves from now on."""
        assert self._saver is not None
        self._saver.wait()
        with failing_together():
            if dist.get_rank() == 0:
                self._saver.description = files()

    def restore(self, engine: Engine, idle_step: Callable[[], object]) -> None:
        """Loads the checkpoint. `idle_step` changes no weight, but makes the optimizer allocate its state."""
        if self.checkpoint is None:
            return
        with failing_together():
            engine_state.load_weights(engine, self.checkpoint)
        engine_state.spread_weights(engine)
        idle_step()
        with failing_together():
            engine_state.load_moments(engine, self.checkpoint)
        self.checkpoint = None

    def expect_a_save(self, progress: Progress, engine: Engine) -> None:
        """Starts writing this engine's frozen weights, ahead of its first save."""
        assert self._saver is not None
        self._saver.write_frozen_ahead(progress.step, engine_state.parts_to_save(engine))

    def save(self, progress: Progress, engine: Engine) -> None:
        assert self._saver is not None
        self._saver.save(progress, engine_state.parts_to_save(engine))

    def is_troubled(self) -> bool:
        """Whether this rank's save failed or its claim is lost. Then all ranks must call `raise_trouble`."""
        try:
            self.check_ownership()
        except UserError:
            return True
        return self._saver is not None and self._saver.has_failed

    def raise_trouble(self) -> None:
        self.wait()
        with failing_together():
            self.check_ownership()

    def wait(self) -> None:
        if self._saver is not None:
            self._saver.wait()
