"""Runs a recipe."""

import gc
import logging
import math
import os
import signal
import time
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.checkpoints import description, engine_state
from msa_dist.checkpoints.checkpoint import Checkpoint, Progress
from msa_dist.cluster.ranks import waiting_for_the_slowest
from msa_dist.cluster.startup import (
    choose_device,
    launched_ranks,
    make_deterministic,
    share_cores,
    start_ranks,
)
from msa_dist.data.packing import Drawn, document_lengths
from msa_dist.engines import model, pipeline_stages
from msa_dist.engines.distillation import Distillation
from msa_dist.engines.engine import Engine
from msa_dist.engines.token_rows import train_rows
from msa_dist.errors import UserError
from msa_dist.experts.balance import Balance
from msa_dist.experts.find import routed_experts
from msa_dist.experts.spread import adapts_experts, spread_experts
from msa_dist.integrations.deepspeed.internals import forget_earlier_groups, start_deepspeed
from msa_dist.integrations.deepspeed.sharding import Sharder
from msa_dist.models.conversion import conversion_of
from msa_dist.models.load.placeholders import inside
from msa_dist.models.quantized import count_weights
from msa_dist.models.rates import indexer_rate
from msa_dist.models.rotary import change_rope
from msa_dist.models.settings import checkpoint_settings
from msa_dist.nn import reconfigure
from msa_dist.parallel.mesh import destroy_groups
from msa_dist.plan import checks, report
from msa_dist.plan.flops import FlopCounter, peak_tflops
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import Phase, mesh_of
from msa_dist.recipe.schedule import go_on_from, learning_rates
from msa_dist.recipe.stage_rope import check_same_rope, rope_settings
from msa_dist.train.batches import deal, name_records
from msa_dist.train.health import measure_health
from msa_dist.train.memory import MemoryBudget, limit_fragmentation
from msa_dist.train.metrics import Reporter, peak_memory_gib, profiled
from msa_dist.train.out_of_memory import explained
from msa_dist.train.preparation import Preparation
from msa_dist.train.sharing import search_pattern

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 5
_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def prepared(recipe: Recipe) -> "Trainer":
    """A trainer that is ready to run, on every rank."""
    checks.check_recipe(recipe, launched_ranks()[1])
    # The ranks meet first, so that they can tell a node that still tokenizes from one that has died.
    start_ranks(choose_device(recipe.parallel.device), recipe.parallel.timeout_s)
    with waiting_for_the_slowest(recipe.parallel.timeout_s):
        trainer = Trainer(recipe)
    start_deepspeed()  # ahead of `run`, so that its imports are part of the start
    return trainer


class Trainer(Preparation):
    _signal = 0  # that asked this rank to stop
    _skipped_in_a_row = 0
    _stepping_in: Phase | None = None
    _cp_group: dist.ProcessGroup | None = None

    def run(self) -> int:
        """Returns 0, or the signal that ended the run early, after a checkpoint."""
        start_ranks(self.device, self.recipe.parallel.timeout_s)
        handlers = {number: signal.getsignal(number) for number in _STOPPING}
        try:
            with self.folder.owned():
                try:
                    return self._run()
                except torch.OutOfMemoryError as error:
                    raise explained(error, self.recipe, self.world_size, self._stepping_in) from error
        finally:  # ours are set with the first step, and must outlast the last save
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _stop_after_this_step(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        if number == signal.SIGINT and self.rank == 0:  # not through the log, whose lock may be held
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving\n")

    def _run(self) -> int:
        checkpoint = self.folder.checkpoint
        self.progress = checkpoint.progress if checkpoint else Progress(frozen=self.phases[0].frozen)
        if checkpoint is not None:
            go_on_from(self.recipe, checkpoint.state["recipe"], self.progress.step)
        if self.progress.step >= self.recipe.train.steps:
            more = "add a stage" if self.recipe.stages else "raise train.steps"
            more = "raise train.epochs" if self.recipe.train.epochs else more
            log.info("%s is at step %d already: %s to go on", self.folder.path, self.progress.step, more)
            return 0
        if checkpoint is not None:
            self._take_up(checkpoint)
        if self.recipe.train.deterministic:
            make_deterministic()
        if self.deepspeed_config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu":
            share_cores()
        limit_fragmentation(self.phases, self.device)
        start_deepspeed()
        forget_earlier_groups()
        self._build_model()
        self.engine = self._new_engine(self.progress.frozen)
        self.reporter = self._start_reporting() if self.rank == 0 else None
        for number in _STOPPING:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._stop_after_this_step)
        try:
            ahead = (phase for phase in self.phases if phase.steps[-1] > self.progress.step)
            return next(filter(None, map(self._run_phase, ahead)), 0)
        finally:
            if self.reporter:
                self.reporter.close()

    def _take_up(self, checkpoint: Checkpoint) -> None:
        step, recipe = checkpoint.progress.step, checkpoint.state["recipe"]
        self.data.go_to(checkpoint)
        if self.ropes or recipe.get("stages"):
            ropes = self.ropes or dict.fromkeys(self.phases, rope_settings(self.config))
            check_same_rope(description.stored_config(checkpoint), step, ropes)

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
        is_cut = len(self.pipeline_layers) > 1
        elsewhere = pipeline_stages.other_stages_modules(self.family.model, own) if is_cut else []
        if recipe.parallel.ep > 1:  # `spread_experts` reads this rank's
            elsewhere += routed_experts(self.family.model)
        if (checkpoint := self.folder.checkpoint) is None:
            self.model = model.build_model(
                recipe.model, self.config, self.dtype, inside(elsewhere), zero3, device=self.device
            )
        else:
            log.info("Resuming from %s", checkpoint.folder)
            if description.has_own_head(checkpoint, self.config):
                self.config.tie_word_embeddings = False
            self.model = model.empty_model(self.config, self.dtype, recipe.model, inside(elsewhere), zero3)
            searched = checkpoint_settings(description.stored_config(checkpoint)).get("pattern")
            reconfigure(self.model, index_share=searched)
            self.model.generation_config = description.stored_generation(checkpoint)
        if not self.ropes:  # else each phase has its own description
            self.folder.saver.describe(self._describe)
        if recipe.model.lora.rank:
            model.add_lora(self.model, recipe.model.lora)
            if recipe.model.train_special_tokens:
                train_rows(self.model, self.special_tokens)
        model.tune_layers(self.model, recipe)
        self.flops = FlopCounter(self.model, lora=recipe.model.lora.rank > 0)
        log.info(
            "Model: %s, %.1fM parameters in %s on %s, layers %s, top %d of blocks of %d",
            self.config.model_type,
            sum(map(count_weights, self.model.parameters())) / 1e6,
            str(self.dtype).removeprefix("torch."),
            self.device.type,
            self._pattern(),
            self.settings.topk,
            self.settings.block_size,
        )
        self.balance = Balance(self.model, recipe.train.routing_bias_rate, self.device)
        if is_cut:
            pipeline_stages.keep_stage(self.model, own)
            gc.collect()  # the dropped layers, each of which refers to itself through its forward
        if recipe.is_open("train.indexer_lr"):
            recipe.choose("train.indexer_lr", *indexer_rate(self.model, trained=self.has_trained_indexers))
        if recipe.parallel.ep > 1 or adapts_experts(recipe):
            spread_experts(self.model, recipe, resuming=checkpoint is not None)

    def _new_engine(self, frozen: bool) -> Engine:
        if len(self.pipeline_layers) == 1:
            return Engine(self.model, self.recipe, self.deepspeed_config, self.balance, frozen=frozen)
        from msa_dist.engines.pipeline import PipelineEngine

        return PipelineEngine(self.model, self.recipe, self.deepspeed_config, self.balance, frozen=frozen)

    def _start_reporting(self) -> Reporter:
        if choices := report.choices(self.recipe):
            log.info("Left out, and chosen:\n  %s", "\n  ".join(choices))
        self.folder.write_recipe(choices)
        if not self.recipe.checkpoint.every:
            log.info("No weights will be saved: checkpoint.every is 0")
        return Reporter(self.folder.path, self.progress.step, self.phases, self.monitors)

    def _run_phase(self, phase: Phase) -> int:
        """Returns the signal that stopped it, or 0."""
        self._stepping_in = None
        budget = MemoryBudget(self.model, self.recipe, phase, self.host_use[phase], self.device)
        sharder, self._stepping_in = self._enter(phase), phase
        for step in range(self.progress.step + 1, phase.steps.stop):
            sequences = self.data.take(phase)
            with profiled(self.recipe, step):
                metrics, longest_shard = self._step(step, phase, sharder, sequences)
            if self._is_due(self.recipe.eval.every, step):
                metrics |= self._evaluate(phase, sharder)
            own = [peak_memory_gib(self.device), self._signal, self.folder.saver.is_troubled()]
            worst = torch.tensor(own, device=self.device)
            dist.all_reduce(worst, op=dist.ReduceOp.MAX)
            metrics["peak_memory_gib"], stopped_by, troubled = worst.tolist()
            if troubled:
                self.folder.saver.raise_trouble()
            budget.note_step(metrics["peak_memory_gib"], longest_shard)
            if self.reporter:
                self.reporter.report(metrics)
            self._count_skipped(metrics, sequences)
            if stopped_by or self._is_due(self.recipe.checkpoint.every, step):
                self._save()
            if stopped_by and step < self.recipe.train.steps:
                log.info("Stopped by %s; the same command resumes", signal.Signals(int(stopped_by)).name)
                return int(stopped_by)
        return 0

    def _evaluate(self, phase: Phase, sharder: Sharder) -> dict[str, float]:
        def losses(sequences: list[Drawn]) -> dict[str, float]:
            return self.engine.evaluate(deal(sequences, sharder, phase.micro_batch_size), dense=phase.dense)

        corpus, has_text = (self.held_out or self.stream).corpus, self.stream.corpus.has_text()
        tokenizer = (
            self.tokenizer if model_config.tokenizer_is_known(self.recipe.model, has_text=has_text) else None
        )
        return self.data.measure(phase, losses) | measure_health(
            self.engine, sharder, corpus, tokenizer, phase.seq_len
        )

    def _is_due(self, every: int, step: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.recipe.train.steps)

    def _enter(self, phase: Phase) -> Sharder:
        parallel = self.recipe.parallel
        log.info(
            "Phase %s: steps %d-%d, %d × %d tokens a step%s; pipeline %d × DP %d × CP %d (%s), ZeRO-%d%s",
            *(phase.name, phase.steps[0], phase.steps[-1], phase.batch_size, phase.seq_len),
            ", indexers only" if phase.frozen else "",
            *(parallel.pipeline, phase.groups, phase.cp, phase.strategy, parallel.zero_stage),
            f", EP {parallel.ep}" if parallel.ep > 1 else "",
        )
        if phase.batch_size % phase.groups:
            log.warning("Some ranks will idle: %d groups share %d sequences", phase.groups, phase.batch_size)
        if phase in self.ropes:
            change_rope(self.model, self.ropes[phase])
            self.folder.saver.describe(self._describe)
        if self._cp_group is not None and self._cp_group.size() != phase.cp:
            destroy_groups([self._cp_group])
        self._cp_group = mesh_of(self.recipe, phase.cp).cp_peers(parallel.timeout_s).group
        sharder = Sharder(
            phase.cp,
            block_size=self.settings.block_size,
            strategy=phase.strategy,
            head_degree=phase.head_degree,
            order=parallel.order,
            stages=parallel.pipeline,
        )
        self.folder.restore(
            self.engine,
            lambda: self.engine.step(sharder.shard([None]), dense=phase.dense, lr=0.0, indexer_lr=0.0),
        )
        if self.engine.frozen != phase.frozen:
            if self.recipe.train.epochs:  # of which the backbone has seen nothing yet
                self.data.mixture.rewind()
            self._replace_engine(phase, self._pattern())
        if phase.stage and not phase.dense and 0 < (phase.stage.indexers or 0) < self._pattern().count("F"):
            self._share_indexers(phase, sharder)
        self._teach(phase)
        steps, every = range(self.progress.step + 1, phase.steps.stop), self.recipe.checkpoint.every
        if any(self._is_due(every, step) for step in (*steps[:every], steps[-1])):
            self.folder.saver.write_frozen_ahead(self.progress.step, self.engine)
        return sharder

    def _pattern(self) -> str:
        return conversion_of(self.model).settings.pattern

    def _replace_engine(self, phase: Phase, pattern: str) -> None:
        """DeepSpeed can neither unfreeze nor drop a weight. The optimizer's state starts again."""
        self.folder.saver.wait()  # a save may still be reading the frozen weights
        self.engine.close()
        del self.engine
        if pattern != self._pattern():
            reconfigure(self.model, index_share=pattern)
            self.flops = FlopCounter(self.model, lora=self.recipe.model.lora.rank > 0)
            self.folder.saver.describe(self._describe)
        gc.collect()
        self.engine = self._new_engine(phase.frozen)

    def _share_indexers(self, phase: Phase, sharder: Sharder) -> None:
        assert phase.stage is not None
        assert phase.stage.indexers is not None
        log.info("Searching for the %d indexers to keep", phase.stage.indexers)
        text = self.data.largest_corpus(phase.stage), self.tokenizer, phase.seq_len
        pattern = search_pattern(self.engine, sharder, *text, phase.stage.indexers)
        log.info("The search keeps %d indexers: layers %s", pattern.count("F"), pattern)
        self._replace_engine(phase, pattern)

    def _teach(self, phase: Phase) -> None:
        """Holds the original model only in the phases that learn from it."""
        if phase not in self.taught:
            self.engine.distillation = None
            if self.taught and not phase.frozen:
                log.info("This phase is beyond the original model's reach, and trains on the labels alone")
        elif self.engine.distillation is None:
            self.engine.distillation = Distillation(self.recipe, self.dtype, self.device)

    def _step(
        self, step: int, phase: Phase, sharder: Sharder, sequences: list[Drawn]
    ) -> tuple[dict[str, Any], int]:
        """Takes a step. Returns its metrics, and the most tokens that this rank took at once."""
        started = time.perf_counter()
        # Random numbers depend on the step alone, so there is no generator state to store.
        torch.manual_seed(hash((self.recipe.seed, step, self.rank)))
        rates = learning_rates(self.recipe, phase, step)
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

    def _count_skipped(self, metrics: dict[str, Any], sequences: list[Drawn]) -> None:
        if math.isfinite(metrics["grad_norm"]):
            self._skipped_in_a_row = 0
            return
        step, records = metrics["step"], name_records(sequences)
        log.warning("Step %d changed no weight: its loss or gradient is not finite on %s", step, records)
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row == MOST_SKIPPED_IN_A_ROW:
            self._save()
            self.folder.saver.wait()
            raise UserError(
                f"the loss or gradient was not finite in {MOST_SKIPPED_IN_A_ROW} steps in a row, the last on "
                f"{records}. The weights from before them are saved, and the same command goes on with the "
                "next data. If it fails again, go back to an earlier checkpoint with a lower learning rate"
            )

    def _save(self) -> None:
        started = time.perf_counter()
        if self.reporter:
            self.reporter.flush()
        self.folder.saver.save(self.progress, self.engine)
        log.info(
            "Saving step %d held training up for %.1f s", self.progress.step, time.perf_counter() - started
        )
