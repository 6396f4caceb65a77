"""The learning rates of each step, and the changes to its steps that a run can take when it resumes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from typing import Any

from msa_dist.errors import UserError
from msa_dist.recipe.keys import Recipe, TrainRecipe
from msa_dist.recipe.phases import Phase, given, phases_of

_WHOLE_RUN = "run"  # the name of the schedule that stages follow unless they have their own
_SCHEDULE_KEYS = ("lr", "indexer_lr", "schedule", "ramp_steps")


def learning_rates(recipe: Recipe, phase: Phase, step: int) -> dict[str, float]:
    own, thaws = given(phase.stage, *_SCHEDULE_KEYS), recipe.warmup.steps * recipe.warmup.freeze_backbone + 1
    if not own and phase.name in recipe.chosen.held_rates:
        return recipe.chosen.held_rates[phase.name]
    if own and not phase.dense:
        name, firsts = phase.name, (phase.steps[0],) * 2
        train = replace(recipe.train, steps=phase.steps[-1], **own)
    else:  # the warm-up takes only the first stage's peaks
        name, firsts = _WHOLE_RUN, (thaws, 1)
        of_warmup = given(recipe.warmup if phase.dense else None, "indexer_lr")
        train = replace(recipe.train, **given(phase.stage, "lr", "indexer_lr") | of_warmup)
    ends = recipe.chosen.earlier_ends.get(name, ())
    indexer_lr = train.lr if train.indexer_lr is None else train.indexer_lr
    share = 0.0 if phase.frozen else lr_factor(train, step, firsts[0], ends)
    rates = {"lr": train.lr * share, "indexer_lr": indexer_lr * lr_factor(train, step, firsts[1], ends)}
    return rates if train.qk_lr is None or "lr" in own else rates | {"qk_lr": train.qk_lr * share}


def lr_factor(
    train: TrainRecipe, step: int, first_step: int = 1, earlier_ends: Sequence[Sequence[int]] = ()
) -> float:
    """The share of the peak learning rate at `step`, for weights that train from `first_step` on.

    Where the last step has moved, what was left of the fall is spread over the steps that are left.
    """
    start = first_step + train.ramp_steps
    if step < start:
        return (step - first_step + 1) / train.ramp_steps
    if train.schedule == "constant":
        return 1.0
    progress = 0.0
    for until, end in [*earlier_ends, (step, train.steps)]:
        if until > start:
            progress, start = progress + (1 - progress) * (until - start) / max(end - start, 1), until
    height = 1 - progress if train.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return train.final_lr_ratio + (1 - train.final_lr_ratio) * height


def _ends(recipe: Mapping[str, Any]) -> dict[str, int]:
    """The last step of the warm-up, of each stage and of the run."""
    stages, steps = recipe.get("stages", ()), recipe["train"]["steps"]
    ends = accumulate((stage["steps"] for stage in stages), initial=min(recipe["warmup"]["steps"], steps))
    names = ["warmup", *(f"stage {number + 1}" for number in range(len(stages)))]
    return dict(zip(names, ends, strict=True)) | {_WHOLE_RUN: steps}


def go_on_from(recipe: Recipe, stored: Mapping[str, Any], step: int) -> None:
    """Refuses a recipe that changes the steps up to `step`. Keeps the rates from jumping."""
    now = asdict(recipe)
    _check_warmup(now["warmup"], stored["warmup"], step)
    _check_stages(now, stored, step)
    recipe.chosen.earlier_ends = noted = dict(stored.get("chosen", {}).get("earlier_ends", {}))
    for name, end in _ends(stored).items():
        if _ends(now).get(name, end) != end:
            noted[name] = [*noted.get(name, ()), [step, end]]
    recipe.chosen.held_rates = held = dict(stored.get("chosen", {}).get("held_rates", {}))
    for before, phase in pairwise(phases_of(recipe, recipe.parallel.pipeline)):
        has_left_the_run = given(before.stage, *_SCHEDULE_KEYS) or before.name in held
        if has_left_the_run and not before.dense and phase.name not in _ends(stored):
            held[phase.name] = learning_rates(recipe, before, before.steps[-1])


def _check_warmup(now: Mapping[str, Any], was: Mapping[str, Any], step: int) -> None:
    if (done := min(was["steps"], step)) != min(now["steps"], step):
        raise UserError(
            f"warmup.steps is {now['steps']}, but {done} of the run's {step} steps so far were its warm-up: "
            f"set it to {done}{' or more' * (done == step)}"
        )
    if done and now["freeze_backbone"] != was["freeze_backbone"]:
        raise UserError(f"the run began with warmup.freeze_backbone {was['freeze_backbone']}: restore that")


def _check_stages(now: Mapping[str, Any], was: Mapping[str, Any], step: int) -> None:
    stages, before, start = now["stages"], was.get("stages", []), now["warmup"]["steps"]
    for number, old in enumerate(before):
        if start >= step:
            return
        new, done = stages[number] if number < len(stages) else {"steps": 0}, min(old["steps"], step - start)
        # The search comes before a stage's first step.
        fixed = ("indexers", "seq_len", "reach", "lr") if done == old["steps"] else ("indexers",)
        rewritten = any(new.get(key) != old.get(key) for key in fixed)
        moved_up = new != old and new in before[number + 1 :]
        if min(new["steps"], step - start) != done or rewritten or moved_up:
            raise UserError(
                f"the run has done {done} step(s) of stage {number + 1}, and the recipe has changed "
                "or dropped that stage: restore it, and change only what lies ahead"
            )
        start += new["steps"]
    # A run without stages may restate its sparse steps as its first.
    restates = stages and not before and start + stages[0]["steps"] in (step, was["train"]["steps"])
    if len(stages) > len(before) and start < step and not restates:
        raise UserError(
            f"stage {len(before) + 1} is new, but would begin at step {start + 1}, and the run is at step "
            f"{step}: put a stage of {step - start} step(s) before it, for those that are done"
        )
