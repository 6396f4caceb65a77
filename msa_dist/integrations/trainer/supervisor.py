"""Stands around a trainer's steps: weighs the index loss as a part of the whole step, and logs it."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msa_dist.integrations.trainer.indexer_training import IndexerTraining
from msa_dist.integrations.trainer.shared_batches import check_same_batches, intercept
from msa_dist.models.conversion import conversion_of
from msa_dist.models.run.forward_pass import current_step
from msa_dist.nn.indexer import is_indexer_parameter
from msa_dist.parallel import ContextParallel
from msa_dist.scope import setting

_TRAINER = "transformers.trainer"
_KNOWN_LOSSES = {_TRAINER, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"}


def _homes_of_the_loss(trainer: Any) -> set[str | None]:
    """The modules whose code gets to see the model's output."""
    methods = [getattr(trainer, name) for name in ("compute_loss", "training_step", "prediction_step")]
    if trainer.compute_loss_func is not None:
        methods.append(trainer.compute_loss_func)
    return {getattr(method, "__module__", None) for method in methods}


def _real_tokens(batch: Any) -> Tensor | None:
    """None for a batch that the trainer has yet to tokenize or to generate."""
    if not isinstance(batch, Mapping):
        return None
    mask, inputs = batch.get("attention_mask"), batch.get("input_ids", batch.get("inputs_embeds"))
    if not isinstance(inputs, Tensor):
        return None
    return mask.count_nonzero() if isinstance(mask, Tensor) else torch.tensor(inputs.shape[:2].numel())


class TrainerSupervisor:
    """A `TrainerStep`. The index loss of a step is the mean over all its real tokens."""

    def __init__(self, trainer: Any, cp: ContextParallel | None, indexers: IndexerTraining) -> None:
        self.cp, self.wants_logits, self._indexers = cp, True, indexers
        self._trainer, self._accelerator = trainer, trainer.accelerator
        self._degree = 1 if cp is None else cp.degree
        self._groups = self._accelerator.num_processes // self._degree
        self.label_repeats = self._degree if trainer.args.average_tokens_across_devices else 1
        homes = _homes_of_the_loss(trainer)
        self._reads_logits, self.defers_kl = homes != {_TRAINER}, homes <= _KNOWN_LOSSES

        self._training, self._trains_indexers = False, True
        self._step_tokens, self._micro_batches = 0, 1  # no tokens if they cannot be counted beforehand
        self._loss_scale: float | Tensor = 1.0
        self._recorded: list[tuple[Tensor, int]] = []
        self._step_kl: list[Tensor] = []  # this rank's parts of it
        self._unlogged_kl: list[Tensor] = []
        self._evaluated: list[tuple[Tensor, int]] = []
        self._kl_is_taken = False

        for name in ("get_batch_samples", "training_step", "prediction_step", "evaluation_loop", "log"):
            intercept(trainer, name, getattr(self, f"_{name}"))
        intercept(self._accelerator, "backward", self._backward)

    @property
    def warms_up(self) -> bool:
        return self._training and self._indexers.warms_up

    def wants_index_loss(self) -> bool:
        """Not of a reference model, which runs without gradients and after the trained one."""
        return self._trains_indexers and torch.is_grad_enabled() if self._training else not self._recorded

    def record(self, kl: Tensor, tokens: int) -> Callable[[], float | Tensor]:
        self._recorded.append((kl, tokens))
        weight = self._accelerator.num_processes * self._share(tokens)  # the ranks' gradients are averaged
        return lambda: weight * self._loss_scale

    def _share(self, tokens: int) -> float:
        return tokens / self._step_tokens if self._step_tokens else 1 / (self._groups * self._micro_batches)

    def _summed(self, x: Tensor) -> Tensor:
        x = x.to(self._trainer.args.device)
        if self._accelerator.num_processes > 1:
            dist.all_reduce(x)
        return x

    def _get_batch_samples(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, items = own(*args, **kwargs)
        if self.cp is not None:
            check_same_batches(batches, self.cp, self._trainer.args.device)
        counts = [_real_tokens(batch) for batch in batches]
        tokens = sum(int(count) for count in counts if count is not None)
        self._step_tokens = int(self._summed(torch.tensor(tokens))) // self._degree
        self._micro_batches = len(batches)
        self._see_what_trains()
        return batches, items

    def _see_what_trains(self) -> None:
        trainer = self._trainer
        weights = trainer.model.named_parameters()
        self._trains_indexers = any(is_indexer_parameter(name) and x.requires_grad for name, x in weights)
        if not self._trains_indexers and "F" in conversion_of(trainer.model).settings.pattern:
            warnings.warn(
                "no indexer requires gradients, so the selection of blocks will not follow the model",
                stacklevel=1,
            )

    def _training_step(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._training, self.wants_logits, self._recorded = True, self._reads_logits, []
        with setting(current_step, self):
            loss = own(*args, **kwargs)
        self._step_kl += [kl * self._share(tokens) for kl, tokens in self._recorded]
        if self._accelerator.sync_gradients and self._step_kl:
            self._unlogged_kl.append(self._summed(torch.stack(self._step_kl).sum()))
            self._step_kl = []
        return loss

    def _backward(self, own: Callable[..., Any], loss: Tensor, **options: Any) -> Any:
        """The gradient that reaches the loss holds every factor of accelerate, GradScaler and DeepSpeed."""
        with loss.register_hook(lambda grad: setattr(self, "_loss_scale", grad.mean())):
            return own(loss, **options)

    def _prediction_step(
        self,
        own: Callable[..., Any],
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.cp is not None:
            check_same_batches([inputs], self.cp, self._trainer.args.device)
        self._training, self._recorded = False, []
        self.wants_logits = self._reads_logits or not prediction_loss_only
        with setting(current_step, self):
            result = own(model, inputs, prediction_loss_only, *args, **kwargs)
        self._evaluated += self._recorded
        return result

    def _evaluation_loop(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._evaluated = []
        output = own(*args, **kwargs)
        weighted = sum(float(kl) * tokens for kl, tokens in self._evaluated)
        tokens = sum(tokens for _, tokens in self._evaluated) / self._degree
        weighted, tokens = self._summed(torch.tensor([weighted, tokens], dtype=torch.float64)).tolist()
        if tokens:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_{self._kl_name()}"] = weighted / tokens
        return output

    def _kl_name(self) -> str:
        """Some of TRL's trainers log their divergence from a reference model as `kl`."""
        self._kl_is_taken |= any(
            "kl" in metrics for metrics in getattr(self._trainer, "_metrics", {}).values()
        )
        return "index_kl" if self._kl_is_taken else "kl"

    def _log(self, own: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs and self._unlogged_kl:
            logs[self._kl_name()], self._unlogged_kl = torch.stack(self._unlogged_kl).mean().item(), []
        return own(logs, *args, **kwargs)
