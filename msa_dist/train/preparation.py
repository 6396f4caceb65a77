"""Makes a whole recipe of the user's, and checks all that can be checked without a model."""

import copy
import logging
from dataclasses import replace
from typing import Any

from msa_dist.checkpoints.identity import run_identity
from msa_dist.checkpoints.run_folder import RunFolder
from msa_dist.cluster.ranks import failing_together
from msa_dist.cluster.startup import (
    choose_device,
    launched_ranks,
)
from msa_dist.data import load_tokenizer
from msa_dist.engines import model, pipeline_stages
from msa_dist.engines.deepspeed_config import deepspeed_config
from msa_dist.engines.distillation import taught_phases
from msa_dist.engines.token_rows import untrained_token
from msa_dist.integrations.vllm import servable
from msa_dist.models.m3 import M3
from msa_dist.plan import checks, defaults
from msa_dist.plan.hardware import found_cluster
from msa_dist.plan.host import host_use
from msa_dist.plan.placement import Placer
from msa_dist.recipe import hub, model_config
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import batches_of, phases_of
from msa_dist.recipe.rope_scaling import REACH
from msa_dist.recipe.stage_rope import rope_of_phases
from msa_dist.train.batches import Data
from msa_dist.train.metrics import MONITORS
from msa_dist.train.sharing import check_searches

log = logging.getLogger(__name__)


class Preparation:
    """All ranks make one. They wait for each other only at the start, before any data is read.

    Attributes:
        recipe: A copy, in which every key has its value but perhaps the indexers' rate.
        config: With the longest reach of any phase. `ropes` has each phase's own, if there are stages.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe = copy.deepcopy(recipe)
        self.rank, self.world_size = launched_ranks()
        checks.check_recipe(recipe, self.world_size)
        self.device = choose_device(recipe.parallel.device)
        checks.check_device(recipe, self.device)
        self.dtype = model.weight_dtype(recipe.model, self.device)
        with failing_together():
            self.folder = RunFolder(recipe)
        if stored := self.folder.stored_recipe:
            defaults.keep_choices(recipe, stored)
        cluster = found_cluster(self.device)
        hub.use_snapshots(recipe)

        own_config = self._examine_model()
        self._placer, given = (
            Placer(self.family, cluster, self.device, self.dtype),
            dict(recipe.chosen.reasons),
        )
        # Once before the data is read, so that an impossible recipe is refused at once.
        self._settle(defaults.DataSize(), stored)
        self.tokenizer = load_tokenizer(model_config.tokenizer_name(recipe.model))
        begun = self.folder.checkpoint.state["sources"] if self.folder.checkpoint else ()
        self.data = Data(recipe, self.tokenizer, self.config.vocab_size, self.folder.held_out, begun)
        first, reasons = recipe.stored(), recipe.chosen.reasons
        by_the_data = reasons.keys() & {"eval.fraction", "data.facts"}
        recipe.chosen.reasons = given | {key: reasons[key] for key in by_the_data}
        self.special_tokens = sorted(
            x for x in self.tokenizer.added_tokens_decoder if x < own_config.vocab_size
        )
        self._choose_special_tokens()
        self._settle(self.data.size(), first)

        check_searches(recipe, self.phases, self.data)
        self.taught = taught_phases(recipe, self.phases)
        self.ropes = rope_of_phases(recipe.model, own_config, self.phases) if recipe.stages else {}
        self.data.describe(self.phases, self.settings.topk * self.settings.block_size)
        self._say_if_servable()
        self.stream, self.held_out, share = self.data.stream, self.data.held_out, self.data.held_out_share
        self.folder.identify(
            run_identity(recipe, own_config, vars(self.settings), self.tokenizer, self.stream.corpus, share),
            self.data.sources,
        )
        hub.download_base(recipe)

    def _examine_model(self) -> Any:
        """Returns the config as it is before any stage's RoPE."""
        recipe = self.recipe
        defaults.choose_extension(recipe)
        self.config, longest = self.folder.model_config(), max(x.span for x in batches_of(recipe))
        if not recipe.stages:
            model_config.fit_length(recipe.model, self.config, max(longest, recipe.warmup.seq_len or 0))
        own_config = copy.deepcopy(self.config)
        if recipe.stages:  # whether a layer has a window at all depends on the model's reach
            ropes = rope_of_phases(recipe.model, own_config, phases_of(recipe, self.world_size), warns=False)
            if reaches := [rope[REACH] for rope in ropes.values() if REACH in rope]:
                setattr(self.config, REACH, max(reaches))
        self.family = checks.Family(self.config, model_config.examine(self.config))
        checks.check_recurrent_kernels(recipe, self.family.anatomy, self.device)
        defaults.choose_lora_targets(recipe, self.config)
        if self.folder.checkpoint and self.family.anatomy.lenders and recipe.model.index_share is None:
            # Layers that borrow keys used to stay dense.
            recipe.model.index_share = self.folder.checkpoint.state["identity"]["model.index_share"]
        self.settings = model_config.msa_settings(recipe.model, self.config, self.family.anatomy)
        self.has_trained_indexers = defaults.has_trained_indexers(recipe, self.config, self.settings)
        if "F" not in self.settings.pattern and recipe.model.index_share is None:
            log.warning(
                "No layer is sparse. One with a sliding window shorter than the run's reach keeps it: "
                "to make those sparse, set model.config.sliding_window to null"
            )
        self.pipeline_layers = pipeline_stages.split_layers(self.settings.pattern, recipe.parallel.pipeline)
        return own_config

    def _say_if_servable(self) -> None:
        settings = self.settings
        if any(0 < (stage.indexers or 0) < settings.pattern.count("F") for stage in self.recipe.stages):
            # Which layers the search will take does not matter to a server.
            settings = replace(settings, pattern="S".join(settings.pattern.rsplit("F", 1)))
        if reason := servable.refusal(self.config, settings):
            log.info("vLLM will not serve the result sparse, since %s", reason)
        elif self.config.model_type == M3:
            log.info("vLLM can serve the result sparse, from an export with --published")
        else:
            how = ", from an export with --text-only" * model_config.has_towers(self.recipe.model)
            log.info("vLLM can serve the result sparse%s", how)

    def _choose_special_tokens(self) -> None:
        recipe, key = self.recipe, "model.train_special_tokens"
        is_new = (
            recipe.is_open(key) and not self.folder.checkpoint and model_config.is_pretrained(recipe.model)
        )
        if is_new and recipe.model.lora.rank and (used := self.data.masked_tokens() & {*self.special_tokens}):
            hub.download_base(recipe)
            token = untrained_token(str(recipe.model.path), self.config, self.special_tokens, used)
            if token is not None:
                name = self.tokenizer.convert_ids_to_tokens(token)
                recipe.choose(key, True, f"the model cannot tell {name} from other tokens")

    def _settle(self, data: defaults.DataSize, earlier: dict[str, Any] | None) -> None:
        """Chooses the open keys, and checks the result."""
        recipe, world_size = self.recipe, self.world_size
        defaults.choose_training(recipe, self.config, self.settings, data)
        self._placer.place(recipe, earlier)
        if data.sequences or not recipe.train.epochs:  # else the steps are not known yet
            checks.check_recipe(recipe, world_size)
        checks.check_against_model(recipe, world_size, self.settings)
        checks.check_against_family(recipe, world_size, self.family)
        self.phases = phases_of(recipe, world_size)
        token_bytes, closes_with_norm = (
            self.config.hidden_size * self.dtype.itemsize,
            self.family.anatomy.closes_with_norm,
        )
        self.host_use = {
            x: host_use(recipe, x, self.settings, token_bytes, closes_with_norm) for x in self.phases
        }
        self.deepspeed_config = deepspeed_config(recipe, self.dtype)
        self.monitors = {name: self.deepspeed_config.pop(name, {}) for name in MONITORS}
