"""A run's `output_dir`: who owns it, what it resumes from, and its saves."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
import yaml

from msa_dist.checkpoints import engine_state, identity, migrate
from msa_dist.checkpoints.checkpoint import Checkpoint, complete_checkpoints, newest_checkpoint
from msa_dist.checkpoints.saver import Saver
from msa_dist.cluster import claim
from msa_dist.cluster.ranks import check_shared, failing_together, from_every_rank
from msa_dist.data.sources import Source
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from msa_dist.recipe.keys import DEVICE_KEYS, Recipe
from msa_dist.recipe.model_config import has_towers, is_pretrained, load_config

log = logging.getLogger(__name__)

_HEADER = "# Written by msa-dist, which chose what its recipe left out:"


class RunFolder:
    """A run's folder, as one rank sees it. The methods after `identify` are collective.

    Attributes:
        checkpoint: The one to resume from, until `restore` has loaded it.
        stored_recipe: That checkpoint's.
        held_out: The share of the documents that the run has kept out of training so far.
        saver: Writes the checkpoints while the folder is `owned`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.path = recipe, Path(recipe.output_dir)
        newest = newest_checkpoint(self.path)
        self.checkpoint = migrate.upgraded(newest) if newest else None
        state = self.checkpoint.state if self.checkpoint else None
        self.held_out: float = state["identity"][identity.HELD_OUT] if state else 0.0
        self.stored_recipe = state["recipe"] if state else None

    def _recipe_to_store(self) -> dict[str, Any]:
        """With the folder's first name, by which a copy of the folder knows the run's own recipe file."""
        stored = self._recipe.stored()
        return stored | {"output_dir": (self.stored_recipe or stored)["output_dir"]}

    def write_recipe(self, choices: list[str]) -> None:
        """Writes a recipe that repeats or resumes the run, but never over one of the user's."""
        recipe = self._recipe.stored()
        del recipe["output_dir"], recipe["chosen"]
        for key in {*DEVICE_KEYS, "train.steps"}.intersection(self._recipe.chosen.left_out):
            section, name = key.split(".")
            recipe[section][name] = None
        comments = [_HEADER, *(f"#   {line}" for line in choices)]
        for file in (self.path / "recipe.yaml", self.path / "recipe.used.yaml"):
            is_ours = file.exists() and file.read_bytes().startswith(_HEADER.encode())
            if not file.exists() or (is_ours and not any(map(file.samefile, self._recipe.files))):
                text = "\n".join([*comments, yaml.safe_dump(recipe, sort_keys=False)])
                file.write_text(text, encoding="utf-8")
                return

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
        own = claim.Claim(self.path / ".claims")
        with contextlib.ExitStack() as held:
            with failing_together():
                if dist.get_rank() == 0:
                    _take(own, self.path)
                    held.callback(own.release)
            if self._recipe.checkpoint.every:
                check_shared(self.path, "output_dir")
            self._take_first_ranks_checkpoint()
            step = self.checkpoint.progress.step if self.checkpoint else 0
            digests = [source.digest for source in self._sources]
            identity.check_ranks_agree(self._recipe, self._identity | {"the sources": digests}, step)
            settings = {
                "identity": self._identity,
                "sources": {x.digest: identity.source_identity(x.corpus) for x in self._sources},
                "base": self._checked_base(),
            }
            self.saver = Saver(
                self._recipe, lambda: settings | {"recipe": self._recipe_to_store()}, self.checkpoint, own
            )
            try:
                yield
            except UserError:  # perhaps on this rank alone, so no collective may follow
                self.saver.finish_own_files()
                raise
            self.saver.wait()

    def _take_first_ranks_checkpoint(self) -> None:
        """Takes rank 0's newest checkpoint: the last owner may have saved again, and NFS listings lag."""
        names = from_every_rank([folder.name for folder in complete_checkpoints(self.path)[-1:]])[0]
        with failing_together():
            if not names:
                self.checkpoint = None
            elif self.checkpoint is None or self.checkpoint.folder.name != names[0]:
                self.checkpoint = migrate.upgraded(Checkpoint(self.path / "checkpoints" / names[0]))
                self.identify(self._identity, self._sources)

    def _checked_base(self) -> dict[str, Any]:
        """The `base_weights` of the recipe's model. Raises if the run began with others."""
        model, state = self._recipe.model, self.checkpoint.state if self.checkpoint else {}
        known = state.get("base")
        base = identity.base_weights(model.path if is_pretrained(model) else None, known)
        if state and known is None:  # format 1 knows only where the base was
            was = state["recipe"]["model"]["path"]
            if was not in (None, model.path) and all(from_every_rank(any(Path(was).glob("*.safetensors")))):
                known = identity.base_weights(was)
        if known is not None:
            was, now = ({identity.BASE_WEIGHTS: x["digest"]} for x in (known, base))
            identity.check_same_run(self.path, was, now)
        # An export must know this even if the base is gone.
        return base | {"multimodal": True} if has_towers(model) else base

    def restore(self, engine: Engine, idle_step: Callable[[], object]) -> None:
        """Loads the checkpoint, if one is still to be loaded."""
        if self.checkpoint is not None:
            engine_state.restore(engine, self.checkpoint, idle_step)
            self.checkpoint = None


def _take(own: claim.Claim, output_dir: Path) -> None:
    """Claims the folder for this job. It waits only to learn whether an earlier holder is dead."""
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"output_dir cannot be made: {error}") from None
    told = False
    while not own.attempt():
        if own.rival:
            raise UserError(
                f"{output_dir} is in use by another job ({own.rival}): stop it, or choose a new output_dir"
            )
        if not told:
            log.info("Waiting up to %.0f s to see if the job in %s still runs", claim.SILENCE_S, output_dir)
            told = True
        time.sleep(claim.HEARTBEAT_S / 4)
