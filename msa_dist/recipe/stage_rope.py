"""The RoPE of each stage of a curriculum."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from msa_dist.errors import UserError
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.recipe.keys import ModelRecipe
from msa_dist.recipe.model_config import blamed_on, fit_length
from msa_dist.recipe.phases import Phase
from msa_dist.recipe.rope_scaling import REACH, has_unknown_reach, scale_rope

_KEYS = ("rope_parameters", REACH)
RopeSettings = dict[str, Any]  # those keys of a config


def rope_settings(config: Any) -> RopeSettings:
    return {key: value for key in _KEYS if (value := getattr(config, key, None)) is not None}


def rope_of_phases(
    model: ModelRecipe, config: Any, phases: Sequence[Phase], *, warns: bool = True
) -> dict[Phase, RopeSettings]:
    """The RoPE settings of each phase. A stage's `rope` is merged into those of the stage before."""
    settings, current, rebased = {}, copy.deepcopy(config), False
    for before, phase in zip([None, *phases], phases, strict=False):
        if phase.stage and phase.stage.rope and not (before and before.dense):  # the warm-up has merged it
            with blamed_on(f"the rope of {'stage 1' if phase.dense else phase.name}"):
                if "partial_rotary_factor" in phase.stage.rope:
                    raise ValueError("partial_rotary_factor cannot change in a run: set it in model.rope")
                scale_rope(current, phase.stage.rope)
                weightless_model(current)  # what its RoPE cannot compute would else end the run at that stage
            rebased |= has_unknown_reach(phase.stage.rope)
        fit_length(model, current, phase.span, rebased=rebased, warns=warns)
        settings[phase] = copy.deepcopy(rope_settings(current))
    return settings


def check_same_rope(stored_config: Any, step: int, ropes: dict[Phase, RopeSettings]) -> None:
    """Raises if the recipe has changed the RoPE of the stage in which a checkpoint was saved."""
    was = json.dumps(getattr(stored_config, "rope_parameters", None), sort_keys=True)
    for phase, rope in ropes.items():
        now = json.dumps(rope.get("rope_parameters"), sort_keys=True)
        if step in phase.steps and was != now:
            raise UserError(
                f"step {step} trained with the RoPE {was}, and the recipe now gives it {now}: "
                "restore that, and add a stage for the new one"
            )
