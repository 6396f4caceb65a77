"""The parts of an engine's weights and optimizer state that this rank holds, whatever the ZeRO stage.

Nothing here gathers a tensor. Where all ranks of a pipeline stage hold the same one, each saves a share.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msa_dist.checkpoints.checkpoint import WEIGHTS, Checkpoint
from msa_dist.cluster.ranks import failing_together
from msa_dist.engines.engine import Engine
from msa_dist.errors import UserError
from msa_dist.integrations.deepspeed import internals
from msa_dist.models.sharded import full_shape, is_expert
from msa_dist.parallel.mesh import Mesh

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Part:
    """Elements `start` to `stop` of a flattened tensor of `shape`. What trains is in float32."""

    kind: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    stop: int
    get: Callable[[], Tensor]
    set: Callable[[Tensor], object]
    role: str = "trained"  # or "frozen", or "buffer"
    replicated: bool = False


def optimizer_steps(engine: Engine) -> int:
    """The updates that AdamW has counted; 0 for an optimizer without state."""
    return max((int(state.get("step", 0)) for state in engine.optimizer.state.values()), default=0)


def parts_to_save(engine: Engine) -> list[Part]:
    """The parts that this rank saves. Over all ranks they cover every tensor once."""
    mesh, parts = engine.mesh, []
    for part in _held(engine, [WEIGHTS, *(_MOMENTS if optimizer_steps(engine) else ())]):
        parameter = engine.parameters.get(part.name)
        if part.replicated:
            replicas, own = mesh.pipeline_stage_size, mesh.rank_in_pipeline_stage
            if parameter is not None and is_expert(parameter):
                replicas, own = mesh.expert_replicas, mesh.expert_replica
            length = part.stop - part.start
            size = math.ceil(length / replicas)
            start, stop = own * size, min((own + 1) * size, length)
            get = partial(_slice_of, part.get, start, stop)
            part = replace(part, start=part.start + start, stop=part.start + stop, get=get)
        if part.start < part.stop and not (parameter is not None and internals.is_tied_copy(parameter)):
            parts.append(part)
    return parts


def _slice_of(get: Callable[[], Tensor], start: int, stop: int) -> Tensor:
    return get()[start:stop]


def restore(engine: Engine, checkpoint: Checkpoint, idle_step: Callable[[], object]) -> None:
    """Collective. Loads the weights and the optimizer state into an engine that has not run yet.

    `idle_step` changes no weight, but makes the optimizer allocate its state.
    """
    with failing_together():
        _load(_held(engine, [WEIGHTS]), checkpoint)
    if engine.recipe.parallel.zero_stage in (1, 2):  # where each rank has loaded only its partition
        engine.deepspeed.optimizer.update_lp_params()
    idle_step()
    with failing_together():
        if steps := checkpoint.progress.optimizer_steps:
            _load(_held(engine, list(_MOMENTS)), checkpoint)
    for state in engine.optimizer.state.values():
        if "step" in state:
            state["step"].fill_(steps)


@torch.no_grad()
def _load(parts: Iterator[Part], checkpoint: Checkpoint) -> None:
    for part in parts:
        if (stored := checkpoint.shape(part.kind, part.name)) != part.shape:
            raise UserError(
                f"{part.name} has shape {stored} in {checkpoint.folder}, and {part.shape} in this model: "
                "it is the checkpoint of another model"
            )
        part.set(checkpoint.read_range(part.kind, part.name, part.start, part.stop, part.dtype))


def _held(engine: Engine, kinds: list[str]) -> Iterator[Part]:
    if _MOMENTS[0] in kinds and engine.recipe.parallel.zero_stage in (1, 2):
        internals.link_moments(engine.deepspeed.optimizer)
    for name, parameter in engine.parameters.items():
        parts = []
        if parameter.requires_grad:
            parts = list(filter(None, (_trained(engine, name, parameter, kind) for kind in kinds)))
        elif WEIGHTS in kinds:
            parts = [replace(_as_computed_with(name, parameter), role="frozen")]
        for part in parts:
            yield _among_all_experts(part, engine.mesh) if is_expert(parameter) else part
    if WEIGHTS in kinds:
        for name, buffer in stored_buffers(engine.model).items():
            yield replace(_as_computed_with(name, buffer), role="buffer")


def _among_all_experts(part: Part, mesh: Mesh) -> Part:
    """Turns a part of this rank's experts into the same part of all the layer's."""
    before, shape = mesh.expert_rank * math.prod(part.shape), (mesh.ep * part.shape[0], *part.shape[1:])
    return replace(part, shape=shape, start=before + part.start, stop=before + part.stop)


def stored_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def _over(flat: Tensor, kind: str, name: str, tensor: Tensor, start: int = 0) -> Part:
    shape = tuple(full_shape(tensor))
    return Part(kind, name, shape, flat.dtype, start, start + len(flat), lambda: flat, flat.copy_)


def _as_computed_with(name: str, tensor: Any) -> Part:
    """The tensor that the model reads, or this rank's ZeRO-3 partition of it without the padding."""
    if not internals.is_partitioned(tensor):
        return replace(_over(tensor.detach().view(-1), WEIGHTS, name, tensor), replicated=True)
    flat, start, _ = internals.zero3_partition(tensor)
    return _over(flat, WEIGHTS, name, tensor, start)


def _trained(engine: Engine, name: str, parameter: Any, kind: str) -> Part | None:
    if engine.originals is not None:
        original = engine.originals[parameter]
        held = original.detach() if kind == WEIGHTS else engine.optimizer.state[original][kind]
        part = replace(_over(held.view(-1), kind, name, parameter), replicated=True)
    elif internals.is_partitioned(parameter):
        part = _zero3_part(name, parameter, kind)
    elif fragment := internals.float32_fragment(parameter, None if kind == WEIGHTS else kind):
        return _over(fragment[0], kind, name, parameter, start=fragment[1])
    else:
        return None
    if kind != WEIGHTS:
        return part
    rounded = _as_computed_with(name, parameter)
    return replace(part, set=lambda values: (part.set(values), rounded.set(values)))


def _zero3_part(name: str, parameter: Any, kind: str) -> Part:
    """A ZeRO-3 partition, through DeepSpeed's own accessors, since the state may be offloaded."""
    from deepspeed import utils

    place, padded_length = _as_computed_with(name, parameter), internals.zero3_partition(parameter)[2]

    def get() -> Tensor:
        if kind == WEIGHTS:
            return utils.safe_get_local_fp32_param(parameter)[: place.stop - place.start]
        return utils.safe_get_local_optimizer_state(parameter, kind)[: place.stop - place.start]

    def set_to(values: Tensor) -> None:
        padded = torch.nn.functional.pad(values, (0, padded_length - len(values)))
        if kind == WEIGHTS:
            utils.safe_set_local_fp32_param(parameter, padded)
        else:
            utils.safe_set_local_optimizer_state(parameter, padded, kind)

    return replace(place, kind=kind, dtype=torch.float32, get=get, set=set_to)
