"""Runs a recipe."""

import copy
import dataclasses
import gc
import logging
import math
import signal
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml

from msa_dist.checkpoints import description, engine_state
from msa_dist.checkpoints.checkpoint import Checkpoint, Progress
from msa_dist.checkpoints.identity import run_identity
from msa_dist.checkpoints.run_folder import RunFolder
from msa_dist.cluster.ranks import waiting_for_the_slowest
from msa_dist.cluster.startup import (
    choose_device,
    launched_ranks,
    make_deterministic,
    share_cores,
    start_ranks,
)
from msa_dist.data import load_tokenizer
from msa_dist.data.packing import Drawn, document_lengths
from msa_dist.engines import model, pipeline_stages
from msa_dist.engines.deepspeed_config import deepspeed_config
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from msa_dist.experts.balance import Balance
from msa_dist.experts.find import routed_experts
from msa_dist.experts.spread import adapts_experts, spread_experts
from msa_dist.integrations.deepspeed.internals import forget_earlier_groups, start_deepspeed
from msa_dist.integrations.deepspeed.sharding import Sharder
from msa_dist.models.load.placeholders import inside
from msa_dist.models.rotary import change_rope
from msa_dist.models.sharded import full_shape
from msa_dist.parallel.mesh import destroy_groups
from msa_dist.plan import checks
from msa_dist.plan.flops import FlopCounter, peak_tflops
from msa_dist.plan.host import host_use
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import Phase, check_new_stages, learning_rates, mesh_of, phases_of, warn_of_a_jump
from msa_dist.recipe.stage_rope import REACH, check_same_rope, rope_of_phases, rope_settings
from msa_dist.train.batches import Data, deal
from msa_dist.train.memory import MemoryBudget, limit_fragmentation
from msa_dist.train.metrics import MONITORS, Reporter, peak_memory_gib, profiled
from msa_dist.train.out_of_memory import explained

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 5


def train(recipe: Recipe) -> bool:
    """Runs a recipe, on every rank. Returns False if SIGTERM ended the run early, after a checkpoint."""
    checks.check_recipe(recipe, launched_ranks()[1])
    # The ranks meet first, so that they can tell a node that still tokenizes from one that has died.
    start_ranks(choose_device(recipe.parallel.device), recipe.parallel.timeout_s)
    with waiting_for_the_slowest(recipe.parallel.timeout_s):
        trainer = Trainer(recipe)
    return trainer.run()


class Trainer:
    def __init__(self, recipe: Recipe) -> None:
        """Checks all that can be checked and prepares the data, without a model or another rank."""
        self.recipe, self.output_dir = recipe, Path(recipe.output_dir)
        self.rank, self.world_size = launched_ranks()
        checks.check_recipe(recipe, self.world_size)
        self.phases = phases_of(recipe, self.world_size)
        self.device = choose_device(recipe.parallel.device)
        checks.check_device(recipe, self.device)
        self.dtype = model.weight_dtype(recipe.model, self.device)
        self.deepspeed_config = deepspeed_config(recipe, self.dtype)
        self.monitors = {name: self.deepspeed_config.pop(name, {}) for name in MONITORS}
        self.folder = RunFolder(recipe)
        self.config = self.folder.model_config()
        self.ropes = rope_of_phases(recipe.model, self.config, self.phases) if recipe.stages else {}
        if not recipe.stages:
            model_config.fit_length(recipe.model, self.config, max(phase.seq_len for phase in self.phases))
        own_config = copy.deepcopy(self.config)
        # Whether a layer has a window at all depends on the model's reach.
        if reaches := [rope[REACH] for rope in self.ropes.values() if REACH in rope]:
            setattr(self.config, REACH, max(reaches))
        anatomy = model_config.examine(self.config)
        self.settings = model_config.msa_settings(recipe.model, self.config, anatomy)
        if "F" not in self.settings.pattern and recipe.model.index_share is None:
            log.warning(
                "No layer is sparse. One with a sliding window shorter than the run's reach keeps it: "
                "to make those sparse, set model.config.sliding_window to null"
            )
        checks.check_against_model(recipe, self.world_size, self.settings)
        self.family = checks.Family(self.config, anatomy)
        checks.check_against_family(recipe, self.world_size, self.family)
        token_bytes = self.config.get_text_config().hidden_size * self.dtype.itemsize
        self.host_use = {
            phase: host_use(recipe, phase, self.settings, token_bytes, anatomy.closes_with_norm)
            for phase in self.phases
        }
        self.pipeline_layers = pipeline_stages.split_layers(self.settings.pattern, recipe.parallel.pipeline)
        self.tokenizer = load_tokenizer(model_config.tokenizer_name(recipe.model))
        reach = self.settings.topk * self.settings.block_size
        self.data = Data(recipe, self.tokenizer, self.config.vocab_size, reach, kept_out=self.folder.held_out)
        self.stream, self.held_out, share = self.data.stream, self.data.held_out, self.data.held_out_share
        self.folder.identify(
            run_identity(recipe, own_config, vars(self.settings), self.tokenizer, self.stream.corpus, share),
            self.data.sources,
        )
        self._terminated = False
        self._skipped_in_a_row = 0
        self._stepping_in: Phase | None = None
        self._cp_group: dist.ProcessGroup | None = None

    def run(self) -> bool:
        start_ranks(self.device, self.recipe.parallel.timeout_s)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with self.folder.owned():
                try:
                    return self._run()
                except torch.OutOfMemoryError as error:
                    raise explained(error, self.recipe, self.world_size, self._stepping_in) from error
        finally:  # ours is set with the first step, and must outlast the last save
            signal.signal(signal.SIGTERM, handler)

    def _run(self) -> bool:
        checkpoint = self.folder.checkpoint
        self.progress = checkpoint.progress if checkpoint else Progress(frozen=self.phases[0].frozen)
        if checkpoint is not None:
            check_new_stages(self.recipe, checkpoint.state["recipe"], self.progress.step)
        if self.progress.step >= self.recipe.train.steps:
            more = "add a stage" if self.recipe.stages else "raise train.steps"
            log.info("%s is at step %d already: %s to go on", self.output_dir, self.progress.step, more)
            return True
        if checkpoint is not None:
            self._take_up(checkpoint)
        if self.recipe.train.deterministic:
            make_deterministic()
        if self.deepspeed_config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu":
            share_cores()
        limit_fragmentation(self.recipe, self.device)
        start_deepspeed()
        forget_earlier_groups()
        self._build_model()
        self.engine = self._new_engine(self.progress.frozen)
        self.reporter = self._start_reporting() if self.rank == 0 else None
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            return all(
                self._run_phase(phase) for phase in self.phases if phase.steps[-1] > self.progress.step
            )
        finally:
            if self.reporter:
                self.reporter.close()

    def _take_up(self, checkpoint: Checkpoint) -> None:
        step, recipe = checkpoint.progress.step, checkpoint.state["recipe"]
        self.data.go_to(checkpoint)
        if self.ropes or recipe.get("stages"):
            ropes = self.ropes or dict.fromkeys(self.phases, rope_settings(self.config))
            check_same_rope(description.stored_config(checkpoint), step, ropes)
        warn_of_a_jump(self.recipe, self.world_size, recipe, step)

    def _describe(self) -> dict[str, bytes]:
        corpora = [source.corpus for source in self.data.sources]
        return description.describe(
            *(self.model, self.tokenizer, self.recipe.model),
            has_text=any(corpus.has_text() for corpus in corpora),
            closing_tokens=[corpus.closing_token() for corpus in corpora],
        )

    def _build_model(self) -> None:
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        zero3 = self.deepspeed_config if recipe.parallel.zero_stage == 3 else None
        own = self.pipeline_layers[mesh_of(recipe).pipeline_stage]
        elsewhere = pipeline_stages.other_stages_modules(own, len(self.settings.pattern))
        if recipe.parallel.ep > 1:  # `spread_experts` reads this rank's
            elsewhere += routed_experts(self.family.model)
        if (checkpoint := self.folder.checkpoint) is None:
            self.model = model.build_model(recipe.model, self.config, self.dtype, inside(elsewhere), zero3)
        else:
            log.info("Resuming from %s", checkpoint.folder)
            if description.has_own_head(checkpoint, self.config):
                self.config.tie_word_embeddings = False
            self.model = model.empty_model(self.config, self.dtype, recipe.model, inside(elsewhere), zero3)
            self.model.generation_config = description.stored_generation(checkpoint)
        self.folder.saver.describe(self._describe)
        if recipe.model.lora.rank:
            model.add_lora(self.model, recipe.model.lora)
        model.tune_layers(self.model, recipe)
        self.flops = FlopCounter(self.model, lora=recipe.model.lora.rank > 0)
        log.info(
            "Model: %s, %.1fM parameters in %s on %s, layers %s, top %d of blocks of %d",
            self.config.model_type,
            sum(full_shape(weight).numel() for weight in self.model.parameters()) / 1e6,
            str(self.dtype).removeprefix("torch."),
            self.device.type,
            self.settings.pattern,
            self.settings.topk,
            self.settings.block_size,
        )
        self.balance = Balance(self.model, recipe.train.routing_bias_rate, self.device)
        if len(self.pipeline_layers) > 1:
            pipeline_stages.keep_stage(self.model, own)
        if recipe.parallel.ep > 1 or adapts_experts(recipe):
            spread_experts(self.model, recipe, resuming=checkpoint is not None)

    def _new_engine(self, frozen: bool) -> Engine:
        if len(self.pipeline_layers) == 1:
            return Engine(self.model, self.recipe, self.deepspeed_config, self.balance, frozen=frozen)
        from msa_dist.engines.pipeline import PipelineEngine

        return PipelineEngine(self.model, self.recipe, self.deepspeed_config, self.balance, frozen=frozen)

    def _start_reporting(self) -> Reporter:
        recipe = yaml.safe_dump(dataclasses.asdict(self.recipe), sort_keys=False)
        (self.output_dir / "recipe.yaml").write_text(recipe, encoding="utf-8")
        if not self.recipe.checkpoint.every:
            log.info("No weights will be saved: checkpoint.every is 0")
        return Reporter(self.output_dir, self.progress.step, self.recipe.train.steps, self.monitors)

    def _run_phase(self, phase: Phase) -> bool:
        self._stepping_in = None
        budget = MemoryBudget(self.model, self.recipe, phase, self.host_use[phase], self.device)
        sharder, self._stepping_in = self._enter(phase), phase
        for step in range(self.progress.step + 1, phase.steps.stop):
            with profiled(self.recipe, step):
                metrics, longest_shard = self._step(step, phase, sharder)
            if self._is_due(self.recipe.eval.every, step):
                metrics |= self.data.measure(phase, partial(self._evaluate, phase, sharder))
            own = [peak_memory_gib(self.device), self._terminated, self.folder.saver.is_troubled()]
            worst = torch.tensor(own, device=self.device)
            dist.all_reduce(worst, op=dist.ReduceOp.MAX)
            metrics["peak_memory_gib"], terminated, troubled = worst.tolist()
            if troubled:
                self.folder.saver.raise_trouble()
            budget.note_step(metrics["peak_memory_gib"], longest_shard)
            if self.reporter:
                self.reporter.report(metrics)
            self._count_skipped(metrics)
            if terminated or self._is_due(self.recipe.checkpoint.every, step):
                self._save()
            if terminated and step < self.recipe.train.steps:
                log.info("Stopped by SIGTERM; the same command resumes")
                return False
        return True

    def _evaluate(self, phase: Phase, sharder: Sharder, sequences: list[Drawn]) -> dict[str, float]:
        return self.engine.evaluate(deal(sequences, sharder, phase.micro_batch_size), dense=phase.dense)

    def _is_due(self, every: int, step: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.recipe.train.steps)

    def _enter(self, phase: Phase) -> Sharder:
        parallel = self.recipe.parallel
        log.info(
            "Phase %s: steps %d-%d, %d × %d tokens a step%s; pipeline %d × DP %d × CP %d (%s), ZeRO-%d%s",
            *(phase.name, phase.steps[0], phase.steps[-1], phase.batch_size, phase.seq_len),
            ", indexers only" if phase.frozen else "",
            *(parallel.pipeline, phase.groups, phase.cp, parallel.strategy, parallel.zero_stage),
            f", EP {parallel.ep}" if parallel.ep > 1 else "",
        )
        if phase.batch_size % phase.groups:
            log.warning("Some ranks will idle: %d groups share %d sequences", phase.groups, phase.batch_size)
        if phase in self.ropes:
            change_rope(self.model, self.ropes[phase])
            self.folder.saver.describe(self._describe)
        if self._cp_group is not None and self._cp_group.size() != phase.cp:
            destroy_groups([self._cp_group])
        self._cp_group = mesh_of(self.recipe, phase.cp).cp_group(parallel.timeout_s)
        sharder = Sharder(
            phase.cp,
            block_size=self.settings.block_size,
            strategy=parallel.strategy,
            head_degree=phase.head_degree,
            order=parallel.order,
            stages=parallel.pipeline,
        )
        self.folder.restore(
            self.engine,
            lambda: self.engine.step(sharder.shard([None]), dense=phase.dense, lr=0.0, indexer_lr=0.0),
        )
        if self.engine.frozen != phase.frozen:
            self.folder.saver.wait()  # a save may still be reading the frozen weights
            self.engine.close()
            del self.engine
            gc.collect()
            self.engine = self._new_engine(phase.frozen)
        steps, every = range(self.progress.step + 1, phase.steps.stop), self.recipe.checkpoint.every
        if any(self._is_due(every, step) for step in (*steps[:every], steps[-1])):
            self.folder.saver.write_frozen_ahead(self.progress.step, self.engine)
        return sharder

    def _step(self, step: int, phase: Phase, sharder: Sharder) -> tuple[dict[str, Any], int]:
        """Takes a step. Returns its metrics, and the most tokens that this rank took at once."""
        started = time.perf_counter()
        # Random numbers depend on the step alone, so there is no generator state to store.
        torch.manual_seed(hash((self.recipe.seed, step, self.rank)))
        sequences, rates = self.data.take(phase), learning_rates(self.recipe, phase, step)
        shards, mixture = deal(sequences, sharder, phase.micro_batch_size), self.data.mixture
        results = self.engine.step(shards, dense=phase.dense, **rates)
        seconds, lengths = time.perf_counter() - started, document_lengths(sequences)
        self.progress = Progress(
            step,
            mixture.tokens_taken,
            phase.frozen,
            engine_state.optimizer_steps(self.engine),
            mixture.state(),
        )
        tflops = self.flops.step_flops(lengths, phase) / seconds / self.world_size / 1e12
        peak = self.recipe.log.peak_tflops or peak_tflops(self.device)
        return {
            "step": step,
            "phase": phase.name,
            **results,
            **rates,
            "tokens": sum(lengths),
            "tokens_per_s": sum(lengths) / seconds,
            "step_s": seconds,
            "tflops": tflops,
            "mfu": tflops / peak if peak else None,
        }, max(shard.inputs["input_ids"].numel() for shard in shards)

    def _count_skipped(self, metrics: dict[str, Any]) -> None:
        if math.isfinite(metrics["grad_norm"]):
            self._skipped_in_a_row = 0
            return
        log.warning("Step %d changed no weight: its loss or gradient is not finite", metrics["step"])
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row == MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"the loss or gradient was not finite in {MOST_SKIPPED_IN_A_ROW} steps in a row: "
                "start again, from an earlier checkpoint if need be, with a lower learning rate"
            )

    def _save(self) -> None:
        started = time.perf_counter()
        if self.reporter:
            self.reporter.flush()
        self.folder.saver.save(self.progress, self.engine)
        log.info(
            "Saving step %d held training up for %.1f s", self.progress.step, time.perf_counter() - started
        )
