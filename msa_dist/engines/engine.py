"""One optimizer step, or one held-out measurement, on a DeepSpeed engine."""

import contextlib
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.engines.clipping import SeparateClipping
from msa_dist.engines.distillation import Distillation
from msa_dist.engines.optimizer import build_optimizer, set_trainable
from msa_dist.engines.token_rows import mask_other_rows
from msa_dist.experts.balance import Balance
from msa_dist.integrations.deepspeed.sharding import Shard
from msa_dist.integrations.deepspeed.startup import initialize
from msa_dist.op.tracing import profiled
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import mesh_of


class Engine:
    """A model and its optimizer under ZeRO. If `frozen`, only the indexers train.

    DeepSpeed cannot unfreeze a weight, so to end a frozen phase, close this engine and make another.
    """

    def __init__(
        self, model: Any, recipe: Recipe, config: dict[str, Any], balance: Balance, *, frozen: bool
    ) -> None:
        self.model, self.recipe, self.balance, self.frozen = model, recipe, balance, frozen
        self.mesh = mesh_of(recipe)
        self.distillation: Distillation | None = None  # of the steps from now on
        set_trainable(model, frozen=frozen, lora=recipe.model.lora.rank > 0)
        self.parameters: dict[str, torch.nn.Parameter] = dict(model.named_parameters())
        self.optimizer = build_optimizer(self.parameters, recipe)
        trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        config = config | {"gradient_clipping": 0.0}
        # DeepSpeed wants a name for each, which it looks up once.
        named = set(self.parameters.values())
        model.msa_placeholders = torch.nn.ParameterList(x for x in trained if x not in named)
        with contextlib.redirect_stdout(io.StringIO()):  # reports of its own insides, printed unasked
            self.deepspeed = initialize(model=self._module(), optimizer=self.optimizer, config=config)[0]
        del model.msa_placeholders
        mask_other_rows(trained)
        self._clipping = SeparateClipping(self.optimizer, self.deepspeed.optimizer, recipe.train.clip)
        for group in self._deepspeed_groups():
            group.set_timeout(timedelta(seconds=recipe.parallel.timeout_s))
        for state in self.optimizer.state.values():  # in bf16 without ZeRO, it has stepped on zero gradients
            state["step"].zero_()
        # Without ZeRO, the optimizer now holds each parameter's float32 original in the parameter's place.
        stepped = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.originals = dict(zip(trained, stepped, strict=True)) if recipe.parallel.zero_stage == 0 else None

    def _module(self) -> torch.nn.Module:
        return self.model

    def _deepspeed_groups(self) -> list[Any]:
        """The process groups that DeepSpeed made, with torch's default timeout."""
        return [self.deepspeed.data_parallel_group]

    def step(
        self,
        shards: Sequence[Shard],
        *,
        dense: bool,
        lr: float,
        indexer_lr: float,
        qk_lr: float | None = None,
    ) -> dict[str, float]:
        """Takes a step and returns its metrics. If `grad_norm` is not finite, no weight has changed."""
        qk_lr = lr if qk_lr is None else qk_lr
        for group in self.optimizer.param_groups:
            group["lr"] = indexer_lr if group["indexer"] else qk_lr if group["qk"] else lr
        self.deepspeed.set_train_batch_size(len(shards) * self.deepspeed.dp_world_size)
        if self.balance.has_loss and not self.frozen and not self._sees_whole_step(shards):
            self._count_ahead(shards, dense)
        self.balance.reset()
        loss, kl = _sum_over_ranks(self._train(shards, dense))
        norms = self._clipping.finish_step()
        load = self.balance.finish(update=not self.frozen and math.isfinite(norms["grad_norm"]))
        taught = self.distillation.finish_step() if self.distillation else {}
        return {"loss": loss, "kl": kl, **taught, **norms, **load}

    def _sees_whole_step(self, shards: Sequence[Shard]) -> bool:
        """Whether all the step's forwards end before its first backward begins."""
        return len(shards) == self.mesh.pipeline_stages == 1

    @torch.no_grad()
    def _count_ahead(self, shards: Sequence[Shard], dense: bool) -> None:
        self.balance.reset()
        with profiled("counting the experts' tokens"):
            self._evaluate([replace(x, inputs=x.inputs | {"index_loss": False}) for x in shards], dense)
        self.balance.settle()

    def evaluate(self, shards: Sequence[Shard], *, dense: bool) -> dict[str, float]:
        with torch.no_grad():
            loss, kl = _sum_over_ranks(self._evaluate(shards, dense))
        return {"eval_loss": loss, "eval_kl": kl}

    def log_probs(self, shard: Shard) -> torch.Tensor | None:
        """Of this rank's labels, with sparse attention. None on a pipeline stage that has no head."""
        outputs = []
        with self.model.register_forward_hook(lambda _, __, output: outputs.append(output.log_probs)):
            self.evaluate([replace(shard, inputs=shard.inputs | {"return_log_probs": True})], dense=False)
        return outputs[0] if outputs else None

    def _train(self, shards: Sequence[Shard], dense: bool) -> torch.Tensor:
        if not self.model.training:  # `train` walks every module
            self.deepspeed.train()
        shares = []
        for shard in shards:
            self.deepspeed.set_gradient_accumulation_boundary(shard is shards[-1])
            # The fast path rides on the backbone's backward, which a frozen one is better off without.
            kl_scale = None if self.frozen else shard.kl_scale
            own = {
                "dense": dense,
                "kl_scale": kl_scale,
                "msa_teacher": self.distillation and self.distillation.teacher(shard),
            }
            with profiled("forward"), self.balance.counting(shard) as inputs:
                output = self.deepspeed(**inputs, **own, return_logits=False)
            del own
            if self.balance.has_loss and self._sees_whole_step(shards):
                self.balance.settle()
            with profiled("backward"):
                self.deepspeed.backward(poisoned_unless_finite(shard.scale_loss(output.loss)))
            with profiled("optimizer"):
                self.deepspeed.step()
            shares.append(loss_shares(shard, output.lm_loss, output.kl))
            del output  # its graph would hold the selections through the next forward
        return torch.stack(shares).sum(0)

    def _evaluate(self, shards: Sequence[Shard], dense: bool) -> torch.Tensor:
        self.deepspeed.eval()
        shares = []
        for shard in shards:
            with self.balance.counting(shard) as inputs:
                output = self.deepspeed(**inputs, dense=dense, return_logits=False)
            shares.append(loss_shares(shard, output.lm_loss, output.kl))
        return torch.stack(shares).sum(0)

    def close(self) -> None:
        self.deepspeed.destroy()


def loss_shares(shard: Shard, lm_loss: torch.Tensor | None, kl: torch.Tensor | None) -> torch.Tensor:
    """What one rank's micro-batch adds to the step's loss and KL."""
    zero = torch.zeros((), device=shard.inputs["input_ids"].device)
    return torch.stack([zero if value is None else value.detach() for value in (lm_loss, kl)]) * shard.share


def poisoned_unless_finite(loss: torch.Tensor) -> torch.Tensor:
    """Makes an infinite loss's gradient NaN, which it need not be, so that every rank skips the step."""
    return loss * torch.where(loss.detach().isfinite(), 1.0, math.nan)


def _sum_over_ranks(values: torch.Tensor) -> list[float]:
    dist.all_reduce(values)
    return values.tolist()
