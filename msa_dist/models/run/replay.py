"""Replays a decoding step as one CUDA graph, where `generate` would compile it.

The compiler would break its graph at every layer's attention, and the host's time would remain. A dynamic
cache is replayed too, as a static one on its spare room.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from msa_dist.experts.find import routed_experts
from msa_dist.models import transformers_internals as internals
from msa_dist.models.conversion import conversion_of
from msa_dist.models.rotary import rope_types
from msa_dist.models.run.attention import MaskRequest
from msa_dist.models.run.cache import cached_tokens, is_static, replayable, show_tokens, static_twin
from msa_dist.models.run.interface import CACHE_NAMES, cache_of
from msa_dist.scope import setting

_MOVING = {"input_ids", "position_ids"}
_DEVICES = ("cuda",)
# A dynamic cache gets room for this many tokens in all its rows together, since more room means a new graph.
_ROOM_FOR_A_GRAPH = 1024


def wants_replay(model: Any, inputs: dict[str, Any], generation: Any) -> bool:
    """Whether `generate` should go through `ReplayedDecoding`.

    A dynamic cache is the default, so it does only if a step is known not to wait for the device.
    """
    cache, anatomy = cache_of(inputs), conversion_of(model).anatomy
    if type(cache) is not DynamicCache:
        return getattr(type(model), internals.WANTS_COMPILING)(model, inputs, generation)
    return (
        model.device.type in _DEVICES
        and getattr(model, internals.HAS_ONE_GRAPH)
        and not (generation.disable_compile or generation.num_beams > 1 or cache.offloading)
        and not (
            model.training
            or torch.is_autocast_enabled(model.device.type)
            or getattr(model, "is_quantized", False)
        )
        and not (anatomy.windows or anatomy.recurrences or anatomy.lenders or anatomy.nested)
        and not (routed_experts(model) or "longrope" in rope_types(model.config))
    )


def _captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """Records `step` without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # other threads may use the GPU
        output = step()

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def _padding(mask: Any) -> Tensor | None:
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    return mask.padding if isinstance(mask, MaskRequest) else mask


def _addresses(cache: Any) -> list[int]:
    return [x.data_ptr() for layer in cache.layers for x in (layer.keys, layer.values)]


class ReplayedDecoding:
    """Stands for the model in one call of `generate`."""

    def __init__(self, model: Any, compile_config: Any = None) -> None:
        self._model, self._steps = model, _StaticSteps(model)
        self._twin: Any = None  # of a dynamic cache
        self._shown: tuple[int, list[int]] | None = None  # that one's length and tensors after the last step

    def __call__(self, **inputs: Any) -> Any:
        if is_static(cache := cache_of(inputs)):
            return self._steps(**inputs)
        if not (self._steps.suits(inputs) and self._is_plain(cache)):
            return self._model(**inputs)
        past, padding = cache.get_seq_length(), _padding(inputs.get("attention_mask"))
        if self._shown != (past, _addresses(cache)) or past == self._twin.layers[0].max_cache_len:
            if self._steps.reads_prompt(past, padding):
                return self._model(**inputs)
            self._steps, self._twin = _StaticSteps(self._model), None
            self._twin = static_twin(
                cache, self._model.config, 1 + _ROOM_FOR_A_GRAPH // len(inputs["input_ids"])
            )
        output = self._steps(**inputs | {name: self._twin for name in CACHE_NAMES if name in inputs})
        show_tokens(self._twin, cache, past + 1)
        self._shown = past + 1, _addresses(cache)
        return type(output)(**{name: cache if x is self._twin else x for name, x in output.items()})

    def _is_plain(self, cache: Any) -> bool:
        if self._steps.reads_prompt(cache.get_seq_length(), None):
            return False
        dtype = self._model.dtype
        return all(type(x) is DynamicLayer and x.keys.dtype == x.values.dtype == dtype for x in cache.layers)


class _StaticSteps:
    """Steps on one static cache. Generated tokens are never padding.

    The first step runs as it is, and the second is recorded. A step that differs runs as it is too: one with
    several tokens, one of the prompt, or one on a cache that beams have moved.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._inputs: dict[str, Any] | None = None  # with buffers in place of the tensors
        self._addresses: list[int] = []
        self._room = 0  # tokens that the cache is known to have room for, without a wait for the device
        self._replay: Callable[[], Any] | None = None
        self._reads_prompt = False  # `generate` makes another of these for a prompt's chunks
        # A replay runs no Python, and so none of the user's.
        self._has_user_code = bool(conversion_of(model).find_user_code())

    def __call__(self, **inputs: Any) -> Any:
        if not self._can_replay(inputs):
            self._room = 0
            return self._model(**inputs)
        self._room -= 1
        if self._inputs is None:
            self._inputs, self._addresses = self._with_buffers(inputs), _addresses(cache_of(inputs))
            return self._step()
        if _addresses(cache_of(inputs)) != self._addresses:
            return self._model(**inputs)
        for name in _MOVING & inputs.keys():
            self._inputs[name].copy_(inputs[name])
        with torch.cuda.device_of(inputs["input_ids"]):
            self._replay = self._replay or _captured(self._step)
            output = self._replay()
        return type(output)(**dict(output) | {"logits": output.logits.clone()})

    def suits(self, inputs: dict[str, Any]) -> bool:
        tensors = {name for name, x in inputs.items() if isinstance(x, Tensor)}
        if self._has_user_code or any(inputs.get(name) for name in inputs if name.startswith("output_")):
            return False
        return {"input_ids"} <= tensors <= {"attention_mask", *_MOVING} and inputs["input_ids"].shape[1] == 1

    def reads_prompt(self, past: int, padding: Tensor | None) -> bool:
        self._reads_prompt |= not past or (padding is not None and not padding[:, -1].all())
        return self._reads_prompt

    def _can_replay(self, inputs: dict[str, Any]) -> bool:
        if not self.suits(inputs):
            return False
        if not self._room:  # this waits for the device
            past = cached_tokens(cache := cache_of(inputs))
            if not self.reads_prompt(past, _padding(inputs.get("attention_mask"))):
                self._room = cache.layers[0].max_cache_len - past
        return self._room > 0

    def _with_buffers(self, inputs: dict[str, Any]) -> dict[str, Any]:
        padding, mask = _padding(inputs.get("attention_mask")), None
        if padding is not None and not padding.all():
            mask = padding.new_ones(len(padding), cache_of(inputs).layers[0].max_cache_len, dtype=torch.bool)
            mask[:, : padding.shape[1]] = padding
        return (
            inputs
            | {name: inputs[name].clone() for name in _MOVING & inputs.keys()}
            | {"attention_mask": mask}
        )

    def _step(self) -> Any:
        assert self._inputs is not None
        with setting(replayable, True):
            return self._model(**self._inputs)
