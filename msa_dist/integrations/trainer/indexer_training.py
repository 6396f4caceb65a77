"""Gives a trainer's indexers the warm-up and the learning rate that a recipe's have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback

from msa_dist.integrations.trainer.shared_batches import intercept
from msa_dist.models import rates
from msa_dist.models.conversion import conversion_of
from msa_dist.nn.indexer import is_indexer_parameter

_STORED = "msa_dist"  # among the callbacks' states in a checkpoint


class IndexerTraining(TrainerCallback):
    """It acts around each step of the innermost optimizer, so any scheduler and any engine can stay as it is.

    DDP, FSDP and DeepSpeed cannot freeze a weight for some steps. The optimizer is shown no gradient instead.
    """

    def __init__(self, trainer: Any, warmup_steps: int | None, indexer_lr: float | None) -> None:
        self._trainer, self._given = trainer, {"warmup_steps": warmup_steps, "indexer_lr": indexer_lr}
        self._are_new = conversion_of(trainer.model).new_indexers.are_untrained()
        self._warmup_steps = 0
        self._factor: float = 1.0
        self._has_split = False  # the indexers off from other weights, whose rate they would have had
        self._hooks: list[Any] = []
        self._undo: list[Callable[[], None]] = []
        intercept(trainer, "create_optimizer", self._create_optimizer)
        intercept(trainer.accelerator, "prepare", self._prepare)
        trainer.add_callback(self)

    @property
    def warms_up(self) -> bool:
        return self._trainer.state.global_step < self._warmup_steps

    def _indexer_weights(self) -> set[int]:
        named = self._trainer.model.named_parameters()
        return {id(weight) for name, weight in named if is_indexer_parameter(name) and weight.requires_grad}

    def _stored(self) -> dict[str, Any]:
        """A checkpoint from before these choices were made goes on without them."""
        state = self._trainer.state
        before = {"warmup_steps": 0, "indexer_lr": None, "own_groups": False} if state.global_step else {}
        return state.stateful_callbacks.get(_STORED, before)

    def _split(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """ZeRO flattens each group into one tensor, so the indexers need their own."""
        if not self._stored().get("own_groups", True):  # as the stored optimizer state has them
            return groups
        indexers = self._indexer_weights()
        parts = [
            group | {"params": weights, "indexer": kind}
            for kind in (False, True)
            for group in groups
            if (weights := [x for x in group["params"] if (id(x) in indexers) == kind])
        ]
        self._has_split = len(parts) > sum(bool(group["params"]) for group in groups)
        return parts

    def _create_optimizer(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_users, made = self._trainer.optimizer is not None, own(*args, **kwargs)
        if not is_users and self._steps_in_one_call():
            self._trainer.optimizer.param_groups[:] = self._split(self._trainer.optimizer.param_groups)
        return made

    def _prepare(self, own: Callable[..., Any], *parts: Any, **options: Any) -> Any:
        for part in (x for x in parts if type(x).__name__ == "DummyOptim"):  # which DeepSpeed's config makes
            part.params = self._split([{"params": list(part.params)}])
        return own(*parts, **options)

    def _steps_in_one_call(self) -> bool:
        return not any(word in self._trainer.args.optim for word in ("layerwise", "lomo"))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        optimizer = self._trainer.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        given = {key: value for key, value in self._given.items() if value is not None}
        chosen: dict[str, Any] = (self._stored() or self._choose(optimizer)) | given
        state.stateful_callbacks[_STORED] = chosen
        self._warmup_steps, rate = chosen["warmup_steps"], chosen["indexer_lr"]
        groups = [group.get("indexer") for group in optimizer.param_groups]
        if self._warmup_steps and not self._steps_in_one_call():
            raise ValueError(f"{args.optim} cannot pause the backbone for a warm-up: pass warmup_steps=0")
        if rate is not None and (None in groups or not args.learning_rate):
            raise ValueError(
                "indexer_lr needs a learning_rate above 0, and an optimizer that the trainer makes and that "
                "began with it: leave it None, and give the indexers a parameter group of their own"
            )
        self._factor = 1.0 if rate is None else rate / args.learning_rate
        self._are_new = False  # for a further call of `train`
        self._indexers = self._indexer_weights()
        for hook in self._hooks:
            hook.remove()
        if self.warms_up and self._trainer.is_fsdp_enabled and not optimizer.state:
            _start_state(optimizer)
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]
        if state.is_world_process_zero and (self._warmup_steps or rate):
            peak = self._factor * args.learning_rate
            print(
                f"msa_dist: the indexers get {self._warmup_steps} step(s) of warm-up and a rate of {peak:g}"
            )

    def _choose(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        trainer, rate = self._trainer, None
        # The rule is Adam's. Where the indexers are alone in their group or in the run, the rate is theirs.
        if self._has_split and "adam" in type(optimizer).__name__.lower() and trainer.args.learning_rate:
            rate = max(
                rates.indexer_rate(trainer.model, trained=not self._are_new)[0], trainer.args.learning_rate
            )
        warms = self._are_new and self._indexer_weights() and self._steps_in_one_call()
        steps = rates.warmup_steps(trainer.state.max_steps) if warms else 0
        return {"warmup_steps": steps, "indexer_lr": rate, "own_groups": True}

    def _before(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("indexer"):
                self._undo.append(partial(group.update, lr=group["lr"]))
                group["lr"] = group["lr"] * self._factor
            elif self.warms_up:
                for weight in (x for x in group["params"] if id(x) not in self._indexers):
                    self._undo.append(partial(setattr, weight, "grad", weight.grad))
                    weight.grad = None

    def _after(self, *_: Any) -> None:
        while self._undo:
            self._undo.pop()()


def _start_state(optimizer: torch.optim.Optimizer) -> None:
    """Takes a step that changes nothing, since FSDP loads no checkpoint in which a weight has no state."""
    peaks = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for weight in (x for x in group["params"] if x.requires_grad):
            weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    for group, peak in zip(optimizer.param_groups, peaks, strict=True):
        group["lr"] = peak
    for state in (x for x in optimizer.state.values() if "step" in x):
        state["step"] *= 0
