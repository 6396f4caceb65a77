"""Steps on DeepSpeed's pipeline engine. Context parallelism lies inside its data-parallel axis.

Only hidden states pass between stages: every stage reads the step's data itself, makes its own
selections, and gets the index loss's gradient from its own layers' backward.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec

from msa_dist.engines.engine import Engine, loss_shares, poisoned_unless_finite
from msa_dist.experts.balance import Balance
from msa_dist.integrations.deepspeed.internals import pipeline_groups
from msa_dist.integrations.deepspeed.sharding import Shard
from msa_dist.models.run.interface import LOSS_KEYWORDS, take
from msa_dist.parallel.mesh import destroy_groups


class PipelineStage(torch.nn.Module):
    """A model that `keep_stage` has cut down. The schedule runs micro-batches forward in their order."""

    def __init__(self, model: Any, balance: Balance, *, first: bool, last: bool) -> None:
        super().__init__()
        self.model, self.balance, self.first, self.last = model, balance, first, last
        self.feed([], dense=False)

    def feed(self, shards: Sequence[Shard], *, dense: bool) -> None:
        self._shards, self._dense = iter(shards), dense
        self._losses: list[tuple[Shard, torch.Tensor | None, torch.Tensor | None]] = []

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        shard = next(self._shards)
        with self.balance.counting(shard) as inputs:
            inputs |= {"dense": self._dense, "kl_scale": shard.kl_scale, "use_cache": False}
            if not self.first:
                inputs |= {"input_ids": None, "inputs_embeds": hidden}
            if self.last:
                output = self.model(**inputs, return_logits=False)
                self._losses.append((shard, output.lm_loss.detach(), output.kl))
                return poisoned_unless_finite(shard.scale_loss(output.lm_loss))
            take(inputs, LOSS_KEYWORDS)
            output = self.model.model(**inputs)
            self._losses.append((shard, None, output.kl))
            return output.last_hidden_state

    def summed_losses(self) -> torch.Tensor:
        """This rank's share of the loss and the KL. Call it after the backward, which fills in the KL."""
        return torch.stack([loss_shares(*losses) for losses in self._losses]).sum(0)


class PipelineEngine(Engine):
    def _module(self) -> torch.nn.Module:
        stages, own = self.mesh.pipeline_stages, self.mesh.pipeline_stage
        self._pipeline_stage = PipelineStage(self.model, self.balance, first=own == 0, last=own == stages - 1)
        # DeepSpeed sums a tied weight's gradients over the stages that list it.
        trains = not self.recipe.model.lora.rank or self.recipe.model.train_special_tokens
        tied = self.model.config.tie_word_embeddings and trains and not self.frozen
        tie = TiedLayerSpec("embeddings", _Tie, self.model, forward_fn=lambda _, hidden: hidden)
        layers: list[Any] = []
        for pipeline_stage in range(stages):
            layers.append(tie if tied and pipeline_stage in (0, stages - 1) else torch.nn.Identity())
            layers.append(self._pipeline_stage if pipeline_stage == own else torch.nn.Identity())
        return PipelineModule(layers, num_stages=stages, partition_method="uniform", dynamic_shape=True)

    def _deepspeed_groups(self) -> list[Any]:
        return pipeline_groups(self.deepspeed.module)

    def close(self) -> None:
        """Collective."""
        super().close()
        destroy_groups(self._deepspeed_groups())

    def _train(self, shards: Sequence[Shard], dense: bool) -> torch.Tensor:
        self._pipeline_stage.feed(shards, dense=dense)
        self.deepspeed.train_batch(_placeholders())
        return self._pipeline_stage.summed_losses()

    def _evaluate(self, shards: Sequence[Shard], dense: bool) -> torch.Tensor:
        self._pipeline_stage.feed(shards, dense=dense)
        self.deepspeed.eval_batch(_placeholders(), num_micro_batches=len(shards))
        return self._pipeline_stage.summed_losses()


class _Tie(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.weight = model.get_input_embeddings().weight


def _placeholders() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Dummy inputs and labels, which DeepSpeed insists on loading."""
    return itertools.repeat((torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)))
