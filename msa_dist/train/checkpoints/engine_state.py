"""An engine's weights and optimizer state as whole tensors by name, whatever the ZeRO stage and world size.

Every function here is collective: all ranks call it, and go through the tensors in the same order.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from msa_dist.train.engines.engine import Engine

WEIGHTS = "weights"
_MOMENTS = ("exp_avg", "exp_avg_sq")

Read = Callable[[str, str], torch.Tensor]  # from the kind of tensor (weights, or a moment) and its name


def optimizer_steps(engine: Engine) -> int:
    """The updates that AdamW has counted; 0 for an optimizer without state."""
    return max((int(state.get("step", 0)) for state in engine.optimizer.state.values()), default=0)


def gather_state(engine: Engine) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Kind, name and value, one tensor at a time. What trains comes in float32."""
    from deepspeed import zero

    kinds = _kinds(engine, optimizer_steps(engine))
    for name, parameter in engine.parameters.items():
        if getattr(parameter, "ds_pipe_replicated", False):  # the first stage has the same tied weight
            continue
        if parameter.requires_grad:
            yield from ((kind, name, _get(engine, parameter, kind)) for kind in kinds)
        else:
            with zero.GatheredParameters([parameter]):
                value = parameter.detach().clone()
            yield WEIGHTS, name, value
    yield from ((WEIGHTS, name, buffer) for name, buffer in _stored_buffers(engine.model).items())


@torch.no_grad()
def load_weights(model: torch.nn.Module, read: Read) -> None:
    """Into a model that no engine has taken yet, which `zero.Init` may have partitioned."""
    for name, tensor in (dict(model.named_parameters()) | _stored_buffers(model)).items():
        if hasattr(tensor, "ds_id"):
            from deepspeed import zero

            with zero.GatheredParameters([tensor], modifier_rank=0):
                if dist.get_rank() == 0:
                    tensor.copy_(read(WEIGHTS, name))
        else:
            tensor.copy_(read(WEIGHTS, name))


@torch.no_grad()
def load_optimizer_state(engine: Engine, read: Read, steps: int) -> None:
    """The float32 weights, and the moments after `steps` updates, for which the optimizer must have room."""
    kinds = _kinds(engine, steps)
    for name, parameter in engine.parameters.items():
        if parameter.requires_grad:
            for kind in kinds:
                _set(engine, parameter, kind, read(kind, name))
    for state in engine.optimizer.state.values():
        if "step" in state:
            state["step"].fill_(steps)


def _kinds(engine: Engine, steps: int) -> list[str]:
    """What a trained weight has after this many updates, brought within reach of `_get` and `_set`."""
    if not steps:
        return [WEIGHTS]
    if engine.recipe.parallel.zero_stage in (1, 2):
        # DeepSpeed links weights to their moments once, when only the first parameter group has any.
        engine.deepspeed.optimizer._hp_optimizer_states_linked = False
        engine.deepspeed.optimizer._lazy_init_hp_params_optimizer_state()
    return [WEIGHTS, *_MOMENTS]


def _stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def _unpartitioned(engine: Engine, original: torch.Tensor, kind: str) -> torch.Tensor:
    return original.detach() if kind == WEIGHTS else engine.optimizer.state[original][kind]


def _get(engine: Engine, parameter: torch.nn.Parameter, kind: str) -> torch.Tensor:
    from deepspeed import utils

    if engine.originals is not None:
        return _unpartitioned(engine, engine.originals[parameter], kind)
    if kind == WEIGHTS:
        return utils.safe_get_full_fp32_param(parameter)
    return utils.safe_get_full_optimizer_state(parameter, kind)


def _set(engine: Engine, parameter: Any, kind: str, value: torch.Tensor) -> None:
    from deepspeed import utils

    if engine.originals is not None:
        _unpartitioned(engine, engine.originals[parameter], kind).copy_(value)
    elif hasattr(parameter, "ds_id"):
        # ZeRO-3's setters of whole tensors fail when the ranks do not divide the size.
        size = parameter.ds_tensor.ds_numel
        own = value.flatten()[dist.get_rank() * size :][:size]
        own = torch.nn.functional.pad(own, (0, size - len(own)))
        if kind == WEIGHTS:
            utils.safe_set_local_fp32_param(parameter, own)
        else:
            utils.safe_set_local_optimizer_state(parameter, own, kind)
    elif kind == WEIGHTS:
        utils.safe_set_full_fp32_param(parameter, value)
    else:
        utils.safe_set_full_optimizer_state(parameter, value, kind)
